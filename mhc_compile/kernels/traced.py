"""The reference path for Inductor to trace. Each stage is a subgraph that all the sites of a graph share.

So is one round of Sinkhorn: unrolled, the rounds would take longer to compile than a whole model.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from mhc_compile import definition
from mhc_compile.compat import subgraphs
from mhc_compile.definition import Rule
from mhc_compile.kernels import reference


def _round(matrix: Tensor, rule: Rule) -> list[Tensor]:
    return [definition.sinkhorn_round(matrix, rule)]


def _round_gradient(matrix: Tensor, d_result: Tensor, rule: Rule) -> list[Tensor]:
    return list(torch.func.vjp(functools.partial(definition.sinkhorn_round, rule=rule), matrix)[1](d_result))


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(matrix: Tensor, rule: Rule) -> Tensor:
        return subgraphs.call(_round, matrix, rule)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Rule], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.rule = inputs[1]

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, None]:
        return subgraphs.call(_round_gradient, *ctx.saved_tensors, d_result.contiguous(), ctx.rule)[0], None


_STAGES = reference.Stages(subgraphs.call, _Round.apply)
forward = functools.partial(reference.forward, stages=_STAGES)
backward = functools.partial(reference.backward, stages=_STAGES)
