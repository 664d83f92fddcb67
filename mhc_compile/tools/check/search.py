"""The search for the Triton kernels' tiles, one kernel at a time.

A tile also decides how many partial sums the next launch adds, so each is timed within a whole forward or backward.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mhc_compile.kernels import FUSED_STREAMS
from mhc_compile.kernels.triton import runtime, tiles, tuning, verify
from mhc_compile.kernels.triton.tiles import Tile
from mhc_compile.kernels.variants import Sample, Unusable, Variant
from mhc_compile.tools.check import speed
from mhc_compile.tools.check.result import Trial, Tuned

# Tokens, columns, warps, stages and programs on a processor, for 16-bit streams. Float32 takes half the columns.
_PRODUCTS = [(32, 64, 4, 3, 4), (64, 128, 8, 2, 2), (128, 64, 8, 3, 1)]
CANDIDATES = {
    "write_project": [(64, 64, 8, 1, 1), (64, 32, 8, 4, 1), (32, 64, 8, 3, 1), (32, 32, 4, 3, 3), (64, 64, 16, 3, 1)],
    "read": [(1, 1024, 4, 1, 1), (1, 4096, 8, 1, 1), (1, 4096, 4, 1, 1)],
    "replay": [(1, 1024, 4, 1, 1), (1, 2048, 8, 1, 1), (4, 256, 4, 1, 1)],
    "gradients": [(16, 64, 4, 3, 2), (16, 64, 4, 1, 2), (32, 64, 8, 3, 1), (16, 128, 16, 3, 1)],
}
WIDE_CANDIDATES = {
    "read": CANDIDATES["read"],
    **dict.fromkeys(("project", "weight_gradient", "read_gradient"), _PRODUCTS),
}
_FORWARD = ("write_project", "project", "read")
MARGIN = 0.99  # a tile must beat the built-in one by 1%


def tune(variant: Variant, sample: Sample, progress: Callable[[str], object]) -> Tuned:
    """Write the fastest tiles that pass their check to the file that later runs read."""
    table, itemsize = tiles.table(runtime.chip(variant.device)), variant.dtype.itemsize
    chosen, trials = dict(verify.with_tiles(variant, ()).overrides), []
    for kernel, sizes in (WIDE_CANDIDATES if variant.rule.streams > FUSED_STREAMS else CANDIDATES).items():
        progress(f"Timing the tiles of {kernel}")
        first = chosen.get(kernel) or table[kernel, itemsize]
        others = (Tile(tokens, columns * 2 // itemsize, *rest) for tokens, columns, *rest in sizes)
        found = list(_try(variant, sample, chosen, kernel, list(dict.fromkeys([first, *others]))))
        best = min((trial for trial in found if trial.relative is not None), key=lambda trial: trial.relative or 1)
        chosen[kernel] = Tile(*best.tile) if (best.relative or 1) < MARGIN else first
        trials += [trial._replace(chosen=trial.tile == chosen[kernel]) for trial in found]
    return Tuned(str(tuning.save(variant, tuple(chosen.items()))), trials)


def _try(
    variant: Variant, sample: Sample, chosen: dict[str, Tile], kernel: str, candidates: list[Tile]
) -> Iterator[Trial]:
    calls, problems = {}, {}
    for tile in candidates:
        overrides = tuple((chosen | {kernel: tile}).items())
        try:
            path = verify.with_tiles(variant, overrides)
        except Unusable as unusable:
            problems[tile] = unusable.summary
            continue
        if path.overrides == overrides:
            calls[str(tile)] = speed.directions(sample, path)["forward" if kernel in _FORWARD else "backward"]
        else:
            problems[tile] = "It does not fit"
    times = speed.seconds(calls, variant.device)
    for tile in candidates:
        relative = None if tile in problems else float(np.median(times[str(tile)] / times[str(candidates[0])]))
        yield Trial(kernel, tile, relative, problems.get(tile))
