"""Ways of running that cannot give the mHC model, and bad input: each raises an MHCError with the cause."""

import copy
import warnings

import pytest
import torch
from torch import nn

import mhc_compile
from mhc_compile import MHCError, MHCWarning
from mhc_compile.optim import optimizers
from tests.models import WIDTH, Block, Net, assert_by_hand, break_graph, compiled, inputs, mixed, untouched
from tests.oracles.by_hand import Chain, assert_same, chains, randomise


@pytest.fixture(scope="module")
def prepared():
    return mixed(Net(depth=2))


@pytest.fixture
def net(prepared):
    return copy.deepcopy(prepared)


def by_block(net):
    for block in net.blocks:
        block.compile(backend="mhc")
    return net


@pytest.mark.parametrize(
    ("trace", "cause"),
    [
        (lambda net, x: torch.export.export(net, (x,), strict=True), "strict=False"),
        (lambda net, x: torch.fx.symbolic_trace(nn.Sequential(net)), r"torch\.export"),
        pytest.param(
            lambda net, x: torch.jit.trace(net, x),
            r"torch\.export",
            marks=[
                pytest.mark.filterwarnings("ignore"),
                pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace"),
            ],
        ),
    ],
    ids=["strict_export", "fx", "jit"],
)
def test_tracers(net, trace, cause):
    with pytest.raises(MHCError, match=cause):
        trace(net, inputs())
    assert_by_hand(net, net)


def test_suppress_errors_hides_no_refusal(net):
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(MHCError, match="contradicts"):
        compiled(net, streams=2)(inputs())


def test_a_checkpoint_of_ones_own(net):
    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x):
            return block(x)

    class Replaying(Net):
        def forward(self, x):
            return self.blocks[1](Replayed.apply(self.blocks[0], self.embed(x)))

    net.__class__ = Replaying
    with pytest.raises(MHCError, match="Function that runs layers"):
        net(inputs())


@pytest.mark.parametrize("way", [lambda run: run, compiled])
def test_a_forward_that_bypasses_its_wrapper(way):
    block, x = Block(), torch.randn(2, WIDTH)
    stale = block.forward
    mhc_compile.prepare(block, (x,))
    for run in (lambda x: stale(x), lambda x: Block.forward(block, x)):
        with pytest.raises(MHCError, match="called through its class, or was bound before"):
            way(run)(x)


def test_one_block_on_its_own(net):
    hidden = torch.randn(2, WIDTH)
    for block in (net.blocks[1], compiled(net.blocks[1])):
        with pytest.raises(MHCError, match="called on its own"):
            block(hidden)
    first = net.blocks[0]
    chain = Chain(hidden, first)
    chain.site(first.attn(chain.hidden), first, "mhc0")
    assert_same(first(hidden), chain.site(first.mlp(chain.hidden), first, "mhc1"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.mul_(2), "edited in place"),
        (lambda x: x[:, :3], "sliced"),
        (lambda x: x[1:], "sliced"),
        (torch.clone, "changed outside the model"),
        (lambda x: x + 1, "changed outside the model"),
    ],
)
@pytest.mark.parametrize("way", [by_block, lambda net: net])
def test_a_hidden_state_changed_outside_the_model(net, way, mode, change, cause):
    first, second = way(net).blocks
    with mode(), pytest.raises(MHCError, match=cause):
        hidden = first(torch.randn(2, 7, WIDTH))
        second(change(hidden))


def test_a_hidden_state_detached_outside_the_model(net):
    hidden = net.blocks[0](torch.randn(2, WIDTH))
    with pytest.raises(MHCError, match="detached"):
        net.blocks[1](hidden.detach())


@pytest.mark.parametrize("between", [nn.Linear(WIDTH, WIDTH), lambda x: x[:, :3], torch.randn_like])
def test_an_op_that_ends_a_planned_chain(net, between):
    net.between = between
    for run in (net, compiled(net)):
        with pytest.raises(MHCError, match="ends a chain"):
            run(inputs())


def test_an_operand_of_the_trunk_that_changes_too_soon(net):
    shift = torch.ones(WIDTH)
    net.between = lambda x: (x + shift, shift.mul_(2))[0]
    with pytest.raises(MHCError, match="changed in place before the next residual add"):
        net(inputs())


def test_a_norm_that_has_left_the_trunk():
    net = mixed(Net(depth=2, between=nn.LayerNorm(WIDTH)))
    net.between = None
    for run in (net, compiled(net)):
        with pytest.raises(MHCError, match="the plan has a norm"):
            run(inputs())


def test_a_site_that_has_gone(net):
    class Gone(Block):
        def forward(self, x):
            return self.mlp(x + self.attn(x))

    net.blocks[1].__class__ = Gone
    for run in (net, compiled(net)):
        with pytest.raises(MHCError, match="mhc1 around 'mlp'"):
            run(inputs())


def test_a_loop_past_its_planned_count(net):
    net.blocks.append(net.blocks[1])
    for run in (net, compiled(net)):
        with pytest.raises(MHCError, match="more often"):
            run(inputs())


@pytest.mark.filterwarnings("error::mhc_compile.MHCWarning")
def test_a_long_skip_around_a_break_is_no_cut_site():
    class Skipping(Net):
        def forward(self, x):
            hidden = self.embed(x)
            return hidden + self.blocks[0](hidden).roll(1, 0)

    net = Skipping(depth=1)
    net.blocks[0].mlp.breaks = True
    compiled(net)(inputs())
    assert chains(net) == (2,)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_prepare_that_is_interrupted_leaves_the_model_plain(error, monkeypatch):
    def interrupt(*args):
        raise error

    net = Net(between=interrupt)
    with untouched(net), pytest.raises(error):
        mhc_compile.prepare(net, (inputs(),))
    net.between, optimizer = None, torch.optim.SGD(net.parameters())
    monkeypatch.setattr(optimizers, "join", interrupt)
    with untouched(net), pytest.raises(error):
        mhc_compile.prepare(net, (inputs(),))
    assert len(optimizer.param_groups[0]["params"]) == len(list(net.parameters()))
    assert not torch._C._len_torch_function_stack()


@pytest.mark.inductor
def test_double_backward_under_inductor():
    net, x = mixed(Net(depth=1)), inputs().requires_grad_()
    with pytest.raises(MHCError, match="second derivative"):
        (gradient,) = torch.autograd.grad(compiled(net)(x).sum(), x, create_graph=True)
        gradient.square().sum().backward()


def test_data_parallel_replicas(net):
    with pytest.raises(MHCError, match="DistributedDataParallel"):
        net._replicate_for_data_parallel()


def test_a_function_with_no_module():
    weight = torch.randn(4, 4)
    with pytest.raises(MHCError, match="belongs to no module"):
        compiled(lambda x: x + x @ weight)(torch.randn(2, 4))


@pytest.mark.parametrize("breaks", [False, True])
def test_nothing_to_rewrite(breaks):
    class Plain(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return (break_graph(x) if breaks else x).tanh()

    model = Plain(5, 5)
    with untouched(model), pytest.raises(MHCError, match="no residual add"):
        mhc_compile.prepare(model, (inputs(),))
    with untouched(model), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (inputs(), inputs(), inputs(3, 3)):
            assert_same(compiled(model)(x), model(x))
    assert [str(item.message)[:40] for item in caught if item.category is MHCWarning] == [
        'backend="mhc" found no residual add to r'
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": 4}, "nearest valid name is 'streams'"),
        ({"mixer_scale": 1}, "no option 'mixer_scale'. The options are streams, mixing"),
        ({"max_autotun": True}, "nearest valid name is 'max_autotune'"),
        ({"streams": 0}, "from 1 to 16"),
        ({"streams": 17}, "from 1 to 16"),
        ({"streams": True}, "whole number"),
        ({"mixing": "sinkorn"}, "'sinkhorn'"),
        ({"mixing": "permutations", "streams": 6}, "at most 5"),
        ({"iterations": 0}, "iterations"),
        ({"recompute": 0}, "recompute"),
        ({"kernels": "cuda"}, "'triton'"),
        ({"include": 3}, "glob"),
        ({"stream_dtype": torch.int8}, "stream_dtype"),
        ({"mode": "fastest"}, "fastest"),
        ({"max_autotune": "yes"}, "max_autotune"),
    ],
)
def test_bad_options(options, message):
    net = Net(depth=1)
    with untouched(net), pytest.raises(MHCError, match=message):
        mhc_compile.prepare(net, (inputs(),), **options)
    with untouched(net), pytest.raises(MHCError, match=message):
        compiled(net, **options)(inputs())


@pytest.mark.parametrize("options", [{"streams": 2}, {"streams": 1}, {"mixing": "identity"}, {"exclude": "blocks.1"}])
def test_options_that_contradict_the_mixers(net, options):
    with untouched(net), pytest.raises(MHCError, match="contradicts"):
        mhc_compile.prepare(net, (inputs(),), **options)
    with untouched(net), pytest.raises(MHCError, match="contradicts"):
        compiled(net, **options)(inputs())


def test_mixers_on_another_device(net):
    net.blocks[1].mhc0_bias = nn.Parameter(net.blocks[1].mhc0_bias.to("meta"))
    with pytest.raises(MHCError, match=r"blocks\.1\.mhc0_bias"):
        compiled(net)(inputs())


def test_a_plain_function_with_a_site_never_runs_plain_in_silence():
    def function(x):
        y = layer(x)
        return x + y

    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    plain = function(x)
    compiled(function)(x)
    randomise(layer)
    expected = compiled(function)(x)
    assert not torch.allclose(expected, plain)
    assert torch.allclose(torch.compile(function, backend="eager")(x), expected)
    with pytest.raises(MHCError, match="add in a plain function"):
        function(x)
    with pytest.raises(MHCError, match="add in a plain function"):
        (lambda h, through: h + through(h))(x, lambda h: layer(h))
    with mhc_compile.disabled(layer):
        assert torch.equal(function(x), plain)
    assert torch.allclose(layer(x), plain - x, atol=1e-6)
