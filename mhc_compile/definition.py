"""The function in plain PyTorch: the definition that every kernel is tested against, and its gate code generated from.

It is mHC (arXiv 2512.24880, equations 7 to 9) with DeepSeek-V4's epsilons and orientation.
Streams are ``[..., n, C]``. A read hands its write the *gates*: ``post``, then ``res`` row by row unless the mixing is
the identity. In single-pass mHC (arXiv 2609.19969) ``pre`` follows them, for the read after that write.
"""

import ast
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mhc_compile import mixings
from mhc_compile.gates.program import Program, evaluate
from mhc_compile.mixings import Mixing

EPS = 1e-6
MIXINGS = mixings.BUILT_IN

Blend = tuple[Tensor, Tensor]  # a factor and a shift


class Rule(NamedTuple):
    """How a mixer's projection becomes coefficients, and what else a compiled graph has folded into the step."""

    streams: int = 4
    mixing: str = "sinkhorn"
    iterations: int = 20
    single_pass: bool = False
    static: bool = False  # the logits are the bias alone
    key: str = ""  # in ``mixings.by_key``: a registered mixing, or all of a model's own function
    norm: str = ""  # "layer" or "rms": the read is normalised
    eps: float = 0.0  # of that norm
    affine: int = 0  # how many of its gain and its offset it has
    read_dtype: str = ""  # and the name of its result's dtype
    rectifies: bool = False  # each write starts with a ReLU of the streams, and has no blend
    compact: bool = False  # float32 streams are kept for the backward in bfloat16
    copies: bool = False  # a write's streams are n views of one tensor, so only the sum of their gradients counts

    @property
    def unfolded(self) -> "Rule":
        return Rule(self.streams, self.mixing, self.iterations, self.single_pass, self.static, self.key)

    def stream_dtype(self, base: torch.dtype) -> torch.dtype:
        """That of the streams, given that of what the backward keeps of them."""
        return torch.float32 if self.compact else base

    def read_as(self, streams: torch.dtype) -> torch.dtype:
        """The dtype of the read and its gradient."""
        return getattr(torch, self.read_dtype) if self.norm else streams

    @property
    def registered(self) -> Mixing | None:
        return found if self.key and isinstance(found := mixings.by_key[self.key], Mixing) else None

    @property
    def own(self) -> Program | None:
        """A model's own function. Its gates are whatever it hands on, and ``mixing`` speaks of the write before it."""
        return found if self.key and isinstance(found := mixings.by_key[self.key], Program) else None

    @property
    def logits(self) -> int:
        """Entries of a mixer's bias: pre, post, then those of the matrix."""
        if (registered := self.registered) is not None:
            return 2 * self.streams + registered.start.numel()
        return 2 * self.streams + (math.factorial(self.streams) if self.mixing == "permutations" else self.entries)

    @property
    def rows(self) -> int:
        """Those of a mixer's weight."""
        return own.size("raw") if (own := self.own) else 0 if self.static else self.logits

    @property
    def entries(self) -> int:
        """Those of ``res`` among the gates."""
        return 0 if self.mixing == "identity" else self.streams**2

    @property
    def gates(self) -> int:
        """Values per token that a write takes."""
        return self.streams * (1 + self.single_pass) + self.entries

    @property
    def next_gates(self) -> int:
        """Those that a read hands on."""
        return own.size("gates") if (own := self.own) else self.gates

    @property
    def statistics(self) -> int:
        """Those that the backward keeps: the projection and the mean square, or else the weights of the read."""
        return self.rows + 1 if self.rows else self.streams

    def shapes(self, width: int) -> tuple[tuple[int, ...], ...]:
        """Of a mixer's weight, bias and scale. Some may be empty."""
        bias, scale = (own.size("bias"), own.size("scale")) if (own := self.own) else (self.logits, 3 * bool(self.rows))
        return (self.rows, self.streams * width), (bias,), (scale,)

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


Round = Callable[[Tensor], Tensor]


def coefficient_dtype(streams: torch.dtype) -> torch.dtype:
    return torch.promote_types(streams, torch.float32)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The context in which these functions keep their dtypes. With autocast off it leaves no trace in a graph."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else contextlib.nullcontext()


def permutation_matrices(n: int) -> Tensor:
    """``[n!, n, n]``, in lexicographic order. Permutation ``p`` has its ones at ``[i, p[i]]``."""
    return torch.eye(n, device="cpu")[torch.tensor(list(itertools.permutations(range(n))), device="cpu")]


def _normalised(matrix: Tensor, axis: int) -> Tensor:
    return matrix / (matrix.sum(axis, keepdim=True) + EPS)


def sinkhorn_round(matrix: Tensor) -> Tensor:
    """Rows, then columns, of ``[n, n, ...]``."""
    return _normalised(_normalised(matrix, 1), 0)


def sinkhorn(logits: Tensor, rule: Rule, one_round: Round = sinkhorn_round) -> Tensor:
    """A softmax is the first round's step over the rows.

    The rounds have the tokens last, and vectorise along them. The matrix moves flat, or onnxruntime would move it back.
    """
    flat, square = (logits.softmax(-1) + EPS).flatten(-2), logits.shape[-2:]
    matrix = _normalised(flat.movedim(-1, 0).contiguous().unflatten(0, square), 0)
    for _ in range(rule.iterations - 1):
        matrix = one_round(matrix)
    return matrix.flatten(0, 1).movedim(0, -1).unflatten(-1, square)


def _matrix(logits: Tensor, rule: Rule, one_round: Round) -> Tensor:
    """``M``, whose transpose is ``res``."""
    if (registered := rule.registered) is not None:
        return registered.matrix(logits)
    if rule.mixing == "permutations":
        logits = logits.softmax(-1) @ permutation_matrices(rule.streams).flatten(1).to(logits)
    square = logits.unflatten(-1, (rule.streams, rule.streams))
    return sinkhorn(square, rule, one_round) if rule.mixing == "sinkhorn" else square


def static_mixer(bias: Tensor, rule: Rule, width: int) -> list[Tensor]:
    """With the weight and scale that it lacks as empty tensors."""
    weight, _, scale = rule.shapes(width)
    return [bias.new_empty(weight), bias, bias.new_empty(scale)]


def project(streams: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The raw projection ``[..., rows]``, and the streams' mean square ``[..., 1]``."""
    flat = streams.flatten(-2).to(coefficient_dtype(streams.dtype))
    return flat @ weight.to(flat.dtype).T, (flat * flat).mean(-1, keepdim=True)


def coefficients(
    raw: Tensor, mean_square: Tensor, bias: Tensor, scale: Tensor, rule: Rule, one_round: Round = sinkhorn_round
) -> tuple[Tensor, Tensor]:
    """``pre [..., n]`` and the gates. Without rows they are computed once, for all tokens."""
    n, tokens, bias, scale = rule.streams, raw.shape[:-1], bias.to(raw.dtype), scale.to(raw.dtype)
    if (own := rule.own) is not None:
        found = evaluate(own, {"raw": raw, "mean_square": mean_square, "bias": bias, "scale": scale})
        gates = found.get("gates", bias[:0])
        return found["pre"].expand(*tokens, n), (gates if rule.next_gates != 1 else gates[..., None]).expand(
            *tokens, -1
        )
    sizes = (n, n, rule.logits - 2 * n)
    pre, post, res = bias.split(sizes)
    if rule.rows:
        z = raw * torch.rsqrt(mean_square + EPS)
        parts = (z.tanh() if rule.mixing == "unconstrained" else z).split(sizes, -1)
        pre, post = parts[0] * scale[0] + pre, parts[1] * scale[1] + post
        res = parts[2] * scale[2] + res if rule.entries else res
    if rule.mixing != "unconstrained":
        pre, post = pre.sigmoid() + EPS, 2 * post.sigmoid()
    mixed = [_matrix(res, rule, one_round).mT.flatten(-2)] if rule.entries else []
    gates = torch.cat([post, *mixed, *[pre] * rule.single_pass], -1)
    return (pre, gates) if rule.rows else (pre.expand(*tokens, -1), gates.expand(*tokens, -1))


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


def normalise(hidden: Tensor, rule: Rule, *affine: Tensor) -> Tensor:
    """The rule's LayerNorm or RMSNorm, before its cast."""
    hidden = hidden.to(coefficient_dtype(hidden.dtype))
    hidden = hidden - hidden.mean(-1, keepdim=True) if rule.norm == "layer" else hidden
    hidden = hidden * torch.rsqrt((hidden * hidden).mean(-1, keepdim=True) + rule.eps)
    hidden = hidden * affine[0] if affine else hidden
    return hidden + affine[1] if affine[1:] else hidden


def read(
    streams: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    rule: Rule,
    used: Tensor | None = None,
    affine: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """The next branch's input ``u [..., C]`` and the gates of the next write."""
    pre, gates = coefficients(*project(streams, weight), bias, scale, rule)
    hidden = combine(streams, reading(pre, used, rule))
    return normalise(hidden, rule, *affine) if rule.norm else hidden, gates


def compact(streams: Tensor) -> Tensor:
    """In bfloat16: the first stream, then each other's difference from it.

    The gates' gradient rests on those differences, which may be far smaller than the streams' own rounding.
    """
    first = streams[..., :1, :]
    return torch.cat([first, streams[..., 1:, :] - first], -2).bfloat16()


def restored(kept: Tensor) -> Tensor:
    """The inverse of ``compact``, in float32."""
    first = kept[..., :1, :].float()
    return torch.cat([first, kept[..., 1:, :] + first], -2)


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
