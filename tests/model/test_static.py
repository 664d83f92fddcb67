"""With static=True a mixer is its bias alone."""

import pytest
import torch

import mhc_compile
from mhc_compile import HyperConnection, MHCError, MHCWarning
from tests.models import Net, by_hand, compiled, inputs, mixed
from tests.oracles.by_hand import assert_same, outcome


def test_it_has_only_biases_and_starts_as_the_plain_model():
    net = Net()
    plain = net(inputs())
    assert_same(compiled(net, static=True)(inputs()), plain)
    assert {(name.rpartition("_")[2], item.shape) for name, item in mhc_compile.named_parameters(net)} == {
        ("bias", (24,))
    }
    report = mhc_compile.explain(net, (inputs(),))
    assert report.added_parameters == 24 * report.mixers and "static" in str(report)


@pytest.mark.parametrize("single_pass", [False, True])
def test_every_way_to_run_it(single_pass):
    net = mixed(static=True, single_pass=single_pass)
    expected = outcome(net, lambda: by_hand(net, inputs(), single_pass=single_pass))
    for run in (net, compiled(net, recompute=2), compiled(net, kernels="reference")):
        assert_same(outcome(net, lambda run=run: run(inputs())), expected)


@pytest.mark.inductor
def test_under_inductor_block_by_block():
    net = mixed(Net(2), static=True)
    for block in net.blocks:
        block.compile(backend="mhc")
    assert_same(net(inputs()), by_hand(net, inputs()))
    net(inputs()).sum().backward()
    assert net.blocks[0].mhc0_bias.grad.any()


def test_it_is_part_of_a_checkpoint(tmp_path):
    mhc_compile.save(net := mixed(static=True), tmp_path / "model.safetensors")
    mhc_compile.load(other := Net(), tmp_path / "model.safetensors")
    assert_same(other(inputs()), net(inputs()))
    with pytest.raises(MHCError, match="static=True"):
        mhc_compile.load(mixed(), tmp_path / "model.safetensors")


def test_export_folds_the_coefficients_in_eval_mode():
    net, sizes = mixed(static=True), ({1: torch.export.Dim("length")},)
    for training in (False, True):
        program = torch.export.export(net.train(training), (inputs(),), dynamic_shapes=sizes)
        assert_same(program.module()(inputs(length=3)), net(inputs(length=3)))
        assert any(op in str(program.graph) for op in ("softmax", "sigmoid")) == training


def test_the_layer():
    static, dynamic = HyperConnection(8, 1, static=True), HyperConnection(8, 1)
    dynamic.bias.data = torch.nn.init.normal_(static.bias).data
    assert [name for name, _ in static.named_parameters()] == ["bias"]
    step = torch.randn(3, 4, 8), torch.randn(3, 8), torch.rand(3, 20)
    for run in (static, torch.compile(static, backend="aot_eager", fullgraph=True)):
        assert_same(list(run(*step)), list(dynamic(*step)))


def test_fresh_and_frozen_ones_are_reported():
    net = mhc_compile.prepare(Net(), (inputs(),), static=True)
    for _, parameter in mhc_compile.named_parameters(net):
        parameter.requires_grad_(False)
    net(inputs()).sum().backward()
    with pytest.warns(MHCWarning, match="frozen at their initial values"):
        torch.optim.SGD(net.parameters()).step()
