"""The kernel paths, and the choice among them. ``reference`` states what each must provide."""

import functools
import importlib
import warnings
from typing import Any

import torch

from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.kernels import checked

PATHS = ("triton", "cpp", "reference")
FUSED_STREAMS = 4  # the most that Triton's fused kernels hold in registers
WIDEST_NORM = 4096  # a wider row spills registers
TRITON = ("auto", "triton")  # as chosen paths
_DTYPES = {
    "triton": (torch.float32, torch.bfloat16, torch.float16),
    "cpp": (torch.float32, torch.bfloat16),
}


@functools.cache
def _preferred(requested: str, device: torch.device, dtype: torch.dtype, rule: Rule) -> str:
    if requested != "reference" and rule.registered is not None and rule.registered.lacks:
        cause = f"The mixing {rule.mixing!r} uses {rule.registered.lacks}, from which no kernel can be generated."
        if requested != "auto":
            raise MHCError(f'{cause} Write it in other ops, or use kernels="auto".')
        warnings.warn(f"{cause} It takes the plain path, which is slower.", MHCWarning, stacklevel=2)
        return "reference"
    if requested == "auto":
        path = {"cuda": "triton", "cpu": "cpp"}.get(device.type, "reference")
        return path if dtype in _DTYPES.get(path, ()) and (path != "cpp" or _has_compiler()) else "reference"
    if requested in _DTYPES and dtype not in _DTYPES[requested]:
        raise MHCError(f'kernels="{requested}" has no {dtype} version. Use kernels="auto".')
    if requested == "cpp" and device.type not in ("cpu", "meta"):
        raise MHCError(f'kernels="cpp" runs on the CPU, but the model is on {device}. Use kernels="auto".')
    return requested


@functools.cache
def choose(requested: str, device: torch.device, dtype: torch.dtype, rule: Rule) -> str:
    """The ops' path for streams of this device and dtype, under the ``kernels`` option.

    It stays ``"auto"`` on a GPU, which is Triton for each variant that passes its check, and the reference for others.
    """
    path = _preferred(requested, device, dtype, rule)
    return requested if path == "triton" else path


def folds_norm(path: str, rule: Rule, width: int) -> bool:
    """Whether a chosen path gains by normalising its read.

    Triton needs a whole row in one program, and a sweep of its own for the read. Inductor fuses the reference itself.
    """
    fits = rule.streams <= FUSED_STREAMS and width <= WIDEST_NORM and rule.rows > 0 and not rule.single_pass
    return path == "cpp" or (path in TRITON and fits)


def folds_relu(path: str) -> bool:
    return path == "cpp"


def folds_copies(path: str) -> bool:
    return path == "cpp"


def compacts(path: str, rule: Rule, dtype: torch.dtype, branch_dtype: torch.dtype) -> bool:
    """Whether the backward should keep its streams in bfloat16. They enter products that autocast would round to it."""
    under_autocast = (dtype, branch_dtype) == (torch.float32, torch.bfloat16)
    return path in TRITON and rule.streams <= FUSED_STREAMS and under_autocast


def describe(requested: str, device: torch.device, dtype: torch.dtype, rule: Rule) -> str:
    """The path for a report, as far as the checks have shown it."""
    path = _preferred(requested, device, dtype, rule)
    return "reference" if path == "triton" and load(requested).has_fallen_back(device, dtype) else path


@functools.cache
def _has_compiler() -> bool:
    build = importlib.import_module(f"{__name__}.cpp.build")
    try:
        build.compiler()
    except MHCError as error:
        warnings.warn(f'{error} kernels="auto" will take the plain path, which is slower.', MHCWarning, stacklevel=2)
        return False
    return True


def require(requested: str, rule: Rule, device: torch.device, dtype: torch.dtype) -> None:
    """Raise now if the chosen path could not run, for example for want of a compiler."""
    path = choose(requested, device, dtype, rule)
    if path == "cpp" and device.type != "meta":
        load(path).require(rule, dtype)
    elif path == "triton" and device.type != "meta":
        checked.triton_module("runtime").require(device)


@functools.cache
def load(path: str) -> Any:
    """Import a path at first use, so that a CPU run never imports Triton."""
    if path in TRITON:
        return checked.Checked(falls_back=path == "auto")
    return importlib.import_module(f"{__name__}.{path.partition(' ')[0]}")  # in a graph, a digest may follow the name
