import json

import pytest
from typer.testing import CliRunner

from mhc_compile import kernels
from mhc_compile.cli import app
from mhc_compile.kernels.cpp import library
from mhc_compile.tools.check import speed


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(speed, "SECONDS", 0)
    small = ["check", "--device", "cpu", "--width", "24", "--tokens", "40"]
    return lambda *arguments: CliRunner().invoke(app, [*small, *arguments], catch_exceptions=False)


def test_a_report_for_a_bug(check):
    done = check()
    assert done.exit_code == 0 and done.stdout.rstrip().endswith("The installation works.")
    for part in ("| torch ", "| cpp ", "| gradient of the weight ", "of a copy", "bfloat16 branches"):
        assert part in done.stdout


def test_bandwidth_counts_each_argument_and_result_once(check):
    found = json.loads(check("--json", "--branch-dtype", "float32", "--width", "2048").stdout)
    values = {item["name"]: item["seconds"] * item["bytes_per_second"] / (40 * 2048 * 4) for item in found["speeds"]}
    assert values["forward"] == pytest.approx(10, abs=0.1) and values["a copy of the streams"] == pytest.approx(8)
    assert values["backward"] == pytest.approx(15 + 24 * 4 / 40, abs=0.1)  # with the weight's gradient


def test_wrong_results_fail(check, monkeypatch):
    cpp = kernels.load("cpp")
    monkeypatch.setattr(cpp, "backward", lambda *given, sound=cpp.backward: (-(found := sound(*given))[0], *found[1:]))
    done = check("--json")
    assert done.exit_code == 1
    assert json.loads(done.stdout)["problems"][0].startswith("These are wrong: gradient of the streams.")


def test_a_missing_compiler_is_the_problem(check, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    library.load.cache_clear()
    found = json.loads(check("--json").stdout)
    assert found["facts"]["kernel path"] == "reference" and not found["works"]
    assert len(found["problems"]) == 1 and "absent++" in found["problems"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tune"], "Only the Triton kernels have tiles"),
        (["--device", "cuda:99"], "cannot use the device 'cuda:99'"),
        (["--device", "gpu"], "cannot use the device 'gpu'"),
        (["--device", "meta"], "runs no kernel"),
        (["--dtype", "int8"], "--dtype must be one of"),
        (["--dtype", "bfloat16", "--branch-dtype", "float16"], "--branch-dtype must be bfloat16"),
        (["--streams", "17"], "from 1 to 16"),
    ],
)
def test_bad_arguments(check, arguments, cause):
    done = check(*arguments)
    assert done.exit_code == 1 and cause in done.stderr
