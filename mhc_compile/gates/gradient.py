"""A program's gradient, as another program. It follows autograd, at ties and kinks too."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mhc_compile.gates.builder import MOST_ELEMENTS, Builder, Elements
from mhc_compile.gates.program import POINTWISE, Program, Step, Undo


class _Value:
    """Elements with Python's operators."""

    def __init__(self, builder: Builder, elements: Elements) -> None:
        self.builder, self.elements = builder, elements

    def __call__(self, op: str, *others: Any) -> "_Value":
        operands = (item.elements if isinstance(item, _Value) else item for item in (self, *others))
        return _Value(self.builder, self.builder.apply(op, *operands))

    def __add__(self, other: Any) -> "_Value":
        return self("add", other)

    def __sub__(self, other: Any) -> "_Value":
        return self("sub", other)

    def __mul__(self, other: Any) -> "_Value":
        return self("mul", other)

    def reduced(self, op: str, axes: Sequence[int]) -> "_Value":
        return _Value(self.builder, self.builder.reduce(op, self.elements, axes))


def _share(one: _Value, other: _Value) -> _Value:
    return other("lt", one) + one("eq", other) * 0.5


# For each operand, from the result's gradient g, the result y and the operands. None where it has no gradient.
_RULES: dict[str, Any] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, g * -1),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "reciprocal": lambda g, y, x: (g * y * y * -1,),
    "pow": lambda g, y, x, power: (g * power * x("pow", power - 1), x("eq", 0)("where", 0, g * y * x("log"))),
    "maximum": lambda g, y, a, b: (g * _share(a, b), g * _share(b, a)),
    "sqrt": lambda g, y, x: (g * y("reciprocal") * 0.5,),
    "rsqrt": lambda g, y, x: (g * y * y * y * -0.5,),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g * x("reciprocal"),),
    "log1p": lambda g, y, x: (g * (x + 1)("reciprocal"),),
    "sigmoid": lambda g, y, x: (g * (y - y * y),),
    "tanh": lambda g, y, x: (g - g * y * y,),
    "sin": lambda g, y, x: (g * x("cos"),),
    "cos": lambda g, y, x: (g * x("sin") * -1,),
    "erf": lambda g, y, x: (g * (x * x * -1)("exp") * (2 / math.sqrt(math.pi)),),
    "where": lambda g, y, condition, yes, no: (None, condition("where", g, 0), condition("where", 0, g)),
    **dict.fromkeys(("lt", "le", "eq", "detach"), lambda g, y, *operands: [None] * len(operands)),
}


def pull_back(
    builder: Builder, program: Program, inputs: Mapping[str, Elements], seeds: Mapping[str, Elements]
) -> tuple[dict[str, Elements], dict[str, Elements]]:
    """The program's outputs, and its inputs' gradients. ``seeds`` are those of some outputs."""
    values = builder.replay(program, inputs)
    found = [np.broadcast_to(builder.zero, step.shape) for step in program.steps]
    for name, index in program.outputs:
        if name in seeds:
            found[index] = builder.apply("add", found[index], seeds[name].reshape(found[index].shape))
    gradients = {name: np.broadcast_to(builder.zero, shape) for name, shape in program.inputs}
    for index, step in reversed(list(enumerate(program.steps))):
        if step.op == "constant" or (found[index] == builder.zero).all():
            continue
        if step.op == "input":
            gradients[step.data] = found[index].reshape(gradients[step.data].shape)
            continue
        parts = _of_operands(builder, step, found[index], values[index], [values[item] for item in step.operands])
        for item, part in zip(step.operands, parts, strict=True):
            if part is not None and program.steps[item].op != "constant":
                found[item] = builder.apply("add", found[item], part.reshape(found[item].shape))
    return {name: values[index] for name, index in program.outputs}, gradients


def _of_operands(
    builder: Builder, step: Step, seed: Elements, result: Elements, operands: list[Elements]
) -> Sequence[Elements | None]:
    value = functools.partial(_Value, builder)
    if step.op in POINTWISE:
        parts = _RULES[step.op](*map(value, (seed, result, *builder.spread(step, operands))))
        lacking = ([axis for axis in range(len(step.shape)) if axis not in axes] for axes in step.data)
        return [part and part.reduced("sum", axes).elements for part, axes in zip(parts, lacking, strict=True)]
    if step.op == "take":
        return _put_back(builder, step, seed, [item.size for item in operands])
    if step.op == "loop":
        indices = (*map(builder.whole, operands), builder.whole(seed))
        undos = (Undo(step.data, _of_round(step.data.body), at) for at in range(len(operands)))
        steps = (Step("undo", item.shape, indices, undo) for item, undo in zip(operands, undos, strict=True))
        return [builder.elements(builder.add_step(item)) for item in steps]
    (source,), axes = operands, step.data
    shared = np.broadcast_to(np.expand_dims(seed, axes), source.shape)
    if step.op == "sum":
        return [shared]
    largest = value(source)("eq", np.expand_dims(result, axes))
    if step.op == "max":
        rank = value(builder.constant(-np.indices(source.shape)[axes[0]]))
        return [(rank("eq", largest("where", rank, -math.inf).reduced("amax", axes)) * shared).elements]
    return [(largest * (largest.reduced("sum", axes)("reciprocal") * shared)).elements]


def _put_back(builder: Builder, step: Step, seed: Elements, sizes: list[int]) -> list[Elements]:
    """An element that was taken several times gets the sum."""
    taken: list[list[int]] = [[] for _ in range(sum(sizes))]
    for place, element in zip(step.data, seed.ravel().tolist(), strict=True):
        taken[place].append(element)
    gradients = []
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        table = np.array(list(itertools.zip_longest(*taken[end - size : end], fillvalue=int(builder.zero))))
        parts = (
            builder.reduce("sum", part, [0])
            for part in np.array_split(table, -(-table.size * 2 // MOST_ELEMENTS))
            if part.size
        )
        gradients.append(functools.reduce(functools.partial(builder.apply, "add"), parts))
    return gradients


@functools.lru_cache(maxsize=64)
def _of_round(body: Program) -> Program:
    """From a round's inputs and ``d_next``, to the gradient of each input."""
    builder = Builder(in_memory=False)
    inputs = {name: builder.input(name, shape) for name, shape in body.inputs}
    gradients = pull_back(builder, body, inputs, {"next": builder.input("d_next", body.shapes["next"])})[1]
    return builder.finish({f"d_{name}": item for name, item in gradients.items()})
