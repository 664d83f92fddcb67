"""What the kernels need to know about a device, and how they are launched on it."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from mhc_compile.compat.tensors import tree_map_only
from mhc_compile.errors import MHCError

# Triton reads TRITON_INTERPRET as each function is decorated: its own at import, ours a moment later.
LIBRARY_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
INTERPRETED = bool(triton.knobs.runtime.interpret)


class Chip(NamedTuple):
    architecture: str
    processors: int
    shared_bytes: int
    """The most shared memory that one program may use."""

    @property
    def is_nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def is_ampere_or_later(self) -> bool:
        return self.is_nvidia and int(self.architecture[3:]) >= 80


H100 = Chip("sm_90", 132, 232_448)


@functools.cache
def chip(device: torch.device) -> Chip:
    """The interpreter works as an H100 would."""
    if device.type != "cuda":
        return H100
    with torch.cuda.device(device):
        driver = triton.runtime.driver.active
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(torch.cuda.current_device())
    architecture = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Chip(architecture, properties["multiprocessor_count"], properties["max_shared_mem"])


def dot_precisions(target: Chip, streams: torch.dtype, tf32: bool) -> tuple[str, str]:
    """The precision of products with the weight, and of those with the mixing matrix.

    TF32 holds every 16-bit value exactly, so only float32 streams follow ``tf32``.
    """
    exact = "tf32x3" if target.is_ampere_or_later else "ieee"
    fast = "tf32" if target.is_ampere_or_later or target.architecture == "gfx942" else exact
    if streams != torch.float32:
        return fast, fast
    return fast if tf32 else exact, exact


def card(device: torch.device) -> str:
    """Its kind. Cards of one kind share their verdicts and tuned tiles."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return f"{name} {chip(device).architecture}"


def require(device: torch.device) -> None:
    """Raise unless the kernels can run on this device."""
    if INTERPRETED != LIBRARY_INTERPRETED:
        raise MHCError("TRITON_INTERPRET changed after Triton was imported. Set it before Python starts.")
    if device.type not in ("cuda", "meta") and not (INTERPRETED and device.type == "cpu"):
        raise MHCError(
            f'kernels="triton" needs a GPU, but the model is on {device}. Use kernels="auto", or set '
            "TRITON_INTERPRET=1 before Python starts to run the kernels slowly on the CPU."
        )


def on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device."""
    return torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Any:
    """Through Triton's own launcher, which compiles what it lacks. Returns the compiled kernel, if there is one."""
    if INTERPRETED:
        from mhc_compile.kernels.triton.interpreter import repaired

        with repaired():
            kernel[grid](*arguments, **constants)
        return None
    return kernel[grid](*arguments, **constants)


def kinds_of(arguments: tuple[Any, ...]) -> list[Any]:
    """What Triton specialises a kernel on. Every whole number among the arguments is exempt."""
    kinds: list[Any] = []
    for item in arguments:
        if isinstance(item, torch.Tensor):
            kinds += item.dtype, not item.data_ptr() & 15
        elif type(item) is tuple:
            kinds += len(item), *kinds_of(item)
        else:
            kinds.append(item is None)
    return kinds


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, which may be 0."""
    if not tensor.data_ptr() & 15:
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


class Launch:
    """A kernel with its grid, its last arguments and its constants. Once compiled, it skips Triton's search for it.

    An input at an odd address, such as a parameter in a flat buffer, is copied. Triton would compile another kernel for
    it, which has not been checked, is slower and sums in another order. Blends' factors may lie anywhere.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *sizes: int, **constants: Any) -> None:
        self.kernel, self.grid, self.sizes, self.constants = kernel, grid, sizes, constants
        self._rest = (*sizes, *(constants[name] for name in kernel.arg_names if name in constants))
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> None:
        kinds = tuple(kinds_of(arguments))
        if (run := self._compiled.get(kinds)) is None:
            arguments = tuple(
                item if name.startswith("blend_factor") else tree_map_only(torch.Tensor, _aligned, item)
                for name, item in zip(self.kernel.arg_names, arguments, strict=False)
            )
            run = self._compiled.get(kinds := tuple(kinds_of(arguments)))
        if run is not None:
            run(*arguments, *self._rest)
        elif compiled := launch(self.kernel, self.grid, *arguments, *self.sizes, **self.constants):
            self._compiled[kinds] = compiled[(*self.grid, 1, 1)[:3]]
