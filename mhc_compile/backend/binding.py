"""One call of one graph: its sites, the layout that they need, and the tensors that go in and out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, fx

from mhc_compile import entry
from mhc_compile.backend import flows
from mhc_compile.backend.captured import Captured, Path
from mhc_compile.compat import tensors
from mhc_compile.distributed import ranks
from mhc_compile.eager import following, runner, sites, taps
from mhc_compile.eager.slices import Slice
from mhc_compile.errors import UNOPENED, MHCError
from mhc_compile.format1.graphs import EarlyRead
from mhc_compile.model import scope
from mhc_compile.model.wrappers import wrapped_of
from mhc_compile.options import Options, Tuning
from mhc_compile.passes import nodes
from mhc_compile.passes.layout import Arrival, Connection, Departure, Layout, Spec
from mhc_compile.passes.readings import OTHER, Reading, Source
from mhc_compile.passes.trunk import KEEPS_VALUES, Kind
from mhc_compile.runtime import audit, matching, states
from mhc_compile.runtime.adds import History
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.contexts import Arguments, Context
from mhc_compile.runtime.graphs import GraphMatch
from mhc_compile.runtime.matching import Match, Mixer, Site
from mhc_compile.runtime.states import ChainPosition, StreamState

_INLINED = Arguments("forward", (), {})


def spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad, tensors.placement(tensor))


class Binding(GraphMatch):
    """``layout`` is None where the graph cannot tell its sites, and must run through the recorder."""

    def __init__(self, captured: Captured, context: Context, scope: dict[str, Any], match: Match) -> None:
        super().__init__(captured.found, match)
        self.captured, self.context, self._scope = captured, context, scope
        self.called, self.inputs = captured.read(scope)
        self.layout: Layout | None = None
        self.mixers: dict[Mixer, list[Tensor]] = {}
        self._contexts: dict[Path, Context] = {(): context}
        self._peeked: dict[fx.Node, tuple[ChainPosition, StreamState] | str | None] = {}
        self._before: dict[Reading, tuple[Slice, Reading] | None] = {}
        self.leaving: list[ChainPosition] = []
        self.has_read_history = False  # the match rests on the ops that made the inputs

    @cached_property
    def _outer(self) -> set[Call]:
        return set(self.context.call.path)

    def context_at(self, path: Path) -> Context:
        if path not in self._contexts:
            self._contexts[path] = self.context_at(path[:-1]).enter(self.called[path[-1]], _INLINED)
        return self._contexts[path]

    def call(self, node: fx.Node) -> Call:
        return self.context_at(self.captured.paths[node]).call

    def options(self, call: Call) -> Options | None:
        return self.context.options or call.options

    def _peek(self, node: fx.Node) -> tuple[ChainPosition, StreamState] | str | None:
        if node not in self._peeked:
            self._peeked[node] = following.peek(self.inputs[node], self.context) if node in self.inputs else None
        return self._peeked[node]

    def incoming(self, node: fx.Node) -> ChainPosition | None:
        return found[0] if isinstance(found := self._peek(node), tuple) else None

    def lost(self) -> str | None:
        return next((found for found in self._peeked.values() if isinstance(found, str)), None)

    def weight(self, node: fx.Node) -> object:
        return self._weights[node]

    @cached_property
    def _weights(self) -> dict[fx.Node, object]:
        return self.captured.read_weights(self._scope)

    def may_hold_sites(self, call: Call) -> bool:
        return call.module is None or runner.may_hold_sites(call)

    def _before_graph(self, reading: Reading) -> tuple[Slice, Reading] | None:
        """For an add whose branch may have begun before the graph."""
        if reading.inputs and reading not in self._before and reading.root in self.inputs:
            others = [self.inputs[node] for node in reading.inputs if node in self.inputs]
            self._before[reading] = flows.before_graph(self.inputs[reading.root], others, self.context)
            self.has_read_history |= flows.may_be_related(self.inputs[reading.root], others, self.context)
        return self._before.get(reading)

    def unrelated_inputs(self) -> set[tuple[fx.Node, ...]]:
        """Each skip that the match has asked the tape about, and then the inputs that reach its other summands."""
        return {(item.root, *(node for node in item.inputs if node in self.inputs)) for item in self._before}

    def are_unrelated(self, groups: Iterable[Sequence[fx.Node]]) -> bool:
        given = ([self.inputs[node] for node in group] for group in groups)
        return not any(flows.may_be_related(skip, others, self.context) for skip, *others in given)

    def sources(self, reading: Reading) -> Iterable[tuple[History, Source]]:
        if (before := self._before_graph(reading)) is None:
            return super().sources(reading)
        (_, inputs), *earlier = before[0].sources(before[1])
        own = (
            item._replace(made_from=item.made_from | inputs.made_from * bool(item.made_from & OTHER))
            for item in reading.sources
        )
        return [*((self, source) for source in own), *earlier]

    def has_unknown(self, reading: Reading) -> bool:
        return reading.has_unknown or ((before := self._before_graph(reading)) is not None and before[1].has_unknown)

    def is_candidate(self, reading: Reading) -> bool:
        before = self._before_graph(reading)
        return super().is_candidate(reading) or (before is not None and before[0].is_candidate(before[1]))

    def in_branches(self) -> set[fx.Node]:
        inside = {path for path in self.captured.all_paths if any(wrapped_of(self.called[at]).is_branch for at in path)}
        return {node for node, path in self.captured.paths.items() if path in inside}

    def holds_all_of(self, call: Call) -> bool:
        """Whether the call starts and ends within this graph."""
        if call not in self._outer:
            return call.module is not None
        innermost = call is self.context.call and self.captured.is_whole
        return innermost and entry.is_whole_call(self.captured.code, call.module)  # type: ignore[arg-type]

    @cached_property
    def ends_tape(self) -> bool:
        """Whether nothing will ask where the graph's outputs came from."""
        return (call := self.context.call).owns_tape and self.holds_all_of(call)

    def resolve(self) -> "Binding":
        for path in self.captured.layer_paths:
            self.context_at(path).call.note_layer()
        branches = [context.call for context in self._contexts.values() if wrapped_of(context.call.module).is_branch]
        for call in branches:
            call.note_branch()
        try:
            self.place_all()
            if self._needs_eager_fallback():
                return self
        except MHCError:  # the recorder sees more than a graph does, and raises it again if it is right
            return self
        for site in self.sites.values():
            for mixer in filter(None, (site.opener, site.mixer)):
                self.mixers[mixer] = sites.parameters(mixer, site, nodes.device(site.add))
        index = {mixer: position for position, mixer in enumerate(self.mixers)}
        connections = tuple(
            Connection(
                site.reading.split,
                self.routes.get(add),
                None if site.opener is None else index[site.opener],
                self._early_read(site) if site.opener is not None and site.slot.early else None,
                index[site.mixer],
                site.slot.axis,
                site.rule,
                site.tuning,
            )
            for add, site in self.sites.items()
        )
        departures = tuple(self._departures())
        origins = {route.origin for route in (*self.routes.values(), *(item.route for item in departures))}
        arrivals = tuple(self._arrival(node) for node in self.inputs if node in origins)
        self.layout = Layout(
            connections, tuple(tuple(map(spec, item)) for item in self.mixers.values()), arrivals, departures
        )
        if self.layout == Layout() and self.context.options is not None and self._has_own_connections():
            self.layout = Layout(spelled=self.context.options.tuning_for(Tuning()))
        return self

    def _has_own_connections(self) -> bool:
        """After a graph break, a write without a matrix looks like a mask. Only the whole model tells them apart."""
        own, path = self.found.spelled, self.context.call.path
        is_sure = own.is_present or any(step.read or step.write.res for step in own.steps if step.write or step.read)  # type: ignore[union-attr]
        return bool(own.steps) and (is_sure or any(scope.searched.get(call.module) for call in path))  # type: ignore[arg-type]

    def calls(self) -> list[Call]:
        """Those that the graph holds from start to end."""
        inside = dict.fromkeys(self.context_at(path).call for path in self.captured.all_paths)
        return [call for call in inside if self.holds_all_of(call)]

    def _early_read(self, site: Site) -> EarlyRead:
        if (candidate := self.candidate(site.add)) is None:
            raise MHCError(UNOPENED.format(type(site.owner).__name__))
        return EarlyRead(candidate)

    def _needs_eager_fallback(self) -> bool:
        """Whether the recorder, which meets the ops one by one, could read this graph in another way."""
        match, tape = self.match, self.context.tape
        if any(tape.entry(tensor, self.context.call).value.is_open for tensor in self.inputs.values()):
            return True
        if (
            self._splits_an_edit()
            or self._splits_an_activation()
            or any(nodes.example(add).is_nested for add in self.sites)
        ):
            return True
        for seen, reason in match.declined:
            may_go_on = reason in (matching.UNPLANNED, matching.WAITING) and not self.holds_all_of(seen.call)
            if may_go_on and match.is_pending(seen.call):
                return True
        for context in self._contexts.values():
            if match.plan(context.call.module) and self.holds_all_of(context.call):
                audit.require_sites_ran(match, context.call)
        return False

    @property
    def _in_branch(self) -> bool:
        wrapped = wrapped_of(self.context.call.module)
        return wrapped.is_branch and not wrapped.around_sites

    def _splits_an_activation(self) -> bool:
        """Whether a break falls inside ``h * sigmoid(h)``, or after an in-place edit of a hidden state that came in."""
        if (self._in_branch or self.captured.graph_break) and any(map(self.incoming, self.captured.edited_inputs)):
            return True
        if self._in_branch:
            return False
        if any(self.reach(node, node) for node in self.captured.half_activated):
            return True
        routes = [
            *self.routes.values(),
            *(reached[0] for _, node in self.captured.float_outputs if (reached := self.reach(node, None))),
        ]
        edited = {route.origin for route in routes if any(step.kind is Kind.EDIT for step in route.steps)}
        given = (
            [self.context.tape.entry(tensor, self.context.call).value for tensor in self.inputs.values()]
            if edited
            else []
        )
        starts = [value for node, value in zip(self.inputs, given, strict=False) if node in edited]
        self.has_read_history |= bool(starts) and len(given) > 1
        return any(one.is_function_of(other) or other.is_function_of(one) for one in starts for other in given)

    def _splits_an_edit(self) -> bool:
        """Whether a break falls inside ``x[i] = x[i] + y``. Only the tape can then tell each stream's own ``x[i]``."""
        given = (self.inputs[node] for node in self.captured.assigned_inputs if node in self.inputs)
        arrives = any(following.is_part(tensor, self.context) for tensor in given)
        return arrives or any(self.reach(node, node) for node in self.captured.parted)

    def _departures(self) -> Iterator[Departure]:
        """Outputs that hold a chain's latest read take its streams along, unless nothing can need them."""
        continued = {route.origin for route in self.routes.values()}
        for position, node in self.captured.float_outputs:
            if (reached := self.reach(node, None)) is None:
                continue
            route, at = reached
            site, plain = self.sites.get(route.origin), all(step.kind in KEEPS_VALUES for step in route.steps)
            if site is None and self._in_branch:
                continue
            if (route.origin in continued and not self._may_fork(route.origin)) or (
                site and self._ends_here(site.root)
            ):
                continue
            feeds_layer = any(user in self.found.facts.layers for user in node.users)  # as a branch's own norm does
            if plain or not feeds_layer or (site and self.captured.graph_break and self._is_before_norm(site)):
                self.leaving.append(at)
                yield Departure(position, route)

    def _is_before_norm(self, site: Site) -> bool:
        """Whether the owner's next site has a norm on the trunk before it."""
        later = self.match.plan(site.owner).slots[site.number + 1 :][:1]  # type: ignore[union-attr]
        return any("norm" in (slot.trunk or ()) for slot in later)

    def _may_fork(self, origin: fx.Node) -> bool:
        """Whether streams that the graph continues may also be needed after it, by a second head."""
        return self.captured.graph_break is not None and origin in self.sites

    def _ends_here(self, root: Call) -> bool:
        return self.holds_all_of(root) and audit.ends_pass(self.match, root)

    def _arrival(self, node: fx.Node) -> Arrival:
        found = self._peek(node)
        assert isinstance(found, tuple)
        at, start = found
        tensor, rule = self.inputs[node], at.rule
        streams = Spec((rule.streams, at.width), start.dtype, tensor.device, tensor.requires_grad)
        gates = Spec((rule.gates,), start.gates.dtype, tensor.device, tensor.requires_grad)
        return Arrival(self.captured.inputs[node], at.axis, streams, gates)

    def run(self, compiled: Callable[..., Any], args: Sequence[Any], summaries: flows.Flows) -> Sequence[Any]:
        layout, context, found = self.layout, self.context, list(self.sites.values())
        assert layout is not None
        self.match.commit()
        if (
            layout.connections
            or layout.spelled
            or any(reason == matching.DISABLED for _, reason in self.match.declined)
        ):
            context.call.outside.found_sites = True
        extra = [
            tensor for mixer in ranks.whole_mixers(self.found.facts, found, self.mixers).values() for tensor in mixer
        ]
        for arrival in layout.arrivals:
            extra += self._receive(args[arrival.input], arrival)
        if not layout.departures and self.ends_tape:
            return compiled(*args, *extra)
        before = {node: context.tape.entry(tensor, context.call).value for node, tensor in self.inputs.items()}
        outputs, pairs = layout.split_outputs(compiled(*args, *extra))
        outputs = list(outputs)
        for departure, (streams, _) in zip(layout.departures, pairs, strict=True):
            tensor = outputs[departure.output]
            # A CUDA graph returns one object at every replay, which would never die.
            if tensors.storage_id(tensor) not in map(tensors.storage_id, self.inputs.values()):
                own = tensor if tensor.requires_grad else tensor.detach()
                outputs[departure.output] = following.sendable(own, streams, context)
        made = summaries.record(outputs, before, self.call, context)
        for departure, at, pair in zip(layout.departures, self.leaving, pairs, strict=True):
            tensor = outputs[departure.output]
            leaving = StreamState(at, *pair, tensor)
            leaving.watched, leaving.left_graph = following.is_watched(context), True
            context.tape.bind_streams(tensor, made[departure.output], leaving)
            states.send(tensor, leaving)
        return outputs

    def _receive(self, tensor: Tensor, arrival: Arrival) -> list[Tensor]:
        streams = following.streams_behind(tensor, self.context)
        assert streams is not None
        pair = taps.continued(streams, tensor, following.is_watched(self.context))
        streams.take()
        wanted = arrival.streams.requires_grad
        return [
            (item if item.requires_grad == wanted else item.detach().requires_grad_(wanted)).contiguous()
            for item in pair
        ]
