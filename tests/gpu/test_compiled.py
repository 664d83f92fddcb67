"""Whole models on a CUDA device, through Inductor and the Triton kernels."""

import pytest
import torch

from mhc_compile.backend import backend
from tests.models import Net, by_hand, inputs, mixed
from tests.oracles.by_hand import assert_same, outcome, randomise

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.inductor,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_training_steps(mode):
    net, x = Net(width=64).cuda(), inputs(4, 33).cuda()
    run = torch.compile(net, backend=backend, mode=mode)
    run(x).sum().backward()
    expected = outcome(randomise(net), lambda: by_hand(net, x))
    for _ in range(4):  # CUDA graphs warm up, record, then replay
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(outcome(net, lambda: run(x).clone()), expected)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("stream_dtype", [None, torch.bfloat16])
def test_autocast(stream_dtype):
    net, x = Net(width=64).cuda(), inputs(4, 33).cuda()
    run = torch.autocast("cuda", torch.bfloat16)(
        torch.compile(net, backend=backend, options={"stream_dtype": stream_dtype})
    )
    run(x)
    assert_same(outcome(randomise(net), lambda: run(x).float()), outcome(net, lambda: by_hand(net, x)), 0.08)


def test_block_by_block_inference_stops_recording_cuda_graphs():
    net, x = mixed(Net(width=64)).cuda().eval(), inputs(4, 33).cuda()
    for block in net.blocks:
        block.compile(backend=backend, mode="reduce-overhead")
    recorded = []
    with torch.no_grad():
        expected = by_hand(net, x)
        for _ in range(8):
            torch.compiler.cudagraph_mark_step_begin()
            assert_same(net(x), expected)
            manager = torch._inductor.cudagraph_trees.get_manager(x.device.index)
            recorded.append(manager.new_graph_id().id - len(recorded))
    assert recorded[3] == recorded[-1]
