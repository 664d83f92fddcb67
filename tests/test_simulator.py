"""Where the simulator cannot run, the GPU tests skip with the reason, and CI can refuse that."""

import subprocess
import sys

import pytest

import simulator
from tests import ROOT


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(cuda):
        (tmp_path / "version.py").write_text(f"__version__, cuda = '9.9', {cuda!r}")
        monkeypatch.setattr(simulator, "_folders", lambda package: [tmp_path])
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    return install


@pytest.mark.parametrize(("cuda", "reason"), [(None, "CUDA 13 build"), ("12.8", "CUDA 13 build"), ("13.0", "header")])
def test_the_reason_is_named(installed, cuda, reason):
    installed(cuda)
    with pytest.raises(simulator.Unavailable, match=reason):
        simulator._headers()


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--fail-if-all-skip"], 1)])
def test_skipping_everything(flags, status, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): raise AssertionError")
    command = [sys.executable, "-m", "pytest", "-p", "simulator.plugin", "-rs", *flags, tmp_path]
    bare = {"PATH": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=ROOT, env=bare, capture_output=True, text=True)
    assert done.returncode == status and "the simulator " in done.stdout
