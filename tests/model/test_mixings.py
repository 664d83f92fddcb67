"""A registered mixing works wherever a built-in one does, and a checkpoint knows which it was trained with."""

import copy
import io
import subprocess
import sys
import warnings

import pytest
import torch

import mhc_compile
from mhc_compile import HyperConnection, MHCError, MHCWarning, definition, mixings, register_mixing
from tests import ROOT
from tests.models import Net, assert_by_hand, compiled, inputs, mixed, untouched
from tests.oracles.by_hand import assert_same, outcome
from tests.tools.compare import case


def kronecker(logits):
    keep = logits.sigmoid()
    a, b = torch.stack([keep, 1 - keep, 1 - keep, keep], -1).unflatten(-1, (2, 2)).unbind(-3)
    return torch.einsum("...ij,...kl->...ikjl", a, b).flatten(-4, -3).flatten(-2)


def start(streams):
    return torch.full((2,), 3.0)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(mixings, "_registered", {})
    register_mixing("kronecker", kronecker, start=start)


def test_sinkhorn_under_another_name_is_the_built_in_one():
    register_mixing("again", lambda logits: definition.sinkhorn(logits, definition.Rule()))
    net = mixed(mixing="again")
    for run in (net, compiled(net), compiled(net, recompute=2, kernels="reference")):
        assert_by_hand(net, run)


def test_fresh_mixers_give_the_plain_model_and_have_the_starts_shape():
    net = Net()
    plain = net(inputs())
    with warnings.catch_warnings():
        warnings.simplefilter("error", MHCWarning)
        assert_same(compiled(net, mixing="kronecker")(inputs()), plain)
    assert net.blocks[0].mhc0_bias[8:].tolist() == [3, 3] and len(net.blocks[0].mhc0_weight) == 10


@pytest.mark.parametrize("static", [False, True])
def test_export_diagnose_and_explain(static):
    net = mixed(mixing="kronecker", static=static).eval()
    assert_same(torch.export.export(net, (inputs(),)).module()(inputs()), net(inputs()))
    diagnosis = mhc_compile.diagnose(net, (inputs(),))
    assert diagnosis.worst("distance") < 1e-5 and diagnosis.chains[0].mixing == "kronecker"
    assert "kronecker mixing" in str(mhc_compile.explain(net, (inputs(),)))


def test_compare():
    assert "kronecker" in str(case.run(variants={"kronecker": {"mixing": "kronecker"}}))


def test_the_layer():
    layer, streams = HyperConnection(8, 0, mixing="kronecker"), torch.randn(3, 4, 8)
    torch.nn.init.normal_(layer.weight)
    expected = definition.read(streams, *layer.mixer_parameters, layer.rule)
    for run in (layer, copy.deepcopy(layer), torch.compile(layer, backend="aot_eager", fullgraph=True)):
        assert_same(list(run(streams)[1:]), list(expected))


def test_a_start_that_is_not_the_plain_model_is_reported():
    register_mixing("rows", lambda logits: logits.softmax(-1), start=lambda n: torch.ones(n, n).triu())
    with pytest.warns(MHCWarning, match="'rows', fresh mixers do not give the plain model"):
        mixed(mixing="rows")


def test_an_op_that_the_generator_lacks_is_named_and_the_result_is_right():
    def cayley(logits):
        skew, eye = logits - logits.mT, torch.eye(logits.shape[-1])
        return torch.linalg.solve(eye + skew, eye - skew)

    register_mixing("cayley", cayley, start=lambda n: torch.zeros(n, n))
    with pytest.warns(MHCWarning, match="'cayley' uses .*solve.*plain path"):
        net = mixed(mixing="cayley")
    assert_same(outcome(net, lambda: compiled(net)(inputs())), outcome(net, lambda: net(inputs())))
    matrix = mhc_compile.diagnose(net, (inputs(1, 1),)).sites[0].matrix
    assert_same(matrix @ matrix.T, torch.eye(4))
    with pytest.raises(MHCError, match="solve"):
        mixed(mixing="cayley", kernels="cpp")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda logits: logits[..., :2], "must return floats"),
        (lambda logits: logits - logits.mean(0), "its own logits alone"),
        (lambda logits: logits * torch.nn.Parameter(torch.ones(())), "parameter of its own"),
        (lambda logits: logits.no_such_method(), "it raised"),
    ],
)
def test_a_bad_function_is_refused_and_leaves_the_model_as_it_was(function, cause):
    register_mixing("bad", function)
    with untouched(net := Net()), pytest.raises(MHCError, match=cause):
        mhc_compile.prepare(net, (inputs(),), mixing="bad")


@pytest.mark.parametrize("name", ["sinkhorn", "", "a, b=1", 3])
def test_bad_names(name):
    with pytest.raises(MHCError, match="name"):
        register_mixing(name, kronecker)


def stored(net):
    torch.save(net, file := io.BytesIO())
    return lambda: torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_load_needs_the_same_function(tmp_path):
    net = mixed(mixing="kronecker")
    mhc_compile.save(net, path := tmp_path / "model.safetensors")
    expected, unpickle = net(inputs()), stored(net)
    loads = unpickle, lambda: mhc_compile.load(Net(), path), lambda: Net().load_state_dict(net.state_dict())

    register_mixing("kronecker", lambda logits: kronecker(logits * 2 / 2), start=start)
    assert_same(unpickle()(inputs()), expected)
    register_mixing("kronecker", lambda logits: kronecker(logits.flip(-1)), start=start)
    assert_same(net(inputs()), expected)
    for load in loads:
        with pytest.raises(MHCError, match="'kronecker' now computes something else"):
            load()
    del mixings._registered["kronecker"]
    for load in loads:
        with pytest.raises(MHCError, match="'kronecker', which is not registered"):
            load()


def test_a_new_process_loads_it(tmp_path):
    net, layer = mixed(mixing="kronecker"), HyperConnection(8, 0, mixing="kronecker")
    mhc_compile.save(net, tmp_path / "model.safetensors")
    torch.save((layer, net(inputs()).detach()), tmp_path / "rest.pt")
    code = f"""from {__name__} import *
register_mixing("kronecker", kronecker, start=start)
layer, expected = torch.load({str(tmp_path / "rest.pt")!r}, weights_only=False)
mhc_compile.load(net := Net(), {str(tmp_path / "model.safetensors")!r})
assert_same(net(inputs()), expected)
assert layer(torch.ones(4, 8))[2].shape == (20,)"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
