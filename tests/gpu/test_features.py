"""The rest of the product, on a GPU."""

import copy
import json

import pytest
import torch
from torch.nn import functional
from typer.testing import CliRunner

import mhc_compile
from mhc_compile import kernels
from mhc_compile.cli import app
from mhc_compile.kernels import checked
from tests.gpu.twins import IDS, X, assert_infers_alike, assert_trains_alike, compiled, on_cpu, pair, two_devices
from tests.models import WIDTH, Net
from tests.oracles.by_hand import assert_same, outcome
from tests.passes.spelled_models import ByHand, from_transformers
from tests.test_layer import wired

HIDDEN = torch.randn(1, 3, WIDTH, generator=torch.Generator().manual_seed(3))


@pytest.fixture
def steps(monkeypatch):
    """The variant of each step that asked for Triton."""
    asked, path = [], checked.Checked.path
    monkeypatch.setattr(checked.Checked, "path", lambda self, variant: asked.append(variant) or path(self, variant))
    return asked


@pytest.mark.parametrize("way", ["eager", pytest.param("Inductor", marks=pytest.mark.inductor)])
def test_the_layer(way, steps):
    twin = wired(depth=2, iterations=2, kernels="reference")
    net = wired(depth=2, iterations=2).cuda()
    net.load_state_dict(twin.state_dict())
    assert_trains_alike(net, net if way == "eager" else torch.compile(net, fullgraph=True), twin, HIDDEN)
    assert steps


def test_spelled_out_mhc(steps):
    twin = ByHand(depth=1)
    net = copy.deepcopy(twin).cuda()
    assert_trains_alike(net, compiled(net), twin)
    assert any(variant.blends for variant in steps)


@pytest.mark.slow
def test_deepseek_v4(steps):
    pytest.importorskip("transformers")
    twin = from_transformers("deepseek_v4")
    twin.set_experts_implementation("eager")
    net = copy.deepcopy(twin).cuda()
    actual = outcome(net, lambda: compiled(net)(IDS.cuda(), use_cache=False).last_hidden_state)
    assert_same(on_cpu(actual), outcome(twin, lambda: twin(IDS, use_cache=False).last_hidden_state), 1e-3)
    assert any(variant.blends for variant in steps)


def test_export():
    net, twin = pair(Net(depth=1))
    program = torch.export.export(net.cuda(), (X.cuda(),))
    assert "mhc." not in program.graph_module.code
    assert_infers_alike(program.module(), twin)


def test_compare(steps):
    def loss(model, batch):
        return functional.mse_loss(model(batch), batch[..., :3])

    def losses(device):
        batches, settings = [X.to(device)], {"steps": 2, "seeds": 1, "evaluations": 1, "equal_time": False}
        result = mhc_compile.compare(
            lambda: Net(depth=1).to(device), loss, batches, batches, learning_rate=0.02, iterations=2, **settings
        )
        return {run.variant: run.loss for run in result.runs}

    actual = losses("cuda")
    assert steps and actual == pytest.approx(losses("cpu"), rel=2e-3)


@pytest.mark.parametrize("last", [0, pytest.param(1, marks=two_devices)])
def test_assigning_a_gpu_checkpoint_to_a_meta_model(last):
    net = pair()[0].cuda()
    net.blocks[1].cuda(last)
    with torch.device("meta"):
        fresh = Net(depth=2)
    fresh.load_state_dict(net.state_dict(), assign=True)
    torch.testing.assert_close(dict(fresh.named_parameters()), dict(net.named_parameters()), rtol=0, atol=0)


def test_timms_average_on_a_device():
    """It does arithmetic on every entry of the state dict."""
    net, twin = pair(Net(depth=1))
    average = pytest.importorskip("timm.utils").ModelEmaV2(net.cuda(), device="cuda")
    average.update(net)
    assert_infers_alike(average.module, twin)


@pytest.fixture
def check(tmp_path, monkeypatch):
    from mhc_compile.tools.check import installation, speed

    monkeypatch.setenv("MHC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(installation, "WRITES", (0, 1))
    monkeypatch.setattr(speed, "SECONDS", 0)
    arguments = ["check", "--json", "--width", str(WIDTH), "--tokens", "2", "--branch-dtype", "float32"]

    def run(*more):
        done = CliRunner().invoke(app, [*arguments, *more], catch_exceptions=False)
        return done.exit_code, json.loads(done.stdout)

    yield run
    kernels.load.cache_clear()


def test_the_check_times_no_tile_unless_asked(check, tmp_path):
    status, found = check()
    assert status == 0 and found["facts"]["kernel path"] == "triton" and found["facts"]["tiles"] == "built in"
    assert len(found["errors"]) == 9 and all(0 < error["size"] < 1e-4 for error in found["errors"])
    assert not (tmp_path / "tiles").exists()


def test_the_check_names_a_broken_kernel(check, monkeypatch):
    from tests.gpu.test_checks import coefficients, nudge, spoil

    spoil(monkeypatch, coefficients.read, "out", nudge)
    status, found = check()
    assert status == 1 and found["facts"]["kernel path"] == "reference" and "wrong results" in found["problems"][0]


def test_later_runs_take_the_tuned_tiles(check, monkeypatch):
    from mhc_compile.kernels.triton import runtime
    from mhc_compile.tools.check import search, speed

    def seconds(calls, device, measured=speed.seconds):
        return {name: times / (1000 if "warps=2" in name else 1) for name, times in measured(calls, device).items()}

    monkeypatch.setattr(search, "CANDIDATES", {"read": [(1, 2048, 2, 1, 1)]})
    monkeypatch.setattr(speed, "seconds", seconds)
    status, found = check("--tune")
    assert status == 0 and [trial["chosen"] for trial in found["tuned"]["trials"]] == [False, True]

    warps, call = set(), runtime.Launch.__call__

    def note(launch, *arguments):
        warps.update([launch.constants["num_warps"]] if launch.kernel.__name__ == "read" else [])
        call(launch, *arguments)

    monkeypatch.setattr(runtime.Launch, "__call__", note)
    kernels.load.cache_clear()
    net, twin = pair(Net(depth=1))
    assert_infers_alike(net.cuda(), twin)
    assert warps == {2}
