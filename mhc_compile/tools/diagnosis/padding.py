"""Which tokens of a chain are padding."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile.errors import MHCError

NAMES = ("attention_mask", "decoder_attention_mask")


class Padding:
    """The masks of a call. An encoder's chains open before its decoder's."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], mask: Any) -> None:
        if mask is not None and not (isinstance(mask, Tensor) and mask.any()):
            raise MHCError(
                "mask must be a tensor with an entry for each token, which is 0 for padding and for no other."
            )
        named = dict(kwargs)
        with contextlib.suppress(ValueError):  # a built-in function has no signature
            named |= zip(inspect.signature(function).parameters, args, strict=False)
        self._given, self._is_used = mask, False
        self._masks = [item if isinstance(item, Tensor) and item.ndim == 2 else None for item in map(named.get, NAMES)]
        self._has_decoder = any(name.startswith("decoder_") and value is not None for name, value in named.items())
        self._opened = 0

    def of_next_chain(self, tokens: Sequence[int]) -> Tensor | None:
        """A flag for each of the tokens that counts, or None for all."""
        mask = self._masks[self._has_decoder and self._opened > 0] if self._given is None else self._given
        self._opened += 1
        if mask is None or not mask.any():
            return None
        if self._given is None and len(tokens) == 2 and mask.shape[0] == tokens[0]:
            mask = mask[:, -tokens[1] :]  # the others are in a cache
        mask = mask.T if mask.ndim == 2 and mask.shape != tuple(tokens) == mask.T.shape else mask
        if tuple(tokens) not in (mask.shape, (mask.numel(),)):
            return None
        self._is_used = True
        return mask.flatten().to("cpu", torch.bool)

    def require_used(self) -> None:
        if self._given is not None and not self._is_used:
            raise MHCError(f"No chain has tokens of the mask's shape, {list(self._given.shape)}. Give it the input's.")
