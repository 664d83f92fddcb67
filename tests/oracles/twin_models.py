"""The models of tests/oracles/twins.py. A toy has switches that respell its code and leave its function as it is."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

from tests.oracles import random_models, zoo

C = 8


def directly(function, /, *args, **kwargs):
    return function(*args, **kwargs)


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.cuts = ()  # the points at which the graph breaks
        self.via = directly  # how it calls its branches
        self.stepping = False  # whether it calls their `step` instead
        self.lean = False  # whether spare parts are left out. This changes the function, so both twins get it.

    def cut(self, point, value):
        if point in self.cuts:
            torch._dynamo.graph_break()
        return value

    def run(self, branch, x, cache=None):
        if (self.stepping or cache is not None) and hasattr(branch, "step"):
            return branch.step(x, cache)
        return self.via(branch, x)


# Branches. None starts with a norm, which would hide a wrongly scaled read.


class Mlp(Toy):
    def __init__(self, dropout=0.0, spare=False):
        super().__init__()
        self.up, self.down, self.dropout, self.spare = nn.Linear(C, C), nn.Linear(C, C), dropout, spare

    def forward(self, x):
        if self.lean and self.spare:
            return torch.zeros_like(x)
        x = self.cut(1, self.cut(0, self.up(x)).tanh())
        return self.cut(2, self.down(F.dropout(x, self.dropout, self.training)))

    def step(self, x, cache):
        """It calls no module."""
        if self.lean and self.spare:
            return torch.zeros_like(x)
        x = F.dropout(F.linear(x, self.up.weight, self.up.bias).tanh(), self.dropout, self.training)
        return F.linear(x, self.down.weight, self.down.bias)


def with_past(cache, x):
    if cache is None:
        return x
    cache["past"] = torch.cat([cache["past"], x], 1) if "past" in cache else x
    return cache["past"]


class Attention(Toy):
    def __init__(self):
        super().__init__()
        self.query, self.pairs, self.out = nn.Linear(C, C), nn.Linear(C, 2 * C), nn.Linear(C, C)

    def forward(self, x):
        keys, values = self.cut(0, self.pairs(x)).chunk(2, -1)
        return self.out(self.cut(1, F.scaled_dot_product_attention(self.query(x), keys, values, is_causal=True)))

    def step(self, x, cache):
        keys, values = with_past(cache, self.pairs(x)).chunk(2, -1)
        mask = torch.ones(keys.shape[1], keys.shape[1], dtype=torch.bool).tril()[-x.shape[1] :]
        return self.out(F.scaled_dot_product_attention(self.query(x), keys, values, mask))


class Recurrent(Toy):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(C, C), nn.Linear(C, C)

    def forward(self, x):
        return self.down(self.cut(0, self.up(x).cumsum(1)).tanh())

    def step(self, x, cache):
        return self.down(with_past(cache, self.up(x)).cumsum(1)[:, -x.shape[1] :].tanh())


def routed(owner, x):
    """Top-1 routing, in which an expert without tokens does not run."""
    tokens = x.reshape(-1, C)
    gates, choices = (4 * owner.router(tokens)).softmax(-1).max(-1)
    y = torch.zeros_like(tokens)
    for number, expert in enumerate(owner.experts):
        rows = (choices == number).nonzero()[:, 0]
        if rows.numel():
            part = owner.run(expert, tokens[rows]) * gates[rows, None]
            if owner.assigns:
                y[rows] = part
            else:
                y.index_add_(0, rows, part)
    return y.view(x.shape)


class Experts(Toy):
    def __init__(self, draw):
        super().__init__()
        self.router, self.experts = nn.Linear(C, 3), nn.ModuleList(Mlp() for _ in range(3))
        self.assigns = draw.random() < 0.3

    def forward(self, x):
        return routed(self, x)


def sequential(layer, edits_input=False):
    """With `edits_input` it changes the skip too, as the block of the usual VQ-VAE does."""
    return nn.Sequential(*[nn.ReLU(True)] * edits_input, layer(), nn.Tanh(), layer())


def linear():
    return nn.Linear(C, C)


def conv():
    return nn.Conv2d(C, C, 3, padding=1)


def token_branch(draw):
    """One that treats each token alone."""
    if draw.random() < 0.4:
        return sequential(linear)
    return Mlp(dropout=draw.choice([0.0] * 5 + [0.25]), spare=draw.random() < 0.15)


# Blocks


class Serial(Toy):
    def __init__(self, a, b, normed=False):
        super().__init__()
        self.a, self.b = a, b
        self.first, self.second = (nn.LayerNorm(C) if normed else nn.Identity() for _ in range(2))

    def forward(self, x, cache=None):
        x = self.cut(2, x + self.cut(1, self.run(self.a, self.cut(0, self.first(x)), cache)))
        return self.cut(4, x + self.cut(3, self.run(self.b, self.second(x))))

    def step(self, x, cache):
        x = x + self.a.step(self.first(x), cache)
        return x + self.b(self.second(x))


class Parallel(Serial):
    def forward(self, x):
        inner = self.cut(1, x + self.cut(0, self.run(self.a, x)))
        return self.cut(3, inner + self.cut(2, self.run(self.b, x)))


class PostNorm(Serial):
    def __init__(self, a, b):
        super().__init__(a, b, normed=True)

    def forward(self, x):
        x = self.cut(2, self.first(self.cut(1, x + self.cut(0, self.run(self.a, x)))))
        return self.second(self.cut(4, x + self.cut(3, self.run(self.b, x))))


class InPlace(Serial):
    def forward(self, x):
        y = self.cut(0, self.run(self.a, x)) * 0.5
        y += x
        x = self.cut(1, y).relu()
        return self.cut(2, torch.add(x, self.run(self.b, x), alpha=0.5))


class Biased(Serial):
    """Its bias reads the trunk's shape."""

    def __init__(self, a, b):
        super().__init__(a, b)
        self.bias = nn.Parameter(torch.randn(C))

    def forward(self, x):
        y = self.cut(1, self.cut(0, self.run(self.a, x)) + self.bias.expand_as(x))
        x = self.cut(2, x + y)
        return x + self.run(self.b, x)


class Sparse(Experts):
    """It holds both the experts and the add."""

    def __init__(self, draw):
        super().__init__(draw)
        self.a = token_branch(draw)

    def forward(self, x):
        x = self.cut(0, x + self.run(self.a, x))
        return x + self.cut(1, routed(self, x))


# Whole models


class Net(Toy):
    def __init__(self, draw, blocks, start="stem", layer=linear):
        super().__init__()
        self.stem, self.head, self.blocks = layer(), layer(), nn.ModuleList(blocks)
        self.start, self.latents = start, nn.Parameter(torch.randn(4, C))
        self.between = draw.choice([None, None, None, "blend", "swish", "view"])
        self.turns = draw.choice([1, 1, 1, 2])
        self.spare = None  # the index of a block

    def begin(self, x):
        if self.start == "latents":
            return self.latents.expand(x.shape[0], -1, -1)
        if self.start == "zeros":
            return torch.zeros_like(self.latents).repeat(x.shape[0], 1, 1)
        return x if self.start == "input" else self.stem(x)

    def finish(self, h, x):
        return self.head(h * x if self.start in ("latents", "zeros") else h)

    def edit(self, h, start):
        if self.between == "blend":
            return self.cut(1, self.cut(0, 0.9 * h) + start)
        if self.between == "swish":
            return self.cut(1, h * self.cut(0, h.sigmoid()))
        return self.cut(0, h.transpose(0, 1)).transpose(0, 1) if self.between == "view" else h

    def order(self):
        kept = [block for index, block in enumerate(self.blocks) if not (self.lean and index == self.spare)]
        return kept * self.turns

    def advance(self, block, h, cache):
        return block(h) if cache is None else block(h, cache)

    def encode(self, x, caches=None):
        h = start = self.begin(x)
        for place, block in enumerate(self.order()):
            h = self.edit(self.advance(block, h, None if caches is None else caches[place]), start)
        return h

    def forward(self, x, caches=None):
        return self.finish(self.encode(x, caches), x)

    def step(self, x, caches):
        h = start = self.begin(x)
        for place, block in enumerate(self.order()):
            h = self.edit(block.step(h, caches[place]), start)
        return self.finish(h, x)

    def inline(self, x):
        """The adds of Serial blocks, spelled by their parent."""
        h = start = self.begin(x)
        for block in self.order():
            h = h + block.a(block.first(h))
            h = self.edit(h + block.b(block.second(h)), start)
        return self.finish(h, x)


class Flat(Net):
    """Its blocks are branches, and it holds the adds."""

    def forward(self, x):
        h = start = self.begin(x)
        for branch in self.order():
            h = self.edit(h + self.run(branch, h), start)
        return self.finish(h, x)


def flat_forward(model, x):
    h = start = model.begin(x)
    for branch in model.order():
        h = model.edit(h + branch(h), start)
    return model.finish(h, x)


class Siamese(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x):
        return self.encoder(x) * self.encoder(x.flip(1))


def some(draw, make):
    return [make() for _ in range(draw.randint(2, 3))]


def any_block(draw):
    form = draw.choice([Serial, functools.partial(Serial, normed=True), Parallel, PostNorm, InPlace, Biased])
    return form(Attention() if draw.random() < 0.2 else token_branch(draw), token_branch(draw))


def with_spare(draw, net):
    net.spare = draw.choice([None, draw.randrange(len(net.blocks))])
    return net


def mixed(draw):
    net = Net(draw, some(draw, lambda: any_block(draw)), draw.choice(["stem", "stem", "input"]))
    if net.turns > 1 and net.between == "blend":
        del net.blocks[1:]  # a looped model: one block, which is fed the input again at each turn
    return net


def serial(draw):
    return with_spare(draw, Net(draw, some(draw, lambda: Serial(token_branch(draw), token_branch(draw)))))


def flat(draw):
    return with_spare(draw, Flat(draw, [token_branch(draw) for _ in range(draw.randint(3, 4))]))


def editing(draw):
    net = Net(draw, some(draw, lambda: Serial(sequential(linear, edits_input=True), token_branch(draw))))
    net.between = None  # autograd refuses the edit of a tensor that these keep
    return net


def sparse(draw):
    return Net(draw, some(draw, lambda: Sparse(draw) if draw.random() < 0.6 else Serial(Mlp(), Experts(draw))))


def decoder(draw):
    return Net(draw, some(draw, lambda: Serial(draw.choice([Attention, Recurrent])(), Mlp(), draw.random() < 0.5)))


def latent(draw):
    return Net(draw, some(draw, lambda: any_block(draw)), draw.choice(["latents", "zeros"]))


def siamese(draw):
    return Siamese(Net(draw, [any_block(draw) for _ in range(draw.randint(1, 2))]))


def convolutional(draw):
    def block():
        normed = nn.Sequential(conv(), draw.choice([nn.BatchNorm2d(C), nn.GroupNorm(2, C)]))
        return draw.choice([Serial, InPlace, Parallel])(sequential(conv), normed)

    return Net(draw, some(draw, block), layer=conv)


TOYS = {
    make.__name__: make for make in (mixed, serial, flat, editing, sparse, decoder, latent, siamese, convolutional)
} | {"random": random_models.Model}
SHAPES = {"convolutional": (2, C, 3, 4), "random": (2, 3, C), "sparse": (3, 6, C)}

ZOO = [name for name in zoo.CASES if name != "tv_resnet18"]  # it has 11 million weights
CAUSAL = [name for name in ZOO if zoo.CASES[name].inputs is zoo.causal_tokens and name != "mamba"]
FAMILIES = {**{name: [name] for name in TOYS}, "zoo": ZOO, "language": CAUSAL}


@dataclass(frozen=True)
class Subject:
    """A plain model and its input."""

    name: str
    original: nn.Module
    args: tuple
    kwargs: dict = field(default_factory=dict)
    output: Callable = zoo.itself

    def build(self):
        return copy.deepcopy(self.original)


@functools.cache
def from_zoo(name):
    case = zoo.CASES[name]
    return Subject(name, case.build(), *case.inputs(), case.output)


def subject(family, draw):
    name = draw.choice(FAMILIES[family])
    if name not in TOYS:
        return from_zoo(name)
    torch.manual_seed(draw.randrange(2**31))
    return Subject(name, TOYS[name](draw), (torch.randn(SHAPES.get(name, (2, 4, C))),))
