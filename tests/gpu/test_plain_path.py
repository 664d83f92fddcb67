"""The plain path as Inductor's Triton code, which is what MPS, XPU and a fallback run."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from mhc_compile.definition import MIXINGS, Rule
from tests.gpu.twins import X, assert_trains_alike, compiled, pair, simulated
from tests.kernels.contract import assert_near, random_chain, results, run_ops, with_blends
from tests.models import Net
from tests.oracles.by_hand import outcome

pytestmark = pytest.mark.inductor


def traced_chain(rule, blends, device, dynamic=False, **shape):
    """Checks a chain of one block. Returns Inductor's code for both directions, and the shapes that were saved."""
    chain = with_blends(random_chain(rule, (5, 7), 8, len(blends), device=device, **shape), blends)

    class Text:
        text, streams = rule.text, rule.streams

    def run(trunk, branches, mixers, blends):
        flat = [[item.flatten(0, 1) if item.ndim else item for item in group] for group in (branches, *blends)]
        return run_ops(trunk.flatten(0, 1), flat[0], mixers, Text, "reference", blends=flat[1:])

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda item: saved.append(item.shape) or item, lambda item: item):
        actual, code = run_and_get_code(results, torch.compile(run, fullgraph=True, dynamic=dynamic), *chain)
    assert_near(actual, results(run, *chain), 1e-4 if chain[0].dtype is torch.float32 else 4e-2)
    assert len(code) == 2 and not any("torch.ops.mhc" in text for text in code)
    return code, saved


@pytest.mark.parametrize("device", ["cuda", pytest.param("cpu", marks=pytest.mark.slow)])
def test_inductor_compiles_each_stage_once_and_keeps_recompute(device):
    code, saved = traced_chain(Rule(3, iterations=3), "---", device)
    for text, stage in zip(code, ("coefficients", "coefficient_gradients"), strict=True):
        (name,) = re.findall(rf"^def (mhc_{stage}_\d+)\(", text, re.M)
        assert len(re.findall(rf"= {name}\(", text)) == 4
    assert sum(shape.numel() for shape in saved if shape[-1] == 8) <= (3 + 3) * 35 * 8  # the base, and each branch


def test_symbolic_sizes_and_a_blend():
    traced_chain(Rule(2, iterations=2, single_pass=True), "b", "cuda", dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("mixing", MIXINGS)
def test_each_mixing_in_bfloat16(mixing):
    traced_chain(Rule(3, mixing, 2), "-b", "cuda", dtype=torch.bfloat16)


@pytest.mark.slow
@simulated
def test_it_launches_far_less_than_the_uncompiled_path():
    from simulator.device import log

    net, launches = pair(Net(depth=1), iterations=20, kernels="reference")[0].cuda(), []
    for run in (net, compiled(net)):
        for _ in range(2):
            log.clear()
            outcome(net, lambda run=run: run(X.cuda()))
        launches.append(len(log))
    assert 2 * launches[1] < launches[0]


@pytest.mark.slow
def test_cuda_graphs():
    net, twin = pair(Net(depth=1), kernels="reference")
    run = compiled(net.cuda(), mode="reduce-overhead")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_trains_alike(net, run, twin)
