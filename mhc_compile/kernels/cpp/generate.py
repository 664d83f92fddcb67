"""Write a rule's programs as C++. Each step is an array of vectors, in which each lane is a token."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from mhc_compile.gates.program import POINTWISE, REDUCTIONS, Loop, Program, Step
from mhc_compile.kernels.programs import PARAMETERS, Programs

_SPELLINGS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))},
    **{name: f"FLAG({{}} {sign} {{}})" for name, sign in (("lt", "<"), ("le", "<="), ("eq", "=="))},
    **{name: f"by_library({name}f, {{}})" for name in ("sin", "cos", "erf", "expm1", "log1p")},
    "reciprocal": "1.0f / {}",
    "pow": "power({}, {})",
    "maximum": "maximum({}, {})",
    "sqrt": "square_root({})",
    "rsqrt": "1.0f / square_root({})",
    "exp": "exponential({})",
    "log": "logarithm({})",
    "sigmoid": "sigmoid({})",
    "tanh": "hyperbolic_tangent({})",
    "where": "where({} != 0.0f, {}, {})",
    "detach": "{}",
}
_INPUTS = ("raw", "mean_square", *PARAMETERS)
UNROLLED = 32  # elements of a step that may stay in registers. Larger steps are loops over scratch memory.


def source(found: Programs) -> tuple[str, list[int]]:
    """The functions of ``GateCode`` in coefficients.h, and how many vectors of scratch each needs."""
    forward, backward = _Function(), _Function()
    gradients = [f"d_{name}" for name in _INPUTS]
    texts = (
        forward.define("gates_forward", found.forward, _INPUTS, ("pre", "gates")),
        backward.define("gates_backward", found.backward, (*_INPUTS, "d_pre", "d_gates"), ("pre", *gradients)),
    )
    return "\n".join(['#include "functions.h"', *texts, ""]), [forward.scratch, backward.scratch]


def _literal(value: float) -> str:
    if abs(value) < np.finfo(np.float32).max:
        return f"{float(np.float32(value)).hex()}f"
    return '__builtin_nanf("")' if math.isnan(value) else f"({'-' * (value < 0)}__builtin_inff())"


def _offset(shape: Sequence[int], axes: Sequence[int]) -> str:
    """Into an array that has these axes of the loops around it."""
    sizes = [shape[axis] for axis in axes]
    return " + ".join(f"i{axis} * {math.prod(sizes[at + 1 :])}" for at, axis in enumerate(axes)) or "0"


class _Function:
    """An array is known by a format for its elements, such as ``v7[{}]``."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scratch = 0
        self._numbers = itertools.count()
        self._histories: dict[tuple[object, ...], str] = {}
        self._undone: dict[tuple[object, ...], list[str]] = {}
        self._keeps_history = False

    def define(self, name: str, program: Program, inputs: Sequence[str], outputs: Sequence[str]) -> str:
        self._keeps_history = any(step.op == "undo" for step in program.steps)
        arrays = {key: f"splat({key}[{{}}])" if key in PARAMETERS else f"{key}[{{}}]" for key in inputs}
        for key, array in self._inline(program, arrays).items():
            self._copy(f"{key}[{{}}]", array, program.size(key))
        arguments = [f"const {'float' if key in PARAMETERS else 'Vec'}* {key}" for key in inputs]
        arguments += [f"Vec* __restrict {key}" for key in (*outputs, "scratch")]
        head = f'extern "C" __attribute__((visibility("default"))) void {name}({", ".join(arguments)}) {{'
        return "\n  ".join([head, *self.lines]) + "\n}"

    def _array(self, size: int) -> str:
        name = f"v{next(self._numbers)}"
        if size <= UNROLLED:
            self.lines.append(f"Vec {name}[{size}];")
        else:
            self.lines.append(f"Vec* {name} = scratch + {self.scratch};")
            self.scratch += size
        return f"{name}[{{}}]"

    def _table(self, kind: str, values: Sequence[object]) -> str:
        name = f"t{next(self._numbers)}"
        self.lines.append(f"static constexpr {kind} {name}[] = {{{', '.join(map(str, values))}}};")
        return f"{name}[{{}}]"

    def _each(self, shape: Sequence[int], statement: str) -> None:
        unroll = f'_Pragma("GCC unroll {UNROLLED}") ' * (math.prod(shape) <= UNROLLED)
        heads = (f"{unroll}for (int i{axis} = 0; i{axis} < {size}; i{axis}++) " for axis, size in enumerate(shape))
        self.lines.append(f"{''.join(heads)}{statement};")

    def _copy(self, target: str, array: str, size: int, operator: str = "=") -> None:
        self._each([size], f"{target.format('i0')} {operator} {array.format('i0')}")

    def _inline(self, program: Program, inputs: Mapping[str, str]) -> dict[str, str]:
        arrays: list[str] = []
        for step in program.steps:
            given, sizes = (
                [arrays[item] for item in step.operands],
                [program.steps[item].size for item in step.operands],
            )
            if step.op == "input":
                arrays.append(inputs[step.data])
            elif step.op == "constant":
                values = [_literal(value) for value in step.data]
                arrays.append(f"splat({self._table('float', values) if step.shape else values[0]})")
            elif step.op == "take":
                arrays.append(self._take(step, given, sizes))
            elif step.op in POINTWISE:
                arrays.append(self._pointwise(step, given))
            elif step.op in REDUCTIONS:
                arrays.append(self._reduce(step, given[0], program.steps[step.operands[0]].shape))
            elif step.op == "loop":
                arrays.append(self._loop(step.data, given))
            else:
                arrays.append(self._undo(step.data.loop, step.data.gradient, given, sizes)[step.data.operand])
        return {name: arrays[index] for name, index in program.outputs}

    def _take(self, step: Step, given: Sequence[str], sizes: Sequence[int]) -> str:
        result, places, start = self._array(step.size), np.array(step.data), 0
        for array, size in zip(given, sizes, strict=True):
            (targets,) = np.nonzero((start <= places) & (places < start + size))
            to, source = (self._table("int", item.tolist()) for item in (targets, places[targets] - start))
            self._copy(result.format(to), array.format(source), len(targets))
            start += size
        return result

    def _pointwise(self, step: Step, given: Sequence[str]) -> str:
        result, own = self._array(step.size), _offset(step.shape, range(len(step.shape)))
        operands = (array.format(_offset(step.shape, axes)) for array, axes in zip(given, step.data, strict=True))
        self._each(step.shape, f"{result.format(own)} = {_SPELLINGS[step.op].format(*operands)}")
        return result

    def _reduce(self, step: Step, array: str, shape: Sequence[int]) -> str:
        result, axes = self._array(step.size), range(len(shape))
        total = result.format(_offset(shape, [axis for axis in axes if axis not in step.data]))
        item, later = array.format(_offset(shape, axes)), " || ".join(f"i{axis}" for axis in step.data)
        joined = _SPELLINGS["add" if step.op == "sum" else "maximum"].format(total, item)
        self._each(shape, f"{total} = {later} ? {joined} : {item}")
        return result

    @staticmethod
    def _of_round(state: str, shared: Sequence[str]) -> dict[str, str]:
        return {"state": state} | {f"shared{index}": array for index, array in enumerate(shared)}

    def _history(self, loop: Loop, given: Sequence[str]) -> str:
        """Runs the loop. The result gives the state before round number ``round``."""
        if (key := (loop, *given)) not in self._histories:
            size = loop.body.size("next")
            states = self._histories[key] = f"scratch[{self.scratch} + (round) * {size} + {{}}]"
            self.scratch += (loop.rounds + 1) * size
            self._copy(states.replace("round", "0"), given[0], size)
            self.lines.append(f"for (int round = 0; round < {loop.rounds}; round++) {{")
            following = self._inline(loop.body, self._of_round(states, given[1:]))["next"]
            self._copy(states.replace("round", "round + 1"), following, size)
            self.lines.append("}")
        return self._histories[key]

    def _loop(self, loop: Loop, given: Sequence[str]) -> str:
        if self._keeps_history:
            return self._history(loop, given).replace("round", str(loop.rounds))
        state = self._array(size := loop.body.size("next"))
        self._copy(state, given[0], size)
        self.lines.append(f"for (int round = 0; round < {loop.rounds}; round++) {{")
        self._copy(state, self._inline(loop.body, self._of_round(state, given[1:]))["next"], size)
        self.lines.append("}")
        return state

    def _undo(self, loop: Loop, gradient: Program, given: Sequence[str], sizes: Sequence[int]) -> list[str]:
        """The gradients of all the loop's operands."""
        if (key := (loop, *given)) not in self._undone:
            inputs = self._of_round(self._history(loop, given[:-1]), given[1:-1])
            totals = self._undone[key] = [self._array(size) for size in sizes[:-1]]
            for index, total in enumerate(totals):
                self._copy(total, "splat(0)" if index else given[-1], sizes[index])
            self.lines.append(f"for (int round = {loop.rounds - 1}; round >= 0; round--) {{")
            found = self._inline(gradient, inputs | {"d_next": totals[0]})
            for index, name in reversed(list(enumerate(inputs))):
                self._copy(totals[index], found[f"d_{name}"], sizes[index], "+=" if index else "=")
            self.lines.append("}")
        return self._undone[key]
