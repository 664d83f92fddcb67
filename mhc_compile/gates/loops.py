"""Tidy a program: drop the steps that nothing needs, and turn repeated rounds, such as Sinkhorn's, into loops.

Triton would take minutes to compile twenty unrolled rounds and their gradient.
"""

from collections.abc import Sequence
from dataclasses import replace

from mhc_compile.gates.program import Loop, Program, Step

LONGEST_ROUND = 64
LEAST_ROUNDS, LEAST_STEPS = 3, 12


def pruned(program: Program) -> Program:
    """Inputs and constants go first, so that they do not lie inside the first of some rounds."""
    needed = {index for _, index in program.outputs}
    for index in reversed(range(len(program.steps))):
        if index in needed:
            needed.update(program.steps[index].operands)
    order = sorted(needed, key=lambda index: (bool(program.steps[index].operands), index))
    new = {index: place for place, index in enumerate(order)}
    steps = (program.steps[index] for index in order)
    return Program(
        program.inputs,
        tuple(step._replace(operands=tuple(new[item] for item in step.operands)) for step in steps),
        tuple((name, new[index]) for name, index in program.outputs),
    )


def roll_up(program: Program) -> Program:
    """A round takes the result of the step before it, and only its own last step is used after it."""
    steps = list(program.steps)
    last_use = {item: index for index, step in enumerate(steps) for item in step.operands}
    last_use |= {index: len(steps) for _, index in program.outputs}
    start = 1
    while start < len(steps):
        lengths = range(1, min(LONGEST_ROUND, (len(steps) - start) // LEAST_ROUNDS) + 1)
        found = [
            (rounds, size) for size in lengths if (rounds := _rounds(steps, last_use, start, size)) >= LEAST_ROUNDS
        ]
        rounds, size = max(found, key=lambda pair: (pair[0] * pair[1], pair[0]), default=(0, 0))
        if rounds * size < LEAST_STEPS:
            start += 1
            continue
        steps[start + rounds * size - 1] = _loop(steps, start, size, rounds)
        start += rounds * size
    return pruned(replace(program, steps=tuple(steps)))


def _rounds(steps: Sequence[Step], last_use: dict[int, int], start: int, size: int) -> int:
    """How often the steps from ``start`` on repeat, if a round has so many."""
    if steps[start].op != steps[start + size].op or steps[start - 1].shape != steps[start + size - 1].shape:
        return 0
    first, rounds = steps[start : start + size], 0
    while all(step.operands and step.op not in ("loop", "undo") for step in first):
        shift = rounds * size
        end = start + shift + size
        moved = [
            step._replace(operands=tuple(at + shift * (at >= start - 1) for at in step.operands)) for step in first
        ]
        if steps[end - size : end] != moved or any(last_use[index] >= end for index in range(end - size, end - 1)):
            break
        rounds += 1
        if last_use[end - 1] >= end + size:
            break
    return rounds


def _loop(steps: Sequence[Step], start: int, size: int, rounds: int) -> Step:
    own = steps[start : start + size]
    outer = sorted({item for step in own for item in step.operands if item < start - 1})
    shared = [index for index in outer if steps[index].op != "constant"]
    names = {start - 1: "state"} | {index: f"shared{place}" for place, index in enumerate(shared)}
    body = [
        Step("input", step.shape, (), names[index]) if index in names else step
        for index, step in enumerate(steps[: start + size])
    ]
    inputs = tuple((name, steps[index].shape) for index, name in names.items())
    program = pruned(Program(inputs, tuple(body), (("next", start + size - 1),)))
    return Step("loop", own[-1].shape, tuple(names), Loop(program, rounds))
