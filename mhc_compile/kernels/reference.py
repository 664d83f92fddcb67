"""The fused step in plain PyTorch, for any device and dtype. It also states the kernels' contract.

Every kernel path is a module with this ``forward`` and this ``backward``. ``mhc_compile.ops`` sees to
it that there is at least one token, that gates have the coefficient dtype, and that
every tensor is contiguous, except that the streams may have stride 0 along their stream axis: a chain
opens on n copies of one tensor. A branch output has the streams' dtype, or is 16 bits wide beside
float32 streams. A blend's factor has the coefficient dtype and its shift the streams'. A mixer has any floating dtype.
Results are new contiguous tensors, never views.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from mhc_compile import definition
from mhc_compile.compat import saved_tensors
from mhc_compile.definition import Blend, Rule


def forward(
    streams: Tensor,
    branch: Tensor | None,
    gates: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    rule: Rule,
    blend: Blend | None = None,
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """Write ``branch`` into the streams, if there is one, then read them. A write may start with a blend.

    Returns the written streams (None without a branch), the read, the next gates, and the statistics
    ``[..., rows + 1]`` that spare the backward a projection: ``z``, then the inverse RMS.
    A path may shift the ``z`` of each softmax by a constant, which changes no coefficient and no gradient.
    """
    written = None
    with definition.without_autocast(streams.device):
        if branch is not None and gates is not None:
            streams = written = definition.write(streams, branch, gates, *(blend or ()))
        z, inverse_rms = definition.project(streams, weight, rule)
        pre, next_gates = definition.coefficients(z, bias, scale, rule)
        read = definition.combine(streams, definition.reading(pre, gates, rule))
        return written, read, next_gates, torch.cat([z, inverse_rms], -1)


def backward(
    base: Tensor,
    branches: Sequence[Tensor],
    gates: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    statistics: Tensor,
    d_written: Tensor | None,
    d_read: Tensor,
    d_gates: Tensor | None,
    rule: Rule,
    blends: Sequence[Blend | None] = (),
) -> tuple[Tensor | None, ...]:
    """The gradients of ``forward``'s six tensors in its order, then of its blend. A missing gradient counts as zero.

    The step's own branch and gates come last in their lists, which are empty for a lone read. The
    earlier entries are the writes that rebuild the step's streams from ``base``. All have one dtype.
    ``blends`` runs beside those lists, or is empty.
    """
    n, dtype = rule.streams, statistics.dtype
    with definition.without_autocast(base.device), saved_tensors.unhooked():
        before = after = base
        for branch, gate, blend in itertools.zip_longest(branches, gates, blends):
            before, after = after, definition.write(after, branch, gate, *(blend or ()))
        after, d_read = after.to(dtype), d_read.to(dtype).unsqueeze(-2)
        z, inverse_rms = statistics[..., :-1], statistics[..., -1:]

        (pre, next_gates), pull_back = torch.func.vjp(  # type: ignore[misc]
            functools.partial(definition.coefficients, rule=rule), z, bias, scale
        )
        d_pre, pre = (d_read * after).sum(-1), definition.reading(pre, gates[-1] if gates else None, rule)
        d_gates = torch.zeros_like(next_gates) if d_gates is None else d_gates
        d_z, d_bias, d_scale = pull_back((torch.zeros_like(d_pre) if rule.single_pass else d_pre, d_gates))

        flat, d_raw = after.flatten(-2), d_z * inverse_rms
        d_weight = d_raw.reshape(-1, rule.rows).T @ flat.reshape(-1, flat.shape[-1])
        d_flat = d_raw @ weight.to(dtype) - flat * ((d_z * z).sum(-1, keepdim=True) * inverse_rms**2 / flat.shape[-1])
        d_after = d_flat.view_as(after) + pre.unsqueeze(-1) * d_read
        if d_written is not None:
            d_after = d_after + d_written
        if not branches:
            return d_after.to(base.dtype), None, None, d_weight, d_bias, d_scale

        before = before.to(dtype)
        blended = before if blend is None else definition.blend(before, *blend)
        d_branch = (gate[..., :n, None] * d_after).sum(-2).to(branch.dtype)
        d_gate, d_blended = (d_after * branch.unsqueeze(-2)).sum(-1), d_after
        if rule.entries:
            d_gate = torch.cat([d_gate, (d_after @ blended.mT).flatten(-2)], -1)
            d_blended = gate[..., n : n + n * n].unflatten(-1, (n, n)).mT @ d_after
        if rule.single_pass:
            d_gate = torch.cat([d_gate, d_pre], -1)
        rest = (d_branch, d_gate, d_weight, d_bias, d_scale)
        if blend is None:
            return d_blended.to(base.dtype), *rest
        d_factor, d_shift = (d_blended * before).sum(), d_blended.sum(-2).to(base.dtype)
        return (blend[0] * d_blended).to(base.dtype), *rest, d_factor, d_shift
