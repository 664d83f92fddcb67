"""Hooks into ``torch.utils.checkpoint``, which has none for code that runs around its function."""

import contextvars
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _pop_mode_temporarily

Function = Callable[..., Any]

_SELECTING = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)
_NONE = nullcontext()
_is_caching = contextvars.ContextVar("mhc_is_caching", default=False)  # ``unselected`` hides a checkpoint's forward
REENTRANT = checkpoint.CheckpointFunction.forward.__code__


def is_inside() -> bool:
    """Whether a non-reentrant checkpoint drops or recomputes the tensors that are saved now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) in (checkpoint.__name__, __name__)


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
    return _unselected() if depth and isinstance(torch._C._get_dispatch_stack_at(depth - 1), _SELECTING) else _NONE


@contextmanager
def _unselected() -> Iterator[None]:
    with _pop_mode_temporarily() as mode:
        token = _is_caching.set(isinstance(mode, _SELECTING[0]))
        try:
            yield
        finally:
            _is_caching.reset(token)


def recomputing_only(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Inside ``unselected``, the backward takes this tensor from the recomputation, and other activations from copies.

    A selective checkpoint misses an in-place edit of a product that it has cached, and so makes that edit twice. That
    does no harm to a plain block, whose backward never needs its last branch's output. A site's backward does.
    The checkpoint still sees every tensor, since it counts them.
    """
    if not (_is_caching.get() and is_inside()):
        return _NONE
    (pack, unpack), recomputed = torch._C._autograd._top_saved_tensors_default_hooks(False), id(tensor)

    def unpack_copy(packed: tuple[Any, torch.Tensor | None]) -> torch.Tensor:
        again = unpack(packed[0])
        return again if packed[1] is None else packed[1]

    def pack_copy(item: torch.Tensor) -> tuple[Any, torch.Tensor | None]:
        is_intact = id(item) == recomputed or isinstance(item, torch.nn.Parameter)
        return pack(item), None if is_intact else item.detach().clone()

    return torch.autograd.graph.saved_tensors_hooks(pack_copy, unpack_copy)


def shielded() -> AbstractContextManager[Any]:
    """Inside, a checkpoint around the caller does not count what is saved."""
    return (
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda item: item)
        if is_inside()
        else nullcontext()
    )
