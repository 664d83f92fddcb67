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
_hidden = contextvars.ContextVar[object]("mhc_hidden_mode", default=None)  # the mode that ``unselected`` has taken off
_EARLY = "_mhc_saved_early"  # an attribute of a tensor: a pack hook, and what it made of the tensor
_VIEWS, _PRODUCTS = ("ViewBackward0", "UnsafeViewBackward0"), ("MmBackward0", "AddmmBackward0")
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
        token = _hidden.set(mode)
        try:
            yield
        finally:
            _hidden.reset(token)


def is_selective() -> bool:
    """Inside ``unselected``: whether it has hidden a selective checkpoint."""
    return _hidden.get() is not None


def save_early(tensor: torch.Tensor) -> None:
    """Have the checkpoint count a tensor now that a later op may save, under ``saving``."""
    if tensor.requires_grad:
        pack = torch._C._autograd._top_saved_tensors_default_hooks(False)[0]
        vars(tensor)[_EARLY] = pack, pack(tensor)


def saving(streams: torch.Tensor, last_branch: torch.Tensor | None) -> AbstractContextManager[Any]:
    """How a checkpoint is to save a site's tensors, inside ``unselected``.

    A recomputation stops at the last tensor that was saved, so a plain block's never runs its last product. A site
    needs that product's result. It is kept, and so is all else but the streams, which were counted earlier.
    """
    if (hidden := _hidden.get()) is not None:
        return _recomputing_only(streams) if isinstance(hidden, _SELECTING[0]) and is_inside() else _NONE
    if last_branch is None or (early := vars(streams).pop(_EARLY, None)) is None:
        return _NONE
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)
    node, key = last_branch.grad_fn, id(streams)
    while node is not None and node.name() in _VIEWS:
        node = node.next_functions[0][0]
    if pack is not early[0] or node is None or node.name() not in _PRODUCTS:
        return _NONE

    def keep(item: torch.Tensor) -> tuple[Any, int | None]:
        return (early[1], None) if id(item) == key else (item.detach(), item._version)

    def take(packed: tuple[Any, int | None]) -> torch.Tensor:
        item, version = packed
        if version not in (None, getattr(item, "_version", None)):
            raise RuntimeError(
                "A branch's output or a mixer was modified in place before the backward, which needs it."
            )
        return unpack(item) if version is None else item

    return torch.autograd.graph.saved_tensors_hooks(keep, take)


def _recomputing_only(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """The backward takes this tensor from the recomputation, and other activations from copies.

    A selective checkpoint misses an in-place edit of a product that it has cached, and so makes that edit twice. That
    does no harm to a plain block, whose backward never needs its last branch's output. A site's backward does.
    The checkpoint still sees every tensor, since it counts them.
    """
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
