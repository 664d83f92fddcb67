"""The reference path for Inductor to trace. Each stage is a subgraph that all the sites of a graph share.

So is one round of Sinkhorn: unrolled, the rounds would take longer to compile than a whole model.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from mhc_compile import definition
from mhc_compile.compat import subgraphs
from mhc_compile.kernels import reference


def _round(matrix: Tensor) -> list[Tensor]:
    return [definition.sinkhorn_round(matrix)]


def _round_gradient(matrix: Tensor, d_result: Tensor) -> list[Tensor]:
    return list(torch.func.vjp(definition.sinkhorn_round, matrix)[1](d_result))


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(matrix: Tensor) -> Tensor:
        return subgraphs.call(_round, matrix)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> Tensor:
        return subgraphs.call(_round_gradient, *ctx.saved_tensors, d_result.contiguous())[0]


_STAGES = reference.Stages(subgraphs.call, _Round.apply)
forward = functools.partial(reference.forward, stages=_STAGES)
backward = functools.partial(reference.backward, stages=_STAGES)
