"""The per-token work for any n: from the projection to the coefficients and the read, and back.

A mixer's rows fall in three groups, numbered as its scales are: pre, post and the matrix's logits.
RULE holds a ``Rule``'s fields but for its iterations, which cause no compile.
"""

# Triton grows a tuple as it unrolls a loop, and takes an annotated assignment for a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from mhc_compile.kernels.triton.mixing import logit_gradient, matrix_of

_PARTS_AT_ONCE = tl.constexpr(8)


@triton.jit
def _add_parts(part: tl.tensor, size: tl.tensor, parts: tl.tensor, offsets: tl.tuple, masks: tl.tuple) -> tl.tuple:
    """Sums over the leading axis of ``[parts, size]`` at blocks of offsets, with many loads in flight at once."""
    totals = ()
    for block in tl.static_range(len(offsets)):
        totals += (tl.zeros(offsets[block].shape, tl.float32),)
    for start in range(0, parts, _PARTS_AT_ONCE):
        for k in tl.static_range(_PARTS_AT_ONCE):
            added = ()
            for block in tl.static_range(len(offsets)):
                added += (
                    totals[block] + tl.load(part + offsets[block], masks[block] & (start + k < parts), other=0.0),
                )
            totals = added
            part += size
    return totals


@triton.jit
def _inverse_rms(squares: tl.tensor, COUNT: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares / COUNT + RULE.norm_eps)


@triton.jit
def _entries(N: tl.constexpr, NP: tl.constexpr, RULE: tl.constexpr) -> tl.tuple:
    """For each entry of the padded matrix: its logit, its place among the gates, and whether it is real."""
    entry = tl.arange(0, NP * NP)[None, :]
    i, j = entry // NP, entry % NP
    return i * N + j, N + (j * N + i if RULE.transposed else i * N + j), (i < N) & (j < N)


@triton.jit
def _matrix_rows(
    N: tl.constexpr, NP: tl.constexpr, ROWS: tl.constexpr, BL: tl.constexpr, RULE: tl.constexpr
) -> tl.tuple:
    if RULE.mixing == "permutations":
        row = 2 * N + tl.arange(0, BL)[None, :]
        return row, row < ROWS
    else:
        logit, _, real = _entries(N, NP, RULE)
        return 2 * N + logit, real


@triton.jit
def _squash(z: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    return 2 * tl.sigmoid(2 * z) - 1 if RULE.mixing == "unconstrained" else z


@triton.jit
def _logits(
    z: tl.tensor, row: tl.tensor, used: tl.tensor, bias: tl.tensor, scale: tl.tensor, RULE: tl.constexpr
) -> tl.tensor:
    return _squash(z, RULE) * tl.load(scale).to(tl.float32) + tl.load(bias + row, used, other=0.0).to(tl.float32)


@triton.jit
def _pre(logits: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    return logits if RULE.mixing == "unconstrained" else tl.sigmoid(logits) + RULE.pre_eps


@triton.jit
def _given_pre(
    written_with: tl.tensor, token: tl.tensor, i: tl.tensor, mask: tl.tensor, N: tl.constexpr, GATES: tl.constexpr
) -> tl.tensor:
    """The weights of a single-pass read: the last gates of the write before it, if there is one."""
    if written_with is None:
        return tl.where(mask, 1.0 / N, 0.0)
    else:
        return tl.load(written_with + token * GATES + (GATES - N) + i, mask, other=0.0)


@triton.jit(do_not_specialize=["distinct", "tokens", "parts", "iterations"])
def read(
    streams: tl.tensor, written_with: tl.tensor, partial: tl.tensor, bias: tl.tensor, scale: tl.tensor,
    out: tl.tensor, gates: tl.tensor, statistics: tl.tensor,
    distinct: tl.tensor, tokens: tl.tensor, parts: tl.tensor, iterations: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, GATES: tl.constexpr, RULE: tl.constexpr,
    NP: tl.constexpr, BL: tl.constexpr, GT: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the projection, then ``u = Σᵢ preᵢ·Xᵢ``, the gates and the statistics.

    Shapes: streams ``[T, N, C]``, partial ``[parts, T, ROWS + 1]``, out ``[T, C]``, gates ``[T, GATES]``.
    The first programs take the gates of GT tokens each, so that no read waits for Sinkhorn. The others take
    a tile of BT tokens and BC columns, last tokens first: those are the likeliest to be in L2 still.
    Without ``out`` there are none of those. Moves ``(N + 1)·C`` values a token. Accumulates in float32.
    """
    program = tl.program_id(0)
    if program < tl.cdiv(tokens, GT):
        _gates(program, partial, bias, scale, gates, statistics, tokens, parts, iterations,
               N, C, ROWS, GATES, RULE, NP, BL, GT)  # fmt: skip
    elif out is not None:
        tile = tl.num_programs(0) - 1 - program
        token = (tile // tl.cdiv(C, BC)).to(tl.int64) * BT + tl.arange(0, BT)[None, :]
        column = tile % tl.cdiv(C, BC) * BC + tl.arange(0, BC)[None, None, :]
        i = tl.arange(0, NP)[:, None]
        live = token < tokens
        first = streams + (token * (1 + distinct * (N - 1)) + i * distinct) * C
        x = tl.load(first[:, :, None] + column, (live & (i < N))[:, :, None] & (column < C), other=0.0)

        if RULE.single_pass:
            pre = _given_pre(written_with, token, i, live & (i < N), N, GATES)
        else:
            own, size = token * (ROWS + 1), tokens.to(tl.int64) * (ROWS + 1)
            raw, squares = _add_parts(partial, size, parts, (own + i, own + ROWS), (live & (i < N), live))
            pre = _pre(_logits(raw * _inverse_rms(squares, N * C, RULE), i, i < N, bias, scale, RULE), RULE)
        u = tl.sum(pre[:, :, None] * x.to(tl.float32), 0, keep_dims=True)
        tl.store(out + token[:, :, None] * C + column, u, live[:, :, None] & (column < C))


@triton.jit
def _gates(
    program: tl.tensor, partial: tl.tensor, bias: tl.tensor, scale: tl.tensor, gates: tl.tensor,
    statistics: tl.tensor, tokens: tl.tensor, parts: tl.tensor, iterations: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, GATES: tl.constexpr, RULE: tl.constexpr,
    NP: tl.constexpr, BL: tl.constexpr, GT: tl.constexpr,
) -> None:  # fmt: skip
    token = program.to(tl.int64) * GT + tl.arange(0, GT)[:, None]
    live = token < tokens
    own, size = token * (ROWS + 1), tokens.to(tl.int64) * (ROWS + 1)
    head = tl.arange(0, 2 * NP)[None, :]
    row, used = _matrix_rows(N, NP, ROWS, BL, RULE)
    masks = live, live & (head < 2 * N), live & used & (row < ROWS)
    squares, raw_head, raw = _add_parts(partial, size, parts, (own + ROWS, own + head, own + row), masks)
    inverse_rms = _inverse_rms(squares, N * C, RULE)
    tl.store(statistics + own + ROWS, inverse_rms, live)
    tl.store(statistics + own + head, raw_head * inverse_rms, masks[1])

    is_post = (head >= N) & (head < 2 * N)
    post = _logits(raw_head * inverse_rms, head, is_post, bias, scale + 1, RULE)
    if RULE.mixing != "unconstrained":
        post = RULE.post_gain * tl.sigmoid(post) + RULE.post_eps
    tl.store(gates + token * GATES + head - N, post, live & is_post)
    if RULE.single_pass:
        pre = _pre(_logits(raw_head * inverse_rms, head, head < N, bias, scale, RULE), RULE)
        tl.store(gates + token * GATES + (GATES - N) + head, pre, live & (head < N))

    if RULE.mixing != "identity":
        z = raw * inverse_rms
        tl.store(statistics + own + row, z, masks[2])
        matrix = matrix_of(_logits(z, row, used, bias, scale + 2, RULE), used, iterations, RULE, NP)
        _, place, real = _entries(N, NP, RULE)
        tl.store(gates + token * GATES + place, matrix, live & real)


@triton.jit(do_not_specialize=["continued", "tokens", "iterations"])
def coefficient_gradients(
    statistics: tl.tensor, bias: tl.tensor, scale: tl.tensor, written_with: tl.tensor, d_pre: tl.tensor,
    d_gates: tl.tensor, factors: tl.tensor, d_bias: tl.tensor, d_scale: tl.tensor,
    continued: tl.tensor, tokens: tl.tensor, iterations: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, GATES: tl.constexpr, RULE: tl.constexpr,
    NP: tl.constexpr, BL: tl.constexpr, GT: tl.constexpr, PARTS: tl.constexpr, FACTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Pull ``d_pre`` and ``d_gates`` back to ``dz``, rerunning Sinkhorn, and store what the last sweep needs.

    Those factors are ``d_raw = dz / rms``, ``pre``, and the norm's term ``shrink = dz·z / (rms²·N·C)``.
    Single-pass has no ``d_pre``: that of this mixer is among ``d_gates``.
    Shapes: d_pre ``[PARTS, T, N]``, factors ``[T, FACTORS]``, d_bias ``[programs, ROWS]``, d_scale ``[programs, 3]``.
    A program takes GT tokens. Moves nothing of length C. Accumulates in float32.
    """
    program = tl.program_id(0).to(tl.int64)
    token = program * GT + tl.arange(0, GT)[:, None]
    live = token < tokens
    seeded = live & (continued != 0)  # a chain's last gates have no gradient
    kept, own = statistics + token * (ROWS + 1), factors + token * FACTORS
    d_bias += program * ROWS
    d_scale += program * 3
    inverse_rms = tl.load(kept + ROWS, live, other=0.0)
    along = tl.zeros((GT, 1), tl.float32)

    for group in tl.static_range(2 if RULE.mixing == "identity" else 3):
        if group == 2:
            row, used = _matrix_rows(N, NP, ROWS, BL, RULE)
        else:
            i = tl.arange(0, NP)[None, :]
            row, used = group * N + i, i < N
        z = tl.load(kept + row, live & used, other=0.0)
        logits = _logits(z, row, used, bias, scale + group, RULE)

        if group == 0 and RULE.single_pass:
            tl.store(own + ROWS + i, _given_pre(written_with, token, i, live & used, N, GATES), live & used)
        if group == 0 and not RULE.single_pass:
            tl.store(own + ROWS + i, _pre(logits, RULE), live & used)
            d_logits = _add_parts(d_pre, tokens.to(tl.int64) * N, PARTS, (token * N + i,), (live & used,))[0]
        elif group < 2:
            d_logits = tl.load(d_gates + token * GATES + (0 if group else GATES - N) + i, seeded & used, other=0.0)
        else:
            _, place, real = _entries(N, NP, RULE)
            d_matrix = tl.load(d_gates + token * GATES + place, seeded & real, other=0.0)
            d_logits = tl.where(used, logit_gradient(logits, used, d_matrix, iterations, RULE, NP), 0.0)
        if group < 2 and RULE.mixing != "unconstrained":
            d_logits *= (RULE.post_gain if group else 1.0) * tl.sigmoid(logits) * tl.sigmoid(-logits)

        squashed = _squash(z, RULE)
        tl.store(d_bias + row, tl.sum(d_logits, 0, keep_dims=True), used)
        tl.store(d_scale + group, tl.sum(d_logits * squashed))
        d_z = d_logits * tl.load(scale + group).to(tl.float32)
        if RULE.mixing == "unconstrained":
            d_z *= 1 - squashed * squashed
        tl.store(own + row, d_z * inverse_rms, live & used)
        along += tl.sum(d_z * z, 1, keep_dims=True)

    if RULE.mixing == "identity":
        tl.store(d_scale + 2, 0.0)
    tl.store(own + ROWS + N, along * inverse_rms * inverse_rms / (N * C), live)
