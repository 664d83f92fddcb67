"""The small GPT on a text, as the arguments of ``mhc_compile.compare``."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mhc_compile.errors import MHCError
from mhc_compile.lab.gpt import GPT
from mhc_compile.lab.text import batch

HEADS = 4
HELD_OUT = 10  # one part in ten, at the end of the text
VALIDATION_BATCHES = 32
LEARNING_RATE = 3e-3

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Sizes:
    layers: int = 4
    width: int = 64
    batch: int = 8
    context: int = 64

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if type(size) is not int or size < 1:
                raise MHCError(f"{name} must be a whole number, 1 or more, not {size!r}.")
        if self.width % HEADS:
            raise MHCError(f"The width must be a multiple of the {HEADS} attention heads, not {self.width}.")

    def build(self) -> GPT:
        return GPT(self.layers, self.width, HEADS, self.context)


def loss(model: Callable[[Tensor], Tensor], data: Batch) -> Tensor:
    """In nats per byte."""
    return functional.cross_entropy(model(data[0]).flatten(0, 1), data[1].flatten())


def split(tokens: Tensor, sizes: Sizes) -> tuple[Callable[[int], Iterator[Batch]], list[Batch]]:
    """Random batches of the training text for a seed, and batches of evenly spaced windows of the held-out text."""
    window = sizes.context + 1
    if len(tokens) < HELD_OUT * window:
        raise MHCError(
            f"The text is too short: it has {len(tokens)} bytes, and a context of {sizes.context} needs "
            f"{HELD_OUT * window}, since a tenth is held out. Give a longer text or a shorter --context."
        )
    held = tokens[-(len(tokens) // HELD_OUT) :]
    batches = min(VALIDATION_BATCHES, math.ceil(len(held) / (window * sizes.batch)))
    starts = torch.linspace(0, len(held) - window, batches * sizes.batch, dtype=torch.float64).long()
    windows = held[starts[:, None] + torch.arange(window)].long()
    parts = windows.unflatten(0, (sizes.batch, batches)).unbind(1)  # each batch samples the whole text
    validation = [(part[:, :-1].contiguous(), part[:, 1:].contiguous()) for part in parts]
    return functools.partial(_random_batches, tokens[: -len(held)], sizes), validation


def _random_batches(tokens: Tensor, sizes: Sizes, seed: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield batch(tokens, sizes.batch, sizes.context, generator)
