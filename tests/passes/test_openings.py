"""A chain opens on n copies of one tensor, whose projection and gradient are those of one."""

import pytest
import torch

from mhc_compile import ops
from mhc_compile.definition import Rule
from mhc_compile.kernels import cpp
from tests.kernels.contract import assert_near
from tests.models import WIDTH, compiled, inputs, mixed

RUNS = {"eager": lambda net: net, "compiled": compiled}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("streams", [3, 4])
def test_what_the_kernels_are_given(run, streams, monkeypatch):
    net, x, seen, backward = mixed(streams=streams), inputs(), [], cpp.backward

    def watch(base, *rest):
        gradients = backward(base, *rest)
        seen.append(gradients[0].shape[-2:])
        return gradients

    monkeypatch.setattr(cpp, "backward", watch)
    RUNS[run](net)(x).sum().backward()
    opening = (streams, WIDTH if WIDTH % streams else WIDTH // streams)
    assert seen[-2:] == [(1, WIDTH), opening] and set(seen[:-2]) == {(streams, WIDTH)}


@pytest.mark.parametrize(
    ("rule", "width"),
    [(Rule(), 37), (Rule(), 7000), (Rule(mixing="identity"), 37), (Rule(6), 37), (Rule(static=True), 37)],
    ids=lambda item: getattr(item, "text", item),
)
def test_the_gradient_of_copies_is_their_sum(rule, width):
    draw = torch.Generator().manual_seed(0)
    shapes = (19, 1, width), *rule.shapes(width), (19, width), (19, rule.gates)
    start, *rest = leaves = [(0.1 * torch.randn(shape, generator=draw)).requires_grad_() for shape in shapes]

    def gradients(rule, path):
        results = ops.step(ops.DIRECT, (start.expand(-1, rule.streams, -1), *rest), (), rule.text, path)[:3]
        return torch.autograd.grad(sum(item.sin().sum() for item in results), leaves)

    assert_near(gradients(rule._replace(copies=True), "cpp"), gradients(rule, "reference"), 1e-4)
