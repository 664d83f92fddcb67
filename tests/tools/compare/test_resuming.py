"""A comparison that is stopped goes on to the same result, and never takes another's runs for its own."""

import json

import pytest
import torch

from mhc_compile import MHCError
from mhc_compile.tools.compare import study
from mhc_compile.tools.compare.learner import Learner
from tests.tools.compare.case import BATCHES, WIDE, Net, loader, loss, run

pytestmark = pytest.mark.usefixtures("no_plots")
SLOWER = {"slower": {"streams": 1, "learning_rate": 0.01}}


@pytest.fixture
def attempt(monkeypatch, tmp_path):
    """Run until Ctrl-C strikes after the update of (variant, seed, length, step). Return the result and the steps."""
    step = Learner.step

    def attempt(stop=None, **changes):
        taken = []

        def watched(self, batch):
            value = step(self, batch)
            taken.append((self.run.variant, self.run.seed, self.run.length, len(self.times)))
            if taken[-1] == stop:
                raise KeyboardInterrupt
            return value

        monkeypatch.setattr(Learner, "step", watched)
        if stop is None:
            return run(out=tmp_path, **changes), taken[2:]  # after the rehearsal's
        with pytest.raises(KeyboardInterrupt):
            run(out=tmp_path, **changes)
        return json.loads((tmp_path / "results.json").read_text()), taken[2:]

    return attempt


def curves(result):
    return [(item.variant, item.seed, item.losses, item.figures) for item in (*result.runs, *result.reruns)]


def test_resuming_within_a_run_gives_the_same_numbers(attempt, tmp_path):
    whole = run(training=loader())
    record, _ = attempt(("mhc", 0, 6, 5), training=loader())
    assert [item["steps"] for item in record["training"]] == [[0, 3], [0, 3]] and "not finished" in record["verdict"]
    result, taken = attempt(training=loader())
    assert sorted(item[3] for item in taken) == [4, 4, 5, 5, 6, 6] and curves(result) == curves(whole)
    assert not (tmp_path / "resume.pt").exists() and "not finished" not in (tmp_path / "table.md").read_text()


def test_resuming_between_evaluations_and_adding_seeds(attempt, monkeypatch):
    monkeypatch.setattr(study, "SAVE_SECONDS", 0)
    monkeypatch.setattr(study, "SAVE_SHARE", float("inf"))
    settings = {"variants": SLOWER, "equal_time": True}
    whole = run(seeds=3, **settings)
    record, _ = attempt(("plain", 1, 12, 9), seeds=2, **settings)
    assert len(record["runs"]) == 4 and record["outcomes"]["slower"]["equal_time"] is None
    assert attempt(seeds=2, **settings)[1] == [("plain", 1, 12, step) for step in (9, 10, 11, 12)]
    assert attempt(seeds=2, **settings)[1] == []
    result, taken = attempt(seeds=3, **settings)
    assert {item[1] for item in taken} == {2} and curves(result) == curves(whole)


def test_an_unfinished_comparison_is_kept_from_any_other(attempt, tmp_path):
    attempt(("wide", 0, 6, 5), variants=WIDE)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for changes, cause in [
        ({"steps": 7}, "steps"),
        ({"seeds": [1]}, "seeds"),
        ({"learning_rate": 0.1}, "variants"),
        ({"build": lambda: Net(4)}, "initial weights"),
        ({"loss": lambda model, batch: 2 * loss(model, batch)}, "loss or validation data"),
        ({"validation": BATCHES[:2]}, "loss or validation data"),
        ({"training": [*BATCHES[:3], BATCHES[0]]}, "training data"),
        ({"optimizer": torch.optim.SGD}, "optimizer"),
        ({"schedule": lambda step, steps: 1.0}, "schedule"),
    ]:
        with pytest.raises(MHCError, match=f"differs from this one in: .*{cause}"):
            attempt(variants=WIDE, **changes)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}

    (tmp_path / "resume.pt").write_bytes(before[tmp_path / "resume.pt"][:100])
    with pytest.raises(MHCError, match=r"Cannot resume from .* Delete it"):
        attempt(variants=WIDE)


def test_a_late_change_in_a_loader_is_another_comparison(attempt):
    def data(last):
        return lambda seed: iter([*BATCHES * 3, last])

    first = attempt(variants=WIDE, steps=13, training=data(BATCHES[0]))[0]
    assert attempt(variants=WIDE, steps=13, training=data(BATCHES[0]))[1] == []
    assert curves(attempt(variants=WIDE, steps=13, training=data(BATCHES[1]))[0]) != curves(first)


def test_other_results_are_moved_aside(attempt, tmp_path):
    (tmp_path / "results.json").write_text('{"runs": 3}')
    (tmp_path / "notes.txt").touch()
    first = attempt(variants=WIDE)[0].to_json()
    assert attempt(variants=WIDE, steps=4)[0].runs[0].steps == [0, 2, 4]
    assert (tmp_path / "earlier-1" / "results.json").read_text() == '{"runs": 3}'
    assert (tmp_path / "earlier-2" / "results.json").read_text() == first and (tmp_path / "notes.txt").exists()
    with pytest.raises(MHCError, match="Cannot use the folder"):
        run(variants=WIDE, out=tmp_path / "notes.txt")
