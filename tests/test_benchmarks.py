import json
import math
import sys
from types import SimpleNamespace

import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

from benchmarks import contestants, gpu, models, peers, rows, traffic
from benchmarks.__main__ import main
from benchmarks.records import Figure, median
from benchmarks.setting import Setting
from mhc_compile import named_parameters, prepare
from mhc_compile.tools.measure.copies import twin
from tests.oracles.by_hand import assert_same, chains, randomise
from tests.tools.test_measure import measure_quickly

CPU = torch.device("cpu")


class Uncompiled(Setting):
    def compile(self, function, mhc=False, **options):
        return function


@pytest.fixture
def command(monkeypatch, tmp_path):
    measure_quickly(monkeypatch)
    app = typer.Typer()
    app.command()(main)
    return lambda *arguments: CliRunner().invoke(app, [*arguments, "--device", "cpu", "--output", str(tmp_path)])


def test_the_hand_written_connection_computes_our_function():
    stack, x = models.Stack(8, (nn.Linear(8, 8) for _ in range(3))), torch.randn(1, 5, 8)
    ours, theirs = randomise(prepare(twin(stack), x)), peers.Wired(stack, peers.BY_HAND, Uncompiled(CPU))
    for (_, source), target in zip(named_parameters(ours), theirs.connections.parameters(), strict=True):
        target.data = source.data
    assert_same(theirs(x), ours(x))


def test_the_stack_of_a_gpt_is_that_gpt():
    model, tokens = models.gpt(2, 16, 8), torch.randint(256, (2, 8))
    assert_same(models.as_stack(model)(tokens), model(tokens))


def test_every_stub_is_a_site():
    assert chains(contestants.connection(Setting(CPU), 3, 4, 8).prepared()) == (3,)


def test_a_comparison_with_an_absent_peer(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "hyper_connections", None)
    done = command("--toy", "width-256")
    assert done.exit_code == 0, done.output
    record = json.loads((tmp_path / "width-256.json").read_text())
    assert {contestants.PLAIN, contestants.OURS, contestants.EAGER, peers.BY_HAND} <= record["contestants"].keys()
    assert None not in record["contestants"][contestants.OURS].values()
    assert "hyper-connections was skipped" in done.stdout and "Liger-Kernel was skipped" in done.stdout
    assert (tmp_path / "connection.png").stat().st_size and "forward ms" in command("--show").stdout


def test_recompute_saves_measured_memory(command, tmp_path):
    assert "≤ 1.5C" in command("--toy", "memory").stdout
    saved, _, saved_without_recompute, _ = json.loads((tmp_path / "memory.json").read_text())["figures"]
    assert 0 < saved["value"] < saved_without_recompute["value"]


def test_a_failed_row_does_not_stop_the_next(command, monkeypatch, tmp_path):
    monkeypatch.setitem(rows.ROWS, "compile", rows.Row(lambda setting: 1 / 0, "targets"))
    done = command("--toy", "compile", "gpu-llama-4096")
    assert done.exit_code == 1 and "These failed: compile" in done.output
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-llama-4096.json"]


@pytest.mark.parametrize("name", ["nothing", "gpu-connection"])
def test_refused_names(command, name):
    assert command(name).exit_code == 2


def test_groups_hold_the_rows_for_the_device():
    assert not any(name.startswith("gpu") for name in rows.select([], Setting(CPU)))
    on_gpu = rows.select(["compile", "targets"], Setting(torch.device("cuda")))
    anywhere = ["spelled", "layer", "mixings", "memory", "memory-blocks", "compile-plain-path"]
    assert on_gpu == ["compile", *gpu.GPU_ROWS, *anywhere]


def test_traffic_counts_bytes_and_operations():
    def launch(name, **shapes):
        return (
            name,
            "",
            [SimpleNamespace(name=key, shape=shape, bytes=math.prod(shape)) for key, shape in shapes.items()],
        )

    counts = traffic.count(
        [
            launch("addmm", bias=(7,), left=(3, 5), right=(5, 7), out=(3, 7)),
            launch("_scaled_dot_product_flash_attention", query=(2, 3, 10, 4)),
            launch("triton_poi_fused_attention_0", in_ptr0=(10,), in_out_ptr0=(100,)),
            launch("read", streams=(1000,), out=(250,)),
            launch("read", streams=(1000,), gates=(20,)),
        ]
    )
    assert counts == {"products": 210, "attention": 4800, "Inductor": 210, "ours": 1270}


def test_a_visit_to_a_gpu_starts_with_what_most_people_run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    stages = gpu.stages(False, tmp_path)
    assert stages[0].arguments == ["mhc_compile.cli", "check", "--device", "cuda"]
    assert stages[1].arguments[-1] == "gpu-gpt2"
    assert all(stage.environment for stage in stages if "--tune" in stage.arguments)


def test_the_median_of_several_processes(command, tmp_path):
    assert command("--toy", "cpu-floor", "--processes", "2").exit_code == 0
    assert json.loads((tmp_path / "cpu-floor.json").read_text())["processes"] == 2
    records = [{"name": "row", "figures": [{"value": value}]} for value in (3.0, 9.0, 4.0)]
    assert median(records) == records[2]


def test_verdicts():
    figures = Figure("", 3, "×", at_least=2.8), Figure("", 7, "%", at_most=6.7), Figure("", 1, " s")
    assert [figure.met for figure in figures] == [True, False, None]


def test_the_gpu_command_stops_a_late_stage():
    assert gpu.run(gpu.Stage("", ["timeit", "-n", "1", "import time; time.sleep(60)"], 1), 0.1) == gpu.LATE
    assert gpu.run(gpu.Stage("", ["timeit", "-n", "1", "1 / 0"], 1), 60) == gpu.FAILED
    assert gpu.run(gpu.Stage("", ["timeit", "-n", "1", "pass"], 1), 60) == gpu.PASSED
