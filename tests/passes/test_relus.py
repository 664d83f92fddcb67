"""A ResNet's ReLUs on the trunk, which the CPU kernels apply themselves."""

import pytest
import torch
from torch import nn

import mhc_compile
from mhc_compile import MHCWarning
from mhc_compile.compat import tensors
from mhc_compile.definition import Rule
from mhc_compile.eager import transposing
from mhc_compile.kernels import cpp, reference
from mhc_compile.kernels.variants import Sample, Variant
from tests.kernels.contract import assert_near
from tests.models import compiled
from tests.oracles.by_hand import Chain, assert_same, outcome, randomise

X = torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(0))
WIDTH = 70


class Block(nn.Module):
    def __init__(self, in_place, sign):
        super().__init__()
        self.conv, self.in_place, self.sign = nn.Conv2d(WIDTH, WIDTH, 1), in_place, sign

    def forward(self, x):
        if not self.in_place:
            return torch.relu((x if self.sign > 0 else -0.5 * x) + self.conv(x))
        out = self.conv(x)
        out += x
        return out.relu_()


def resnet(in_place=True, sign=1, **options):
    net = nn.Sequential(nn.Conv2d(3, WIDTH, 1), *(Block(in_place, sign) for _ in range(6)))
    return randomise(mhc_compile.prepare(net, (X,), **options))


def by_hand(net, x):
    chain = Chain(net[0](x), net[1], axis=-3)
    for block in net[1:]:
        output = block.conv(chain.hidden)
        chain.site(output, block, "mhc0")
        chain.apply(torch.relu)
    return chain.hidden


@pytest.fixture(autouse=True)
def fast_transpositions(monkeypatch):
    monkeypatch.setattr(transposing, "LEAST_ELEMENTS", 0)


@pytest.mark.parametrize("front", [lambda net: net, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("in_place", [False, True])
def test_values_and_gradients(front, in_place):
    net = resnet(in_place)
    assert_same(outcome(net, lambda: front(net)(X)), outcome(net, lambda: by_hand(net, X)))


@pytest.mark.parametrize("front", [lambda net: net, compiled], ids=["eager", "compiled"])
def test_a_negative_factor_after_the_relu(front):
    net, plain_path = resnet(False, -1), resnet(False, -1, kernels="reference")
    plain_path.load_state_dict(net.state_dict())
    assert_same(outcome(net, lambda: front(net)(X)), outcome(plain_path, lambda: plain_path(X)))


@pytest.mark.parametrize("front", [lambda net: net, compiled], ids=["eager", "compiled"])
def test_the_streams_are_not_kept_at_every_site(front):
    net, kept = resnet(), {}

    def pack(tensor):
        kept[tensors.storage_id(tensor)] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = front(net)(X)
    assert sum(item.untyped_storage().nbytes() == 4 * output.nbytes for item in kept.values()) == 1


def test_second_derivatives():
    def penalty(run):
        x = X.clone().requires_grad_()
        return torch.autograd.grad(run(x).square().sum(), x, create_graph=True)[0]

    net = resnet()
    assert_same(outcome(net, lambda: penalty(net)), outcome(net, lambda: penalty(lambda x: by_hand(net, x))), 1e-3)


def test_vectorised_derivatives():
    net = resnet()
    runs = (lambda x: net(x).sum((1, 2, 3))), (lambda x: by_hand(net, x).sum((1, 2, 3)))
    assert_same(*(torch.autograd.functional.jacobian(run, X, vectorize=True) for run in runs))


def test_the_streams_behind_a_relu_have_passed_it():
    net = resnet()
    with torch.no_grad():
        hidden = net[2](net[1](net[0](X)))
    assert mhc_compile.streams_of(hidden).min() == 0


def test_a_gradient_that_is_asked_for_too_late_is_not_passed_off_as_whole():
    net = resnet()
    hidden = net[2](net[1](net[0](X)))
    output = net[3](hidden)
    hidden.retain_grad()
    with pytest.warns(MHCWarning, match="after the forward pass"):
        output.sum().backward()


@pytest.mark.parametrize("rule", [Rule(), Rule(mixing="identity"), Rule(6)], ids=lambda rule: rule.text)
def test_the_kernels_against_the_reference(rule):
    variant = Variant(rule._replace(rectifies=True), 37, X.device, torch.float32, blends=(False,) * 3)
    sample = Sample.of(variant._replace(branch_dtype=torch.float32))
    found, expected = (
        [*(own := sample.forward(path))[:3], *sample.backward(path, own[3])] for path in (cpp, reference)
    )
    assert_near(found, expected, 1e-4)
