"""Write a rule's programs as Triton functions. Each step is a tensor ``[tokens, *shape]``, padded to powers of two.

The padding may hold anything. Reductions and stores mask it, and nothing else reads it.
"""

import functools
import hashlib
import itertools
import linecache
import math
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mhc_compile.definition import Rule
from mhc_compile.gates.program import POINTWISE, REDUCTIONS, Loop, Program, Shape, Step
from mhc_compile.kernels import programs
from mhc_compile.kernels.triton.tiles import ceil_div, padded

_SPELLINGS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))},
    **{name: f"({{}} {sign} {{}}).to(tl.float32)" for name, sign in (("lt", "<"), ("le", "<="), ("eq", "=="))},
    **{name: f"tl.{name}({{}})" for name in ("sqrt", "rsqrt", "exp", "log", "sigmoid", "sin", "cos", "erf")},
    **{name: f"{name}({{}})" for name in ("log1p", "expm1", "tanh")},
    "reciprocal": "1.0 / {}",
    "pow": "power({0} + tl.zeros_like({own}), {1} + tl.zeros_like({own}))",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "where": "tl.where({} != 0, {}, {})",
    "detach": "{}",
}
_HEAD = """import triton
import triton.language as tl
from mhc_compile.kernels.triton.gate_helpers import expm1, fetch, log1p, power, tanh
"""
_INPUTS = ("raw", "mean_square", *programs.PARAMETERS)
_SUMMED = tuple(f"d_{name}" for name in programs.PARAMETERS)  # over a program's tokens
KEPT_ROUNDS = 10  # of a loop whose states the backward holds in registers at once


class GateCode(NamedTuple):
    """Each function takes the constants, a block of zeros with one for each token, its sources, then its targets."""

    pre: Any  # from raw, mean_square, bias and scale. It returns [tokens, n padded].
    forward: Any  # from those, to gates
    backward: Any  # from those, d_pre and d_gates, to pre, d_raw, d_mean_square, d_bias and d_scale
    constants: tuple[float, ...]
    largest: int  # the padded size of its largest step


@functools.cache
def of(rule: Rule) -> GateCode:
    found, module = programs.of(rule), _Module()
    module.define("pre", found.pre, _INPUTS, None)
    module.define("forward", found.forward, _INPUTS, ["gates"])
    gradients = [f"d_{name}" for name in _INPUTS]
    module.define("backward", found.backward, [*_INPUTS, "d_pre", "d_gates"], ["pre", *gradients])
    loaded = _load("\n\n".join([_HEAD, *module.functions.values()]))
    return GateCode(loaded.pre, loaded.forward, loaded.backward, (*module.constants, 0.0), module.largest)


@functools.cache
def constants(rule: Rule, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(of(rule).constants, dtype=torch.float32, device=device)


@functools.cache
def _load(source: str) -> Any:
    """Triton reads a function's source, which it finds in linecache."""
    name = f"mhc_gates_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = file = f"<{name}>.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), vars(module))
    return module


def _padded(shape: Shape) -> list[int]:
    return [padded(size) for size in shape]


def _spread(name: str, rank: int, axes: Sequence[int], leading: str = ":") -> str:
    """A tensor that has these axes of a shape, ready to broadcast against that."""
    if len(axes) == rank and leading == ":":
        return name
    return f"{name}[{', '.join([leading, *(':' if axis in axes else 'None' for axis in range(rank))])}]"


def _coordinate(shape: Shape, axis: int) -> str:
    return _spread(f"tl.arange(0, {padded(shape[axis])})", len(shape), [axis], "None")


def _real(shape: Shape, axes: Sequence[int] | None = None) -> list[str]:
    """The conditions that an element is no padding."""
    ragged = (axis for axis in axes or range(len(shape)) if padded(shape[axis]) != shape[axis])
    return [f"({_coordinate(shape, axis)} < {shape[axis]})" for axis in ragged]


def _literal(value: float) -> str:
    return f"({value!r})" if math.isfinite(value) else f'float("{value}")'


class _Module:
    def __init__(self) -> None:
        self.functions: dict[str, str] = {}
        self.constants: list[float] = []
        self.largest = 1

    def define(self, name: str, program: Program, sources: Sequence[str], targets: Sequence[str] | None) -> None:
        """Without ``targets`` it returns its one output."""
        function, outputs = _Function(self, program, dict.fromkeys(sources)), dict(program.outputs)
        if targets is None:
            function.lines.append(f"return {function.value(*outputs.values())}")
        for target in targets or ():
            if target in outputs:
                function.store(target, outputs[target])
        self._add(name, [*sources, *(f"to_{target}" for target in targets or ())], function)

    def of_round(self, program: Program) -> str:
        """A function of values in registers. It returns its outputs as a tuple."""
        if (name := f"round_{program.digest}") not in self.functions:
            function = _Function(self, program, {key: key for key, _ in program.inputs})
            results = [function.value(index) for _, index in program.outputs]
            function.lines.append(f"return ({', '.join(results)},)")
            self._add(name, [key for key, _ in program.inputs], function)
        return name

    def _add(self, name: str, arguments: Sequence[str], function: "_Function") -> None:
        head = f"@triton.jit\ndef {name}({', '.join(['constants', 'zero', *arguments])}):"
        self.functions[name] = "\n    ".join([head, *(function.lines or ["pass"])]) + "\n"

    def table(self, values: np.ndarray) -> str:
        """An array as a tensor without a token axis. The padding is -1."""
        full = np.pad(values, [(0, padded(size) - size) for size in values.shape], constant_values=-1)
        start, strides = len(self.constants), np.array(full.strides) // full.itemsize
        self.constants += full.ravel().tolist()
        terms = (f"{_coordinate(values.shape, axis)} * {stride}" for axis, stride in enumerate(strides))
        return f"tl.load(constants + ({' + '.join([str(start), *terms])}))"

    def index(self, places: np.ndarray) -> tuple[str, list[str]]:
        """Whole numbers for the elements of a step, and the conditions that they count. Negative ones do not."""
        first, shape = int(places.flat[0]), places.shape
        strides = [int(np.take(places, 1, axis).flat[0]) - first for axis in range(places.ndim)]
        if (places >= 0).all() and (places == first + np.tensordot(strides, np.indices(shape), 1)).all():
            terms = (f"{_coordinate(shape, axis)} * {stride}" for axis, stride in enumerate(strides))
            return f"({' + '.join([str(first), *terms])})", _real(shape)
        return (table := f"{self.table(np.ascontiguousarray(places))}.to(tl.int32)"), [f"({table} >= 0)"]


class _Function:
    """Steps are written as they are first needed. ``inputs`` has the name of each one in registers, or else None."""

    def __init__(self, module: _Module, program: Program, inputs: Mapping[str, str | None]) -> None:
        self.module, self.steps, self.inputs = module, program.steps, inputs
        self.lines: list[str] = []
        self._values: dict[int, str] = {}
        self._numbers = itertools.count()
        self._undone: dict[tuple[Any, ...], list[str]] = {}
        self._loaded: dict[tuple[int, int], str] = {}  # by the input and the step that takes from it
        for index, step in enumerate(self.steps):
            if step.op == "input" and inputs[step.data] is None:
                self._fetch(index, program)

    def _let(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{next(self._numbers)}')} = {expression}")
        return name

    def _parts(self, step: Step) -> list[tuple[int, np.ndarray]]:
        """For each operand of a take: the places in it that the step's elements have, or -1."""
        places, start, parts = np.array(step.data).reshape(step.shape), 0, []
        for item in step.operands:
            size = self.steps[item].size
            parts.append((item, np.where((start <= places) & (places < start + size), places - start, -1)))
            start += size
        return parts

    def _fetch(self, source: int, program: Program) -> None:
        """Load an input in each arrangement that is used."""
        users = {index: step for index, step in enumerate(self.steps) if source in step.operands}
        blocks = {index: dict(self._parts(step))[source] for index, step in users.items() if step.op == "take"}
        if len(blocks) < len(users) or source in dict(program.outputs).values():
            blocks[source] = np.arange(self.steps[source].size).reshape(self.steps[source].shape)
        name, offsets, masks = self.steps[source].data, [], []
        for places in blocks.values():
            index, conditions = self.module.index(places)
            offsets.append(f"{_spread(f'{name}[1]', places.ndim, [])} + {index}")
            masks.append(" & ".join([_spread(f"{name}[2]", places.ndim, []), *conditions]))
        loaded = self._let(f"fetch({name}, ({', '.join(offsets)},), ({', '.join(masks)},))")
        self._loaded |= {(source, user): f"{loaded}[{at}]" for at, user in enumerate(blocks)}

    def value(self, wanted: int) -> str:
        pending = [wanted]
        for index in pending:
            operands = (item for item in self.steps[index].operands if (item, index) not in self._loaded)
            pending += [item for item in operands if item not in self._values and item not in pending]
        for index in sorted(set(pending) - self._values.keys()):
            self.module.largest = max(self.module.largest, math.prod(_padded(self.steps[index].shape)))
            self._values[index] = self._write(index, self.steps[index])
        return self._values[wanted]

    def _tensor(self, index: int) -> str:
        """Also for a constant, which is otherwise a literal."""
        step = self.steps[index]
        return f"({self.value(index)} + {self._zeros(())})" if step[:2] == ("constant", ()) else self.value(index)

    @staticmethod
    def _zeros(shape: Shape) -> str:
        return f"tl.zeros((zero.shape[0], {', '.join(map(str, _padded(shape)))}), tl.float32)"

    def _write(self, index: int, step: Step) -> str:
        rank = len(step.shape)
        if step.op == "input":
            return self.inputs[step.data] or self._loaded[index, index]
        if step.op == "constant":
            table = self.module.table(np.array(step.data).reshape(step.shape)) if rank else ""
            return self._let(f"{table} + {self._zeros(step.shape)}") if rank else _literal(step.data[0])
        if step.op == "take":
            return self._take(index, step)
        if step.op in POINTWISE:
            operands = [
                self._values[item]
                if self.steps[item][:2] == ("constant", ())
                else _spread(self._values[item], rank, axes)
                for item, axes in zip(step.operands, step.data, strict=True)
            ]
            return self._let(_SPELLINGS[step.op].format(*operands, own=self._zeros(step.shape)))
        if step.op in REDUCTIONS:
            (item,), (function, neutral) = step.operands, ("sum", 0.0) if step.op == "sum" else ("max", -math.inf)
            total = self._values[item]
            if conditions := _real(self.steps[item].shape, step.data):
                total = f"tl.where({' & '.join(conditions)}, {total}, {_literal(neutral)})"
            return self._let(
                functools.reduce(lambda text, axis: f"tl.{function}({text}, {axis + 1})", step.data[::-1], total)
            )
        given = [self._tensor(item) for item in step.operands]
        if step.op == "loop":
            return self._loop(step.data, given, str(step.data.rounds))
        return self._undo(step.data.loop, step.data.gradient, given)[step.data.operand]

    def _take(self, index: int, step: Step) -> str:
        result = None
        for item, places in self._parts(step):
            picked = self._loaded.get((item, index)) or self._pick(item, places)
            conditions: list[str] = [] if result is None else self.module.index(places)[1]
            result = self._let(f"tl.where({conditions[0]}, {picked}, {result})") if conditions else picked
        assert result is not None
        return result

    def _pick(self, item: int, places: np.ndarray) -> str:
        """Some places of a step, in this arrangement."""
        source, value, zeros = self.steps[item], self._tensor(item), self._zeros(places.shape)
        if not source.shape:
            return self._let(f"{_spread(value, places.ndim, [])} + {zeros}")
        for axes in itertools.permutations(range(places.ndim), len(source.shape)):
            coordinates = np.indices(places.shape)[list(axes)]
            fits = tuple(places.shape[axis] for axis in axes) == source.shape
            if fits and (places == np.ravel_multi_index(tuple(coordinates), source.shape)).all():  # it only broadcasts
                order = ", ".join(str(1 + at) for at in np.argsort(axes))
                return self._let(f"{_spread(f'tl.permute({value}, (0, {order}))', places.ndim, axes)} + {zeros}")
        inside = np.ravel_multi_index(np.unravel_index(places.clip(0), source.shape), _padded(source.shape))
        size, count = (math.prod(_padded(shape)) for shape in (source.shape, places.shape))
        index, conditions = self.module.index(np.asarray(inside))
        index = f"tl.where({' & '.join(conditions)}, {index}, 0)" if conditions else index
        flat = f"tl.reshape({index} + {zeros}.to(tl.int32), (zero.shape[0], {count}))"
        if count > size:  # Triton's compiler can fail on a gather that is longer than its source, so that is repeated
            once = f"tl.reshape({value}, (zero.shape[0], 1, {size}))"
            value = self._let(f"tl.broadcast_to({once}, (zero.shape[0], {count // size}, {size}))")
        gathered = f"tl.gather(tl.reshape({value}, (zero.shape[0], {max(size, count)})), {flat}, 1)"
        return self._let(f"tl.reshape({gathered}, (zero.shape[0], {', '.join(map(str, _padded(places.shape)))}))")

    def _round(self, program: Program, *arguments: str) -> str:
        return f"{self.module.of_round(program)}({', '.join(['constants', 'zero', *arguments])})"

    def _loop(self, loop: Loop, given: Sequence[str], rounds: str) -> str:
        state = self._let(given[0])
        self.lines += [
            f"for _{state} in range({rounds}):",
            f"    {state} = {self._round(loop.body, state, *given[1:])}[0]",
        ]
        return state

    def _undo(self, loop: Loop, gradient: Program, given: Sequence[str]) -> list[str]:
        """Rerun the rounds and undo them, last first. Registers keep one stretch of rounds at a time."""
        if (key := (loop, *given)) in self._undone:
            return self._undone[key]
        stretches, (first, *shared, seed) = ceil_div(loop.rounds, KEPT_ROUNDS), given
        length = ceil_div(loop.rounds, stretches)
        totals = self._undone[key] = [self._let(seed), *(self._let(f"tl.zeros_like({item})") for item in shared)]
        self.lines.append(f"for done{totals[0]} in range({stretches}):")
        indented = len(self.lines)
        start = self._let(f"({stretches - 1} - done{totals[0]}) * {length}")
        states = [self._loop(loop, [first, *shared], start)]
        for _ in range(length - 1):
            states.append(self._let(f"{self._round(loop.body, states[-1], *shared)}[0]"))
        for at, state in reversed(list(enumerate(states))):
            found = self._let(self._round(gradient, state, *shared, totals[0]))
            for index, total in enumerate(totals):
                new = f"{total} + {found}[{index}]" if index else f"{found}[0]"
                is_spare = (stretches - 1) * length + at >= loop.rounds
                self.lines.append(
                    f"{total} = " + (f"tl.where({start} + {at} < {loop.rounds}, {new}, {total})" if is_spare else new)
                )
        self.lines[indented:] = [f"    {line}" for line in self.lines[indented:]]
        return totals

    def store(self, name: str, index: int) -> None:
        """The parts of a join are stored one by one."""
        step, stores = self.steps[index], []
        whole = np.arange(step.size).reshape(step.shape)
        for item, places in self._parts(step) if step.op == "take" else [(index, whole)]:
            taken, source = places[places >= 0], self.steps[item]
            if (item, index) in self._loaded or len(set(taken.tolist())) < len(taken):
                value = self._loaded.get((item, index)) or self._pick(item, places)
                stores.append((value, np.where(places >= 0, whole, -1)))
            else:
                targets = np.full(source.size, -1)
                targets[taken] = whole[places >= 0]
                stores.append((self._tensor(item), targets.reshape(source.shape)))
        self.lines.append(f"if to_{name} is not None:")
        for value, targets in stores:
            (offset, conditions), rank = self.module.index(targets), targets.ndim
            own, live = (_spread(f"to_{name}[{part}]", rank, []) for part in (1, 2))
            if name in _SUMMED:
                value = f"tl.sum(tl.where({live}, {value}, 0.0), 0, keep_dims=True)"
                own, live = _spread("tl.arange(0, 1)", rank, []), ""
            mask = " & ".join(filter(None, [live, *conditions])) or None
            self.lines.append(f"    tl.store(to_{name}[0] + {own} + {offset}, {value}, {mask})")
