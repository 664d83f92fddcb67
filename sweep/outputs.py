"""Runs a model, and measures how far two results are apart."""

import dataclasses
import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def seed(value: int = 0) -> None:
    """SpecAugment draws from numpy, and some LayerDrops from Python."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)


def floats(value: Any, path: str = "output") -> Tensors:
    """Every floating tensor in a nested result, by its path."""
    if isinstance(value, Tensor):
        return {path: value} if value.is_floating_point() and value.numel() else {}
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = vars(value).items()
    else:
        items = enumerate(value) if isinstance(value, list | tuple) else ()
    return {name: tensor for key, item in items for name, tensor in floats(item, f"{path}.{key}").items()}


def run(model: Callable, inputs: dict[str, Any]) -> Tensors:
    """A seeded call, on copies of the inputs since some models edit them."""
    seed()
    return floats(model(**{name: v.clone() if isinstance(v, Tensor) else v for name, v in inputs.items()}))


def ordinary(tensor: Tensor) -> Tensor:
    """The tensor with 0 for its masked entries, which are infinite or near the dtype's limit."""
    return torch.where(tensor.abs() < 1e30, tensor, 0)


def distances(actual: Tensors, expected: Tensors, floor: float = 1e-6) -> dict[str, float]:
    """Each tensor's largest error, as a share of its largest value or of `floor`."""
    errors = dict.fromkeys(actual.keys() ^ expected.keys(), math.inf)
    for name in actual.keys() & expected.keys():
        a, b = actual[name].detach(), expected[name].detach()
        if a.shape != b.shape:
            errors[name] = math.inf
        elif torch.equal(a, b):
            errors[name] = 0.0
        else:
            error = torch.where(a == b, 0, a - b).abs().max().nan_to_num(math.inf, math.inf)
            errors[name] = error.item() / max(floor, ordinary(b).abs().max().item())
    return errors
