"""A model on another device than the current one, or on two."""

from unittest import mock

import pytest
import torch

from mhc_compile.tools.measure.step import Step
from mhc_compile.tools.measure.timing import time_step
from tests.gpu.twins import IDS, X, assert_trains_alike, compiled, llamas, on_cpu, pair, two_devices
from tests.models import Net
from tests.oracles.by_hand import assert_same, outcome

pytestmark = two_devices


class Split(Net):
    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x.to(block.attn.up.weight.device))
        return self.head(x.to(self.head.weight.device))


def split(*devices):
    """With a block on each of these."""
    net, twin = pair(Split(depth=len(devices)))
    net.to(devices[0])
    for block, device in zip(net.blocks, devices, strict=True):
        block.to(device)
    return net, twin


def test_the_second_device():
    net, twin = pair(Net(depth=1))
    assert_trains_alike(net.cuda(1), net, twin)


@pytest.mark.parametrize("devices", [(0, 1), (0, 1, 0), (0, "cpu")], ids=str)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_recompute_block_ends_with_its_device(devices, hooked):
    net, twin = split(*devices)
    if hooked:
        net.head.register_forward_hook(lambda *_: None)
    assert_trains_alike(net, net, twin)


@pytest.mark.parametrize("way", ["as it is", pytest.param("Inductor", marks=[pytest.mark.inductor, pytest.mark.slow])])
def test_two_devices_in_one_graph(way):
    net, twin = split(0, 1)
    assert_trains_alike(net, compiled(net), twin)


@pytest.mark.parametrize("input_gradients", [False, True])
def test_a_device_map(input_gradients, tmp_path):
    """PEFT and gradient checkpointing ask for input gradients, which is a forward hook."""
    pytest.importorskip("accelerate")
    saved, twin = llamas()
    saved.save_pretrained(tmp_path)
    first, second = ("model.embed_tokens", "model.rotary_emb", "model.layers.0"), ("model.layers.1", "model.norm")
    device_map = dict.fromkeys(first, 0) | dict.fromkeys((*second, "lm_head"), 1)
    net = type(saved).from_pretrained(tmp_path, device_map=device_map, use_kernels=False).train()
    if input_gradients:
        net.enable_input_require_grads()
    actual = outcome(net, lambda: net(IDS.cuda()).logits)
    assert_same(on_cpu(actual), outcome(twin, lambda: twin(IDS).logits), 1e-3)


@pytest.mark.parametrize("devices", [(1,), (0, 1)], ids=str)
def test_a_timing_waits_for_each_of_the_models_devices(devices):
    net = Split(depth=len(devices)).to(devices[0])
    net.blocks[-1].to(devices[-1])
    with mock.patch.object(torch.accelerator, "synchronize", wraps=torch.accelerator.synchronize) as synchronize:
        time_step(Step(net, net, (X.to(devices[0]),)))
    assert {call.args[0].index for call in synchronize.call_args_list} == set(devices)
