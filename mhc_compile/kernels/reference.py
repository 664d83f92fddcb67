"""The fused step in plain PyTorch, for any device and dtype. It also states the kernels' contract.

Every kernel path is a module with this ``forward`` and this ``backward``. ``mhc_compile.ops`` sees to
it that there is at least one token, that gates have the coefficient dtype, and that
every tensor is contiguous, except that the streams may have stride 0 along their stream axis: a chain
opens on n copies of one tensor. A branch output has the streams' dtype, or is 16 bits wide beside
float32 streams. A blend's factor has the coefficient dtype and its shift the streams'. A mixer has any floating dtype.
So have the gain and offset of a norm, which are ``affine``. Results are new contiguous tensors, never views.
``mhc_compile.kernels`` says which paths take a rule with a norm, a ReLU, copies or compact streams. With copies,
the streams' gradient is its mean over the streams, with size 1 on that axis.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile import definition
from mhc_compile.compat import saved_tensors
from mhc_compile.definition import Blend, Round, Rule


class Stages(NamedTuple):
    """How the stages below and Sinkhorn's rounds are called. ``mhc_compile.kernels.traced`` has another way."""

    call: Callable[..., Any] = lambda stage, *arguments: stage(*arguments)
    one_round: Round = definition.sinkhorn_round


_DIRECTLY = Stages()


def forward(
    streams: Tensor,
    branch: Tensor | None,
    gates: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    rule: Rule,
    blend: Blend | None = None,
    affine: Sequence[Tensor] = (),
    *,
    stages: Stages = _DIRECTLY,
    known: Sequence[Tensor] | None = None,
) -> tuple[Any, ...]:
    """Write ``branch`` into the streams, if there is one, then read them. A write may start with a blend.

    Returns the written streams (None without a branch), the read, the next gates, and the statistics that spare the
    backward a projection: its raw rows, then the mean square. Without rows they are the weights of the read.
    Under ``rule.compact`` the streams before the write follow, in that form.
    A path may shift the rows of each softmax by a constant, which changes no coefficient and no gradient.
    ``known`` are a static mixer's ``pre`` and gates, which only this path takes.
    """
    written, (call, one_round) = None, stages
    kept = [definition.compact(streams)] if rule.compact else []
    with definition.without_autocast(streams.device):
        if branch is not None and gates is not None:
            streams = written = call(
                _write, streams.relu() if rule.rectifies else streams, branch, gates, *(blend or ())
            )[0]
        dtype = definition.coefficient_dtype(streams.dtype)
        statistics = (
            call(_project, streams, weight)[0]
            if rule.rows
            else streams.new_empty((*streams.shape[:-2], 1), dtype=dtype)
        )
        if known is None:
            pre, next_gates = call(_coefficients, statistics, bias, scale, rule, one_round)
        else:
            pre, next_gates = (item.expand(*streams.shape[:-2], -1) for item in known)
        (read,) = call(_combine, streams, pre := definition.reading(pre, gates, rule))
        if rule.norm:
            (read,) = call(_normalise, read, rule, *affine)
        return (
            written,
            read,
            next_gates.contiguous(),
            statistics if rule.rows else pre.clone(memory_format=torch.contiguous_format),
            *kept,
        )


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
    affine: Sequence[Tensor] = (),
    *,
    stages: Stages = _DIRECTLY,
) -> tuple[Tensor | None, ...]:
    """The gradients of ``forward``'s six tensors, its blend and ``affine``. A missing gradient counts as zero.

    The step's own branch and gates come last in their lists, which are empty for a lone read. The
    earlier entries are the writes that rebuild the step's streams from ``base``. All have one dtype.
    ``blends`` runs beside those lists, or is empty. Under ``rule.compact``, ``base`` has that form.
    """
    call, one_round = stages
    with definition.without_autocast(base.device), saved_tensors.unhooked():
        before = after = base = definition.restored(base) if rule.compact else base
        for branch, gate, blend in itertools.zip_longest(branches, gates, blends):
            before = after.relu() if rule.rectifies else after
            (after,) = call(_write, before, branch, gate, *(blend or ()))
        used, d_affine = gates[-1] if gates else None, []
        statistics = statistics[..., : rule.rows + 1]
        if rule.norm:
            pre = definition.reading(call(_coefficients, statistics, bias, scale, rule, one_round)[0], used, rule)
            d_read, *d_affine = call(_norm_gradients, after, pre, d_read, rule, *affine)
        (d_pre,) = call(_pre_gradient, after, d_read)
        d_gates = statistics.new_zeros(*statistics.shape[:-1], rule.next_gates) if d_gates is None else d_gates
        seeds = torch.zeros_like(d_pre) if rule.single_pass else d_pre, d_gates
        pre, d_statistics, d_bias, d_scale = call(
            _coefficient_gradients, statistics, bias, scale, *seeds, rule, one_round
        )
        pre = definition.reading(pre, used, rule)
        d_after, d_weight = call(_read_gradients, after, weight, pre, d_statistics, d_read, d_written)
        if not branches:
            return d_after.to(base.dtype), None, None, d_weight, d_bias, d_scale, *d_affine
        d_streams, d_branch, d_gate, *d_blend = call(
            _write_gradients, before, branch, gate, d_after, rule, *(blend or ())
        )
        d_streams = d_streams.masked_fill(before <= 0, 0) if rule.rectifies else d_streams
        d_gate = torch.cat([d_gate, d_pre], -1) if rule.single_pass else d_gate
        return d_streams, d_branch, d_gate, d_weight, d_bias, d_scale, *d_blend, *d_affine


def _write(*arguments: Tensor) -> list[Tensor]:
    return [definition.write(*arguments)]


def _project(streams: Tensor, weight: Tensor) -> list[Tensor]:
    return [torch.cat(definition.project(streams, weight), -1)]


def _coefficients(statistics: Tensor, bias: Tensor, scale: Tensor, rule: Rule, one_round: Round) -> Sequence[Tensor]:
    return definition.coefficients(statistics[..., :-1], statistics[..., -1:], bias, scale, rule, one_round)


def _combine(streams: Tensor, pre: Tensor) -> list[Tensor]:
    return [definition.combine(streams, pre)]


def _normalise(read: Tensor, rule: Rule, *affine: Tensor) -> list[Tensor]:
    return [definition.normalise(read, rule, *affine).to(rule.read_as(read.dtype))]


def _norm_gradients(after: Tensor, pre: Tensor, d_result: Tensor, rule: Rule, *affine: Tensor) -> list[Tensor]:
    """Those of the read, the gain and the offset."""
    read = definition.combine(after, pre).to(pre.dtype)
    pull_back = torch.func.vjp(lambda hidden, *rest: _normalise(hidden, rule, *rest), read, *affine)[1]
    return list(pull_back([d_result]))


def _pre_gradient(after: Tensor, d_read: Tensor) -> list[Tensor]:
    dtype = definition.coefficient_dtype(after.dtype)
    return [(d_read.to(dtype).unsqueeze(-2) * after.to(dtype)).sum(-1)]


def _coefficient_gradients(
    statistics: Tensor, bias: Tensor, scale: Tensor, d_pre: Tensor, d_gates: Tensor, rule: Rule, one_round: Round
) -> list[Tensor]:
    """``pre``, then the gradients of the statistics, the bias and the scale."""
    coefficients = functools.partial(_coefficients, rule=rule, one_round=one_round)
    (pre, _), pull_back = torch.func.vjp(coefficients, statistics, bias, scale)  # type: ignore[misc]
    return [pre, *pull_back((d_pre, d_gates))]


def _read_gradients(
    after: Tensor, weight: Tensor, pre: Tensor, d_statistics: Tensor, d_read: Tensor, d_written: Tensor | None
) -> list[Tensor]:
    """Those of the written streams and the weight."""
    d_raw, d_mean_square, dtype = d_statistics[..., :-1], d_statistics[..., -1:], pre.dtype
    flat, d_after = after.flatten(-2).to(dtype), pre.unsqueeze(-1) * d_read.to(dtype).unsqueeze(-2)
    d_weight = flat.new_zeros(weight.shape)
    if weight.numel():
        d_weight = d_raw.reshape(-1, d_raw.shape[-1]).T @ flat.reshape(-1, flat.shape[-1])
        d_after = d_after + (d_raw @ weight.to(dtype) + flat * (d_mean_square * (2 / flat.shape[-1]))).view(after.shape)
    return [d_after if d_written is None else d_after + d_written, d_weight]


def _write_gradients(
    streams: Tensor, branch: Tensor, gates: Tensor, d_after: Tensor, rule: Rule, *blend: Tensor
) -> list[Tensor]:
    """Those of the streams, the branch output, the gates without single-pass's ``pre``, and any blend."""
    n, before = rule.streams, streams.to(d_after.dtype)
    d_branch = (gates[..., :n, None] * d_after).sum(-2).to(branch.dtype)
    d_gates, d_blended = (d_after * branch.unsqueeze(-2)).sum(-1), d_after
    if rule.entries:
        blended = definition.blend(before, *blend) if blend else before
        d_gates = torch.cat([d_gates, (d_after @ blended.mT).flatten(-2)], -1)
        d_blended = gates[..., n : n + n * n].unflatten(-1, (n, n)).mT @ d_after
    if not blend:
        return [d_blended.to(streams.dtype), d_branch, d_gates]
    d_factor, d_shift = (d_blended * before).sum(), d_blended.sum(-2).to(streams.dtype)
    return [(blend[0] * d_blended).to(streams.dtype), d_branch, d_gates, d_factor, d_shift]
