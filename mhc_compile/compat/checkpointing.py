"""Hooks into ``torch.utils.checkpoint``, which has none for code that runs around its function."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _pop_mode_temporarily

Function = Callable[..., Any]

_SELECTING = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)
_NONE = nullcontext()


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

    methods = {name: vars(checkpoint.CheckpointFunction)[name] for name in ("forward", "backward")}
    unpatched: Any = type("CheckpointFunction", (torch.autograd.Function,), methods)

    def apply(cls: type, function: Function, preserve: bool, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return unpatched.apply(function, preserve, *args)
        original = super(checkpoint.CheckpointFunction, cls).apply  # type: ignore[misc, arg-type]
        return adapt(lambda run, *inputs: original(run, preserve, *inputs), function, args)

    checkpoint.CheckpointFunction.apply = classmethod(apply)  # type: ignore[assignment, method-assign]


def unselected() -> AbstractContextManager[Any]:
    """Inside, selective checkpointing does not see the ops. It would count them, and make them run as ATen ops."""
    depth = torch._C._len_torch_dispatch_stack()
    return (
        _pop_mode_temporarily()
        if depth and isinstance(torch._C._get_dispatch_stack_at(depth - 1), _SELECTING)
        else _NONE
    )


def shielded() -> AbstractContextManager[Any]:
    """Inside, a checkpoint around the caller does not count what is saved."""
    return (
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda item: item)
        if is_inside()
        else nullcontext()
    )
