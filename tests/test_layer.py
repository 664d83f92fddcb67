"""`HyperConnection` in a model that wires mHC by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mhc_compile
from mhc_compile import HyperConnection, MHCError, kernels
from tests.models import WIDTH, Block, Branch
from tests.oracles.by_hand import Chain, assert_same, outcome, randomise

X = torch.randn(2, 7, WIDTH, generator=torch.Generator().manual_seed(3))


class Wired(nn.Module):
    def __init__(self, depth=3, checkpointed=False, **options):
        super().__init__()
        self.layers = nn.ModuleList(Branch(WIDTH) for _ in range(depth))
        self.mixers = nn.ModuleList(HyperConnection(WIDTH, place, **options) for place in range(depth + 1))
        self.checkpointed = checkpointed

    def site(self, index, streams, hidden, gates):
        return self.mixers[index + 1](streams.flip(-2), self.layers[index](hidden), gates)

    def forward(self, x):
        state = self.mixers[0](self.mixers[0].widen(x))
        for index in range(len(self.layers)):
            step = index, *state
            state = checkpoint(self.site, *step, use_reentrant=False) if self.checkpointed else self.site(*step)
        return state[1]


def wired(**options):
    model = Wired(**options)
    for parameter in model.mixers.parameters():
        nn.init.normal_(parameter, std=0.7 if parameter.ndim == 1 else 0.1)
    return model


def by_hand(model, x):
    held = [nn.ParameterDict({f"m_{name}": value for name, value in item.named_parameters()}) for item in model.mixers]
    chain = Chain(x, held[0], "m")
    chain.read(held[0], "m")
    for layer, mixer in zip(model.layers, held[1:], strict=True):
        chain.streams.reverse()
        chain.site(layer(chain.hidden), mixer, "m")
    return chain.hidden


def assert_by_hand(model, run):
    assert_same(outcome(model, lambda: run(X)), outcome(model, lambda: by_hand(model, X)))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_it_is_mhc_on_the_fused_kernels(backend, checkpointed, monkeypatch):
    model, loaded, load = wired(checkpointed=checkpointed), set(), kernels.load
    monkeypatch.setattr(kernels, "load", lambda path: loaded.add(path) or load(path))
    assert_by_hand(model, torch.compile(model, backend=backend, fullgraph=True) if backend else model)
    assert loaded == {"cpp"}


@pytest.mark.inductor
def test_inductor_with_dynamic_shapes():
    model = wired(depth=1)
    assert_by_hand(model, torch.compile(model, fullgraph=True, dynamic=True))


@pytest.mark.parametrize("mixing", ["sinkhorn", "identity", "permutations", "unconstrained"])
def test_fresh_mixers_give_the_plain_residual(mixing):
    model, plain = wired(mixing=mixing, kernels="reference"), X
    for layer in model.layers:
        plain = plain + layer(plain)
    for mixer in model.mixers:
        mixer.reset_parameters()
    assert_same(model(X), plain)


def test_export_and_transforms_see_plain_ops():
    model = wired(depth=1)
    program = torch.export.export(model, (X,))
    assert not any("mhc" in str(node.target) for node in program.graph.nodes)
    assert_same(program.module()(X), by_hand(model, X))
    assert_same(torch.vmap(model)(X), by_hand(model, X))
    assert_same(*(torch.func.grad(lambda x, f=f: f(model, x).square().sum())(X) for f in (Wired.forward, by_hand)))


def test_beside_residuals_that_the_backend_rewrites():
    first, last = Block(), wired()
    model = randomise(mhc_compile.prepare(nn.Sequential(first, last), (X,)))

    def expected():
        chain = Chain(X, first)
        chain.site(first.attn(chain.hidden), first, "mhc0")
        return by_hand(last, chain.site(first.mlp(chain.hidden), first, "mhc1"))

    for run in (model, torch.compile(model, backend="mhc", fullgraph=True)):
        assert_same(outcome(model, lambda run=run: run(X)), outcome(model, expected))


def test_it_loads_as_any_module():
    model = wired()
    with torch.device("meta"):
        fresh = Wired()
    fresh.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert torch.equal(fresh(X), model(X))


def test_bad_input():
    mixer = HyperConnection(WIDTH, 0)
    streams, hidden, gates = mixer(mixer.widen(X))
    for message, arguments in {
        r"widen\(hidden\)": (X,),
        "floating-point": (streams.long(),),
        "needs both": (streams, hidden),
        r"branch must have shape \[2, 7, 16\]": (streams, hidden[:1], gates),
        r"gates must have shape \[2, 7, 20\]": (streams, hidden, gates[..., :4]),
        "weight must have shape .* on meta": (streams.to("meta"),),
    }.items():
        with pytest.raises(MHCError, match=message):
            mixer(*arguments)
    with pytest.raises(MHCError, match="at least 2 as streams"):
        HyperConnection(WIDTH, 0, streams=1)
    with pytest.raises(MHCError, match="option mixing"):
        HyperConnection(WIDTH, 0, mixing="sinkorn")
