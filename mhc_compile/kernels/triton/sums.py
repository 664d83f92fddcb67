"""The backward's last launch: adding partial sums in a fixed order, in place of atomics."""

import triton
import triton.language as tl

# A program adds up BLOCK values at a time: a span of the result, from as many parts as fit.
BLOCK = tl.constexpr(4096)
MIXER_SPAN = tl.constexpr(4)
WEIGHT_SPAN = tl.constexpr(1024)
GATES_SPAN = tl.constexpr(256)
NORM_SPAN = tl.constexpr(32)


@triton.jit
def _add(
    program: tl.tensor, partial: tl.tensor, total: tl.tensor, parts: tl.tensor, size: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    """Do this program's share, if it has one, and return its number among the programs of the next sum."""
    programs = (size + SPAN - 1) // SPAN
    if (program >= 0) & (program < programs):
        index = program.to(tl.int64) * SPAN + tl.arange(0, SPAN)
        running = tl.zeros((BLOCK // SPAN, SPAN), tl.float32)
        for start in range(0, parts, BLOCK // SPAN):
            part = (start + tl.arange(0, BLOCK // SPAN)[:, None]).to(tl.int64)
            running += tl.load(partial + part * size + index[None, :], (part < parts) & (index < size), other=0.0)
        tl.store(total + index, tl.sum(running, 0), index < size)
    return program - programs


@triton.jit(do_not_specialize=["tokens", "mixer_parts", "weight_parts", "norm_parts"])
def add_partials(
    partials: tl.tuple, totals: tl.tuple, norm_partials: tl.tuple, norm_totals: tl.tuple,
    tokens: tl.tensor, mixer_parts: tl.tensor, weight_parts: tl.tensor, norm_parts: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, BIASES: tl.constexpr, SCALES: tl.constexpr,
    GATES: tl.constexpr, GATE_PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the gradients of scale, bias, weight, any norm and any write's gates over their leading axis.

    A program takes one block of one of them. Moves each partial sum once. Accumulates in float32.
    """
    program = _add(tl.program_id(0), partials[0], totals[0], mixer_parts, SCALES, MIXER_SPAN)
    program = _add(program, partials[1], totals[1], mixer_parts, BIASES, MIXER_SPAN)
    program = _add(program, partials[2], totals[2], weight_parts, ROWS * N * C, WEIGHT_SPAN)
    for k in tl.static_range(len(norm_totals)):
        program = _add(program, norm_partials[k], norm_totals[k], norm_parts, C, NORM_SPAN)
    if len(totals) == 4:
        _add(program, partials[3], totals[3], GATE_PARTS, tokens.to(tl.int64) * GATES, GATES_SPAN)
