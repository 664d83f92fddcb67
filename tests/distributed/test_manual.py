"""The example runs, and the manual's figures are the cost model's."""

import math

import pytest
import torch

from examples import distributed as example
from mhc_compile.definition import Rule
from mhc_compile.model import mixers
from mhc_compile.passes import cost
from tests import ROOT
from tests.distributed.old_torch import no_sends_to_self

MANUAL = ROOT / "docs" / "distributed.md"
SITES, WIDTH, TOKENS, RULE = 60, 2560, 4096, Rule()


def engines_agree():
    with no_sends_to_self():
        first, *others = (example.train(engine, torch.device("cpu"), 3) for engine in example.ENGINES)
    assert first[-1] < first[0]
    assert others == [pytest.approx(first, abs=1e-3)] * 3


def test_the_examples_engines_agree(on_two_ranks):
    on_two_ranks(engines_agree)


@pytest.mark.parametrize(("graphs", "recompute"), [(1, "auto"), (5, "auto"), (30, "auto"), (1, False)])
def test_the_memory_figures(graphs, recompute):
    runs = [cost.Run(SITES // graphs, RULE, WIDTH, 2, opens=index == 0) for index in range(graphs)]
    kept = sum(
        int(run.saved_bytes.subs({cost.TOKENS: 1, cost.BLOCKS: len(cost.block_lengths(run, recompute))}))
        for run in runs
    )
    assert f"| {kept:,} | {kept * TOKENS / 2**30:.2f} GiB |" in MANUAL.read_text(encoding="utf-8")


def test_the_traffic_and_parameter_figures():
    sent, text = RULE.streams * WIDTH * 2 + RULE.gates * 4, MANUAL.read_text(encoding="utf-8")
    assert f"| {sent:,} | {sent * TOKENS / 2**20:.2f} MiB |" in text
    assert f"{(SITES + 1) * sum(map(math.prod, mixers.shapes(RULE, WIDTH))):,} parameters" in text
