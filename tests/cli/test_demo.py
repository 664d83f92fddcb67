import json

import pytest
import typer
from typer.testing import CliRunner

from mhc_compile.cli import bench, demo
from tests.tools.test_measure import measure_quickly

FACTORY = """
from tests.models import Net, inputs

def make():
    return Net(depth=1), (inputs(),)
"""


@pytest.fixture
def invoke(monkeypatch):
    measure_quickly(monkeypatch)

    def run(command, *arguments):
        app = typer.Typer()
        app.command()(command)
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


def test_the_demo_explains_trains_and_benchmarks(invoke, monkeypatch):
    for name, value in {"LAYERS": 1, "WIDTH": 32, "CONTEXT": 16}.items():
        monkeypatch.setattr(demo, name, value)
    printed = " ".join(invoke(demo.demo, "--steps", "40").split())
    first, _, last = printed.partition("The loss went from ")[2].split()[:3]
    assert float(last) < float(first) - 0.5
    assert "blocks.0" in printed and "3 of 3 mixers" in printed and "mHC compiled" in printed


def test_bench_takes_a_factory(invoke, tmp_path):
    (tmp_path / "model.py").write_text(FACTORY)
    result = json.loads(invoke(bench.bench, f"{tmp_path}/model.py:make", "--inference", "--json", "--device", "cpu"))
    assert (result["model"], result["tokens"], result["backward"], len(result["variants"])) == ("Net", 14, False, 4)
