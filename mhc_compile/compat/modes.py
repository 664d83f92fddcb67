"""The stack of torch function modes, and the transforms that may lie around a call."""

import contextlib
from collections.abc import Iterator

import torch
from torch._C import _get_function_stack_at, _len_torch_function_stack, _pop_torch_function_stack
from torch._C import _push_on_torch_function_stack as push
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["push"]


class Mode(TorchFunctionMode):
    """A mode of this package. At most one is on the stack."""


def position() -> int | None:
    for index in range(_len_torch_function_stack() - 1, -1, -1):
        if isinstance(_get_function_stack_at(index), Mode):
            return index
    return None


def is_on() -> bool:
    return position() is not None


def pause() -> tuple[Mode, int] | None:
    """Take our mode off the stack, wherever it lies. Returns what ``resume`` needs."""
    top = _len_torch_function_stack() - 1
    if top >= 0 and isinstance(_get_function_stack_at(top), Mode):
        return _pop_torch_function_stack(), 0
    if (index := position()) is None:
        return None
    *above, mode = (_pop_torch_function_stack() for _ in range(_len_torch_function_stack() - index))
    for other in reversed(above):
        push(other)
    return mode, len(above)


def resume(paused: tuple[Mode, int] | None) -> None:
    if paused is not None and not paused[1]:
        push(paused[0])
    elif paused is not None:
        above = [_pop_torch_function_stack() for _ in range(paused[1])]
        for mode in (paused[0], *reversed(above)):
            push(mode)


@contextlib.contextmanager
def only(mode: Mode | None) -> Iterator[None]:
    """Inside, this is our mode."""
    paused = pause()
    if mode is not None:
        push(mode)
    try:
        with torch._C._EnableTorchFunction():  # Dynamo's guards run with all modes off
            yield
    finally:
        pause()
        resume(paused)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Inside, no mode, tracer or transform sees the ops."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def without_others() -> Iterator[None]:
    """Inside, only a dispatch mode that is entered later sees the ops, and autocast none."""
    with unobserved(), torch._C._DisableAutocast():
        yield


def counting_edits() -> contextlib.AbstractContextManager[object]:
    """Inside, results are ordinary tensors even in inference mode, so that an in-place edit of one is noticed."""
    return _OutsideInferenceMode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS


class _OutsideInferenceMode(torch._C._InferenceMode):
    def __enter__(self) -> None:
        super().__enter__()
        torch._C._set_grad_enabled(False)  # leaving the block puts it back


_AS_IT_IS = contextlib.nullcontext()


def is_transformed() -> bool:
    """Whether something needs to see ATen ops: export, ``torch.func``, forward-mode AD or a dispatch mode."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
    )
