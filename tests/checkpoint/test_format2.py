"""Checkpoints of format 2, and whole models that either release pickled, stay the same function."""

import io
import pickle
import re
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import mhc_compile
from tests import ROOT, format2
from tests.format2 import PICKLES, PRETRAINED, TOYS
from tests.oracles.by_hand import assert_same

CHECKPOINTS = [(name, None) for name in (*TOYS, *PRETRAINED)]
PICKLED = [(name, version) for version, names in PICKLES.items() for name in names]
pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected", 'ignore:backend="mhc" found no residual')


def each(fixtures):
    names = [name if version is None else f"pickle{version}_{name}" for name, version in fixtures]
    return pytest.mark.parametrize(("name", "version"), fixtures, ids=names)


def loaded(name, version):
    if version is not None:
        return torch.load(format2.pickle_path(version, name), weights_only=False)
    if name in TOYS:
        return format2.toy(name)
    return format2.gpt2() if name == "gpt2" else format2.adapted()


def assert_as_stored(name, version, run):
    for x, expected in format2.stored(name, version):
        assert_same(format2.outcome(name, run, x), expected)


@each(CHECKPOINTS + PICKLED)
def test_eager(name, version):
    assert_as_stored(name, version, loaded(name, version))


@each(CHECKPOINTS + PICKLED)
def test_without_gradients(name, version):
    model = loaded(name, version)
    for x, expected in format2.stored(name, version):
        with torch.no_grad():
            assert_same(format2.output(name, model, x), expected["output"])


@each(CHECKPOINTS + PICKLED)
def test_compiled(name, version):
    assert_as_stored(name, version, torch.compile(loaded(name, version), backend="mhc"))


@each(CHECKPOINTS)
def test_saved_again(name, version, tmp_path):
    model = loaded(name, version)
    if name in TOYS:
        mhc_compile.save(model, tmp_path / "again")
        again = mhc_compile.load(TOYS[name][0](), tmp_path / "again").eval()
    elif name == "gpt2":
        model.save_pretrained(tmp_path)
        again = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    else:
        model.save_pretrained(tmp_path)
        again = peft.PeftModel.from_pretrained(format2.llama(), tmp_path)
    assert_as_stored(name, version, again)


@each(CHECKPOINTS + PICKLED)
def test_pickled_again(name, version):
    torch.save(loaded(name, version), file := io.BytesIO())
    assert_as_stored(name, version, torch.load(io.BytesIO(file.getvalue()), weights_only=False))


@each([("called", 1), ("called", 2), ("disabled", 2)])
def test_a_pickle_gives_a_checkpoint(name, version):
    assert_as_stored(name, version, mhc_compile.load(format2.Net(), loaded(name, version).state_dict()))


@pytest.mark.skipif(not torch.__version__.startswith(format2.PICKLED_BY), reason="the pickle holds Dynamo's internals")
@pytest.mark.parametrize("version", PICKLES)
def test_a_pickle_of_what_compile_returns(version):
    assert_as_stored("optimized", version, loaded("optimized", version))


@each(CHECKPOINTS[: len(TOYS)])
def test_the_mixers_matter(name, version):
    plain = mhc_compile.remove(loaded(name, version))
    for x, expected in format2.stored(name):
        assert (plain(x) - expected["output"]).abs().max() > 1e-2


@pytest.mark.parametrize("version", PICKLES)
def test_a_pickled_method_that_spells_the_sites_again(version):
    model = loaded("methods", version)
    assert_as_stored("methods", version, lambda x: model.head(model.blocks[1].decode(model.blocks[0](model.stem(x)))))


@pytest.mark.parametrize("name", ["unswitched", "parked", "two_sets"])
def test_pickled_adapters_keep_their_mixers(name):
    stored = torch.load(format2.pickle_path(2, "adapters"))
    if stored["peft"].split(".")[:2] != peft.__version__.split(".")[:2]:
        pytest.skip("the pickle holds PEFT's internals")
    model = torch.load(io.BytesIO(stored["models"][name]), weights_only=False)
    again = pickle.dumps(model)
    for each in (model, pickle.loads(again)):
        assert_same(format2.switched(each, stored["x"]), stored["outputs"][name])
    assert set(re.findall(rb"mhc_compile[.\w]*", again)) <= {b"mhc_compile.pickling", b"mhc_compile.entry"}


# Each pickle gets a fork, so that torch is imported once.
FIRST_TO_IMPORT = """
import multiprocessing, sys
import torch, torch._dynamo
from tests import format2

def check(name, version):
    assert "mhc_compile" not in sys.modules
    model = torch.load(format2.pickle_path(version, name), weights_only=False)
    for x, expected in format2.stored(name, version):
        torch.testing.assert_close(format2.outcome(name, model, x), expected, rtol=1e-4, atol=1e-4)

version, failed = int(sys.argv[1]), []
for name in format2.PICKLES[version]:
    process = multiprocessing.get_context("fork").Process(target=check, args=(name, version), name=name)
    process.start()
    process.join()
    failed += [name] * bool(process.exitcode)
sys.exit(" ".join(failed) or 0)
"""


@pytest.mark.parametrize("version", PICKLES)
def test_pickles_open_in_a_process_that_has_not_imported_the_package(version):
    subprocess.run([sys.executable, "-c", FIRST_TO_IMPORT, str(version)], cwd=ROOT, check=True, timeout=600)
