"""The function in plain PyTorch: the definition that every kernel is tested against.

It is mHC (arXiv 2512.24880, equations 7 to 9) with DeepSeek-V4's epsilons and orientation.
Streams are ``[..., n, C]``. A read hands its write the *gates*: ``post``, then ``res`` row by row unless the mixing is
the identity. In single-pass mHC (arXiv 2609.19969) ``pre`` follows them, for the read after that write.
"""

import ast
import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

EPS = 1e-6
MIXINGS = ("sinkhorn", "identity", "permutations", "unconstrained")
EXPONENTIAL = "exponential"  # Sinkhorn that starts from exp(logits) in place of their softmax, as some models spell it

Blend = tuple[Tensor, Tensor]  # a factor and a shift


class Rule(NamedTuple):
    """How a mixer's projection becomes coefficients. Only a model that spells out mHC has constants of its own."""

    streams: int = 4
    mixing: str = "sinkhorn"
    iterations: int = 20
    single_pass: bool = False
    norm_eps: float = EPS
    pre_eps: float = EPS
    post_gain: float = 2.0
    post_eps: float = 0.0
    start_eps: float = EPS  # added to the matrix before the rounds
    sum_eps: float = EPS  # added to each of their sums
    transposed: bool = True  # res is the matrix's transpose

    @property
    def rows(self) -> int:
        """Rows of a mixer's weight: pre, post, then those of the matrix."""
        n = self.streams
        return 2 * n + (math.factorial(n) if self.mixing == "permutations" else self.entries)

    @property
    def entries(self) -> int:
        """Those of ``res`` among the gates."""
        return 0 if self.mixing == "identity" else self.streams**2

    @property
    def gates(self) -> int:
        """Values per token that a read hands to its write."""
        return self.streams * (1 + self.single_pass) + self.entries

    @property
    def text(self) -> str:
        """The rule as an op's argument."""
        own = [f"{name}={value!r}" for name, value in self._asdict().items() if value != self._field_defaults[name]]
        return ", ".join(own) or "default"

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Rule":
        pairs = [] if text == "default" else [item.split("=") for item in text.split(", ")]
        return Rule(**{name: ast.literal_eval(value) for name, value in pairs})


Round = Callable[[Tensor, Rule], Tensor]


def coefficient_dtype(streams: torch.dtype) -> torch.dtype:
    return torch.promote_types(streams, torch.float32)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The context in which these functions keep their dtypes. With autocast off it leaves no trace in a graph."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else contextlib.nullcontext()


def permutation_matrices(n: int) -> Tensor:
    """``[n!, n, n]``, in lexicographic order. Permutation ``p`` has its ones at ``[i, p[i]]``."""
    return torch.eye(n, device="cpu")[torch.tensor(list(itertools.permutations(range(n))), device="cpu")]


def _normalised(matrix: Tensor, axis: int, rule: Rule) -> Tensor:
    return matrix / (matrix.sum(axis, keepdim=True) + rule.sum_eps)


def sinkhorn_round(matrix: Tensor, rule: Rule) -> Tensor:
    """Rows, then columns."""
    return _normalised(_normalised(matrix, -1, rule), -2, rule)


def sinkhorn(logits: Tensor, rule: Rule, one_round: Round = sinkhorn_round) -> Tensor:
    """A softmax is the first round's step over the rows."""
    if rule.mixing == EXPONENTIAL:
        matrix, rounds = logits.exp() + rule.start_eps, rule.iterations
    else:
        matrix, rounds = _normalised(logits.softmax(-1) + rule.start_eps, -2, rule), rule.iterations - 1
    for _ in range(rounds):
        matrix = one_round(matrix, rule)
    return matrix


def project(streams: Tensor, weight: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The normalised projection ``z [..., rows]`` and the inverse RMS ``[..., 1]`` that scaled it."""
    flat = streams.flatten(-2).to(coefficient_dtype(streams.dtype))
    inverse_rms = torch.rsqrt(flat.square().mean(-1, keepdim=True) + rule.norm_eps)
    return (flat @ weight.to(flat.dtype).T) * inverse_rms, inverse_rms


def coefficients(
    z: Tensor, bias: Tensor, scale: Tensor, rule: Rule, one_round: Round = sinkhorn_round
) -> tuple[Tensor, Tensor]:
    """``pre [..., n]`` and the gates."""
    n = rule.streams
    sizes = (n, n, rule.rows - 2 * n)
    if rule.mixing == "unconstrained":
        z = z.tanh()
    parts = zip(z.split(sizes, -1), scale.to(z.dtype), bias.to(z.dtype).split(sizes), strict=True)
    pre, post, res = (part * factor + offset for part, factor, offset in parts)
    if rule.mixing != "unconstrained":
        pre, post = pre.sigmoid() + rule.pre_eps, rule.post_gain * post.sigmoid() + rule.post_eps
    if rule.mixing == "permutations":
        res = res.softmax(-1) @ permutation_matrices(n).flatten(1).to(z)
    if rule.entries:
        matrix = res.unflatten(-1, (n, n))
        matrix = sinkhorn(matrix, rule, one_round) if rule.mixing in ("sinkhorn", EXPONENTIAL) else matrix
        res = (matrix.mT if rule.transposed else matrix).flatten(-2)
    return pre, torch.cat([post, res, pre] if rule.single_pass else [post, res], -1)


def reading(pre: Tensor, used: Tensor | None, rule: Rule) -> Tensor:
    """The weights of a read: its own mixer's ``pre``, or in single-pass mHC that of the gates which the write ``used``.

    There a read that follows no write is the streams' mean.
    """
    if not rule.single_pass:
        return pre
    return torch.full_like(pre, 1 / rule.streams) if used is None else used[..., -rule.streams :]


def combine(streams: Tensor, pre: Tensor) -> Tensor:
    """``u = Σᵢ preᵢ·Xᵢ``."""
    return (pre.unsqueeze(-1) * streams).sum(-2).to(streams.dtype)


def read(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, rule: Rule, used: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The next branch's input ``u [..., C]`` and the gates of the next write."""
    pre, gates = coefficients(project(streams, weight, rule)[0], bias, scale, rule)
    return combine(streams, reading(pre, used, rule)), gates


def blend(streams: Tensor, factor: Tensor | None, shift: Tensor | None) -> Tensor:
    """``Bᵢ = factor·Xᵢ + shift``, for a 0-dim factor and a shift ``[..., C]``. Without them it is ``X``."""
    if factor is None or shift is None:
        if factor is not shift:
            raise ValueError("A blend needs both its factor and its shift.")
        return streams
    return factor.to(streams.dtype) * streams + shift.to(streams.dtype).unsqueeze(-2)


def write(
    streams: Tensor, branch: Tensor, gates: Tensor, factor: Tensor | None = None, shift: Tensor | None = None
) -> Tensor:
    """``X'ᵢ = Σⱼ resᵢⱼ·Bⱼ + postᵢ·y``, rounded once to the streams' dtype. ``B`` is the ``blend``."""
    n = streams.shape[-2]
    mixed = blend(streams.to(gates.dtype), factor, shift)
    if gates.shape[-1] > 2 * n:
        mixed = gates[..., n : n + n * n].unflatten(-1, (n, n)) @ mixed
    return (mixed + gates[..., :n, None] * branch.unsqueeze(-2)).to(streams.dtype)
