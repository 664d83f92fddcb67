"""Building the C++ kernels: other vector widths, the cache, and what a user sees when a build fails."""

import multiprocessing
import platform
import shlex
import shutil
import sys

import pytest
import torch

from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError
from mhc_compile.kernels import cpp
from mhc_compile.kernels.cpp import build, library
from tests.kernels.contract import check_chain


@pytest.fixture(autouse=True)
def forget_loaded_builds():
    def forget():
        library.load.cache_clear()
        cpp._form.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def fake_compiler(tmp_path, monkeypatch):
    def install(compiling, version="1"):
        script = tmp_path / "fake c++"
        script.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo {version} && exit\nfor out; do :; done\n{compiling}\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    return install


def test_plain_128_bit_vectors(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    check_chain("cpp", tokens=(37,), width=63, sites=3, dtype=torch.bfloat16)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_the_source_compiles_for_avx512():
    assert build.build(build.flags(Rule(), torch.float32, torch.bfloat16, "AVX512")).exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")  # a fork spares each child the import of torch
def test_two_processes_build_at_once(cache):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=cpp.require, args=(Rule(2, "identity"), torch.float32)) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert [path.suffix for path in cache.iterdir()] == [".so", ".so"]  # the kernels, and their gate code


def test_a_build_is_reused_until_its_flags_compiler_or_source_change(cache, fake_compiler, tmp_path, monkeypatch):
    sources = shutil.copytree(build.SOURCES, tmp_path / "sources")
    monkeypatch.setattr(build, "SOURCES", sources)
    fake_compiler('touch "$out"')
    first = build.build(["-O2"])
    fake_compiler("exit 1")
    assert build.build(["-O2"]) == first

    fake_compiler('touch "$out"')
    other_flags = build.build(["-O2", "-mavx2"])
    fake_compiler('touch "$out"', version="2")
    other_compiler = build.build(["-O2"])
    (sources / "rule.h").write_text("")
    assert len({first, other_flags, other_compiler, build.build(["-O2"])}) == 4


@pytest.mark.parametrize("damaged", [b"", b"who", b"WHOLE"])
def test_a_damaged_library_is_built_again(damaged, cache, fake_compiler):
    fake_compiler('printf whole > "$out"')
    build.build(["-O2"]).write_bytes(damaged)
    assert build.build(["-O2"]).read_bytes() == b"whole"
    assert len(list(cache.iterdir())) == 1


def test_cxx_may_hold_arguments(monkeypatch):
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "g++"]))
    assert build.compiler() == [sys.executable, "g++"]


def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(MHCError, match=r'neither g\+\+ nor clang\+\+.*kernels="reference"'):
        cpp.require(Rule(), torch.float32)
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(MHCError, match=r'absent\+\+.*not found.*kernels="reference"'):
        check_chain("cpp")


def test_a_failed_build_quotes_the_compiler_and_leaves_nothing(cache, fake_compiler):
    fake_compiler('touch "$out"; echo "out of ink" >&2; exit 1')
    with pytest.raises(MHCError, match=r'(?s)kernels="reference".*out of ink'):
        cpp.require(Rule(), torch.float32)
    assert not list(cache.iterdir())


def test_a_library_that_does_not_load(cache, fake_compiler):
    fake_compiler('echo junk > "$out"')
    with pytest.raises(MHCError, match=r"cannot be loaded.*a cache.*Delete that file"):
        cpp.require(Rule(), torch.float32)


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file in the folder's place")
    with pytest.raises(MHCError, match="Set MHC_CACHE_DIR to a writable folder"):
        cpp.require(Rule(), torch.float32)


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_the_kernels_find_torchs_pool():
    assert library._pool() is not None
