"""What a recompute schedule costs, as sympy expressions, so that it also holds for symbolic shapes.

A run of sites is cut into blocks. The backward keeps the streams at the start of each block, and every
site's branch output and coefficients. It rebuilds a site's streams on chip by replaying the writes
since the block's start, so longer blocks trade reads for memory, and nothing transient is stored.
"""

import functools
import math
from dataclasses import dataclass

import sympy

from mhc_compile.definition import Rule

LONGEST_BLOCK = 12  # beyond this a replay costs more than the rest of the backward
TOKENS = sympy.Symbol("tokens", positive=True)
BLOCKS = sympy.Symbol("blocks", positive=True)


@dataclass(frozen=True)
class Run:
    """Consecutive sites with nothing but reshapes on the trunk between them."""

    sites: int
    rule: Rule
    width: int
    itemsize: int  # of the streams
    opens: bool = True  # it starts from n copies of one tensor, which cost one
    norms: int = 0  # the reads with a norm folded in, whose input the plain model would keep
    compact: bool = False  # the streams are kept in bfloat16, which the branch outputs are too

    @property
    def saved_bytes(self) -> sympy.Expr:
        """What the backward keeps beyond the plain model, in ``TOKENS`` and ``BLOCKS``."""
        n = self.rule.streams
        rows = n * BLOCKS - (n - 1 if self.opens and not self.compact else 0) + self.sites
        channel = rows * (2 if self.compact else self.itemsize) - self.norms * self.itemsize
        coefficients = (self.rule.gates + self.rule.statistics) * max(4, self.itemsize)
        return TOKENS * (channel * self.width + (self.sites + self.opens) * coefficients)

    @property
    def budget(self) -> sympy.Expr:
        """The bytes that ``"auto"`` aims at: (1 + n/8)·C per token and site, so 1.5C for four streams."""
        return TOKENS * self.sites * (1 + sympy.Rational(self.rule.streams, 8)) * self.width * self.itemsize


@functools.cache
def block_lengths(run: Run, recompute: int | str) -> tuple[int, ...]:
    """The blocks for a ``recompute`` option. ``"auto"`` takes the shortest that fit the budget."""
    if isinstance(recompute, str):
        spare = sympy.expand((run.budget - run.saved_bytes) / TOKENS)  # linear in BLOCKS, and free of TOKENS
        affordable = math.floor(-spare.coeff(BLOCKS, 0) / spare.coeff(BLOCKS, 1))
        most = math.ceil(run.sites / 2) if run.compact else run.sites  # a compact copy costs more than one replay
        blocks = min(most, max(affordable, math.ceil(run.sites / LONGEST_BLOCK)))
        return tuple((run.sites + index) // blocks for index in reversed(range(blocks)))
    length = recompute or 1
    return tuple(min(length, run.sites - start) for start in range(0, run.sites, length))


def forward_traffic(streams: int, single_pass: bool = False) -> int:
    """The values per token and channel that Triton's forward moves at a site. A static one moves as single-pass."""
    return (2 * streams + 1) + (1 if single_pass else streams + 1)


def backward_traffic(streams: int, replayed: int, single_pass: bool = False) -> int:
    """The same for the backward of a site that comes ``replayed`` writes into its block."""
    first = streams + replayed + 1 + (not single_pass)
    last = 3 * streams + 3
    if replayed > 1:  # the first sweep stores what it rebuilt
        return first - single_pass + streams + last
    return first * (not single_pass) + last + replayed
