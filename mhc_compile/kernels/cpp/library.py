"""Load a build through ctypes and hand it torch's thread pool."""

import ctypes
import functools
import struct
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.kernels import programs
from mhc_compile.kernels.cpp import build, generate

_READ_DTYPES = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Library:
    """Each kernel takes its packed call, and returns False if it ran out of memory."""

    forward: Callable[[bytes], bool]
    backward: Callable[[bytes], bool]
    gate_code: bytes  # the ``GateCode`` of coefficients.h, with which each call starts


@functools.cache
def _pool() -> bytes | None:
    """The ``Pool`` of runtime.h. GNU's, LLVM's and Intel's OpenMP runtimes all have these entry points.

    Looking them up through torch's own library finds the runtime that it uses, whichever compiler builds ours.
    """
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    for path in [*map(str, (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")), None]:
        try:
            host = ctypes.CDLL(path)
            return struct.pack("3P", *(ctypes.cast(host[name], ctypes.c_void_p).value for name in names))
        except (OSError, AttributeError):
            continue
    warnings.warn("This torch has no OpenMP pool, so the mHC kernels run on one thread.", MHCWarning, stacklevel=2)
    return None


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise MHCError(
            f"The CPU kernels cannot be loaded: {error}. Delete that file, set MHC_CACHE_DIR to a folder that "
            f"allows executables, {build.FALLBACK}."
        ) from error


def norm_of(rule: Rule, dtype: torch.dtype) -> bytes:
    """The ``Norm`` of norm.h, which follows the gate code in a call."""
    return struct.pack("2qd", ("", "rms", "layer").index(rule.norm), _READ_DTYPES.index(rule.read_as(dtype)), rule.eps)


@functools.cache
def load(rule: Rule, dtype: torch.dtype, branch_dtype: torch.dtype) -> Library:
    capability, found = torch.backends.cpu.get_cpu_capability(), programs.of(rule)
    library = _open(build.build(build.flags(rule, dtype, branch_dtype, capability)))
    if pool := _pool():
        library.mhc_use_pool(pool)
    for kernel in (library.mhc_forward, library.mhc_backward):
        kernel.argtypes, kernel.restype = [ctypes.c_char_p], ctypes.c_bool
    source, scratch = generate.source(found)
    gates = _open(build.build(build.vector_flags(capability), source))
    addresses = (ctypes.cast(gates[name], ctypes.c_void_p).value for name in ("gates_forward", "gates_backward"))
    softmaxes = (rule.rows - 2 * rule.streams) // found.softmax_size if found.softmax_size else 0
    sizes = rule.next_gates, *map(found.forward.size, programs.PARAMETERS), *scratch
    gate_code = struct.pack("2P6q", *addresses, *sizes, min(found.pre_rows, rule.rows - softmaxes))
    return Library(library.mhc_forward, library.mhc_backward, gate_code)
