"""The sweeps over five to sixteen streams.

One token's streams form a ``[16, columns]`` tile and the mix is a dot. A weight of up to 288 rows
does not fit on chip beside them, so its products are launches of their own.
A blend follows the dot, which needs the streams exact: ``res·(factor·X + shift) = factor·res·X + (res·1) ⊗ shift``.
"""

import triton
import triton.language as tl

from mhc_compile.kernels.triton.registers import rounded, share

_SIDE = tl.constexpr(16)


@triton.jit
def _load_res(gates: tl.tensor, N: tl.constexpr) -> tl.tensor:
    i, j = tl.arange(0, _SIDE)[:, None], tl.arange(0, _SIDE)[None, :]
    return tl.load(gates + N + i * N + j, (i < N) & (j < N), other=0.0)


@triton.jit
def _mix(matrix: tl.tensor, x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """``matrix·x``, as good as in float32. TF32 is asked for only where it holds x exactly; the matrix is split."""
    if PRECISION == "tf32":
        high = (matrix.to(tl.int32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)
        return tl.dot(high, x, tl.dot(matrix - high, x, input_precision=PRECISION), input_precision=PRECISION)
    else:
        return tl.dot(matrix, x, input_precision=PRECISION)


@triton.jit(do_not_specialize=["distinct", "tokens"], do_not_specialize_on_alignment=["blend_factors"])
def replay(
    base: tl.tensor, branches: tl.tuple, gates: tl.tuple, blend_factors: tl.tensor, shifts: tl.tuple,
    d_read: tl.tensor, before: tl.tensor, after: tl.tensor, d_pre: tl.tensor, distinct: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, GATES: tl.constexpr, BC: tl.constexpr, PRECISION: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Do the writes ``X' = res·X + post ⊗ y``. Stores the last one's input and output, and parts of ``du·X'ᵢ``.

    Shapes: base, before and after ``[T, N, C]``, each branch and d_read ``[T, C]``, d_pre ``[C / BC, T, N]``.
    Any output may be None. A program takes BC columns of one token.
    Moves up to ``(3N + writes + blends + 1)·C`` values a token. Accumulates in float32.
    """
    token, part = (tl.program_id(0) // tl.cdiv(C, BC)).to(tl.int64), tl.program_id(0) % tl.cdiv(C, BC)
    i = tl.arange(0, _SIDE)[:, None]
    column = part * BC + tl.arange(0, BC)[None, :]
    mask = (i < N) & (column < C)
    at = (token * N + i) * C + column

    x = tl.load(base + (token * (1 + distinct * (N - 1)) + i * distinct) * C + column, mask, other=0.0).to(tl.float32)
    for k in tl.static_range(len(branches)):
        y = tl.load(branches[k] + token * C + column, column < C, other=0.0).to(tl.float32)
        post = tl.load(gates[k] + token * GATES + i, i < N, other=0.0)
        if before is not None and k == len(branches) - 1:
            tl.store(before + at, x, mask)
        if GATES > 2 * N:
            res = _load_res(gates[k] + token * GATES, N)
            x = _mix(res, x, PRECISION)
        if shifts[k] is not None:
            shift = tl.load(shifts[k] + token * C + column, column < C, other=0.0).to(tl.float32)
            mixed = tl.sum(res, 1, keep_dims=True) * shift if GATES > 2 * N else shift
            x = tl.fma(tl.load(blend_factors + k), x, mixed)
        x = rounded(tl.fma(post, y, x), base.dtype.element_ty, PTX)
    if after is not None:
        tl.store(after + at, x, mask)
    if d_pre is not None:
        du = tl.load(d_read + token * C + column, column < C, other=0.0).to(tl.float32)
        out = d_pre + (part.to(tl.int64) * tokens + token) * N
        tl.store(out + i, tl.sum(du * x, 1, keep_dims=True), i < N)


@triton.jit(do_not_specialize=["tokens", "steps"])
def project(
    streams: tl.tensor, weight: tl.tensor, partial: tl.tensor, tokens: tl.tensor, steps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, BR: tl.constexpr,
) -> None:  # fmt: skip
    """Parts of ``weight · vec(X)`` and ``mean(X²)``.

    Shapes: streams ``[T, WIDTH]``, weight ``[ROWS, WIDTH]``, partial ``[parts, T, ROWS + 1]``.
    A program takes BT tokens and BR rows along ``steps`` tiles of BC columns.
    Moves WIDTH values a token. Accumulates in float32.
    """
    token = (tl.program_id(0) // tl.cdiv(ROWS, BR)).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    first_row = tl.program_id(0) % tl.cdiv(ROWS, BR) * BR
    row = first_row + tl.arange(0, BR)[None, :]
    part = tl.program_id(1)
    live = token < tokens
    product, squares = tl.zeros((BT, BR), tl.float32), tl.zeros((BT, BC), tl.float32)
    first, end = share(part, steps, tl.cdiv(WIDTH, BC))
    for step in range(first, end):
        column = step * BC + tl.arange(0, BC)
        x = tl.load(streams + token * WIDTH + column[None, :], live & (column[None, :] < WIDTH), other=0.0)
        w = tl.load(weight + row * WIDTH + column[:, None], (row < ROWS) & (column[:, None] < WIDTH), other=0.0)
        x = x.to(tl.float32)
        product = tl.dot(x, w.to(tl.float32), product, input_precision=PRECISION)
        squares += x * x
    out = partial + (part.to(tl.int64) * tokens + token) * (ROWS + 1)
    tl.store(out + row, product, live & (row < ROWS))
    tl.store(out + ROWS, tl.sum(squares, 1, keep_dims=True) / WIDTH, live & (first_row == 0))


@triton.jit(do_not_specialize=["tokens", "steps"])
def weight_gradient(
    after: tl.tensor, factors: tl.tensor, d_weight: tl.tensor, tokens: tl.tensor, steps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, FACTORS: tl.constexpr, PRECISION: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, BR: tl.constexpr,
) -> None:  # fmt: skip
    """Parts of ``d_weight = d_rawᵀ·X'``.

    Shapes: after ``[T, WIDTH]``, factors ``[T, FACTORS]`` (d_raw first), d_weight ``[parts, ROWS, WIDTH]``.
    A program takes BR rows and BC columns along ``steps`` tiles of BT tokens.
    Moves WIDTH values a token. Accumulates in float32.
    """
    row = tl.program_id(0) * BR + tl.arange(0, BR)[:, None]
    column = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    part = tl.program_id(2)
    total = tl.zeros((BR, BC), tl.float32)
    first, end = share(part, steps, tl.cdiv(tokens, BT))
    for step in range(first, end):
        token = (step * BT + tl.arange(0, BT)).to(tl.int64)
        live = token < tokens
        d_raw = tl.load(factors + token[None, :] * FACTORS + row, live[None, :] & (row < ROWS), other=0.0)
        x = tl.load(after + token[:, None] * WIDTH + column, live[:, None] & (column < WIDTH), other=0.0)
        total = tl.dot(d_raw, x.to(tl.float32), total, input_precision=PRECISION)
    tl.store(d_weight + (part.to(tl.int64) * ROWS + row) * WIDTH + column, total, (row < ROWS) & (column < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def read_gradient(
    after: tl.tensor, weight: tl.tensor, factors: tl.tensor, d_written: tl.tensor, d_read: tl.tensor,
    d_after: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, FACTORS: tl.constexpr, PRECISION: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, BR: tl.constexpr,
) -> None:  # fmt: skip
    """``G = d_written + pre ⊗ du + d_raw·weight + X'·2·d_mean_square/(N·C)``.

    Shapes: after, d_written and d_after ``[T, N, C]``, factors ``[T, FACTORS]`` (d_raw, pre, d_mean_square).
    A program takes BT tokens and BC columns of one stream, BR weight rows at a time.
    Moves ``(3N + 1)·C`` values a token. Accumulates in float32.
    """
    i = tl.program_id(0) % N
    token = (tl.program_id(0) // N).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    column = tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    live = token < tokens
    mask = live & (column < C)
    at = (token * N + i) * C + column
    own = factors + token * FACTORS

    total = tl.zeros((BT, BC), tl.float32)
    for start in range(0, ROWS, BR):
        row = start + tl.arange(0, BR)
        d_raw = tl.load(own + row[None, :], live & (row[None, :] < ROWS), other=0.0)
        w = tl.load(weight + (row[:, None] * N + i) * C + column, (row[:, None] < ROWS) & (column < C), other=0.0)
        total = tl.dot(d_raw, w.to(tl.float32), total, input_precision=PRECISION)
    total += tl.load(own + ROWS + i, live) * tl.load(d_read + token * C + column, mask).to(tl.float32)
    if ROWS > 0:
        total += tl.load(own + ROWS + N, live) * (2 / (N * C)) * tl.load(after + at, mask).to(tl.float32)
    if d_written is not None:
        total += tl.load(d_written + at, mask).to(tl.float32)
    tl.store(d_after + at, total, mask)


@triton.jit(do_not_specialize=["distinct"], do_not_specialize_on_alignment=["blend_factor"])
def write_gradients(
    before: tl.tensor, branch: tl.tensor, gates: tl.tensor, blend_factor: tl.tensor, shift: tl.tensor,
    d_after: tl.tensor, d_streams: tl.tensor, d_branch: tl.tensor, d_gates: tl.tensor,
    d_factor: tl.tensor, d_shift: tl.tensor, distinct: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, GATES: tl.constexpr, PRECISION: tl.constexpr,
    BC: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """``dX = resᵀ·G``, ``dy = post·G``, and parts of ``d_post = G·y`` and ``d_res = G·Xᵀ``.

    A blend scales ``dX`` and ``d_res``, adds ``G·shift`` to ``d_res``, and has gradients of its own.
    Shapes: before, d_after and d_streams ``[T, N, C]``, d_gates ``[C / SPAN, T, GATES]``, d_factor ``[C / SPAN, T]``.
    Without a matrix or a blend ``dX`` is ``G``, and is not stored. A program takes SPAN columns of one token,
    BC at a time. Moves ``(3N + 2)·C`` values a token, and ``2C`` more for a blend. Accumulates in float32.
    """
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i, j = tl.arange(0, _SIDE)[:, None], tl.arange(0, _SIDE)[None, :]
    post = tl.load(gates + token * GATES + i, i < N, other=0.0)
    d_post, d_res = tl.zeros((_SIDE, BC), tl.float32), tl.zeros((_SIDE, _SIDE), tl.float32)
    if GATES > 2 * N:
        res = _load_res(gates + token * GATES, N)
    if shift is not None:
        factor = tl.load(blend_factor)
        dots = tl.zeros((_SIDE, BC), tl.float32)  # of G with the shift or, where there is no matrix, with X
    first, end = share(part, SPAN // BC, tl.cdiv(C, BC))
    for step in range(first, end):
        column = step * BC + tl.arange(0, BC)[None, :]
        mask = (i < N) & (column < C)
        at = (token * N + i) * C + column
        g = tl.load(d_after + at, mask, other=0.0).to(tl.float32)
        d_post += g * tl.load(branch + token * C + column, column < C, other=0.0).to(tl.float32)
        tl.store(d_branch + token * C + column, tl.sum(post * g, 0, keep_dims=True), column < C)
        if GATES > 2 * N or shift is not None:
            source = before + (token * (1 + distinct * (N - 1)) + i * distinct) * C + column
            x, d_x = tl.load(source, mask, other=0.0).to(tl.float32), g
            if GATES > 2 * N:
                d_res = tl.dot(g, x.T, d_res, input_precision=PRECISION)
                d_x = _mix(res.T, g, PRECISION)
            if shift is not None:
                dots += g * (tl.load(shift + token * C + column, column < C, other=0.0) if GATES > 2 * N else x)
                tl.store(d_shift + token * C + column, tl.sum(d_x, 0, keep_dims=True), column < C)
                d_x *= factor
            tl.store(d_streams + at, d_x, mask)
    slot = part.to(tl.int64) * tl.num_programs(0) + token
    if shift is not None:
        tl.store(d_factor + slot, tl.sum(res * d_res if GATES > 2 * N else dots))
        d_res = factor * d_res + tl.sum(dots, 1, keep_dims=True)
    out = d_gates + slot * GATES
    tl.store(out + i, tl.sum(d_post, 1, keep_dims=True), i < N)
    if GATES > 2 * N:
        tl.store(out + N + i * N + j, d_res, (i < N) & (j < N))
    if GATES == 2 * N or GATES == 2 * N + N * N:  # single-pass, whose d_pre comes from the replay
        tl.store(out + (GATES - N) + i, tl.zeros_like(post), i < N)
