"""Whole gradients at a hidden state that somebody watches.

The hidden state is only the read, and most of the gradient passes it in the streams. An edit of it applies to every
stream, so its whole gradient is its own plus the streams' sum. A tap adds that sum on the way in, where hooks and
``autograd.grad`` see it, and takes it off again before the op that made the read.
"""

from typing import Any

import torch
from torch import Tensor

from mhc_compile.compat import frames, modes, tensors
from mhc_compile.runtime.carry import Carry


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, streams: Tensor, axis: int, sums: dict[int, Tensor]) -> Tensor:
        ctx.axis, ctx.dtype, ctx.sums = axis, hidden.dtype, sums
        return streams.view_as(streams)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.sums.clear()
        ctx.sums[frames.backward_id()] = total = gradient.sum(-2).movedim(-1, ctx.axis).to(ctx.dtype)
        return total.clone(), gradient, None, None


def streams_of(streams: Carry, hidden: Tensor | None, watched: bool) -> Tensor:
    """The streams for whatever continues them. ``hidden`` is their read, unless that has gone or changed."""
    values = streams.streams
    if hidden is None or not hidden.requires_grad:
        return values
    node = hidden.grad_fn
    if not torch.is_grad_enabled() or modes.is_transformed() or tensors.placement(hidden) is not None:
        return values
    if streams.edge is None:  # it was made a leaf, to have its gradient
        return _Tap.apply(hidden, values, streams.head.axis, {})
    maker, index = streams.edge
    if maker is None or not (watched or streams.watched or (node is not maker and tensors.is_custom(node))):
        return values
    sums: dict[int, Tensor] = {}

    def subtract(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        total = sums.pop(frames.backward_id(), None)
        return None if total is None else (*gradients[:index], gradients[index] - total, *gradients[index + 1 :])

    maker.register_prehook(subtract)
    return _Tap.apply(hidden, values, streams.head.axis, sums)
