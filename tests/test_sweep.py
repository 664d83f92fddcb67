"""The sweep passes sound models, and sees a planted fault."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import mhc_compile

pytest.importorskip("transformers")
pytest.importorskip("timm")

from sweep.__main__ import app

Sweep = Callable[..., tuple[int, list[dict[str, Any]]]]


@pytest.fixture
def sweep(tmp_path: Path) -> Sweep:
    def run(*arguments: str) -> tuple[int, list[dict[str, Any]]]:
        out = tmp_path / "sweep.jsonl"
        outcome = CliRunner().invoke(app, [*arguments, "--out", str(out)], catch_exceptions=False)
        return outcome.exit_code, [json.loads(line) for line in out.read_text().splitlines()]

    return run


def test_sound_models_pass_every_check(sweep: Sweep) -> None:
    code, results = sweep("llama", "whisper", "timm/mlp_mixer")
    assert [(result["verdict"], result["left_out"]) for result in results] == [("ok", {})] * 3
    checks = {"fresh mixers", "modes", "split batch", "cached decoding", "reload", "checkpointing"}
    assert [checks - result["errors"].keys() for result in results] == [set(), set(), {"cached decoding"}]
    assert code == 0


def test_one_mixer_lost_in_a_reload_is_wrong(sweep: Sweep, monkeypatch: pytest.MonkeyPatch) -> None:
    load = mhc_compile.load

    def forgetful(model: nn.Module, checkpoint: Path) -> None:
        load(model, checkpoint)
        weights = [value for name, value in mhc_compile.named_parameters(model) if name.endswith("weight")]
        torch.nn.init.zeros_(weights[2])

    monkeypatch.setattr(mhc_compile, "load", forgetful)
    code, [result] = sweep("llama")
    assert (code, result["verdict"]) == (1, "wrong")
    assert [finding.split(":")[0] for finding in result["findings"]] == ["reload"]


def test_a_refusal_fails_the_sweep(sweep: Sweep, monkeypatch: pytest.MonkeyPatch) -> None:
    def refuse(*args: object) -> None:
        raise mhc_compile.MHCError("planted")

    monkeypatch.setattr(mhc_compile, "save", refuse)
    code, [result] = sweep("llama")
    assert (code, result["verdict"]) == (1, "refused")
