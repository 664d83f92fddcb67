"""``mhc-compile compare``, on the built-in GPT and on a function of the user's."""

import json
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from mhc_compile.cli import app
from mhc_compile.lab import language

TINY = "--layers 1 --width 16 --batch 2 --context 8 --steps 4 --evaluations 2"
SCRIPT = """
from tests.tools.compare import case

def parts(hidden=8):
    def build():
        from beside_train import NAME
        print(NAME)
        return case.Net(hidden)
    return build, case.loss, case.loader(), case.BATCHES

def keywords():
    return case.make(variants=case.WIDE, out="own")

def model():
    return case.Net()
"""


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("train.py").write_text(SCRIPT)
    Path("beside_train.py").write_text("NAME = 'a neighbour'")
    yield lambda line, *more: CliRunner().invoke(app, ["compare", *line.split(), *more], catch_exceptions=False)
    sys.modules.pop("train", None)


def results(folder="comparison"):
    return json.loads(Path(folder, "results.json").read_text())


def test_the_gpt_on_a_text(invoke):
    Path("text [1].txt").write_text("Grüße from a small corpus.\r\n" * 12, encoding="utf-16")
    result = invoke(f"{TINY} --mixing sinkhorn --variant wide:streams=1,width=20 --seeds 2", "text [1].txt")
    assert result.exit_code == 0, result.output
    assert "text [1].txt" in result.stderr and "sinkhorn: At equal steps" in result.stdout
    files = {path.name for path in Path("comparison").iterdir()}
    assert files == {"results.json", "table.md", "loss.png", "gains.png", "mixing-sinkhorn.png"}
    plain, mixed, wide, other_seed, *_ = results()["runs"]
    assert mixed["losses"][0] == pytest.approx(plain["losses"][0], abs=1e-5) != other_seed["losses"][0]
    assert mixed["steps"] == [0, 2, 4] and 0 == mixed["seconds"][0] < mixed["seconds"][1] < mixed["seconds"][2]
    assert mixed["losses"][-1] < mixed["losses"][0] and wide["parameters"] > plain["parameters"] and not wide["figures"]
    assert results()["outcomes"]["sinkhorn"]["equal_time"]["low"] is not None


def test_without_matplotlib_the_numbers_are_still_written(invoke, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = invoke(f"{TINY} --mixing identity --seeds 1 --no-equal-time")
    assert result.exit_code == 0, result.output
    assert "standard library" in result.output and "pip install matplotlib" in result.output
    assert "identity" in Path("comparison/table.md").read_text(encoding="utf-8") and not results()["reruns"]


@pytest.mark.usefixtures("no_plots")
def test_a_function_gives_the_arguments_and_flags_override_it(invoke):
    result = invoke("train.py:parts --set hidden=1 --steps 2 --seeds 1 --no-equal-time --streams 2")
    assert result.exit_code == 0 and "a neighbour" not in result.stdout, result.output
    assert [(run["variant"], run["parameters"]) for run in results()["runs"]] == [("plain", 98), ("mhc", 98 + 3 * 139)]

    assert invoke("train.py:keywords --steps 3 --variant plain:learning_rate=1e-1").exit_code == 0
    settings = results("own")["settings"]
    assert (settings["steps"], settings["evaluations"]) == (3, 2)
    assert {name: own["learning_rate"] for name, own in settings["variants"].items()} == {"plain": 0.1, "wide": 0.02}


@pytest.mark.parametrize("size", [90, 91, 250])
def test_validation_never_sees_the_training_text(size):
    training, validation = language.split(torch.arange(size).byte(), language.Sizes(batch=2, context=8))
    seen = torch.cat([part.flatten() for data in validation for part in data])
    last = max(targets.max() for _, (_, targets) in zip(range(1000), training(0), strict=False))
    assert (seen.min(), seen.max()) == (last + 1, size - 1)
    assert all(torch.equal(inputs + 1, targets) for inputs, targets in validation)


@pytest.mark.parametrize(
    ("size", "line", "message"),
    [
        (90, "missing", "Cannot read the text file"),
        (0, "text", "is empty"),
        (89, "text --context 8", "has 89 bytes, and a context of 8 needs 90"),
        (900, "text --mixing sinkorn", "must be one of 'sinkhorn'"),
        (900, "text --streams 6", "at most 5"),
        (900, "text --width 18", "multiple of the 4"),
        (900, "text --learning-rate 0", "positive"),
        (900, "text --device abacus", "Cannot train on the device"),
        (900, "text --variant streams=2", "NAME:KEY=VALUE"),
        (900, "text --variant wide:width=big", "width must be a whole number"),
        (900, "text --mixing identity --variant identity:streams=2", "Two variants"),
        (900, "text --set depth=2", "function of yours"),
        (0, "other.py:make", "no file other.py"),
        (0, "train.py:make", "no function 'make'"),
        (0, "train.py:model", "must return (build, loss, training, validation)"),
        (0, "train.py:parts --set depth=2", "unexpected keyword argument 'depth'"),
        (0, "train.py:parts --layers 2", "for the built-in GPT"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(size, line, message, invoke):
    Path("text").write_bytes(b"x" * size)
    result = invoke(line)
    assert result.exit_code == 1 and message in result.output
    assert not Path("comparison").exists()
