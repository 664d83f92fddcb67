"""``mhc_compile.ops`` for calls that no graph holds, without the dispatcher's cost.

``path`` is a kernel path, which needs plain tensors with real memory, or ``"definition"``: ATen ops, which
exporters, function transforms and dispatch modes can follow. The results are those of the op of the same name.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile import ops
from mhc_compile.definition import Rule
from mhc_compile.kernels import reference


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, path: str, streams: Tensor, *mixer: Tensor) -> ops.Three:
        results = ops.run_forward(streams, None, None, mixer, rule, path)[1:]
        ops.keep(ctx, mixer, results[-1], [streams], (rule.mixing, rule.iterations, path))
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        d_streams, _, _, *d_mixer = ops.gradients(ctx, ops.run_backward, None, *seeds[:2])
        return None, None, d_streams, *d_mixer


class _WriteRead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, path: str, replay: Sequence[Tensor], *inputs: Tensor) -> ops.Four:
        streams, branch, gates, *mixer = inputs
        results = ops.run_forward(streams, branch, gates, mixer, rule, path)
        ops.keep(ctx, mixer, results[-1], [*(replay or [streams]), branch, gates], (rule.mixing, rule.iterations, path))
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ops.gradients(ctx, ops.run_backward, *seeds[:3])


def _needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def read(streams: Tensor, mixer: Sequence[Tensor], rule: Rule, path: str) -> ops.Three:
    """The read, the next write's gates, and statistics. ``mixer`` is weight, bias and scale."""
    weight, bias, scale = mixer
    if path == "definition" or streams.is_meta:
        return reference.forward(streams, None, None, weight, bias, scale, rule)[1:]
    if _needs_gradient(weight, bias, scale, streams):
        return _Read.apply(rule, path, streams, weight, bias, scale)
    return ops.run_forward(streams, None, None, mixer, rule, path)[1:]


def write_read(
    streams: Tensor,
    branch: Tensor,
    gates: Tensor,
    mixer: Sequence[Tensor],
    replay: Sequence[Tensor],
    rule: Rule,
    path: str,
) -> ops.Four:
    """The written streams, then what ``read`` returns for them."""
    weight, bias, scale = mixer
    if path == "definition" or streams.is_meta:
        return reference.forward(streams, branch, gates, weight, bias, scale, rule)  # type: ignore[return-value]
    inputs = (streams, branch, gates, weight, bias, scale)
    if _needs_gradient(*inputs):
        return _WriteRead.apply(rule, path, replay, *inputs)
    return ops.run_forward(streams, branch, gates, mixer, rule, path)
