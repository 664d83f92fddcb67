"""Whole models through Inductor, the Triton kernels and CUDA graphs."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees

import mhc_compile
from mhc_compile import kernels
from tests.gpu.twins import X, assert_infers_alike, assert_trains_alike, compiled, pair
from tests.models import Net, with_float32_trunk

pytestmark = pytest.mark.inductor


def assert_replays(step):
    """It is right as CUDA graphs warm up, record and replay, and they stop being recorded."""
    counters.clear()
    recorded = []
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        step()
        recorded.append(cudagraph_trees.get_manager(0).new_graph_id().id - len(recorded))
    assert 0 < recorded[2] == recorded[-1] and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("stream_dtype", [None, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
def test_autocast(stream_dtype):
    net, twin = pair(with_float32_trunk(Net(depth=1)))
    run = torch.autocast("cuda", torch.bfloat16)(compiled(net.cuda(), options={"stream_dtype": stream_dtype}))
    assert_trains_alike(net, run, twin, tolerance=0.08)


@pytest.mark.gpu
def test_cuda_graphs_from_a_cold_start(tmp_path, monkeypatch):
    """Every kernel is checked before the first capture."""
    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path))
    kernels.load.cache_clear()
    net, twin = pair(Net(depth=1))
    run = compiled(net.cuda(), mode="reduce-overhead")
    assert_replays(lambda: assert_trains_alike(net, run, twin))


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cuda_graphs_block_by_block(trains):
    net, twin = pair(Net(depth=3))
    for block in net.cuda().blocks:
        block.compile(backend=mhc_compile.backend.backend, mode="reduce-overhead")
    assert_replays(lambda: assert_trains_alike(net, net, twin) if trains else assert_infers_alike(net, twin))


@pytest.mark.slow
def test_mixers_join_a_fused_capturable_optimizer():
    net = Net(depth=1).cuda()
    optimizer = torch.optim.AdamW(net.parameters(), torch.tensor(1e-2, device="cuda"), fused=True, capturable=True)
    run = compiled(net, options={"iterations": 2, "triton.cudagraphs": True})
    for _ in range(3):
        run(X.cuda()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = [item for name, item in mhc_compile.named_parameters(net) if name.endswith("weight")]
    assert len(weights) == 3 and all(item.any() for item in weights)  # they start at zero
