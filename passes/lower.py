"""Put the mHC that a model spells out on our ops. Its parameters become the mixers, and stay where they are."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer

from mhc_compile import definition, kernels, ops
from mhc_compile.compat import tensors
from mhc_compile.gates import layouts
from mhc_compile.gates.layouts import Factors
from mhc_compile.options import Tuning
from mhc_compile.passes import nodes, regions
from mhc_compile.passes.detect import Detection
from mhc_compile.passes.elements import Values, sizes
from mhc_compile.passes.projections import Row
from mhc_compile.passes.recompute import STEP, Scheduled
from mhc_compile.passes.spelled import Step
from mhc_compile.passes.streams import Operand, laid_out, memory_order


def lower(found: Detection, tuning: Tuning) -> fx.Graph:
    """A new flat graph, in which a read follows every write, ready to be fused with it."""
    for step in found.spelled.steps:
        _fix_numbers(step)
    return _Lowering(found, tuning).build()


def _fix_numbers(step: Step) -> None:
    """Guard on the symbolic numbers and sizes that the program was made for. Only the tokens may vary."""
    tokens = nodes.example(step.streams.node).numel() // step.streams.size
    for number in (number for search in step.searches for number in search.numbers):
        float(number)
    for node in step.parameters:
        int(nodes.example(node).numel())
    seen = (node for search in step.searches for node in search.seen)
    for node in filter(nodes.is_tensor, (*seen, *(step.traced.values if step.traced else ()))):
        own, rest = divmod(nodes.elements(node), tensors.hint(tokens) or 1)
        if own and not rest:
            bool(nodes.example(node).numel() == tokens * own)


def _pieces(node: fx.Node, factors: Factors) -> list[tuple[Any, bool]]:
    """The node's axes cut where tokens meet their own elements: each size, and whether it is the tokens'."""
    pieces = []
    for size, axis in zip(nodes.example(node).shape, layouts.by_axis(factors, sizes(node)), strict=True):
        is_alone = sum(item.is_token for item in axis) == 1
        pieces += [
            (size // layouts.own_size(axis) if item.is_token and is_alone else item.size, item.is_token)
            for item in axis
        ]
    return pieces


def _leads(factors: Factors) -> bool:
    return not layouts.has_tokens(factors[1:])


def by_token(value: Operand, values: Values, shape: Any = list) -> Operand:
    """These values of their node's tensor as ``[tokens, *index.shape]``. Without tokens the first size is 1."""
    index, size = values.index, values.size
    if not _leads(values.factors):
        pieces = _pieces(values.node, values.factors)
        order = sorted(range(len(pieces)), key=lambda at: not pieces[at][1])
        value = value.reshape(shape(size for size, _ in pieces)).permute(order)
    value, whole = value.reshape(-1, size), np.arange(size)
    if index.shape[1:] == (size,) and (index == whole).all():
        return value.reshape(-1, 1, size).expand(-1, *index.shape)
    if np.array_equal(index.ravel(), whole):
        return value.reshape(-1, *index.shape)
    if np.array_equal(index.T.ravel(), whole):
        return value.reshape(-1, *index.T.shape).transpose(1, 2)
    return value[:, index.ravel().tolist()].reshape(-1, *index.shape)


class _Lowering:
    def __init__(self, found: Detection, tuning: Tuning) -> None:
        self.found, self.tuning, steps = found, tuning, found.spelled.steps
        self.graph = fx.Graph()
        self.tracer = GraphAppendingTracer(self.graph)
        self.copies: dict[fx.Node, fx.Node] = {}
        self.streams: dict[Any, tuple[Operand, torch.dtype]] = {}  # as [tokens, n, C], by the key of their values
        self.results: dict[Step, list[Operand]] = {}  # the read and the gates
        self.writes = {step.write.add: step for step in steps if step.write}
        self.made_by = {node: step for step in steps for node in step.handed_on}
        self.made_by |= {step.read.result.node: step for step in steps if step.read}
        self.sources = {step.following: step for step in steps if step.following}

    def build(self) -> fx.Graph:
        removable = set()
        for node in self.found.graph.nodes:
            last = next(iter(reversed(self.graph.nodes)), None)
            if node in self.writes:
                self.copies[node] = self._write(self.writes[node])
            elif node in self.found.spelled.dropped:
                continue
            elif node in self.made_by:
                self.copies[node] = self._result(self.made_by[node], node)
            else:
                self.copies[node] = self._copy(node)
            added = regions.label_since(self.graph, last, node)
            if node in self.found.spelled.replaced:
                removable.update(added)
        for node in reversed(self.graph.nodes):
            if node in removable and not node.users and node.target not in (ops.read, ops.write):
                self.graph.erase_node(node)
        return self.graph

    def _copy(self, node: fx.Node) -> fx.Node:
        if node.target is nodes.edited:
            return self._node(node.all_input_nodes[0])
        return self.graph.node_copy(node, self._node)

    def _node(self, node: fx.Node) -> fx.Node:
        """A step runs with its write, so what it computes from parameters may not be there yet."""
        return self.copies.get(node) or self._copy(node)

    def _value(self, node: fx.Node) -> Operand:
        return fx.Proxy(self._node(node), self.tracer)

    def _shape(self, wanted: Any, like: fx.Node) -> list[Any]:
        """Sizes for a reshape. Symbolic ones are taken from another tensor, or left to be inferred."""
        known, shape = {tensors.expression(size): dim for dim, size in enumerate(nodes.example(like).shape)}, []
        for size in wanted:
            if isinstance(key := tensors.expression(size), int) or key.is_number:
                shape.append(int(key))
            elif key in known:
                shape.append(self._value(like).size(known[key]))
            else:
                shape.append(int(size) if any(type(item) is int and item < 0 for item in shape) else -1)
        return shape

    def _by_token(self, values: Values, value: Operand = None) -> Operand:
        value = self._value(values.node) if value is None else value
        return by_token(value, values, lambda wanted: self._shape(wanted, values.node))

    def _like(self, value: Operand, node: fx.Node, factors: Factors, streams: fx.Node) -> fx.Node:
        """``[tokens, …]`` with the node's shape, dtype and strides."""
        example = nodes.example(node)
        if not _leads(factors):
            pieces = _pieces(node, factors)
            order = sorted(range(len(pieces)), key=lambda at: not pieces[at][1])
            value = value.reshape(self._shape((pieces[at][0] for at in order), streams)).permute(
                np.argsort(order).tolist()
            )
        value = value.reshape(self._shape(example.shape, streams)).to(example.dtype)
        value = laid_out(value if example.requires_grad else value.detach(), memory_order(example))
        value.node.meta["example_value"] = example
        return value.node

    def _streams(self, values: Values, dtype: torch.dtype | None = None) -> tuple[Operand, torch.dtype]:
        wanted = self.tuning.stream_dtype or dtype
        if values.key not in self.streams:
            own = wanted or values.dtype
            self.streams[values.key] = self._by_token(values, self._value(values.node).to(own)), own
        value, own = self.streams[values.key]
        return (value, own) if wanted in (None, own) else (value.to(wanted), wanted)

    def _matrix(self, rows: Sequence[Row], length: int) -> list[Operand]:
        """These rows, in as few pieces as they lie in."""
        parts = []
        starts = (row._replace(row=row.row - at) for at, row in enumerate(rows))  # equal along a run of rows
        for key, group in itertools.groupby(zip(starts, rows, strict=True), operator.itemgetter(0)):
            run, whole = [row for _, row in group], self._value(key.node)
            whole = whole.reshape(length, -1).t() if key.across else whole.reshape(-1, length)
            is_all = len(run) * length == nodes.elements(key.node)
            parts.append(whole if is_all else whole[run[0].row : run[0].row + len(run)])
        return parts

    def _mixer(self, step: Step, like: dict[str, Any]) -> list[Operand]:
        """Where a part is one parameter, that is used as it is."""
        length, weights = step.streams.index.size, []
        for projection in step.projections:
            gains = [gain.to(**like) for row in projection.gains for gain in self._matrix([row], length)]
            weights += [math.prod(gains, start=part) for part in self._matrix(projection.rows, length)]
        flat = [self._value(node).reshape(-1) for node in step.parameters]
        for at, node in enumerate(step.parameters):
            if not nodes.is_float(node) or nodes.device(node) != like["device"]:
                flat[at] = flat[at].to(**like)

        def joined(parts: list[Operand], *shape: int) -> Operand:
            if not parts:
                return self.tracer.create_proxy("call_function", torch.empty, (shape,), like)
            return parts[0] if len(parts) == 1 else torch.cat([part.to(**like) for part in parts])

        return [joined(weights, 0, length), joined(flat[:1], 0), joined(flat[1:], 0)]

    def _run(self, step: Step) -> list[Operand]:
        """No kernel writes alone, so a step without a read gets one that nothing uses."""
        if step not in self.results:
            (values, dtype), rule, at = self._streams(step.streams), step.rule, step.streams.node
            device, width = nodes.device(at), step.streams.index.shape[1]
            mixer = self._mixer(step, {"dtype": definition.coefficient_dtype(dtype), "device": device})
            arguments = (values, *mixer, rule.text, kernels.choose(self.tuning.kernels, device, dtype, rule))
            call = self.tracer.create_proxy("call_function", ops.read, arguments, {}, "mhc")
            tokens = [nodes.example(at).numel() // step.streams.size]
            call.node.meta[STEP] = Scheduled(at, rule, self.tuning.recompute, dtype, width, tokens)
            self.results[step] = [
                self.tracer.create_proxy("call_function", operator.getitem, (call, index), {}, f"mhc_{part}")
                for index, part in enumerate(("read", "gates"))
            ]
        return self.results[step]

    def _result(self, step: Step, node: fx.Node) -> fx.Node:
        hidden, gates = self._run(step)
        if step.read is not None and node is step.read.result.node:
            return self._like(hidden, node, step.read.result.factors, step.streams.node)
        small, start = step.traced.values[node], step.handed_on[node]  # type: ignore[union-attr]
        return self._like(gates[:, start : start + small.elements.size], node, small.factors, step.streams.node)

    def _write(self, step: Step) -> fx.Node:
        write = step.write
        assert write is not None
        values, dtype = self._streams(write.streams, write.result.dtype)
        tokens = values.size(0)
        if (source := self.sources.get(step)) is not None:
            gates = self._run(source)[1]
            gates = gates if source.rule.next_gates == step.rule.gates else gates[:, : step.rule.gates]
        else:
            parts = (self._by_token(item).reshape(-1, item.index.size).expand(tokens, -1) for item in step.gates)
            gates = torch.cat([part.to(definition.coefficient_dtype(dtype)) for part in parts], 1)
        branch, *others = map(self._by_token, write.branches)
        if others or not layouts.has_tokens(write.branches[0].factors):
            branch = sum(others, branch).expand(tokens, -1)
        written = self.tracer.create_proxy("call_function", ops.write, (values, branch, gates), {}, "mhc_streams")
        self.streams[write.result.key] = written, dtype
        self._run(step)
        in_order = written if write.result.index[0, 1] == 1 else written.transpose(1, 2)
        return self._like(in_order, write.add, write.result.factors, write.streams.node)
