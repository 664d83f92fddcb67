"""The per-token work for any n: from the projection to the coefficients and the read, and back.

PRE, FORWARD and BACKWARD are the functions that ``generate`` writes. Without rows there is no projection, and the
statistics are the weights of the read.
"""

import triton
import triton.language as tl

from mhc_compile.kernels.triton.gate_helpers import fetch
from mhc_compile.kernels.triton.norm import normalised


@triton.jit
def _given_pre(
    written_with: tl.tensor, token: tl.tensor, i: tl.tensor, mask: tl.tensor, N: tl.constexpr, GATES: tl.constexpr
) -> tl.tensor:
    """The weights of a single-pass read: the last gates of the write before it, if there is one."""
    if written_with is None:
        return tl.where(mask, 1.0 / N, 0.0)
    else:
        return tl.load(written_with + token * GATES + (GATES - N) + i, mask, other=0.0)


@triton.jit(do_not_specialize=["distinct", "tokens", "parts"])
def read(
    streams: tl.tensor, written_with: tl.tensor, partial: tl.tensor, bias: tl.tensor, scale: tl.tensor,
    constants: tl.tensor, affine: tl.tuple, out: tl.tensor, gates: tl.tensor, statistics: tl.tensor,
    distinct: tl.tensor, tokens: tl.tensor, parts: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, GATES: tl.constexpr, NEXT_GATES: tl.constexpr,
    SINGLE_PASS: tl.constexpr, PRE: tl.constexpr, FORWARD: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr,
    NP: tl.constexpr, BS: tl.constexpr, GT: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the projection, then ``u = Σᵢ preᵢ·Xᵢ``, the gates and the statistics. With an EPS, u is normalised.

    Shapes: streams ``[T, N, C]``, partial ``[parts, T, ROWS + 1]``, out ``[T, C]``, gates ``[T, NEXT_GATES]``.
    The first programs take the gates of GT tokens each, so that no read waits for Sinkhorn. The others take
    a tile of BT tokens and BC columns, last tokens first: those are the likeliest to be in L2 still.
    Without ``out`` there are none of those. Moves ``(N + 1)·C`` values a token. Accumulates in float32.
    """
    program, size = tl.program_id(0), tokens.to(tl.int64) * (ROWS + 1)
    if program < tl.cdiv(tokens, GT):
        own = program.to(tl.int64) * GT + tl.arange(0, GT)
        live, zero, row = own < tokens, tl.zeros((GT,), tl.int32), tl.arange(0, BS)[None, :]
        mixer = (bias, zero, live), (scale, zero, live)
        if ROWS > 0:
            at, mask = own[:, None] * (ROWS + 1) + row, live[:, None] & (row <= ROWS)
            tl.store(statistics + at, fetch((partial, own, live, size, parts), (at,), (mask,))[0], mask)
            tl.debug_barrier()
        else:
            if SINGLE_PASS:
                weights = _given_pre(written_with, own[:, None], row, live[:, None] & (row < N), N, GATES)
            else:
                weights = PRE(constants, zero, None, None, mixer[0], mixer[1])
            tl.store(statistics + own[:, None] * N + row, weights, live[:, None] & (row < N))
        raw, mean_square = (statistics, own * (ROWS + 1), live), (statistics, own * (ROWS + 1) + ROWS, live)
        FORWARD(constants, zero, raw, mean_square, mixer[0], mixer[1], (gates, own * NEXT_GATES, live))
    elif out is not None:
        tile = tl.num_programs(0) - 1 - program
        token = (tile // tl.cdiv(C, BC)).to(tl.int64) * BT + tl.arange(0, BT)
        column = tile % tl.cdiv(C, BC) * BC + tl.arange(0, BC)[None, None, :]
        i, exists = tl.arange(0, NP)[:, None], token < tokens
        first, real = (
            streams + (token[None, :] * (1 + distinct * (N - 1)) + i * distinct) * C,
            exists[None, :] & (i < N),
        )
        x = tl.load(first[:, :, None] + column, real[:, :, None] & (column < C), other=0.0)

        if SINGLE_PASS:
            pre = _given_pre(written_with, token[None, :], i, real, N, GATES)
        else:
            start, none = token * (ROWS + 1), tl.zeros((BT,), tl.int32)
            sums = (partial, start, exists, size, parts), (partial, start + ROWS, exists, size, parts)
            pre = PRE(constants, none, sums[0], sums[1], (bias, none, exists), (scale, none, exists))
            pre = tl.where(real, tl.trans(pre), 0.0)
        u = tl.sum(pre[:, :, None] * x.to(tl.float32), 0, keep_dims=True)
        if EPS is not None:
            u = normalised(u.to(streams.dtype.element_ty).to(tl.float32), affine, column, C, CENTRED, EPS)
        tl.store(out + token[None, :, None] * C + column, u, exists[None, :, None] & (column < C))


@triton.jit(do_not_specialize=["continued", "tokens"])
def coefficient_gradients(
    statistics: tl.tensor, bias: tl.tensor, scale: tl.tensor, constants: tl.tensor, written_with: tl.tensor,
    d_pre: tl.tensor, d_gates: tl.tensor, factors: tl.tensor, d_bias: tl.tensor, d_scale: tl.tensor,
    continued: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, ROWS: tl.constexpr, GATES: tl.constexpr, NEXT_GATES: tl.constexpr, BIASES: tl.constexpr,
    SCALES: tl.constexpr, SINGLE_PASS: tl.constexpr, BACKWARD: tl.constexpr,
    NP: tl.constexpr, GT: tl.constexpr, PARTS: tl.constexpr, FACTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Pull ``d_pre`` and ``d_gates`` back to the projection, rerunning Sinkhorn, and store what the last sweep needs.

    Those factors are ``d_raw``, the weights of the read, and ``d_mean_square``. Without rows the statistics serve.
    Single-pass has no ``d_pre``: that of this mixer is among ``d_gates``.
    Shapes: d_pre ``[PARTS, T, N]``, factors ``[T, FACTORS]``, d_bias ``[programs, BIASES]``, and d_scale alike.
    A program takes GT tokens. Moves nothing of length C. Accumulates in float32.
    """
    program = tl.program_id(0).to(tl.int64)
    token = program * GT + tl.arange(0, GT)
    live, zero = token < tokens, tl.zeros((GT,), tl.int32)
    kept, own = token * (ROWS + 1), token * FACTORS
    seeded = live & (continued != 0)  # a chain's last gates have no gradient
    BACKWARD(
        constants, zero, (statistics, kept, live), (statistics, kept + ROWS, live),
        (bias, zero, live), (scale, zero, live),
        None if SINGLE_PASS else (d_pre, token * N, live, tokens.to(tl.int64) * N, PARTS),
        (d_gates, token * NEXT_GATES, seeded),
        None if SINGLE_PASS or ROWS == 0 else (factors, own + ROWS, live),
        None if ROWS == 0 else (factors, own, live),
        None if ROWS == 0 else (factors, own + ROWS + N, live),
        (d_bias + program * BIASES, zero, live), (d_scale + program * SCALES, zero, live),
    )  # fmt: skip
    if SINGLE_PASS and ROWS > 0:
        i = tl.arange(0, NP)[None, :]
        mask = live[:, None] & (i < N)
        tl.store(factors + own[:, None] + ROWS + i, _given_pre(written_with, token[:, None], i, mask, N, GATES), mask)
