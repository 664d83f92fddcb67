"""The sweeps over two to four streams, each of which is a tile in registers.

NP is n, padded to a power of two. ``distinct`` is 0 where the streams are n copies of one tensor, else 1.
The gates hold a matrix if there are over 2N of them. A write without a blend has None for its shift, and compiles to no
code for one. A base of another dtype than the streams' is ``definition.compact``.
"""

# Triton grows a tuple as it unrolls a loop, and takes an annotated assignment for a constant.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from mhc_compile.kernels.triton.registers import (
    column_span,
    load_row,
    rounded,
    share,
    stack,
    token_span,
    unstack,
    weighted_sum,
)


@triton.jit
def _load_streams(
    streams: tl.tensor, distinct: tl.tensor, token: tl.tensor, column: tl.tensor, mask: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    first = streams + token * (1 + distinct * (N - 1)) * C + column
    x = ()
    for i in tl.static_range(N):
        own = tl.load(first + i * distinct * C, mask, other=0.0).to(tl.float32)
        if streams.dtype.element_ty != DTYPE and i > 0:
            own += x[0]
        x += (own,)
    return x


@triton.jit
def _store_streams(
    streams: tl.tensor, x: tl.tuple, token: tl.tensor, column: tl.tensor, mask: tl.tensor, C: tl.constexpr
) -> None:
    for i in tl.static_range(len(x)):
        tl.store(streams + (token * len(x) + i) * C + column, x[i], mask)


@triton.jit
def _load_weight(
    weight: tl.tensor, tile: tl.tensor, depth: tl.tensor, row: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, BC: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights of one tile of columns. ``depth`` runs through those columns of each stream in turn."""
    stream, column = depth // BC, tile * BC + depth % BC
    mask = (row < ROWS) & (stream < N) & (column < C)
    return tl.load(weight + (row * N + stream) * C + column, mask, other=0.0).to(tl.float32)


@triton.jit
def _blend(x: tl.tuple, factor: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """``Bᵢ = factor·Xᵢ + shift``."""
    blended = ()
    for i in tl.static_range(len(x)):
        blended += (tl.fma(factor, x[i], shift.to(tl.float32)),)
    return blended


@triton.jit
def _write(x: tl.tuple, y: tl.tensor, gate: tl.tuple, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """``X'ᵢ = Σⱼ resᵢⱼ·Xⱼ + postᵢ·y``, rounded. Explicit FMAs make every replay equal the forward in each bit."""
    N: tl.constexpr = len(x)
    written = ()
    for i in tl.static_range(N):
        mixed = x[i] if len(gate) <= 2 * N else weighted_sum(x, gate, N + i * N, 1)
        written += (rounded(tl.fma(gate[i], y, mixed), DTYPE, PTX),)
    return written


@triton.jit(do_not_specialize=["distinct", "tokens", "steps"], do_not_specialize_on_alignment=["blend_factor"])
def write_project(
    streams: tl.tensor, branch: tl.tensor, gates: tl.tensor, blend_factor: tl.tensor, shift: tl.tensor,
    weight: tl.tensor, pre: tl.tensor, written: tl.tensor, read: tl.tensor, kept: tl.tensor, partial: tl.tensor,
    distinct: tl.tensor, tokens: tl.tensor, steps: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, GATES: tl.constexpr, ROWS: tl.constexpr, NP: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, BR: tl.constexpr, GROUPS: tl.constexpr, STAGES: tl.constexpr,
    PRECISION: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """``X' = write(X, y)``, if there is a branch, and parts of ``weight · vec(X')`` and ``mean(X'²)``.

    Single-pass also stores its ``read``, whose weights are the last N gates. Without rows they are ``pre [T, N]``.
    ``kept`` takes X in compact form.
    Shapes: streams and written ``[T, N, C]``, branch, read and shift ``[T, C]``, partial ``[parts, T, ROWS + 1]``.
    A program takes BT tokens along ``steps`` tiles of BC columns. The dot is batched over GROUPS slices of
    its depth, one for each warp, so that no two warps fetch the same operand from shared memory.
    Moves ``(2N + 1)·C`` values a token, and C more each for a blend and a read. Accumulates in float32.
    """
    DEPTH: tl.constexpr = NP * BC // GROUPS
    WORD: tl.constexpr = 128 // streams.dtype.element_ty.primitive_bitwidth  # neighbours that one thread holds
    token, live = token_span(tl.program_id(0), tokens, BT)
    part = tl.program_id(1)
    row = tl.arange(0, BR)[None, None, :]
    depth = tl.arange(0, GROUPS)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, :, None]
    if branch is not None:
        gate = load_row(gates + token * GATES, live, GATES, 1)
    else:
        gate = (tl.full(token.shape, 1.0 / N, tl.float32),) * N
    weights = gate if ROWS > 0 else load_row(pre + token * N, live, N, 1)
    if shift is not None:
        factor = tl.load(blend_factor)

    product = tl.zeros((GROUPS, BT, BR), tl.float32)
    squares = tl.zeros((1, BT, BC // WORD), tl.float32)
    first, end = share(part, steps, tl.cdiv(C, BC))
    for step in tl.range(first, end, num_stages=STAGES):
        column, inside = column_span(step, C, BC, streams.dtype.element_ty)
        mask = live & inside
        x = _load_streams(streams, distinct, token, column, mask, N, C, streams.dtype.element_ty)
        if kept is not None:
            for i in tl.static_range(N):
                tl.store(kept + (token * N + i) * C + column, x[i] - x[0] if i else x[0], mask)
        if branch is not None:
            y = tl.load(branch + token * C + column, mask, other=0.0).to(tl.float32)
            if shift is not None:
                x = _blend(x, factor, tl.load(shift + token * C + column, mask, other=0.0))
            x = _write(x, y, gate, streams.dtype.element_ty, PTX)
            _store_streams(written, x, token, column, mask, C)
        if read is not None:
            tl.store(read + token * C + column, weighted_sum(x, weights, len(weights) - N, 1), mask)
        if ROWS > 0:
            squares += tl.sum(weighted_sum(x, x, 0, 1).reshape(1, BT, BC // WORD, WORD), 3)
            sliced = tl.sum(stack(x, NP).reshape(1, NP, BT, GROUPS // NP, DEPTH), 0)
            w = _load_weight(weight, step, depth, row, N, C, ROWS, BC)
            product = tl.dot(
                sliced.permute(0, 2, 1, 3).reshape(GROUPS, BT, DEPTH), w, product, input_precision=PRECISION
            )

    if ROWS > 0:
        out = partial + (part.to(tl.int64) * tokens + token) * (ROWS + 1)
        tl.store(out + row, tl.sum(product, 0, keep_dims=True), live & (row < ROWS))
        tl.store(out + ROWS, tl.sum(squares, 2, keep_dims=True) / (N * C), live)


@triton.jit
def redo(
    base: tl.tensor, branches: tl.tuple, gates: tl.tuple, blend_factors: tl.tensor, shifts: tl.tuple,
    before: tl.tensor, distinct: tl.tensor, earlier: tl.tensor, blended: tl.tensor,
    token: tl.tensor, live: tl.tensor, column: tl.tensor, mask: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, GATES: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr,
    WHOLE: tl.constexpr = True,
) -> tl.tuple:  # fmt: skip
    """A tile of ``X'``, or without WHOLE of X. The last write's input goes to ``before``, if there is one.

    The tuples may be padded: the writes are their first ``earlier`` entries and their last. Bit k of ``blended`` says
    whether write k has a blend. So one compiled kernel serves a whole block.
    """
    LAST: tl.constexpr = len(branches) - 1
    at = token * C + column
    x = _load_streams(base, distinct, token, column, mask, N, C, DTYPE)
    if WHOLE and LAST >= 0:
        own = tl.load(branches[LAST] + at, mask, other=0.0)
    if LAST > 0:
        y = tl.load(branches[0] + at, mask, other=0.0)
        for k in range(earlier):
            following = tl.load(_pick(branches, k + 1) + at, mask & (k + 1 < earlier), other=0.0)  # in flight meanwhile
            if blend_factors is not None and blended >> k & 1:
                x = _blend(x, tl.load(blend_factors + k), tl.load(_pick(shifts, k) + at, mask, other=0.0))
            gate = load_row(_pick(gates, k) + token * GATES, live, GATES, 4)
            x, y = _write(x, y.to(tl.float32), gate, DTYPE, PTX), following
    if before is not None:
        _store_streams(before, x, token, column, mask, C)
    if WHOLE and LAST >= 0:
        if blend_factors is not None and blended >> earlier & 1:
            x = _blend(x, tl.load(blend_factors + earlier), tl.load(shifts[LAST] + at, mask, other=0.0))
        x = _write(x, own.to(tl.float32), load_row(gates[LAST] + token * GATES, live, GATES, 4), DTYPE, PTX)
    return x


@triton.jit(
    do_not_specialize=["distinct", "earlier", "blended", "tokens"], do_not_specialize_on_alignment=["blend_factors"]
)
def replay(
    base: tl.tensor, branches: tl.tuple, gates: tl.tuple, blend_factors: tl.tensor, shifts: tl.tuple,
    d_read: tl.tensor, before: tl.tensor, d_pre: tl.tensor,
    distinct: tl.tensor, earlier: tl.tensor, blended: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, GATES: tl.constexpr, NP: tl.constexpr,
    BT: tl.constexpr, BC: tl.constexpr, FLOAT32: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Redo the writes to get ``X'``, then parts of ``d_preᵢ = du·X'ᵢ``. Without ``d_pre``, it stops at ``before``.

    Shapes: base and before ``[T, N, C]``, each branch and d_read ``[T, C]``, d_pre ``[C / BC, T, N]``.
    A program takes one tile of BT tokens and BC columns.
    Moves ``(N + writes + blends + 1)·C`` values a token, and ``N·C`` more for ``before``. Accumulates in float32.
    """
    DTYPE: tl.constexpr = tl.float32 if FLOAT32 else base.dtype.element_ty
    part = tl.program_id(0) % tl.cdiv(C, BC)
    token, live = token_span(tl.program_id(0) // tl.cdiv(C, BC), tokens, BT)
    column, inside = column_span(part, C, BC, DTYPE)
    mask = live & inside
    if d_pre is not None:
        du = tl.load(d_read + token * C + column, mask, other=0.0)
    x = redo(
        base, branches, gates, blend_factors, shifts, before, distinct, earlier, blended,
        token, live, column, mask, N, C, GATES, DTYPE, PTX, d_pre is not None,
    )  # fmt: skip
    if d_pre is not None:
        i = tl.arange(0, NP)[:, None, None]
        totals = tl.sum(stack(x, NP) * du.to(tl.float32), 2, keep_dims=True)
        tl.store(d_pre + (part.to(tl.int64) * tokens + token) * N + i, totals, live & (i < N))


@triton.jit
def _pick(pointers: tl.tuple, k: tl.tensor) -> tl.tensor:
    picked = pointers[0]
    for other in tl.static_range(1, len(pointers) - 1):
        picked = tl.where(k == other, pointers[other], picked)
    return picked


@triton.jit(
    do_not_specialize=["distinct", "continued", "tokens", "steps"], do_not_specialize_on_alignment=["blend_factors"]
)
def gradients(
    base: tl.tensor, branches: tl.tuple, gates: tl.tuple, blend_factors: tl.tensor, shifts: tl.tuple,
    weight: tl.tensor, factors: tl.tensor, d_written: tl.tensor, d_read: tl.tensor,
    d_streams: tl.tensor, d_branch: tl.tensor, d_gates: tl.tensor, d_weight: tl.tensor,
    d_factor: tl.tensor, d_shift: tl.tensor, d_pre: tl.tensor,
    distinct: tl.tensor, continued: tl.tensor, tokens: tl.tensor, steps: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, GATES: tl.constexpr, ROWS: tl.constexpr, FACTORS: tl.constexpr,
    NP: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr, BR: tl.constexpr, BG: tl.constexpr, STAGES: tl.constexpr,
    PRECISION: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Redo the writes, then pull ``G = d_written + pre ⊗ du + d_raw·weight + X'·2·d_mean_square/(N·C)`` back.

    ``dX = resᵀ·G``, ``dy = post·G``, and parts of ``d_post = G·y``, ``d_res = G·Xᵀ``, ``d_weight = d_rawᵀ·X'``.
    A blend has ``d_shift = Σⱼ dXⱼ`` and parts of ``d_factor = Σ res∘d_res``. It then scales ``dX`` and ``d_res`` by
    its factor, and adds ``G·shift`` to ``d_res``. Single-pass gates end with ``pre``, whose gradient is ``du·X'``.
    Without rows nothing waits for that, so it is this sweep that gives parts of ``d_pre [C / BC, T, N]``.
    Shapes: d_factor ``[C / BC, T]``, factors ``[T, FACTORS]`` (d_raw, pre, d_mean_square),
    d_gates ``[C / BC, T, GATES]``, d_weight ``[parts, ROWS, N·C]``.
    ``base`` may be ``d_streams`` itself: a value is loaded before it is replaced.
    ``continued`` is 0 at a chain's end, where ``d_written`` is not read.
    A program takes BC columns of every stream along ``steps`` tiles of BT tokens.
    Moves ``(3N + writes + blends + 2)·C`` values a token, and C more for ``d_shift``. Accumulates in float32.
    """
    WRITES: tl.constexpr = len(branches)
    ENTRIES: tl.constexpr = N * N if GATES > 2 * N else 0
    DTYPE: tl.constexpr = d_streams.dtype.element_ty
    tile, part = tl.program_id(0), tl.program_id(1)
    column, inside = column_span(tile, C, BC, DTYPE)
    row = tl.arange(0, BR)[None, None, :]
    if ROWS > 0:
        w = _load_weight(weight, tile, tl.arange(0, NP * BC)[:, None], tl.arange(0, BR)[None, :], N, C, ROWS, BC)
        d_w = tl.zeros_like(w)

    first, end = share(part, steps, tl.cdiv(tokens, BT))
    for step in tl.range(first, end, num_stages=STAGES):
        token, live = token_span(step, tokens, BT)
        mask = live & inside
        after = _load_streams(base, distinct, token, column, mask, N, C, DTYPE)
        for k in tl.static_range(WRITES):
            y = tl.load(branches[k] + token * C + column, mask, other=0.0).to(tl.float32)
            gate = load_row(gates[k] + token * GATES, live, GATES, BG)
            before = after
            if shifts[k] is not None:
                factor = tl.load(blend_factors + k)
                shift = tl.load(shifts[k] + token * C + column, mask, other=0.0).to(tl.float32)
                after = _blend(before, factor, shift)
            after = _write(after, y, gate, DTYPE, PTX)

        if ROWS > 0:
            d_raw = tl.sum(tl.load(factors + token * FACTORS + row, live & (row < ROWS), other=0.0), 0)
            deep = tl.sum(stack(after, NP).reshape(1, NP, BT, BC), 0).permute(0, 2, 1).reshape(NP * BC, BT)
            d_w = tl.dot(deep, d_raw, d_w, input_precision=PRECISION)
            projected = unstack(tl.dot(w, d_raw.T, input_precision=PRECISION).reshape(NP, BC, BT).permute(0, 2, 1))

        pre = load_row(factors + token * FACTORS + ROWS, live, N + (ROWS > 0), 2 * NP)  # then d_mean_square
        du = tl.load(d_read + token * C + column, mask, other=0.0).to(tl.float32)
        g = ()
        for i in tl.static_range(N):
            if ROWS > 0:
                total = tl.fma(pre[i], du, tl.fma(pre[N] * (2 / (N * C)), after[i], projected[i]))
            else:
                total = pre[i] * du
            later = tl.load(d_written + (token * N + i) * C + column, mask & (continued != 0), other=0.0)
            g += (total + later.to(tl.float32),)

        if d_pre is not None:
            for i in tl.static_range(N):
                at = (tile.to(tl.int64) * tokens + token) * N + i
                tl.store(d_pre + at, tl.sum(du * after[i], 2, keep_dims=True), live)
        if WRITES > 0:
            tl.store(d_branch + token * C + column, weighted_sum(g, gate, 0, 1), mask)
            own = tile.to(tl.int64) * tokens + token
            slot = tl.arange(0, BG)[None, None, :]
            d_gate = _gate_gradients(g, before, y, ENTRIES, BG)
            if d_shift is not None:
                if ENTRIES > 0:
                    is_res = (slot >= N) & (slot < N + ENTRIES)
                    res = tl.load(gates[WRITES - 1] + token * GATES + slot, live & is_res, 0.0)
                    tl.store(d_factor + own, tl.sum(res * d_gate, 2, keep_dims=True), live)
                    for i in tl.static_range(N):
                        dot = tl.sum(g[i] * shift, 2, keep_dims=True)
                        d_gate = tl.where(slot // N == i + 1, tl.fma(factor, d_gate, dot), d_gate)
                else:
                    tl.store(d_factor + own, tl.sum(weighted_sum(g, before, 0, 1), 2, keep_dims=True), live)
            for i in tl.static_range(GATES - N - ENTRIES):
                d_gate = tl.where(slot == N + ENTRIES + i, tl.sum(du * after[i], 2, keep_dims=True), d_gate)
            tl.store(d_gates + own * GATES + slot, d_gate, live & (slot < GATES))
        d_sum = tl.zeros_like(du)
        for j in tl.static_range(N):
            d_x = weighted_sum(g, gate, N + j, N) if WRITES > 0 and ENTRIES > 0 else g[j]
            tl.store(d_streams + (token * N + j) * C + column, d_x if d_shift is None else factor * d_x, mask)
            d_sum += d_x
        if d_shift is not None:
            tl.store(d_shift + token * C + column, d_sum, mask)

    if ROWS > 0:
        i, down = tl.arange(0, NP)[:, None, None], tile * BC + tl.arange(0, BC)[None, :, None]
        out = d_weight + part.to(tl.int64) * (ROWS * N * C) + (row * N + i) * C + down
        tl.store(out, d_w.reshape(NP, BC, BR), (row < ROWS) & (i < N) & (down < C))


@triton.jit
def _gate_gradients(g: tl.tuple, x: tl.tuple, y: tl.tensor, ENTRIES: tl.constexpr, BG: tl.constexpr) -> tl.tensor:
    N: tl.constexpr = len(g)
    slot = tl.arange(0, BG)[None, None, :]
    d_gate = tl.zeros((1, y.shape[1], BG), tl.float32)
    for i in tl.static_range(N):
        d_gate = tl.where(slot == i, tl.sum(g[i] * y, 2, keep_dims=True), d_gate)
        for j in tl.static_range(ENTRIES // N):
            d_gate = tl.where(slot == N + i * N + j, tl.sum(g[i] * x[j], 2, keep_dims=True), d_gate)
    return d_gate
