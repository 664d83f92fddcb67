"""Each library's own load, in a new process, gives the function that its own save was given."""

import subprocess
import sys

import pytest
import torch

from tests import ROOT
from tests.integrations.routes import NEED_THE_IMPORT, ROUTES
from tests.integrations.toys import output
from tests.oracles.by_hand import assert_same


@pytest.mark.filterwarnings("ignore")
def test_every_route(tmp_path, subtests, monkeypatch):
    """One test, so that one new process serves all routes."""
    expected = {}
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    for name, (save, _) in ROUTES.items():
        (tmp_path / name).mkdir()
        expected[name] = output(save(tmp_path / name))
    subprocess.run([sys.executable, "-m", "tests.integrations.routes", tmp_path], check=True, cwd=ROOT)
    results = torch.load(tmp_path / "results.pt")
    for name in [f"{route}.{load}" for route, (_, loads) in ROUTES.items() for load in loads]:
        with subtests.test(name):
            assert isinstance(results[name], torch.Tensor), results[name]
            assert_same(results[name], expected[name.partition(".")[0]])
    assert_same(results["remote code"], expected["transformers"])
    for name in NEED_THE_IMPORT:
        with subtests.test(f"{name} without the import"):
            assert "import mhc_compile before" in results[f"{name} alone"].splitlines()[-1]
