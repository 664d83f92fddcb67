"""Whole gradients at a hidden state that somebody watches.

The hidden state is only the read, and most of the gradient passes it in the streams. An edit of it applies to every
stream, so its whole gradient is its own plus the streams' sum. A tap adds that sum on the way in, where hooks and
``autograd.grad`` see it, and takes it off again before the op that made the read.
"""

import functools
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile.compat import frames, modes, tensors
from mhc_compile.errors import MHCWarning
from mhc_compile.runtime.states import StreamState
from mhc_compile.runtime.tape import Tape


class _Passed(NamedTuple):
    """The gradients that have passed a tap in one backward."""

    total: Tensor
    parts: tuple[Tensor, ...]  # those of the streams and gates, where a Function may scale them


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, streams: Tensor, gates: Tensor, how: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        (ctx.axis, ctx.passed, ctx.keeps_parts), ctx.dtype = how, hidden.dtype
        return streams.view_as(streams), gates.view_as(gates)

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor | None, ...]:
        total = _sum(parts[0], ctx.axis, ctx.dtype)
        ctx.passed.clear()
        ctx.passed[frames.backward_id()] = _Passed(total, parts if ctx.keeps_parts else ())
        return total.clone(), *parts, None


def _sum(streams: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return streams.sum(-2).movedim(-1, axis).to(dtype)


def is_idle(state: StreamState, hidden: Tensor | None, watched: bool) -> bool:
    """Whether nobody could see the hidden state's gradient."""
    if hidden is None or not hidden.requires_grad:
        return True
    if not torch.is_grad_enabled() or modes.is_transformed() or tensors.placement(hidden) is not None:
        return True
    if state.edge is None:
        return False
    return state.edge[0] is None or not (watched or state.watched or _has_custom_node(state.edge[0], hidden))


def _has_custom_node(maker: Any, hidden: Tensor) -> bool:
    return hidden.grad_fn is not maker and tensors.is_custom(hidden.grad_fn)


def continued(state: StreamState, hidden: Tensor | None, watched: bool) -> tuple[Tensor, Tensor]:
    """The streams and gates for whatever continues them. ``hidden`` is their read, unless that has gone or changed."""
    pair = state.streams, state.gates
    if hidden is None or is_idle(state, hidden, watched):
        return pair
    if state.edge is None:  # it was made a leaf, to have its gradient
        state.watched = True
        return _Tap.apply(hidden, *pair, (state.at.axis, {}, False))
    maker: Any = state.edge[0]
    index, node, is_custom = state.edge[1], hidden.grad_fn, _has_custom_node(maker, hidden)
    state.watched, passed = True, dict[int, _Passed]()

    def subtract(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if (own := passed.pop(frames.backward_id(), None)) is None:
            return None
        return *gradients[:index], gradients[index] - own.total, *gradients[index + 1 :]

    maker.register_prehook(subtract)
    if is_custom:
        _follow_scaling(node, hidden.output_nr, pair, passed)
    return _Tap.apply(hidden, *pair, (state.at.axis, passed, is_custom))


def _follow_scaling(node: Any, output: int, pair: tuple[Tensor, Tensor], passed: dict[int, _Passed]) -> None:
    """Where a Function scales the hidden state's gradient, as a gradient reversal does, scale the streams' alike."""
    extra: dict[int, Tensor] = {}

    def measure(results: tuple[Tensor | None, ...], given: tuple[Tensor | None, ...]) -> None:
        own, before = passed.get(frames.backward_id()), given[output]
        if own is None or before is None or any(item is before for item in results):
            return
        after = next((item for item in results if item is not None and item.shape == before.shape), 0 * before)
        wide, norm = before.double(), before.double().square().sum()
        factor = torch.where(norm > 0, (after * wide).sum() / norm, 1).to(before.dtype)
        passed[frames.backward_id()] = _Passed(factor * own.total, ())
        extra.update({index: (factor - 1) * part for index, part in enumerate(own.parts)})

    node.register_hook(measure)
    for index, tensor in enumerate(pair):
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient, index=index: gradient + extra.pop(index) if index in extra else None)


def watch_kept_states(tape: Tape) -> None:
    """As a pass ends: the model may have kept hidden states, and their gradients may yet be asked for."""
    for entry in list(tape.entries.values()):
        state = entry.pending and entry.pending.state
        if state and not state.watched and state.streams_edge[0] is not None and (hidden := entry.tensor()) is not None:
            node: Any = state.streams_edge[0]
            index = state.streams_edge[1]
            node.register_prehook(
                functools.partial(_complete, weakref.ref(hidden), index, state.at.axis, state.owes_relu)
            )


def _complete(
    reference: weakref.ref[Tensor], index: int, axis: int, is_masked: bool, gradients: tuple[Tensor | None, ...]
) -> None:
    hidden, streams = reference(), gradients[index]
    if hidden is None or streams is None or tensors.placement(hidden) is not None:
        return
    if hidden.retains_grad and not is_masked:
        total = _sum(streams, axis, hidden.dtype)
        hidden.grad = total if hidden.grad is None else hidden.grad + total
    if tensors.has_hooks(hidden) or (hidden.retains_grad and is_masked):
        warnings.warn(
            "A hidden state's gradient was asked for after the forward pass, so it lacks the part that goes through "
            "the mHC streams. Register the hook, or call retain_grad(), during the pass.",
            MHCWarning,
            stacklevel=1,
        )
