"""A model that already widens its residual gets no streams on top of its own, and no other model is taken for one."""

import copy
import warnings

import pytest
import torch
from torch import nn

import mhc_compile
from mhc_compile import MHCWarning
from tests.models import WIDTH, Block, Branch, Net, compiled, inputs, mixed
from tests.oracles.by_hand import assert_same, chains, outcome
from tests.passes.spelled_models import ByHand

N = 3
WRITES = {  # from streams [..., n, C], gates [..., n] and a branch's output [..., C]
    "flat": lambda x, gates, y: (x.flatten(-2) + (gates[..., None] * y[..., None, :]).flatten(-2)).view(x.shape),
    "einsum": lambda x, gates, y: x + torch.einsum("...n,...c->...nc", gates, y),
    "streams first": lambda x, gates, y: (x.movedim(-2, 0) + gates.movedim(-1, 0)[..., None] * y).movedim(0, -2),
    "a bias apart": lambda x, gates, y: (gates[..., None] * y[..., None, :] + gates[..., None] * 0.1) + x,
}


class Gated(nn.Module):
    def __init__(self, write, static):
        super().__init__()
        self.branch, self.write = Branch(WIDTH), write
        self.gates = nn.Parameter(torch.rand(N)) if static else nn.Linear(N * WIDTH, N)

    def forward(self, x):
        gates = self.gates.expand(x.shape[:-1]) if torch.is_tensor(self.gates) else self.gates(x.flatten(-2)).sigmoid()
        return self.write(x, gates, self.branch(x.mean(-2)))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_gated_streams_in_any_layout(write, static):
    model = nn.Sequential(Gated(WRITES[write], static), Gated(WRITES[write], static))
    with pytest.warns(MHCWarning, match="already widens its residual"):
        mhc_compile.prepare(model, (torch.randn(2, 5, N, WIDTH),))
    assert not list(mhc_compile.named_parameters(model))


@pytest.mark.parametrize("static", [False, True])
def test_streams_in_a_list(static):
    class Listed(Gated):
        def forward(self, streams):
            gates = self.gates if static else self.gates(torch.cat(streams, -1)).sigmoid()
            output = self.branch(torch.stack(streams).mean(0))
            return [stream + gates[..., index, None] * output for index, stream in enumerate(streams)]

    model = nn.Sequential(Listed(None, static), Listed(None, static))
    with pytest.warns(MHCWarning, match=f"already widens its residual.*{N} streams.*not one tensor"):
        mhc_compile.prepare(model, ([*torch.randn(N, 2, 5, WIDTH)],))
    assert not list(mhc_compile.named_parameters(model))


def test_streams_in_a_list_that_a_matrix_mixes():
    class Listed(Gated):
        def forward(self, streams):
            gates = self.gates(torch.cat(streams, -1)).sigmoid()
            output, matrix = self.branch(torch.stack(streams).mean(0)), gates[..., None] * gates[..., None, :]
            mixed = [sum(matrix[..., i, j, None] * stream for j, stream in enumerate(streams)) for i in range(N)]
            return [stream + gates[..., index, None] * output for index, stream in enumerate(mixed)]

    model = nn.Sequential(Listed(None, False), Listed(None, False))
    with pytest.warns(MHCWarning, match=f"already widens its residual.*{N} streams.*not one tensor"):
        mhc_compile.prepare(model, ([*torch.randn(N, 2, 5, WIDTH)],))
    assert not list(mhc_compile.named_parameters(model))


def test_two_trunks_that_share_a_gate_are_ordinary():
    class Joint(Gated):
        def forward(self, trunks):
            output, gate = self.branch(torch.cat(trunks, 1)), trunks[0][:, :1].sigmoid()
            return [trunks[0] + gate * output[:, :5], trunks[1] + gate * output[:, 5:]]

    model = nn.Sequential(*(Joint(None, True) for _ in range(3)))
    assert chains(mhc_compile.prepare(model, ([*torch.randn(2, 2, 5, WIDTH)],))) == (3, 3)


@pytest.mark.parametrize("length", [4, WIDTH, 17])
@pytest.mark.parametrize("learned", [False, True])
def test_a_pooled_vector_that_is_added_at_some_tokens_is_an_ordinary_site(learned, length):
    class Pooling(Block):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(WIDTH, 1)

        def forward(self, h):
            share = self.gate(h).sigmoid() if learned else (h[..., :1] > -1).float()
            h = h + share * self.attn((share * h).sum(1) / share.sum(1)).unsqueeze(1)
            return h + self.mlp(h)

    net = Net(2)
    net.blocks[0] = Pooling()
    with warnings.catch_warnings():
        warnings.simplefilter("error", MHCWarning)
        assert chains(mhc_compile.prepare(net, (inputs(length=length),))) == (4,)


def test_only_short_chains_are_told():
    with pytest.warns(MHCWarning, match="only chains of one or two sites"):
        mixed(Net(2, between=lambda h: h.flip(-1)))


def test_a_weight_that_is_edited_before_its_use():
    def clamp(layer, args):
        for weight in layer.parameters():
            weight.data.clamp_(-0.05, 0.05)

    model = ByHand()
    for layer in model.layers:
        layer.register_forward_pre_hook(clamp)
    twin = copy.deepcopy(model)
    assert_same(compiled(model)(inputs()), twin(inputs()))


def halved(gradient):
    return gradient / 2


@pytest.mark.inductor
def test_a_gradient_hook_on_the_streams():
    def hook(x):
        x.register_hook(halved)
        return x

    model = ByHand(depth=2, between=hook)
    assert_same(outcome(model, lambda: compiled(model)(inputs())), outcome(model, lambda: model(inputs())))
