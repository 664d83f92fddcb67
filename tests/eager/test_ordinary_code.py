"""Habits that the recorder must follow. With fresh mixers each gives the plain model's output and gradients."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint, create_selective_checkpoint_contexts

import mhc_compile
from mhc_compile import MHCError, MHCWarning
from tests.models import WIDTH, Block, Net, assert_by_hand, by_hand, compiled, inputs, mixed
from tests.oracles.by_hand import assert_same, chains, outcome

X = inputs()


def plain_and_fresh(forward=None, **keywords):
    plain = Net(**keywords)
    for block in plain.blocks if forward else ():
        block.__class__ = type("Respelled", (Block,), {"forward": forward})
    return plain, mhc_compile.prepare(copy.deepcopy(plain), (X,))


def assert_plain(fresh, plain, x=X):
    got, expected = outcome(fresh, lambda: fresh(x)), outcome(plain, lambda: plain(x))
    assert_same({name: got[name] for name in expected}, expected)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def bias_shaped_like_the_trunk(self, x):
    h = x + (self.attn(x) + self.mlp.down.bias.expand_as(x))
    return h + self.mlp(h)


def numpy_scalar(self, x):
    x = torch.add(x, self.attn(x), alpha=1 / np.sqrt(2))
    return x + self.mlp(x)


def masked(self, x):
    x = x + self.attn(x)
    x = x * (torch.arange(7) < X[:, :1, 0].argsort(0) + 5).unsqueeze(-1).to(x.dtype)
    return x + self.mlp(x)


def frozen_and_in_place(self, x):
    with torch.no_grad():
        x[:] += self.attn(x)
        x[:] += self.mlp(x)
    return x


@pytest.mark.parametrize("forward", [bias_shaped_like_the_trunk, numpy_scalar, masked, frozen_and_in_place])
def test_spellings(forward):
    plain, fresh = plain_and_fresh(forward)
    assert sum(chains(fresh)) == 6
    assert_same(fresh(X), plain(X))


def test_a_gradient_reversal_between_blocks():
    plain, fresh = plain_and_fresh()
    for net in (plain, fresh):
        net.blocks[0].register_forward_hook(lambda module, args, output: Reversal.apply(output))
    assert_plain(fresh, plain)


def test_an_edit_for_each_of_many_samples():
    def steer(module, args, output):
        for row in range(len(output)):
            output[row, row % 7] += 1.0

    plain, fresh = plain_and_fresh()
    for net in (plain, fresh):
        net.blocks[0].register_forward_hook(steer)
    with torch.no_grad():
        assert_same(fresh(inputs(400)), plain(inputs(400)))


def test_an_assignment_to_data_ends_the_chain():
    def rounding(self, x):
        x = x + self.attn(x)
        x.data = (x.data * 2).round() / 2
        return x + self.mlp(x)

    plain, fresh = plain_and_fresh(rounding, depth=1)
    assert chains(fresh) == (1, 1)
    assert_plain(fresh, plain)


def test_gradients_asked_for_after_the_forward():
    kept = []
    plain, fresh = plain_and_fresh(between=lambda h: kept.append(h) or h)
    gradients = []
    for net in (plain, fresh):
        kept.clear()
        output = net(X)
        kept[0].retain_grad()
        output.square().sum().backward()
        gradients.append(kept[0].grad)
    assert_same(*gradients)
    kept.clear()
    output = fresh(X)
    kept[0].register_hook(lambda gradient: None)
    with pytest.warns(MHCWarning, match="after the forward pass"):
        output.sum().backward()


def products(run):
    """How many matrix products a step finishes."""
    with torch.profiler.profile() as profile:
        run(X).sum().backward()
    started = (event for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))
    return sum(any(child.name == "aten::resolve_conj" for child in event.cpu_children) for event in started)


def test_a_checkpoint_recomputes_no_more_products_than_the_plain_model():
    net = mixed(Net(reentrant=False))
    assert products(net) == products(Net(reentrant=False)) > products(Net())
    assert_by_hand(net, net)


def test_an_edit_of_the_branch_output_that_a_checkpoint_keeps_is_noticed():
    net, kept = mixed(Net(reentrant=False)), []
    net.blocks[0].mlp.dropout.forward = lambda output: kept.append(output) or output
    output = net(X)
    kept[0].detach().zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        output.sum().backward()


def test_nested_tensors_are_refused():
    with pytest.raises(MHCError, match="nested tensors"):
        mixed()(torch.nested.nested_tensor([X[0], X[1, :3]], layout=torch.jagged))


@pytest.mark.parametrize("saved", [[torch.ops.aten.mm.default, torch.ops.aten.addmm.default], []])
def test_selective_checkpointing(saved):
    class Selective(Net):
        def forward(self, x):
            h = self.embed(x)
            for block in self.blocks:
                h = checkpoint(
                    block, h, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(saved)
                )
            return self.head(h)

    net = mixed(Selective())
    assert_by_hand(net, net)


@pytest.mark.inductor
def test_inductor_freezing():
    net = mixed(Net(1)).eval()
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        assert_same(compiled(net)(X), net(X))


def test_a_plain_program_still_compiles_a_reentrant_checkpoint():
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(3, WIDTH, requires_grad=True)
    run = torch.compile(lambda x: CheckpointFunction.apply(layer, True, x).sin(), backend="eager")
    assert_same(run(x), layer(x).sin())


def unseen(function, *args):
    """As a C++ extension's function: no torch function mode sees inside."""
    with torch._C.DisableTorchFunction():
        return function(*args)


class Fused(nn.Linear):
    def forward(self, x):
        return unseen(nn.functional.linear, x, self.weight, self.bias)


class Dequantising(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed):
        return x @ (packed.view(WIDTH, WIDTH) / 255)


def test_a_weight_that_is_packed_into_one_column_makes_a_layer():
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.packed = nn.Parameter(torch.randint(255, (WIDTH**2, 1), dtype=torch.uint8), requires_grad=False)

        def forward(self, x):
            return Dequantising.apply(x, self.packed)

    net = Net(2)
    for block in net.blocks:
        block.mlp = Quantised()
    assert chains(mixed(net)) == (4,)
    assert_same(net(X), by_hand(net, X))


@pytest.mark.parametrize("place", ["norm", "down", "dropout", "the whole branch", "a function in the block"])
def test_an_extension_hides_no_site_from_discovery(place):
    def ending_in_an_extension(self, x):
        x = x + self.attn(x)
        return x + unseen(torch.clone, self.mlp(x))

    net = Net(2)
    for block in net.blocks:
        if place == "a function in the block":
            block.__class__ = type("Respelled", (Block,), {"forward": ending_in_an_extension})
        elif place == "the whole branch":
            block.mlp = Fused(WIDTH, WIDTH)
        else:
            setattr(block.mlp, place, Fused(24 if place == "down" else WIDTH, WIDTH))
    assert chains(mixed(net)) == (4,)
    assert_by_hand(net, net)
    with torch.no_grad():
        assert_same(net(X), by_hand(net, X))


def test_a_lone_add_without_weights_is_no_site():
    class Scanning(nn.Module):
        def forward(self, x):
            rows = x.mT[:, 1:]
            return nn.functional.pad((rows + rows @ (rows.mT @ rows).softmax(-1)).mT, (1, 0))

    net = Net(2)
    net.embed = nn.Sequential(net.embed, Scanning())
    assert chains(mixed(net)) == (4,)
    assert_by_hand(net, net, inputs(length=3))
