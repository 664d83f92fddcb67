"""A small function of one token, as a list of steps on small tensors, and running it in PyTorch.

    0 input logits [4]      1 amax 0 []      2 sub 0 1 [4]      3 exp 2 [4]

No step has an axis of size 1, nor one for the tokens. ``data`` holds, by ``op``:

    input       its name
    constant    its values
    take        for each element, its place in the operands laid end to end. Every view, split and join is one.
    pointwise   for each operand, the step's axes that it has
    reductions  the operand's axes that go
    loop        a ``Loop``. The operands are the first state, then what all rounds share.
    undo        an ``Undo``. The operands are those of its loop, then the gradient of the last state.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]

# A comparison gives 0 or 1.
POINTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "reciprocal", "pow", "maximum", "sqrt", "rsqrt")},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "sin", "cos", "erf")},
    "lt": lambda a, b: (a < b).to(a.dtype),
    "le": lambda a, b: (a <= b).to(a.dtype),
    "eq": lambda a, b: (a == b).to(a.dtype),
    "where": lambda condition, yes, no: torch.where(condition != 0, yes, no),
    "detach": Tensor.detach,
}
# Among equal values amax shares its gradient, and max gives it to the first.
REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "sum": torch.sum,
    "amax": torch.amax,
    "max": lambda values, axes: values.max(axes[0]).values,
}


class Unsupported(Exception):
    """The generator lacks something. The argument names it, as a phrase that follows "it uses"."""


class Step(NamedTuple):
    op: str
    shape: Shape
    operands: tuple[int, ...] = ()
    data: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Program:
    """An input or output without elements is left out."""

    inputs: tuple[tuple[str, Shape], ...]
    steps: tuple[Step, ...]
    outputs: tuple[tuple[str, int], ...]

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]

    def __hash__(self) -> int:
        return hash(self.digest)

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        return dict(self.inputs) | {name: self.steps[index].shape for name, index in self.outputs}

    def size(self, name: str) -> int:
        return math.prod(self.shapes.get(name, (0,)))


class Loop(NamedTuple):
    body: Program  # from the inputs "state", "shared0" and so on, to the output "next"
    rounds: int


class Undo(NamedTuple):
    """The gradient of one of a loop's operands."""

    loop: Loop
    gradient: Program  # of the body
    operand: int


def evaluate(program: Program, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor has its step's axes last. Those before are the tokens', and are broadcast."""
    like, values = next(iter(inputs.values())), list[Tensor]()
    for op, shape, operands, data in program.steps:
        given = [values[index] for index in operands]
        if op == "input":
            value = inputs[data].squeeze(-1) if program.shapes[data] == (1,) else inputs[data]
        elif op == "constant":
            value = like.new_tensor(data).view(shape) if shape else like.new_full((), data[0])
        elif op == "take":
            value = _take(given, [program.steps[index] for index in operands], data, shape)
        elif op == "loop":
            value, shared = given[0], {f"shared{index}": item for index, item in enumerate(given[1:])}
            for _ in range(data.rounds):
                value = evaluate(data.body, {"state": value, **shared})["next"]
        elif op in REDUCTIONS:
            value = REDUCTIONS[op](given[0], [axis - len(shape) - len(data) for axis in data])
        else:
            spreads = ([slice(None) if axis in axes else None for axis in range(len(shape))] for axes in data)
            value = POINTWISE[op](*(item[(..., *spread)] for item, spread in zip(given, spreads, strict=True)))
        values.append(value)
    return {name: values[index] for name, index in program.outputs}


def _take(given: list[Tensor], sources: list[Step], places: tuple[int, ...], shape: Shape) -> Tensor:
    leading = [item.shape[: item.ndim - len(step.shape)] for item, step in zip(given, sources, strict=True)]
    tokens = max(leading, key=len)
    flat = [
        item.reshape(*own, step.size).expand(*tokens, -1)
        for item, own, step in zip(given, leading, sources, strict=True)
    ]
    joined, start = torch.cat(flat, -1) if len(flat) > 1 else flat[0], places[0]
    is_slice = places == tuple(range(start, start + len(places)))
    return (joined[..., start : start + len(places)] if is_slice else joined[..., list(places)]).reshape(
        (*tokens, *shape)
    )
