"""Every way of capturing a model gives the same function and the same stored plan."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import mhc_compile
from mhc_compile.backend.binding import Binding
from mhc_compile.compat import inductor
from mhc_compile.runtime import states
from tests.models import WIDTH, Block, Branch, Net, assert_by_hand, break_graph, by_hand, compiled, inputs, mixed
from tests.oracles.by_hand import Chain, assert_same, chains, outcome, randomise, stored_plan


class Decorated(Net):
    @torch.compile(backend="mhc")
    def forward(self, x):
        return super().forward(x)


def in_place(net):
    net.compile(backend="mhc")
    return net


def step_function(net):
    @torch.compile(backend="mhc")
    def step(x):
        return (net(x) + net(x)) / 2  # two passes, one set of mixers

    return step


def direct_forward(net):
    return compiled(lambda x: net.forward(x))


def decorated(net):
    net.__class__ = Decorated
    return net


def blocks_in_place(net):
    for block in net.blocks:
        block.compile(backend="mhc")
    return net


def blocks_wrapped(net):
    net.blocks = nn.ModuleList(map(compiled, net.blocks))
    return net


def breaks_between(net):
    net.between = break_graph
    return compiled(net)


def breaks_inside(net):
    for block in net.blocks:
        block.mlp.breaks = True
    return compiled(net)


def checkpoint_inside(net):
    net.reentrant = False
    return compiled(net)


def checkpoint_around_blocks(net):
    net.reentrant = False
    return blocks_in_place(net)


def checkpoint_around_breaks(net):
    breaks_inside(net)
    return checkpoint_around_blocks(net)


def checkpoint_around_model(net):
    run = compiled(net)
    return lambda x: checkpoint(run, x, use_reentrant=False)


WAYS = {
    "whole": compiled,
    "in_place": in_place,
    "fullgraph": lambda net: torch.compile(net, backend="mhc", fullgraph=True),
    "dynamic": lambda net: torch.compile(net, backend="mhc", dynamic=True),
    "bound_forward": lambda net: compiled(net.forward),
    "decorated": decorated,
    "step_function": step_function,
    "blocks_in_place": blocks_in_place,
    "blocks_wrapped": blocks_wrapped,
    "breaks_between": breaks_between,
    "breaks_inside": breaks_inside,
    "checkpoint_inside": checkpoint_inside,
    "checkpoint_around_blocks": checkpoint_around_blocks,
    "checkpoint_around_breaks": checkpoint_around_breaks,
    "checkpoint_around_model": checkpoint_around_model,
}


@pytest.fixture(scope="module")
def plan():
    return stored_plan(mhc_compile.prepare(Net(), (inputs(),)))


@pytest.mark.filterwarnings("error::mhc_compile.MHCWarning", "error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("prepared", [False, True], ids=["bare", "prepared"])
@pytest.mark.parametrize("way", WAYS)
def test_same_function_and_plan(way, prepared, plan):
    net = Net()
    plain = net(inputs())
    run = WAYS[way](mhc_compile.prepare(net, (inputs(),)) if prepared else net)
    assert_same(run(inputs()), plain)
    assert stored_plan(net) == plan
    assert_by_hand(randomise(net), run)
    assert_by_hand(net, net)


@pytest.mark.inductor
@pytest.mark.parametrize("way", ["whole", "dynamic", "breaks_inside", "checkpoint_inside", "checkpoint_around_blocks"])
def test_under_inductor(way):
    net = Net(depth=2)
    run = WAYS[way](net)
    run(inputs())
    assert_by_hand(randomise(net), run)
    if way == "dynamic":
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_by_hand(net, run, inputs(3, 11))


@pytest.mark.inductor
def test_dynamic_shapes_across_graphs():
    net = mixed(Net(depth=2))
    for block in net.blocks:
        block.compile(backend="mhc", dynamic=True)
    assert_by_hand(net, net)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_by_hand(net, net, inputs(3, 11))


@pytest.mark.inductor
def test_the_literal_lambda():
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(3, WIDTH)
    run = torch.compile(lambda x: x + layer(x), backend="mhc")
    assert_same(run(x), x + layer(x))
    assert len(list(mhc_compile.named_parameters(layer))) == 6

    def written_out():
        chain = Chain(x, layer)
        return chain.site(layer(chain.hidden), layer, "mhc0")

    assert_same(outcome(randomise(layer), lambda: run(x)), outcome(layer, written_out))


def test_the_second_call_does_not_recompile():
    run = compiled(Net())
    run(inputs())
    with torch.compiler.set_stance("fail_on_recompile"):
        run(inputs())


def test_no_compile_for_each_token_count():
    net = mixed(Net(depth=1))
    run = compiled(net)
    for length in (2, 3):
        run(inputs(2, length)), net(inputs(2, length))
    with torch.compiler.set_stance("fail_on_recompile"), torch.no_grad(), torch.enable_grad():
        for length in range(4, 54):
            assert_same(run(inputs(2, length)), net(inputs(2, length)))


@pytest.mark.parametrize("way", [blocks_in_place, blocks_wrapped])
def test_forty_blocks_share_two_graphs(way):
    net = way(Net(depth=40))
    counters.clear()
    net(inputs())
    assert len(list(mhc_compile.named_parameters(net))) == 3 * 81
    assert_by_hand(randomise(net), net)
    assert counters["stats"]["unique_graphs"] == 2


def test_torch_layers_compiled_one_by_one():
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, norm_first=True, batch_first=True) for _ in range(12)]
    whole, x = nn.Sequential(*layers), torch.randn(2, 5, WIDTH)
    parts = nn.Sequential(*map(compiled, copy.deepcopy(layers)))
    parts(x), compiled(whole)(x)
    assert chains(parts) == (24,)
    assert stored_plan(parts) == stored_plan(whole)
    assert_same(outcome(randomise(parts), lambda: parts(x)), outcome(randomise(whole), lambda: whole(x)))


def test_blocks_in_a_plain_loop():
    net = Net()
    blocks_in_place(net)

    def loop(x):
        x = net.embed(x)
        for block in net.blocks:
            x = block(x)
        return net.head(x)

    loop(inputs())
    assert chains(net) == (6,)
    assert_by_hand(randomise(net), loop)


def test_eager_calls_serve_many_shapes():
    net = mixed(Net(depth=1))
    with torch._dynamo.config.patch(recompile_limit=2), torch.no_grad():
        for shape in [(5,), (1, 5), (3, 5), (1, 1, 5), (2, 1, 5), (1, 4, 5), (2, 3, 5), (2, 2, 2, 5), (1, 2, 1, 5)]:
            x = torch.randn(shape)
            assert_same(net(x), by_hand(net, x))


def test_an_eager_call_runs_a_hook_that_was_added_later():
    net = mixed(Net(depth=1))
    before = net(inputs())
    handle = net.blocks[0].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    assert_same(net(inputs()), by_hand(net, inputs()))
    handle.remove()
    assert_same(net(inputs()), before)


def test_the_submodule_that_encloses_a_chain():
    net = nn.Sequential(nn.Identity(), Net())
    randomise(mhc_compile.prepare(net, (inputs(),)))
    assert_by_hand(net[1], net[1])
    assert_by_hand(net[1], net[1].forward)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(Branch(WIDTH) for _ in range(3))

    def encode(self, x, skip=None):
        for index, branch in enumerate(self.branches):
            if index != skip:
                x = x + branch(x)
        return x

    def forward(self, x, skip=None):
        return self.encode(x, skip)

    def by_hand(self, x, skip=None):
        chain = Chain(x, self)
        for index, branch in enumerate(self.branches):
            if index != skip:
                chain.site(branch(chain.hidden), self, f"mhc{index}")
        return chain.hidden


@pytest.mark.parametrize("method", ["forward", "encode"])
def test_a_method_called_directly_keeps_its_adds(method):
    model, x = Encoder(), torch.randn(3, WIDTH)
    run = compiled(lambda x: getattr(model, method)(x))
    run(x)
    expected = randomise(model).by_hand(x)
    for call in (run, model, model.encode):
        assert_same(call(x), expected)


@pytest.mark.parametrize("skip", [0, 1, 2])
def test_a_skipped_site_keeps_the_others_mixers(skip):
    model, x = Encoder(), torch.randn(3, WIDTH)
    randomise(mhc_compile.prepare(model, (x,)))
    assert_same(compiled(model)(x, skip), model.by_hand(x, skip))


@pytest.mark.parametrize("way", [compiled, breaks_between, blocks_in_place, checkpoint_around_blocks])
def test_layer_drop(way):
    net = mixed()
    keys, run = list(net.state_dict()), way(net)
    for skip in ["0", "1", "01", "2"]:
        assert_by_hand(net, run, skip=skip)
    assert list(net.state_dict()) == keys


@pytest.mark.parametrize("way", [compiled, blocks_in_place])
def test_layer_drop_on_the_very_first_call(way):
    net = Net()
    run = way(net)
    run(inputs(), skip="0")
    run(inputs())
    assert chains(net) == (6,)
    assert [name for name, _ in mhc_compile.named_parameters(net) if "open_bias" in name] == ["blocks.1.mhc_open_bias"]
    randomise(net)
    chain = Chain(net.embed(inputs()), net.blocks[1])
    for block in net.blocks:
        chain.site(block.attn(chain.hidden), block, "mhc0")
        chain.site(block.mlp(chain.hidden), block, "mhc1")
    assert_same(run(inputs()), net.head(chain.hidden))


@pytest.mark.parametrize("order", [(0, 0, 0), (0, 1, 0, 1)], ids=["shared", "alternating"])
@pytest.mark.parametrize("way", [compiled, blocks_in_place, checkpoint_inside, checkpoint_around_blocks])
def test_a_module_called_again_keeps_counting(way, order):
    net = Net(depth=2)
    net.blocks = nn.ModuleList(net.blocks[index] for index in order)
    run = way(net)
    run(inputs())
    assert chains(net) == (2 * len(order),)

    def written_out():
        chain = Chain(net.embed(inputs()), net.blocks[0])
        for position, block in enumerate(net.blocks):
            turn = order[:position].count(order[position])
            chain.site(block.attn(chain.hidden), block, f"mhc{2 * turn}")
            chain.site(block.mlp(chain.hidden), block, f"mhc{2 * turn + 1}")
        return net.head(chain.hidden)

    assert_same(outcome(randomise(net), lambda: run(inputs())), outcome(net, written_out))


class Towers(nn.Module):
    def __init__(self, block, checkpointed=False):
        super().__init__()
        self.block, self.checkpointed = block, checkpointed

    def forward(self, a, b):
        run = (lambda x: checkpoint(self.block, x, use_reentrant=False)) if self.checkpointed else self.block
        return run(a) * run(b)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_one_block_that_opens_a_chain_twice_shares_its_mixers(checkpointed):
    model, (a, b) = Towers(Block(), checkpointed), torch.randn(2, 3, WIDTH).unbind()
    a, b, block = a.clone(), b.clone(), model.block
    randomise(mhc_compile.prepare(model, (a, b)))
    block.compile(backend="mhc")

    def tower(x):
        chain = Chain(x, block)
        chain.site(block.attn(chain.hidden), block, "mhc0")
        return chain.site(block.mlp(chain.hidden), block, "mhc1")

    expected = outcome(model, lambda: tower(a) * tower(b))
    assert chains(model) == (2,)
    assert_same(outcome(model, lambda: model(a, b)), expected)


def test_a_compiled_model_called_twice_by_other_code_is_one_model():
    net = Net()
    outer = Towers(compiled(net))
    outer(inputs(), inputs())
    assert chains(net) == (6,)
    assert_same(outer(inputs(), -inputs()), by_hand(net, inputs()) * by_hand(net, -inputs()))


def test_an_output_fed_back_in_starts_a_new_pass():
    block, x = Block(), torch.randn(3, WIDTH)
    run = compiled(block)
    run(run(x))
    assert chains(block) == (2,)
    once = compiled(randomise(block))(x)
    assert_same(run(once), run(once.clone()))


def test_two_models_of_one_class():
    nets = [mixed(streams=streams) for streams in (4, 2)] + [randomise(mixed(), seed=5)]
    for net in [*nets, *nets]:
        assert_by_hand(net, compiled(net))


def test_a_copy_reuses_the_graph():
    net = mixed(Net(depth=1))
    other = randomise(copy.deepcopy(net), seed=5)
    compiled(net)(inputs())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_by_hand(other, compiled(other))


def test_two_threads():
    net, wrong = mixed(), []
    run = blocks_in_place(net)
    cases = [(x, by_hand(net, x)) for x in (inputs(), -inputs())]
    run(inputs())

    def work(x, expected):
        try:
            wrong.extend(not torch.allclose(run(x), expected, atol=1e-4) for _ in range(40))
        except Exception as error:
            wrong.append(error)

    threads = [threading.Thread(target=work, args=case) for case in cases]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 80


def test_repeated_calls_notice_every_change_to_the_mixers():
    net = mixed(Net(depth=1))
    run, block = compiled(net), net.blocks[0]
    changes = [
        lambda: setattr(block, "mhc0_bias", nn.Parameter(torch.randn(24))),
        lambda: block.mhc1_weight.requires_grad_(False),
        lambda: mixed(mhc_compile.remove(net), streams=2),
    ]
    for change in changes:
        run(inputs()), run(inputs())
        change()
        assert_by_hand(net, run)


def test_a_compiled_graph_does_not_keep_its_model_alive():
    net = Net(depth=1)
    for _ in range(3):
        compiled(net)(inputs())
    mixer = weakref.ref(net.blocks[0].mhc0_weight)
    del net
    gc.collect()
    assert mixer() is None


def test_gradients_switched_on_inside_the_graph():
    net = mixed(Net(depth=1))

    @torch.compile(backend="mhc", fullgraph=True)
    def run(x):
        with torch.enable_grad():
            return net(x)

    assert_by_hand(net, torch.no_grad()(run))


def test_one_of_torchs_own_layers_compiled_in_place():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, batch_first=True)
    layer.compile(backend="mhc")
    layer(torch.randn(2, 5, WIDTH)).square().sum().backward()
    assert chains(layer) == (2,) and layer.mhc0_weight.grad.any()


def test_streams_die_with_an_output_that_a_cuda_graph_returns_again_and_again(monkeypatch):
    """While they live, the graph's memory counts as in use, and each step records a new graph."""

    def replaying(module, *rest):
        static = []

        def run(*args):
            outputs = module(*args)
            static.extend(() if static else (item.clone() for item in outputs))
            return [kept.copy_(item) for kept, item in zip(static, outputs, strict=True)]

        return run

    monkeypatch.setattr(inductor, "compile_graph", replaying)
    monkeypatch.setattr(states, "filed", {})  # another test's tensors may still be alive
    net = mixed(Net(depth=2))
    with torch.no_grad():
        expected = by_hand(net, inputs())
        blocks = [compiled(block) for block in net.blocks]
        for _ in range(2):
            assert_same(net.head(blocks[1](blocks[0](net.embed(inputs())))), expected)
            assert not states.filed


@pytest.mark.parametrize("whole", [False, True])
def test_a_graph_is_matched_once_for_each_way_that_it_is_called(whole, monkeypatch):
    net, matches, resolve = mixed(Net(4)), [], Binding.resolve
    for module in [net] if whole else net.blocks:
        module.compile(backend="mhc")
    monkeypatch.setattr(Binding, "resolve", lambda self: matches.append(1) or resolve(self))
    for skip in ("", "1", "0", "") * 2:
        assert_by_hand(net, net, skip=skip)
    matches.clear()
    for skip in ("", "1"):
        assert_by_hand(net, net, skip=skip)
    assert not matches
    net.blocks[2].mhc0_bias.requires_grad_(False)
    assert_by_hand(net, net)
    assert matches
