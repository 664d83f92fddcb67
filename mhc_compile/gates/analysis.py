"""What a program can be proved not to depend on, which spares the kernels some rows of the projection."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
import torch

from mhc_compile.gates.builder import Builder
from mhc_compile.gates.program import POINTWISE, Program, evaluate

_FIXED, _UNKNOWN = 0, -1
_SAMPLES = 32


def depends_on(program: Program, output: str, name: str) -> Collection[int]:
    """The places of an input that an output may depend on."""
    needed, places = {index for key, index in program.outputs if key == output}, set[int]()
    for index, step in reversed(list(enumerate(program.steps))):
        if index in needed and step.op == "input" and step.data == name:
            return range(step.size)
        start = 0
        for item in step.operands if index in needed else ():
            source = program.steps[item]
            if step.op == "take" and (source.op, source.data) == ("input", name):
                places.update(place - start for place in step.data if 0 <= place - start < source.size)
            else:
                needed.add(item)
            start += source.size
    return places


def ignores_shifts(program: Program, name: str, groups: Sequence[int]) -> bool:
    """Whether the outputs stay as they are if any number is added to all of a group, as a softmax's do.

    ``groups`` has a positive number for each place of the input that is in one, and 0 for the others. Each element gets
    a number for how it moves with its group, and elements with equal numbers move alike.
    """
    builder, slopes, named = Builder(), list[np.ndarray](), dict[Hashable, int]()
    elements = builder.replay(program, {key: builder.input(key, shape) for key, shape in program.inputs})

    def pointwise(op: str, *operands: int) -> int:
        own, identities = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        moving = [at for at, slope in enumerate(own) if slope != _FIXED]
        if not moving or _UNKNOWN in own:
            return _UNKNOWN if moving else _FIXED
        if op == "sub" and own[0] == own[1]:
            return _FIXED
        if len(moving) > 1:
            return _UNKNOWN
        if op in ("add", "detach") or (op, moving) == ("sub", [0]):
            return own[moving[0]]
        key = own[moving[0]], identities[-1 - moving[0]]
        return named.setdefault(key, max(groups) + 1 + len(named)) if op == "mul" else _UNKNOWN

    for step in program.steps:
        given = [slopes[index] for index in step.operands]
        if (step.op, step.data) == ("input", name):
            slope = np.array(groups)
        elif not any(item.any() for item in given):
            slope = np.full(step.shape, _FIXED)
        elif step.op == "take":
            slope = np.concatenate([item.ravel() for item in given])[list(step.data)]
        elif step.op in POINTWISE:
            identities = builder.spread(step, [elements[index] for index in step.operands])
            slope = np.vectorize(pointwise, [int], excluded={0})(step.op, *builder.spread(step, given), *identities)
        elif step.op in ("amax", "max"):
            slope = np.where(np.ptp(given[0], step.data) == 0, given[0].max(step.data), _UNKNOWN)
        else:
            return False
        slopes.append(slope.reshape(step.shape))
    return not any(slopes[index].any() for _, index in program.outputs) and _gradient_cancels(program, name, groups)


def _gradient_cancels(program: Program, name: str, groups: Sequence[int]) -> bool:
    """Whether each group's gradient sums to 0. A ``detach`` can break that, as in ``exp(x - x.detach().amax())``."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    inputs = {key: draw(_SAMPLES, *shape).abs().requires_grad_(key == name) for key, shape in program.inputs}
    terms = [(item * draw(*item.shape)).sum() for item in evaluate(program, inputs).values() if item.requires_grad]
    if not terms:
        return True
    (gradient,) = torch.autograd.grad(terms, inputs[name])
    sums = torch.stack([gradient[:, np.array(groups) == group].sum(1) for group in set(groups) - {0}])
    return bool(sums.abs().max() <= 1e-5 * gradient.abs().max())
