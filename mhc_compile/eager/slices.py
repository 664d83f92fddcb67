"""The part of the tape that one value depends on, back to the sites before it, as the passes see it.

A slice becomes an FX graph only when none of its form has been seen before. Otherwise its analysis is looked up.
"""

import functools
import linecache
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from mhc_compile.compat import dynamo, modes, tensors
from mhc_compile.passes import detect, nodes, readings, trunk
from mhc_compile.passes.detect import Candidate
from mhc_compile.passes.readings import Reading, Source
from mhc_compile.passes.trunk import Kind, Route
from mhc_compile.runtime import values
from mhc_compile.runtime.adds import History
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.states import ChainPosition
from mhc_compile.runtime.tape import PendingOp, Tape
from mhc_compile.runtime.values import Position, Value

KEPT = 512  # analyses
_SERIAL = operator.attrgetter("serial")
CUT = "a graph break lies inside an activation or norm that is written out on the trunk"


class Passage(NamedTuple):
    route: Route
    axes: dict[int, int]  # where it takes each axis of its origin
    kinds: frozenset[str]
    ops: list[int]  # the indices of its nodes
    is_cut: bool  # an operand that all streams would share is a function of the trunk whose ops are not known


class Analysis:
    """What holds for every slice of one form. ``carriers`` are the indices of the nodes with streams, oldest first."""

    def __init__(self, graph: fx.Graph, carriers: Sequence[int], as_add: bool) -> None:
        self.found, self.last = detect.detect(graph, planned=True), next(iter(reversed(graph.nodes)))
        self.readings = readings.of_add(self.last, self.found.facts, self.found.trunk, ()) if as_add else []
        self._ages = {index: age for age, index in enumerate(carriers)}
        ends = [reading.split.skip.value for reading in self.readings] if as_add else [self.last]
        self.passages = {end: self._passage(end) for end in ends}

    def _passage(self, end: fx.Node) -> Passage | None:
        route = self.found.trunk.route(end, lambda node: self._ages.get(node.meta["index"]), {})
        if route is None:
            return None
        ops = [node.meta["index"] for step in route.steps for node in step.body]
        edits = [step for step in route.steps if step.kind is Kind.EDIT]
        pairs = [(item, step.source) for step in edits for item in step.result.all_input_nodes]
        is_cut = any(self._hides_ops(*pair) or self._hides_ops(*reversed(pair)) for pair in pairs)
        return Passage(route, trunk.axis_map(*route), trunk.kinds(route.steps), ops, is_cut)

    def _hides_ops(self, node: fx.Node, source: fx.Node) -> bool:
        """Whether a node is a function of the source alone, by ops that ran in a graph and are no layers."""
        hidden = False
        while node is not source and node not in self.found.facts.layers:
            hidden = hidden or node.meta.get("layer") is False
            given = [item for item in self.found.facts.inputs[node] if item not in self.found.facts.static]
            if len(given) != 1:
                return False
            node = given[0]
        return hidden and node is source


class Slice:
    """The ``History`` of one value. ``pending`` are the ops of its operands, or its own."""

    spells_mhc = False

    def __init__(self, last: Value, pending: Iterable[PendingOp], as_add: bool, tape: Tape) -> None:
        self.pending: dict[Value, PendingOp] = {}
        self.tape, queue = tape, list(pending)
        for op in queue:
            if op.value not in self.pending:
                self.pending[op.value] = op
                queue += op.parents if op.state is None else ()
        inputs = _ancestors(last)
        self.values = sorted(inputs, key=_SERIAL)
        index = {value: position for position, value in enumerate(self.values)}
        ages = sorted([(op.state.at.age, index.get(value, -1)) for value, op in self.pending.items() if op.state])
        calls = {last.call: 0}
        form = [
            (
                value.key or _key(value),
                calls.setdefault(value.call, len(calls)),
                *([None] if (given := inputs[value]) is None else map(index.__getitem__, given)),
            )
            for value in self.values
        ]
        carriers = tuple([position for _, position in ages])
        cell = _cell((as_add, carriers, *form))
        if not cell:
            with modes.unobserved():
                graph = build(self.values, inputs)
                for node in graph.nodes:  # an analysis outlives the calls
                    node.meta["scopes"] = (calls[self.value(node).call],)
                cell.append(Analysis(graph, carriers, as_add))
        self.analysis: Analysis = cell[0]

    def value(self, node: fx.Node) -> Value:
        return self.values[node.meta["index"]]

    def position_at(self, end: fx.Node) -> ChainPosition | None:
        """Where the chain stands that reaches a skip, or the last value."""
        passage = self.analysis.passages[end]
        if passage is None or passage.is_cut or not all([self.values[index] in self.pending for index in passage.ops]):
            return None  # the last: they ran in a graph that did not hand on their streams
        return self.pending[self.value(passage.route.origin)].state.at.after(passage.axes, passage.kinds)  # type: ignore[union-attr]

    def call(self, node: fx.Node) -> Call:
        return self.value(node).call or self.values[-1].call  # type: ignore[return-value]

    def weights(self, layer: fx.Node) -> Iterable[int]:
        found = map(self.value, self.analysis.found.facts.weights(layer))
        return (id(value.tensor()) for value in found if value.tensor)

    def sources(self, reading: Reading) -> Iterable[tuple[History, Source]]:
        return [(self, source) for source in reading.sources]

    def has_unknown(self, reading: Reading) -> bool:
        return reading.has_unknown

    def arriving(self, reading: Reading) -> ChainPosition | None:
        return self.position_at(reading.split.skip.value)

    def lost(self) -> str | None:
        cut = CUT if any(passage and passage.is_cut for passage in self.analysis.passages.values()) else None
        return next((op.lost for op in self.pending.values() if op.lost), cut)

    def candidate(self, add: fx.Node) -> Candidate | None:
        return self.analysis.found.candidates.get(add)

    def is_candidate(self, reading: Reading) -> bool:
        return reading.add in self.analysis.found.candidates

    def format1_waits(self, owner: nn.Module, number: int) -> int | None:
        return self.tape.format1 and self.tape.format1.waits(owner, number)


Inputs = Mapping[Value, Sequence[Value] | None]  # None for a value that is taken as an input of the graph


def _ancestors(last: Value) -> Inputs:
    """The values back to the last one's floor. Of an unrecorded branch's past, only what the rest has too is kept."""
    found: dict[Value, Sequence[Value] | None] = {}
    queue, floor = [last], last.floor
    while queue:
        branches = []
        for value in queue:
            if value not in found:
                found[value] = value.inputs if value.serial >= floor or value.floor == math.inf else None
                if value.is_branch and found[value]:
                    branches.append(value)
                else:
                    queue += found[value] or ()
        queue = []
        for value in branches:
            found[value] = _shared(value, found, floor) or value.inputs
            queue += found[value] or ()
    return found


def _shared(branch: Value, known: Inputs, floor: float) -> list[Value]:
    """The known values that a branch was made from."""
    queue, seen, shared = list(branch.inputs), set(), []
    for value in queue:
        if value not in seen and value.serial >= floor:
            seen.add(value)
            if value in known:
                shared.append(value)
            else:
                queue += value.inputs
    return shared


@functools.lru_cache(maxsize=KEPT)
def _cell(form: tuple[Any, ...]) -> list[Analysis]:
    return []


def _key(value: Value) -> tuple[Any, ...]:
    result = (
        () if value.shape is None else (_sizes(value), value.dtype, value.device, value.requires_grad, value.spread)
    )
    function = value.op and value.op.function
    line = [item if isinstance(item, nodes.Line) else (id(item[0]), item[1]) for item in value.position[-1:]]
    value.key = (function, value.args, value.kwargs, value.static, value.is_layer, value.is_unknown, *line, *result)
    return value.key


def _sizes(value: Value) -> tuple[int, ...]:
    """A size that depends on data counts as 2, which broadcasts with nothing."""
    assert value.shape is not None
    return tuple(
        [size if type(size) is int else 2 if (hint := tensors.hint(size)) is None else hint for size in value.shape]
    )


def lines(position: Position) -> list[nodes.Line]:
    return [item if isinstance(item, nodes.Line) else _line(*item) for item in position]


def _line(code: CodeType, number: int) -> nodes.Line:
    text = linecache.getline(code.co_filename, number).strip()
    return nodes.Line(code.co_filename, number, dynamo.plain_name(code.co_name), text)


def build(history: Sequence[Value], inputs: Inputs) -> fx.Graph:
    """The values, in order, as a graph like Dynamo's."""
    graph, made = fx.Graph(), dict[Value, fx.Node]()
    for index, value in enumerate(history):
        if value.op is None or (given := inputs[value]) is None:
            node = graph.placeholder(f"v{index}")
            node.meta.update(static=value.static, unknown=value.is_unknown)
        elif value.op.function is nodes.unseen:
            node = graph.call_function(nodes.unseen, tuple(made[item] for item in given), name=f"v{index}")
        else:
            operands = (made[item] for item in given)
            args, kwargs = values.thaw(value.args, operands, False), dict(values.thaw(value.kwargs, operands, False))
            args = (*args, value.op.attribute) if value.op.attribute else args
            node = graph.create_node(value.op.kind, value.op.target, args, kwargs, f"v{index}")
        made[value] = node
        call = value.call  # a graph is cyclic, so it must not refer to the model
        scopes = tuple(outer.serial for outer in call.path) if call else ()
        node.meta.update(index=index, scopes=scopes, lines=lines(value.position))
        if value.is_layer is not None:
            node.meta.update(layer=value.is_layer, static=False)
        if value.shape is not None:
            example = tensors.stand_in(_sizes(value), value.dtype, value.spread)
            node.meta.update(example_value=example, device=value.device, requires_grad=value.requires_grad)
        elif value.op is None or value.op.name != "setitem":
            node.meta["example_value"] = [torch.empty(0, device="meta")]
    return graph
