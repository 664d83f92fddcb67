"""Plan the backward: keep the streams once per block of sites, and rebuild the rest from the branch outputs."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from mhc_compile import ops
from mhc_compile.compat import tensors
from mhc_compile.definition import Rule
from mhc_compile.passes import cost, regions

REPLAY, BLEND = 6, 9  # the positions of write_read's replay, and of its factor and shift
STEP = "mhc_step"  # the key of a read's ``Scheduled`` in its metadata


class Scheduled(NamedTuple):
    """What the plan needs to know of a site."""

    add: fx.Node
    rule: Rule
    recompute: int | str
    dtype: torch.dtype  # of the streams
    width: int
    tokens: Sequence[Any]  # their sizes


@dataclass(frozen=True)
class Block:
    """Sites whose backward starts from one copy of the streams."""

    adds: tuple[fx.Node, ...]
    saved_bytes: int | None  # predicted for the call being compiled, beyond the plain model
    formula: sympy.Expr  # the same in the graph's symbolic sizes


def producer(streams: fx.Node) -> fx.Node:
    while streams.op == "call_method" and streams.target == "reshape":
        streams = streams.args[0]  # type: ignore[assignment]
    return streams.args[0] if streams.target is operator.getitem else streams  # type: ignore[return-value]


def schedule_recompute(graph: fx.Graph) -> list[Block]:
    """Fill in each fused op's replay. A block stays inside one graph and one checkpoint."""
    runs: list[list[fx.Node]] = []
    by_last: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=ops.write_read):
        previous = producer(node.args[0])
        run = by_last.pop(previous, None)
        if run is None or regions.of(previous) != regions.of(node) or _gates(previous) != _gates(node):
            runs.append(run := [])
        run.append(node)
        by_last[node] = run
    return [block for run in runs for block in _schedule(run)]


def _gates(node: fx.Node) -> tuple[int, bool]:
    """All the writes of a block lay out their gates alike."""
    return node.meta[STEP].rule.entries, node.meta[STEP].rule.single_pass


def _schedule(run: list[fx.Node]) -> list[Block]:
    _, rule, recompute, dtype, width, sizes = run[0].meta[STEP]
    itemsize = dtype.itemsize
    hints = [tensors.hint(size) for size in sizes]
    opens = producer(run[0].args[0]).target == "expand"  # type: ignore[arg-type]
    blocks, start = [], 0
    for length in cost.block_lengths(cost.Run(len(run), rule, width, itemsize, opens), recompute):
        members = run[start : start + length]
        replay = [members[0].args[0]]
        for previous, node in itertools.pairwise(members):
            replay += [*previous.args[1:3], *previous.args[BLEND:]]
            node.update_arg(REPLAY, list(replay))
        per_token = cost.Run(length, rule, width, itemsize, opens and not start).saved_bytes
        per_token = per_token.xreplace({cost.BLOCKS: 1, cost.TOKENS: 1})
        per_token += width * itemsize * sum(len(node.args) > BLEND for node in members)  # the shifts
        saved = None if None in hints else int(per_token) * math.prod(hints)  # type: ignore[arg-type]
        formula = sympy.sympify(per_token) * math.prod(map(tensors.expression, sizes))
        blocks.append(Block(tuple(node.meta[STEP].add for node in members), saved, formula))
        start += length
    return blocks
