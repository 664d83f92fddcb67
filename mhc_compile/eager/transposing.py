"""Moving a conv net's channels last and back, on the CPU. ``movedim(...).contiguous()`` is not vectorised."""

import math
from typing import Any

import torch
from torch import Tensor

from mhc_compile.compat import tensors

LEAST_ELEMENTS = 1 << 16  # below this, Python costs more than the copy


class _Rotated(torch.autograd.Function):
    """A channel shuffle of single pixels is torch's only vectorised transposition of a batch of matrices."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, first: int, middle: int) -> Tensor:
        batch, rows, columns = value.shape[:first], value.shape[first:middle], value.shape[middle:]
        ctx.first, ctx.middle, size = first, -len(rows), math.prod(value.shape[first:])
        pixels = value.contiguous().as_strided((math.prod(batch), size, 1, 1), (size, 1, size, size))  # channels last
        return torch.channel_shuffle(pixels, math.prod(rows)).view(*batch, *columns, *rows).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if tensors.has_memory(gradient):
            return rotated(gradient, ctx.first, ctx.middle), None, None
        rows = range(ctx.middle, 0)
        return gradient.movedim([*rows], [ctx.first + place for place in range(len(rows))]), None, None


def rotated(value: Tensor, first: int, middle: int) -> Tensor:
    """A contiguous copy in which the axes from ``middle`` on come before those from ``first`` on. Both are negative."""
    return _Rotated.apply(value, first, middle)
