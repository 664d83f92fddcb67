"""Arithmetic on streams: to and from the model's layout, and through the ops on the trunk.

It works alike on tensors, for the recorder, and on FX proxies, for the rewrite.
Streams are ``[*tokens, n, C]`` whatever the trunk's layout: the token axes keep the trunk's order.
"""

import abc
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mhc_compile import kernels
from mhc_compile.compat import tensors
from mhc_compile.definition import coefficient_dtype
from mhc_compile.passes import nodes, trunk
from mhc_compile.passes.layout import Connection
from mhc_compile.passes.sums import Term
from mhc_compile.passes.trunk import Kind, Step

Operand = Any  # a tensor, or an fx.Proxy, which records what is done to it as it would be done to a tensor


class Streams(NamedTuple):
    """The streams and gates behind one tensor of the trunk, and that tensor's channel axis."""

    values: Operand
    gates: Operand
    number: int
    axis: int
    dtype: torch.dtype
    device: torch.device
    factor: Operand = None  # a blend that the next write will apply: each stream times this 0-dim tensor,
    shift: Operand = None  # plus this, of the trunk's shape, if there is one

    def blended(self) -> "Streams":
        """The streams with their blend applied, for any use but a write."""
        if self.factor is None:
            return self
        values = self.values * self.factor
        values = values if self.shift is None else values + channels_last(self.shift, self.axis).unsqueeze(-2)
        return self._replace(values=values.to(self.dtype), factor=None, shift=None)

    def blend(self, branch: Operand) -> tuple[Operand, ...]:
        """The last arguments of a write."""
        if self.factor is None:
            return ()
        shift = torch.zeros_like(branch) if self.shift is None else channels_last(self.shift, self.axis)
        return self.factor, shift.contiguous()

    def cast(self, dtype: torch.dtype, device: torch.device) -> "Streams":
        if (dtype, device) == (self.dtype, self.device):
            return self
        values, gates = self.blended().values, self.gates
        if device != self.device:
            values, gates = values.to(device), gates.to(device)
        return Streams(
            values if dtype == self.dtype else values.to(dtype), gates, self.number, self.axis, dtype, device
        )


def channels_last(value: Operand, axis: int) -> Operand:
    return value if axis == -1 else value.movedim(axis, -1)


def copies(value: Operand, rank: int, count: int) -> Operand:
    """``count`` equal streams that share the memory of a contiguous channels-last tensor."""
    return value.unsqueeze(-2).expand(*[-1] * (rank - 1), count, -1)


def opening_operands(
    start: Operand, mixer: Sequence[Operand], connection: Connection, path: str, example: Tensor
) -> tuple[Operand, Sequence[Operand]]:
    """Streams and a mixer whose read gives the gates for copies of ``start``.

    The copies' projection is that of one, with the weight summed over streams. A kernel takes that one in n slices.
    """
    count = connection.rule.streams
    divides = not (example.shape[connection.axis] % count or connection.rule.static or tensors.placement(example))
    if not divides or path in kernels.TRITON:  # which would compile for seconds at another width
        return copies(start, example.ndim, count), mixer
    weight = mixer[0].unflatten(1, (count, -1)).sum(1, dtype=coefficient_dtype(connection.stream_dtype(example)))
    return start.unflatten(-1, (count, -1)), [weight, *mixer[1:]]


def like(value: Operand, dtype: torch.dtype, axis: int, example: Tensor) -> Operand:
    """A read, with the axes, dtype and memory order of the tensor that it replaces, which later views rely on."""
    if dtype != example.dtype:
        value = value.to(example.dtype)
    if axis == -1 and type(example) is Tensor and example.is_contiguous():
        return value
    value = value if axis == -1 else value.movedim(-1, axis)
    rank, order = example.ndim, memory_order(example)
    wide = [dim for dim, size in enumerate(example.shape) if tensors.hint(size) != 1]
    if [dim for dim in order if dim in wide] == sorted(wide, key=lambda dim: dim == rank + axis):
        return value
    return laid_out(value, order)


def memory_order(example: Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    strides = [tensors.hint(stride) for stride in example.stride()]
    return sorted(range(example.ndim), key=lambda dim: dim if None in strides else -(strides[dim] or 0))


def laid_out(value: Operand, order: list[int]) -> Operand:
    if order == sorted(order):
        return value.contiguous()
    return value.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


class StreamBuilder(abc.ABC):
    """Takes streams along the trunk of a graph. A subclass says what the graph's nodes stand for."""

    @abc.abstractmethod
    def value(self, node: fx.Node) -> Operand: ...

    @abc.abstractmethod
    def size(self, node: fx.Node, dim: int) -> Any: ...

    @abc.abstractmethod
    def mask(self, step: Step) -> Operand:
        """What a dropout step multiplied the trunk by."""

    @abc.abstractmethod
    def run(self, step: Step, source: Operand) -> Operand:
        """The step's ops on another tensor, with the same other operands."""

    def follow(self, streams: Streams, steps: Iterable[Step]) -> Streams:
        return functools.reduce(self.advance, trunk.joined(steps), streams)

    def advance(self, streams: Streams, step: Step) -> Streams:
        detaches = step.kind is Kind.DETACH or (
            nodes.requires_grad(step.source) and not nodes.requires_grad(step.result)
        )
        if not detaches and (folded := self._fold(streams, step)) is not None:
            return folded
        streams = streams.blended()
        if step.kind in (Kind.RESHAPE, Kind.PERMUTE):
            streams = streams._replace(
                values=self.move_tokens(streams.values, 2, step, streams.axis),
                gates=self.move_tokens(streams.gates, 1, step, streams.axis),
                axis=trunk.moved_axis(step, streams.axis),  # type: ignore[arg-type]
            )
        elif step.kind not in (
            Kind.SAME,
            Kind.DETACH,
        ):  # casts wait for the next add, whose dtype is the one that counts
            streams = streams.cast(streams.dtype, nodes.device(step.source))
            streams = scale(streams, self.mask(step)) if step.kind is Kind.DROPOUT else self._replay(streams, step)
        if detaches:
            streams = streams._replace(values=streams.values.detach(), gates=streams.gates.detach())
        return streams

    def _fold(self, streams: Streams, step: Step) -> Streams | None:
        """Leave a scalar factor or a shared summand to the next write, which applies it without a pass of its own."""
        node = step.result
        if step.kind is Kind.SAME:
            return streams
        if not self.may_fold(step) or tensors.placement(nodes.example(node)) or nodes.device(node) != streams.device:
            return None
        shift, others = streams.shift, [item for item in node.args if item is not step.source]
        linear = _is_linear(step)
        shifts = nodes.name(node) == "add" and step.body == (node,) and not node.kwargs and len(others) == 1
        if not linear and not (shifts and nodes.is_tensor(others[0])):
            return None
        factor = streams.gates.new_ones(()) if streams.factor is None else streams.factor
        if linear:
            shift = shift if shift is None else self.run(step, shift)
            return streams._replace(factor=self.run(step, factor).reshape(()), shift=shift)
        added = self.value(others[0]).expand([self.size(node, dim) for dim in range(len(nodes.shape(node)))])  # type: ignore[arg-type]
        return streams._replace(factor=factor, shift=added if shift is None else shift + added)

    @abc.abstractmethod
    def may_fold(self, step: Step) -> bool:
        """Whether the step ran with gradients as they are now, and its operands will stay as they are."""

    def move_tokens(self, value: Operand, own: int, step: Step, axis: int) -> Operand:
        """Follow a reshape or transposition with a tensor that has the token axes and then ``own`` others."""
        rank = len(nodes.shape(step.result))
        if step.kind is Kind.PERMUTE:
            channel = rank + axis
            order = [dim - (dim > channel) for dim in trunk.permutation(step.result) or () if dim != channel]
            return value if order == sorted(order) else value.permute(*order, *range(rank - 1, rank - 1 + own))
        if step.kind is not Kind.RESHAPE or nodes.shape(step.source) == nodes.shape(step.result):
            return value
        channel = rank + (trunk.moved_axis(step, axis) or 0)
        tokens = [self.size(step.result, dim) for dim in range(rank) if dim != channel]
        return value.reshape(*tokens, *(value.size(dim) for dim in range(-own, 0)))

    def _replay(self, streams: Streams, step: Step) -> Streams:
        """Apply a norm, activation, scale or edit to each stream."""
        values, axis, dtype = streams.values, streams.axis, nodes.example(step.source).dtype
        values = values if streams.dtype == dtype else values.to(dtype)
        in_place = any(map(nodes.mutated, step.body))

        def run(value: Operand) -> Operand:
            value = value if axis == -1 else value.movedim(-1, axis)
            return channels_last(self.run(step, value.clone() if in_place else value), axis)

        if trunk.is_relu(step):
            values = values.relu()
        elif _ignores_token_axes(step, axis):
            values = run(values)
        elif _ignores_leading_axes(step):
            values = run(values.movedim(-2, 0)).movedim(0, -2)
        else:
            values = torch.stack([run(values.select(-2, index)) for index in range(streams.number)], -2)
        dtype = nodes.example(step.result).dtype
        return streams._replace(values=values if isinstance(values, fx.Proxy) else values.to(dtype), dtype=dtype)

    def product(self, term: Term, start: Operand = None) -> Operand:
        """A summand, or ``start`` times its factors."""
        first, *factors = (self.value(x) if isinstance(x, fx.Node) else x for x in (term.value, *term.factors))
        return functools.reduce(operator.mul, factors, first if start is None else start)

    def move_gates(self, gates: Operand, steps: Iterable[Step], axis: int) -> Operand:
        for step in trunk.joined(steps):
            gates, axis = self.move_tokens(gates, 1, step, axis), trunk.moved_axis(step, axis) or 0
        return gates


class SiteBuilder(StreamBuilder):
    """Also runs sites."""

    @abc.abstractmethod
    def is_overwritten(self, node: fx.Node, connection: Connection) -> bool:
        """Whether the node's tensor changes in place while the backward may need it."""

    @abc.abstractmethod
    def open(self, start: Operand, connection: Connection) -> Operand:
        """The gates of a chain's first write."""

    @abc.abstractmethod
    def write_read(self, current: Streams, branch: Operand, connection: Connection) -> tuple[Operand, Operand, Operand]:
        """The written streams, their read and the next gates."""

    def connect(self, connection: Connection, arrived: Streams | None, example: Tensor) -> tuple[Operand, Streams]:
        """The read that stands for a sum like ``example``, and its streams. Without ``arrived`` a chain opens."""
        skip, axis, dtype = connection.split.skip, connection.axis, connection.stream_dtype(example)
        if arrived is None:
            assert connection.opening is not None
            start, early = self.opening(skip.value, self.product(skip), axis, connection, example), connection.early
            gates = early.gates(self, connection) if early else self.open(start, connection)
            count = connection.rule.streams
            current = Streams(copies(start, example.ndim, count), gates, count, axis, dtype, example.device)
        else:
            current = arrived.cast(dtype, example.device)
            if skip.factors:
                current = scale(current, self.product(skip, torch.ones_like(self.value(skip.value))))
        values, read, gates = self.write_read(current, self._branch(connection), connection)
        after = Streams(values, gates, current.number, axis, dtype, example.device)
        return self.as_sum(read, dtype, axis, example), after

    def as_sum(self, read: Operand, dtype: torch.dtype, axis: int, example: Tensor) -> Operand:
        return like(read, dtype, axis, example)

    def packed(self, value: Operand, axis: int, copy: bool) -> Operand:
        """Contiguous, with its channels last."""
        value = channels_last(value, axis)
        return value.clone(memory_format=torch.contiguous_format) if copy else value.contiguous()

    def opening(self, node: fx.Node, value: Operand, axis: int, connection: Connection, example: Tensor) -> Operand:
        """The tensor whose copies a chain opens with."""
        wanted = example.device, connection.stream_dtype(example)
        if (nodes.device(node), nodes.example(node).dtype) != wanted or connection.split.skip.factors:
            value = value.to(*wanted)
        return self.packed(value, axis, self.is_overwritten(node, connection))

    def _branch(self, connection: Connection) -> Operand:
        """The sum of everything but the skip, in the trunk's shape, channels last."""
        split = connection.split
        branch = functools.reduce(operator.add, map(self.product, split.nonzero_others))
        if not split.others_have_its_shape:
            branch = branch.expand_as(self.value(split.skip.value))
        return self.packed(
            branch, connection.axis, any([self.is_overwritten(item, connection) for item in split.other_tensors])
        )


def scale(streams: Streams, factor: Operand) -> Streams:
    """Multiply every stream by a tensor of the trunk's shape."""
    streams = streams.blended()
    scaled = streams.values * channels_last(factor, streams.axis).unsqueeze(-2)
    return streams._replace(values=scaled.to(streams.dtype))


def _is_linear(step: Step) -> bool:
    """Whether the step only multiplies the trunk by a scalar, as ``a·h`` and ``h + a·h`` do."""
    own = (step.source, *step.body)
    for node in step.body:
        others = [item for item in node.args if not any(item is part for part in own)]
        form = nodes.name(node), len(others)
        if (
            node.kwargs
            or nodes.mutated(node)
            or form not in (("mul", 1), ("add", 0))
            or not all(map(_is_scalar, others))
        ):
            return False
    return True


def _is_scalar(item: Any) -> bool:
    return isinstance(item, int | float) or (nodes.is_float(item) and set(nodes.shape(item)) <= {1})


def _ignores_token_axes(step: Step, axis: int) -> bool:
    """Whether the step means the same on ``[*tokens, n, C]`` as on each stream."""
    own = (step.source, *step.body)
    shared = (item for node in step.body for item in node.all_input_nodes if nodes.is_tensor(item) and item not in own)
    across = (trunk.reduced_axes(node) for node in step.body)
    return (
        axis == -1
        and all(len(nodes.shape(item)) <= 1 for item in shared)
        and all(axes in (None, [-1]) for axes in across)
        and _ignores_leading_axes(step)
    )


def _ignores_leading_axes(step: Step) -> bool:
    """Whether the step means the same with one more axis in front."""
    return all(_counts_from_the_end(node) or _is_elementwise(nodes.name(node)) for node in step.body)


def _is_elementwise(op: str) -> bool:
    return op == "masked_fill" or (trunk.is_pointwise(op) and op != "prelu")


def _counts_from_the_end(node: fx.Node) -> bool:
    if trunk.reduced_axes(node) != [-1]:
        return False
    spelled = [
        item
        for value in (*node.args, *node.kwargs.values())
        for item in (value if isinstance(value, Sequence) else [value])
    ]
    return nodes.name(node) in ("layer_norm", "rms_norm") or any(type(item) is int and item == -1 for item in spelled)
