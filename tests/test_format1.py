"""Checkpoints of the first release stay the same function."""

import peft
import pytest
import safetensors.torch
import torch
import transformers

import mhc_compile
from tests import format1
from tests.by_hand import assert_same
from tests.format1 import FOLDER, TOYS

NAMES = [*TOYS, "bert", "adapter"]
RESULTS = safetensors.torch.load_file(FOLDER / "results.safetensors")
pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected")


def loaded(name):
    if name in TOYS:
        return mhc_compile.load(TOYS[name][0](), FOLDER / f"{name}.safetensors").eval()
    return format1.bert() if name == "bert" else format1.adapted()


def saved_again(name, folder):
    if name in TOYS:
        mhc_compile.save(loaded(name), folder / "again")
        return mhc_compile.load(TOYS[name][0](), folder / "again").eval()
    loaded(name).save_pretrained(folder)
    if name == "bert":
        return transformers.BertModel.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(format1.llama(), folder)


def assert_as_stored(name, run):
    expected = {key: RESULTS[f"{name}.{key}"] for key in ("output", "gradient")}
    assert_same(format1.outcome(name, run, RESULTS[f"{name}.input"]), expected)


@pytest.mark.parametrize("name", NAMES)
def test_eager(name):
    assert_as_stored(name, loaded(name))


@pytest.mark.parametrize("name", NAMES)
def test_compiled(name):
    assert_as_stored(name, torch.compile(loaded(name), backend="mhc"))


@pytest.mark.parametrize("name", NAMES)
def test_saved_again(name, tmp_path):
    assert_as_stored(name, saved_again(name, tmp_path))
