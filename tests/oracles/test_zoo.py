"""Third-party models with dropout on: the right sites, the plain function at first, and mHC once trained."""

import pytest
import torch
from torch import nn
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

import mhc_compile
from mhc_compile.compat import inductor
from tests.models import compiled
from tests.oracles.by_hand import assert_same, chains, outcome, randomise, stored_plan
from tests.oracles.shadow import Shadow
from tests.oracles.zoo import CASES

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected")

PARALLEL = ("gptj", "falcon", "cohere")
CHANNELS_FIRST = ("convnext", "resnet")


def with_dropout(model):
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is float and ("dropout" in name or (name == "p" and isinstance(module, nn.Dropout))):
                setattr(module, name, 0.1)
    return model


@pytest.mark.parametrize("name", CASES)
def test_model(name, monkeypatch):
    """In train mode through the bare call and AOTAutograd, eagerly, and under autocast with dynamic shapes."""
    # The kernel of dropout's backward has other strides than its meta function, which breaks a plain MLP-Mixer too.
    decompositions = get_decompositions([torch.ops.aten.native_dropout_backward])
    case, aot_eager = CASES[name], aot_autograd(fw_compiler=boxed_nop, decompositions=decompositions)
    monkeypatch.setattr(inductor, "compile_graph", lambda module, examples, *options: aot_eager(module, examples))
    model, (args, kwargs) = with_dropout(case.build()), case.inputs()

    def seeded(run):
        torch.manual_seed(1)
        return case.output(run(*args, **kwargs))

    plain, run = seeded(model), compiled(model)
    assert_same(seeded(run), plain)
    assert chains(model) == case.chains

    summands, axis = 2 + any(word in name for word in PARALLEL), 1 if any(w in name for w in CHANNELS_FIRST) else -1
    shadow = Shadow(randomise(model), summands, axis)
    expected = outcome(model, lambda: seeded(shadow))
    assert all(expected[name].any() for name, _ in mhc_compile.named_parameters(model))
    assert_same(outcome(model, lambda: seeded(run)), expected, 1e-3)
    assert_same(outcome(model, lambda: seeded(model)), expected, 1e-3)
    with torch.no_grad():
        model.eval(), shadow.plain.eval()
        assert_same(torch.stack([seeded(model), seeded(model)]), torch.stack([seeded(shadow)] * 2), 1e-3)

    monkeypatch.setattr(inductor, "compile_graph", lambda module, *rest: module.forward)
    other = case.build().eval()
    with torch.autocast("cpu"):
        torch.compile(other, backend="mhc", dynamic=True)(*args, **kwargs)
    assert stored_plan(other) == stored_plan(model) == stored_plan(mhc_compile.prepare(case.build(), args, kwargs))
