"""Modes, dtypes, optimizers and memory."""

import copy
import gc

import pytest
import torch
from torch import nn

import mhc_compile
from mhc_compile import definition
from mhc_compile.definition import MIXINGS
from mhc_compile.runtime import states
from tests.models import WIDTH, Block, Net, assert_by_hand, by_hand, compiled, inputs, mixed
from tests.oracles.by_hand import Chain, assert_same, chains, outcome, randomise, stored_plan


def mixers(model):
    return {name: parameter.detach().clone() for name, parameter in mhc_compile.named_parameters(model)}


def loss(run):
    return (run(inputs()) - 1).square().mean()


def test_prepare_changes_only_the_mixers():
    net = nn.Sequential(Net(dropout=0.5), nn.BatchNorm1d(7))
    net[0].blocks[1].eval()
    net[1].register_forward_hook(lambda module, args, output: output + module.num_batches_tracked.add_(1))
    state, modes, random = (
        copy.deepcopy(net.state_dict()),
        [item.training for item in net.modules()],
        torch.get_rng_state(),
    )
    assert mhc_compile.prepare(net, (inputs(),)) is net
    assert torch.equal(torch.get_rng_state(), random)
    assert [item.training for item in net.modules()] == modes
    assert all(torch.equal(net.state_dict()[key], value) for key, value in state.items())
    assert all(parameter.grad is None for parameter in net.parameters())
    before = mixers(randomise(net))
    torch.testing.assert_close(mixers(mhc_compile.prepare(net, (inputs(),))), before)


def test_initial_values():
    net = mhc_compile.prepare(Net(depth=2), (inputs(),))
    chain = [(0, "mhc_open"), (0, "mhc0"), (0, "mhc1"), (1, "mhc0"), (1, "mhc1")]
    for place, (block, name) in enumerate(chain):
        weight, bias, scale = (getattr(net.blocks[block], f"{name}_{part}") for part in ("weight", "bias", "scale"))
        assert not weight.any()
        assert scale.tolist() == pytest.approx([0.01] * 3)
        assert bias[:4].sigmoid().tolist() == pytest.approx([0.7 if i == place % 4 else 0.1 for i in range(4)])
        assert torch.equal(bias[4:], torch.cat([torch.zeros(4), 4 * torch.eye(4).flatten()]))


@pytest.mark.parametrize("mixing", MIXINGS)
def test_every_mixing_starts_as_the_plain_model_and_trains(mixing):
    net = Net(depth=2)
    plain, run = net(inputs()), compiled(net, mixing=mixing, streams=3)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0)
    assert_same(run(inputs()), plain)
    for _ in range(3):
        loss(run).backward()
        optimizer.step()
    assert net.blocks[1].mhc0_weight.abs().amax(1).min() > 0
    assert_same(
        compiled(mhc_compile.load(Net(depth=2), net.state_dict()), kernels="reference")(inputs()), run(inputs())
    )


def test_one_stream_is_the_plain_model():
    net = Net()
    plain, keys = net(inputs()), list(net.state_dict())
    assert torch.equal(compiled(net, streams=1)(inputs()), plain)
    assert torch.equal(compiled(mhc_compile.prepare(net, (inputs(),), streams=1))(inputs()), plain)
    assert list(net.state_dict()) == keys


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("breaks", [False, True])
def test_the_first_call_may_be_an_evaluation(mode, breaks):
    net = Net(depth=2).eval()
    net.blocks[1].mlp.breaks = breaks
    run = compiled(net)
    with mode():
        run(inputs())
    assert_by_hand(randomise(net).train(), run)
    with mode():
        assert_same(run(inputs()), by_hand(net, inputs()))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("evaluate_first", [False, True])
def test_the_fused_inference_path_of_torchs_encoder(norm_first, evaluate_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, batch_first=True, norm_first=norm_first)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first).eval(), torch.randn(2, 5, WIDTH)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    with torch.set_grad_enabled(not evaluate_first):
        compiled(model)(x, src_key_padding_mask=padding)
    assert chains(model) == (4,)
    expected = randomise(model).train()(x, src_key_padding_mask=padding)
    with torch.no_grad():
        for run in (model.eval(), compiled(model)):
            assert_same(run(x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.bfloat16, 0.08), (torch.float16, 0.02)])
def test_a_model_cast_after_its_mixers_were_attached(dtype, tolerance):
    net = mixed(Net(depth=2))
    run = compiled(net)
    run(inputs())
    net.to(dtype)
    exact = copy.deepcopy(net).double()
    actual = {name: value.double() for name, value in outcome(net, lambda: run(inputs().to(dtype))).items()}
    assert_same(actual, outcome(exact, lambda: by_hand(exact, inputs().to(dtype).double())), tolerance)


def test_mixers_of_a_bfloat16_model_are_float32():
    net = mhc_compile.prepare(Net(depth=1).bfloat16(), (inputs().bfloat16(),))
    bias = net.blocks[0].mhc0_bias
    bias.data.fill_(3.0)
    bias.grad = torch.full_like(bias, -1.0)
    torch.optim.SGD([bias], lr=0.001).step()
    assert bias[0].item() == pytest.approx(3.001)
    assert net(inputs().bfloat16()).dtype == torch.bfloat16


@pytest.mark.inductor
@pytest.mark.parametrize(("stream_dtype", "saved"), [(None, torch.float32), (torch.bfloat16, torch.bfloat16)])
def test_autocast(stream_dtype, saved):
    model, x = nn.Sequential(Block(), Block()), torch.randn(2, 9, WIDTH)
    randomise(mhc_compile.prepare(model, (x,)))
    run, streams = compiled(model, stream_dtype=stream_dtype, recompute=False), set()

    def under_autocast():
        def watch(tensor):
            streams.update([tensor.dtype] if tensor.shape == (2, 9, 4, WIDTH) else [])
            return tensor

        with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(watch, lambda t: t):
            return run(x)

    actual = outcome(model, under_autocast)
    assert actual["output"].dtype == torch.float32
    assert streams == {saved}
    assert_same(actual, outcome(model, lambda: model(x)), 0.08)


@pytest.mark.parametrize("kernels", ["cpp", "reference"])
def test_autocast_does_not_reach_the_coefficients(kernels):
    class Smooth(nn.Module):  # pooling stays in float32 under autocast
        def forward(self, x):
            x = x + nn.functional.max_pool1d(x, 3, 1, 1)
            return x + nn.functional.max_pool1d(x, 5, 1, 2)

    model, x = Smooth(), torch.randn(2, WIDTH, 9)
    randomise(mhc_compile.prepare(model, (x,), kernels=kernels))
    assert_same(outcome(model, lambda: torch.autocast("cpu")(model)(x)), outcome(model, lambda: model(x)), 1e-6)


def test_gradients_are_the_same_for_every_recompute_setting():
    net, results = mixed(Net(dropout=0.3)), []
    for recompute in (False, 1, 2, 4, 100, "auto"):
        torch.manual_seed(1)
        results.append(outcome(net, lambda r=recompute: compiled(net, recompute=r)(inputs())))
    torch.manual_seed(1)
    expected = outcome(net, lambda: by_hand(net, inputs()))
    for result in results:
        assert_same(result, expected, 1e-5)


def test_the_start_is_neither_symmetric_nor_saturated():
    class Bare(nn.Linear):  # no norm in front
        def forward(self, x):
            return x + super().forward(x).tanh()

    model, x = nn.Sequential(*(Bare(WIDTH, WIDTH) for _ in range(4))), torch.randn(32, WIDTH)
    plain, optimizer, run = model(x), torch.optim.AdamW(model.parameters(), weight_decay=0), compiled(model)
    assert_same(run(x), plain)
    start = model[1].mhc0_bias[8:].detach().clone()
    for step in range(200):
        (run(x) - x.roll(1, -1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 20:
            chain = Chain(x, model[0])
            chain.site(nn.Linear.forward(model[0], chain.hidden).tanh(), model[0], "mhc0")
            assert (chain.streams[0] - chain.streams[1]).abs().max() > 1e-4
    matrices = [definition.sinkhorn(logits.view(4, 4), definition.Rule()) for logits in (start, model[1].mhc0_bias[8:])]
    assert (matrices[0] - matrices[1]).abs().max() > 1e-4


def test_functional_call_uses_the_given_mixers():
    net = mixed(Net(depth=1))
    other = randomise(copy.deepcopy(net), seed=4)
    assert_same(torch.func.functional_call(net, dict(other.named_parameters()), (inputs(),)), by_hand(other, inputs()))


def test_the_plan_is_the_same_in_every_mode():
    plans = []
    for training, autocast in ((True, False), (False, False), (True, True)):
        net = Net(dropout=0.1, between=nn.Dropout(0.1)).train(training)
        with torch.autocast("cpu", enabled=autocast):
            compiled(net)(inputs())
        plans.append(stored_plan(net))
    assert plans[0] == plans[1] == plans[2]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("compiler", ["none", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_a_thousand_steps_leave_nothing_behind(backward, compiler):
    """Even with the collector off, as the streams must go with their step."""
    net = Net(depth=1)
    net.blocks[0].mlp.breaks = True
    run, x = compiled(net), inputs()

    def tensors_after(steps):
        for _ in range(steps):
            output = run(x)
            if backward:
                output.sum().backward()
        del output
        return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())

    tensors_after(3)
    gc.collect()
    gc.disable()
    try:
        before, filed = tensors_after(1), len(states.filed)
        assert tensors_after(1000) == before
        assert len(states.filed) == filed
    finally:
        gc.enable()
