"""The streams that travel beside a hidden state, and finding them again from an alias of it.

FSDP2, pipelines and plain loops hand a hidden state on where no tape sees it, so streams are also filed under its
storage. An entry lives as long as the tensor object, not its storage: a backward graph may save that storage, and the
streams point to that graph.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mhc_compile import definition, ops
from mhc_compile.compat import tensors
from mhc_compile.definition import Rule

EDITED = "it was edited in place where no op could be seen, or through another view"
REPLACED = "its data attribute was assigned to"
SLICED = "it was sliced, or its channels were regrouped"
DETACHED = "it was detached outside the model"
REENTRANT = (
    "it crossed an autograd.Function that runs layers, which would lose the streams' gradient "
    "(torch.utils.checkpoint works inside the model, and anywhere with use_reentrant=False)"
)

Geometry = tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype]


class ChainPosition(NamedTuple):
    """Where a chain stands, in one forward pass."""

    chain: int
    position: int
    axis: int
    width: int
    rule: Rule
    root: int  # the serial of the call that is the forward pass
    opening: int  # and that of the chain's opening in it
    age: int  # larger for a later write
    kinds: frozenset[str] = frozenset()  # of the ops on the trunk since the site
    in_whole_pass: bool = False  # the forward pass is a whole model's, not that of a block on its own
    may_continue_outside: bool = False  # just found in a block that no module encloses, so the next may lengthen it

    def after(self, axes: Mapping[int, int], kinds: frozenset[str]) -> "ChainPosition | None":
        """Where it stands after a route that moves the axes so, unless that splits its channels."""
        if self.axis not in axes:
            return None
        unchanged = axes[self.axis] == self.axis and not kinds
        return self if unchanged else self._replace(axis=axes[self.axis], kinds=self.kinds | kinds)


class Rectifying(tuple[Tensor, ...]):
    """A replay list whose writes each start with a ReLU."""


class StreamState:
    """The streams and gates behind one tensor. For a DTensor they are this rank's."""

    watched = False  # a hook has seen the tensor
    left_graph = False  # a graph made them, and has filed them
    owes_relu = False  # the tensor has passed one, which the next write can apply to the streams
    pinned = False  # a checkpoint's recomputation will need the streams

    def __init__(
        self, at: ChainPosition, streams: Tensor, gates: Tensor, tensor: Tensor, replay: Sequence[Tensor] = ()
    ) -> None:
        self.at, self.gates = at, gates
        self.replay = replay  # the recompute block so far: earlier streams, then each write since
        self.dtype = streams.dtype
        made = tensor if torch.is_grad_enabled() else tensors.base(tensor)  # such a view has no node of its own
        self.edge = (made.grad_fn, made.output_nr) if tensor.requires_grad else None
        self.streams_edge = streams.grad_fn, streams.output_nr
        self._streams: Tensor | None = streams

    @property
    def streams(self) -> Tensor:
        return self.written.relu() if self.owes_relu else self.written

    @property
    def written(self) -> Tensor:
        """They are rebuilt if a second site continues them."""
        if self._streams is not None:
            return self._streams
        tokens, (streams, *writes) = self.gates.shape[:-1], self.replay
        streams = streams.reshape(*tokens, *streams.shape[-2:])
        writes = [item.reshape(*tokens, item.shape[-1]) if item.ndim else item for item in writes]
        with definition.without_autocast(streams.device):
            for write in ops.each_write(writes):
                streams = definition.write(streams.relu() if type(self.replay) is Rectifying else streams, *write)
        return streams

    def take(self) -> None:
        """Let go of streams that the backward can rebuild. It keeps their tensor alive, and they would live as long."""
        if self.replay and not self.pinned:
            self._streams = None


class _Filed(NamedTuple):
    state: StreamState
    geometry: Geometry
    version: int | None
    anchor: weakref.ref[Tensor]


filed: dict[int | None, _Filed] = {}


def _geometry(tensor: Tensor) -> Geometry:
    local = tensors.local(tensor)
    return tuple(local.shape), local.stride(), int(local.storage_offset()), local.dtype


def send(tensor: Tensor, state: StreamState) -> None:
    key, base = tensors.storage_id(tensor), tensors.base(tensor)
    if key is not None and tensors.is_concrete(tensors.local(tensor)):
        anchor = base if base.grad_fn is not None or tensor.grad_fn is None else tensor
        reference = weakref.ref(anchor, functools.partial(filed.pop, key))  # Python code would swallow a Ctrl-C
        filed[key] = _Filed(state, _geometry(tensor), tensors.version(tensor), reference)


def end_pass(root: int) -> None:
    """Free a forward pass's streams, which would live as long as their read is saved."""
    for key, entry in filed.copy().items():
        if entry.state.at.root == root:
            filed.pop(key, None)


def receive(tensor: Tensor) -> StreamState | str | None:
    """The tensor's streams; or what has parted it from them; or None if it had none."""
    entry = filed.get(tensors.storage_id(tensor)) if filed else None
    if entry is None:
        return None
    state = entry.state
    if state.edge is not None and state.edge[0] is not None and tensor.is_leaf and torch.is_grad_enabled():
        return DETACHED
    if tensors.version(tensor) != entry.version:
        return EDITED
    geometry = _geometry(tensor)
    if geometry == entry.geometry:
        return state
    (sizes, strides, *rest), (old_sizes, old_strides, *old_rest) = geometry, entry.geometry
    channels = (old_sizes[state.at.axis], old_strides[state.at.axis])
    axis = next((axis for axis in range(-1, -len(sizes) - 1, -1) if (sizes[axis], strides[axis]) == channels), None)
    same_elements = (
        _is_dense(sizes, strides)
        and _is_dense(old_sizes, old_strides)
        and torch.Size(sizes).numel() == torch.Size(old_sizes).numel()
    )
    return _aligned(entry, tensor, axis) if axis is not None and same_elements and rest == old_rest else SLICED


def _is_dense(sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _token_order(sizes: tuple[int, ...], strides: tuple[int, ...], axis: int) -> tuple[list[int], list[int]]:
    """The token axes from the outermost in memory to the innermost, and their sizes."""
    tokens = [pair for dim, pair in enumerate(zip(sizes, strides, strict=True)) if dim != len(sizes) + axis]
    order = sorted(range(len(tokens)), key=lambda dim: -tokens[dim][1])
    return order, [tokens[dim][0] for dim in order]


def _aligned(entry: _Filed, tensor: Tensor, axis: int) -> StreamState:
    """The streams with the token axes of ``tensor``, a reshaped or transposed view of theirs."""
    state = entry.state
    old, _ = _token_order(*entry.geometry[:2], state.at.axis)
    new, sizes = _token_order(*_geometry(tensor)[:2], axis)

    def follow(value: Tensor) -> Tensor:
        in_memory_order = value.movedim(old, list(range(len(old)))).reshape(*sizes, *value.shape[len(old) :])
        return in_memory_order.movedim(list(range(len(new))), new).contiguous()

    return StreamState(state.at._replace(axis=axis), follow(state.streams), follow(state.gates), tensor)
