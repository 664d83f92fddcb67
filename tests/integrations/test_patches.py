"""What we replace in other libraries: all of it is there and listed, and a library is patched wholly or not at all."""

import importlib
import re
import subprocess
import sys
import types

import pytest

from mhc_compile import MHCError, integrations
from mhc_compile.integrations import patching
from tests import ROOT, format2
from tests.integrations.toys import llama, output, stack, trained
from tests.oracles.by_hand import assert_same

PAGE = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("saving.md", "internals.md"))
INSTALLED = [item for item in integrations.LIBRARIES if importlib.util.find_spec(item.name.partition(".")[0])]


def library(name):
    return next(item for item in integrations.LIBRARIES if item.name == name)


def is_ours(value):
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    return code is not None and code.co_filename.startswith(str(ROOT / "mhc_compile"))


@pytest.mark.parametrize("adapted", INSTALLED, ids=lambda item: item.name)
def test_every_target_is_there(adapted):
    package = importlib.import_module(adapted.name.partition(".")[0])
    is_oldest = f'"{package.__name__}=={package.__version__}"' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    for target in {**adapted.patches, **({} if is_oldest else adapted.newer)}:
        module, _, path = target.partition(":")
        found = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
        assert is_ours(found), target
    assert adapted.fault is None


def replaced_functions():
    import torch

    torch.compile(lambda x: x, backend="eager")(torch.zeros(1))  # Dynamo wraps Module.__setstate__ too
    torch.compile(trained(stack()), backend="mhc")
    torch.load(format2.pickle_path(2, "prepared"), weights_only=False)
    for adapted in INSTALLED:
        for name in adapted.modules():
            importlib.import_module(name)
    replaced = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("mhc_compile", "tests", "benchmarks") and type(module) is types.ModuleType:
            classes = [
                item for item in vars(module).values() if issubclass(type(item), type) and item.__module__ == name
            ]
            for owner in (module, *classes):
                for key, value in vars(owner).items():
                    if type(value) in (types.FunctionType, staticmethod, classmethod) and is_ours(value):
                        replaced[id(value)] = key if owner is module else f"{owner.__name__}.{key}"
    return set(replaced.values())


def test_the_docs_list_every_replaced_function():
    """In a new process, since other tests replace functions too."""
    code = f"from {__name__} import replaced_functions; print(*replaced_functions())"
    replaced = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    section = PAGE.partition("## What the import patches")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| [^|]*\| (`.*?) \|", section, re.M)
    listed = [name for row in rows for name in re.findall(r"`(.*?)`", row)]
    targets = [[*item.patches, *item.newer] for item in integrations.LIBRARIES]
    assert set(listed) == {*replaced.stdout.split(), *(name.partition(":")[2] for names in targets for name in names)}
    assert len(listed) <= 45


def test_the_docs_give_each_range():
    for adapted in integrations.LIBRARIES:
        assert re.search(rf"^\| `{adapted.name}`.*\| {adapted.oldest} to below {adapted.below} \|", PAGE, re.M | re.I)


@pytest.mark.parametrize("fault", ["is release 4.57.6", "lacks a function"])
def test_an_unfit_transformers_refuses_mixers_and_serves_plain_models(fault, tmp_path, monkeypatch):
    (model := trained(llama())).save_pretrained(tmp_path / "mixed")
    monkeypatch.setattr(library("transformers"), "missing", fault)
    for attempt in (model.save_pretrained, lambda _: type(model).from_pretrained(tmp_path / "mixed")):
        with pytest.raises(MHCError, match=rf"transformers {fault}.*transformers>=5\.6"):
            attempt(tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    llama().save_pretrained(tmp_path / "plain")
    assert_same(output(type(model).from_pretrained(tmp_path / "plain")), output(llama()))


SOURCES = {
    "fits": ("1.2.0", "def save(model, folder): ...\ndef load(model, state): ...", None),
    "old": ("0.9.9", "def save(model, folder): ...\ndef load(model, state): ...", "is release 0.9.9"),
    "new": ("2.0.0rc1", "def save(model, folder): ...\ndef load(model, state): ...", "is release 2.0.0rc1"),
    "no_function": ("1.2.0", "def save(model, folder): ...", r"lacks toy\.io\.load"),
    "no_argument": ("1.2.0", "def save(model, folder): ...\ndef load(model, weights): ...", r"lacks toy\.io\.load"),
}


@pytest.mark.parametrize("release", SOURCES)
def test_wholly_or_not_at_all(release, tmp_path, monkeypatch, request):
    version, source, fault = SOURCES[release]
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "__init__.py").write_text(f"from toy.io import save\n__version__ = {version!r}")
    (tmp_path / "toy" / "io.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("toy", "toy.io")])
    patches = {"toy.io:save": lambda call, folder: f"patched {folder}", "toy.io:load": lambda call, state: None}
    patching.install([patching.Library("toy", "1.0", "2", patches)])
    toy = importlib.import_module("toy")
    assert toy.save(stack(), folder="a") == (None if fault else "patched a")
    if fault:
        with pytest.raises(MHCError, match=fault):
            toy.save(trained(stack()), "a")


def test_a_program_may_have_modules_of_the_same_names(tmp_path):
    for name in ("peft", "accelerate", "deepspeed"):
        (tmp_path / f"{name}.py").write_text("rank = 8\n")
    code = "import peft, mhc_compile, accelerate, deepspeed; assert peft.rank == accelerate.rank"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
