"""Put the mHC that a model spells out on our ops. Its parameters become the mixers, and stay where they are."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer

from mhc_compile import definition, kernels, ops
from mhc_compile.compat import dynamo, tensors
from mhc_compile.definition import Rule
from mhc_compile.options import Tuning
from mhc_compile.passes import nodes, regions
from mhc_compile.passes.detect import Detection
from mhc_compile.passes.elements import Ref, sizes
from mhc_compile.passes.recompute import STEP, Scheduled
from mhc_compile.passes.spelled import Read, Write
from mhc_compile.passes.spelled_gates import Row
from mhc_compile.passes.streams import laid_out, memory_order


def lower(found: Detection, tuning: Tuning) -> fx.Graph:
    """A new flat graph, in which a read follows every write, ready to be fused with it."""
    return _Lowering(found, tuning).build()


class _Lowering:
    def __init__(self, found: Detection, tuning: Tuning) -> None:
        self.found, self.tuning = found, tuning
        self.graph = fx.Graph()
        self.tracer = GraphAppendingTracer(self.graph)
        self.copies: dict[fx.Node, fx.Node] = {}
        self.streams: dict[fx.Node, tuple[Any, torch.dtype]] = {}  # as [tokens, n, C]
        self.results: dict[Read, tuple[Any, Any, Rule]] = {}  # the read and the gates
        self.writes = {write.add: write for write in found.spelled.writes}
        self.reads = {node: read for read in found.spelled.reads for node in read.results}
        self.read_of = {read.streams.node: read for read in reversed(found.spelled.reads)}
        self.write_with = {write.res: write for write in found.spelled.writes}
        self.barriers = [  # a read must not move above a change of grad mode, or of a parameter
            at
            for node, at in found.facts.order.items()
            if dynamo.sets_grad(node) is not None or nodes.mutated(node) in found.facts.static
        ]

    def build(self) -> fx.Graph:
        removable = set()
        for node in self.found.graph.nodes:
            last = next(iter(reversed(self.graph.nodes)), None)
            if node in self.writes:
                self.copies[node] = self._like(self._write(self.writes[node]), node, self.writes[node].streams.node)
            elif node in self.reads:
                read = self.reads[node]
                self.copies[node] = self._like(self._result(read, node), node, read.streams.node)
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
        """A read moves up to the write before it, so what it computes from parameters may not be there yet."""
        return self.copies.get(node) or self._copy(node)

    def _value(self, node: fx.Node) -> Any:
        return fx.Proxy(self._node(node), self.tracer)

    def _like(self, value: Any, node: fx.Node, streams: fx.Node) -> fx.Node:
        """The value with the node's shape, dtype and strides. Symbolic sizes are taken from the streams."""
        example = nodes.example(node)
        known = {tensors.expression(size): dim for dim, size in enumerate(nodes.example(streams).shape)}
        shape = [tensors.expression(size) for size in example.shape]
        unknown = [size for size in shape if size not in known and not isinstance(size, int) and not size.is_number]
        if len(unknown) > 1:
            value = value.reshape(fx.Proxy(self._copy(node), self.tracer).size())
        else:
            source = self._value(streams)
            value = value.reshape(
                [
                    -1 if size in unknown else int(size) if size == hint else source.size(known[size])
                    for size, hint in zip(shape, sizes(node), strict=True)
                ]
            )
        value = laid_out(value.to(example.dtype), memory_order(example))
        value.node.meta["example_value"] = example
        return value.node

    def _streams(self, ref: Ref, dtype: torch.dtype | None = None) -> tuple[Any, torch.dtype]:
        (n, width), wanted = ref.places.shape, self.tuning.stream_dtype or dtype
        if ref.node not in self.streams:
            own, value = wanted or ref.dtype, self._value(ref.node)
            if ref.places[-1, 0]:
                self.streams[ref.node] = value.to(own).reshape(-1, n, width), own
            else:
                self.streams[ref.node] = value.to(own).reshape(-1, 1, width).expand(-1, n, width), own
        value, own = self.streams[ref.node]
        return (value, own) if wanted in (None, own) else (value.to(wanted), wanted)

    def _matrix(self, rows: Sequence[Row | None], length: int, fill: float, like: dict[str, Any]) -> Any:
        """These rows as one tensor. Where they are a whole parameter in order, that is used as it is."""
        parts: list[Any] = []
        starts = (row and row._replace(row=row.row - at) for at, row in enumerate(rows))  # equal along a run of rows
        for key, group in itertools.groupby(zip(starts, rows, strict=True), operator.itemgetter(0)):
            run = [row for _, row in group]
            if key is None or run[0] is None:
                parts.append(self.tracer.create_proxy("call_function", torch.full, ((len(run), length), fill), like))
                continue
            whole = self._value(key.node)
            whole = whole.reshape(length, -1).t() if key.across else whole.reshape(-1, length)
            if len(run) == len(rows) and len(run) * length == nodes.example(key.node).numel():
                return whole
            parts.append(whole[run[0].row : run[0].row + len(run)].to(**like))
        return torch.cat(parts)

    def _mixer(self, read: Read | None, rule: Rule, width: int, like: dict[str, Any]) -> list[Any]:
        """Rows that the model has no use for are zero."""
        n, groups = rule.streams, [None] * 3
        if read is not None:
            groups = [read.pre.logits, *(part and part[1].logits for part in (read.post, read.matrix))]  # type: ignore[list-item]
        weights, biases = list[Row | None](), list[Row | None]()
        for logits, count in zip(groups, (n, n, rule.entries), strict=True):
            weights += logits.weight if logits else [None] * count
            biases += (logits and logits.bias) or [None] * count
        weight = self._matrix(weights, n * width, 0, like)
        if read is not None and (gain := read.pre.logits.gain) is not None:
            weight = weight.to(**like) * self._matrix([gain], n * width, 1, like).to(**like)
        scale = self._matrix([logits and logits.scale for logits in groups], 1, 1, like).reshape(-1)
        if any(logits and logits.factor != 1 for logits in groups):
            scale = torch.stack(
                [scale[at].to(**like) * (logits.factor if logits else 1) for at, logits in enumerate(groups)]
            )
        return [weight, self._matrix(biases, 1, 0, like).reshape(-1), scale]

    def _read(self, read: Read | None, streams: tuple[Any, torch.dtype], rule: Rule, at: fx.Node) -> None:
        """Without ``read`` it only completes a write, since no kernel does that alone."""
        (values, dtype), device = streams, nodes.device(at)
        width = int(nodes.example(at).shape[-1])  # a mixer has one width, so the graph must too
        if read is not None and read.matrix is not None:
            user = self.write_with.get(read.matrix[0])
            rule = rule._replace(transposed=read.matrix[1].swapped != bool(user and user.res_transposed))
        mixer = self._mixer(read, rule, width, {"dtype": definition.coefficient_dtype(dtype), "device": device})
        arguments = (values, *mixer, rule.text, kernels.choose(self.tuning.kernels, device, dtype))
        call = self.tracer.create_proxy("call_function", ops.read, arguments, {}, "mhc")
        call.node.meta[STEP] = Scheduled(at, rule, self.tuning.recompute, dtype, width, nodes.example(at).shape[:-2])
        if read is not None:
            hidden, gates = (
                self.tracer.create_proxy("call_function", operator.getitem, (call, index), {}, f"mhc_{part}")
                for index, part in enumerate(("read", "gates"))
            )
            self.results[read] = hidden, gates, rule

    def _result(self, read: Read, node: fx.Node) -> Any:
        if read not in self.results:
            self._read(read, self._streams(read.streams), read.rule, read.node)
        (hidden, gates, rule), n = self.results[read], read.n
        if read.matrix is None or node is not read.matrix[0]:
            return hidden if node is read.node else gates[:, :n]
        matrix = gates[:, n:].reshape(-1, n, n)
        return matrix if rule.transposed == read.matrix[1].swapped else matrix.transpose(1, 2)

    def _gates(self, write: Write, dtype: torch.dtype) -> Any:
        """Those of the read that made them, or else a copy of the model's tensors, as after a graph break."""
        read = self.reads.get(write.post)
        if read is not None and read.post and read.results[1:] == [write.post, *filter(None, [write.res])]:
            _, gates, rule = self.results[read]
            oriented = read.matrix is None or rule.transposed == (read.matrix[1].swapped != write.res_transposed)
            if oriented and bool(rule.entries) == (write.res is not None):
                return gates
        n, parts = write.n, [self._value(write.post).reshape(-1, write.n)]
        if write.res is not None:
            res = self._value(write.res).reshape(-1, n, n)
            parts.append((res.transpose(1, 2) if write.res_transposed else res).reshape(-1, n * n))
        return torch.cat([part.to(definition.coefficient_dtype(dtype)) for part in parts], 1)

    def _may_move(self, read: Read, write: Write) -> bool:
        """Whether the read can run with the write before it."""
        order = self.found.facts.order
        is_barred = any(order[write.add] < at < order[read.node] for at in self.barriers)
        fits = (read.n, read.width) == (write.n, write.width) and (read.matrix is None or write.res is not None)
        return fits and not is_barred

    def _write(self, write: Write) -> Any:
        values, dtype = self._streams(write.streams, write.dtype)
        arguments = values, self._value(write.branch).reshape(-1, write.width), self._gates(write, dtype)
        written = self.tracer.create_proxy("call_function", ops.write, arguments, {}, "mhc_streams")
        self.streams[write.add] = written, dtype

        read, mixes = self.read_of.get(write.add), write.res is not None
        read = read if read is not None and self._may_move(read, write) else None
        rule = read.rule if read else Rule(write.n, "identity", 1)
        rule = rule._replace(mixing="sinkhorn") if mixes and not rule.entries else rule
        self._read(read, (written, dtype), rule, write.add)
        return written
