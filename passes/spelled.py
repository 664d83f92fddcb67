"""Find the mHC that a model spells out in its own code, and cut it into the kernels' steps.

A step is what happens around one set of streams: the write that makes them, their projection, and their read. Whatever
the model computes from the projection becomes the step's program, and what other code needs of that is handed on.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import fx

from mhc_compile import mixings
from mhc_compile.definition import Rule
from mhc_compile.gates.builder import Builder, Elements, require_short
from mhc_compile.gates.program import Program, Unsupported
from mhc_compile.gates.tracing import Small
from mhc_compile.passes import nodes, wide, widened
from mhc_compile.passes.elements import SUMS, Miss, Values, is_copy, op
from mhc_compile.passes.facts import RANDOM, Facts
from mhc_compile.passes.projections import FUNCTION, Projection, Traced
from mhc_compile.passes.wide import Read, Write


@dataclass(eq=False)
class Step:
    streams: Values
    write: Write | None = None
    read: Read | None = None
    traced: Traced | None = None
    following: "Step | None" = None  # the step whose write takes this one's first gates as they are
    handed_on: dict[fx.Node, int] = field(default_factory=dict)  # where each node's values start among the gates
    projections: list[Projection] = field(default_factory=list)
    parameters: list[fx.Node] = field(default_factory=list)  # the first is the mixer's bias, and the others its scale
    rule: Rule = field(default=Rule())

    @property
    def is_single_pass(self) -> bool:
        return self.read is not None and (self.traced is None or self.traced.of(self.read.pre) is None)

    @property
    def gates(self) -> list[Values]:
        """Those that the write takes."""
        return [
            *(self.write.gates if self.write else ()),
            *([self.read.pre] if self.read and self.is_single_pass else ()),
        ]

    @property
    def searches(self) -> list[Any]:
        """The ``Elements`` that found its parts."""
        return [part.elements for part in (self.write, self.read, self.traced) if part is not None]


@dataclass
class Spelled:
    steps: list[Step] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)  # those that stay unfused too
    missed: dict[fx.Node, str] = field(default_factory=dict)  # what stays as it is, and why
    replaced: set[fx.Node] = field(default_factory=set)  # the ops that the kernels stand in for
    dropped: set[fx.Node] = field(default_factory=set)  # those that nothing needs then
    causes: dict[fx.Node, str] = field(default_factory=dict)  # why each other add is no write
    is_certain: bool = False  # otherwise its writes might be an ordinary model's masks

    @property
    def writes(self) -> list[Write]:
        return [step.write for step in self.steps if step.write]

    @property
    def is_present(self) -> bool:
        return self.is_certain or bool(self.missed)

    def parameters(self, facts: Facts) -> list[fx.Node]:
        """The constant graph inputs that lie between a set of streams and its gates."""
        gates = [(write.streams, item) for write in self.writes for item in write.gates]
        is_read = {values.key for write in self.writes for values in (write.streams, write.result)}
        gates += [(read.streams, read.pre) for read in self.reads if read.streams.key in is_read]
        streams = {values.node for values, _ in gates}
        before = _ancestors((item.node for _, item in gates), lambda node: node not in streams)
        return [node for node in before if node.op == "placeholder" and node in facts.static]


def find(graph: fx.Graph, facts: Facts) -> Spelled:
    found = Spelled()
    for node in graph.nodes:
        if op(node) in SUMS and node not in facts.static and nodes.is_float(node):
            with contextlib.suppress(Miss):
                found.reads.append(wide.find_read(node, facts))
    steps = _steps(list(_writes(graph, facts, found))[::-1], found, facts)
    while (spoiled := _assemble(steps, found, graph, facts)) is not None:
        spoiled.traced = None
        spoiled.read = spoiled.read if spoiled.write and _is_given(spoiled.read, spoiled.write, facts) else None
    return found


def _writes(graph: fx.Graph, facts: Facts, found: Spelled) -> Iterator[Write]:
    """The last first, so that a sum is met before its parts."""
    inside = set[fx.Node]()
    for add in reversed(graph.nodes):
        if op(add) not in wide.ADDS or add in inside or add in facts.static or not nodes.is_float(add):
            continue
        try:
            write = wide.find_write(add, facts)
            operands = (item.node for item in (write.streams, *write.branches, *write.gates))
            if cause := wide.obstacle(facts, write.elements.seen, *operands):
                raise Miss(cause)
        except Miss as miss:
            if found.reads and _is_near_miss(add, found.reads, facts):
                found.missed[add] = f"it is mHC that stays unfused, because {miss}"
                inside.update(wide.summands(add))
            found.causes[add] = str(miss)
        else:
            inside |= write.elements.seen
            yield write


def _is_branch_of(read: Read, add: fx.Node, facts: Facts) -> bool:
    """Whether a layer with weights lies between the read and the add."""
    between = _ancestors([add], lambda node: facts.order[node] > facts.order[read.result.node])
    layers = (node for node in between if node in facts.layers and facts.order[node] > facts.order[read.result.node])
    return read.result.node in between and any(map(facts.weights, layers))


def _is_near_miss(add: fx.Node, reads: Iterable[Read], facts: Facts) -> bool:
    """Whether an add that is no write has an outer product, and the streams that its branch has read."""
    if not wide.outer_sizes(add) or not widened.stream_count([add], facts):
        return False
    near = _ancestors([add], lambda node: nodes.elements(node) >= nodes.elements(add) or op(node) in nodes.VIEWS, 32)
    return any(read.streams.node in near and _is_branch_of(read, add, facts) for read in reads)


def _ancestors(ends: Iterable[fx.Node], goes_on: Any, most: float = np.inf) -> dict[fx.Node, None]:
    found = dict.fromkeys(ends)
    for node in (pending := list(found)):
        inputs = node.all_input_nodes if (not nodes.is_tensor(node) or goes_on(node)) and len(found) < most else ()
        pending += [item for item in inputs if item not in found and nodes.carries_tensors(item)]
        found.update(dict.fromkeys(pending[len(found) :]))
    return found


def _is_given(read: Read | None, write: Write, facts: Facts) -> bool:
    """Whether the read's weights are known before the write, so that the two can run in a single pass."""
    if read is None or wide.obstacle(facts, {*read.elements.seen, write.add}, read.pre.node):
        return False
    return facts.order[read.pre.node] < facts.order[write.add]


def _is_handed_in(gate: Values, facts: Facts) -> bool:
    return gate.node.op == "placeholder" and gate.node not in facts.static


def _steps(writes: list[Write], found: Spelled, facts: Facts) -> list[Step]:
    parts: list[Any] = [*writes, *found.reads]
    known = [*((write.result, write) for write in writes), *((part.streams, part) for part in parts)]
    made, reads, traces = {write.result.key: write for write in writes}, dict[Any, list[Read]](), dict[Any, Traced]()
    for read in found.reads:
        reads.setdefault(read.streams.key, []).append(read)
    for streams, part in known:
        if streams.key not in traces:
            traces[streams.key] = Traced(streams, part.elements.tokens, facts)

    def is_connection(write: Write) -> bool:
        """And not, say, the update of a recurrent state."""
        traced, own = traces[write.streams.key], reads.get(write.streams.key, ())
        is_projected = bool(traced.projections) and traced.of(write.post) is not None
        is_learned = widened.is_fixed_by_a_parameter(write.post.node, len(write.streams.index), facts)
        return is_projected or (is_learned and any(_is_branch_of(read, write.add, facts) for read in own))

    certain = set(filter(is_connection, writes))
    found.is_certain, steps = bool(certain), []
    for key, traced in traces.items():
        write, own = made.get(key), reads.get(key, [])
        is_beside = traced.projections and traced.first is not None
        write = write if write and (write in certain or _is_handed_in(write.post, facts) or is_beside) else None
        step = Step(traced.streams, write)
        if is_beside:
            if write and wide.obstacle(facts, {write.add, traced.first}):  # type: ignore[arg-type]
                steps.append(step)
                step = Step(traced.streams)
            free = (read for read in own if not wide.obstacle(facts, {*read.elements.seen, traced.first}))  # type: ignore[arg-type]
            step.traced, step.read = traced, next((read for read in free if traced.of(read.pre) is not None), None)
        if step.write and step.read is None:
            step.read = next((read for read in own if _is_given(read, step.write, facts)), None)
        steps.append(step)
    for write in sorted(certain, key=lambda write: facts.order[write.add]):
        gates = [*write.gates, *(read.pre for read in reads.get(write.streams.key, ()))]
        found.missed |= _lacking(gates, traces[write.streams.key], facts)
        if write.streams.key not in reads:
            found.missed[write.add] = "its write is fused, but its read is no weighted sum of the streams, and is not"
    return sorted(steps, key=lambda step: facts.order[step.streams.node])


def _lacking(gates: list[Values], traced: Traced, facts: Facts) -> dict[fx.Node, str]:
    """The first op on the way to each of these gates that the program does not have."""
    floor = facts.order[traced.streams.node]
    before = _ancestors(
        (item.node for item in gates), lambda node: node not in traced.values and facts.order[node] > floor
    )
    stops = sorted((node for node in before if node in traced.blocked), key=facts.order.__getitem__)
    text = "its gates use {}, from which no kernel can be generated. Inductor runs that part, and the write is fused"
    return {node: text.format(traced.blocked[node]) for node in stops[:1] if traced.blocked[node] != FUNCTION}


def _assemble(steps: list[Step], found: Spelled, graph: fx.Graph, facts: Facts) -> Step | None:
    """Give each step its program. Returns a step whose projection must be left to the model instead, if any."""
    owners = {node: step for step in steps if step.traced for node in step.traced.values}
    writes = {step.write.add for step in steps if step.write}
    for step in steps:
        step.following, step.handed_on, step.projections, step.parameters = None, {}, [], []
    for step in steps:
        source = owners.get(step.write.post.node) if step.write else None
        if (
            source
            and source.traced
            and not source.following
            and all(source.traced.of(item) is not None for item in step.gates)
        ):
            source.following = None if wide.obstacle(facts, {step.write.add, source.traced.first}) else step  # type: ignore[arg-type, union-attr]
    needed = _needed(steps, owners, graph)
    for step in steps:
        if not _make_program(step, [node for node in step.traced.values if node in needed] if step.traced else []):
            return step
    found.steps = [step for step in steps if step.write or step.traced]
    found.is_certain |= any(step.read and step.traced and step.rule.next_gates >= step.rule.streams for step in steps)
    found.replaced = {*owners, *writes, *(node for step in found.steps for part in step.searches for node in part.seen)}
    for node in graph.nodes:
        if node not in needed and (node in found.replaced or not found.dropped.isdisjoint(node.all_input_nodes)):
            found.dropped.add(node)
    return None


def _needed(steps: list[Step], owners: dict[fx.Node, Step], graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose values something takes, once the steps stand in for their parts."""
    takes: dict[fx.Node, list[fx.Node]] = {}
    direct = {step.following for step in steps}
    for step in steps:
        if step.write:
            inputs = (step.write.streams, *step.write.branches, *(() if step in direct else step.gates))
            takes[step.write.add] = [item.node for item in inputs]
        if step.read:
            takes[step.read.result.node] = []
    needed = {step.streams.node for step in steps if step.write or step.traced}
    for node in reversed(graph.nodes):
        is_pure = op(node) and nodes.example(node) is not None and (is_copy(node) or not RANDOM.fullmatch(op(node)))
        if node in needed or not (is_pure or node in owners):
            needed.add(node)
            is_handed_on = node in owners and nodes.is_tensor(node)
            needed.update(takes.get(node, () if is_handed_on else node.all_input_nodes))
    return needed


def _make_program(step: Step, needed: list[fx.Node]) -> bool:
    """False if the step's projection is of no use, or its program too long."""
    n, traced, builder = len(step.streams.index), step.traced, Builder()
    mixes = step.write or (step.following and step.following.write) or None
    if traced is None:
        program = builder.finish({"pre": builder.constant(np.zeros(n))})
    else:
        gates = [traced.of(item).ravel() for item in step.following.gates] if step.following else []  # type: ignore[union-attr]
        for node in needed:
            if isinstance(small := traced.values[node], Small):
                step.handed_on[node] = sum(map(len, gates))
                gates.append(small.elements.ravel())
        pre = (
            traced.builder.constant(np.zeros(n))
            if step.read is None or step.is_single_pass
            else traced.of(step.read.pre)
        )
        try:
            draft = traced.builder.finish({"pre": pre, "gates": np.concatenate([np.zeros(0, np.int64), *gates])})  # type: ignore[dict-item]
            program = require_short(_with_mixer(draft, step, traced))
        except Unsupported:
            return False
        if not step.projections:
            return False
    mixing = "identity" if mixes and mixes.res is None else mixings.OWN
    step.rule = Rule(n, mixing, single_pass=step.is_single_pass, key=mixings.add_program(program))
    return True


def _with_mixer(draft: Program, step: Step, traced: Traced) -> Program:
    """The program on the kernels' inputs, which hold the projections and parameters that it uses end to end."""
    used, builder = [item.data for item in draft.steps if item.op == "input"], Builder()
    projections, parameters = (
        [name for name in used if name in known] for known in (traced.projections, traced.parameters)
    )
    step.projections = [traced.projections[name] for name in projections]
    step.parameters = [traced.parameters[name] for name in parameters]
    inputs: dict[str, Elements] = {"mean_square": builder.input("mean_square", (1,))}
    for key, names in (("raw", projections), ("bias", parameters[:1]), ("scale", parameters[1:])):
        ends = np.cumsum([draft.size(name) for name in names], dtype=int)
        inputs |= zip(names, np.split(builder.input(key, (int(ends[-1]) if names else 0,)), ends), strict=False)
    return builder.finish(builder.call(draft, inputs))
