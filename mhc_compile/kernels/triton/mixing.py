"""A token's logits to its mixing matrix ``[tokens, NP, NP]``, and back. NP is n, padded to a power of two."""

# Triton grows a tuple as it unrolls a loop, and takes an annotated assignment for a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

_KEPT_ROUNDS = tl.constexpr(10)


@triton.jit
def _softmax(logits: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    powers = tl.exp(logits - tl.max(logits, AXIS, keep_dims=True))
    return powers / tl.sum(powers, AXIS, keep_dims=True)


@triton.jit
def _softmax_gradient(shares: tl.tensor, d_shares: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return shares * (d_shares - tl.sum(d_shares * shares, AXIS, keep_dims=True))


@triton.jit
def _normalise(matrix: tl.tensor, real: tl.tensor, AXIS: tl.constexpr, EPS: tl.constexpr) -> tl.tuple:
    """The normalised matrix and the factor that made it so, which is 0 in the padding."""
    factor = tl.where(real, 1.0 / (tl.sum(matrix, AXIS, keep_dims=True) + EPS), 0.0)
    return matrix * factor, factor


@triton.jit
def _normalise_gradient(step: tl.tuple, d_matrix: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return step[1] * (d_matrix - tl.sum(d_matrix * step[0], AXIS, keep_dims=True))


@triton.jit
def _rounds(matrix: tl.tensor, real: tl.tensor, count: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    for _ in range(count):
        matrix = _normalise(_normalise(matrix, real, 2, EPS)[0], real, 1, EPS)[0]
    return matrix


@triton.jit
def _sinkhorn_start(logits: tl.tensor, iterations: tl.tensor, RULE: tl.constexpr, NP: tl.constexpr) -> tl.tuple:
    """The entries that are not padding, the powers or their softmax, what the rounds start from, and their number.

    A softmax over the rows and a step over the columns are the first round.
    """
    i, j = tl.arange(0, NP)[None, :, None], tl.arange(0, NP)[None, None, :]
    real = (i < RULE.streams) & (j < RULE.streams)
    square = tl.where(j < RULE.streams, tl.reshape(logits, (logits.shape[0], NP, NP)), -float("inf"))
    if RULE.mixing == "exponential":
        powers = tl.exp(square)
        return real, powers, (tl.where(real, powers + RULE.start_eps, 0.0),), iterations
    else:
        shares = _softmax(square, 2)
        return (
            real,
            shares,
            _normalise(tl.where(real, shares + RULE.start_eps, 0.0), real, 1, RULE.sum_eps),
            iterations - 1,
        )


@triton.jit
def _sinkhorn_gradient(
    logits: tl.tensor, d_matrix: tl.tensor, iterations: tl.tensor, RULE: tl.constexpr, NP: tl.constexpr
) -> tl.tensor:
    """Rerun the rounds and undo them, last first. Registers keep one stretch of rounds at a time."""
    real, powers, first, rounds = _sinkhorn_start(logits, iterations, RULE, NP)
    stretches = tl.cdiv(rounds, _KEPT_ROUNDS)
    for done in range(stretches):
        start = (stretches - 1 - done) * _KEPT_ROUNDS
        matrix = _rounds(first[0], real, start, RULE.sum_eps)
        kept = ()
        for _ in tl.static_range(_KEPT_ROUNDS):
            rows = _normalise(matrix, real, 2, RULE.sum_eps)
            columns = _normalise(rows[0], real, 1, RULE.sum_eps)
            matrix = columns[0]
            kept += ((rows, columns),)
        for k in tl.static_range(_KEPT_ROUNDS - 1, -1, -1):
            undone = _normalise_gradient(kept[k][0], _normalise_gradient(kept[k][1], d_matrix, 1), 2)
            d_matrix = tl.where(start + k < rounds, undone, d_matrix)
    if RULE.mixing == "exponential":
        return tl.reshape(powers * d_matrix, logits.shape)
    else:
        return tl.reshape(_softmax_gradient(powers, _normalise_gradient(first, d_matrix, 1), 2), logits.shape)


@triton.jit
def _permutation_matrices(COUNT: tl.constexpr, N: tl.constexpr, NP: tl.constexpr) -> tl.tensor:
    """``[1, COUNT, NP²]``, in lexicographic order: each index is decoded as a Lehmer code."""
    code = tl.arange(0, COUNT)[None, :, None]
    entry = tl.arange(0, NP * NP)[None, None, :]
    image = tl.zeros((1, COUNT, NP * NP), tl.int32)
    for radix in tl.static_range(1, N + 1):
        digit = code % radix
        code = code // radix
        image = tl.where(entry // NP == N - radix, digit, image + (image >= digit).to(tl.int32))
    return (image == entry % NP) & (entry // NP < N)


@triton.jit
def matrix_of(
    logits: tl.tensor, used: tl.tensor, iterations: tl.tensor, RULE: tl.constexpr, NP: tl.constexpr
) -> tl.tensor:
    """``M [tokens, NP²]``. ``used`` marks the logits that are not padding."""
    if RULE.mixing == "unconstrained":
        return logits
    elif RULE.mixing == "permutations":
        shares = _softmax(tl.where(used, logits, -float("inf")), 1)
        return tl.sum(tl.where(_permutation_matrices(logits.shape[1], RULE.streams, NP), shares[:, :, None], 0.0), 1)
    else:
        real, _, first, rounds = _sinkhorn_start(logits, iterations, RULE, NP)
        return tl.reshape(_rounds(first[0], real, rounds, RULE.sum_eps), logits.shape)


@triton.jit
def logit_gradient(
    logits: tl.tensor, used: tl.tensor, d_matrix: tl.tensor, iterations: tl.tensor, RULE: tl.constexpr, NP: tl.constexpr
) -> tl.tensor:
    if RULE.mixing == "unconstrained":
        return d_matrix
    elif RULE.mixing == "permutations":
        ones = _permutation_matrices(logits.shape[1], RULE.streams, NP)
        d_shares = tl.sum(tl.where(ones, d_matrix[:, None, :], 0.0), 2)
        return _softmax_gradient(_softmax(tl.where(used, logits, -float("inf")), 1), d_shares, 1)
    else:
        return _sinkhorn_gradient(logits, tl.reshape(d_matrix, (logits.shape[0], NP, NP)), iterations, RULE, NP)
