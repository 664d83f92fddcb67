"""Find the residual adds of a flat graph, by structure alone.

An add is a site if one summand, the skip, reaches the others through a layer. Adds are judged in graph
order, so the search can step over whole runs of earlier sites, which keeps it linear.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from torch import fx

from mhc_compile.passes import channels, nodes, readings, spelled, sums, trunk, widened
from mhc_compile.passes.facts import Facts
from mhc_compile.passes.spelled import Spelled
from mhc_compile.passes.sums import Split
from mhc_compile.passes.trunk import KEEPS_VALUES, ON_THE_SKIP, Route, Step, Trunk

UNRELATED = "neither operand feeds the other, as in a projection shortcut, a position or mask add, or two branches"
NO_LAYER = "no matrix product, convolution or pooling lies between the operands"
LONG_SKIP = "it is a long skip around other sites"
NESTED = "it lies inside the branch of another site"
EDITED = "the skip is edited in place after the branch has read it"
NO_AXIS = "a reshape on the skip splits the channel axis"


@dataclass(eq=False)
class Candidate:
    """A residual add, which discovery may give a slot."""

    split: Split
    origin: fx.Node  # where the trunk comes from: another site's add, a graph input, or any other op
    steps: list[Step]  # from the origin to the skip
    layer: fx.Node  # the last layer of the branch
    fork: int  # how many of the steps come before the branch leaves the trunk
    readers: list[fx.Node]  # the branch's nodes that read the trunk
    axis: int  # the channel axis, should a chain open here
    has_weights: bool  # in a layer of the branch
    is_incidental: bool = False  # it has none, and stands alone among other sites, as the skip inside a scan does
    start: "Candidate | None" = None  # the first site of the unbroken run that this one continues
    depth: int = 1  # the length of that run, up to here

    @property
    def add(self) -> fx.Node:
        return self.split.adds[-1]

    @property
    def forked(self) -> fx.Node:
        """The trunk where the branch leaves it."""
        return self.steps[self.fork - 1].result if self.fork else self.origin


Passage = tuple[dict[int, int], frozenset[str]]  # where each axis ends up, and the kinds of step on the way


@dataclass(frozen=True)
class Detection:
    graph: fx.Graph
    facts: Facts
    trunk: Trunk
    candidates: dict[fx.Node, Candidate]  # by their last adds
    skipped: dict[fx.Node, str]
    spelled: Spelled
    adds: list[fx.Node]  # all that a plan could make a site
    known_readings: readings.Known = field(default_factory=readings.Known, compare=False)
    _passages: dict[tuple[Route, fx.Node | None], Passage | None] = field(default_factory=dict, compare=False)

    def passage(self, route: Route, end: fx.Node | None) -> Passage | None:
        """What a route does to a chain, unless an in-place edit off the route changes the trunk before ``end``."""
        if (route, end) not in self._passages:
            own = {node for step in route.steps for node in step.body}
            values = (route.origin, *(step.result for step in route.steps))
            broken = any(self.facts.edited(value, value, end, own) for value in values)
            self._passages[route, end] = None if broken else (trunk.axis_map(*route), trunk.kinds(route.steps))
        return self._passages[route, end]


@dataclass(frozen=True)
class _Reach:
    """How a node depends on the skip: through a layer or not, and through which sites."""

    layer: fx.Node | None = None
    sites: int = 0


def detect(graph: fx.Graph, planned: bool = False) -> Detection:
    """``planned`` says that the graph's earlier adds are known to be no sites."""
    facts = Facts(graph)
    detector = _Detector(facts, Trunk(facts), planned)
    for node in graph.nodes:
        if node not in facts.static and sums.terms(node) and nodes.shape(node):
            detector.judge(node)
    continued = {site.origin for site in detector.sites.values()}
    for add, site in detector.sites.items() if len(detector.sites) > 1 else ():
        site.is_incidental = not site.has_weights and site.depth == 1 and add not in continued
    absorbed = {add for site in detector.sites.values() for add in site.split.adds}
    skipped = {add: reason for add, reason in detector.skipped.items() if add not in absorbed}
    own = Spelled() if planned else spelled.find(graph, facts)
    residuals = [*detector.sites, *(add for add, reason in skipped.items() if reason == NO_AXIS)]
    for add in () if planned else residuals:
        summands = detector.sites[add].split.other_tensors if add in detector.sites else add.all_input_nodes
        if add not in own.replaced and (count := widened.stream_count(summands, facts)):
            cause = own.causes.get(add, "nothing reads them as mHC does")
            own.missed.setdefault(
                add, f"it writes into the model's own {count} streams, and stays unfused, because {cause}"
            )
    splits = {} if planned else {add: site.split for add, site in detector.sites.items()}
    adds = [node for node in graph.nodes if readings.is_add(node)]
    for listed in (*widened.listed_streams(splits, facts), *widened.mixed_lists(() if planned else graph.nodes, facts)):
        reason = (
            f"it writes into the model's own {len(listed)} streams, and stays unfused, because they are not one tensor"
        )
        own.missed.setdefault(listed[0], reason)
    return Detection(graph, facts, detector.trunk, detector.sites, skipped, own, adds)


class _Detector:
    def __init__(self, facts: Facts, steps: Trunk, planned: bool) -> None:
        self.facts, self.trunk, self.planned = facts, steps, planned
        self.sites: dict[fx.Node, Candidate] = {}
        self.skipped: dict[fx.Node, str] = {}

    def judge(self, add: fx.Node) -> None:
        if self._extend(add):
            return
        candidates = [split for split in sums.splits(add, self.facts, self.sites) if self._may_be_skip(split)]
        candidates.sort(key=lambda split: self.facts.order[self._skip_path(split)[0]])
        reasons = [UNRELATED]
        for split in candidates:
            verdict = self._examine(split)
            if isinstance(verdict, Candidate):
                self._accept(verdict)
                return
            reasons.append(verdict)
        if candidates:
            self.skipped[add] = next((reason for reason in reasons if reason != UNRELATED), UNRELATED)

    def _skip_path(self, split: Split) -> tuple[fx.Node, list[Step]]:
        return self.trunk.path(split.skip.value, ON_THE_SKIP)

    def _may_be_skip(self, split: Split) -> bool:
        root = self._skip_path(split)[0]
        while root in self.facts.static and nodes.name(root) in ("to", "view", "reshape", "unsqueeze"):
            root = root.all_input_nodes[0]
        is_parameter = root in self.facts.static and root.op in ("placeholder", "get_attr")
        return not is_parameter and any(item not in self.facts.static for item in _tensors(split.others))

    def _search(self, split: Split, ends: Iterable[fx.Node]) -> dict[fx.Node, _Reach]:
        """The nodes, in order, on a path from the skip's trunk to ``ends``, the trunk's own included."""
        root, steps = self._skip_path(split)
        order, floor = self.facts.order, self.facts.order[root]
        reach = dict.fromkeys((root, *(step.result for step in steps)), _Reach())
        before = self.sites.get(self.trunk.path(root)[0])

        def inputs(node: fx.Node) -> tuple[Sequence[fx.Node], int]:
            """A node's inputs and the sites that lie between. A site leads back along its trunk only."""
            site = self.sites.get(node)
            if site is None:
                return self.facts.inputs[node], 0
            start = site.start or site
            if before is not None and (before.start or before) is start and site.depth > before.depth:
                return ([root], site.depth - before.depth) if site.origin is not before.add else ([site.forked], 1)
            return [start.forked], site.depth

        stack, found = list(ends), {}
        while stack:
            node = stack.pop()
            if node not in found and order[node] >= floor:
                found[node] = ((), 0) if node in reach else inputs(node)
                stack += found[node][0]
        result: dict[fx.Node, _Reach] = {}
        for node in sorted(found, key=order.__getitem__):
            sources, sites = found[node]
            reached = [result[item] for item in sources if item in result]
            if node in reach:
                result[node] = reach[node]
            elif reached:
                layers = [item.layer for item in reached if item.layer is not None]
                layer = node if sites or node in self.facts.layers else max(layers, key=order.__getitem__, default=None)
                result[node] = _Reach(layer, sites + max(item.sites for item in reached))
        return result

    def _examine(self, split: Split) -> Candidate | str:
        """The site that this reading of a sum makes, or why it makes none."""
        ends = _tensors(split.others)
        reach = self._search(split, ends)
        reached = [reach[end] for end in ends if end in reach]
        if not reached:
            return UNRELATED
        if all(item.layer is None for item in reached):
            return NO_LAYER
        nested = [self.sites[node] for node in reach if node in self.sites and reach[node].sites]
        if max(item.sites for item in reached) > 1 or any(self._carries_on(site, split, reach) for site in nested):
            return LONG_SKIP
        if nested:
            for site in nested:
                del self.sites[site.add]
                self.skipped[site.add] = NESTED
            return self._examine(split)
        layers = (item.layer for item in reached if item.layer is not None)
        return self._build(split, reach, max(layers, key=self.facts.order.__getitem__))

    def _carries_on(self, inner: Candidate, split: Split, reach: dict[fx.Node, _Reach]) -> bool:
        """Whether a site inside the sum's branch is on the sum's own trunk, and goes on outside any branch."""
        outside = (user for user in inner.add.users if user not in reach and user not in split.adds)
        used = any(nodes.is_float(user) and inner.add in self.facts.inputs[user] for user in outside)
        last_layers = {reach[item].layer for item in _tensors(split.others) if item in reach}
        blended = not self.planned and last_layers <= {inner.add, None}  # as in a·h + b·start
        return (used or blended) and inner.origin is self.trunk.path(split.skip.value)[0]

    def _build(self, split: Split, reach: dict[fx.Node, _Reach], layer: fx.Node) -> Candidate | str:
        origin, steps = self.trunk.path(split.skip.value)
        values = [origin, *(step.result for step in steps)]
        fork = max(index for index, value in enumerate(values) if value in reach)
        for index in range(fork - 1, -1, -1):
            if steps[index].kind not in KEEPS_VALUES:
                break
            if values[index] in reach:
                fork = index
        shared = {values[fork]}
        for step in steps[fork:]:
            if step.kind not in KEEPS_VALUES:
                break
            shared.add(step.result)
        branch = [node for node in reach if node not in values]
        readers = self._nearest(
            [node for node in branch if not shared.isdisjoint(self.facts.inputs[node])], branch, split
        )
        if not readers:
            return UNRELATED
        own = {*split.adds, *(node for step in steps for node in step.body)}
        if any(self.facts.edited(value, readers[0], split.adds[-1], own) for value in values[fork:]):
            return EDITED
        axes = trunk.axis_map(values[fork], steps[fork:])
        axis = channels.find_axis(values[fork], reach, self.trunk)
        if axis not in axes:
            return NO_AXIS
        layers = (node for node in branch if node in self.facts.layers)
        weights = any("layer" in node.meta or not self.facts.static.isdisjoint(node.all_input_nodes) for node in layers)
        return Candidate(split, origin, steps, layer, fork, readers, axes[axis], weights)

    def _nearest(self, readers: list[fx.Node], branch: list[fx.Node], split: Split) -> list[fx.Node]:
        """The readers inside the innermost module call that holds a whole residual.

        Compiled alone, that call would show no others, and a chain must open alike however it is captured.
        """
        around = nodes.scopes(split.adds[-1])

        def depth(node: fx.Node) -> int:
            return sum(ours == theirs for ours, theirs in zip(around, nodes.scopes(node), strict=False))

        if len({depth(reader) for reader in readers}) < 2:
            return readers
        before_a_layer: set[fx.Node] = set()
        for node in reversed(branch):
            if node in self.facts.layers or not before_a_layer.isdisjoint(node.users):
                before_a_layer.add(node)
        deepest = max((depth(reader) for reader in readers if reader in before_a_layer), default=0)
        return [reader for reader in readers if depth(reader) >= deepest]

    def _accept(self, site: Candidate) -> None:
        previous = self.sites.get(site.origin)
        if previous is not None:
            site.start, site.depth = previous.start or previous, previous.depth + 1
        self.sites[site.add] = site

    def _extend(self, add: fx.Node) -> bool:
        """Join ``(h + a) + m`` into one site, where m is a second branch, a bias, or in the same statement."""
        both = sums.terms(add)
        for term, other in zip(both, reversed(both), strict=True):
            site = self.sites.get(term.value) if isinstance(term.value, fx.Node) else None
            if site is None or not sums.is_part_of(term, add, self.facts) or site.add in other.tensors:
                continue
            split = Split(site.split.skip, (*site.split.others, other), (*site.split.adds, add))
            reach = self._search(split, other.tensors)
            reached = [reach[item] for item in other.tensors if item in reach]
            parallel = any(item.layer for item in reached) and not any(item.sites for item in reached)
            if parallel and isinstance(wider := self._examine(split), Candidate):
                extended = wider
            elif self.facts.static.issuperset(other.tensors) or nodes.line(add) == nodes.line(site.add):
                extended = replace(site, split=split)
            else:
                continue
            del self.sites[site.add]
            self._accept(extended)
            return True
        return False


def _tensors(terms: Iterable[sums.Term]) -> list[fx.Node]:
    return [item for term in terms for item in term.tensors if nodes.is_float(item)]
