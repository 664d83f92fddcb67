"""Mixers in optimizers: joining, the recommended groups, resuming, and moving averages."""

import copy
import functools
import gc
import io
import textwrap
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Muon, Optimizer

import mhc_compile
from mhc_compile import MHCError, MHCWarning
from mhc_compile.optim import optimizers
from tests.models import Net, assert_by_hand, compiled, inputs
from tests.oracles.by_hand import randomise


class Plain(Optimizer):
    """Momentum on each tensor by itself, from outside torch."""

    def __init__(self, params, **defaults):
        super().__init__(params, {"lr": 0.1, **defaults})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            getattr(self, group.get("kind", self.kind))(group, [p for p in group["params"] if p.grad is not None])

    kind = "each"

    def each(self, group, params):
        for p in params:
            p.sub_(group["lr"] * self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.5))

    def stacked(self, group, params):
        grads = torch.stack([p.grad for p in params])
        momentum = self.state[params[0]].setdefault("momentum", torch.zeros_like(grads)).lerp_(grads, 0.5)
        for p, update in zip(params, momentum, strict=True):
            p.sub_(group["lr"] * update)

    def sphere(self, group, params):
        for p in params:
            radius = p.norm()
            p.sub_(group["lr"] * radius * p.grad / p.grad.norm())
            p.mul_(radius / (p.norm() + group.get("eps", 1e-8)))


class Stacked(Plain):
    kind = "stacked"


class Sphere(Plain):
    kind = "sphere"


class Prefilled(Plain):
    def __init__(self, params):
        super().__init__(params)
        self.state.update({p: {"momentum": torch.zeros_like(p)} for p in self.param_groups[0]["params"]})


class Indexed(Plain):
    def __init__(self, params):
        super().__init__(params)
        self.owners = {p: index % 2 for index, p in enumerate(self.param_groups[0]["params"])}


@pytest.fixture(autouse=True, scope="module")
def short_searches():
    """Attaching searches the collector's objects, so hide the libraries' from it."""
    gc.freeze()
    yield
    gc.unfreeze()


def mixers(model):
    return {name: parameter.detach().clone() for name, parameter in mhc_compile.named_parameters(model)}


def loss(run):
    return (run(inputs()) - 1).square().mean()


def small():
    return Net(depth=2)


@functools.cache
def fresh_mixers():
    state = mhc_compile.prepare(small(), (inputs(),)).state_dict()
    return {key: value for key, value in state.items() if "mhc" in key}


def attach(net):
    """Much faster than finding the sites again."""
    return mhc_compile.load(net, fresh_mixers())


def train(net, built, steps=2):
    """Made-up gradients that differ for every parameter and step, so a state in the wrong place shows."""
    for _ in range(steps):
        for index, p in enumerate(net.parameters()):
            p.grad = (p.detach() * 7 + index + torch.arange(p.numel()).view_as(p)).cos() if p.requires_grad else None
        for optimizer in built:
            optimizer.step()
        net.zero_grad()


def matrices(module):
    return [p for p in module.parameters() if p.ndim == 2]


def vectors(module):
    return [p for p in module.parameters() if p.ndim == 1]


def outside(net, members):
    return [p for p in net.parameters() if p not in set(members)]


def by_shape(members, **settings):
    return [{"params": [p for p in members if p.shape == s], **settings} for s in sorted({p.shape for p in members})]


def by_rank(net, kind=AdamW):
    return [kind([{"params": matrices(net), "weight_decay": 0.1}, {"params": vectors(net), "weight_decay": 0.0}])]


def by_name(net, order=list):
    named = order(net.named_parameters())
    exempt = [(name, p) for name, p in named if "bias" in name or "norm" in name]
    decayed = [(name, p) for name, p in named if name not in dict(exempt)]
    return [AdamW([{"params": decayed}, {"params": exempt, "weight_decay": 0.0}])]


def combined(net, kind):
    """One optimizer with two update rules."""
    plain = [{"params": part, "kind": "each"} for part in (matrices(net.head) + matrices(net.embed), vectors(net))]
    return [Plain([*plain, *by_shape(matrices(net.blocks), kind=kind)])]


def beside_adamw(net, build):
    hidden = matrices(net.blocks)
    return [build(hidden), AdamW(outside(net, hidden))]


def recommended(net):
    hidden, others = mhc_compile.param_groups(net, muon=True)
    return [Muon(hidden), AdamW(others)]


SCRIPTS = {
    "one group": lambda net: [AdamW(net.parameters())],
    "by rank": by_rank,
    "by name": by_name,
    "sorted by name": lambda net: by_name(net, sorted),
    "Adagrad": lambda net: [torch.optim.Adagrad(net.parameters())],
    "not torch's": lambda net: by_rank(net, Plain),
    "Muon": lambda net: beside_adamw(net, Muon),
    "recommended": recommended,
    "stacked": lambda net: beside_adamw(net, lambda hidden: Stacked(by_shape(hidden))),
    "norm kept": lambda net: beside_adamw(net, Sphere),
    "stacked, combined": lambda net: combined(net, "stacked"),
    "norm kept, combined": lambda net: combined(net, "sphere"),
}
UNFIT = {
    "takes only matrices": lambda net: Muon(matrices(net)),
    "may stack them": lambda net: Stacked(by_shape(list(net.parameters()))),
    "only some matrices": lambda net: Sphere(matrices(net)),
    "state when it is built": lambda net: Prefilled(net.parameters()),
    "its own list": lambda net: Indexed(net.parameters()),
    "sparse gradients": lambda net: torch.optim.SparseAdam(net.parameters()),
}


def layout(optimizer):
    return [[id(p) for p in group["params"]] for group in optimizer.param_groups]


def homes(built, parameter):
    return [group for optimizer in built for group in optimizer.param_groups if parameter in set(group["params"])]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_mixers_join_the_groups_of_their_kind():
    net = Net()
    matrices, vectors = ([(name, p) for name, p in net.named_parameters() if p.ndim == rank] for rank in (2, 1))
    first = torch.optim.SGD(matrices, lr=0.1)
    second = torch.optim.AdamW(
        [{"params": [p for _, p in vectors[:1]]}, {"params": [p for _, p in vectors[1:]]}], fused=True
    )
    scheduler, unrelated = torch.optim.lr_scheduler.StepLR(second, 1, 0.5), torch.optim.SGD(Net().parameters())
    loss(compiled(net)).backward()
    assert first.param_groups[0]["param_names"] == [name for name, p in net.named_parameters() if p.ndim == 2]
    assert list(map(id, first.param_groups[0]["params"])) == [id(p) for p in net.parameters() if p.ndim == 2]
    assert list(map(id, second.param_groups[1]["params"])) == [id(p) for p in net.parameters() if p.ndim == 1][1:]
    assert len(unrelated.param_groups[0]["params"]) == len(list(Net().parameters()))
    second.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.0005, 0.0005]


def test_an_early_optimizer_trains_as_a_late_one():
    """With loss scaling, clipping and accumulation, from the first step on."""
    early, late = Net(depth=2), Net(depth=2)
    late.load_state_dict(early.state_dict())
    mhc_compile.prepare(late, (inputs(),))
    for net in (early, late):
        optimizer, scaler, run = torch.optim.SGD(net.parameters(), lr=0.5), torch.amp.GradScaler("cpu"), compiled(net)
        for _ in range(3):
            for _ in range(2):
                scaler.scale(loss(run)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    torch.testing.assert_close(early.state_dict(), late.state_dict())
    assert all(value.any() for name, value in mixers(early).items() if name.endswith("weight"))


def test_only_the_mixers_train_on_a_frozen_base():
    net = Net(depth=2).requires_grad_(False)
    base, optimizer, run = copy.deepcopy(net.state_dict()), torch.optim.AdamW(net.parameters(), lr=0.01), compiled(net)
    loss(run).backward()
    optimizer.step()
    assert all(value.any() for name, value in mixers(net).items() if name.endswith("weight"))
    assert all(torch.equal(net.state_dict()[key], value) for key, value in base.items())
    assert_by_hand(randomise(net), run)


def test_an_optimizer_built_from_a_stale_list_is_reported():
    net = Net(depth=1)
    stale = list(net.parameters())
    loss(compiled(net)).backward()
    with pytest.warns(mhc_compile.MHCWarning, match="in no optimizer"):
        torch.optim.SGD(stale).step()


@pytest.mark.filterwarnings("error::mhc_compile.MHCWarning")
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_tensor_of_a_mixer_trains_in_exactly_one_group(script):
    built = SCRIPTS[script](net := small())
    counts, start = [len(optimizer.param_groups) for optimizer in built], mixers(attach(net))
    train(net, built)
    for name, parameter in mhc_compile.named_parameters(net):
        assert len(homes(built, parameter)) == 1
        assert parameter.isfinite().all() and not torch.equal(parameter, start[name])
    assert [len(optimizer.param_groups) for optimizer in built] == counts


def test_muon_takes_the_weights_and_adamw_the_rest_at_the_first_call():
    muon, adamw = built = beside_adamw(net := small(), Muon)
    loss(compiled(net)).backward()
    for optimizer in built:
        optimizer.step()
    for name, parameter in mhc_compile.named_parameters(net):
        assert parameter in (muon if name.endswith("weight") else adamw).state and parameter.any()


@pytest.mark.parametrize("cause", UNFIT)
def test_a_tensor_that_fits_nowhere_is_refused_and_no_optimizer_changes(cause):
    net = attach(small())
    added = [(net.get_submodule(name.rpartition(".")[0]), p) for name, p in mhc_compile.named_parameters(net)]
    bare = copy.deepcopy(net, {id(p): p for p in net.parameters()})
    optimizer = UNFIT[cause](mhc_compile.remove(bare))
    before = layout(optimizer)
    with pytest.raises(MHCError, match=cause):
        optimizers.join(net, added, [optimizer])
    assert layout(optimizer) == before


def test_the_lines_in_the_error_work():
    unfit = Muon(matrices(net := small()))
    with pytest.raises(MHCError, match="Muon takes only matrices") as caught:
        compiled(net)(inputs())
    assert layout(unfit) == [[id(p) for name, p in net.named_parameters() if p.ndim == 2 and "mhc" not in name]]
    scope = {"model": (net := small()), "args": (inputs(),), "torch": torch, "mhc_compile": mhc_compile}
    exec(textwrap.dedent(str(caught.value).partition("\n\n")[2]), scope)
    train(net, [Stacked(by_shape(scope["others"])), scope["mixer_optimizer"]])
    assert all(value.any() for value in mixers(net).values())


@pytest.mark.parametrize("eps", [1e-8, 0.0])
@pytest.mark.parametrize("early", [False, True])
def test_a_step_that_keeps_a_zero_weight_at_zero_is_an_error(early, eps):
    net = small() if early else attach(small())
    optimizer = Sphere(net.parameters(), eps=eps)
    with pytest.raises(MHCError, match=r"Sphere cannot train .* keeps a weight's norm"):
        train(attach(net), [optimizer], steps=1)
    assert not net.blocks[0].mhc0_weight.any()


def test_a_step_that_moves_nothing_only_postpones_that_check():
    optimizer = Sphere((net := small()).parameters(), kind="each", lr=0.0)
    train(attach(net), [optimizer])
    optimizer.param_groups[0].update(kind="sphere", lr=0.1)
    with pytest.raises(MHCError, match="cannot train"):
        train(net, [optimizer])


@pytest.mark.parametrize("exempt", [lambda net: [], lambda net: matrices(net.embed), lambda net: vectors(net.head)])
def test_bias_and_scale_avoid_weight_decay(exempt):
    net = small()
    optimizer = AdamW([{"params": outside(net, exempt(net))}, {"params": exempt(net), "weight_decay": 0.0}])
    for name, parameter in mhc_compile.named_parameters(attach(net)):
        assert [group["weight_decay"] for group in homes([optimizer], parameter)] == [0.01 * name.endswith("weight")]


def test_mixers_avoid_a_group_that_is_frozen_by_its_rate():
    net = small()
    still = {"params": list(net.blocks.parameters()), "lr": 0.0, "weight_decay": 0.0}
    built = [AdamW([still, {"params": net.head.parameters()}])]
    assert {homes(built, p)[0]["lr"] for _, p in mhc_compile.named_parameters(attach(net))} == {0.001}


def test_an_optimizer_over_adapter_matrices_alone_takes_the_mixers():
    net = small().requires_grad_(False)
    built = [Plain([p.requires_grad_() for p in matrices(net.blocks)])]
    train(attach(net), built)
    assert all(len(homes(built, p)) == 1 and p.any() for _, p in mhc_compile.named_parameters(net))


def test_a_forgotten_optimizer_takes_nothing_from_the_others():
    forgotten, built = [SGD((net := small()).parameters())], beside_adamw(net, Muon)
    for _, parameter in mhc_compile.named_parameters(attach(net)):
        assert len(homes(built, parameter)) == len(homes(forgotten, parameter)) == 1


def test_a_wrapper_and_its_optimizer_count_once():
    class Wrapper(Plain):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

    wrapper = Wrapper(by_name(net := small())[0])
    attach(net)
    assert sorted(item for group in layout(wrapper) for item in group) == sorted(map(id, net.parameters()))


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_rewound_warm_up_leaves_no_trace(script):
    plain, results = small(), []
    for warm_up in (0, 2):
        built = SCRIPTS[script](net := copy.deepcopy(plain))
        train(net, built, steps=1)
        weights, states = copy.deepcopy((net.state_dict(), [optimizer.state_dict() for optimizer in built]))
        train(attach(net), built, warm_up)
        if warm_up:
            net.load_state_dict(weights)
            for optimizer, state in zip(built, states, strict=True):
                optimizer.load_state_dict(state)
        train(net, built)
        results.append(net.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.filterwarnings("error::mhc_compile.MHCWarning")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_resumes_exactly_whenever_its_optimizers_are_built(script):
    built = SCRIPTS[script](net := small())
    train(attach(net), built)
    for early in (False, False, True, False):
        weights, states = through_a_file((net.state_dict(), [optimizer.state_dict() for optimizer in built]))
        resumed = small()
        again = SCRIPTS[script](resumed if early else mhc_compile.load(resumed, weights))
        mhc_compile.load(resumed, weights)
        for optimizer, state in zip(again, states, strict=True):
            optimizer.load_state_dict(state)
        train(net, built)
        train(resumed, again)
        torch.testing.assert_close(resumed.state_dict(), net.state_dict(), rtol=0, atol=0)
        net, built = resumed, again


@pytest.mark.parametrize("script", ["by name", "sorted by name", "stacked", "stacked, combined"])
def test_a_run_that_grouped_the_mixers_itself_resumes_in_an_early_optimizer(script):
    built = SCRIPTS[script](net := attach(small()))
    train(net, built)
    again = SCRIPTS[script](resumed := small())
    mhc_compile.load(resumed, net.state_dict())
    for optimizer, saved in zip(again, built, strict=True):
        optimizer.load_state_dict(through_a_file(saved.state_dict()))
    train(net, built)
    train(resumed, again)
    torch.testing.assert_close(resumed.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_a_copied_model_in_a_wrapper_resumes():
    built = by_name(net := small(), sorted)
    train(attach(net), built)
    again = by_name(wrapper := nn.ModuleDict({"module": copy.deepcopy(net)}), sorted)
    again[0].load_state_dict(through_a_file(built[0].state_dict()))
    train(net, built)
    train(wrapper, again)
    torch.testing.assert_close(wrapper["module"].state_dict(), net.state_dict(), rtol=0, atol=0)


def test_a_plain_runs_state_loads_into_groups_that_set_the_mixers_apart():
    train(net := small(), built := [AdamW(mhc_compile.param_groups(net))])
    state, moment = through_a_file(built[0].state_dict()), built[0].state[net.head.bias]["exp_avg"]
    optimizer = AdamW(mhc_compile.param_groups(attach(net), mixer_lr=0.5))
    before = layout(optimizer)
    optimizer.load_state_dict(state)
    assert layout(optimizer) == before and [group["lr"] for group in optimizer.param_groups] == [0.001, 0.001, 0.5, 0.5]
    assert torch.equal(optimizer.state[net.head.bias]["exp_avg"], moment)
    assert not any(p in optimizer.state for _, p in mhc_compile.named_parameters(net))


def test_a_state_that_does_not_fit_changes_nothing():
    optimizer = by_name(attach(net := small()))[0]
    before, state = layout(optimizer), optimizer.state_dict()
    with pytest.raises(ValueError, match="doesn't match the size"):
        optimizer.load_state_dict(by_name(Net(depth=1))[0].state_dict())
    assert layout(optimizer) == before
    mhc_compile.remove(net)
    with pytest.raises(MHCError, match="Load the model's checkpoint before the optimizer's"):
        optimizer.load_state_dict(state)


def test_other_models_optimizers_are_left_alone():
    attach(small())
    assert list(AdamW(small().parameters()).state_dict()) == ["state", "param_groups"]


@pytest.mark.parametrize("prepared", [False, True])
def test_the_recommended_groups(prepared):
    net = small()
    net.embed.bias.requires_grad_(False)
    optimizer = AdamW(mhc_compile.param_groups(attach(net) if prepared else net), weight_decay=0.3)
    attach(net)
    assert layout(optimizer) == [list(map(id, matrices(net))), list(map(id, vectors(net)[1:]))]
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.3, 0.0]
    assert mhc_compile.param_groups(net, 0.2)[0]["weight_decay"] == 0.2


def test_muon_gets_the_hidden_matrices_only():
    net = attach(small())
    hidden, others = mhc_compile.param_groups(net, muon=True, mixer_lr=0.5)
    assert {p for group in hidden for p in group["params"]} == set(matrices(net.blocks))
    assert sum(len(group["params"]) for group in hidden + others) == len(list(net.parameters()))
    apart = {p for group in hidden + others if group.get("lr") == 0.5 for p in group["params"]}
    assert apart == {p for _, p in mhc_compile.named_parameters(net)}
    listed = nn.Sequential(nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 1, 4), nn.Linear(4, 9))
    assert layout(Muon(mhc_compile.param_groups(listed, muon=True)[0])) == [list(map(id, matrices(listed[1])))]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mhc_compile.param_groups(small().parameters()), "takes an nn.Module"),
        (lambda: mhc_compile.param_groups(small(), -1), "weight_decay must be"),
        (lambda: mhc_compile.param_groups(small(), mixer_lr=0.1), "prepare"),
        (lambda: mhc_compile.param_groups(small().requires_grad_(False)), "No parameter"),
        (lambda: mhc_compile.param_groups(nn.Linear(2, 2), muon=True), "Muon would get nothing"),
    ],
)
def test_groups_that_cannot_be_made(call, message):
    with pytest.raises(MHCError, match=message):
        call()


@pytest.mark.parametrize(
    "average",
    [
        copy.deepcopy,
        lambda net: copy.deepcopy(net).bfloat16().requires_grad_(False),
        torch.optim.swa_utils.AveragedModel,
        lambda net: [p.detach().clone() for p in net.parameters()],
    ],
)
def test_an_average_from_before_the_mixers_is_reported(average):
    fresh_mixers()
    kept = average(net := small())
    with pytest.warns(MHCWarning, match="moving average"):
        attach(net)
    del kept


def test_an_average_from_after_prepare_follows():
    net = mhc_compile.prepare(small(), (inputs(),))
    average = torch.optim.swa_utils.AveragedModel(net)
    average.update_parameters(randomise(net))
    torch.testing.assert_close(average(inputs()), net(inputs()))


def test_other_models_and_lists_are_no_averages():
    fresh_mixers()
    net, other = small(), small()
    listed, garbage = list(net.parameters()), [copy.deepcopy(net)]
    garbage.append(garbage)
    del garbage
    with warnings.catch_warnings():
        warnings.simplefilter("error", MHCWarning)
        attach(net)
        attach(copy.deepcopy(other))
    del listed
