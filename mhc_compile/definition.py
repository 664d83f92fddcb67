"""The function in plain PyTorch: the definition that every kernel is tested against.

It is mHC (arXiv 2512.24880, equations 7 to 9) with DeepSeek-V4's epsilons and orientation.
Streams are ``[..., n, C]``. A read hands its write the *gates*, ``[..., n + n²]``: ``post``, then
``res`` row by row. Identity mixing has no matrix, so its gates are ``post`` alone.
"""

import contextlib
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

EPS = 1e-6
MIXINGS = ("sinkhorn", "identity", "permutations", "unconstrained")

Blend = tuple[Tensor, Tensor]  # a factor and a shift


@dataclass(frozen=True)
class Rule:
    """How a mixer's projection becomes coefficients."""

    streams: int = 4
    mixing: str = "sinkhorn"
    iterations: int = 20

    @property
    def rows(self) -> int:
        """Rows of a mixer's weight: pre, post, then those of the matrix."""
        n = self.streams
        if self.mixing == "identity":
            return 2 * n
        return 2 * n + (math.factorial(n) if self.mixing == "permutations" else n * n)

    @property
    def gates(self) -> int:
        """Values per token that a read hands to its write."""
        n = self.streams
        return n if self.mixing == "identity" else n + n * n


def coefficient_dtype(streams: torch.dtype) -> torch.dtype:
    return torch.promote_types(streams, torch.float32)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The context in which these functions keep their dtypes. With autocast off it leaves no trace in a graph."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else contextlib.nullcontext()


def permutation_matrices(n: int) -> Tensor:
    """``[n!, n, n]``, in lexicographic order. Permutation ``p`` has its ones at ``[i, p[i]]``."""
    return torch.eye(n, device="cpu")[torch.tensor(list(itertools.permutations(range(n))), device="cpu")]


def sinkhorn(logits: Tensor, iterations: int) -> Tensor:
    matrix = logits.softmax(-1) + EPS
    matrix = matrix / (matrix.sum(-2, keepdim=True) + EPS)
    for _ in range(iterations - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + EPS)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + EPS)
    return matrix


def project(streams: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The normalised projection ``z [..., rows]`` and the inverse RMS ``[..., 1]`` that scaled it."""
    flat = streams.flatten(-2).to(coefficient_dtype(streams.dtype))
    inverse_rms = torch.rsqrt(flat.square().mean(-1, keepdim=True) + EPS)
    return (flat @ weight.to(flat.dtype).T) * inverse_rms, inverse_rms


def coefficients(z: Tensor, bias: Tensor, scale: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """``pre [..., n]`` and the gates."""
    n = rule.streams
    sizes = (n, n, rule.rows - 2 * n)
    if rule.mixing == "unconstrained":
        z = z.tanh()
    parts = zip(z.split(sizes, -1), scale.to(z.dtype), bias.to(z.dtype).split(sizes), strict=True)
    pre, post, logits = (part * factor + offset for part, factor, offset in parts)
    if rule.mixing != "unconstrained":
        pre, post = pre.sigmoid() + EPS, 2 * post.sigmoid()
    if rule.mixing == "identity":
        return pre, post
    if rule.mixing == "permutations":
        logits = logits.softmax(-1) @ permutation_matrices(n).flatten(1).to(z)
    matrix = logits.unflatten(-1, (n, n))
    if rule.mixing == "sinkhorn":
        matrix = sinkhorn(matrix, rule.iterations)
    return pre, torch.cat([post, matrix.mT.flatten(-2)], -1)


def combine(streams: Tensor, pre: Tensor) -> Tensor:
    """``u = Σᵢ preᵢ·Xᵢ``."""
    return (pre.unsqueeze(-1) * streams).sum(-2).to(streams.dtype)


def read(streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The next branch's input ``u [..., C]`` and the gates of the next write."""
    pre, gates = coefficients(project(streams, weight)[0], bias, scale, rule)
    return combine(streams, pre), gates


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
    if gates.shape[-1] > n:
        mixed = gates[..., n:].unflatten(-1, (n, n)) @ mixed
    return (mixed + gates[..., :n, None] * branch.unsqueeze(-2)).to(streams.dtype)
