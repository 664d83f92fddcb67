"""Ways of running that cannot give the mHC model, and bad input: each raises an MHCError with the cause."""

import contextlib
import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import mhc_compile
from mhc_compile import MHCError, MHCWarning
from mhc_compile.compat import inductor
from tests.by_hand import Chain, assert_same, chains, randomise
from tests.models import WIDTH, Block, Net, assert_by_hand, break_graph, by_hand, compiled, inputs, mixed, untouched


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


@pytest.mark.parametrize("way", [compiled, by_block, lambda net: net, lambda net: compiled(lambda x: net(x))])
@pytest.mark.parametrize(
    ("context", "cause"),
    [
        (lambda: torch.compiler.set_stance("force_eager"), "force_eager"),
        (lambda: torch._dynamo.config.patch(disable=True), "switched off"),
        (lambda: FlopCounterMode(display=False), "dispatch mode"),
    ],
    ids=["force_eager", "disabled", "dispatch_mode"],
)
def test_when_dynamo_does_not_run(net, way, context, cause):
    run = way(net)
    with context(), pytest.raises(MHCError, match=cause):
        run(inputs())


def test_a_dispatch_mode_after_compiling(net):
    run = compiled(net)
    run(inputs())
    with contextlib.suppress(MHCError), FlopCounterMode(display=False):
        assert_same(run(inputs()), by_hand(net, inputs()))
    assert_by_hand(net, run)


def test_torchdynamo_disable(net, tmp_path):
    mhc_compile.save(net, tmp_path / "net")
    code = """
import sys, pytest, mhc_compile
from tests.models import Net, compiled, inputs
with pytest.raises(mhc_compile.MHCError, match="TORCHDYNAMO_DISABLE"):
    compiled(mhc_compile.load(Net(depth=2), sys.argv[1]))(inputs())
"""
    environment = {**os.environ, "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "net"], check=True, env=environment, cwd=Path(__file__).parents[1]
    )


def test_the_recompile_limit(net):
    run = torch.compile(net, backend="mhc", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_by_hand(net, run)
        with pytest.raises(MHCError, match="recompile limit"):
            run(inputs(3, 4))


def test_suppress_errors(net, monkeypatch):
    with torch._dynamo.config.patch(suppress_errors=True):
        with pytest.raises(MHCError, match="contradicts"):
            compiled(net, streams=2)(inputs())
        monkeypatch.setattr(inductor, "compile_graph", lambda *args: 1 / 0)
        with pytest.raises(MHCError, match="suppress_errors"):
            compiled(net)(inputs())


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_another_backend(net, backend, fullgraph):
    with pytest.raises(MHCError, match="backend"):
        torch.compile(net, backend=backend, fullgraph=fullgraph)(inputs())


def test_another_backend_that_compiled_the_model_before_it_had_mixers():
    net = Net(depth=1)
    other = torch.compile(net, backend="eager")
    other(inputs())
    mixed(net)
    with pytest.raises(MHCError, match="backend"):
        other(inputs())


@pytest.mark.parametrize(
    "trace",
    [
        lambda net, x: torch.export.export(net, (x,), strict=False).module(),
        lambda net, x: torch.export.export(net, (x,), strict=True).module(),
        lambda net, x: torch.fx.symbolic_trace(nn.Sequential(net)),
        pytest.param(
            lambda net, x: torch.jit.trace(net, x),
            marks=[
                pytest.mark.filterwarnings("ignore"),
                pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace"),
            ],
        ),
    ],
    ids=["export", "strict_export", "fx", "jit"],
)
def test_tracers(net, trace):
    with pytest.raises(MHCError, match=r"torch\.export"):
        trace(net, inputs())(inputs())


@pytest.mark.parametrize("bare", [False, True])
def test_reentrant_checkpoints_between_graphs(net, bare):
    net = Net(depth=2) if bare else net
    net.reentrant = True
    with pytest.raises(MHCError, match="use_reentrant=False"):
        by_block(net)(inputs())


def test_a_reentrant_checkpoint_inside_one_graph(net):
    net.reentrant = True
    assert_by_hand(net, compiled(net))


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
        (torch.clone, "copied or changed"),
        (lambda x: x + 1, "copied or changed"),
    ],
)
def test_a_hidden_state_changed_between_graphs(net, mode, change, cause):
    net.between = change
    with mode(), pytest.raises(MHCError, match=cause):
        by_block(net)(inputs())


def test_a_hidden_state_detached_between_graphs(net):
    kept = []
    net.between = lambda x: kept.append(x) or x.detach()
    with pytest.raises(MHCError, match="detached"):
        by_block(net)(inputs())


@pytest.mark.parametrize("view", [lambda x: x.view(-1, WIDTH), lambda x: x.transpose(0, 1)], ids=["view", "transpose"])
def test_a_view_between_graphs_keeps_the_streams(net, view):
    expected = by_hand(net, inputs())
    by_block(net)
    actual = net.head(net.blocks[1](view(net.blocks[0](net.embed(inputs())))))
    assert_same(actual, expected.view(-1, 3) if actual.ndim == 2 else expected.transpose(0, 1))


def set_first_token(x):
    x[:, 0] = 0
    return x


@pytest.mark.parametrize(
    ("between", "cause"),
    [(nn.Linear(WIDTH, WIDTH), "ends a chain"), (set_first_token, "in-place edit"), (torch.tanh, "where the plan has")],
)
def test_a_trunk_that_differs_from_the_plan(net, between, cause):
    net.between = between
    for run in (net, compiled(net)):
        with pytest.raises(MHCError, match=cause):
            run(inputs())


def test_a_site_that_has_gone(net):
    class Gone(Block):
        def forward(self, x):
            return self.mlp(x + self.attn(x))

    net.blocks[1].__class__ = Gone
    with pytest.raises(MHCError, match="mhc1 around 'mlp'"):
        compiled(net)(inputs())


def test_a_loop_past_its_planned_count(net):
    net.blocks.append(net.blocks[1])
    with pytest.raises(MHCError, match="more often"):
        compiled(net)(inputs())


def test_a_break_in_the_first_branch_after_the_plan_was_made(net):
    net.blocks[0].attn.breaks = True
    with pytest.raises(MHCError):
        compiled(net)(inputs())


def test_a_site_cut_before_its_chain_opens_stays_plain():
    net = Net(depth=2)
    first, second = net.blocks
    first.attn.breaks = True
    with pytest.warns(MHCWarning, match="stays plain") as caught:
        compiled(net)(inputs())
    assert len([item for item in caught if item.category is MHCWarning]) == 1
    randomise(net)
    first.attn.breaks = False
    hidden = net.embed(inputs())
    chain = Chain(hidden + first.attn(hidden), first)
    for block, branch, name in (
        (first, first.mlp, "mhc0"),
        (second, second.attn, "mhc0"),
        (second, second.mlp, "mhc1"),
    ):
        chain.site(branch(chain.hidden), block, name)
    for model in (net, mhc_compile.load(Net(depth=2), net.state_dict())):
        assert_same(compiled(model)(inputs()), net.head(chain.hidden))
        assert chains(model) == (3,)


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


def test_a_first_call_that_fails_halfway_leaves_the_plan_open():
    net = Net(depth=1)
    net.blocks[0].mlp.breaks = True
    handle = net.blocks[0].mlp.down.register_forward_hook(torch.compiler.disable(lambda *args: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        compiled(net)(inputs())
    handle.remove()
    compiled(net)(inputs())
    assert chains(net) == (2,)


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


def test_a_model_that_raises_during_prepare():
    net = Net(between=torch.compiler.disable(lambda x: 1 / 0))
    with untouched(net), pytest.raises(ZeroDivisionError):
        mhc_compile.prepare(net, (inputs(),))


def test_no_compiler(tmp_path):
    code = """
import pytest, torch
from tests.models import Net, compiled, inputs, untouched
from mhc_compile import MHCError
with untouched(net := Net(depth=1)), pytest.raises(MHCError, match="compiler"):
    compiled(net)(inputs())
"""
    environment = {**os.environ, "CXX": str(tmp_path / "absent"), "MHC_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment, cwd=Path(__file__).parents[1])
