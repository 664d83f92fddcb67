"""Norms folded into reads. The eager model, which folds none, is the oracle."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import mhc_compile
from mhc_compile import kernels
from mhc_compile.definition import Rule
from mhc_compile.passes import cost
from mhc_compile.passes.recompute import RULE
from tests.models import Net, compiled, inputs, with_float32_trunk
from tests.oracles.by_hand import assert_same, outcome, randomise

WIDTH = 20


def llama(x, gain, offset):
    wide = x.to(torch.float32)
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-2)).to(x.dtype)


def gemma(x, gain, offset):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=2, keepdim=True) + 1e-2) * (1.0 + gain.float())).type_as(x)


def centred(x, gain, offset):
    x = x - x.mean(-1, keepdim=True)
    return offset + gain * (x / torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-2))


def by_variance(x, gain, offset, unbiased=False):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True, unbiased=unbiased) + 1e-2) ** -0.5 * gain + offset


def without_gradient(x, gain, offset):
    with torch.no_grad():
        return functional.layer_norm(x, (WIDTH,), gain, offset)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


FOLDED = {  # with the rule's norm and its count of a gain and an offset
    "layer": (lambda x, *affine: functional.layer_norm(x, (WIDTH,), *affine, eps=1e-2), "layer", 2),
    "bare layer": (lambda x, *_: functional.layer_norm(x, x.shape[-1:]), "layer", 0),
    "rms": (lambda x, gain, _: functional.rms_norm(x, (WIDTH,), gain), "rms", 1),
    "llama": (llama, "rms", 1),
    "gemma": (gemma, "rms", 1),
    "centred": (centred, "layer", 2),
    "by variance": (by_variance, "layer", 2),
    "offset alone": (lambda x, _, offset: functional.rms_norm(x, (WIDTH,)) + offset, "rms", 0),
    "two gains": (lambda x, gain, other: functional.rms_norm(x, (WIDTH,), gain) * other, "rms", 1),
    "a scalar gain": (lambda x, gain, _: gain[0] * functional.rms_norm(x, (WIDTH,)), "rms", 0),
    "both used": (lambda x, gain, _: (y := functional.rms_norm(x, (WIDTH,))) * gain + y.sin(), "rms", 0),
}
NEAR_MISSES = {
    "unbiased": lambda *given: by_variance(*given, unbiased=True),
    "eps outside the root": lambda x, *_: x / (mean_square(x).sqrt() + 0.1),
    "half centred": lambda x, *_: x * torch.rsqrt(x.var(-1, keepdim=True, unbiased=False) + 0.1),
    "another axis": lambda x, *_: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1),
    "two axes": lambda x, *_: functional.layer_norm(x, x.shape[-2:]),
    "a detached deviation": lambda x, *_: x * torch.rsqrt(mean_square(x).detach() + 0.1),
    "a deviation that is used again": lambda x, *_: x * (root := torch.rsqrt(mean_square(x) + 0.1)) + root,
    "a read that is used again": lambda x, *_: functional.layer_norm(x, (WIDTH,)) + x.sin(),
    "an inverted quotient": lambda x, *_: (mean_square(x).sqrt() / x).tanh(),
    "a reversed difference": lambda x, *_: (y := torch.rsub(x, x.mean(-1, True))) * torch.rsqrt(mean_square(y) + 0.1),
    "a scaled eps": lambda x, *_: x * torch.rsqrt(torch.add(mean_square(x), 0.1, alpha=5)),
    "no gradient": without_gradient,
}


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain, self.offset = function, *(nn.Parameter(torch.randn(WIDTH)) for _ in range(2))

    def forward(self, x):
        return self.function(x, self.gain, self.offset)


def normed(function, depth=2, **options):
    net = with_float32_trunk(Net(depth, WIDTH))
    for block in net.blocks:
        block.mlp.norm = Norm(function)
    return randomise(mhc_compile.prepare(net, (inputs(),), **options))


def rules(net, **options):
    """Those of the reads that `normed` has put its function after."""
    (graph,) = mhc_compile.explain(net, (inputs(),), **options).graphs
    steps = graph.after.graph.find_nodes(op="call_function", target=torch.ops.mhc.write_read.default)
    return [Rule.parse(step.args[RULE]) for step in steps[::2]]


def assert_as_eager(net, tolerance=1e-4, run=None):
    assert_same(
        outcome(net, lambda: (compiled(net) if run is None else run)(inputs())),
        outcome(net, lambda: net(inputs())),
        tolerance,
    )


@pytest.mark.parametrize("name", FOLDED)
def test_a_norm_is_folded_however_it_is_written(name):
    function, norm, affine = FOLDED[name]
    net = normed(function)
    assert [(rule.norm, rule.affine) for rule in rules(net)] == [(norm, affine)] * 2
    assert_as_eager(net)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_in_the_graph(name):
    net = normed(NEAR_MISSES[name])
    assert [rule.norm for rule in rules(net)] == ["", ""]
    assert_as_eager(net, 1e-3)


@pytest.mark.parametrize(
    "options", [{"single_pass": True}, {"static": True}, {"streams": 6}, {"mixing": "identity"}], ids=str
)
def test_other_architectures(options):
    net = normed(centred, **options)
    assert rules(net)[0].norm == "layer"
    assert_as_eager(net)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_cast_of_autocast_is_folded_where_every_use_has_it(dtype):
    net, name = normed(llama), str(dtype).removeprefix("torch.")
    with torch.autocast("cpu", dtype):
        assert rules(net)[0].read_dtype == name
        assert rules(normed(lambda *given: llama(*given).sin()))[0].read_dtype == "float32"
        assert_as_eager(net, 0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_default_eps_of_rms_norm_is_that_of_float32(dtype):
    size = torch.finfo(torch.float32).eps ** 0.5
    assert functional.rms_norm(torch.full((4,), size, dtype=dtype), (4,))[0].item() == pytest.approx(0.5**0.5, rel=0.01)


def test_a_gain_that_changes_before_its_use_is_not_read_early():
    def doubling(x, gain, offset):
        gain.data.mul_(2)
        return functional.rms_norm(x, (WIDTH,), gain)

    assert rules(normed(doubling))[0].norm == ""


@pytest.mark.inductor
def test_through_inductor_with_sizes_that_change():
    net = normed(gemma, depth=1)
    assert_as_eager(net, run=torch.compile(net, backend="mhc", dynamic=True))


def test_a_folded_norm_pays_for_shorter_segments():
    plain = cost.Run(24, Rule(), 768, 4)
    for changes, length in (({"norms": 24}, 3), ({"norms": 24, "compact": True}, 2)):
        run = cost.Run(24, Rule(), 768, 4, **changes)
        lengths = cost.block_lengths(run, "auto")
        assert max(lengths) == length and run.saved_bytes.subs(cost.BLOCKS, len(lengths)) / plain.budget <= 1


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The reference path gets the rules that Triton would."""
    for name in ("folds_norm", "compacts"):
        ask = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda path, *rest, ask=ask: ask("triton", *rest))


def gradients(net, run, order=1):
    parameters, loss = dict(net.named_parameters()), run().double().sin().sum()
    if order == 2:
        loss = torch.autograd.grad(loss, net.embed.weight, create_graph=True)[0].square().sum()
    found = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    groups = {"mixers": lambda name: "mhc" in name, "model": lambda name: "mhc" not in name}
    pairs = list(zip(parameters, found, strict=True))
    return {key: torch.cat([item.flatten() for name, item in pairs if has(name)]) for key, has in groups.items()}


def errors(net, run, order=1):
    """Of the gradients under autocast, against float64."""
    x = inputs(4, 32)
    rounded = gradients(net, lambda: torch.autocast("cpu", torch.bfloat16)(run)(x), order)
    exact = gradients(net.double(), lambda: net(x.double()), order)
    net.float()
    return {key: float((rounded[key] - value).norm() / value.norm()) for key, value in exact.items()}


@pytest.mark.parametrize("is_trained", [False, True])
def test_compact_streams_keep_gradients_as_close_to_float64_as_the_plain_model_at_60_sites(as_on_a_gpu, is_trained):
    net = with_float32_trunk(Net(30, 64))
    x = inputs(4, 32)
    plain = [
        torch.cat([item.flatten() for item in torch.autograd.grad(run().double().sin().sum(), net.parameters())])
        for run in (lambda: torch.autocast("cpu", torch.bfloat16)(net.float())(x), lambda: net.double()(x.double()))
    ]
    mhc_compile.prepare(net.float(), (x,), kernels="reference", iterations=3)
    if is_trained:
        randomise(net)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(rule.compact and rule.norm for rule in rules(net))
    compact, exact_streams = errors(net, compiled(net)), errors(net, net)
    assert is_trained or compact["model"] < 1.1 * (plain[0] - plain[1]).norm() / plain[1].norm()
    assert all(compact[key] < 1.1 * exact_streams[key] for key in compact)


def test_second_derivatives_pass_through_compact_streams(as_on_a_gpu):
    net = normed(llama, kernels="reference")
    assert max(errors(net, compiled(net), order=2).values()) < 0.1
