"""ATen ops in terms of those that a program has. Torch's own decompositions serve for the ones that are not here.

One that returns ``NotImplemented`` leaves this form of the op to the program's own step of that name.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile.gates.program import Unsupported


def _numbers(mask: Any) -> Any:
    return mask.float() if isinstance(mask, Tensor) else mask


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    """One reciprocal serves a whole row or column."""
    if rounding_mode is not None:
        raise Unsupported("div")
    return a * (b.float().reciprocal() if isinstance(b, Tensor) else 1 / b)


def _shifted(x: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
    largest = x.detach().amax(dim, keepdim=True)
    return x - largest, largest


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    powers = _shifted(x, dim)[0].exp()
    return powers / powers.sum(dim, keepdim=True)


def _log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    shifted = _shifted(x, dim)[0]
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    shifted, largest = _shifted(x, dim)
    total = shifted.exp().sum(list(dim), keepdim=True).log() + largest
    return total if keepdim else total.squeeze(list(dim))


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim)
    return total / (x.numel() // total.numel())


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if order in (1, math.inf):
        return x.abs().sum(dim, keepdim) if order == 1 else x.abs().amax(dim or (), keepdim)
    if order != 2:
        raise Unsupported("norm")
    squares = (x * x).sum(dim, keepdim)
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())  # its gradient at 0 is 0


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def _cumsum(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    earlier = torch.ones(x.shape[dim], x.shape[dim], dtype=torch.bool).triu()
    return torch.where(earlier, x.movedim(dim, -1).unsqueeze(-1), 0).sum(-2).movedim(-1, dim)


def _transpose(x: Tensor, one: int, other: int) -> Tensor:
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    return x.permute(order)


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    x = x[(None,) * (len(counts) - x.ndim)]
    for dim, count in enumerate(counts):
        x = torch.cat([x] * count, dim) if count > 1 else x
    return x


def _pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    for dim, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        if min(before, after) < 0:
            raise Unsupported("pad")
        sides = [
            torch.full([*x.shape[:-dim], size, *x.shape[x.ndim - dim + 1 :]], float(value)) for size in (before, after)
        ]
        x = torch.cat([sides[0], x, sides[1]], -dim) if before or after else x
    return x


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    lead = next(at for at, index in enumerate(indices) if index is not None)
    own = x.shape[lead:]
    if accumulate or any(index is None for index in indices[lead:]):
        raise Unsupported("index_put")
    sources = torch.arange(math.prod(own))
    places = sources.view(own)[tuple(indices[lead:])]
    sources = sources.index_put((places.flatten(),), len(sources) + torch.arange(places.numel()))
    values = values.expand(*x.shape[:lead], *places.shape)
    return torch.cat([x.flatten(lead), values.flatten(lead)], -1)[..., sources].view(x.shape)


def _filled(shape: Sequence[int], value: float, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(shape, value, dtype=dtype or torch.float32)


def _power(x: Any, power: Any) -> Any:
    """The usual powers need no logarithm."""
    if not isinstance(x, Tensor) or isinstance(power, Tensor):
        return NotImplemented
    if power in (0.5, -0.5):
        return x.sqrt() if power > 0 else x.rsqrt()
    if power not in range(-8, 9):
        return NotImplemented
    product = functools.reduce(torch.mul, [x] * abs(int(power))) if power else torch.ones_like(x)
    return product if power >= 0 else product.reciprocal()


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: NotImplemented if alpha == 1 else a + b * alpha,
    "sub": lambda a, b, alpha=1: NotImplemented if alpha == 1 else a - b * alpha,
    "rsub": lambda a, b, alpha=1: a * -alpha + b,
    "neg": lambda x: x * -1,
    "div": _divide,
    "pow": _power,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "abs": lambda x: x * x.sign(),
    "sign": lambda x: (x > 0).float() - (x < 0).float(),
    "relu": lambda x: torch.where(x <= 0, 0, x),
    "minimum": lambda a, b: -torch.maximum(-a, -b),
    "amin": lambda x, *axes: -(-x).amax(*axes),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "gt": lambda a, b: a * -1 < _numbers(b) * -1,
    "ge": lambda a, b: a * -1 <= _numbers(b) * -1,
    "ne": lambda a, b: (a == b).float() == 0,
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda a: a.float() == 0),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: (_numbers(a) * _numbers(b)).bool()),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: ~(~a.bool() & ~b.bool())),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "cumsum": _cumsum,
    **dict.fromkeys(("mm", "bmm"), _product),
    "mv": lambda a, b: (a * b).sum(-1),
    "addmm": lambda x, a, b, beta=1, alpha=1: x * beta + _product(a, b) * alpha,
    "transpose": _transpose,
    "t": lambda x: x.permute(list(range(x.ndim))[::-1]),
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "copy": lambda x, source, *_: source.to(x.dtype).expand(x.shape),
    "fill": lambda x, value: value.expand(x.shape) if isinstance(value, Tensor) else _filled(x.shape, value),
    "select_scatter": lambda x, part, dim, at: x.slice_scatter(part.unsqueeze(dim), dim, at, at + 1 or None),
    "index_put": _index_put,
    "zeros_like": lambda x, **options: _filled(x.shape, 0, **options),
    "ones_like": lambda x, **options: _filled(x.shape, 1, **options),
    "full_like": lambda x, value, **options: _filled(x.shape, value, **options),
    "new_zeros": lambda x, shape, **options: _filled(shape, 0, **options),
    "new_ones": lambda x, shape, **options: _filled(shape, 1, **options),
    "new_full": lambda x, shape, value, **options: _filled(shape, value, **options),
}
