"""The detector, asked about recorded values.

A slice is the part of the tape that one add depends on, back to the sites before it. It becomes an FX graph only when
no slice of its form has been seen before. Otherwise the verdict is looked up.
"""

import functools
import linecache
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx

from mhc_compile.compat import dynamo, modes, tensors
from mhc_compile.passes import detect, nodes, trunk
from mhc_compile.passes.detect import Candidate, Detection
from mhc_compile.passes.trunk import Route
from mhc_compile.runtime import values
from mhc_compile.runtime.carry import Head
from mhc_compile.runtime.tape import Held
from mhc_compile.runtime.values import Position, Value

KEPT = 512  # verdicts


class Verdict(NamedTuple):
    found: Detection
    candidate: Candidate | None  # the last op, if it is a residual add
    route: Route | None  # to that add's skip, or else to the last op
    axes: dict[int, int]  # where the route takes each axis of its origin
    kinds: frozenset[str]


class Slice:
    """The history of one value. ``helds`` are those of its operands, or its own."""

    def __init__(self, last: Value, helds: Iterable[Held], as_add: bool) -> None:
        self.held: dict[Value, Held] = {}
        pending = list(helds)
        for held in pending:
            if held.value not in self.held:
                self.held[held.value] = held
                pending += held.parents if held.carry is None else ()
        seen, floor = {last}, last.floor
        self.values = [last]
        for value in self.values:
            if value.serial >= floor or value.floor == _NEVER:
                for item in value.inputs:
                    if item not in seen:
                        seen.add(item)
                        self.values.append(item)
        self.values.sort(key=_SERIAL)
        index = {value: position for position, value in enumerate(self.values)}
        carriers = sorted(
            (held.carry.head.age, index.get(value, -1)) for value, held in self.held.items() if held.carry
        )
        form = [
            (
                value.key or _key(value),
                *([index[item] for item in value.inputs] if value.serial >= floor or value.floor == _NEVER else [None]),
                value.call is last.call,
            )
            for value in self.values
        ]
        cell = _cell((as_add, tuple([position for _, position in carriers]), *form))
        if not cell:
            with modes.unobserved():
                cell.append(self._judge(floor, [position for _, position in carriers], as_add))
        self.verdict: Verdict = cell[0]

    def _judge(self, floor: float, carriers: list[int], as_add: bool) -> Verdict:
        graph = build(self.values, floor)
        for node in graph.nodes:  # a verdict outlives the calls
            node.meta["scopes"] = (node.meta["scopes"] == self.values[-1].call.path,)  # type: ignore[union-attr]
        found, last = detect.detect(graph, planned=True), next(iter(reversed(graph.nodes)))
        candidate = next((item for item in found.candidates if as_add and item.add is last and item.readers), None)
        ages = {position: age for age, position in enumerate(carriers)}
        end = last if candidate is None else candidate.split.skip.value
        route = found.trunk.route(end, lambda node: ages.get(node.meta["index"]), {})
        if route is None:
            return Verdict(found, candidate, None, {}, frozenset())
        return Verdict(found, candidate, route, trunk.axis_map(*route), trunk.kinds(route.steps))

    def value(self, node: fx.Node) -> Value:
        return self.values[node.meta["index"]]

    def head(self) -> Head | None:
        """Where the chain stands that comes along the route."""
        verdict = self.verdict
        if verdict.route is None:
            return None
        steps = (node for step in verdict.route.steps for node in step.body)
        if not all(self.value(node) in self.held for node in steps):
            return None  # they ran in a graph that did not hand on their streams
        return follow(self.held[self.value(verdict.route.origin)].carry.head, verdict.axes, verdict.kinds)  # type: ignore[union-attr]

    def lost(self) -> str | None:
        return next((held.lost for held in self.held.values() if held.lost), None)


def follow(head: Head, axes: Mapping[int, int], kinds: frozenset[str]) -> Head | None:
    """A chain after a route, unless that splits its channels."""
    if head.axis not in axes:
        return None
    unchanged = axes[head.axis] == head.axis and not kinds
    return head if unchanged else head._replace(axis=axes[head.axis], kinds=head.kinds | kinds)


_NEVER, _SERIAL = float("inf"), operator.attrgetter("serial")


@functools.lru_cache(maxsize=KEPT)
def _cell(form: tuple[Any, ...]) -> list[Verdict]:
    return []


def _key(value: Value) -> tuple[Any, ...]:
    result = (
        () if value.shape is None else (_sizes(value), value.dtype, value.device, value.requires_grad, value.spread)
    )
    function = value.op and value.op.function
    line = [item if isinstance(item, nodes.Line) else (id(item[0]), item[1]) for item in value.position[-1:]]
    value.key = (function, value.args, value.kwargs, value.static, value.is_layer, *line, *result)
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


def build(history: Sequence[Value], floor: float = 0) -> fx.Graph:
    """The values, in order, as a graph like Dynamo's. Those older than ``floor`` are its inputs."""
    graph, made = fx.Graph(), dict[Value, fx.Node]()
    for index, value in enumerate(history):
        if value.op is None or (value.serial < floor and value.floor != _NEVER):
            node = graph.placeholder(f"v{index}")
            node.meta["static"] = value.static
        else:
            inputs = (made[item] for item in value.inputs)
            args, kwargs = values.thaw(value.args, inputs, False), dict(values.thaw(value.kwargs, inputs, False))
            args = (*args, value.op.attribute) if value.op.attribute else args
            node = graph.create_node(value.op.kind, value.op.target, args, kwargs, f"v{index}")
        made[value] = node
        node.meta.update(index=index, scopes=value.call.path if value.call else [], lines=lines(value.position))
        if value.is_layer is not None:
            node.meta.update(layer=value.is_layer, static=False)
        if value.shape is not None:
            example = tensors.stand_in(_sizes(value), value.dtype, value.spread)
            node.meta.update(example_value=example, device=value.device, requires_grad=value.requires_grad)
        elif value.op is None or value.op.name != "setitem":
            node.meta["example_value"] = [torch.empty(0, device="meta")]
    return graph
