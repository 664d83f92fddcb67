"""How values flow into a graph from the tape, and out of it onto the tape, so that a branch may span graphs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from mhc_compile.eager.slices import Slice
from mhc_compile.passes import nodes, regions
from mhc_compile.passes.detect import Detection
from mhc_compile.passes.readings import Reading
from mhc_compile.passes.trunk import ON_THE_SKIP
from mhc_compile.runtime import values
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.tape import alias, leaf, summary
from mhc_compile.runtime.values import INPUT, Value

_ADD = values.op_of(Tensor.add)

# What a node depends on, each with the last layer or op of a branch on the way. None stands for constants.
Sources = dict[fx.Node | None, fx.Node | None]


def may_be_related(skip: Tensor, others: Sequence[Tensor], context: Context) -> bool:
    """Whether one of the others may have been made from the skip."""
    start, *ends = [context.tape.entry(item, context.call).value for item in (skip, *others)]
    made = (value for value in ends if value.inputs or value.is_unknown or (value.op and "empty" in value.op.name))
    return any(value.serial > min(start.floor, start.serial) for value in made)


def before_graph(skip: Tensor, others: Sequence[Tensor], context: Context) -> tuple[Slice, Reading] | None:
    """An add of graph inputs as the tape reads it. The first source stands for what the graph does to ``others``."""
    if not may_be_related(skip, others, context):
        return None
    tape, call = context.tape, context.call
    start, ends = tape.entry(skip, call).value, [tape.entry(item, call).value for item in others]
    add = Value(_ADD, (INPUT, INPUT), (), [start, summary(ends, skip, call, is_layer=True)], skip, call)
    add.floor = min(add.floor, start.serial)
    history = Slice(add, (), True, tape)
    found = (item for item in history.analysis.readings if history.value(item.split.skip.value) is start)
    return next(((history, item) for item in found), None)


class Flows:
    """For each output of a graph, the inputs and other outputs that it comes from."""

    def __init__(
        self,
        found: Detection,
        flowing: Collection[fx.Node],
        sites: Collection[fx.Node],
        in_branches: Collection[fx.Node],
    ) -> None:
        outputs = enumerate(regions.outputs(found.graph))
        # An output that could be a skip stands for the tensor that its branch reads.
        self.roots = {
            at: (node, found.trunk.path(node, ON_THE_SKIP)[0]) for at, node in outputs if nodes.is_float(node)
        }
        marked, order = {*flowing, *(root for _, root in self.roots.values())}, found.facts.order
        reach: dict[fx.Node, Sources] = {}
        self.sources: dict[fx.Node, Sources] = {}
        for node in found.graph.nodes:
            counts = node in found.facts.layers or node in in_branches
            sources: Sources = {None: node} if counts else {}
            for item in (
                () if node in sites else node.all_input_nodes if node in in_branches else found.facts.inputs[node]
            ):
                for source, layer in reach[item].items():
                    layers = filter(None, (node if counts else layer, sources.get(source)))
                    sources[source] = max(layers, key=order.__getitem__, default=None)
            reach[node] = {node: None} if node in marked else sources
            if node in marked and node not in flowing:
                last = sources.pop(None, None)
                self.sources[node] = sources if last is None or last in sources.values() else {**sources, None: last}
        self.order = order

    def record(
        self,
        outputs: Sequence[Any],
        inputs: Mapping[fx.Node, Value],
        call_of: Callable[[fx.Node], Call],
        context: Context,
    ) -> dict[int, Value]:
        """Put the outputs on the tape. Returns their values."""
        made, call = dict(inputs), context.call
        examples = {root: outputs[at] for at, (_, root) in self.roots.items()}
        for node, sources in self.sources.items():
            parts = [made[source] for source, layer in sources.items() if source and layer is None]
            for source, layer in sorted(filter(_has_layer, sources.items()), key=lambda pair: self.order[pair[1]]):  # type: ignore[index]
                given = [made[source]] if source else []
                parts.append(summary(given, examples[node], call_of(layer), is_layer=True))  # type: ignore[arg-type]
            made[node] = summary(parts, examples[node], call, False) if parts else leaf(examples[node])
        result = {}
        for at, (node, root) in self.roots.items():
            known = context.tape.entries.get(id(outputs[at]))
            if known is not None and known.value is made[root]:  # an input, handed back
                result[at] = known.value
                continue
            result[at] = made[root] if node is root else alias(made[root], outputs[at], call)
            context.tape.bind(outputs[at], result[at])
        return result


def _has_layer(pair: tuple[fx.Node | None, fx.Node | None]) -> bool:
    return pair[1] is not None
