"""Eager calls, and whatever Dynamo leaves out of a compiled one."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import mhc_compile
from mhc_compile import eager_ops
from mhc_compile.compat import inductor
from tests import ROOT
from tests.models import WIDTH, Block, Branch, Net, assert_by_hand, by_hand, compiled, inputs, mixed
from tests.oracles.by_hand import Chain, assert_same, chains, outcome, randomise, stored_plan


@pytest.fixture
def net():
    return mixed(Net(depth=2))


def by_block(net):
    for block in net.blocks:
        block.compile(backend="mhc")
    return net


WAYS = {"whole": compiled, "by_block": by_block, "function": lambda net: compiled(lambda x: net(x))}


def test_eager_calls_compile_nothing_and_use_the_fused_kernels(monkeypatch):
    counters.clear()
    net, calls, write_read = mixed(Net(), recompute=4), [], eager_ops.write_read
    monkeypatch.setattr(eager_ops, "write_read", lambda *args: calls.append(args) or write_read(*args))
    assert_by_hand(net, net)
    assert not counters["frames"]
    assert [(len(args[4]), args[6]) for args in calls] == [(length, "cpp") for length in (0, 3, 5, 7, 0, 3)]


def test_the_streams_between_sites_do_not_outlive_their_use(monkeypatch):
    net, written, write_read = mixed(Net(), recompute=6), [], eager_ops.write_read

    def watch(*args):
        results = write_read(*args)
        written.append(torch.multiprocessing.reductions.StorageWeakRef(results[0].untyped_storage()))
        return results

    monkeypatch.setattr(eager_ops, "write_read", watch)
    net.head.forward = lambda x: x.new_tensor([not item.expired() for item in written])
    assert net(inputs()).tolist() == [0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_follows_code_that_changes_after_the_sites_are_known(mode):
    class Changing(Block):
        edit = staticmethod(lambda x: x)

        def forward(self, x):
            x = self.edit(x + self.attn(x * 1))
            return x + self.mlp(x)

    def written_out():
        chain = Chain(x, model[0])
        for block in model:
            chain.site(block.attn(chain.hidden), block, "mhc0")
            chain.apply(lambda stream: block.edit(stream.clone()))  # noqa: B023
            chain.site(block.mlp(chain.hidden), block, "mhc1")
        return chain.hidden

    model, x = nn.Sequential(Changing(), Changing()).eval(), torch.randn(3, WIDTH)
    randomise(mhc_compile.prepare(model, (x,)))
    with mode():
        for edit in (lambda x: x, lambda x: x, torch.tanh, lambda x: x.mul_(2), lambda x: x + 1, *[lambda x: x] * 2):
            model[1].edit = edit
            assert_same(model(x), written_out())


def test_python_of_any_kind_in_a_branch(net, capsys, monkeypatch):
    def hook(module, args, output):
        print("seen")
        breakpoint()
        return output * (2 if output.sum().item() > 0 else 3)

    monkeypatch.setattr(sys, "breakpointhook", lambda: None)
    other, before = mixed(Net(depth=2)), net(inputs())
    with net.blocks[0].attn.up.register_forward_hook(hook):
        assert_by_hand(net, net)
        assert capsys.readouterr().out == "seen\n" * 2
        assert_by_hand(net, compiled(net))
    assert_same(net(inputs()), before)
    assert_by_hand(other, compiled(other))


def test_a_counter_in_forward():
    class Counting(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) + self.calls

    net = Counting(depth=1)
    net.calls = 0
    run = compiled(mixed(net))
    with torch._dynamo.config.patch(recompile_limit=2), torch.no_grad():
        for count in range(1, 9):
            assert_same((net if count % 2 else run)(inputs()), by_hand(net, inputs()) + count)


@pytest.mark.parametrize("way", [lambda net: net, by_block])
@pytest.mark.parametrize("between", [None, nn.LayerNorm(WIDTH), lambda x: 0.9 * x + 1])
@pytest.mark.parametrize("hook", ["output", "input", "backward"])
def test_the_gradient_at_a_watched_hidden_state_is_whole(way, between, hook):
    """With any mixers it is the slope along a shift of the hidden state, and the weights' gradients stay."""
    net, seen = mixed(Net(depth=2, between=between)), []
    shift = torch.zeros(2, 7, WIDTH, requires_grad=True)
    first, second = net.blocks
    if hook == "input":
        shifted = second.register_forward_pre_hook(lambda module, args: args[0] + shift)
    else:
        shifted = first.register_forward_hook(lambda module, args, output: output + shift)
    with shifted:
        expected = outcome(net, lambda: net(inputs()))
    if hook == "backward":
        first.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    elif hook == "input":
        second.register_forward_pre_hook(
            torch.compiler.disable(lambda _, args: seen.append(args[0]) or args[0].retain_grad())
        )
    else:
        first.register_forward_hook(
            torch.compiler.disable(lambda _, args, output: seen.append(output) or output.retain_grad())
        )
    run = way(net)
    assert_same(outcome(net, lambda: run(inputs())), expected)
    assert_same(seen[0] if hook == "backward" else seen[0].grad, shift.grad)


def test_a_hidden_state_made_a_leaf_gets_the_plain_gradient():
    def gradient(net):
        leaves = []
        net.between = lambda x: x if leaves else leaves.append(x.detach().requires_grad_()) or leaves[0]
        net(inputs()).square().sum().backward()
        return leaves[0].grad

    plain = Net(depth=2)
    assert_same(gradient(mhc_compile.prepare(copy.deepcopy(plain), (inputs(),))), gradient(plain))


@pytest.mark.parametrize("way", [lambda net: net, by_block, compiled])
def test_an_edit_through_data_reaches_the_streams(net, way):
    net.between = lambda x: x + 1
    expected = net(inputs())
    net.between = lambda x: (x.data.add_(1), x)[1]
    with torch.no_grad():
        assert_same(way(net)(inputs()), expected)


@pytest.mark.parametrize("view", [lambda x: x.view(-1, WIDTH), lambda x: x.transpose(0, 1)], ids=["view", "transpose"])
@pytest.mark.parametrize("way", [lambda net: net, by_block])
def test_a_view_between_blocks_in_a_plain_loop_keeps_the_streams(net, view, way):
    expected = by_hand(net, inputs())
    way(net)
    actual = net.head(net.blocks[1](view(net.blocks[0](net.embed(inputs())))))
    assert_same(actual, expected.view(-1, 3) if actual.ndim == 2 else expected.transpose(0, 1))


@pytest.mark.parametrize("way", [lambda net: net, by_block])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_with_dropout(way, reentrant):
    net = mixed(Net(dropout=0.3, reentrant=reentrant))

    def seeded(run):
        return outcome(net, lambda: (torch.manual_seed(1), run(inputs()))[1])

    assert_same(seeded(way(net)), seeded(lambda x: by_hand(net, x)))


def test_checkpoints_in_a_plain_loop(net):
    def loop(x):
        x = net.embed(x)
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return net.head(x)

    assert_by_hand(net, loop)


def test_a_branch_with_a_kernel_of_its_own():
    class Hidden(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            result = torch.empty(x.shape)
            result.numpy()[...] = x.detach().numpy() @ weight.detach().numpy()
            return result

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight.T, x.T @ gradient

    class Fused(nn.Linear):
        def forward(self, x):
            return x + Hidden.apply(x, self.weight)

    model, x = nn.Sequential(Fused(4, 4), Fused(4, 4)), torch.randn(3, 4)
    randomise(mhc_compile.prepare(model, (x,)))

    def written_out():
        chain = Chain(x, model[0])
        return [chain.site(chain.hidden @ layer.weight, layer, "mhc0") for layer in model][-1]

    assert_same(outcome(model, lambda: model(x)), outcome(model, written_out))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    "context",
    [lambda: torch.compiler.set_stance("force_eager"), lambda: torch._dynamo.config.patch(disable=True)],
    ids=["force_eager", "disabled"],
)
def test_when_dynamo_does_not_run(way, bare, context):
    net = Net(depth=2) if bare else mixed(Net(depth=2))
    run = WAYS[way](net)
    with context():
        run(inputs())
        assert chains(net) == (4,)
        assert_by_hand(randomise(net), run)


def test_the_recompile_limit(net):
    run = torch.compile(net, backend="mhc", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in (2, 3, 4):
            assert_by_hand(net, run, inputs(2, length))


def test_suppress_errors(net, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda *args: 1 / 0)
    with torch._dynamo.config.patch(suppress_errors=True):
        assert_by_hand(net, compiled(net))


def test_without_dynamo_and_without_a_compiler(net, tmp_path):
    mhc_compile.save(net, tmp_path / "net")
    code = """
import sys, mhc_compile
from tests.models import Net, assert_by_hand, compiled, mixed
for net in (mhc_compile.load(Net(depth=2), sys.argv[1]), mixed()):
    assert_by_hand(net, compiled(net))
"""
    absent = {"TORCHDYNAMO_DISABLE": "1", "CXX": str(tmp_path / "absent"), "MHC_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", code, tmp_path / "net"]
    subprocess.run(command, check=True, env=os.environ | absent, cwd=ROOT)


@pytest.mark.parametrize("bare", [False, True])
def test_a_break_in_the_loop_that_holds_the_adds(bare):
    class Flat(nn.ModuleList):
        def forward(self, x):
            for branch in self:
                x = x + branch(x)
            return x

    model, x = Flat(Branch(WIDTH) for _ in range(3)), torch.randn(3, WIDTH)
    for branch in model:
        branch.breaks = True
    run = compiled(model if bare else mhc_compile.prepare(model, (x,)))
    run(x).square().sum().backward()
    assert model.mhc1_weight.grad.any()

    def written_out():
        chain = Chain(x, model)
        return [chain.site(branch(chain.hidden), model, f"mhc{index}") for index, branch in enumerate(model)][-1]

    assert_same(outcome(randomise(model), lambda: run(x)), outcome(model, written_out))


def test_a_break_in_a_plain_function():
    branches, x = nn.ModuleList(Branch(WIDTH) for _ in range(2)), torch.randn(3, WIDTH)
    branches[0].breaks = branches[1].breaks = True

    @compiled
    def run(x):
        for branch in branches:
            x = x + branch(x)
        return x

    run(x)
    chain = Chain(x, randomise(branches)[0])
    assert_same(run(x), [chain.site(branch(chain.hidden), branch, "mhc0") for branch in branches][-1])


@pytest.mark.filterwarnings("ignore")
def test_x_transformers():
    from x_transformers import Decoder

    model, x = Decoder(dim=WIDTH, depth=2, heads=2, attn_dim_head=8), torch.randn(2, 5, WIDTH)
    plain, twin = model(x), mhc_compile.prepare(copy.deepcopy(model), (x,))
    assert_same(compiled(model)(x), plain)
    assert chains(model) == (4,) and stored_plan(model) == stored_plan(twin)

    def written_out():
        chain = Chain(x, model.layers[0][2])
        for norms, branch, residual in model.layers:
            chain.site(branch(norms[0](chain.hidden)), residual, "mhc0")
        return model.final_norm(chain.hidden)

    expected = outcome(randomise(model), written_out)
    for run in (model, compiled(model)):
        assert_same(outcome(model, lambda: run(x)), expected)  # noqa: B023


def test_a_second_method_with_the_same_adds():
    class Decoding(Block):
        def decode(self, x):
            x = x + self.attn(x)
            return x + self.mlp(x)

    model, x = nn.Sequential(Decoding(), Decoding()), torch.randn(3, WIDTH)
    randomise(mhc_compile.prepare(model, (x,)))
    for way in (lambda run: run, compiled):
        assert_same(way(lambda x: model[1].decode(model[0].decode(x)))(x), model(x))


def test_copies_call_themselves(net):
    twin = copy.copy(net)
    twin.between = lambda x: 2 * x
    assert_by_hand(net, net)
    assert_by_hand(restored := pickle.loads(pickle.dumps(net)), restored)
    doubled = twin(inputs())
    net.between = twin.between
    assert_same(doubled, net(inputs()))


def test_a_model_inside_another_models_branch(net):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.up = net, nn.Linear(3, 5)

        def forward(self, x):
            return self.up(self.net(x))

    outer = Outer()
    assert_same(outer(inputs()), outer.up(by_hand(net, inputs())))
    assert_same(compiled(outer)(inputs()), outer.up(by_hand(net, inputs())))


def test_prepare_undoes_what_a_training_pass_does_to_weights():
    class Tracking(Net):
        def __init__(self):
            super().__init__(depth=1)
            self.code, self.spare, self.lazy = nn.Parameter(torch.zeros(3)), nn.Linear(2, 2), nn.LazyLinear(3)

        def forward(self, x):
            if self.training:
                self.code.data.add_(1)
                self.head.bias.data = self.head.bias + 1
            return self.lazy(super().forward(x))

    net = Tracking()
    bias = net.head.bias.detach().clone()
    mhc_compile.prepare(net, (inputs(),))
    assert not net.code.any() and torch.equal(net.head.bias, bias) and net.lazy.in_features == 3
