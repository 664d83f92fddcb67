"""diagnose agrees with a hand computation, however the model is captured, and changes nothing."""

import itertools
import math
import sys

import pytest
import torch
from torch import nn

import mhc_compile
from mhc_compile import MHCError
from mhc_compile.compat import inductor
from mhc_compile.tools.diagnosis import diagnose
from tests.models import WIDTH, Block, Branch, Net, break_graph, compiled, inputs, mixed
from tests.oracles import by_hand

N = 4


class Unconstrained(by_hand.Chain):
    """Its matrices are far from symmetric and do not commute, so a wrong order or orientation shows."""

    def read(self, module, name):
        weight, bias, scale = (getattr(module, f"{name}_{part}") for part in ("weight", "bias", "scale"))
        flat = torch.cat(self.streams, -1)
        z = (flat @ weight.T / (flat.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()).tanh()
        values = z * scale.repeat_interleave(torch.tensor([N, N, N * N])) + bias
        self.pre, self.post, self.matrix = values[..., :N], values[..., N : 2 * N], values[..., 2 * N :]
        self.matrix = self.matrix.unflatten(-1, (N, N))
        self.hidden = sum(self.pre[..., [i]] * self.streams[i] for i in range(N))


@torch.no_grad()
def record(chain, steps):
    """Each site's state before its write, and the streams after it."""
    sites = []
    for branch, owner, name in steps:
        before = dict(vars(chain))
        chain.site(branch(chain.hidden), owner, name)
        sites.append({**before, "written": torch.stack(chain.streams, -2)})
    return sites


def walk(net, x, kind=Unconstrained):
    chain = kind(net.embed(x), net.blocks[0])
    steps = [step for block in net.blocks for step in ((block.attn, block, "mhc0"), (block.mlp, block, "mhc1"))]
    return record(chain, steps), chain


def skip_path(sites):
    """Send unit streams through the sites' writes, with no branch output. Row i is what reaches stream i."""
    streams = list(torch.eye(N))
    for site in sites:
        streams = [sum(site["matrix"][..., j, i, None] * streams[j] for j in range(N)) for i in range(N)]
    return torch.stack(streams, -2).reshape(-1, N, N)


def close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), rtol=2e-4, atol=2e-5)


def assert_spans(chain, sites):
    ranges = list(itertools.combinations_with_replacement(range(len(sites)), 2))
    assert sorted(chain.spans) == ranges
    for first, last in ranges:
        span, product = chain.spans[first, last], skip_path(sites[first : last + 1])
        rows, columns = product.sum(2), product.sum(1)
        close(span.matrix, product.mean(0))
        close(span.forward_gain, rows.abs().amax(1).mean())
        close(span.backward_gain, columns.abs().amax(1).mean())
        close(span.norm, torch.linalg.matrix_norm(product, math.inf).mean())
        misses = [(rows - 1).abs().amax(1), (columns - 1).abs().amax(1), -product.amin((1, 2))]
        close(span.distance, torch.stack(misses).amax(0).mean())
        close(span.contrast, product.var(1).sum(1).sqrt().mean())


def random_net(net=None):
    return mixed(net or Net(depth=2), mixing="unconstrained")


def test_every_figure_matches_a_hand_computation():
    net = random_net()
    diagnosis, (sites, end) = diagnose(net, (inputs(),)), walk(net, inputs())
    (chain,) = diagnosis.chains
    assert_spans(chain, sites)
    for site, hand in zip(diagnosis.sites, sites, strict=True):
        close(site.matrix, hand["matrix"].mean((0, 1)).T)
        close(site.pre, hand["pre"].mean((0, 1)))
        close(site.post, hand["post"].mean((0, 1)))
        written = hand["written"]
        close(site.spread, (written.var(-2, correction=0).sum(-1) / written.square().mean(-2).sum(-1)).sqrt().mean())
    close(chain.readout, end.pre.mean((0, 1)))
    assert diagnosis.forward_gain == max(span.forward_gain for span in chain.spans.values())
    assert diagnosis.backward_gain == max(span.backward_gain for span in chain.spans.values())
    assert abs(diagnosis.forward_gain / diagnosis.backward_gain - 1) > 0.01
    names = ["blocks.0.mhc_open", "blocks.0.mhc0", "blocks.0.mhc1", "blocks.1.mhc0", "blocks.1.mhc1"]
    assert [(site.mixer, site.name) for site in chain.sites] == list(itertools.pairwise(names))
    assert (chain.sites[2].module, chain.tokens) == ("blocks.1", 14)
    assert "x + self.attn(x)" in chain.sites[2].source


def test_sinkhorn_matches_by_hand_and_ignores_the_readouts_matrix():
    net = mixed(Net(depth=1))
    before = diagnose(net, (inputs(),))
    assert_spans(before.chains[0], walk(net, inputs(), by_hand.Chain)[0])
    with torch.no_grad():
        net.blocks[0].mhc1_bias[N:] *= 50
    assert diagnose(net, (inputs(),)).scalars() == before.scalars()


@pytest.mark.parametrize("mixing", ["identity", "permutations"])
def test_exactly_doubly_stochastic_mixings_have_no_gain(mixing):
    diagnosis = diagnose(mixed(Net(depth=1), mixing=mixing, kernels="reference"), inputs())
    close([diagnosis.forward_gain, diagnosis.backward_gain, diagnosis.worst("distance")], [1.0, 1.0, 0.0])
    assert (diagnosis.chains[0].whole.contrast == 1) == (mixing == "identity")


def with_checkpoints(net):
    net.reentrant = False
    return net


def with_breaks(net):
    net.between, net.blocks[1].mlp.breaks = break_graph, True
    net.blocks[1] = compiled(net.blocks[1])
    return compiled(net)


@pytest.mark.parametrize("arrange", [with_checkpoints, with_breaks])
def test_any_capture_gives_the_same_figures(arrange):
    net = random_net()
    sites, _ = walk(net, inputs())
    (chain,) = diagnose(arrange(net), (inputs(),)).chains
    assert_spans(chain, sites)
    assert chain.sites[-1].name == "blocks.1.mhc1"


def test_tokens_are_followed_through_a_transposed_trunk():
    net = random_net(Net(depth=2, between=lambda x: x.transpose(0, 1)))
    x = inputs(3, 3)  # square, so that the shapes do not give it away
    assert_spans(diagnose(net, (x,)).chains[0], walk(net, x)[0])


class Towers(nn.Module):
    """Two chains whose sites take turns."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, left, right):
        for layer in self.layers:
            left, right = right, left + layer(left)
        return torch.cat([left, right])


def test_interleaved_chains_are_composed_apart():
    towers, data = Towers(), {"left": torch.randn(3, WIDTH), "right": torch.randn(5, WIDTH)}
    by_hand.randomise(mhc_compile.prepare(towers, kwargs=data, mixing="unconstrained"))
    diagnosis = diagnose(towers, kwargs=data)
    for first, (chain, opening) in enumerate(zip(diagnosis.chains, ("mhc_open", "mhc_open1"), strict=True)):
        hand = Unconstrained(list(data.values())[first], towers, opening)
        assert_spans(chain, record(hand, [(towers.layers[at], towers, f"mhc{at}") for at in (first, first + 2)]))
    assert diagnosis.forward_gain == max(chain.worst("forward_gain") for chain in diagnosis.chains)
    assert "Chain 1" in str(diagnosis)


def test_a_function_that_calls_the_model_twice_under_autocast():
    net, x = random_net(Net(depth=1)), inputs()
    for chain, data in zip(diagnose(lambda x: (net(x), net(-x)), (x,)).chains, (x, -x), strict=True):
        assert_spans(chain, walk(net, data)[0])
    with torch.autocast("cpu", torch.bfloat16):
        assert diagnose(net, (x,)).chains[0].whole.matrix.dtype == torch.float32


def test_diagnose_changes_nothing():
    net = nn.Sequential(nn.Linear(5, WIDTH), Block(dropout=0.5), nn.BatchNorm1d(7))
    random_net(net)[1].attn.eval()
    net(inputs()).square().sum().backward()

    def state():
        gradients = [item.grad for item in net.parameters()]
        values = [*net.state_dict().values(), *gradients, torch.get_rng_state()]
        return [item.tolist() for item in values], [(item.training, list(vars(item))) for item in net.modules()]

    before = state()
    first = diagnose(net, (inputs(),))
    assert state() == before
    assert diagnose(net, (inputs(),)).scalars() == first.scalars()  # no dropout
    assert not any(item.requires_grad for site in first.sites for item in (site.matrix, site.pre, site.post))


@pytest.mark.parametrize("between", [None, break_graph])
def test_diagnosing_during_training_recompiles_nothing(between, monkeypatch):
    graphs = []
    monkeypatch.setattr(inductor, "compile_graph", lambda module, *rest: graphs.append(module) or module.forward)
    model = compiled(mixed(Net(depth=1, dropout=0.1, between=between)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(inputs()).square().mean().backward()
        optimizer.step()

    step()
    count, first = len(graphs), diagnose(model, (inputs(1, 3),))
    with torch.compiler.set_stance("fail_on_recompile"):
        step()
        second = diagnose(model, (inputs(1, 3),))
        step()
    assert len(graphs) == count > 0
    assert first.scalars() != second.scalars()


def test_a_model_without_mixers_is_refused_and_stays_plain():
    block, x = Block(), torch.randn(2, WIDTH)
    for model in (block, compiled(block), lambda x: block(x), torch.tanh, mhc_compile.prepare(Block(), x, streams=1)):
        with pytest.raises(MHCError, match="no mixers"):
            diagnose(model, (x,))
    assert not any("mhc" in key for key in block.state_dict())


def test_a_diverged_model_reports_nan_and_an_empty_batch_is_refused():
    net = random_net(Net(depth=1))
    with torch.no_grad():
        net.blocks[0].mhc0_bias.fill_(math.nan)
    diagnosis = diagnose(net, (inputs(),))
    assert math.isfinite(diagnosis.sites[0].forward_gain)
    assert math.isnan(diagnosis.forward_gain)
    with pytest.raises(MHCError, match="No token"):
        diagnose(net, (inputs(0),))


def test_table_scalars_and_plot(tmp_path, monkeypatch):
    branch, x = Branch(WIDTH), torch.randn(WIDTH)

    def model(x):
        return x + branch(x)

    diagnosis = diagnose(mhc_compile.prepare(model, (x,)), (x,))  # one site, and one token with no axes
    assert "1 site, 4 streams, sinkhorn mixing, 1 token\n" in str(diagnosis)
    scalars = diagnosis.scalars()
    assert {type(value) for value in scalars.values()} == {float}
    close([scalars["mhc/forward_gain"], scalars["mhc/chain0/mhc0/pre0"], scalars["mhc/chain0/spread"]], [1, 0.7, 0])
    assert not any("mhc0" in key for key in diagnosis.scalars(sites=False))

    figure = diagnosis.plot(tmp_path / "new" / "mixing.png")
    assert sum(len(axes.images) for axes in figure.axes) == 2
    assert (tmp_path / "new" / "mixing.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(MHCError, match="picture format"):
        diagnosis.plot(tmp_path / "mixing.txt")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(MHCError, match="pip install matplotlib"):
        diagnosis.plot(tmp_path / "mixing.png")
