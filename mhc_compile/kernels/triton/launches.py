"""The grids and constants of a step's launches. They are worked out once for each rule and shape."""

import functools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from mhc_compile.definition import Rule
from mhc_compile.kernels import FUSED_STREAMS
from mhc_compile.kernels.triton import coefficients, fused, generate, norm, runtime, sums, tiles, wide
from mhc_compile.kernels.triton.runtime import Launch
from mhc_compile.kernels.triton.tiles import Overrides, Tile, ceil_div, padded

_WIDE_COLUMNS = 128
_WIDE_SPAN = 2048
_WIDE_ROWS = 32


class Launches:
    """Where a launch leaves partial sums, an axis of its grid counts them."""

    def __init__(
        self,
        rule: Rule,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        tf32: bool,
        overrides: Overrides = (),
        launch: Callable[..., Launch] = Launch,
        processors: int | None = None,
    ) -> None:
        runtime.require(device)
        self._launch, self._overrides = launch, dict(overrides)
        self.rule, self.dtype, self.device, self.chip = rule, dtype, device, runtime.chip(device)
        self._processors = processors or self.chip.processors
        self.leading, self.n, self.width = tuple(shape[:-2]), rule.streams, shape[-1]
        self.tokens, self.rows, self.gates = math.prod(self.leading), rule.rows, rule.gates
        self.side = padded(self.n)
        self.is_wide = self.n > FUSED_STREAMS
        self.factors = ceil_div(self.rows + self.n + 1, 4) * 4 if self.rows else self.n  # rows of whole 128-bit words
        self.reads_early = not self.is_wide and (rule.single_pass or not self.rows)  # in the sweep that writes
        self.code, self.constants = generate.of(rule.unfolded), generate.constants(rule.unfolded, device)
        _, (self.biases,), (self.scales,) = rule.shapes(self.width)
        self._precision, self._mix_precision = runtime.dot_precisions(self.chip, dtype, tf32)
        self._ptx = self.chip.is_ampere_or_later and not runtime.INTERPRETED
        self._sizes = {"N": self.n, "C": self.width, "GATES": self.gates}
        self._norm = {"CENTRED": rule.norm == "layer", "EPS": rule.eps if rule.norm else None}
        self._sums: dict[tuple[int, int], Launch] = {}

    def _tile(self, kernel: str) -> Tile:
        return self._overrides.get(kernel) or tiles.table(self.chip)[kernel, self.dtype.itemsize]

    def _product(self, tile: Tile, rows: int = _WIDE_ROWS) -> dict[str, Any]:
        sizes = {"BT": tile.tokens, "BC": tile.columns, "BR": rows, "ROWS": self.rows}
        return sizes | {"PRECISION": self._precision, "num_warps": tile.warps, "num_stages": tile.stages}

    def _split(self, steps: int, programs: int, per_processor: int) -> tuple[int, int]:
        return tiles.split(steps, programs, per_processor * self._processors)

    def _coefficient_constants(self) -> dict[str, Any]:
        """GT tokens fill a program of 128 threads with one matrix entry each."""
        tokens = max(1, min(128 // self.side**2, 2048 // self.code.largest))
        sizes = {"N": self.n, "ROWS": self.rows, "GATES": self.gates, "NEXT_GATES": self.rule.next_gates}
        return sizes | {"SINGLE_PASS": self.rule.single_pass, "NP": self.side, "GT": tokens}

    def _sweep(self, kernel: str) -> Tile:
        """Without a product, long rows leave fewer partial sums."""
        tile = self._tile(kernel)
        return (
            tile
            if self.rows
            else tiles.fitted(tile._replace(tokens=tile.tokens // 8, columns=tile.columns * 8), self.width)
        )

    def _whole_rows(self) -> Tile:
        """For a norm. A thread holds at most 16 values of each stream."""
        columns = padded(self.width, 32)
        return Tile(max(1, 1024 // columns), columns, max(4, columns // 512), 1, max(1, min(4, 4096 // columns)))

    @cached_property
    def write_project(self) -> Launch:
        tile = self._sweep("write_project")
        if (
            self.width % 8 and self.rows
        ):  # such rows are loaded in small pieces, whose addresses would not fit in registers
            tile = tile._replace(tokens=16)
        token_tiles = ceil_div(self.tokens, tile.tokens)
        parts, steps = self._split(ceil_div(self.width, tile.columns), token_tiles, tile.programs)
        groups = max(self.side, min(tile.warps, self.side * tile.columns // 16))  # a dot is at least 16 deep
        return self._launch(
            fused.write_project, (token_tiles, parts), self.tokens, steps,
            **self._sizes, ROWS=self.rows, NP=self.side, BT=tile.tokens, BC=tile.columns, BR=padded(self.rows, 16),
            GROUPS=groups, STAGES=tile.stages, PRECISION=self._precision, PTX=self._ptx, num_warps=tile.warps,
        )  # fmt: skip

    @cached_property
    def read(self) -> Launch:
        tile, constants = self._tile("read"), self._coefficient_constants()
        tile = tiles.fitted(tile._replace(columns=tile.columns // ceil_div(self.side, 4)), self.width)
        tile = self._whole_rows() if self.rule.norm else tile
        readers = ceil_div(self.tokens, tile.tokens) * ceil_div(self.width, tile.columns)
        programs = ceil_div(self.tokens, constants["GT"]) + readers * (not self.reads_early)
        return self._launch(
            coefficients.read, (programs,), self.tokens, self.projection_parts,
            **constants, **self._norm, C=self.width, PRE=self.code.pre, FORWARD=self.code.forward,
            BS=padded(self.rule.statistics), BT=tile.tokens, BC=tile.columns, num_warps=tile.warps,
        )  # fmt: skip

    @cached_property
    def projection_parts(self) -> int:
        return (self.project if self.is_wide else self.write_project).grid[1] if self.rows else 0

    @cached_property
    def pre_parts(self) -> int:
        """Those of ``d_pre``."""
        if self.rule.norm:
            return 1
        finder = None if self.is_wide else self.replay if self.rows else self.gradients
        return ceil_div(self.width, _WIDE_COLUMNS if finder is None else finder.constants["BC"])

    @cached_property
    def replay(self) -> Launch:
        tile = tiles.fitted(self._tile("replay"), self.width)
        programs = ceil_div(self.tokens, tile.tokens) * ceil_div(self.width, tile.columns)
        return self._launch(
            fused.replay, (programs,), self.tokens,
            **self._sizes, NP=self.side, BT=tile.tokens, BC=tile.columns,
            FLOAT32=self.dtype is torch.float32, PTX=self._ptx, num_warps=tile.warps,
        )  # fmt: skip

    @cached_property
    def norm_gradients(self) -> Launch:
        tile = self._whole_rows()
        programs, steps = self._split(ceil_div(self.tokens, tile.tokens), 1, tile.programs)
        return self._launch(
            norm.norm_gradients, (programs,), self.tokens, steps,
            **self._sizes, **self._norm, ROWS=self.rows, NP=self.side, PRE=self.code.pre, BT=tile.tokens,
            BC=tile.columns, FLOAT32=self.dtype is torch.float32, PTX=self._ptx, num_warps=tile.warps,
        )  # fmt: skip

    @cached_property
    def coefficient_gradients(self) -> Launch:
        constants = self._coefficient_constants()
        warps = 1 if self.code.largest <= 64 else 4  # one warp needs no barrier
        constants["GT"] = max(1, constants["GT"] // 2)
        return self._launch(
            coefficients.coefficient_gradients, (ceil_div(self.tokens, constants["GT"]),),
            self.tokens, **constants, BIASES=self.biases, SCALES=self.scales, BACKWARD=self.code.backward,
            PARTS=self.pre_parts, FACTORS=self.factors, num_warps=warps,
        )  # fmt: skip

    @cached_property
    def gradients(self) -> Launch:
        return self._gradients(self._sweep("gradients"))

    @cached_property
    def gradients_with_shifts(self) -> Launch:
        """For two writes with a blend, where a third stage would overflow shared memory."""
        tile = self._sweep("gradients")
        return self._gradients(tile._replace(stages=min(tile.stages, 2)))

    def _gradients(self, tile: Tile) -> Launch:
        column_tiles = ceil_div(self.width, tile.columns)
        parts, steps = self._split(ceil_div(self.tokens, tile.tokens), column_tiles, tile.programs)
        return self._launch(
            fused.gradients, (column_tiles, parts), self.tokens, steps,
            **self._sizes, ROWS=self.rows, FACTORS=self.factors, NP=self.side, PRECISION=self._precision,
            BT=tile.tokens, BC=tile.columns, BR=padded(self.rows, 16), BG=padded(self.gates),
            STAGES=tile.stages, PTX=self._ptx, num_warps=tile.warps,
        )  # fmt: skip

    def add_partials(self, weight_parts: int, gate_parts: int) -> Launch:
        if (launch := self._sums.get((weight_parts, gate_parts))) is None:
            width = self.n * self.width
            sizes = (self.scales, self.biases, self.rows * width, self.tokens * self.gates * bool(gate_parts))
            spans = (sums.MIXER_SPAN, sums.MIXER_SPAN, sums.WEIGHT_SPAN, sums.GATES_SPAN)
            programs = sum(ceil_div(size, span.value) for size, span in zip(sizes, spans, strict=True))
            programs += self.rule.affine * ceil_div(self.width, sums.NORM_SPAN.value)
            parts = self.coefficient_gradients.grid[0], weight_parts, self.rule.affine and self.norm_gradients.grid[0]
            launch = self._sums[weight_parts, gate_parts] = self._launch(
                sums.add_partials, (programs,), self.tokens, *parts,
                **self._sizes, ROWS=self.rows, BIASES=self.biases, SCALES=self.scales, GATE_PARTS=gate_parts,
            )  # fmt: skip
        return launch

    @cached_property
    def wide_replay(self) -> Launch:
        return self._launch(
            wide.replay, (self.tokens * self.pre_parts,), self.tokens,
            **self._sizes, BC=_WIDE_COLUMNS, PRECISION=self._mix_precision, PTX=self._ptx, num_warps=2,
        )  # fmt: skip

    @cached_property
    def project(self) -> Launch:
        tile, width, rows = self._tile("project"), self.n * self.width, min(padded(self.rows, 16), 64)
        programs = ceil_div(self.tokens, tile.tokens) * ceil_div(self.rows, rows)
        parts, steps = self._split(ceil_div(width, tile.columns), programs, tile.programs)
        return self._launch(
            wide.project, (programs, parts), self.tokens, steps, WIDTH=width, **self._product(tile, rows)
        )

    @cached_property
    def weight_gradient(self) -> Launch:
        tile, width = self._tile("weight_gradient"), self.n * self.width
        row_tiles, column_tiles = ceil_div(self.rows, _WIDE_ROWS), ceil_div(width, tile.columns)
        parts, steps = self._split(ceil_div(self.tokens, tile.tokens), row_tiles * column_tiles, tile.programs)
        return self._launch(
            wide.weight_gradient, (row_tiles, column_tiles, parts), self.tokens, steps,
            WIDTH=width, FACTORS=self.factors, **self._product(tile),
        )  # fmt: skip

    @cached_property
    def read_gradient(self) -> Launch:
        tile = self._tile("read_gradient")
        grid = (ceil_div(self.tokens, tile.tokens) * self.n, ceil_div(self.width, tile.columns))
        return self._launch(
            wide.read_gradient, grid, self.tokens, N=self.n, C=self.width, FACTORS=self.factors, **self._product(tile)
        )

    @cached_property
    def write_gradients(self) -> Launch:
        return self._launch(
            wide.write_gradients, (self.tokens, ceil_div(self.width, _WIDE_SPAN)),
            **self._sizes, PRECISION=self._mix_precision, BC=_WIDE_COLUMNS // 2, SPAN=_WIDE_SPAN,
            num_warps=1, num_stages=2,
        )  # fmt: skip


cached = functools.lru_cache(maxsize=256)(Launches)
