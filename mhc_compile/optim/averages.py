"""Telling the user about a copy of the weights, such as a moving average, that new mixers leave behind.

The copy is left alone, since it may as well be the plain reference that the model is compared with.
"""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat import heap, tensors
from mhc_compile.errors import MHCWarning

_SAMPLE = 64  # values compared of each tensor


def warn_of_copies(model: nn.Module, added: set[nn.Parameter]) -> None:
    weights = [item for item in model.parameters() if item not in added]
    if not added or not weights or not any(_copies(model, weights)):
        return
    gc.collect()  # the copy may be garbage
    if any(_copies(model, weights)):
        warnings.warn(
            f"This {type(model).__name__} has got mHC mixers, which an earlier copy of its weights lacks. If the copy "
            "is a moving average (EMA), it will not follow the model: call mhc_compile.prepare(model, args) before "
            "you make the copy. If it is meant to stay plain, ignore this.",
            MHCWarning,
            stacklevel=3,
        )


@contextlib.contextmanager
def copied_on_purpose() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* an earlier copy of its weights", MHCWarning)
        yield


def _copies(model: nn.Module, weights: Sequence[Tensor]) -> Iterator[bool]:
    """For each module of the model's class, and each list of as many tensors, whether it has the weights' values."""
    trained = [item for item in weights if item.requires_grad]
    kinds = {type(model), list, nn.ModuleList, nn.Sequential}
    everything = heap.of_types(kinds.__contains__)
    twins = [item for item in everything if type(item) is type(model) and item is not model]
    if twins:  # the layers of one stack may start as copies of each other
        stacks = (item for item in everything if type(item) in (nn.ModuleList, nn.Sequential))
        siblings = {id(item) for stack in stacks if any(item is model for item in stack) for item in stack}
        yield from (_is_copy(list(item.parameters()), weights) for item in twins if id(item) not in siblings)
    for item in everything:
        if type(item) is list and item and len(item) in (len(weights), len(trained)):
            yield _is_copy(item, weights if len(item) == len(weights) else trained)


def _is_copy(others: Sequence[Any], weights: Sequence[Tensor]) -> bool:
    return (
        len(others) == len(weights)
        and all(_is_dense(a) and _is_dense(b) and a.shape == b.shape for a, b in zip(others, weights, strict=True))
        and any(a.data_ptr() != b.data_ptr() for a, b in zip(others, weights, strict=True))
        and not _is_original(others, weights)
        and all(torch.equal(_sample(a), _sample(b).to(a)) for a, b in zip(others, weights, strict=True))
    )


def _is_original(others: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether the model is itself the copy: its weights were never written to, and the others were and still train."""
    written = any(item.requires_grad and tensors.version(item) for item in others)
    return written and not any(map(tensors.version, weights))


def _is_dense(item: Any) -> bool:
    return type(item) in (Tensor, nn.Parameter) and not item.is_meta and item.layout == torch.strided


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLE + 1]
