"""The tools on models that have their connections themselves, and on padded batches."""

import pytest
import torch
from torch import nn

import mhc_compile
from mhc_compile import HyperConnection, MHCError
from tests.models import WIDTH, Net, inputs, mixed
from tests.oracles.by_hand import assert_same
from tests.passes.spelled_models import MATRICES, Arranged, ByHand, from_transformers
from tests.tools.compare import case


class Wired(nn.Module):
    """A model that the backend has rewritten, wired again by hand."""

    def __init__(self, net):
        super().__init__()
        self.stem = net.embed
        self.branches = nn.ModuleList(branch for block in net.blocks for branch in (block.attn, block.mlp))
        self.mixers = nn.ModuleList(HyperConnection(WIDTH, place) for place in range(len(self.branches) + 1))

    def forward(self, x):
        streams, _, gates = self.mixers[0](self.mixers[0].widen(hidden := self.stem(x)))
        for mixer, branch in zip(self.mixers[1:], self.branches, strict=True):
            streams, hidden, gates = mixer(streams, branch(hidden), gates)
        return hidden


def figures(diagnosis):
    return [
        torch.cat([site.matrix.flatten(), site.pre, site.post, torch.tensor([site.spread])]) for site in diagnosis.sites
    ]


def test_layers_are_diagnosed_as_the_backends_mixers_are():
    net = mixed()
    wired = Wired(net)
    mixers = dict(mhc_compile.named_parameters(net))
    for own, given in zip(wired.mixers.parameters(), mixers.values(), strict=True):
        own.data = given.data
    assert_same(figures(mhc_compile.diagnose(wired, (inputs(),))), figures(mhc_compile.diagnose(net, (inputs(),))))
    own = [item for group in mhc_compile.param_groups(wired, mixer_lr=0.5) if "lr" in group for item in group["params"]]
    assert set(own) == set(wired.mixers.parameters())


def test_a_spelled_out_model_is_diagnosed_by_its_own_matrices():
    made = []
    model = ByHand(matrix=lambda logits: made.append(MATRICES["exp"](logits)) or made[-1])
    diagnosis = mhc_compile.diagnose(model, (inputs(),))
    assert_same([site.matrix for site in diagnosis.sites], [matrix.mean((0, 1)) for matrix in made[-3:]])
    assert_same(diagnosis.chains[0].whole.matrix, (made[-1] @ made[-2] @ made[-3]).mean((0, 1)))
    assert len(mhc_compile.diagnose(Arranged("sbtc"), (inputs(),)).sites) == 3


def test_transformers_own_connections():
    model, tokens = from_transformers("deepseek_v4"), torch.randint(3, 32, (2, 5))
    mask = torch.ones_like(tokens).tril(2)
    diagnosis = mhc_compile.diagnose(model, (tokens, mask), {"use_cache": False})
    assert [(len(chain.sites), chain.tokens) for chain in diagnosis.chains] == [(4, 7)] and "layers.0" in str(diagnosis)
    with pytest.raises(MHCError, match="prepare"):
        mhc_compile.param_groups(model, mixer_lr=0.5)
    groups = mhc_compile.param_groups(mhc_compile.prepare(model, (tokens,)), mixer_lr=0.5)
    own = {item for group in groups if "lr" in group for item in group["params"]}
    assert own == {item for name, item in model.named_parameters() if "hc" in name}


@pytest.mark.parametrize("by_name", [False, True])
def test_padding_is_left_out(by_name):
    class Masked(Net):
        def forward(self, x, attention_mask=None):
            return super().forward(x)

    net, x, mask = mixed(Masked()), inputs(), torch.zeros(2, 7)
    mask[0] = 1
    padded = mhc_compile.diagnose(net, (x, mask)) if by_name else mhc_compile.diagnose(net, (x,), mask=mask)
    assert_same(figures(padded), figures(mhc_compile.diagnose(net, (x[:1],))))
    assert padded.chains[0].tokens == 7
    with pytest.raises(MHCError, match=r"mask's shape, \[3, 3\]"):
        mhc_compile.diagnose(net, (x,), mask=torch.ones(3, 3))


def test_a_variant_may_change_the_model_once_it_has_its_mixers():
    def freeze(model):
        for _, parameter in mhc_compile.named_parameters(model):
            parameter.add_(0.1).requires_grad_(False)
        frozen.append((model, model.mhc0_bias.clone()))

    frozen = []
    result = case.run(variants={"frozen": {"after_attach": freeze}, "static": {"static": True}})
    assert frozen and all(torch.equal(model.mhc0_bias, bias) for model, bias in frozen)
    assert "frozen" in str(result)
    with pytest.raises(MHCError, match=r"after_attach\(model\) failed: ZeroDivisionError"):
        case.run(after_attach=lambda model: 1 / 0)
