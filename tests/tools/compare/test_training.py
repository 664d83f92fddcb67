"""The runs are fair, take any model and data, and bad input stops them before they start."""

import copy
import functools
import itertools
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

import mhc_compile
from mhc_compile import MHCError
from mhc_compile.tools.compare import batches, learner
from mhc_compile.tools.compare.settings import cosine
from tests.tools.compare.case import BATCHES, WIDE, Net, X, loader, loss, run


@pytest.fixture
def steps(monkeypatch):
    """The learner, the batch, the loss and the groups' rates of every training step."""
    seen, step = [], learner.Learner.step

    def watched(self, batch):
        value = step(self, batch)
        seen.append((self, batch, value, [group["lr"] for group in self.optimizer.param_groups]))
        return value

    monkeypatch.setattr(learner.Learner, "step", watched)
    return seen


def of(steps, variant, seed=0, length=6):
    """Those of one run, without the rehearsal's."""
    own = [
        item for item in steps if (item[0].run.variant, item[0].run.seed, item[0].run.length) == (variant, seed, length)
    ]
    return [item for item in own if item[0] is own[-1][0]]


def test_variants_share_weights_batches_and_dropout(steps):
    model = Net().eval()
    weights, state = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    result = run(build=lambda: model, seeds=[0, 7], streams=2)
    plain, mixed, other_seed = of(steps, "plain"), of(steps, "mhc"), of(steps, "plain", 7)
    assert [id(item[1]) for item in plain] == [id(item[1]) for item in mixed] != [id(item[1]) for item in other_seed]
    assert len({id(item[1]) for item in plain[:4]}) == 4
    assert mixed[0][2] == pytest.approx(plain[0][2], abs=1e-4) != loss(model, plain[0][1]).item()
    assert [item[0].run.variant for item in steps[2:6]] == ["mhc", "plain", "plain", "mhc"]

    first, second = result.runs[:2]
    assert second.steps == [0, 3, 6] and second.losses[0] == pytest.approx(loss(model, BATCHES[0]).item(), abs=1e-4)
    assert second.parameters == first.parameters + 3 * (8 * 16 + 8 + 3)
    assert second.figures[-1]["chain0/spread"] > 1e-5 > second.figures[0]["chain0/spread"]  # the mixers learn
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not model.training and torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]


def test_a_run_is_the_training_loop_that_a_user_would_write():
    def build():
        return nn.Linear(8, 8)

    sgd, data = functools.partial(torch.optim.SGD, lr=0.5, momentum=0.5), lambda seed: iter(BATCHES)
    keywords = {"optimizer": sgd, "learning_rate": None, "schedule": lambda step, steps: 1 - step / steps, "clip": 0.1}
    result = run(build=build, training=data, validation=BATCHES, seeds=[5], streams=1, **keywords)
    torch.manual_seed(5)
    model = build()
    optimizer = sgd(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 6)
    for batch in (BATCHES * 2)[:6]:
        optimizer.zero_grad()
        loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
    assert result.runs[0].loss == pytest.approx(sum(loss(model, batch).item() for batch in BATCHES) / 4)


@pytest.mark.parametrize("own_generator", [False, True])
def test_equal_time_is_a_whole_schedule_on_the_same_batches(own_generator, steps, monkeypatch):
    clock = [0.0]

    def timed(model, batch):
        clock[0] += 1.5 if model.first[1].out_features == 16 else 1.0
        return loss(model, batch)

    monkeypatch.setattr(learner, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    generator = torch.Generator().manual_seed(1) if own_generator else None
    result = run(loss=timed, training=loader(generator=generator), variants=WIDE, equal_time=True)
    assert [item.length for item in result.reruns] == [9, 12]
    longer = of(steps, "plain", length=9)
    assert [item[3][0] for item in longer] == pytest.approx([0.02 * cosine(step, 9) for step in range(9)])
    torch.testing.assert_close([item[1] for item in longer[:6]], [item[1] for item in of(steps, "wide")])
    assert not torch.equal(longer[0][1][0], longer[4][1][0])  # the next epoch has a new order
    outcome = result.outcomes["wide"]
    assert outcome.overhead == 0.5 and outcome.equal_time.value == result.runs[1].loss - result.reruns[0].loss


def test_variants_and_mixers_have_their_own_rates(steps):
    variants = {"plain": {"learning_rate": 0.1}, "frozen": {"mixer_learning_rate": 0, "mixing": "identity"}}
    result = run(variants=variants, schedule=lambda step, steps: 0.5)
    assert of(steps, "plain")[0][3] == [0.05, 0.05] and of(steps, "frozen")[0][3] == [0.01, 0.01, 0, 0]
    mixers = dict(mhc_compile.named_parameters(of(steps, "frozen")[0][0].model))
    assert [bool(value.any()) for name, value in mixers.items() if name.endswith("weight")] == [False] * 3
    assert result.runs[1].losses[-1] < result.runs[1].losses[0]


def test_a_variant_starts_its_mixers_at_its_own_scale(steps):
    result = run(variants={"usual": {}, "large": {"mixer_scale": 2}}, mixer_learning_rate=0)
    for variant, scale in (("usual", 0.01), ("large", 2.0)):
        mixers = mhc_compile.named_parameters(of(steps, variant)[0][0].model)
        torch.testing.assert_close(
            [value for name, value in mixers if name.endswith("scale")], [torch.full((3,), scale)] * 3
        )
    assert result.runs[2].losses[0] == pytest.approx(result.runs[0].losses[0], rel=1e-4)


def entropy(model, batch):
    return functional.binary_cross_entropy(model(batch[0]).sigmoid(), batch[1].sigmoid())


@pytest.mark.parametrize(("objective", "rate"), [(loss, 1e30), (loss, 100.0), (entropy, 1e30)])
def test_a_variant_that_diverges_leaves_the_others_alone(objective, rate):
    result = run(loss=objective, variants=WIDE | {"wild": {"streams": 1, "learning_rate": rate}})
    assert [item.diverged is None for item in result.runs] == [True, True, False]
    assert "wild diverged at step" in result.verdict and result.outcomes["wild"].equal_steps is None
    assert result.runs[1].losses == run(loss=objective, variants=WIDE).runs[1].losses


def test_an_add_in_the_loss_is_no_site_and_compiling_changes_no_loss(monkeypatch):
    backends, compile = set(), torch.compile

    def without_inductor(model, *, backend, **keywords):
        if isinstance(model, Net):
            backends.add((backend, any(mhc_compile.named_parameters(model))))
        return compile(model, backend="eager" if backend == "inductor" else backend, **keywords)

    monkeypatch.setattr(torch, "compile", without_inductor)

    def denoise(model, batch):
        return functional.mse_loss(batch[0] + model(batch[0]), batch[1])

    def build():
        model = Net()
        model.first[2] = model.second[2] = nn.Identity()
        return model

    eager, compiled = (run(build=build, loss=denoise, compile=flag).runs for flag in (False, True))
    assert backends == {("inductor", False), (learner.backend, True)}
    assert len(eager[1].depth["spread"]) == 2
    for ours, theirs in zip(eager, compiled, strict=True):
        assert ours.losses == pytest.approx(theirs.losses, abs=1e-4)


def test_fine_tuning_a_transformers_model_under_autocast(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    data = [transformers.BatchEncoding({"input_ids": ids, "labels": ids}) for ids in torch.randint(16, (2, 2, 6))]

    def objective(model, batch):
        labels = batch.pop("labels")
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch, labels=labels, use_cache=False).loss

    build = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path)
    plain, mixed = run(
        build=build, loss=objective, training=data, validation=data, evaluations=1, kernels="reference"
    ).runs
    assert mixed.losses[0] == pytest.approx(plain.losses[0], abs=0.01) and mixed.loss < mixed.losses[0] - 0.05
    assert len(mixed.depth["spread"]) == 2 and all("labels" in batch for batch in data)


def test_a_batch_of_any_shape_is_copied_to_the_device():
    @dataclass(frozen=True)
    class Batch:
        parts: dict
        text: str

    batch = Batch({"pair": (X, [X, 3])}, "words")
    moved = batches.private(batch, torch.device("meta"))
    first, (second, number) = moved.parts["pair"]
    assert first.is_meta and second.is_meta and (number, moved.text) == (3, "words") and batch.parts["pair"][0] is X


def unseeded(counter=itertools.count()):  # noqa: B008
    model = Net()
    nn.init.constant_(model.norm.bias, next(counter))
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"build": Net()}, "such as lambda: model"),
        ({"build": lambda: 3}, "must be an nn.Module"),
        ({"build": lambda: 1 / 0}, r"build\(\) failed: ZeroDivisionError"),
        ({"build": lambda: Net().requires_grad_(False)}, "no parameter to train"),
        ({"build": lambda: Net().to("meta")}, "meta device"),
        ({"build": lambda: mhc_compile.prepare(Net(), (X,))}, "has mixers"),
        ({"build": lambda: nn.Linear(8, 8)}, "no residual add"),
        ({"build": unseeded, "variants": WIDE}, "other weights each time"),
        ({"loss": lambda model, batch: model(batch[0])}, r"not a tensor of shape \[4, 8\]"),
        ({"loss": lambda model, batch: loss(model, batch).item()}, "not a float"),
        ({"loss": lambda model, batch: loss(model, batch).detach()}, "training step of plain failed"),
        ({"loss": lambda model, batch: loss(model, batch) / 0}, "not finite before any training"),
        ({"loss": lambda model, batch: loss(model.forward, batch)}, "never calls model"),
        ({"loss": lambda model, batch: loss(model.eval(), batch["x"])}, "first validation batch: TypeError"),
        ({"training": iter(BATCHES)}, "only once"),
        ({"training": []}, "training has no batches"),
        ({"training": loader().dataset}, "not 'TensorDataset'"),
        ({"validation": X}, "list or a DataLoader"),
        ({"validation": [*BATCHES, (X[:, :3], X)]}, "validation of plain failed"),
        ({"steps": 0}, "steps must be"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"learning_rate": float("nan")}, "positive"),
        ({"mixer_scale": -1}, "mixer_scale must be"),
        ({"lr": 0.1}, "'learning_rate'"),
        ({"step": 5}, "'steps'"),
        ({"strems": 2}, "'streams'"),
        ({"mode": "max-autotune"}, "without compile=True"),
        ({"variants": ["sinkhorn"]}, "dict of options"),
        ({"variants": {"plain": {}}}, "at least one besides"),
        ({"variants": {"../up": {}}}, "name must be"),
        ({"variants": {"long": {"steps": 9}}}, "same for all variants"),
        ({"variants": {"plain": {"streams": 2}, "mhc": {}}}, "has no mixers"),
        ({"optimizer": torch.optim.SGD(Net().parameters())}, "function from parameters"),
        ({"optimizer": lambda parameters: torch.optim.SGD(Net().parameters())}, "parameters that it is given"),
        ({"schedule": lambda optimizer: None}, r"schedule\(step, steps\)"),
        ({"schedule": lambda step, steps: 1 - step / 6, "equal_time": True}, r"schedule\(7, 12\)"),
        ({"device": "abacus"}, "Cannot train on the device"),
    ],
)
def test_bad_input_fails_before_training_and_writes_nothing(changes, message, tmp_path):
    with pytest.raises(MHCError, match=message):
        run(out=tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


def test_a_loss_that_would_bypass_the_compiled_model_is_refused():
    class Module(Net):
        def training_step(self, batch):
            return loss(self, batch)

    with pytest.raises(MHCError, match="not through another method"):
        run(build=Module, loss=lambda model, batch: model.training_step(batch), compile=True)
