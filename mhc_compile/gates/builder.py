"""Build a program from arrays of element numbers. NumPy does the views, which so cost no step.

builder = Builder()
logits = builder.input("logits", (4, 4))
program = builder.finish({"sums": builder.reduce("sum", builder.apply("exp", logits.T), [1])})
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mhc_compile.gates import loops
from mhc_compile.gates.program import POINTWISE, REDUCTIONS, Program, Shape, Step, Unsupported

Elements = np.ndarray  # of whole numbers: a step's index times MOST_ELEMENTS, plus a place in that step
MOST_ELEMENTS = 4096
MOST_STEPS = 2**14
LONGEST_FUNCTION = 500


def _squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def compact(elements: Elements) -> Elements:
    """With size 1 along each axis that only repeats its elements."""
    for axis in range(elements.ndim):
        first = elements[(slice(None),) * axis + (slice(1),)]
        if not elements.strides[axis] or (elements == first).all():
            elements = first
    return elements


class Builder:
    """Equal steps are made once."""

    def __init__(self, in_memory: bool = True) -> None:
        """Inputs that lie ``in_memory`` can be loaded in any arrangement."""
        self.steps: list[Step] = []
        self._inputs: dict[str, Shape] = {}
        self._indices: dict[Step, int] = {}
        self._near_memory: set[int] = set()  # the steps that are elementwise functions of such inputs
        self._rearranged: dict[tuple[bytes, Shape], int] = {}
        self._in_memory = in_memory
        self.zero, self.one = self.constant(0), self.constant(1)

    def add_step(self, step: Step) -> int:
        if step.size > MOST_ELEMENTS:
            raise Unsupported(f"a tensor of over {MOST_ELEMENTS} values a token")
        if step not in self._indices:
            if len(self.steps) == MOST_STEPS:
                raise Unsupported(f"over {MOST_STEPS} ops")
            self._indices[step] = len(self.steps)
            is_elementwise = step.op in (*POINTWISE, "take") and self._near_memory.issuperset(step.operands)
            if self._in_memory and (is_elementwise or not step.operands):
                self._near_memory.add(len(self.steps))
            self.steps.append(step)
        return self._indices[step]

    def elements(self, index: int) -> Elements:
        step = self.steps[index]
        return index * MOST_ELEMENTS + np.arange(step.size).reshape(step.shape)

    def input(self, name: str, shape: Sequence[int]) -> Elements:
        if 0 in shape:
            return np.zeros(shape, np.int64)
        self._inputs[name] = tuple(shape)
        return self.elements(self.add_step(Step("input", _squeezed(shape), (), name))).reshape(shape)

    def constant(self, values: Any) -> Elements:
        distinct, places = np.unique(array := np.asarray(values, np.float64), return_inverse=True)
        indices = [self.add_step(Step("constant", (), (), (float(value),))) for value in distinct]
        return np.array(np.array(indices, np.int64)[places] * MOST_ELEMENTS).reshape(array.shape)

    def _values(self, elements: Elements) -> np.ndarray | None:
        """None unless all are constants."""
        distinct, places = np.unique(elements, return_inverse=True)
        found = [(self.steps[index], at) for index, at in zip(*np.divmod(distinct, MOST_ELEMENTS), strict=True)]
        if any(step.op != "constant" for step, _ in found):
            return None
        return np.array([step.data[at] for step, at in found])[places].reshape(elements.shape)

    def whole(self, elements: Elements) -> int:
        """A step that is just these elements."""
        key = elements.tobytes(), (shape := _squeezed(elements.shape))
        if key not in self._rearranged:
            self._rearranged[key] = self._take(np.array(elements).reshape(shape))
        return self._rearranged[key]

    def _take(self, elements: Elements) -> int:
        if (values := self._values(elements)) is not None:
            return self.add_step(Step("constant", elements.shape, (), tuple(values.ravel().tolist())))
        sources, which = np.unique(elements // MOST_ELEMENTS, return_inverse=True)
        places, first = elements.ravel() % MOST_ELEMENTS, self.steps[index := int(sources[0])]
        if len(sources) == 1 and np.array_equal(elements, self.elements(index)):
            return index
        if len(sources) == 1 and index in self._near_memory and first.op in POINTWISE:
            # On a GPU it is cheaper to load the inputs in this arrangement than to move results between threads.
            parts = self.spread(first, [self.elements(item) for item in first.operands])
            again = self.apply(first.op, *(part.ravel()[places].reshape(elements.shape) for part in parts))
            if compact(again).shape == elements.shape:
                return self.whole(again)
        starts = np.cumsum([0, *(self.steps[source].size for source in sources)])
        data = tuple((starts[which.ravel()] + places).tolist())
        return self.add_step(Step("take", elements.shape, tuple(sources.tolist()), data))

    @staticmethod
    def spread(step: Step, operands: Sequence[Elements]) -> list[Elements]:
        """A pointwise step's operands, each in the step's shape."""
        shapes = ([size if axis in axes else 1 for axis, size in enumerate(step.shape)] for axes in step.data)
        return [np.broadcast_to(item.reshape(shape), step.shape) for item, shape in zip(operands, shapes, strict=True)]

    def apply(self, op: str, *operands: Elements | float) -> Elements:
        """A pointwise op. Its operands are broadcast."""
        given = np.broadcast_arrays(*(self._as_elements(item) for item in operands))
        shape, parts = given[0].shape, [compact(item) for item in given]
        if (neutral := {"add": self.zero, "mul": self.one}.get(op)) is not None:
            for one, other in (given, given[::-1]):
                if (one == neutral).all():
                    return other
            if op == "add" and ((given[0] == neutral) | (given[1] == neutral)).all():
                return np.where(given[0] == neutral, given[1], given[0])
        values = [self._values(item) for item in parts]
        if op == "where" and values[0] is not None:
            return np.where(values[0] != 0, given[1], given[2])
        if all(item is not None for item in values):
            return np.broadcast_to(self.constant(POINTWISE[op](*map(torch.from_numpy, values)).numpy()), shape)
        varying = np.broadcast_shapes(*(item.shape for item in parts))
        kept = [axis for axis, size in enumerate(varying) if size != 1]
        axes = tuple(tuple(at for at, axis in enumerate(kept) if item.shape[axis] != 1) for item in parts)
        index = self.add_step(Step(op, _squeezed(varying), tuple(map(self.whole, parts)), axes))
        return np.broadcast_to(self.elements(index).reshape(varying), shape)

    def _as_elements(self, item: Any) -> Elements:
        return self.constant(item) if isinstance(item, int | float) else np.asarray(item)

    def reduce(self, op: str, elements: Elements, axes: Sequence[int]) -> Elements:
        """The axes stay, with size 1."""
        kept = [axis for axis, size in enumerate(elements.shape) if size != 1]
        gone = tuple(at for at, axis in enumerate(kept) if axis in axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(elements.shape)]
        if not gone:
            return elements
        if (values := self._values(elements)) is not None:
            return self.constant(REDUCTIONS[op](torch.from_numpy(values), list(axes)).numpy()).reshape(shape)
        return self.elements(self.add_step(Step(op, _squeezed(shape), (self.whole(elements),), gone))).reshape(shape)

    def replay(self, program: Program, inputs: Mapping[str, Elements]) -> list[Elements]:
        """Each of the program's steps, on these inputs."""
        values: list[Elements] = []
        for step in program.steps:
            given = [values[index] for index in step.operands]
            if step.op == "input":
                value = inputs[step.data]
            elif step.op == "constant":
                value = self.constant(step.data)
            elif step.op == "take":
                value = np.concatenate([item.ravel() for item in given])[list(step.data)]
            elif step.op in POINTWISE:
                value = self.apply(step.op, *self.spread(step, given))
            elif step.op in REDUCTIONS:
                value = self.reduce(step.op, given[0], step.data)
            else:
                value = self.elements(self.add_step(step._replace(operands=tuple(map(self.whole, given)))))
            values.append(np.asarray(value).reshape(step.shape))
        return values

    def call(self, program: Program, inputs: Mapping[str, Elements]) -> dict[str, Elements]:
        values = self.replay(program, inputs)
        return {name: values[index] for name, index in program.outputs}

    def finish(self, outputs: Mapping[str, Elements]) -> Program:
        """The steps that the outputs need, with repeated rounds as loops."""
        results = {name: self.whole(np.asarray(item)) for name, item in outputs.items() if item.size}
        program = Program(tuple(self._inputs.items()), tuple(self.steps), tuple(results.items()))
        return loops.roll_up(loops.pruned(program))


def require_short(program: Program) -> Program:
    """For a function whose gradient is yet to be made and compiled."""
    if len(program.steps) > LONGEST_FUNCTION:
        raise Unsupported(f"over {LONGEST_FUNCTION} ops that are not rounds of a loop")
    return program
