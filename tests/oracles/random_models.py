"""Random models, each beside its hand-written mHC version, and every way of running them.

python -m tests.oracles.random_models FIRST COUNT checks that many seeds.
"""

import collections
import contextlib
import copy
import gc
import random
import sys
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mhc_compile
from mhc_compile.compat import inductor
from tests.oracles.by_hand import Chain, assert_same, outcome, randomise, stored_plan

C = 8
TOKENS = torch.tensor([True, False, True])


class Branch(nn.Module):
    """It has no norm in front, which would hide a wrongly scaled read."""

    def __init__(self, draw):
        super().__init__()
        self.linear = nn.Linear(C, C)
        self.breaks, self.dropout = draw.random() < 0.15, draw.choice([0, 0, 0.25])

    def forward(self, x):
        x = self.linear(x.tanh())
        if self.breaks:
            torch._dynamo.graph_break()
        return F.dropout(x, self.dropout, self.training)


def frozen(m, x):
    with torch.no_grad():
        return m.f(x)


def into_skip(m, x):
    y = m.f(x)
    x = x.clone()
    x += y
    return x


def into_branch(m, x):
    y = m.f(x) * 1
    y += x
    return y


def early_second(m, x):
    second = m.g(x)
    return (x + m.f(x)) + second


def twice(m, x):
    x = x + m.f(x)
    return x + m.g(x)


def checkpointed_add(m, x):
    return checkpoint(lambda x: x + m.f(x), x, use_reentrant=False)


def f(m, x):
    return m.f(x)


def g(m, x):
    return m.g(x)


def norm(m, x):
    return m.norm(x)


def both(m, x):
    return m.f(x) + m.g(x)


# name: the block's code, then what it does in order: a site around a branch, or an op on the trunk
FORMS = {
    "plain": (lambda m, x: x + m.f(x), [("site", f)]),
    "twice": (twice, [("site", f), ("site", g)]),
    "pre_norm": (lambda m, x: m.f(m.norm(x)) + x, [("site", lambda m, x: m.f(m.norm(x)))]),
    "post_norm": (lambda m, x: m.norm(x + m.f(x)), [("site", f), ("trunk", norm)]),
    "parallel": (lambda m, x: m.f(x) + m.g(x) + x, [("site", both)]),
    "parallel_inner": (lambda m, x: x + m.f(x) + m.g(x), [("site", both)]),
    "early_second": (early_second, [("site", lambda m, x: m.g(x) + m.f(x))]),
    "bias": (lambda m, x: x + m.f(x) + m.shift, [("site", lambda m, x: m.f(x) + m.shift)]),
    "scaled": (lambda m, x: torch.add(x, m.f(x), alpha=0.5), [("site", lambda m, x: 0.5 * m.f(x))]),
    "flat": (lambda m, x: (x.reshape(-1, C) + m.f(x).reshape(-1, C)).view(x.shape), [("site", f)]),
    "into_skip": (into_skip, [("site", f)]),
    "into_branch": (into_branch, [("site", f)]),
    "no_grad": (lambda m, x: x + frozen(m, x), [("site", frozen)]),
    "checkpointed_branch": (lambda m, x: x + checkpoint(m.f, x, use_reentrant=False), [("site", f)]),
    "checkpointed_add": (checkpointed_add, [("site", f)]),
}


def clamp_in_place(model, h, start):
    h = h.clone()
    with torch.no_grad():
        h.clamp_(-1, 1)
    return h


def assign(model, h, start):
    h = h.clone()
    h[:, 1] += start[:, 0]
    return h


TRUNK = {
    "norm": lambda model, h, start: model.norm(h),
    "relu": lambda model, h, start: h.relu(),
    "dropout": lambda model, h, start: F.dropout(h, 0.25, model.training),
    "transpose": lambda model, h, start: h.transpose(0, 1).contiguous().transpose(0, 1).contiguous(),
    "blend": lambda model, h, start: model.gain[0] * h + 0.3 * start,
    "channel_blend": lambda model, h, start: model.gain * h + start,
    "mask": lambda model, h, start: h.masked_fill(TOKENS[:, None], 0.5),
    "assign": assign,
    "clamp_in_place": clamp_in_place,
    "detach": lambda model, h, start: h.detach(),
    "break": lambda model, h, start: (torch._dynamo.graph_break(), h)[1],
}


class Block(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.form, self.skips = draw.choice(list(FORMS)), False
        self.f, self.g, self.norm, self.shift = (
            Branch(draw),
            Branch(draw),
            nn.LayerNorm(C),
            nn.Parameter(torch.randn(C)),
        )

    def forward(self, x):
        return x if self.skips else FORMS[self.form][0](self, x)


class Model(nn.Module):
    """Each step is a block's index, how it is called, and the op on the trunk after it."""

    def __init__(self, draw):
        super().__init__()
        self.stem, self.head, self.norm = nn.Linear(C, C), nn.Linear(C, C), nn.LayerNorm(C)
        self.gain = nn.Parameter(torch.rand(C) + 0.5)
        count = draw.randint(2, 4)
        self.blocks = nn.ModuleList(Block(draw) for _ in range(count))
        order = [*range(count), *([draw.randrange(count)] if draw.random() < 0.25 else [])]
        calls = ["call"] * 5 + ["flat", "checkpoint", "checkpoint", "reentrant", "no_grad"]
        self.steps = [(index, draw.choice(calls), draw.choice([None] * 8 + list(TRUNK))) for index in order]
        self.dropped, self.options = None, {"single_pass": draw.random() < 0.25}

    def forward(self, x):
        h = start = self.stem(x)
        for place, (index, call, op) in enumerate(self.steps):
            block = self.blocks[index]
            if place == self.dropped:
                pass
            elif call == "flat":
                h = h + block.f(h)
            elif call == "no_grad":
                with torch.no_grad():
                    h = block(h)
            elif call == "call":
                h = block(h)
            else:
                h = checkpoint(block, h, use_reentrant=call == "reentrant" and h.requires_grad)
            h = TRUNK[op](self, h, start) if op else h
        return self.head(h) + start.roll(1, 0)


def by_hand(model, x):
    h = start = model.stem(x)
    chain, turns, opener = None, collections.Counter(), None
    for place, (index, call, op) in enumerate(model.steps):
        block = model.blocks[index]
        owner, parts = (model, [("site", f)]) if call == "flat" else (block, FORMS[block.form][1])
        opener = opener or owner
        first, turns[owner] = turns[owner], turns[owner] + sum(kind == "site" for kind, _ in parts)
        skipped = place == model.dropped or (block.skips and call != "flat")
        with torch.set_grad_enabled(call != "no_grad"):
            for number, (kind, function) in enumerate(() if skipped else parts):
                if kind == "site":
                    chain = chain or Chain(h, opener, **model.options)
                    h = chain.site(function(block, h), owner, f"mhc{first + number}")
                else:
                    h = chain.apply(lambda stream: function(block, stream))  # noqa: B023
        if op == "dropout":
            mask = F.dropout(torch.ones_like(h), 0.25, model.training)
            h = chain.apply(mask.mul) if chain else h * mask
        elif op:
            if op == "detach" and chain:
                chain.post, chain.matrix = chain.post.detach(), chain.matrix.detach()
                chain.pre = chain.pre.detach() if chain.single_pass else None
            h = chain.apply(lambda stream: TRUNK[op](model, stream, start)) if chain else TRUNK[op](model, h, start)  # noqa: B023
    return model.head(h) + start.roll(1, 0)


def by_block(model):
    for block in model.blocks:
        block.compile(backend="mhc", options=model.options)
    return model


def in_a_function(model):
    return torch.compile(lambda x: model(x), backend="mhc", options=model.options)


def under(context, model):
    run = torch.compile(model, backend="mhc", dynamic=False, options=model.options)

    def call(x):
        with context():
            return run(x)

    return call


def watched(model):
    for module in model.modules():
        module.register_forward_hook(lambda *args: None)
    return model


def reloaded(model):
    """Another model, which is given this one's parameters."""
    twin = copy.deepcopy(model)
    twin = mhc_compile.load(mhc_compile.remove(twin), model.state_dict())

    def call(x):
        for ours, theirs in zip(model.modules(), twin.modules(), strict=True):
            vars(theirs).update({name: vars(ours)[name] for name in ("dropped", "skips") if name in vars(ours)})
            theirs._parameters.update(ours._parameters)
        return twin(x)

    return call


# These attach the mixers themselves.
WAYS = {
    "compiled": lambda model: torch.compile(model, backend="mhc", options=model.options),
    "dynamic": lambda model: torch.compile(model, backend="mhc", dynamic=True, options=model.options),
    "by_block": by_block,
    "in_a_function": in_a_function,
    "force_eager": lambda model: under(lambda: torch.compiler.set_stance("force_eager"), model),
    "recompile_limit": lambda model: under(lambda: torch._dynamo.config.patch(recompile_limit=1), model),
    "dynamo_off": lambda model: under(lambda: torch._dynamo.config.patch(disable=True), model),
}
ATTACHING = list(WAYS)
WAYS |= {
    "another_backend": lambda model: torch.compile(model, backend=without_inductor),
    "checkpointed": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "dispatch_mode": lambda model: model,
    "watched": watched,
    "reloaded": reloaded,
    "bound_forward": lambda model: model.forward,
}


def without_inductor(module, inputs, *options):
    """Dynamo's own checkpoint op forgets the random state, so a graph that has one goes through AOTAutograd."""
    if any("checkpoint" in str(node.target) for node in module.graph.nodes):
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)
    return module.forward


def build(seed):
    torch.manual_seed(seed)
    return Model(random.Random(seed))


def check(seed):
    draw, model, x = random.Random(-seed), build(seed), torch.randn(2, 3, C)
    way = list(WAYS)[seed % len(WAYS)]

    def seeded(model, run):
        with FlopCounterMode(display=False) if way == "dispatch_mode" else contextlib.nullcontext():
            return outcome(model, lambda: (torch.manual_seed(1), run(x))[1])

    plain, prepared = seeded(model, model), mhc_compile.prepare(copy.deepcopy(model), (x,), **model.options)
    bare = way in ATTACHING and draw.random() < 0.5 and not (way == "by_block" and "flat" in str(model.steps))
    run = WAYS[way](model if bare else mhc_compile.prepare(model, (x,), **model.options))
    fresh = seeded(model, run)
    assert stored_plan(model) == stored_plan(prepared)
    assert_same({name: fresh[name] for name in plain}, plain, 1e-3)

    randomise(model)
    prepared.load_state_dict(model.state_dict())
    alone = [
        place for place, (index, *_) in enumerate(model.steps) if [step[0] for step in model.steps].count(index) == 1
    ]
    if alone and draw.random() < 0.3:
        place, itself = draw.choice(alone), draw.random() < 0.5
        for each in (model, prepared):
            each.dropped, each.blocks[model.steps[place][0]].skips = (None, True) if itself else (place, False)
    expected = seeded(prepared, lambda x: by_hand(prepared, x))
    assert_same(seeded(prepared, prepared), expected, 1e-3)
    assert_same(seeded(model, run), expected, 1e-3)
    with torch.no_grad():
        expected = by_hand(prepared.eval(), x).detach()
        assert_same(torch.stack([prepared(x), prepared(x)]), torch.stack([expected] * 2))
    if seed % 20 == 0:
        assert_same(torch.export.export(prepared, (x,)).module()(x), expected)


@contextlib.contextmanager
def harness():
    torch.compiler.reset()
    floats = torch._dynamo.config.patch(specialize_float=True)  # Dynamo loses a dynamic one that a checkpoint uses
    with floats, mock.patch.object(inductor, "compile_graph", without_inductor):
        yield


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    verdicts = collections.Counter()
    for seed in range(first, first + count):
        try:
            gc.freeze()  # attaching looks through the heap for optimizers
            with harness():
                check(seed)
            verdicts["right"] += 1
        except Exception as error:
            verdicts["refused" if isinstance(error, mhc_compile.MHCError) else "wrong"] += 1
            print(
                seed, list(WAYS)[seed % len(WAYS)], type(error).__name__, " ".join(str(error).split())[:200], flush=True
            )
    print(dict(verdicts))
    sys.exit(verdicts["right"] != count)
