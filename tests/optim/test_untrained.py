"""Mixers that do not train, though the model does, are not passed over in silence."""

import copy
import pickle

import pytest
import torch

import mhc_compile
from mhc_compile import MHCWarning
from tests.models import Net, inputs, mixed

pytestmark = pytest.mark.filterwarnings("error::mhc_compile.MHCWarning")


def others(net):
    return [item for name, item in net.named_parameters() if "mhc" not in name]


def set_trainable(net, trainable):
    for _, item in mhc_compile.named_parameters(net):
        item.requires_grad_(trainable)
    return net


def step(net, optimizer):
    net(inputs()).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_those_of_a_copy(clone):
    net = clone(mixed(Net(depth=1)))
    with pytest.warns(MHCWarning, match="in no optimizer"):
        step(net, torch.optim.SGD(others(net), 0.01))


def test_those_that_thaw_later():
    net = set_trainable(mixed(Net(depth=1)), False)
    step(net, optimizer := torch.optim.SGD(others(net), 0.01))
    with pytest.warns(MHCWarning, match="in no optimizer"):
        step(set_trainable(net, True), optimizer)


@pytest.mark.parametrize("flat", [False, True])
def test_fresh_and_frozen_ones(flat):
    net = set_trainable(mhc_compile.prepare(Net(depth=1), (inputs(),)), False)
    optimizer = torch.optim.SGD([torch.zeros(9, requires_grad=True)] if flat else others(net), 0.01)
    with pytest.warns(MHCWarning, match="frozen at their initial values"):
        step(net, optimizer)
    step(net, optimizer)
