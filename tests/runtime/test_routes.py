"""Habits of research code: blends, skips, steering, several heads, rare routes, and switching mHC off."""

import copy
import logging

import pytest
import torch
from torch import nn

import mhc_compile
from mhc_compile import MHCError
from tests.models import WIDTH, Block, Branch, Net, assert_by_hand, break_graph, by_hand, compiled, inputs, mixed
from tests.oracles.by_hand import Chain, assert_same, chains, outcome, randomise, stored_plan


def by_block(net):
    for block in net.modules():
        if isinstance(block, Block):
            block.compile(backend="mhc")
    return net


WAYS = [lambda net: net, compiled, by_block]


def through(chain, block):
    chain.site(block.attn(chain.hidden), block, "mhc0")
    return chain.site(block.mlp(chain.hidden), block, "mhc1")


def check(model, way, written_out, lengths):
    plain, twin = outcome(model, lambda: model(inputs())), mhc_compile.prepare(copy.deepcopy(model), (inputs(),))
    run = way(mhc_compile.prepare(model, (inputs(),)) if way is WAYS[0] else model)
    fresh = outcome(model, lambda: run(inputs()))
    assert_same({name: fresh[name] for name in plain}, plain)
    assert chains(model) == lengths and stored_plan(model) == stored_plan(twin)
    assert_same(outcome(randomise(model), lambda: run(inputs())), outcome(model, lambda: written_out(inputs())))


class Blended(Net):
    """The embedding is blended into every block, and the second half gets the first half's outputs."""

    def __init__(self):
        super().__init__(depth=4)
        self.weights = nn.Parameter(torch.rand(4, 3) + 0.2)

    def edit(self, index, x, start, skips):
        keep, blend, skip = self.weights[index]
        return keep * (x + skip * (x if index == 2 else skips[0]) if index >= 2 else x) + blend * start

    def forward(self, x):
        x = start = self.embed(x)
        skips = []
        for index, block in enumerate(self.blocks):
            skips.append(x := block(self.edit(index, x, start, skips)))
        return self.head(x)


@pytest.mark.parametrize("way", WAYS)
def test_blends_and_skips(way):
    def written_out(x):
        start, skips = model.embed(x), []
        chain = Chain(model.edit(0, start, start, skips), model.blocks[0])
        for index, block in enumerate(model.blocks):
            if index:
                chain.apply(lambda stream: model.edit(index, stream, start, skips))  # noqa: B023
            skips.append(through(chain, block))
        return model.head(chain.hidden)

    check(model := Blended(), way, written_out, (8,))


def test_scalar_blends_stay_in_the_write_and_its_block():
    report = mhc_compile.explain(Blended(), (inputs(),), recompute=8)
    assert [block.positions for block in report.blocks] == [tuple(range(8))]
    writes = report.graphs[0].after.graph.find_nodes(op="call_function", target=torch.ops.mhc.write_read.default)
    assert [len(node.args) > 10 for node in writes] == [False, False, True, False, True, False, True, False]


def test_a_blend_after_a_block_with_one_site():
    class Single(Net):
        def forward(self, x):
            start = self.embed(x)
            x = 0.9 * (start + self.blocks[0].mlp(start)) + 0.2 * start
            return self.head(self.blocks[1](x))

    assert chains(mhc_compile.prepare(Single(depth=2), (inputs(),))) == (3,)


def patch(output, vector):
    output[:, 2] = vector
    return output


HOOKS = {
    "steer": lambda stream, read, vector: stream + vector,
    "patch": lambda stream, read, vector: patch(stream.clone(), vector),
    "probe": lambda stream, read, vector: stream + (read @ vector)[..., None] * vector,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_comes_and_goes(way, name):
    net, vector = mixed(Net(depth=2)), torch.randn(WIDTH) / 4
    with net.blocks[0].register_forward_hook(lambda module, args, output: HOOKS[name](output, output, vector)):
        run = way(net)
        actual = outcome(net, lambda: run(inputs()))

    def written_out():
        chain = Chain(net.embed(inputs()), net.blocks[0])
        read = through(chain, net.blocks[0])
        chain.apply(lambda stream: HOOKS[name](stream, read, vector))
        return net.head(through(chain, net.blocks[1]))

    assert_same(actual, outcome(net, written_out))
    assert_by_hand(net, net)


@pytest.mark.parametrize("way", [*WAYS, lambda net: (setattr(net, "between", break_graph), compiled(net))[1]])
def test_heads_share_the_streams_that_they_continue(way):
    class Heads(Net):
        def forward(self, x):
            x = self.blocks[0](self.embed(x))
            first = self.blocks[1](x)
            first = self.between(first) if self.between else first
            return self.head(first * self.blocks[2](x))

    def written_out(x):
        chain = Chain(model.embed(x), model.blocks[0])
        through(chain, model.blocks[0])
        return model.head(through(copy.copy(chain), model.blocks[1]) * through(chain, model.blocks[2]))

    check(model := Heads(), way, written_out, (6,))
    assert [len(chain.sites) for chain in mhc_compile.diagnose(model, (inputs(),)).chains] == [4, 4]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("extra", [0, 2])
def test_a_block_that_runs_only_in_training(training, extra):
    class Extra(Net):
        def forward(self, x):
            return super().forward(x, skip="" if self.training else str(extra))

    net = mixed(Extra().train(training))
    assert chains(net) == (6,)
    chain = Chain(net.embed(inputs()), net.blocks[extra == 0])
    expected = net.head([through(chain, block) for block in net.blocks][-1])
    for run in (net.train(), compiled(net)):
        assert_same(run(inputs()), expected)


def test_prepare_again_adds_the_routes_that_it_takes():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.left, self.right = (Branch(WIDTH) for _ in range(3))

        def forward(self, x):
            positive, x = x.mean() > 0, x + self.first(x)
            return x + (self.left if positive else self.right)(x)

    model, x = Routed(), torch.randn(3, WIDTH)
    before = randomise(mhc_compile.prepare(model, (x + 3,)))(x + 3)
    optimizer = torch.optim.SGD(model.parameters())
    assert torch.equal(mhc_compile.prepare(model, (x - 3,))(x + 3), before)
    assert len(optimizer.param_groups[0]["params"]) == len(list(model.parameters()))
    chain = Chain(x - 3, randomise(model))
    chain.site(model.first(chain.hidden), model, "mhc0")
    expected = chain.site(model.right(chain.hidden), model, "mhc2")
    for run in (model, compiled(model), mhc_compile.load(Routed(), model.state_dict())):
        assert_same(run(x - 3), expected)


@pytest.mark.parametrize("way", [*WAYS, lambda net: torch.compile(net, backend="eager")])
def test_disabled(way):
    net = Net(depth=2)
    plain, run = net(inputs()), way(mixed(net))
    for _ in range(2):
        assert_by_hand(net, run)
        with pytest.raises(ZeroDivisionError), mhc_compile.disabled(run):
            assert_same(run(inputs()), plain, 1e-6)
            raise ZeroDivisionError
    assert_by_hand(net, run)
    with pytest.raises(MHCError, match="no mixers"), mhc_compile.disabled(Net()):
        pass


@pytest.mark.parametrize("way", WAYS)
def test_streams_of(way):
    net, seen = mixed(Net(depth=2)), []
    net.blocks[0].register_forward_hook(lambda module, args, output: seen.append(mhc_compile.streams_of(output)))
    assert_same(way(net)(inputs()), by_hand(net, inputs()))
    chain = Chain(net.embed(inputs()), net.blocks[0])
    through(chain, net.blocks[0])
    assert_same(seen[0], torch.stack(chain.streams, -2))
    with pytest.raises(MHCError, match="no streams"):
        mhc_compile.streams_of(inputs())


def test_a_root_logger_at_info_stays_quiet():
    root, records = logging.getLogger(), []
    handler, level = logging.Handler(), root.level
    handler.emit = records.append
    root.addHandler(handler), root.setLevel(logging.INFO)
    try:
        compiled(Net())(inputs())
    finally:
        root.removeHandler(handler), root.setLevel(level)
    assert len([record for record in records if record.name.startswith("mhc_compile")]) <= 1
