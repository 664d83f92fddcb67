"""Bytes moved per token and site at n = 4, in units of C. `triton_tools.traffic` says what is counted.

C is 1024 here to keep the interpreter quick. What does not grow with C weighs more than it does at 4096.
"""

import pytest

pytest.importorskip("triton")

from mhc_compile.kernels.triton import runtime
from mhc_compile.passes import cost
from tests.kernels.triton_tools.traffic import block_mean, count, total

pytestmark = pytest.mark.skipif(not runtime.INTERPRETED, reason="counted in the interpreter")
WIDTH = 1024


def backward(writes):
    return total(count("backward", WIDTH, writes))


def test_forward():
    launches = count("forward", WIDTH)
    assert len(launches) == 2
    assert 14 < total(launches).unique < 14.3  # the streams are 14; the rest is coefficients and the weight
    assert total(launches).requested < 17.4


def test_a_blend_moves_only_its_shift_and_the_gradient_of_that():
    for direction, rows in (("forward", 1), ("backward", 3)):  # both backward sweeps read it
        plain, blended = (total(count(direction, WIDTH, **case)).unique for case in ({}, {"blends": "b"}))
        assert blended - plain == pytest.approx(rows, abs=0.05)


def test_backward_without_recompute():
    assert 21 < backward(1).unique < backward(1).requested <= 24


@pytest.mark.parametrize("block", [8, 12])
def test_backward_averaged_over_a_block(block):
    assert 21 < block_mean(block, WIDTH).unique <= 32


def test_the_cost_model_lacks_only_weights_and_coefficients():
    assert 0 < total(count("forward", WIDTH)).unique - cost.forward_traffic(4) < 0.3
    rest = [backward(writes).unique - cost.backward_traffic(4, writes - 1) for writes in (1, 2, 3, 12)]
    assert min(rest) > 0 and max(rest) - min(rest) < 0.5


def test_single_pass():
    forward, first, second, third = (
        total(count(direction, WIDTH, writes, single_pass=True)).unique
        for direction, writes in (("forward", 1), ("backward", 1), ("backward", 2), ("backward", 3))
    )
    assert cost.forward_traffic(4, True) == 10 < forward < 10.3
    assert [cost.backward_traffic(4, replayed, True) for replayed in range(3)] == [15, 16, 25]
    assert 1 < first - 15 == pytest.approx(second - 16, abs=0.1) and first - 15 == pytest.approx(third - 25, abs=0.1)


def test_static():
    assert 10 < total(count("forward", WIDTH, 1, static=True)).unique < 10.2
    assert 15.5 < sum(total(count("backward", WIDTH, writes, static=True)).unique for writes in (1, 2)) / 2 <= 16


def test_identity_mixing_moves_less():
    assert total(count("backward", WIDTH, mixing="identity")).unique < backward(1).unique - 0.5
