"""The small pre-norm model that most tests run, beside its hand-written mHC version."""

import contextlib
import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mhc_compile
from tests.oracles.by_hand import Chain, assert_same, outcome, randomise

WIDTH = 16


class Branch(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 24), nn.Linear(24, width)
        self.dropout, self.breaks = nn.Dropout(dropout), False

    def forward(self, x):
        x = self.up(self.norm(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.dropout(self.down(x.tanh()))


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.attn, self.mlp = Branch(width, dropout), Branch(width, dropout)

    def forward(self, x):
        x = x + self.attn(x)
        return x + self.mlp(x)


class Net(nn.Module):
    """`between` runs on the hidden state after each block; `reentrant` other than None checkpoints each block."""

    def __init__(self, depth=3, width=WIDTH, dropout=0.0, between=None, reentrant=None):
        super().__init__()
        self.embed, self.head = nn.Linear(5, width), nn.Linear(width, 3)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.between, self.reentrant = between, reentrant

    def forward(self, x, skip=""):  # digits, as torch 2.11 miscompiles `in` on a tuple of changing ints
        x = self.embed(x)
        for index, block in enumerate(self.blocks):
            if str(index) in skip:
                continue
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
            if self.between is not None:
                x = self.between(x)
        return self.head(x)


class _Embedding(nn.Linear):
    def forward(self, x):
        return super().forward(x).to(self.weight.dtype)


def with_float32_trunk(net):
    """Under autocast, as an `nn.Embedding` leaves it."""
    net.embed = _Embedding(5, net.head.in_features)
    return net


def by_hand(net, x, skip="", single_pass=False):
    blocks = [getattr(block, "_orig_mod", block) for block in net.blocks]
    chain = Chain(net.embed(x), blocks[0], single_pass=single_pass)
    for index, block in enumerate(blocks):
        if str(index) not in skip:
            chain.site(block.attn(chain.hidden), block, "mhc0")
            chain.site(block.mlp(chain.hidden), block, "mhc1")
    return net.head(chain.hidden)


def inputs(batch=2, length=7):
    return torch.randn(batch, length, 5, generator=torch.Generator().manual_seed(3))


def mixed(net=None, **options):
    """A prepared net with random mixers."""
    return randomise(mhc_compile.prepare(net or Net(), (inputs(),), **options))


def compiled(model, **options):
    return torch.compile(model, backend="mhc", options=options)


def break_graph(x):
    torch._dynamo.graph_break()
    return x


def assert_by_hand(net, run, x=None, **keywords):
    x = inputs() if x is None else x
    assert_same(outcome(net, lambda: run(x, **keywords)), outcome(net, lambda: by_hand(net, x, **keywords)))


def attribute_names(model):
    marks = {"_is_torch_compile", "_compile_kwargs"}  # torch.compile's own, and Lightning's once it is imported
    return [set(vars(module)) - marks for module in model.modules()]


@contextlib.contextmanager
def untouched(model):
    """The block leaves the model's tensors and attributes as they were."""
    state, attributes = copy.deepcopy(model.state_dict()), attribute_names(model)
    # The wrappers that wait for a compiled model's first call may go. A copy has none.
    settled = attribute_names(copy.deepcopy(model)) if "_mhc_asked" in vars(model) else attributes
    yield
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert attribute_names(model) in (attributes, settled)
