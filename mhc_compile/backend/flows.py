"""How values flow into a graph from the tape, and out of it onto the tape, so that a branch may span graphs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from mhc_compile.passes import nodes, regions
from mhc_compile.passes.detect import Candidate, Detection
from mhc_compile.passes.trunk import ON_THE_SKIP
from mhc_compile.runtime import tape, values
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.slices import Slice
from mhc_compile.runtime.stack import Context
from mhc_compile.runtime.values import INPUT, Value

_ADD = values.op_of(Tensor.add)

Sources = dict[fx.Node, fx.Node | None]  # what a node depends on, each with the last layer on the way


def outside_branch(
    candidate: Candidate, found: Detection, inputs: Mapping[fx.Node, Tensor], context: Context
) -> tuple[Call | None, Sequence[Call]] | None:
    """Ask the detector whether the graph inputs that an add sums up make a residual, given their history."""
    root, call = found.trunk.path(candidate.split.skip.value, ON_THE_SKIP)[0], context.call
    if root not in inputs:
        return None
    skip = context.tape.entry(inputs[root], call).value
    others = [
        context.tape.entry(inputs[node], call).value for node in candidate.branch if node in inputs and node is not root
    ]
    if not any(value.inputs and value.serial > skip.floor for value in others):
        return None
    branch = tape.summary(others, inputs[root], call, candidate.layer is not None)
    history = Slice(Value(_ADD, (INPUT, INPUT), (), [skip, branch], inputs[root], call), (), as_add=True)
    site = history.verdict.candidate
    if site is None or site.layer is None or history.value(site.split.skip.value) is not skip:
        return None
    return history.value(site.layer).call, [history.value(node).call or call for node in site.branch]


class Flows:
    """For each output of a graph, the inputs and other outputs that it comes from."""

    def __init__(self, found: Detection, flowing: Collection[fx.Node], sites: Collection[fx.Node]) -> None:
        outputs = enumerate(regions.outputs(found.graph))
        # An output that could be a skip stands for the tensor that its branch reads.
        self.roots = {
            at: (node, found.trunk.path(node, ON_THE_SKIP)[0]) for at, node in outputs if nodes.is_float(node)
        }
        marked, order = {*flowing, *(root for _, root in self.roots.values())}, found.facts.order
        reach: dict[fx.Node, Sources] = {}
        self.sources: dict[fx.Node, Sources] = {}
        for node in found.graph.nodes:
            sources: Sources = {}
            for item in () if node in sites else found.facts.inputs[node]:
                for source, layer in reach[item].items():
                    layers = filter(None, (node if node in found.facts.layers else layer, sources.get(source)))
                    sources[source] = max(layers, key=order.__getitem__, default=None)
            reach[node] = {node: None} if node in marked else sources
            if node in marked and node not in flowing:
                self.sources[node] = sources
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
            parts = [made[source] for source, layer in sources.items() if layer is None]
            for source, layer in sorted(filter(_has_layer, sources.items()), key=lambda pair: self.order[pair[1]]):  # type: ignore[index]
                parts.append(tape.summary([made[source]], examples[node], call_of(layer), is_layer=True))  # type: ignore[arg-type]
            made[node] = tape.summary(parts, examples[node], call, False) if parts else tape.leaf(examples[node])
        result = {}
        for at, (node, root) in self.roots.items():
            known = context.tape.entries.get(id(outputs[at]))
            if known is not None and known.value is made[root]:  # an input, handed back
                result[at] = known.value
                continue
            result[at] = made[root] if node is root else tape.alias(made[root], outputs[at], call)
            context.tape.bind(outputs[at], result[at])
        return result


def _has_layer(pair: tuple[fx.Node, fx.Node | None]) -> bool:
    return pair[1] is not None
