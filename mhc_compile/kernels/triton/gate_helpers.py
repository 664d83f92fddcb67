"""What generated gate code calls.

A *source* is ``(pointer, offsets, live)``, with an offset and a flag for each token. One that holds partial sums also
has the size of a part and their number. A *target* is a source without parts, or None for a result that nobody wants.
"""

# Triton grows a tuple as it unrolls a loop, and takes an annotated assignment for a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

_PARTS_AT_ONCE = tl.constexpr(8)


@triton.jit
def fetch(source: tl.tuple, offsets: tl.tuple, masks: tl.tuple) -> tl.tuple:
    """Blocks of float32 values. Parts are added up with many loads in flight at once."""
    part, totals = source[0], ()
    for block in tl.static_range(len(offsets)):
        if len(source) == 3:
            totals += (tl.load(part + offsets[block], masks[block], other=0.0).to(tl.float32),)
        else:
            totals += (tl.zeros(offsets[block].shape, tl.float32),)
    if len(source) > 3:
        for start in range(0, source[4], _PARTS_AT_ONCE):
            for k in tl.static_range(_PARTS_AT_ONCE):
                added = ()
                for block in tl.static_range(len(offsets)):
                    mask = masks[block] & (start + k < source[4])
                    added += (totals[block] + tl.load(part + offsets[block], mask, other=0.0),)
                totals = added
                part += source[3]
    return totals


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.02, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), tl.log(1 + x))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.05, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), tl.exp(x) - 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    return tl.where(square < 0.01, x * (1 - square * (1 / 3 - square * (2 / 15))), 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    sign = tl.where(tl.floor(y) != y, float("nan"), 1 - 2 * (y - 2 * tl.floor(y / 2)))
    return tl.where(y == 0, 1.0, tl.exp(y * tl.log(tl.abs(x))) * tl.where(x < 0, sign, 1.0))
