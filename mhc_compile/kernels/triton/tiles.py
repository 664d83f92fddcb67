"""Tile sizes, and how a launch is cut into programs. ``mhc-compile check --tune`` searches for better ones."""

import functools
from typing import NamedTuple

from mhc_compile.kernels.triton.runtime import Chip


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int = 1
    programs: int = 1
    """How many programs to aim for on each processor, where the launch has a choice."""


Overrides = tuple[tuple[str, Tile], ...]  # kernels' tiles, in place of those of the tables

# Keyed by kernel and by the bytes of one stream value. These fill the 227 KiB of shared memory of sm_90 and sm_100.
TILES = {
    ("write_project", 2): Tile(64, 64, 8, 3, 1),
    ("write_project", 4): Tile(64, 32, 8, 3, 1),
    ("read", 2): Tile(1, 2048, 4, 1, 1),
    ("read", 4): Tile(1, 1024, 4, 1, 1),
    ("replay", 2): Tile(1, 2048, 4, 1, 1),
    ("replay", 4): Tile(1, 1024, 4, 1, 1),
    ("gradients", 2): Tile(16, 128, 8, 3, 1),
    ("gradients", 4): Tile(16, 64, 8, 3, 1),
    # The products of five or more streams.
    **{("project", size): Tile(64, 64, 2 * size, 2, 2) for size in (2, 4)},
    **{
        (kernel, size): Tile(64, 64, 2 * size, 2, 4)
        for kernel in ("weight_gradient", "read_gradient")
        for size in (2, 4)
    },
}

# The A100 has 163 KiB.
TILES_163K = TILES | {
    ("write_project", 2): Tile(64, 64, 8, 2, 1),
    ("write_project", 4): Tile(64, 32, 8, 2, 1),
    ("gradients", 2): Tile(16, 64, 8, 3, 1),
    ("gradients", 4): Tile(16, 64, 8, 2, 1),
}

# sm_86, sm_89 and sm_120 have 99 KiB for all the programs of a processor together.
TILES_99K = TILES | {
    ("write_project", 2): Tile(32, 32, 4, 2, 2),
    ("write_project", 4): Tile(32, 32, 4, 1, 2),
    ("gradients", 2): Tile(16, 64, 8, 2, 1),
    ("gradients", 4): Tile(16, 32, 8, 2, 1),
}

# AMD's CDNA chips have 64 KiB, and warps of 64 threads.
TILES_CDNA = TILES | {
    ("write_project", 2): Tile(32, 64, 4, 1, 2),
    ("write_project", 4): Tile(32, 32, 4, 1, 2),
    ("gradients", 2): Tile(16, 64, 4, 1, 2),
    ("gradients", 4): Tile(16, 64, 4, 1, 2),
}

# The T4 and AMD's RDNA chips take float32 products without matrix units, in registers.
TILES_SMALL = TILES | {
    ("write_project", 2): Tile(16, 32, 8, 1, 2),
    ("write_project", 4): Tile(16, 32, 8, 1, 2),
    ("gradients", 2): Tile(16, 32, 16, 1, 1),
    ("gradients", 4): Tile(16, 32, 16, 1, 1),
}


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 1) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())


def table(target: Chip) -> dict[tuple[str, int], Tile]:
    if not target.is_ampere_or_later:
        return TILES_CDNA if target.architecture.startswith("gfx9") else TILES_SMALL
    kib = target.shared_bytes // 1024
    return TILES if kib >= 227 else TILES_163K if kib >= 163 else TILES_99K


def smaller(tile: Tile, lacks_threads: bool) -> Tile | None:
    """The next tile to try where one does not fit. No side of a dot is under 16."""
    if lacks_threads:
        return tile._replace(warps=tile.warps // 2) if tile.warps > 1 else None
    if tile.stages > 1:
        return tile._replace(stages=tile.stages - 1)
    if tile.tokens > max(tile.columns, 16):
        return tile._replace(tokens=tile.tokens // 2)
    return tile._replace(columns=tile.columns // 2) if tile.columns > 16 else None


@functools.cache
def fitted(tile: Tile, width: int) -> Tile:
    """Trade columns for tokens until at most an eighth of the lanes lie past the end of a row."""
    while tile.columns > 32 and 8 * (-width % tile.columns) > width:
        tile = tile._replace(tokens=2 * tile.tokens, columns=tile.columns // 2)
    return tile


@functools.lru_cache(maxsize=4096)
def split(steps: int, programs: int, slots: int) -> tuple[int, int]:
    """Cut the loop of each of ``programs`` programs into parts: how many parts, and the steps in each.

    A chip runs ``slots`` programs at once, so the time is the number of waves times a program's length.
    Starting a program and storing its partial sums count as two steps.
    """

    def duration(length: int) -> tuple[int, int]:
        return ceil_div(programs * ceil_div(steps, length), slots) * (length + 2), -length

    length = min({ceil_div(steps, parts) for parts in range(1, min(steps, slots) + 1)}, key=duration)
    return ceil_div(steps, length), length
