"""One call of one graph: its sites, the layout that they need, and the tensors that go in and out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from mhc_compile import wrappers
from mhc_compile.backend import flows
from mhc_compile.backend.captured import Captured, Path
from mhc_compile.compat import tensors
from mhc_compile.distributed import fsdp, ranks
from mhc_compile.eager import early, following, sites, taps
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import WRAPPED, plan_of
from mhc_compile.options import Options, Tuning
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import Candidate
from mhc_compile.passes.layout import Arrival, Connection, Departure, Layout, Spec
from mhc_compile.passes.trunk import KEEPS_VALUES
from mhc_compile.runtime import carry, matching
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.carry import Carry, Head
from mhc_compile.runtime.graphs import GraphMatch
from mhc_compile.runtime.matching import Match, Mixer
from mhc_compile.runtime.stack import Arguments, Context

_INLINED = Arguments("forward", (), {})


def spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad, tensors.placement(tensor))


def _is_among(tensor: Tensor, args: Sequence[Any]) -> bool:
    return tensors.storage_id(tensor) in (tensors.storage_id(item) for item in args if isinstance(item, Tensor))


class Binding(GraphMatch):
    """``layout`` is None where the graph holds only part of a site's sum, and must run through the recorder."""

    def __init__(
        self,
        captured: Captured,
        context: Context,
        called: Sequence[nn.Module],
        inputs: dict[fx.Node, Tensor],
        match: Match,
    ) -> None:
        super().__init__(captured.found, match)
        self.captured, self.context, self.called, self.inputs = captured, context, called, inputs
        self.layout: Layout | None = None
        self.mixers: dict[Mixer, list[Tensor]] = {}
        self._contexts: dict[Path, Context] = {(): context}
        self._peeked: dict[fx.Node, tuple[Head, Carry] | str | None] = {}
        self._leaving: list[Head] = []
        self._outer = set(context.call.path)

    def context_at(self, path: Path) -> Context:
        if path not in self._contexts:
            self._contexts[path] = self.context_at(path[:-1]).enter(self.called[path[-1]], _INLINED)
        return self._contexts[path]

    def call(self, node: fx.Node) -> Call:
        return self.context_at(self.captured.paths[node]).call

    def options(self, call: Call) -> Options | None:
        return self.context.options

    def _peek(self, node: fx.Node) -> tuple[Head, Carry] | str | None:
        if node not in self._peeked:
            self._peeked[node] = following.peek(self.inputs[node], self.context) if node in self.inputs else None
        return self._peeked[node]

    def incoming(self, node: fx.Node) -> Head | None:
        return found[0] if isinstance(found := self._peek(node), tuple) else None

    def lost(self) -> str | None:
        return next((found for found in self._peeked.values() if isinstance(found, str)), None)

    def outside_branch(self, candidate: Candidate) -> tuple[Call | None, Sequence[Call]] | None:
        return flows.outside_branch(candidate, self.found, self.inputs, self.context)

    def holds_all_of(self, call: Call) -> bool:
        """Whether the call starts and ends within this graph."""
        if call not in self._outer:
            return call.module is not None
        innermost = call is self.context.call and self.captured.is_whole
        return innermost and wrappers.is_whole_call(self.captured.code, call.module)  # type: ignore[arg-type]

    def resolve(self) -> "Binding":
        self.place_all()
        for path in self.captured.layer_paths:
            self.context_at(path).call.note_layer()
        if self._is_in_doubt():
            return self
        for site in self.sites.values():
            if site.opener is not None and site.slot.early and not site.candidate.readers:
                raise MHCError(early.UNOPENED.format(type(site.owner).__name__))
            for mixer in filter(None, (site.opener, site.mixer)):
                self.mixers[mixer] = sites.parameters(mixer, site, nodes.device(site.candidate.add))
        index = {mixer: position for position, mixer in enumerate(self.mixers)}
        connections = tuple(
            Connection(
                site.candidate,
                self.routes.get(add),
                None if site.opener is None else index[site.opener],
                site.slot.early,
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
        if self.found.spelled.reads and self.layout == Layout() and self.context.options is not None:
            self.layout = Layout(spelled=self.context.options.tuning_for(Tuning()))
        return self

    def calls(self) -> list[Call]:
        """Those that the graph holds from start to end."""
        inside = dict.fromkeys(self.context_at(path).call for path in self.captured.all_paths)
        return [call for call in inside if self.holds_all_of(call)]

    def _is_in_doubt(self) -> bool:
        """Whether the recorder, which meets the adds one by one, could read this graph in another way."""
        match, tape = self.match, self.context.tape
        if any(tape.entry(tensor, self.context.call).value.is_open for tensor in self.inputs.values()):
            return True
        if self._splits_an_edit():
            return True
        for seen, reason in match.declined:
            if reason == matching.UNPLANNED and not self.holds_all_of(seen.call) and match.is_pending(seen.call):
                return True
        for add, site in self.sites.items():
            if site.slot.waits not in (None, match.lookalikes(self.sightings[add], site.owner, site.slot)):
                return True
        try:
            for context in self._contexts.values():
                if context.call.active and match.plan(context.call.module) and self.holds_all_of(context.call):
                    match.check_complete(context.call)
        except MHCError:
            return True
        return False

    def _splits_an_edit(self) -> bool:
        """Whether a break falls inside ``x[i] = x[i] + y``. Only the tape can then tell each stream's own ``x[i]``."""
        given = (self.inputs[node] for node in self.captured.assigned_inputs if node in self.inputs)
        arrives = any(following.is_part(tensor, self.context) for tensor in given)
        return arrives or any(self.reach(node, node) for node in self.captured.parted)

    def _departures(self) -> Iterator[Departure]:
        """Outputs that hold a chain's latest read take its streams along, unless nothing can need them."""
        continued = {route.origin for route in self.routes.values()}
        path = self.context.call.path
        in_branch = any((wrapped := vars(call.module).get(WRAPPED)) and not wrapped.around_sites for call in path[-1:])
        for position, node in self.captured.float_outputs:
            if (reached := self.reach(node, None)) is None:
                continue
            route, head = reached
            site, plain = self.sites.get(route.origin), all(step.kind in KEEPS_VALUES for step in route.steps)
            if site is None and in_branch:
                continue
            if (route.origin in continued and not self._may_fork(route.origin)) or (
                site and self._ends_here(site.holder)
            ):
                continue
            if plain or not any(user in self.found.facts.layers for user in node.users):
                self._leaving.append(head)
                yield Departure(position, route)

    def _may_fork(self, origin: fx.Node) -> bool:
        """Whether streams that the graph continues may also be needed after it, by a second head."""
        return self.captured.graph_break is not None and origin in self.sites

    def _ends_here(self, holder: Call) -> bool:
        plan = plan_of(holder.module)
        return plan is not None and plan.ends_chains and holder.parent is holder.outside and self.holds_all_of(holder)

    def _arrival(self, node: fx.Node) -> Arrival:
        found = self._peek(node)
        assert isinstance(found, tuple)
        head, start = found
        tensor, rule = self.inputs[node], head.rule
        streams = Spec((rule.streams, head.width), start.dtype, tensor.device, tensor.requires_grad)
        gates = Spec((rule.gates,), start.gates.dtype, tensor.device, tensor.requires_grad)
        return Arrival(self.captured.inputs[node], head.axis, streams, gates)

    def run(self, compiled: Callable[..., Any], args: Sequence[Any], summaries: flows.Flows) -> Sequence[Any]:
        layout, context, found = self.layout, self.context, list(self.sites.values())
        assert layout is not None
        self.match.commit()
        context.tape.sites += len(found)
        if found or layout.spelled:
            context.call.outside.notes["found"] = True
        extra = [tensor for mixer in ranks.whole_mixers(self.found, found, self.mixers).values() for tensor in mixer]
        for arrival in layout.arrivals:
            extra += self._receive(args[arrival.input], arrival)
        before = {node: context.tape.entry(tensor, context.call).value for node, tensor in self.inputs.items()}
        outputs, pairs = layout.split_outputs(compiled(*args, *extra))
        outputs = list(outputs)
        for departure, (streams, _) in zip(layout.departures, pairs, strict=True):
            tensor = outputs[departure.output]
            if (sent := self._sendable(tensor, streams)) is not tensor and not _is_among(tensor, args):
                outputs[departure.output] = sent
        made = summaries.record(outputs, before, self.call, context)
        for departure, head, pair in zip(layout.departures, self._leaving, pairs, strict=True):
            tensor = outputs[departure.output]
            leaving = Carry(head, *pair, tensor)
            leaving.watched = following.is_watched(context)
            context.tape.bind_streams(tensor, made[departure.output], leaving)
            carry.send(tensor, leaving)
        return outputs

    def _receive(self, tensor: Tensor, arrival: Arrival) -> list[Tensor]:
        streams = following.streams_behind(tensor, self.context)
        assert streams is not None
        pair = taps.streams_of(streams, tensor, following.is_watched(self.context)), streams.gates
        streams.take()
        wanted = arrival.streams.requires_grad
        return [
            (item if item.requires_grad == wanted else item.detach().requires_grad_(wanted)).contiguous()
            for item in pair
        ]

    def _sendable(self, tensor: Tensor, streams: Tensor) -> Tensor:
        if tensor.is_inference():
            with torch.inference_mode(False):  # an ordinary tensor, so that an in-place edit is noticed
                return tensor.clone()
        if not tensor.requires_grad:  # a CUDA graph returns one object at every replay, whose streams would never die
            return tensor.detach()
        return fsdp.ahead_of_streams(tensor, streams, self.context.call)
