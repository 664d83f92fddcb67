"""Match all the candidates of a whole graph, traced or recorded, in order."""

from collections.abc import Sequence

from torch import fx

from mhc_compile.options import Options
from mhc_compile.passes.detect import Candidate, Detection
from mhc_compile.passes.trunk import Route
from mhc_compile.runtime import matching, slices
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.carry import Head
from mhc_compile.runtime.matching import Match, Sighting, Site


class GraphMatch:
    """A subclass says which calls and which streams the graph's nodes stand for."""

    def __init__(self, found: Detection, match: Match) -> None:
        self.found, self.match = found, match
        self.sites: dict[fx.Node, Site] = {}  # by their adds
        self.routes: dict[fx.Node, Route] = {}  # to those that continue a chain
        self.sightings: dict[fx.Node, Sighting] = {}
        self._known: dict[fx.Node, Route | None] = {}

    def call(self, node: fx.Node) -> Call:
        raise NotImplementedError

    def options(self, call: Call) -> Options | None:
        return call.options

    def incoming(self, node: fx.Node) -> Head | None:
        """The chain behind a graph input."""
        raise NotImplementedError

    def lost(self) -> str | None:
        return None

    def outside_branch(self, candidate: Candidate) -> tuple[Call | None, Sequence[Call]] | None:
        """For an add whose branch, if any, began outside the graph: the calls around its last layer and its ops."""
        return None

    def place_all(self) -> None:
        for candidate in self.found.candidates:
            if not self.sites.keys().isdisjoint(candidate.split.adds):
                continue
            reached = self.reach(candidate.split.skip.value, candidate.split.adds[0])
            seen = self._sighting(candidate, reached and reached[1])
            if seen is None:
                continue
            site = self.match.place(seen)
            if site is not None:
                self.sites[candidate.add], self.sightings[candidate.add] = site, seen
                if reached is not None and site.arriving is not None:
                    self.routes[candidate.add] = reached[0]
            elif self.match.declined[-1][1] in matching.ENDS_CHAINS:
                self._known[candidate.add] = None

    def _sighting(self, candidate: Candidate, arriving: Head | None) -> Sighting | None:
        call = self.call(candidate.add)
        layer = None if candidate.layer is None else self.call(candidate.layer)
        branch = [self.call(node) for node in candidate.branch] if call.module is None else []
        if not candidate.readers:
            if (before := self.outside_branch(candidate)) is None:
                return None
            layer, branch = layer or before[0], [*before[1], *branch]
        displaced = [seen for other in candidate.displaced if (seen := self._sighting(other, None))]
        return Sighting(candidate, call, layer, branch, arriving, self.options(call), self.lost(), displaced)

    def _head(self, node: fx.Node) -> Head | None:
        if node.op == "placeholder":
            return self.incoming(node)
        return site.head if (site := self.sites.get(node)) is not None else None

    def reach(self, node: fx.Node, end: fx.Node | None) -> tuple[Route, Head] | None:
        """The chain that reaches a node, which is next used at ``end``."""
        route = self.found.trunk.route(node, lambda item: (head := self._head(item)) and head.age, self._known)
        if route is None or (passage := self.found.passage(route, end)) is None:
            return None
        head = slices.follow(self._head(route.origin), *passage)  # type: ignore[arg-type]
        return head and (route, head)  # type: ignore[return-value]
