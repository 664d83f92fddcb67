"""The launches of one step, forward and backward. ``mhc_compile.kernels.reference`` states the contract."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile.definition import Blend, Rule
from mhc_compile.kernels.triton import coefficients, fused, runtime, sums, tiles, wide
from mhc_compile.kernels.triton.tiles import Tile, ceil_div, padded

# Each number of writes is a compiled variant, so one launch replays at most this many.
MOST_WRITES = 12
# The last sweep redoes up to this many writes itself. Beyond that the first sweep hands it the rebuilt streams,
# which moves about as much and halves the arithmetic.
MOST_WRITES_TWICE = 2

_WIDE_COLUMNS = 128
_WIDE_SPAN = 2048
_WIDE_PRODUCT = {"BT": 64, "BC": 64, "BR": 32, "num_stages": 2}


class _Writes(NamedTuple):
    """Streams, and the writes to apply to them. The fields are in the order of the kernels' arguments."""

    base: Tensor
    branches: tuple[Tensor, ...]
    gates: tuple[Tensor, ...]
    blend_factors: Tensor | None
    """One for each write, if any has a shift."""
    shifts: tuple[Tensor | None, ...]

    @classmethod
    def of(
        cls, base: Tensor, branches: Sequence[Tensor], gates: Sequence[Tensor], blends: Sequence[Blend | None]
    ) -> "_Writes":
        present = next(filter(None, blends), None)
        if present is None:
            return cls(base, tuple(branches), tuple(gates), None, (None,) * len(branches))
        # One tensor, since Triton would compile a variant for each alignment of the factors in a tuple.
        factors = torch.stack([(blend or present)[0] for blend in blends]) if len(blends) > 1 else present[0][None]
        return cls(base, tuple(branches), tuple(gates), factors, tuple(blend[1] if blend else None for blend in blends))

    def part(self, streams: Tensor, start: int, stop: int | None = None) -> "_Writes":
        """Some of the writes, given the streams that they start from."""
        span, factors = slice(start, stop), self.blend_factors
        if factors is not None:
            factors = factors[span] if any(shift is not None for shift in self.shifts[span]) else None
        return _Writes(streams, self.branches[span], self.gates[span], factors, self.shifts[span])

    @property
    def ends_blended(self) -> bool:
        return bool(self.shifts) and self.shifts[-1] is not None


def _distinct(streams: Tensor) -> int:
    return int(streams.stride(-2) != 0)


class _Step:
    """The sizes and settings that a step's launches share."""

    def __init__(self, streams: Tensor, rule: Rule) -> None:
        runtime.require(streams.device)
        self.streams, self.rule, self.chip = streams, rule, runtime.chip(streams.device)
        self.n, self.width, self.rows = rule.streams, streams.shape[-1], rule.rows
        self.tokens = streams.numel() // (self.n * self.width)
        self.side = padded(self.n)
        self.is_wide = self.n > fused.MOST_STREAMS
        self.precision, self.mix_precision = runtime.dot_precisions(self.chip, streams.dtype)
        self.ptx = self.chip.is_ampere_or_later and not runtime.INTERPRETED
        self.product = _WIDE_PRODUCT | {"PRECISION": self.precision, "num_warps": 2 * streams.element_size()}
        self.sizes = {"N": self.n, "C": self.width, "GATES": rule.gates}
        self.factors = ceil_div(self.rows + self.n + 1, 4) * 4  # rows of whole 128-bit words

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        runtime.launch(kernel, grid, self.streams.device, *arguments, **constants)

    def floats(self, *shape: int) -> Tensor:
        return self.streams.new_empty(shape, dtype=torch.float32)

    def new_streams(self) -> Tensor:
        return self.streams.new_empty(self.streams.shape)

    def tile(self, kernel: str) -> Tile:
        return tiles.table(self.chip)[kernel, self.streams.element_size()]

    def coefficient_constants(self) -> dict[str, Any]:
        """GT tokens fill a program of 128 threads with one matrix entry each."""
        side = self.side
        logits = padded(self.rows - 2 * self.n) if self.rule.mixing == "permutations" else side * side
        tokens = max(1, 128 // max(logits, side * side))
        return {**self.sizes, "ROWS": self.rows, "MIXING": self.rule.mixing, "NP": side, "BL": logits, "GT": tokens}


def forward(
    streams: Tensor,
    branch: Tensor | None,
    gates: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    rule: Rule,
    blend: Blend | None = None,
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    step = _Step(streams, rule)
    written = None if branch is None else step.new_streams()
    after = streams if written is None else written
    if step.is_wide:
        if branch is not None and gates is not None:
            _replay_wide(step, _Writes.of(streams, [branch], [gates], [blend]), after=written)
        partial = _project(step, after.contiguous(), weight)
    else:
        partial = _write_project(step, streams, (branch, gates, *(blend or (None, None))), weight, written)
    return written, *_read(step, after, partial, bias, scale)


def _write_project(
    step: _Step, streams: Tensor, write: Sequence[Tensor | None], weight: Tensor, written: Tensor | None
) -> Tensor:
    tile = step.tile("write_project")
    if step.width % 8:  # such rows are loaded in small pieces, whose addresses would not fit in registers
        tile = tile._replace(tokens=16)
    token_tiles = ceil_div(step.tokens, tile.tokens)
    parts, steps = tiles.split(ceil_div(step.width, tile.columns), token_tiles, tile.programs * step.chip.processors)
    partial = step.floats(parts, step.tokens, step.rows + 1)
    groups = max(step.side, min(tile.warps, step.side * tile.columns // 16))  # a dot is at least 16 deep
    step.launch(
        fused.write_project, (token_tiles, parts),
        streams, *write, weight, written, partial, _distinct(streams), step.tokens, steps,
        **step.sizes, ROWS=step.rows, NP=step.side, BT=tile.tokens, BC=tile.columns, BR=padded(step.rows, 16),
        GROUPS=groups, STAGES=tile.stages, PRECISION=step.precision, PTX=step.ptx, num_warps=tile.warps,
    )  # fmt: skip
    return partial


def _read(step: _Step, streams: Tensor, partial: Tensor, bias: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tile, constants, leading = step.tile("read"), step.coefficient_constants(), streams.shape[:-2]
    tile = tiles.fitted(tile._replace(columns=tile.columns // ceil_div(constants["NP"], 4)), step.width)
    out = streams.new_empty((*leading, step.width))
    gates, statistics = step.floats(*leading, step.rule.gates), step.floats(*leading, step.rows + 1)
    readers = ceil_div(step.tokens, tile.tokens) * ceil_div(step.width, tile.columns)
    step.launch(
        coefficients.read, (ceil_div(step.tokens, constants["GT"]) + readers,),
        streams, partial, bias, scale, out, gates, statistics,
        _distinct(streams), step.tokens, len(partial), step.rule.iterations,
        **constants, BT=tile.tokens, BC=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    return out, gates, statistics


def backward(
    base: Tensor,
    branches: Sequence[Tensor],
    gates: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    statistics: Tensor,
    d_written: Tensor | None,
    d_read: Tensor,
    d_gates: Tensor | None,
    rule: Rule,
    blends: Sequence[Blend | None] = (),
) -> tuple[Tensor | None, ...]:
    step = _Step(base, rule)
    writes = _Writes.of(base, branches, gates, blends)
    while len(writes.branches) > MOST_WRITES:
        stretch = writes.part(writes.base, 0, MOST_WRITES)
        rebuilt = step.new_streams()
        (_replay_wide if step.is_wide else _replay)(step, stretch, d_read, rebuilt)
        writes = writes.part(rebuilt, MOST_WRITES - 1)

    d_branch = torch.empty_like(branches[-1], memory_format=torch.contiguous_format) if branches else None
    d_shift = base.new_empty(d_read.shape) if writes.ends_blended else None
    only_adds = rule.mixing == "identity" and d_shift is None
    if step.is_wide:
        before = step.new_streams() if len(writes.branches) > 1 and not only_adds else None
        written = step.new_streams() if branches else None
        d_pre = _replay_wide(step, writes, d_read, before, written)
    else:
        d_streams = step.new_streams()
        before = d_streams if len(writes.branches) > MOST_WRITES_TWICE else None
        d_pre = _replay(step, writes, d_read, before)
    if before is not None:
        writes = writes.part(before, -1)

    factors, *partials = _coefficient_gradients(step, statistics, bias, scale, d_pre, d_gates)
    if step.is_wide:
        after = base.contiguous() if written is None else written
        partials.append(_weight_gradient(step, after, factors))
        d_streams = _read_gradient(step, after, weight, factors, d_written, d_read)
        if d_branch is not None:
            d_after, d_streams = d_streams, d_streams if only_adds else after
            partials += _write_gradients(step, writes, d_after, d_streams, d_branch, d_shift)
    else:
        partials += _gradients(step, writes, weight, factors, d_written, d_read, d_streams, d_branch, d_shift)

    d_blend = () if d_shift is None else (partials.pop().sum(), d_shift)
    d_scale, d_bias, d_weight, *d_gate = _add_partials(step, partials, [scale, bias, weight, *gates[-1:]])
    return d_streams, d_branch, d_gate[0] if d_gate else None, d_weight, d_bias, d_scale, *d_blend


def _replay(step: _Step, writes: _Writes, d_read: Tensor, before: Tensor | None) -> Tensor:
    tile = tiles.fitted(step.tile("replay"), step.width)
    d_pre = step.floats(ceil_div(step.width, tile.columns), step.tokens, step.n)
    step.launch(
        fused.replay, (ceil_div(step.tokens, tile.tokens) * len(d_pre),),
        *writes, d_read, before, d_pre, _distinct(writes.base), step.tokens,
        **step.sizes, NP=step.side, BT=tile.tokens, BC=tile.columns, PTX=step.ptx, num_warps=tile.warps,
    )  # fmt: skip
    return d_pre


def _coefficient_gradients(
    step: _Step, statistics: Tensor, bias: Tensor, scale: Tensor, d_pre: Tensor, d_gates: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    constants = step.coefficient_constants()
    warps = 1 if step.side <= 8 and step.rule.mixing != "permutations" else 4  # one warp needs no barrier
    constants["GT"] = max(1, constants["GT"] // 2)
    programs = ceil_div(step.tokens, constants["GT"])
    factors = step.floats(step.tokens, step.factors)
    d_bias, d_scale = step.floats(programs, step.rows), step.floats(programs, 3)
    step.launch(
        coefficients.coefficient_gradients, (programs,),
        statistics, bias, scale, d_pre, d_gates, factors, d_bias, d_scale, step.tokens, step.rule.iterations,
        **constants, PARTS=len(d_pre), FACTORS=step.factors, num_warps=warps,
    )  # fmt: skip
    return factors, d_scale, d_bias


def _gradients(
    step: _Step,
    writes: _Writes,
    weight: Tensor,
    factors: Tensor,
    d_written: Tensor | None,
    d_read: Tensor,
    d_streams: Tensor,
    d_branch: Tensor | None,
    d_shift: Tensor | None,
) -> list[Tensor]:
    """The partial gradients of the weight and, where the step has them, of the gates and the blend's factor."""
    tile = step.tile("gradients")
    if len(writes.shifts) > 1 and writes.blend_factors is not None:  # a third stage would overflow shared memory
        tile = tile._replace(stages=min(tile.stages, 2))
    column_tiles = ceil_div(step.width, tile.columns)
    parts, steps = tiles.split(ceil_div(step.tokens, tile.tokens), column_tiles, tile.programs * step.chip.processors)
    d_weight = step.floats(parts, *weight.shape)
    d_gates = None if d_branch is None else step.floats(column_tiles, step.tokens, step.rule.gates)
    d_factor = None if d_shift is None else step.floats(column_tiles, step.tokens)
    step.launch(
        fused.gradients, (column_tiles, parts),
        *writes, weight, factors, d_written, d_read, d_streams, d_branch, d_gates, d_weight, d_factor, d_shift,
        _distinct(writes.base), step.tokens, steps,
        **step.sizes, ROWS=step.rows, FACTORS=step.factors, NP=step.side, PRECISION=step.precision,
        BT=tile.tokens, BC=tile.columns, BR=padded(step.rows, 16), BG=padded(step.rule.gates),
        STAGES=tile.stages, PTX=step.ptx, num_warps=tile.warps,
    )  # fmt: skip
    return [partial for partial in (d_weight, d_gates, d_factor) if partial is not None]


def _add_partials(step: _Step, partials: list[Tensor], likes: list[Tensor]) -> list[Tensor]:
    totals = [step.floats(*like.shape) for like in likes]
    spans = (sums.MIXER_SPAN, sums.MIXER_SPAN, sums.WEIGHT_SPAN, sums.GATES_SPAN)
    programs = sum(ceil_div(total.numel(), span.value) for total, span in zip(totals, spans, strict=False))
    step.launch(
        sums.add_partials, (programs,),
        tuple(partials), tuple(totals), step.tokens, len(partials[0]), len(partials[2]),
        WIDTH=step.n * step.width, ROWS=step.rows, GATES=step.rule.gates,
        GATE_PARTS=len(partials[3]) if len(partials) == 4 else 0,
    )  # fmt: skip
    return totals


def _replay_wide(
    step: _Step,
    writes: _Writes,
    d_read: Tensor | None = None,
    before: Tensor | None = None,
    after: Tensor | None = None,
) -> Any:
    parts = ceil_div(step.width, _WIDE_COLUMNS)
    d_pre = None if d_read is None else step.floats(parts, step.tokens, step.n)
    step.launch(
        wide.replay, (step.tokens * parts,), *writes, d_read, before, after, d_pre, _distinct(writes.base), step.tokens,
        **step.sizes, BC=_WIDE_COLUMNS, PRECISION=step.mix_precision, PTX=step.ptx, num_warps=2,
    )  # fmt: skip
    return d_pre


def _project(step: _Step, streams: Tensor, weight: Tensor) -> Tensor:
    width, rows = step.n * step.width, min(padded(step.rows, 16), 64)
    programs = ceil_div(step.tokens, _WIDE_PRODUCT["BT"]) * ceil_div(step.rows, rows)
    parts, steps = tiles.split(ceil_div(width, _WIDE_PRODUCT["BC"]), programs, 2 * step.chip.processors)
    partial = step.floats(parts, step.tokens, step.rows + 1)
    step.launch(
        wide.project, (programs, parts), streams, weight, partial, step.tokens, steps,
        WIDTH=width, ROWS=step.rows, **step.product | {"BR": rows},
    )  # fmt: skip
    return partial


def _weight_gradient(step: _Step, after: Tensor, factors: Tensor) -> Tensor:
    width = step.n * step.width
    row_tiles, column_tiles = ceil_div(step.rows, _WIDE_PRODUCT["BR"]), ceil_div(width, _WIDE_PRODUCT["BC"])
    token_tiles = ceil_div(step.tokens, _WIDE_PRODUCT["BT"])
    parts, steps = tiles.split(token_tiles, row_tiles * column_tiles, 4 * step.chip.processors)
    d_weight = step.floats(parts, step.rows, width)
    step.launch(
        wide.weight_gradient, (row_tiles, column_tiles, parts), after, factors, d_weight, step.tokens, steps,
        WIDTH=width, ROWS=step.rows, FACTORS=step.factors, **step.product,
    )  # fmt: skip
    return d_weight


def _read_gradient(
    step: _Step, after: Tensor, weight: Tensor, factors: Tensor, d_written: Tensor | None, d_read: Tensor
) -> Tensor:
    d_after = step.new_streams()
    grid = (ceil_div(step.tokens, _WIDE_PRODUCT["BT"]) * step.n, ceil_div(step.width, _WIDE_PRODUCT["BC"]))
    step.launch(
        wide.read_gradient, grid, after, weight, factors, d_written, d_read, d_after, step.tokens,
        N=step.n, C=step.width, ROWS=step.rows, FACTORS=step.factors, **step.product,
    )  # fmt: skip
    return d_after


def _write_gradients(
    step: _Step, writes: _Writes, d_after: Tensor, d_streams: Tensor, d_branch: Tensor, d_shift: Tensor | None
) -> list[Tensor]:
    d_gates = step.floats(ceil_div(step.width, _WIDE_SPAN), step.tokens, step.rule.gates)
    d_factor = None if d_shift is None else step.floats(len(d_gates), step.tokens)
    before, (branch,), (gates,), factor, (shift,) = writes.part(writes.base, -1)
    step.launch(
        wide.write_gradients, (step.tokens, len(d_gates)),
        before, branch, gates, factor, shift, d_after, d_streams, d_branch, d_gates, d_factor, d_shift,
        _distinct(before),
        **step.sizes, PRECISION=step.mix_precision, BC=_WIDE_COLUMNS // 2, SPAN=_WIDE_SPAN, num_warps=1, num_stages=2,
    )  # fmt: skip
    return [d_gates] if d_factor is None else [d_gates, d_factor]
