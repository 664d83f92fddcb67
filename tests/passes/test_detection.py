"""Every spelling of a residual, the ops on the trunk and the false friends, each against a hand-written chain."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import mhc_compile
from tests.models import Net, compiled, inputs
from tests.oracles.by_hand import Chain, assert_same, chains, outcome, randomise, stored_plan

C = 8


class Part(nn.Module):
    """One piece of a model: `form(self, x)`, with layers and parameters to build it from."""

    def __init__(self, form):
        super().__init__()
        self.form = form
        self.f, self.g = (nn.Sequential(nn.Softsign(), nn.Linear(C, C)) for _ in range(2))
        self.norm, self.batch_norm = nn.LayerNorm(C), nn.BatchNorm1d(5, track_running_stats=False)
        self.gain, self.shift = nn.Parameter(torch.rand(C) + 0.5), nn.Parameter(torch.randn(C))

    def forward(self, x):
        return self.form(self, x)


def into_skip(m, x):
    x = x.clone()
    x += m.f(x * 1)
    return x


def bare_add(m, x):
    x = x.clone()
    x.add_(m.f(x * 1))
    return x


def into_branch(m, x):
    y = m.f(x)
    y += x
    return y


def accumulated(m, x):
    y = m.f(x)
    y += m.g(x)
    return x + y


def two_statements(m, x):
    h = x + m.f(x)
    return h + m.g(x)


def plain(m, u):
    return m.f(u)


def both(m, u):
    return m.f(u) + m.g(u)


# name: the spelling, its branch, and what it does to the skip
SITES = {
    "left": (lambda m, x: x + m.f(x), plain, None),
    "right": (lambda m, x: m.f(x) + x, plain, None),
    "torch_add": (lambda m, x: torch.add(x, m.f(x)), plain, None),
    "method": (lambda m, x: x.add(other=m.f(x)), plain, None),
    "alpha": (lambda m, x: torch.add(x, m.f(x), alpha=0.5), lambda m, u: 0.5 * m.f(u), None),
    "alpha_on_skip": (lambda m, x: torch.add(m.f(x), x, alpha=0.5), plain, lambda m, s: 0.5 * s),
    "addcmul": (lambda m, x: torch.addcmul(x, m.gain, m.f(x), value=2), lambda m, u: 2 * m.gain * m.f(u), None),
    "sum": (lambda m, x: sum([x, m.f(x), m.g(x)]), both, None),
    "into_skip": (into_skip, plain, None),
    "bare_add": (bare_add, plain, None),
    "into_branch": (into_branch, plain, None),
    "parallel": (lambda m, x: (m.f(x) + m.g(x)) + x, both, None),
    "parallel_inner": (lambda m, x: (x + m.f(x)) + m.g(x), both, None),
    "parallel_statements": (two_statements, both, None),
    "accumulated": (accumulated, both, None),
    "bias": (lambda m, x: x + m.f(x) + m.shift, lambda m, u: m.f(u) + m.shift, None),
    "scaled_skip": (lambda m, x: x * m.gain + m.f(x), plain, lambda m, s: s * m.gain),
    "flat": (lambda m, x: (x.reshape(-1, C) + m.f(x.reshape(-1, C))).view(x.shape), plain, None),
    "transposed": (lambda m, x: (x.transpose(0, 1) + m.f(x).transpose(0, 1)).transpose(0, 1), plain, None),
    "channels_first": (lambda m, x: (x.mT + m.f(x).mT).mT, plain, None),
    "casts": (lambda m, x: x.double().float() + m.f(x.to(torch.float32)), plain, None),
    "broadcast": (lambda m, x: x + m.f(x.mean(1, keepdim=True)), lambda m, u: m.f(u.mean(1, keepdim=True)), None),
    "fourier": (lambda m, x: x + torch.fft.fft(x, dim=1).real, lambda m, u: torch.fft.fft(u, dim=1).real, None),
    "lora": (lambda m, x: x + (m.f(x) + m.g(m.g(x))), lambda m, u: m.f(u) + m.g(m.g(u)), None),
    "nested": (lambda m, x: x + m.g((h := m.norm(x)) + m.f(h)), lambda m, u: m.g((h := m.norm(u)) + m.f(h)), None),
}


def spelled_layer_norm(m, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(2, keepdim=True) + 1e-5).sqrt() * m.gain + m.shift


def var_mean_norm(m, x):
    variance, mean = torch.var_mean(x, -1)
    return (x - mean[..., None]) * torch.rsqrt(variance.unsqueeze(-1) + 1e-5)


TRUNK_OPS = {
    "layer_norm": lambda m, x: m.norm(x),
    "rms_norm": lambda m, x: F.rms_norm(x, (C,), m.gain),
    "spelled_rms_norm": lambda m, x: (
        m.gain * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)
    ),
    "spelled_layer_norm": spelled_layer_norm,
    "var_mean_norm": var_mean_norm,
    "normalize": lambda m, x: F.normalize(x, dim=-1) * C**0.5,
    "relu_in_place": lambda m, x: F.relu(x.clone(), inplace=True),
    "gelu": lambda m, x: F.gelu(x),
    "spelled_gelu": lambda m, x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
    "detach": lambda m, x: x.detach(),
    "whole_slice": lambda m, x: x[..., :C],
    "clamp": lambda m, x: x.clamp(-1, 1),
    "scale": lambda m, x: x / 2,
    "heads": lambda m, x: x.unflatten(-1, (2, -1)).flatten(-2),
    "dropout_off": lambda m, x: F.dropout(x, 0.5, training=False),
}

TOKENS = torch.tensor([True, False, False, True, False])


def assigned(m, s, x):
    s = s.clone()
    s[:, 1] = m.shift
    return s


def added_to_a_view(m, s, x):
    s = s.clone()
    s[:, 1:3] += m.shift
    s[:, 0].mul_(2)
    return s


def added_at_some_tokens(m, s, x):
    s = s.clone()
    s[:, TOKENS] = s[:, TOKENS] + m.g(x[:, :2])
    return s


def after_a_break(value):
    torch._dynamo.graph_break()
    return value * 1


def assigned_across_breaks(m, s, x):
    s = s.clone()
    s[:, :2] = after_a_break(0.5 * s[:, :2] + after_a_break(m.g(x[:, 2:4])))
    s[:, 3:] += after_a_break(m.shift)
    s[:, TOKENS] += m.shift
    return s


# None of these is a site. Each applies to a stream s, and all streams share what it makes of the read x.
EDITS = {
    "shift": lambda m, s, x: s + m.shift,
    "blend": lambda m, s, x: 0.9 * s + m.gain[0] * x.roll(1, 0),
    "channel_blend": lambda m, s, x: torch.lerp(s, x.roll(1, 0), m.gain),
    "mask": lambda m, s, x: s * TOKENS[:, None],
    "masked_fill": lambda m, s, x: s.masked_fill(x.roll(1, 0)[..., :1] > 0, 0.0),
    "where": lambda m, s, x: torch.where(TOKENS[:, None], m.shift, s),
    "masked_scatter": lambda m, s, x: s.masked_scatter(TOKENS[:, None].expand_as(s), m.g(x)),
    "index_add": lambda m, s, x: s.index_add(1, torch.tensor([0, 3]), m.g(x[:, :2])),
    "assigned": assigned,
    "added_to_a_view": added_to_a_view,
    "added_at_some_tokens": added_at_some_tokens,
    "assigned_across_breaks": assigned_across_breaks,
    "spelled_batch_norm": lambda m, s, x: (s - x.mean((0, 1))) / x.std((0, 1)),
    "rope": lambda m, s, x: s * m.gain + torch.cat([-x[..., C // 2 :], x[..., : C // 2]], -1) * m.shift,
    "error_term": lambda m, s, x: s - m.f(x),
    "like": lambda m, s, x: s + m.f(torch.ones_like(x)),
    "straight_through": lambda m, s, x: s + (m.f(x) - x).detach(),
}

# None of these is a site, and each ends a chain.
FALSE_FRIENDS = {
    "linear": lambda m, x: m.f(x),
    "batch_norm": lambda m, x: m.batch_norm(x),
    "position": lambda m, x: x.roll(1, 1) + m.shift,
    "projection_shortcut": lambda m, x: m.f(x) + m.g(x),
    "grn": lambda m, x: (h := m.f(x)) + torch.addcmul(m.shift, m.gain, h * h.norm(dim=1, keepdim=True)),
}
FORMS = {**{name: site[0] for name, site in SITES.items()}, **TRUNK_OPS, **FALSE_FRIENDS}
FORMS |= {name: lambda m, x, edit=edit: edit(m, x, x) for name, edit in EDITS.items()}


def by_hand(model, names, x):
    chain = None
    for part, name in zip(model, names, strict=True):
        if name in SITES:
            _, branch, skip = SITES[name]
            output = branch(part, x)
            if chain is None:
                chain = Chain(skip(part, x) if skip else x, part)
            elif skip:
                chain.apply(lambda stream: skip(part, stream))  # noqa: B023
            x = chain.site(output, part, "mhc0")
        elif name in TRUNK_OPS and chain:
            x = chain.apply(part)
            if name == "detach":  # it stops every gradient, also that through the gates
                chain.post, chain.matrix = chain.post.detach(), chain.matrix.detach()
        elif name in EDITS and chain:
            x = chain.apply(lambda stream: EDITS[name](part, stream, x))  # noqa: B023
        else:
            x, chain = part(x), None
    return x


def check(names, run=compiled):
    model, x = nn.Sequential(*(Part(FORMS[name]) for name in names)), torch.randn(3, 5, C)
    plain, call = model(x), run(model)
    assert_same(call(x), plain)
    runs = "".join("s" if name in SITES else "" if name in (*TRUNK_OPS, *EDITS) else " " for name in names)
    assert chains(model) == tuple(map(len, runs.split()))
    expected = outcome(randomise(model), lambda: by_hand(model, names, x))
    assert_same(outcome(model, lambda: call(x)), expected)
    assert_same(outcome(model, lambda: model(x)), expected)
    with torch.no_grad():
        assert_same(model.eval()(x), by_hand(model, names, x))
    prepared = mhc_compile.prepare(nn.Sequential(*(Part(FORMS[name]) for name in names)), (x,))
    assert stored_plan(prepared) == stored_plan(model)


@pytest.mark.parametrize("name", SITES)
def test_a_spelling_opens_and_continues_a_chain(name):
    check([name, name])


@pytest.mark.parametrize("name", [*TRUNK_OPS, *EDITS, *FALSE_FRIENDS])
def test_between_two_sites(name):
    check(["left", name, "right"])


@settings(max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(list(FORMS)), min_size=3, max_size=6), st.sampled_from(list(SITES)))
def test_random_models(names, site):
    torch.compiler.reset()
    torch.manual_seed(0)
    check([*names[:2], site, *names[2:]])


@pytest.mark.inductor
def test_views_norms_and_in_place_adds_under_inductor():
    check(["flat", "into_skip", "spelled_rms_norm", "channels_first", "relu_in_place", "transposed"])


def test_a_post_norm_block_hands_on_its_normed_streams():
    model, x = nn.Sequential(*(Part(lambda m, x: m.norm(x + m.f(x))) for _ in range(3))), torch.randn(3, 5, C)
    for part in model:
        part.compile(backend="mhc")
    model(x)

    def written_out():
        chain = Chain(x, model[0])
        for part in model:
            chain.site(part.f(chain.hidden), part, "mhc0")
            chain.apply(part.norm)
        return chain.hidden

    assert_same(outcome(randomise(model), lambda: model(x)), outcome(model, written_out))


def test_dropout_on_the_trunk_has_one_mask_for_all_streams():
    forms = [FORMS["left"], lambda m, x: F.dropout(x, 0.5, m.training), FORMS["left"]]
    model, x = nn.Sequential(*map(Part, forms)), torch.randn(3, 5, C)
    randomise(mhc_compile.prepare(model, (x,)))
    torch.manual_seed(5)
    mask, chain = F.dropout(torch.ones_like(x), 0.5), Chain(x, model[0])
    chain.site(model[0].f(chain.hidden), model[0], "mhc0")
    chain.apply(mask.mul)
    torch.manual_seed(5)
    assert_same(compiled(model)(x), chain.site(model[2].f(chain.hidden), model[2], "mhc0"))


def test_an_in_place_add_still_changes_the_callers_tensor():
    def form(m, x):
        x.add_(m.f(x * 1))

    model, x = nn.Sequential(Part(form)), torch.randn(3, 5, C)
    randomise(mhc_compile.prepare(model, (x,)))
    chain = Chain(x.clone(), model[0])
    compiled(model)(x)
    assert_same(x, chain.site(model[0].f(chain.hidden), model[0], "mhc0"))


class ConvBlock(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        out = self.branch(x) * 1
        out += x
        return F.relu(out, inplace=True)


class PoolMixer(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, 1, 1) - x


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("branch", [lambda: nn.Conv2d(C, C, 3, padding=1), PoolMixer], ids=["conv", "pool"])
def test_images_are_mixed_per_pixel(branch, layout):
    model, x = nn.Sequential(ConvBlock(branch()), ConvBlock(branch())), torch.randn(2, C, 5, C).to(memory_format=layout)
    plain = model(x)
    run = compiled(model)
    assert run(x).stride() == plain.stride()

    def written_out():
        chain = Chain(x, model[0], axis=1)
        for block in model:
            chain.site(block.branch(chain.hidden), block, "mhc0")
            chain.apply(F.relu)
        return chain.hidden

    assert_same(outcome(randomise(model), lambda: run(x)), outcome(model, written_out))


def test_a_long_skip_is_no_site():
    model = Part(lambda m, x: x + (h := x + m.f(x)).add(m.g(h)))
    assert chains(mhc_compile.prepare(model, (torch.randn(3, C),))) == (2,)


def test_two_trunks_that_read_each_other():
    def form(m, x):
        a, b = x.unbind()
        for _ in range(2):
            a = a + m.f(a * b)
            b = b + m.g(b * a)
        return a * b

    assert chains(mhc_compile.prepare(Part(form), (torch.randn(2, 3, C),))) == (2, 2)


def test_a_condition_added_between_blocks_is_no_site_however_it_is_captured():
    class Conditioned(Part):
        def forward(self, x, condition):
            x = x + condition
            return x + self.f(x)

    class Model(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = block(x, torch.ones_like(x))
            return x

    whole, parts = (Model(Conditioned(None) for _ in range(2)) for _ in range(2))
    for block in parts:
        block.compile(backend="mhc")
    compiled(whole)(torch.randn(3, C)), parts(torch.randn(3, C))
    assert chains(whole) == chains(parts) == (2,)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": "blocks.1"}, (2, 2)),
        ({"include": ["blocks.[12]"]}, (4,)),
        ({"include": "blocks", "exclude": ["*.mlp"]}, (1, 1, 1)),
    ],
)
@pytest.mark.parametrize("one_by_one", [False, True])
def test_include_and_exclude(options, expected, one_by_one):
    net = Net()
    plain = net(inputs())
    for module in net.blocks if one_by_one else [net]:
        module.compile(backend="mhc", options=options)
    assert_same(net(inputs()), plain)
    assert chains(net) == expected
    fresh = mhc_compile.load(Net(), randomise(net).state_dict())
    assert_same(compiled(fresh)(inputs()), net(inputs()))
    assert chains(fresh) == expected
