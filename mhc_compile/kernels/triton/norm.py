"""The LayerNorm or RMSNorm of a read, and the backward's first sweep through it. A tile holds whole rows."""

# Triton takes an annotated assignment for a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from mhc_compile.kernels.triton.fused import redo
from mhc_compile.kernels.triton.registers import column_span, rounded, share, stack, token_span


@triton.jit
def _standardised(
    u: tl.tensor, inside: tl.tensor, C: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr
) -> tl.tuple:
    """``û`` and the reciprocal of its deviation."""
    if CENTRED:
        u = tl.where(inside, u - tl.sum(u, 2, keep_dims=True) / C, 0.0)
    reciprocal = tl.rsqrt(tl.sum(u * u, 2, keep_dims=True) / C + EPS)
    return u * reciprocal, reciprocal


@triton.jit
def normalised(
    u: tl.tensor, affine: tl.tuple, column: tl.tensor, C: tl.constexpr, CENTRED: tl.constexpr, EPS: tl.constexpr
) -> tl.tensor:
    u = _standardised(u, column < C, C, CENTRED, EPS)[0]
    if len(affine) > 0:
        u *= tl.load(affine[0] + column, column < C, other=0.0).to(tl.float32)
    if len(affine) > 1:
        u += tl.load(affine[1] + column, column < C, other=0.0).to(tl.float32)
    return u


@triton.jit(
    do_not_specialize=["distinct", "earlier", "blended", "tokens", "steps"],
    do_not_specialize_on_alignment=["blend_factors"],
)
def norm_gradients(
    base: tl.tensor, branches: tl.tuple, gates: tl.tuple, blend_factors: tl.tensor, shifts: tl.tuple,
    d_normed: tl.tensor, before: tl.tensor, d_pre: tl.tensor,
    statistics: tl.tensor, bias: tl.tensor, scale: tl.tensor, constants: tl.tensor, affine: tl.tuple,
    d_read: tl.tensor, d_affine: tl.tuple,
    distinct: tl.tensor, earlier: tl.tensor, blended: tl.tensor, tokens: tl.tensor, steps: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, GATES: tl.constexpr, ROWS: tl.constexpr, NP: tl.constexpr, PRE: tl.constexpr,
    CENTRED: tl.constexpr, EPS: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, FLOAT32: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """``fused.replay`` for a read with a norm. It rebuilds u too, so that the forward need not store it.

    With ``g = gain·d_normed``: ``du = (g - mean(g) - û·mean(g·û)) / deviation``, where RMSNorm has no ``mean(g)``.
    Shapes: d_normed and d_read ``[T, C]``, d_pre ``[1, T, N]``, each of d_affine ``[programs, C]``.
    A program takes ``steps`` tiles of BT tokens.
    Moves ``(N + writes + blends + 2)·C`` values a token, and ``N·C`` more for ``before``. Accumulates in float32.
    """
    DTYPE: tl.constexpr = tl.float32 if FLOAT32 else base.dtype.element_ty
    column, inside = column_span(0, C, BC, DTYPE)
    i, none = tl.arange(0, NP)[:, None, None], tl.zeros((BT,), tl.int32)
    d_gain, d_offset = tl.zeros((1, BT, BC), tl.float32), tl.zeros((1, BT, BC), tl.float32)
    first, end = share(tl.program_id(0), steps, tl.cdiv(tokens, BT))
    for step in range(first, end):
        token, live = token_span(step, tokens, BT)
        mask, flat = live & inside, step * BT + tl.arange(0, BT).to(tl.int64)
        g = tl.load(d_normed + token * C + column, mask, other=0.0)
        own, exists = flat * (ROWS + 1), flat < tokens
        sums = (statistics, own, exists), (statistics, own + ROWS, exists)
        pre = PRE(constants, none, sums[0], sums[1], (bias, none, exists), (scale, none, exists))
        x = redo(
            base, branches, gates, blend_factors, shifts, before, distinct, earlier, blended,
            token, live, column, mask, N, C, GATES, DTYPE, PTX,
        )  # fmt: skip
        after, g = stack(x, NP), g.to(tl.float32)
        u = tl.sum(tl.where(live & (i < N), tl.trans(pre)[:, :, None], 0.0) * after, 0, keep_dims=True)
        u, reciprocal = _standardised(rounded(u, DTYPE, PTX), inside, C, CENTRED, EPS)
        u = tl.where(mask, u, 0.0)  # a missing token has no deviation
        d_gain, d_offset = d_gain + g * u, d_offset + g
        if len(affine) > 0:
            g *= tl.load(affine[0] + column, inside, other=0.0).to(tl.float32)
        du = g - u * (tl.sum(g * u, 2, keep_dims=True) / C)
        if CENTRED:
            du -= tl.sum(g, 2, keep_dims=True) / C
        du *= reciprocal
        tl.store(d_read + token * C + column, du, mask)
        tl.store(d_pre + token * N + i, tl.sum(after * du, 2, keep_dims=True), live & (i < N))
    for k in tl.static_range(len(d_affine)):
        total = tl.sum(d_offset if k else d_gain, 1, keep_dims=True)
        tl.store(d_affine[k] + tl.program_id(0).to(tl.int64) * C + column, total, inside)
