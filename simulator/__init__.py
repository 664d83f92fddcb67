"""Two simulated H100s under the real CUDA build of torch. ``start`` must run before torch is imported.

Real: torch.cuda, the caching allocator, streams, the autograd engine's device threads, CUDA autocast, Inductor's
Triton code, CUDA graph trees, and Triton's specialisation and compiler. Simulated: device memory is host memory
(runtime.c), an ATen op runs its CPU kernel on it (aten.py), and a compiled Triton kernel runs in Triton's interpreter
(launcher.py). Both refuse what a GPU refuses: operands on two devices, a launch on another device or stream, a pointer
that is less aligned than the kernel was compiled for, too much shared memory, and a wait for the device in a capture.
It shows no race, no fault of generated machine code, and no time.
"""

import ctypes
import functools
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARY = "libcuda.so.1"
CUDA = "13"  # runtime.c has the signatures of this release


class Unavailable(Exception):
    """This machine cannot run the simulator. The message says why."""


def is_running() -> bool:
    return "simulator.launcher" in sys.modules


def _folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return list(map(Path, (spec and spec.submodule_search_locations) or ()))


def _headers() -> list[Path]:
    """Those of the runtime that torch's wheel brings, and then Triton's, which include the parts that it lacks."""
    if sys.platform != "linux":
        raise Unavailable("the simulator runs only on Linux")
    builds = [runpy.run_path(str(folder / "version.py")) for folder in _folders("torch")]
    if not builds or (builds[0]["cuda"] or "").partition(".")[0] != CUDA:
        found = builds[0]["__version__"] if builds else "none"
        raise Unavailable(f"the simulator needs a CUDA {CUDA} build of torch, and this Python has {found}")
    if not _folders("triton"):
        raise Unavailable("the simulator needs Triton")
    folders = [folder / f"cu{CUDA}/include" for folder in _folders("nvidia")]
    folders += [folder / "backends/nvidia/include" for folder in _folders("triton")]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in folders):
            raise Unavailable(f"the simulator needs CUDA's header {header}; set CUDA_HOME to a toolkit that has it")
    return folders


@functools.cache
def folder() -> tempfile.TemporaryDirectory[str]:
    """It holds the library, and goes with the process."""
    return tempfile.TemporaryDirectory()


@functools.cache
def runtime() -> ctypes.CDLL:
    """Loaded ahead of torch, its functions take the place of CUDA's."""
    if "torch" in sys.modules:
        raise RuntimeError("The simulator must start before torch is imported.")
    includes = [f"-I{path}" for path in _headers()]
    if not shutil.which("cc"):
        raise Unavailable("the simulator needs a C compiler, as cc")
    source, binary = Path(__file__).with_name("runtime.c"), Path(folder().name, LIBRARY)
    command = ["cc", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *includes, str(source), "-o", str(binary)]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(binary), ctypes.RTLD_GLOBAL)


def start() -> None:
    runtime()
    os.environ.pop("TRITON_INTERPRET", None)
    # The interpreter needs each kernel's Python function, which Inductor's workers and its own launcher drop.
    os.environ.update(
        TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER="0", TORCH_DISABLE_NATIVE_JIT="1"
    )
    for module in ("aten", "launcher"):
        importlib.import_module(f"{__name__}.{module}").install()
