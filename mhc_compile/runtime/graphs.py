"""Match all the adds of a whole graph, traced or recorded, in order."""

import weakref
from collections.abc import Iterable

from torch import fx, nn

from mhc_compile.options import Options
from mhc_compile.passes import readings
from mhc_compile.passes.detect import Candidate, Detection
from mhc_compile.passes.readings import Reading, Source
from mhc_compile.passes.trunk import Route
from mhc_compile.runtime import matching
from mhc_compile.runtime.adds import AddInCall, History
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.matching import Match, Site
from mhc_compile.runtime.states import ChainPosition


class GraphMatch:
    """A graph's ``History``. A subclass says which calls, weights and streams its nodes stand for."""

    def __init__(self, found: Detection, match: Match) -> None:
        self.found, self.match = found, match
        self.sites: dict[fx.Node, Site] = {}  # by their adds
        self.routes: dict[fx.Node, Route] = {}  # to those that continue a chain
        self._known: dict[fx.Node, Route | None] = {}

    def call(self, node: fx.Node) -> Call:
        raise NotImplementedError

    def weight(self, node: fx.Node) -> object:
        """The parameter or buffer that a graph input is."""
        raise NotImplementedError

    def incoming(self, node: fx.Node) -> ChainPosition | None:
        """The chain behind a graph input."""
        raise NotImplementedError

    def options(self, call: Call) -> Options | None:
        return call.options

    def may_hold_sites(self, call: Call) -> bool:
        return True

    def weights(self, layer: fx.Node) -> Iterable[int]:
        return (id(self.weight(node)) for node in self.found.facts.weights(layer))

    def sources(self, reading: Reading) -> Iterable[tuple[History, Source]]:
        return ((self, source) for source in reading.sources)

    def has_unknown(self, reading: Reading) -> bool:
        return reading.has_unknown

    def arriving(self, reading: Reading) -> ChainPosition | None:
        return (reached := self.reach(reading.split.skip.value, reading.split.adds[0])) and reached[1]

    def lost(self) -> str | None:
        return None

    def candidate(self, add: fx.Node) -> Candidate | None:
        return self.found.candidates.get(add)

    def is_candidate(self, reading: Reading) -> bool:
        return reading.add in self.found.candidates

    def format1_waits(self, owner: nn.Module, number: int) -> int | None:
        return None

    @property
    def spells_mhc(self) -> bool:
        return self.found.spelled.is_present

    def place_all(self) -> None:
        found, known = self.found, self.found.known_readings
        history = weakref.proxy(self)  # a cycle would keep the call's tensors until the next collection
        for add in found.adds:
            call = self.call(add)
            if add not in found.candidates and not self.may_hold_sites(call):
                continue
            if add not in known.of_add:
                known.of_add[add] = readings.of_add(add, found.facts, found.trunk, self.sites)
            if not known.of_add[add]:
                continue
            site = self.match.place(AddInCall(add, known.of_add[add], call, self.options(call), history))
            if site is not None:
                if site.arriving is not None:
                    self.routes[add] = self._known[site.reading.split.skip.value]  # type: ignore[assignment]
                self.sites[add], known = site, known.after(add)
            elif any(seen.add is add and why in matching.ENDS_CHAINS for seen, why in self.match.declined[-1:]):
                self._known[add] = None

    def _position(self, node: fx.Node) -> ChainPosition | None:
        if node.op == "placeholder":
            return self.incoming(node)
        return site.leaving if (site := self.sites.get(node)) is not None else None

    def reach(self, node: fx.Node, end: fx.Node | None) -> tuple[Route, ChainPosition] | None:
        """The chain that reaches a node, which is next used at ``end``."""
        route = self.found.trunk.route(node, lambda item: (at := self._position(item)) and at.age, self._known)
        if route is None or (passage := self.found.passage(route, end)) is None:
            return None
        after = self._position(route.origin).after(*passage)  # type: ignore[union-attr]
        return after and (route, after)  # type: ignore[return-value]
