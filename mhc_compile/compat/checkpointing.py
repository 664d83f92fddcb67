"""Hooks into ``torch.utils.checkpoint``, which has none for code that runs around its function."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils import checkpoint

Function = Callable[..., Any]


def is_inside() -> bool:
    """Whether a non-reentrant checkpoint drops or recomputes the tensors that are saved now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def adapt_recomputation(adapt: Callable[[Function, Sequence[Any]], Function]) -> None:
    """As a non-reentrant checkpoint starts, ``adapt(recompute, args)`` gives the function that its backward runs.

    That function's last arguments stand for ``args``.
    """
    build = checkpoint._CheckpointFrame.__init__

    def initialise(self: Any, recompute: Function, *args: Any, **kwargs: Any) -> None:
        build(self, adapt(recompute, sys._getframe(1).f_locals.get("args", ())), *args, **kwargs)

    checkpoint._CheckpointFrame.__init__ = initialise  # type: ignore[assignment, method-assign]


def adapt_reentrant(adapt: Callable[[Function, Function, Sequence[Any]], Any]) -> None:
    """A reentrant checkpoint becomes ``adapt(apply, function, args)``. ``apply(function, *args)`` is the original."""

    def apply(cls: type, function: Function, preserve: bool, *args: Any) -> Any:
        original = super(checkpoint.CheckpointFunction, cls).apply  # type: ignore[misc, arg-type]
        return adapt(lambda run, *inputs: original(run, preserve, *inputs), function, args)

    checkpoint.CheckpointFunction.apply = classmethod(apply)  # type: ignore[assignment, method-assign]


def shielded() -> AbstractContextManager[Any]:
    """Inside, a checkpoint around the caller does not count what is saved."""
    return (
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda item: item)
        if is_inside()
        else nullcontext()
    )
