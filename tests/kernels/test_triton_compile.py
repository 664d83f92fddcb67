"""What the compiler makes of each kernel, given the arguments that the launcher passes. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

pytest.importorskip("triton")

import triton

from mhc_compile.kernels import WIDEST_NORM
from mhc_compile.kernels.triton.tiles import TILES, table
from tests.kernels.triton_tools.cases import CHIPS

TENSOR_MEMORY_COLUMNS = 512
WIDE = ["replay", "project", "weight_gradient", "read_gradient", "write_gradients"]


def compiled(*cases):
    """The reports of each case's launches. The interpreter and the compiler cannot share a process."""
    command = [sys.executable, "-m", "tests.kernels.triton_tools.offline", json.dumps(cases)]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_fits(reports, target):
    for report in reports:
        assert report["shared"] <= CHIPS[target].shared_bytes, report["name"]
        assert report["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, report["name"]


def test_every_kernel_compiles_and_fits_other_chips():
    targets = ("sm_80", "sm_100", "gfx942")
    cases = [{"target": target} | case for target in targets for case in ({"writes": 2}, {"n": 16, "only": WIDE})]
    for case, reports in zip(cases, compiled(*cases), strict=True):
        assert len(reports) == 6
        assert_fits(reports, case["target"])


def test_a_processor_holds_the_programs_that_the_tiles_aim_for_and_none_spills():
    large = ["write_project", "gradients"]
    cases = [{"target": target, "only": large, "writes": 2} for target in ("sm_75", "sm_80", "sm_89", "gfx1100")]
    for case, reports in zip(cases, compiled(*cases), strict=True):
        chip = CHIPS[case["target"]]
        for report in reports:
            programs = table(chip)[report["name"], 2].programs
            assert report["spills"] == 0 and programs * report["shared"] <= chip.shared_bytes, report
            assert not chip.is_nvidia or programs * report["warps"] * 32 * report["registers"] <= 65_536, report


def test_a_block_of_any_length_needs_the_same_few_kernels():
    reports = compiled(*({"writes": writes} for writes in range(13)))
    assert len({report["hash"] for launches in reports for report in launches}) == 13


def test_blends_compile_and_fit_the_fullest_tiles():
    cases = [
        {"target": "sm_100", "blends": "b", "only": ["write_project", "gradients"]},
        {"target": "sm_100", "writes": 2, "blends": "-b", "only": ["replay", "gradients"]},
        {"target": "sm_100", "n": 16, "blends": "b", "only": ["replay", "write_gradients"]},
    ]
    for reports in compiled(*cases):
        assert len(reports) >= 2
        assert_fits(reports, "sm_100")


def test_a_norm_spills_nothing_up_to_the_widest_row():
    norm = {"norm": "layer", "eps": 1e-5, "affine": 2, "read_dtype": "bfloat16"}
    autocast = {"dtype": "float32", "branch": "bfloat16", "width": 768, "writes": 2, "rule": norm | {"compact": True}}
    widest = {"width": WIDEST_NORM, "writes": 3, "rule": norm, "only": ["read", "norm_gradients"]}
    for reports in compiled(autocast, widest):
        assert "norm_gradients" in [report["name"] for report in reports]
        assert not any(report["spills"] for report in reports)
        assert_fits(reports, "sm_90")


def test_hopper():
    step = {"disassemble": True}
    lengths = [{"tokens": tokens} for tokens in (*range(1, 46), 512, 1000, 4096, 65_537, 131_080)]
    first, second, eighth, wide, *others = compiled(
        step, step | {"writes": 2}, step | {"writes": 8}, {"n": 16, "only": WIDE}, *lengths
    )
    assert_fits(first + second + eighth + wide, "sm_90")

    for writes, reports in ((1, first), (2, second), (8, eighth)):
        for report in reports:
            if (report["name"], 2) in TILES:
                assert_bulk_accesses_are_128_bits(report, writes)

    for reports in others:
        assert [report["hash"] for report in reports] == [report["hash"] for report in first], "compiled again"
    assert others[0][0]["grid"] == [1, 64], "one token should still be spread over the chip"

    spills = {report["name"]: report["spills"] for report in first + second + eighth if report["spills"]}
    if Version(triton.__version__) >= Version("3.9") and spills.keys() == {"gradients"} and spills["gradients"] <= 32:
        pytest.xfail(f"Triton 3.9 spills {spills['gradients']} bytes a thread in the backward's main kernel")
    assert not spills


def assert_bulk_accesses_are_128_bits(report, writes):
    """There are enough 128-bit accesses to move every tile of streams, branch outputs and their gradients."""
    loaded, stored = {
        "write_project": (5, 4),
        "read": (4, 1),
        "replay": (5 + min(writes, 3), 4 * (writes > 2)),
        "gradients": (9 + (2 if writes == 2 else 1), 5),
    }[report["name"]]
    tile = TILES[report["name"], 2]
    words = tile.tokens * tile.columns // (32 * tile.warps * 8)  # per thread and tile
    opcodes = report["loop" if tile.stages > 1 else "opcodes"]

    def accesses(kind):
        return sum(count for opcode, count in opcodes.items() if opcode.startswith(kind) and ".128" in opcode)

    assert accesses("LDG") >= loaded * words, report["name"]
    assert accesses("STG") >= stored * words, report["name"]
    assert not any(re.match(r"(LDG|STG).*16|F2F\.", opcode) for opcode in opcodes), "narrow access or slow cast"
