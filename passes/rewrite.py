"""Turn each site's add into a write and a read, and carry the streams along the trunk between them."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer

from mhc_compile import definition, kernels, ops
from mhc_compile.compat import dynamo
from mhc_compile.passes import nodes, regions, trunk
from mhc_compile.passes.detect import Detection
from mhc_compile.passes.layout import Connection, Layout
from mhc_compile.passes.recompute import STEP, Scheduled
from mhc_compile.passes.streams import Operand, SiteBuilder, Streams, opening_operands
from mhc_compile.passes.sums import Split
from mhc_compile.passes.trunk import Kind, Step


def rewrite(found: Detection, layout: Layout, names: Sequence[str]) -> fx.Graph:
    """A new flat graph with the layout's connections. ``names`` has an identifier for each mixer."""
    return Rewriter(found, layout, names).build()


def _path(connection: Connection) -> str:
    example = nodes.example(connection.add)
    return kernels.choose(connection.tuning.kernels, example.device, connection.stream_dtype(example), connection.rule)


class Rewriter(SiteBuilder):
    """Copies the graph node by node, and adds what the streams need beside each."""

    def __init__(self, found: Detection, layout: Layout, names: Sequence[str]) -> None:
        self.found, self.layout, self.names = found, layout, names
        self.graph = fx.Graph()
        self.tracer = GraphAppendingTracer(self.graph)
        self.copies: dict[fx.Node, fx.Node] = {}
        self.streams: dict[fx.Node, Streams] = {}  # behind the trunk's tensors, where a chain continues
        self.masks: dict[fx.Node, Operand] = {}
        self.mixers: list[list[Operand]] = []

        self.connections = {connection.add: connection for connection in layout.connections}
        self.absorbed = {add for connection in layout.connections for add in connection.split.adds[:-1]}
        routes = [item.route for item in layout.connections if item.route] + [item.route for item in layout.departures]
        self.links = {step.result: step for route in routes for step in trunk.joined(route.steps)}
        self.dropouts = {step.result for route in routes for step in route.steps if step.kind is Kind.DROPOUT}

        self.first_readers: dict[fx.Node, list[Connection]] = defaultdict(list)  # of the trunk, in format 1
        for connection in (connection for connection in layout.connections if connection.early):
            self.first_readers[connection.early.candidate.readers[0]].append(connection)
        self.overrides: dict[fx.Node, dict[fx.Node, fx.Node]] = defaultdict(dict)  # inputs of those readers
        self.early_gates: dict[fx.Node, Operand] = {}

    def build(self) -> fx.Graph:
        inputs = self.found.graph.find_nodes(op="placeholder")
        self.copies = {node: self.graph.node_copy(node) for node in inputs}
        for name, specs in zip(self.names, self.layout.mixers, strict=True):
            parts = ("weight", "bias", "scale") if len(specs) > 1 else ("bias",)
            self.mixers.append([self._input(f"{name}_{part}") for part in parts])
        for arrival in self.layout.arrivals:
            node, spec = inputs[arrival.input], arrival.streams
            values, gates = self._input(f"{node.name}_streams"), self._input(f"{node.name}_gates")
            self.streams[node] = Streams(values, gates, spec.shape[0], arrival.axis, spec.dtype, spec.device)
        for node in self.found.graph.nodes:
            if node.op not in ("placeholder", "output") and node not in self.absorbed:
                last = next(iter(reversed(self.graph.nodes)), None)
                self._visit(node)
                regions.label_since(self.graph, last, node)
        results = regions.outputs(self.found.graph)
        leaving = [self.streams[results[departure.output]].blended() for departure in self.layout.departures]
        extra = [value.contiguous().node for item in leaving for value in (item.values, item.gates)]
        self.graph.output((*fx.map_arg(tuple(results), self.copies.__getitem__), *extra))
        return self.graph

    def value(self, node: fx.Node) -> Operand:
        return fx.Proxy(self.copies[node], self.tracer)

    def size(self, node: fx.Node, dim: int) -> Any:
        return self.value(node).size(dim)

    def mask(self, step: Step) -> Operand:
        return self.masks[step.result]

    def run(self, step: Step, source: Operand, keep_examples: bool = False) -> Operand:
        overrides = {step.source: source.node}
        for node in step.body:
            self._switch_gradients(step, False)
            overrides[node] = self._copy(node, overrides)
            if not keep_examples and node.target is not nodes.edited:
                overrides[node].meta = {}
            self._switch_gradients(step, True)
        return fx.Proxy(overrides[step.result], self.tracer)

    def may_fold(self, step: Step) -> bool:
        facts, shared = self.found.facts, (item for item in step.result.all_input_nodes if item is not step.source)
        edited = any(nodes.is_tensor(item) and facts.edited(item, step.result, None) for item in shared)
        return not edited and step.result not in facts.without_gradients

    def _switch_gradients(self, step: Step, enabled: bool) -> None:
        """An in-place op under ``no_grad`` leaves the trunk its gradient, so the ops around its replay need theirs."""
        if step.result in self.found.facts.without_gradients and nodes.requires_grad(step.result):
            self.graph.call_function(dynamo.set_grad_enabled, (enabled,))

    def _input(self, name: str) -> Operand:
        return fx.Proxy(self.graph.placeholder(name), self.tracer)

    def _copy(self, node: fx.Node, overrides: dict[fx.Node, fx.Node]) -> fx.Node:
        def find(item: fx.Node) -> fx.Node:
            return overrides.get(item) or self.copies[item]

        return find(node.all_input_nodes[0]) if node.target is nodes.edited else self.graph.node_copy(node, find)

    def _visit(self, node: fx.Node) -> None:
        for connection in self.first_readers.get(node, ()):
            connection.early.emit(self, connection)
        if node in self.connections:
            self._run_site(self.connections[node])
        elif node in self.dropouts:
            # One mask for the read and all streams, drawn as the plain model would draw it.
            source = self.value(node.all_input_nodes[0])
            self.masks[node] = mask = self.run(
                Step(Kind.DROPOUT, node.all_input_nodes[0], (node,)), torch.ones_like(source)
            )
            self.copies[node] = (source.mul_(mask) if nodes.mutated(node) else source * mask).node
        else:
            self.copies[node] = self._copy(node, self.overrides.get(node, {}))
        if (step := self.links.get(node)) is not None:
            self._switch_gradients(step, True)
            self.streams[node] = self.advance(self.streams[step.source], step)
            self._switch_gradients(step, False)

    def open(self, start: Operand, connection: Connection) -> Operand:
        assert connection.opening is not None
        mixer, example = self.mixers[connection.opening], nodes.example(connection.add)
        values, parts = opening_operands(start, mixer, connection, _path(connection), example)
        return self.read(values, connection.opening, connection, parts)[1]

    def read(
        self, values: Operand, mixer: int, connection: Connection, parts: Sequence[Operand] = ()
    ) -> tuple[Operand, Operand]:
        """The read and the gates. ``parts`` stand in for the mixer's parameters."""
        example = nodes.example(connection.add)
        tokens = list(example.shape)
        width = int(tokens.pop(connection.axis))  # a mixer has one width, so the graph must too
        rule, parts, path = connection.rule, parts or self.mixers[mixer], _path(connection)
        arguments = (
            values,
            *(definition.static_mixer(parts[0], rule, width) if rule.static else parts),
            rule.text,
            path,
        )
        name = self.names[mixer]
        call = self.tracer.create_proxy("call_function", ops.read, arguments, {}, name)
        call.node.meta["mhc_site"] = (connection, example)
        scheduled = connection.add, rule, connection.tuning.recompute, connection.stream_dtype(example), width, tokens
        call.node.meta[STEP] = Scheduled(*scheduled)
        read, gates = (
            self.tracer.create_proxy("call_function", operator.getitem, (call, index), {}, f"{name}_{part}")
            for index, part in enumerate(("read", "gates"))
        )
        return read, gates

    def is_overwritten(self, node: fx.Node, connection: Connection) -> bool:
        own = connection.split.adds if node in connection.split.other_tensors else ()
        return self.found.facts.edited(node, node, None, own) or node is self._target(connection.split)

    def write_read(self, current: Streams, branch: Operand, connection: Connection) -> tuple[Operand, Operand, Operand]:
        arguments = (current.values, branch, current.gates, *current.blend(branch))
        name = f"{self.names[connection.mixer]}_streams"
        values = self.tracer.create_proxy("call_function", ops.write, arguments, {}, name)
        return values, *self.read(values, connection.mixer, connection)

    def _target(self, split: Split) -> fx.Node | None:
        """The tensor that an in-place sum must still update, because an alias or the caller sees it."""
        target = add = split.adds[-1]
        while target in split.adds:
            if (inner := nodes.mutated(target)) is None:
                return None
            last, target = target, inner
        return target if self.found.facts.is_observed(add) or self.found.facts.is_observed(last) else None

    def _run_site(self, connection: Connection) -> None:
        arrived = None if connection.route is None else self.streams[connection.split.skip.value]
        read, self.streams[connection.add] = self.connect(connection, arrived, example := nodes.example(connection.add))
        if (target := self._target(connection.split)) is not None:
            read = self.value(target).copy_(read)
        read.node.meta["example_value"] = example
        self.copies[connection.add] = read.node
