"""The Triton kernels on a device, against float64. The simulator takes small sizes, where a card takes a model's."""

import pytest
import torch

import simulator
from mhc_compile.definition import Rule
from tests.kernels.contract import assert_near, check_chain, random_chain, results, run_ops
from tests.models import WIDTH

path = pytest.importorskip("mhc_compile.kernels.triton")

pytestmark, slow = pytest.mark.gpu, pytest.mark.slow
FULL_CHIP = {"tokens": (5,), "width": WIDTH} if simulator.is_running() else {"tokens": (4099,), "width": 768}


@pytest.mark.parametrize(
    ("dtype", "branch_dtype"),
    [(torch.float32, torch.bfloat16), pytest.param(torch.bfloat16, None, marks=slow)],
    ids=str,
)
def test_a_full_chip(dtype, branch_dtype):
    check_chain("triton", sites=3, dtype=dtype, branch_dtype=branch_dtype, device="cuda", **FULL_CHIP)


def test_identical_bits():
    chain, rule = random_chain(sites=1, branch_dtype=torch.bfloat16, device="cuda", **FULL_CHIP), Rule(iterations=2)
    first, *others = (results(lambda *given: run_ops(*given, rule, "triton"), *chain) for _ in range(4))
    for other in others:
        assert_near(other, first, 0)


@slow
def test_single_pass_with_blends():
    rule = Rule(iterations=2, single_pass=True)
    check_chain("triton", rule, blends="b-b", tokens=(2,), width=70, dtype=torch.bfloat16, device="cuda")


@pytest.mark.skipif(simulator.is_running(), reason="the interpreter would take days")
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB")
    rule, tokens, width = Rule(), 131_080, 4096
    _, _, (mixer,) = random_chain(rule, tokens=(1,), width=width, sites=0, device="cuda")
    streams = torch.randn(tokens, 4, width, dtype=torch.bfloat16, device="cuda")
    branch, gates = streams[:, 0].contiguous(), torch.rand(tokens, rule.gates, device="cuda")

    def last_tokens(streams, branch, gates):
        written, read, following, statistics = path.forward(streams, branch, gates, *mixer, rule)
        gradients = path.backward(streams, [branch], [gates], *mixer, statistics, written, read, following, rule)
        return [tensor[-8:].clone() for tensor in (written, read, following, *gradients[:3])]

    assert_near(last_tokens(streams, branch, gates), last_tokens(streams[-8:], branch[-8:], gates[-8:]), 2e-2)


@pytest.mark.parametrize("rule", [Rule(), pytest.param(Rule(5, "permutations"), marks=slow)])
def test_cuda_graph_capture(rule):
    trunk, (branch,), (mixer, _) = random_chain(rule, (3,), WIDTH, sites=1, device="cuda")
    streams, gates = trunk[:, None].expand(-1, rule.streams, -1), torch.rand(len(trunk), rule.gates, device="cuda")

    def both():
        written, read, following, statistics = path.forward(streams, branch, gates, *mixer, rule)
        return read, *path.backward(streams, [branch], [gates], *mixer, statistics, written, read, following, rule)

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = both()
    trunk.normal_()
    graph.replay()
    assert_near(captured, both(), 0)
