"""The plain path under Inductor: traced, with each stage compiled once. ``tests/gpu`` has the backward."""

import re

import torch
from torch._inductor.utils import run_and_get_code

from mhc_compile import definition, ops
from mhc_compile.definition import Rule
from tests.kernels.contract import assert_near, random_chain


def test_inductor_sees_through_a_read():
    rule = Rule(2, iterations=3)
    trunk, _, (mixer,) = random_chain(rule, sites=0)
    streams, text = torch.stack([trunk, trunk.cos()], 1), rule.text
    run = torch.compile(lambda streams: ops.read(streams, *mixer, text, "reference")[:2], fullgraph=True)
    actual, (code,) = run_and_get_code(run, streams)
    assert_near(actual, definition.read(streams, *mixer, rule), 1e-5)
    assert "torch.ops.mhc" not in code
    assert [len(re.findall(rf"{use} \w+_round_0\(", code)) for use in ("def", "=")] == [1, 2]


def test_the_path_in_a_graph_names_its_source(monkeypatch):
    before = ops._in_graph("reference")
    monkeypatch.setattr(ops, "source_digest", lambda: "another")
    assert ops._in_graph("reference") != before
