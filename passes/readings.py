"""The ways to read an add as a skip plus a branch, and what each branch comes from.

The detector has to prove a site. A later call only has to find it: it looks among an add's sources for the branch that
a slot names. So nothing is ruled out here, and no plan is known.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from mhc_compile.passes import nodes, sums, trunk
from mhc_compile.passes.facts import Facts
from mhc_compile.passes.sums import Split
from mhc_compile.passes.trunk import ON_THE_SKIP, Trunk

# What a node was made from, as bits.
SKIP = 1  # the skip's values
SKIP_AT_ALL = 2  # the skip, if only its shape
UNKNOWN = 4  # a tensor that no visible op has filled: a kernel, a scripted function or another thread has
OTHER = 8  # a tensor that is older than the skip and no weight, or what a layer makes of weights alone


class Source(NamedTuple):
    """A layer that the branch's values come from, or the last op of a module call that they come from."""

    node: fx.Node
    is_layer: bool
    made_from: int


@dataclass(eq=False)
class Reading:
    split: Split
    root: fx.Node  # the tensor that the skip is a view, copy or multiple of
    trunk: list[fx.Node]  # from there to the skip
    branch: list[fx.Node]  # the newer nodes whose values reach the other summands, in order
    sources: list[Source]  # the newest first
    inputs: list[fx.Node]  # the graph's inputs that reach the other summands, where the root is an input too
    skip_is_weight: bool
    has_unknown: bool  # the other summands hold a tensor of unknown origin: of the sum's size, or gathered
    has_zeros: bool  # or new zeros of that size
    gathering: list[fx.Node]  # the branch's ops that put values at some indices, as the outputs of experts are

    @property
    def add(self) -> fx.Node:
        return self.split.adds[-1]

    @property
    def is_blank(self) -> bool:
        """Whether the branch may be zeros into which nothing was gathered."""
        return self.has_zeros and not any(source.is_layer for source in self.sources)


class Known:
    """A graph's readings, kept for later calls. They depend on the sites before, so there is a table after each."""

    def __init__(self) -> None:
        self.of_add: dict[fx.Node, list[Reading]] = {}
        self._after: dict[fx.Node, Known] = {}

    def after(self, site: fx.Node) -> "Known":
        if site not in self._after:
            self._after[site] = Known()
        return self._after[site]


def is_add(node: fx.Node) -> bool:
    """Whether a node sums two tensors, or ends such a sum."""
    summands = [term.value for term in sums.terms(node) if nodes.is_tensor(term.value)]
    return bool(summands and nodes.shape(node)) and (len(summands) > 1 or bool(sums.terms(summands[0])))


def of_add(add: fx.Node, facts: Facts, steps: Trunk, sites: Container[fx.Node]) -> list[Reading]:
    """The readings with the oldest skip first. The search ends at ``sites``, whose branches are accounted for."""
    found = [of_split(split, facts, steps, sites) for split in sums.splits(add, facts, sites)]
    found = [item for item in found if item.sources or item.inputs or item.has_unknown or item.is_blank]
    return sorted(found, key=lambda item: (item.skip_is_weight, facts.order[item.root]))


def of_split(split: Split, facts: Facts, steps: Trunk, sites: Container[fx.Node]) -> Reading:
    root, path = steps.path(split.skip.value, ON_THE_SKIP)
    along, floor = [root, *(step.result for step in path)], facts.order[root]
    made_from = dict.fromkeys(along, SKIP | SKIP_AT_ALL)
    ends = [item for term in split.others for item in term.tensors if nodes.is_float(item)]
    pending, newer, inputs = list(ends), set[fx.Node](), list[fx.Node]()
    for node in pending:
        if node in made_from or node in newer:
            continue
        if node.op == "placeholder" or node in sites or facts.order[node] < floor:
            flows = nodes.is_float(node) and node not in facts.static
            made_from[node] = UNKNOWN if node.meta.get("unknown") and facts.order[node] > floor else OTHER * flows
            inputs += [node] if flows and node.op == root.op == "placeholder" else []
        else:
            newer.add(node)
            pending += _tensor_inputs(node)
    ordered = sorted(newer, key=facts.order.__getitem__)
    for node in ordered:
        made_from[node], values = UNKNOWN * nodes.is_uninitialised(node), _value_inputs(node, facts)
        for item in _tensor_inputs(node):
            made_from[node] |= made_from[item] if item in values else made_from[item] & SKIP_AT_ALL
        if node in facts.layers and not made_from[node]:  # its input may be a parameter, as a soft prompt is
            made_from[node] = OTHER

    feeding, sources, calls = set(ends), [], {nodes.scopes(split.adds[-1])}
    for node in reversed(ordered):
        if node in feeding:
            feeding.update(_value_inputs(node, facts))
            if node in facts.layers or nodes.scopes(node) not in calls:
                sources.append(Source(node, node in facts.layers, made_from[node]))
                calls.add(nodes.scopes(node))
    branch, size = [node for node in ordered if node in feeding], nodes.elements(split.adds[-1])
    gathering = list(filter(trunk.gathers, branch))
    unknown = (node for node in feeding if node.meta.get("unknown") or nodes.is_uninitialised(node))
    return Reading(
        split,
        root,
        along,
        branch,
        sources,
        [node for node in inputs if node in feeding],
        skip_is_weight=root in facts.static,
        has_unknown=any(
            made_from.get(node, 0) & UNKNOWN and (gathering or nodes.elements(node) == size) for node in unknown
        ),
        has_zeros=any("zeros" in nodes.name(node) and nodes.elements(node) == size for node in branch),
        gathering=gathering,
    )


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [item for item in node.all_input_nodes if nodes.carries_tensors(item)]


def _value_inputs(node: fx.Node, facts: Facts) -> list[fx.Node]:
    """A detached tensor has the same values, so here it counts."""
    return node.all_input_nodes if nodes.name(node) == "detach" else facts.inputs[node]
