"""`disabled` and `streams_of`, and what a model with mixers leaves to the rest of the process."""

import asyncio
import copy
import gc
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mhc_compile
from mhc_compile.backend.compilation import Compilation
from tests.models import Net, assert_by_hand, compiled, inputs, mixed
from tests.oracles.by_hand import assert_same, chains, outcome

X = inputs()


def plain_and_mixed(**keywords):
    plain = Net(**keywords)
    return plain, mixed(copy.deepcopy(plain))


def test_disabled_holds_for_its_own_task_only():
    plain, net = plain_and_mixed()

    async def disabling(calls):
        with mhc_compile.disabled(net):
            for _ in range(calls):
                await asyncio.sleep(0)
                assert_same(net(X), plain(X))

    async def bystander():
        await asyncio.sleep(0)
        assert_by_hand(net, net)

    async def together():
        await asyncio.gather(disabling(1), disabling(3), bystander())

    asyncio.run(together())
    assert_by_hand(net, net)


def test_disabled_does_not_reach_another_thread_or_a_copy():
    net = mixed()
    with ThreadPoolExecutor(1) as pool, mhc_compile.disabled(net):
        pool.submit(assert_by_hand, net, net).result()
        assert_by_hand(twin := copy.deepcopy(net), twin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_remembers_that_it_was_disabled(reentrant):
    def disabled():
        with mhc_compile.disabled(net):
            return net(X)

    plain, net = plain_and_mixed(reentrant=reentrant)
    got, expected = outcome(net, disabled), outcome(plain, lambda: plain(X))
    assert_same({name: got[name] for name in expected}, expected)


def test_an_edit_of_the_streams_that_were_asked_for_changes_nothing():
    net = mixed()
    expected = outcome(net, lambda: net(X))
    net.blocks[0].register_forward_hook(lambda module, args, output: (mhc_compile.streams_of(output).zero_(), None)[1])
    assert_same(outcome(net, lambda: net(X)), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_kept_output_does_not_keep_its_streams(mode):
    def live_bytes():
        found = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
        return sum({item.data_ptr(): item.nbytes() for item in found if item.device.type == "cpu"}.values())

    net = Net()
    net.head = torch.nn.Identity()
    net, x = mixed(net), inputs(8, 32)
    with mode():
        net(x)
        before = live_bytes()
        kept = [net(x) for _ in range(10)]
    assert live_bytes() - before == sum(item.nbytes for item in kept)


def test_del_frees_the_weights_without_the_collector():
    net = mixed()
    net(X).sum().backward()
    weight = weakref.ref(net.embed.weight)
    gc.disable()
    try:
        del net
        assert weight() is None
    finally:
        gc.enable()


def test_prepare_in_several_threads_leaves_the_compiler_on():
    graphs, interval = [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            nets = list(pool.map(mixed, [Net(depth) for depth in (1, 2, 3, 4)]))
    finally:
        sys.setswitchinterval(interval)
    for net in nets:
        assert_by_hand(net, net)
    torch.compile(lambda x: x.sin(), backend=lambda graph, examples: graphs.append(graph) or graph)(X)
    assert len(graphs) == 1


def test_ctrl_c_in_a_guard_reaches_the_caller(monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    run = compiled(net := mixed())
    run(X)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Compilation, "_match", interrupted)
        run(X)
    assert not torch._C._len_torch_function_stack()
    assert_by_hand(net, run)


def test_prepare_leaves_a_weight_that_repacks_itself_as_it_was():
    class Packed(torch.nn.Parameter):
        pass

    class Repacking(torch.nn.Linear):
        def forward(self, x):
            if not self.training and not self.weight.layout_state.flipped:
                self.weight.data, self.weight.layout_state.flipped = self.weight.data.flip(0), True
            weight = self.weight.flip(0) if self.weight.layout_state.flipped else self.weight
            return torch.nn.functional.linear(x, weight, self.bias)

    net = Net(1)
    layer = net.blocks[0].mlp.up = Repacking(16, 24)
    layer.weight = Packed(layer.weight.data)
    layer.weight.layout_state = types.SimpleNamespace(flipped=False)
    plain = net(X)
    mhc_compile.prepare(net, (X,))
    assert not layer.weight.layout_state.flipped
    assert_same(net(X), plain)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_prepare_on_the_meta_device_gets_past_flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    attend = torch.compile(flex_attention)

    class Attention(torch.nn.Linear):
        def forward(self, x):
            heads = super().forward(x)[:, None]
            mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 7, 7, device=x.device)
            return attend(heads, heads, heads, block_mask=mask)[:, 0]

    with torch.device("meta"):
        net = Net(2)
        for block in net.blocks:
            block.attn = Attention(16, 16)
    assert chains(mhc_compile.prepare(net, (X.to("meta"),))) == (4,)
    with pytest.raises(ValueError, match="only supported"):
        flex_attention(*[torch.ones(1, 1, 2, 16, device="meta")] * 3)
