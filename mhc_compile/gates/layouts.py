"""Where the tokens lie in a tensor. An axis may hold tokens, a token's own elements, or both, as after a flatten."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mhc_compile.gates.program import Unsupported

MIXES_TOKENS = "an op that mixes or reorders tokens"


class Factor(NamedTuple):
    size: int
    is_token: bool


Factors = tuple[Factor, ...]  # the outermost first


def merged(factors: Iterable[Factor]) -> Factors:
    groups = itertools.groupby((item for item in factors if item.size != 1), lambda item: item.is_token)
    return tuple(Factor(math.prod(item.size for item in group), is_token) for is_token, group in groups)


def by_axis(factors: Iterable[Factor], shape: Sequence[int]) -> tuple[Factors, ...]:
    """The factors of each axis of a tensor of this shape."""
    left, axes = list(merged(factors)), []
    for size in shape:
        axis = []
        while size != 1:
            common = min(size, left[0].size) if left and size else 0
            if not common or size % common or left[0].size % common:
                raise Unsupported(MIXES_TOKENS)
            axis.append(left[0]._replace(size=common))
            size, left = size // common, list(merged([left[0]._replace(size=left[0].size // common), *left[1:]]))
        axes.append(tuple(axis))
    if left:
        raise Unsupported(MIXES_TOKENS)
    return tuple(axes)


def own_size(factors: Iterable[Factor]) -> int:
    return math.prod(size for size, is_token in factors if not is_token)


def has_tokens(factors: Iterable[Factor]) -> bool:
    return any(item.is_token for item in factors)


def for_one_token(elements: np.ndarray, axis: int, factors: Factors) -> np.ndarray:
    """Elements that are the same for every token along an axis, without those repeats."""
    before, after = elements.shape[:axis], elements.shape[axis + 1 :]
    apart = elements.reshape(*before, *(size for size, _ in factors), *after)
    first = apart[(slice(None),) * axis + tuple(slice(1 if is_token else None) for _, is_token in factors)]
    if not (apart == first).all():
        raise Unsupported("a tensor that differs from token to token")
    return first.reshape(*before, own_size(factors), *after)
