"""Saving a tensor for several backward nodes, such that saved-tensor hooks pack it once and unpack it once.

with torch.autograd.graph.save_on_cpu():    # copies whatever a node saves, however often it was saved before
    with sharing(earlier):                  # in here, those of `earlier` take the copy that is there already
        Function.apply(...)
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mhc_compile.compat import checkpointing, tensors

_latest = WeakIdKeyDictionary()  # a tensor's last packing. Only the nodes that saved it keep that alive.
_UNHOOKED = contextlib.nullcontext()


class _Packed:
    def __init__(self, tensor: Tensor, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self.source, self._shape, self._unpack = (pack, tensors.version(tensor)), tensor.shape, unpack
        self._packed = pack(tensor[..., :1, :] if _is_copies(tensor) else tensor)
        self.savers = self._served = 0
        self._unpacked: Tensor | None = None

    def unpack(self) -> Tensor:
        """The unpacked tensor is held until each saver has had it."""
        tensor = self._unpack(self._packed) if self._unpacked is None else self._unpacked
        self._served += 1
        self._unpacked = tensor if self._served % self.savers else None
        return tensor if tensor.shape == self._shape else tensor.expand(self._shape)


def _is_copies(tensor: Tensor) -> bool:
    """A chain opens on n copies of one tensor, which a hook would spell out."""
    return tensor.ndim > 1 and not tensor.stride(-2)


@contextlib.contextmanager
def unhooked() -> Iterator[None]:
    """Inside, no saved-tensor hooks are on. ``torch.func.vjp`` refuses to run under any."""
    autograd, popped = torch._C._autograd, []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        popped.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            autograd._push_saved_tensors_default_hooks(*hooks)


def sharing(earlier: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """A checkpoint's hooks copy nothing and count what is saved, so they are left alone."""
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(False)) is None or checkpointing.is_inside():
        return _UNHOOKED
    pack, unpack = hooks
    known = {id(item): found() for item in earlier if (found := _latest.get(item)) is not None}

    def pack_once(tensor: Tensor) -> _Packed:
        packed = known.pop(id(tensor), None)
        if packed is None or packed.source != (pack, tensors.version(tensor)):
            _latest[tensor] = weakref.ref(packed := _Packed(tensor, pack, unpack))
        packed.savers += 1
        return packed

    return torch.autograd.graph.saved_tensors_hooks(pack_once, _Packed.unpack)
