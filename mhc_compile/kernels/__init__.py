"""The kernel paths, and the choice among them. ``reference`` states what each must provide."""

import functools
import importlib
from types import ModuleType

import torch

from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError

PATHS = ("triton", "cpp", "reference")
_DTYPES = {
    "triton": (torch.float32, torch.bfloat16, torch.float16),
    "cpp": (torch.float32, torch.bfloat16),
}


@functools.cache
def choose(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """The path that runs streams of this device and dtype under the ``kernels`` option."""
    if requested == "auto":
        path = {"cuda": "triton", "cpu": "cpp"}.get(device.type, "reference")
        return path if dtype in _DTYPES.get(path, ()) and (path != "cpp" or _has_compiler()) else "reference"
    if requested in _DTYPES and dtype not in _DTYPES[requested]:
        raise MHCError(f'kernels="{requested}" has no {dtype} version. Use kernels="auto".')
    if requested == "cpp" and device.type not in ("cpu", "meta"):
        raise MHCError(f'kernels="cpp" runs on the CPU, but the model is on {device}. Use kernels="auto".')
    return requested


def describe(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """The path for a report."""
    return choose(requested, device, dtype)


@functools.cache
def _has_compiler() -> bool:
    try:
        importlib.import_module(f"{__name__}.cpp.build").compiler()
    except MHCError:
        return False
    return True


def require(requested: str, rule: Rule, device: torch.device, dtype: torch.dtype) -> None:
    """Raise now if the chosen path could not run, for example for want of a compiler."""
    path = choose(requested, device, dtype)
    if path == "cpp" and device.type != "meta":
        load(path).require(rule, dtype)
    elif path == "triton" and device.type != "meta":
        load(path).require(device)


@functools.cache
def load(path: str) -> ModuleType:
    """Import a path at first use, so that a CPU run never imports Triton."""
    return importlib.import_module(f"{__name__}.{path}")
