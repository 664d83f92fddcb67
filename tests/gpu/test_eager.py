"""Eager training on the Triton kernels, among the things that only a GPU has."""

import pytest
import torch
from torch import nn

import mhc_compile
from tests.gpu.twins import IDS, X, assert_trains_alike, llamas, on_cpu, pair
from tests.models import Net
from tests.oracles.by_hand import assert_same, outcome


@pytest.mark.gpu
@pytest.mark.parametrize("single_pass", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_training_step(single_pass):
    net, twin = pair(single_pass=single_pass)
    assert_trains_alike(net.cuda(), net, twin)


def test_a_side_stream_and_misaligned_mixers_change_no_bit():
    net = pair(Net(depth=1))[0].cuda()
    expected = outcome(net, lambda: net(X.cuda()))
    mixers = [parameter for _, parameter in mhc_compile.named_parameters(net)]
    flat = nn.utils.parameters_to_vector(mixers).detach()
    nn.utils.vector_to_parameters(torch.cat([flat[:1], flat])[1:], mixers)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(on_cpu(outcome(net, lambda: net(X.cuda()))), on_cpu(expected), 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_on_the_devices_thread(reentrant):
    net, twin = pair(Net(depth=1, reentrant=reentrant))
    assert_trains_alike(net.cuda(), net, twin)


@pytest.mark.gpu
def test_a_whole_step_is_captured():
    """Any wait for the device would raise in the capture."""
    (net, twin), x = pair(Net(depth=1)), X.cuda()
    ours = torch.optim.AdamW(net.cuda().parameters(), 1e-2, capturable=True)
    theirs, graph = torch.optim.AdamW(twin.parameters(), 1e-2), torch.cuda.CUDAGraph()

    def step(model, optimizer, given):
        optimizer.zero_grad()
        model(given).square().sum().backward()
        optimizer.step()

    step(net, ours, x)
    with torch.cuda.graph(graph):
        step(net, ours, x)
    for _ in range(2):
        graph.replay()
    for _ in range(3):
        step(twin, theirs, X)
    with torch.no_grad():
        assert_same(net(x).cpu(), twin(X), 2e-2)


def test_float16_autocast_with_a_gradient_scaler():
    net, twin = pair(Net(depth=1), recompute=False)
    optimizers = torch.optim.SGD(net.cuda().parameters(), 0.1, fused=True), torch.optim.SGD(twin.parameters(), 0.1)
    scaler = torch.amp.GradScaler(init_scale=256)
    with torch.autocast("cuda"):
        loss = net(X.cuda()).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizers[0])
    twin(X).square().mean().backward()
    optimizers[1].step()
    assert_same(on_cpu(dict(net.named_parameters())), dict(twin.named_parameters()), 1e-3)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 2e-2), pytest.param(torch.bfloat16, 0.1, marks=pytest.mark.slow)]
)
def test_a_model_in_16_bits(dtype, tolerance):
    net, twin = pair(Net(depth=1), recompute=False)
    actual = outcome(net.to("cuda", dtype), lambda: net(X.to("cuda", dtype)).float())
    assert_same({name: item.float().cpu() for name, item in actual.items()}, outcome(twin, lambda: twin(X)), tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"streams": 5},
        {"static": True},
        pytest.param({"streams": 5, "mixing": "permutations"}, marks=pytest.mark.slow),
        pytest.param({"streams": 16, "single_pass": True}, marks=pytest.mark.slow),
        pytest.param({"streams": 2, "mixing": "identity"}, marks=pytest.mark.slow),
        pytest.param({"streams": 3, "mixing": "unconstrained"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_streams_and_mixings(options):
    net, twin = pair(Net(depth=1), **options)
    assert_trains_alike(net.cuda(), net, twin)


def test_prepare_keeps_the_devices_random_state():
    net, x, before = Net(depth=1, dropout=0.3).cuda(), X.cuda(), torch.cuda.get_rng_state()
    net.unused = nn.Linear(1, 1).cuda()  # so that prepare also runs in train mode
    mhc_compile.prepare(net, (x,), iterations=2)
    assert torch.equal(before, torch.cuda.get_rng_state())


@pytest.mark.slow
@pytest.mark.inductor
def test_generating_with_a_static_cache():
    net, twin = llamas()
    actual = net.cuda().eval().generate(IDS.cuda(), max_new_tokens=4, cache_implementation="static")
    assert actual.tolist() == twin.eval().generate(IDS, max_new_tokens=4).tolist()


def test_offloading_gives_the_same_gradients():
    net, twin = pair()

    def offloaded(x):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return net(x)

    assert_trains_alike(net.cuda(), offloaded, twin)
