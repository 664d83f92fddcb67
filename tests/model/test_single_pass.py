"""Single-pass mHC as part of a model's architecture. The random models and the kernels' tests cover it too."""

import pytest
import torch

import mhc_compile
from mhc_compile.definition import MIXINGS
from tests.models import Net, by_hand, compiled, inputs, mixed, untouched
from tests.oracles.by_hand import assert_same, outcome


@pytest.mark.parametrize("mixing", MIXINGS)
def test_fresh_mixers_give_the_plain_model_and_eager_equals_compiled(mixing):
    net, x = Net(), inputs()
    plain = net(x)
    assert_same(compiled(net, single_pass=True, mixing=mixing, kernels="reference")(x), plain)
    net = mixed(single_pass=True, mixing=mixing, kernels="reference")
    assert_same(outcome(net, lambda: compiled(net)(x)), outcome(net, lambda: net(x)))


@pytest.mark.inductor
def test_under_inductor_with_recompute_and_the_last_mixer_is_idle():
    net, x = mixed(single_pass=True), inputs()
    results = outcome(net, lambda: compiled(net, recompute=2)(x))
    assert_same(results, outcome(net, lambda: by_hand(net, x, single_pass=True)))
    assert results["blocks.2.mhc0_weight"].any() and not results["blocks.2.mhc1_weight"].any()


def test_it_stays_with_a_checkpoint_and_an_exported_program(tmp_path):
    net, x = mixed(single_pass=True), inputs()
    shapes = [{key: value.shape for key, value in mhc_compile.named_parameters(item)} for item in (net, mixed())]
    assert shapes[0] == shapes[1]
    mhc_compile.save(net, tmp_path / "net.safetensors")
    loaded = mhc_compile.load(Net(), tmp_path / "net.safetensors")
    assert_same(loaded(x), by_hand(net, x, single_pass=True))
    assert_same(torch.export.export(loaded, (x,)).module()(x), by_hand(net, x, single_pass=True))
    with untouched(loaded), pytest.raises(mhc_compile.MHCError, match="single_pass=False contradicts"):
        mhc_compile.prepare(loaded, (x,), single_pass=False)


def test_the_tools_know_it():
    net, x = mixed(single_pass=True), inputs()
    report = mhc_compile.explain(net, (x,))
    assert "single-pass" in str(report) and report.forward_bytes_per_token == 6 * 10 * 16 * 4
    assert len(mhc_compile.diagnose(net, (x,)).chains[0].sites) == 6
