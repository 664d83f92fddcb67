import logging
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from mhc_compile import decisions
from mhc_compile.tools.report import explain
from tests import ROOT
from tests.models import Net, compiled, inputs

SCRIPT = """
from mhc_compile.compat import inductor
from tests.models import Net, compiled, inputs

inductor.compile_graph = lambda module, *rest: module.forward
compiled(Net(2), exclude="blocks.1", kernels="reference")(inputs())
"""


def test_the_environment_switches_on_logs_and_tlparse_artifacts(tmp_path):
    environment = {**os.environ, "TORCH_LOGS": "+mhc_compile", "TORCH_TRACE": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    trace = "".join(path.read_text() for path in tmp_path.iterdir())
    assert '"name": "mhc_decisions"' in trace and '"name": "mhc_rewritten_graph"' in trace

    report = explain(Net(2), inputs(), exclude="blocks.1", kernels="reference")
    expected = [f"mixer {site.mixer}, at {site.source}" for site in report.sites]
    expected += [f"skipped in blocks.1, because {add.reason}, at {add.source}" for add in report.skipped]
    assert len(expected) == 4
    for text in (*expected, "recompute segment 0", "reference kernels", "mhc.write_read"):
        assert text in run.stderr and text in trace


def test_nothing_is_gathered_while_nobody_listens(monkeypatch):
    monkeypatch.setattr(decisions, "Ledger", None)
    assert compiled(Net(1), kernels="reference")(inputs()).shape == (2, 7, 3)


@pytest.mark.inductor
def test_decisions_are_logged_when_inductors_cache_hits(monkeypatch):
    logged = []
    monkeypatch.setattr(decisions, "_is_asked_for", lambda level: level >= logging.INFO)
    monkeypatch.setattr(decisions.logger, "info", lambda template, text: logged.append(text))
    for _ in range(2):
        torch.compiler.reset()
        hits, layer = counters["inductor"]["fxgraph_cache_hit"], torch.nn.Linear(5, 5)
        with torch.no_grad():
            compiled(lambda x, layer=layer: x + layer(x))(inputs())
    assert counters["inductor"]["fxgraph_cache_hit"] > hits
    assert len(logged) == 2 and logged[0] == logged[1] and logged[0].startswith("1 site,")
