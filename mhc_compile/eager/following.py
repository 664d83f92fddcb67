"""Bring a chain's streams up to a tensor, by repeating on them the trunk's ops that the tape holds."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mhc_compile.compat import modes, modules, tensors
from mhc_compile.distributed import shards
from mhc_compile.eager import taps
from mhc_compile.errors import MHCError
from mhc_compile.passes import nodes
from mhc_compile.passes.streams import Streams, Weaver
from mhc_compile.passes.trunk import Kind, Step
from mhc_compile.runtime import carry, values
from mhc_compile.runtime.carry import Carry, Head
from mhc_compile.runtime.slices import Slice
from mhc_compile.runtime.stack import Context
from mhc_compile.runtime.tape import Held
from mhc_compile.runtime.values import Value

_KEEPS_BLOCK = (Kind.SAME, Kind.RESHAPE)


class TapeWeaver(Weaver):
    """``operands`` are those of the slice's last op, where that is an add which has not run."""

    def __init__(self, history: Slice, context: Context, operands: Sequence[tuple[Value, Tensor]] = ()) -> None:
        self.history, self.context, self.operands = history, context, dict(operands)

    def value(self, node: fx.Node) -> Tensor:
        wanted = self.history.value(node)
        if wanted not in self.operands:  # an operand of an earlier op, on the trunk or in the same sum
            found = (
                tensor
                for held in self.history.held.values()
                for index, value in enumerate(held.value.inputs[: len(held.operands)])
                if value is wanted and (tensor := held.operand(index)) is not None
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
        return self._held(step.result).mask  # type: ignore[return-value]

    def may_fold(self, step: Step) -> bool:
        return self._held(step.result).grad or not torch.is_grad_enabled()

    def _held(self, node: fx.Node) -> Held:
        return self.history.held[self.history.value(node)]

    def run(self, step: Step, source: Tensor) -> Tensor:
        made = {self.history.value(step.source): source}
        for held in map(self._held, step.body):
            value = held.value
            assert value.op is not None
            operands = (made[item] if item in made else held.operand(index) for index, item in enumerate(value.inputs))
            args, kwargs = values.thaw(value.args, operands, True), dict(values.thaw(value.kwargs, operands, True))
            with torch.no_grad() if torch.is_grad_enabled() and not held.grad else contextlib.nullcontext():
                made[value] = value.op.function(*args, **kwargs)
        return made[self.history.value(step.result)]

    def arrive(self) -> tuple[Streams, Carry, Sequence[Tensor]]:
        """The streams at the route's end, those at its start, and the recompute block that goes on."""
        route = self.history.verdict.route
        assert route is not None
        origin = self._held(route.origin)
        start, hidden = origin.carry, origin.value.tensor and origin.value.tensor()
        assert start is not None
        entry = self.context.tape.entries.get(id(hidden))
        current = hidden if entry is not None and entry.value is origin.value else None
        streams, gates, head = taps.streams_of(start, current, is_watched(self.context)), start.gates, start.head
        if origin.value.spread is not None:
            streams, gates = (
                shards.from_shard(item, nodes.example(route.origin), head.axis, ()) for item in (streams, gates)
            )
        arrived = Streams(streams, gates, head.rule.streams, head.axis, start.dtype, gates.device)
        if not route.steps:
            return arrived, start, start.replay
        arrived = self.follow(arrived, route.steps)
        keeps = (
            arrived.values is streams or all(step.kind in _KEEPS_BLOCK for step in route.steps)
        ) and arrived.values.requires_grad
        return arrived, start, start.replay if keeps else ()


def is_transformed(context: Context) -> bool:
    return modes.is_transformed() if context.tape.transformed is None else context.tape.transformed


def is_watched(context: Context) -> bool:
    """Whether hooks may see the hidden states of this pass."""
    tape = context.tape
    if tape.watched is None and torch.is_grad_enabled():
        tape.watched = any(modules.has_hooks(call.module) for call in context.call.path[:1])  # type: ignore[arg-type]
    return bool(tape.watched)


def _pending(tensor: Tensor, context: Context) -> tuple[Held | None, Slice | None]:
    if not tensor.is_floating_point():
        return None, None
    held = context.tape.entry(tensor, context.call).held
    if held is None or held.carry is not None or not held.parents or not held.reached:
        return held, None
    return held, Slice(held.value, [held], as_add=False)


def peek(tensor: Tensor, context: Context) -> tuple[Head, Carry] | str | None:
    """The chain behind a tensor, and the streams that it would be brought up from; or why it has none."""
    held, history = _pending(tensor, context)
    if history is None:
        return held and ((held.carry.head, held.carry) if held.carry else held.lost)  # type: ignore[return-value]
    head, route = history.head(), history.verdict.route
    if head is None or route is None:
        return history.lost()
    return head, history.held[history.value(route.origin)].carry  # type: ignore[return-value]


def is_part(tensor: Tensor, context: Context) -> bool:
    """Whether the tensor is made from some of the trunk's elements, and so may be assigned back to them."""
    held = context.tape.entry(tensor, context.call).held
    pending = [] if held is None else [held]
    for item in pending:
        if item.reached and item.carry is None and item.value.op is not None:
            if item.value.op.name in nodes.PARTS:
                return True
            pending += [parent for parent in item.parents if parent not in pending]
    return False


def head_of(tensor: Tensor, context: Context) -> Head | None:
    return found[0] if isinstance(found := peek(tensor, context), tuple) else None


def streams_behind(tensor: Tensor, context: Context) -> Carry | None:
    held, history = _pending(tensor, context)
    if history is None or (head := history.head()) is None:
        return held and held.carry  # type: ignore[return-value]
    # A block that skips itself under no_grad hands back a tensor that keeps its gradient, and so must its streams.
    with torch.enable_grad() if tensor.requires_grad and not torch.is_grad_enabled() else contextlib.nullcontext():
        arrived, start, replay = TapeWeaver(history, context).arrive()
        replay = replay if arrived.factor is None else ()
        arrived = arrived.blended().cast(start.dtype, tensor.device)
    if replay:
        start.take()
    return Carry(head, shards.local(arrived.values), shards.local(arrived.gates), tensor, replay)


def settle(tensor: Tensor, context: Context) -> Carry | None:
    """Bring the streams up to a tensor for good, while the weights of the ops on the way are still in place."""
    streams = streams_behind(tensor, context)
    if streams is not None:
        streams.watched = streams.watched or is_watched(context)
        context.tape.bind_streams(tensor, context.tape.entry(tensor, context.call).value, streams)
        carry.send(tensor, streams)
    return streams


def is_settled(result: Any, context: Context) -> bool:
    entry = context.tape.entries.get(id(result))
    return entry is not None and entry.held is not None and entry.held.carry is not None


def settle_all(result: Any, context: Context) -> None:
    for item in [result] if isinstance(result, Tensor) else tensors.tree_leaves(result):
        if isinstance(item, Tensor):
            settle(item, context)
