"""The user's data as a stream that a seed fixes, so that it can be played again for another run."""

import contextlib
import copy
import itertools
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from mhc_compile.errors import MHCError
from mhc_compile.tools.compare.settings import require


def seed_all(seed: int, *purpose: object) -> None:
    """Seed Python, NumPy and torch. Each purpose, such as one step's dropout, gets numbers of its own."""
    seed = zlib.crc32(repr((seed, *purpose)).encode()) if purpose else seed
    random.seed(seed)
    numpy.random.seed(seed)
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:  # where torch.manual_seed would format a traceback for each absent kind of device
        torch.default_generator.manual_seed(seed)


def check(name: str, data: Any) -> None:
    if isinstance(data, Iterator):
        raise MHCError(
            f"{name} is an iterator, which can be read only once, and every run needs it from the start. "
            "Give a list, a DataLoader, or a function from a seed to a new iterator."
        )
    valid = (isinstance(data, Iterable) or callable(data)) and not isinstance(data, Tensor | Mapping | str | bytes)
    require(name, type(data).__name__, valid, "a list or a DataLoader of batches")


def one_pass(name: str, data: Any, seed: int, shuffle: bool = False) -> Iterator[Any]:
    """The batches once. What the data draw at random does not depend on what the models drew in between."""
    seed_all(seed, name)
    with _own_generators(data, seed):
        if isinstance(data, Sequence) and shuffle:
            batches: Iterable[Any] = map(data.__getitem__, random.sample(range(len(data)), len(data)))
        else:
            batches = data if isinstance(data, Iterable) else data(seed)
        count = 0
        for count, batch in enumerate(batches, 1):
            yield batch
            seed_all(seed, name, count)
    if not count:
        raise MHCError(f"{name} has no batches.")


def endless(data: Any, seed: int) -> Iterator[Any]:
    """The training batches, in a new order on each pass."""
    for epoch in itertools.count():
        yield from one_pass("training", data, zlib.crc32(b"%d %d" % (seed, epoch)) if epoch else seed, shuffle=True)


@contextlib.contextmanager
def _own_generators(data: Any, seed: int) -> Iterator[None]:
    """A DataLoader or its sampler may shuffle with a generator that ``seed_all`` does not reach."""
    holders = data, getattr(data, "sampler", None), getattr(getattr(data, "batch_sampler", None), "sampler", None)
    found = [getattr(holder, "generator", None) for holder in holders]
    states = [(generator, generator.get_state()) for generator in found if isinstance(generator, torch.Generator)]
    for generator, _ in states:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    """New containers around changed contents. Torch's pytrees know neither dataclasses nor tokenizers' batches."""
    if isinstance(item, MutableMapping):
        new = copy.copy(item)
        new.update({key: _mapped(value, change) for key, value in item.items()})
        return new
    if isinstance(item, list | tuple):
        return getattr(item, "_make", type(item))(_mapped(value, change) for value in item)
    if is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for part in fields(item):
            object.__setattr__(record, part.name, _mapped(getattr(item, part.name), change))
        return record
    return change(item)


def private(batch: Any, device: torch.device) -> Any:
    """A copy on the device, since a loss may edit its batch, as ``batch.pop("labels")`` does."""

    def move(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.to(device, copy=True)
        return copy.copy(item).to(device) if hasattr(item, "to") else copy.copy(item)

    return _mapped(batch, move)


def checksum(items: Iterable[Any]) -> int:
    """Of the tensors, arrays, text and numbers within."""
    total = 0

    def add(item: Any) -> None:
        nonlocal total
        if isinstance(item, Tensor) and item.layout == torch.strided and not item.is_nested:
            item = item.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        if isinstance(item, numpy.ndarray) and not item.dtype.hasobject:
            total = zlib.crc32(item.tobytes(), total)
        elif isinstance(item, str | bytes | int | float):
            total = zlib.crc32(repr(item).encode(), total)

    for item in items:
        _mapped(item, add)
    return total
