"""Bring a chain's streams up to a tensor, by repeating on them the trunk's ops that the tape holds."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mhc_compile.compat import checkpointing, modes, modules, tensors
from mhc_compile.distributed import fsdp, shards
from mhc_compile.eager import taps
from mhc_compile.eager.slices import Slice
from mhc_compile.errors import MHCError
from mhc_compile.passes import nodes, trunk
from mhc_compile.passes.streams import StreamBuilder, Streams
from mhc_compile.passes.trunk import Kind, Step
from mhc_compile.runtime import states, values
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.states import ChainPosition, StreamState
from mhc_compile.runtime.tape import PendingOp
from mhc_compile.runtime.values import Value

_KEEPS_BLOCK = (Kind.SAME, Kind.RESHAPE)


class Arrived(NamedTuple):
    streams: Streams
    start: StreamState  # of their route
    replay: Sequence[Tensor]  # the recompute block that goes on
    owes_relu: bool = False


class TapeBuilder(StreamBuilder):
    """``operands`` are those of the slice's last op, where that is an add which has not run."""

    def __init__(self, history: Slice, context: Context, operands: Iterable[tuple[Value, Tensor]] = ()) -> None:
        self.history, self.context, self.operands = history, context, dict(operands)

    def value(self, node: fx.Node) -> Tensor:
        wanted = self.history.value(node)
        if wanted not in self.operands:  # an operand of an earlier op, on the trunk or in the same sum
            found = (
                tensor
                for op in self.history.pending.values()
                for index, value in enumerate(op.value.inputs[: len(op.operands)])
                if value is wanted and (tensor := op.operand(index)) is not None
            )
            if (kept := next(found, None)) is None:
                raise MHCError(
                    "A summand of a residual add was overwritten by an earlier part of the same sum. Write that part "
                    "out of place, as in x = x + 1."
                )
            self.operands[wanted] = kept
        return self.operands[wanted]

    def size(self, node: fx.Node, dim: int) -> Any:
        return self.history.value(node).shape[dim]  # type: ignore[index]

    def mask(self, step: Step) -> Tensor:
        return self._op(step.result).mask  # type: ignore[return-value]

    def may_fold(self, step: Step) -> bool:
        return self._op(step.result).grad or not torch.is_grad_enabled()

    def _op(self, node: fx.Node) -> PendingOp:
        return self.history.pending[self.history.value(node)]

    def run(self, step: Step, source: Tensor) -> Tensor:
        made = {self.history.value(step.source): source}
        for op in map(self._op, step.body):
            value = op.value
            assert value.op is not None
            operands = (made[item] if item in made else op.operand(index) for index, item in enumerate(value.inputs))
            args, kwargs = values.thaw(value.args, operands, True), dict(values.thaw(value.kwargs, operands, True))
            with torch.no_grad() if torch.is_grad_enabled() and not op.grad else contextlib.nullcontext():
                made[value] = value.op.function(*args, **kwargs)
        return made[self.history.value(step.result)]

    def arrive(self, end: fx.Node) -> Arrived:
        """The streams at a route's end."""
        route = self.history.analysis.passages[end].route  # type: ignore[union-attr]
        origin = self._op(route.origin)
        start, hidden = origin.state, origin.value.tensor and origin.value.tensor()
        assert start is not None
        entry, watched, at = self.context.tape.entries.get(id(hidden)), is_watched(self.context), start.at
        current = hidden if entry is not None and entry.value is origin.value else None
        owes_relu = start.owes_relu or any(map(trunk.is_relu, route.steps))
        may_wait = owes_relu and not watched and origin.value.spread is None and all(map(self._can_wait, route.steps))
        if may_wait and taps.is_idle(start, current, watched):
            waiting = Streams(start.written, start.gates, at.rule.streams, at.axis, start.dtype, start.gates.device)
            return Arrived(waiting, start, start.replay, True)
        streams, gates = taps.continued(start, current, watched)
        if origin.value.spread is not None:
            streams, gates = (
                shards.from_shard(item, nodes.example(route.origin), at.axis, ()) for item in (streams, gates)
            )
        arrived = Streams(streams, gates, at.rule.streams, at.axis, start.dtype, gates.device)
        replay = () if start.owes_relu else start.replay
        if not route.steps:
            return Arrived(arrived, start, replay)
        arrived = self.follow(arrived, route.steps)
        keeps = arrived.values is streams or all(step.kind in _KEEPS_BLOCK for step in route.steps)
        return Arrived(arrived, start, replay if keeps and arrived.values.requires_grad else ())

    def _can_wait(self, step: Step) -> bool:
        keeps_gradient = nodes.requires_grad(step.result) == nodes.requires_grad(step.source) and self.may_fold(step)
        return keeps_gradient and (step.kind is Kind.SAME or trunk.is_relu(step))


def is_transformed(context: Context) -> bool:
    return modes.is_transformed() if context.tape.transformed is None else context.tape.transformed


def is_watched(context: Context) -> bool:
    """Whether hooks may see the hidden states of this pass."""
    tape = context.tape
    if tape.watched is None and torch.is_grad_enabled():
        tape.watched = any(modules.has_hooks(call.module) for call in context.call.path[:1])  # type: ignore[arg-type]
    return bool(tape.watched)


def _pending(tensor: Tensor, context: Context) -> tuple[PendingOp | None, Slice | None]:
    if not tensor.is_floating_point():
        return None, None
    op = context.tape.entry(tensor, context.call).pending
    if op is None or op.state is not None or not op.parents or not op.reached:
        return op, None
    return op, Slice(op.value, [op], False, context.tape)


def peek(tensor: Tensor, context: Context) -> tuple[ChainPosition, StreamState] | str | None:
    """The chain behind a tensor, and the streams that it would be brought up from; or why it has none."""
    op, history = _pending(tensor, context)
    if history is None:
        return op and ((op.state.at, op.state) if op.state else op.lost)  # type: ignore[return-value]
    if (at := history.position_at(last := history.analysis.last)) is None:
        return history.lost()
    return at, history.pending[history.value(history.analysis.passages[last].route.origin)].state  # type: ignore[return-value, union-attr]


def is_part(tensor: Tensor, context: Context) -> bool:
    """Whether the tensor is made from some of the trunk's elements, and so may be assigned back to them."""
    op = context.tape.entry(tensor, context.call).pending
    pending = [] if op is None else [op]
    for item in pending:
        if item.reached and item.state is None and item.value.op is not None:
            if item.value.op.name in nodes.PARTS:
                return True
            pending += [parent for parent in item.parents if parent not in pending]
    return False


def position_of(tensor: Tensor, context: Context) -> ChainPosition | None:
    return found[0] if isinstance(found := peek(tensor, context), tuple) else None


def streams_behind(tensor: Tensor, context: Context) -> StreamState | None:
    op, history = _pending(tensor, context)
    if history is None or (at := history.position_at(history.analysis.last)) is None:
        return op and op.state  # type: ignore[return-value]
    # A block that skips itself under no_grad hands back a tensor that keeps its gradient, and so must its streams.
    with torch.set_grad_enabled(torch.is_grad_enabled() or tensor.requires_grad), checkpointing.unselected():
        arrived, start, replay, owes_relu = TapeBuilder(history, context).arrive(history.analysis.last)
        replay = replay if arrived.factor is None and arrived.device == tensor.device else ()
        arrived = arrived.blended().cast(start.dtype, tensor.device)
    if replay:
        start.take()
    state = StreamState(at, shards.local(arrived.values), shards.local(arrived.gates), tensor, replay)
    state.owes_relu = owes_relu
    return state


def materialize_streams(tensor: Tensor, context: Context) -> StreamState | None:
    """Bring the streams up to a tensor for good, while the weights of the ops on the way are still in place."""
    streams = streams_behind(tensor, context)
    if streams is not None:
        streams.watched = streams.watched or is_watched(context)
        context.tape.bind_streams(tensor, context.tape.entry(tensor, context.call).value, streams)
        states.send(tensor, streams)
    return streams


def materialize_all(given: Any, context: Context) -> None:
    for item in tensors.floats_among(given):
        materialize_streams(item, context)


def hand_on(result: Any, context: Context, leaves_recorder: bool) -> Any:
    """A block's result, with streams that can be found from each of its hidden states."""
    if type(result) is tuple:
        return tuple([hand_on(item, context, leaves_recorder) for item in result])
    if not isinstance(result, Tensor):
        materialize_all(result, context)
        return result
    entry = context.tape.entries.get(id(result))
    known = entry and entry.pending and entry.pending.state
    if known and not (leaves_recorder or torch.is_grad_enabled()):
        return result
    if known and known.left_graph and states.receive(result) is known:
        return result
    if (state := materialize_streams(result, context)) is None or not (leaves_recorder or result.requires_grad):
        return result
    if (sent := sendable(result, state.written, context)) is not result:
        context.tape.bind_streams(sent, context.tape.entry(result, context.call).value, state)
        states.send(sent, state)
    return sent


def sendable(hidden: Tensor, streams: Tensor, context: Context) -> Tensor:
    """The hidden state, or a copy if it could not leave with its streams as it is."""
    if hidden.is_inference():
        with modes.counting_edits():
            return hidden.clone()
    return fsdp.ahead_of_streams(hidden, streams, context.call) if hidden.requires_grad else hidden
