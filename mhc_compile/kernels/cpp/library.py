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
from mhc_compile.kernels.cpp import build


@dataclass(frozen=True)
class Library:
    """Each kernel takes its packed call, and returns False if it ran out of memory."""

    forward: Callable[[bytes], bool]
    backward: Callable[[bytes], bool]
    constants: bytes  # the ``Constants`` of rule.h, with which each call starts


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


@functools.cache
def load(rule: Rule, dtype: torch.dtype, branch_dtype: torch.dtype) -> Library:
    path = build.build(build.flags(rule, dtype, branch_dtype, torch.backends.cpu.get_cpu_capability()))
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise MHCError(
            f"The CPU kernels cannot be loaded: {error}. Delete that file, set MHC_CACHE_DIR to a folder that "
            f"allows executables, {build.FALLBACK}."
        ) from error
    if pool := _pool():
        library.mhc_use_pool(pool)
    for kernel in (library.mhc_forward, library.mhc_backward):
        kernel.argtypes, kernel.restype = [ctypes.c_char_p], ctypes.c_bool
    floats = rule.norm_eps, rule.pre_eps, rule.post_gain, rule.post_eps, rule.start_eps, rule.sum_eps
    constants = struct.pack("2i6f", rule.iterations, rule.transposed, *floats)
    return Library(library.mhc_forward, library.mhc_backward, constants)
