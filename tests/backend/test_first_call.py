"""After `torch.compile(model, backend="mhc")`, the model's first call attaches its mixers, by whatever route."""

import copy
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import mhc_compile
from tests import ROOT
from tests.models import Net, assert_by_hand, attribute_names, compiled, inputs, mixed
from tests.oracles.by_hand import assert_same, chains, randomise, stored_plan

X = inputs()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = Net(2), nn.Sequential(nn.Linear(3, 3))

    def forward(self, x):
        return self.head(self.backbone(x))


def replaced_forward(model):
    model.forward = types.MethodType(lambda self, x: self.head(self.backbone(x)), model)
    return model(X)


ROUTES = {
    "the module": lambda model: model(X),
    "its forward": lambda model: model.forward(X),
    "a part": lambda model: model.head(model.backbone(X)),
    "a part without sites first": lambda model: (model.head(X[..., :3]), model(X))[1],
    "a forward that was replaced since": replaced_forward,
    "another backend": lambda model: torch.compile(model, backend="eager")(X),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route(route):
    model = Classifier()
    plain, optimizer = model(X), torch.optim.SGD(model.parameters(), 0.1)
    run = compiled(model, streams=2)
    output = ROUTES[route](model)
    assert_same(output, plain)
    assert chains(model) == (4,) and model.backbone.blocks[0].mhc_plan.architecture.streams == 2
    output.sum().backward()
    optimizer.step()
    assert model.backbone.blocks[0].mhc0_weight.any()
    randomise(model)
    assert_by_hand(model.backbone, model.backbone)
    assert_same(run(X), model(X))


def test_another_method_that_runs_the_blocks():
    class Encoder(Net):
        def encode(self, x):
            h = self.embed(x)
            for block in self.blocks:
                h = block(h)
            return self.head(h)

    compiled(net := Encoder())
    net.encode(X)
    assert chains(net) == (6,)
    assert_by_hand(randomise(net), net.encode)
    assert_by_hand(net, net)


def test_the_plan_is_that_of_the_compiled_call():
    (net := Net()).compile(backend="mhc")
    net.forward(X)
    assert stored_plan(net) == stored_plan(mixed())


def test_until_then_a_copy_is_plain_and_so_is_a_model_without_sites():
    net, flat = Net(), nn.Sequential(nn.Linear(5, 5))
    before = attribute_names(flat)
    compiled(net), compiled(flat)
    assert b"mhc_compile" not in pickle.dumps(net)
    for model in (copy.deepcopy(net), flat):
        model(X)
        assert not list(mhc_compile.named_parameters(model))
    assert attribute_names(flat) == before


def test_the_import_leaves_dynamo_for_the_first_mixers():
    code = "import sys, mhc_compile; assert not {'torch._dynamo', 'sympy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_glob_that_matches_no_module_is_refused(option):
    model = Classifier()
    with pytest.raises(
        mhc_compile.MHCError, match=r"matches no module of Classifier. The nearest is 'backbone.blocks.0'"
    ):
        mhc_compile.prepare(model, (X,), **{option: "backbone.block.0"})
    compiled(model, **{option: "backbone.blocks.0"})
    with pytest.raises(mhc_compile.MHCError, match="matches no module of Net"):
        model.backbone(X)
    model(X)
    assert chains(model) == (2,)
