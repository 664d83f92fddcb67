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

from mhc_compile import kernels, ops
from mhc_compile.compat import tensors
from mhc_compile.definition import Rule
from mhc_compile.passes import cost, nodes, regions

REPLAY, RULE, PATH, BLEND = range(6, 10)  # the positions of write_read's arguments; the last is its factor and shift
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


def set_rule(step: fx.Node, **fields: Any) -> None:
    step.meta[STEP] = step.meta[STEP]._replace(rule=step.meta[STEP].rule._replace(**fields))
    step.update_arg(RULE, step.meta[STEP].rule.text)


def dtype_of(node: Any, otherwise: torch.dtype) -> torch.dtype:
    """Only nodes that were copied from the model's graph have examples."""
    while node.meta.get("example_value") is None:
        if not node.all_input_nodes or node.target == "to":
            return otherwise
        node = node.all_input_nodes[0]
    return getattr(node.meta["example_value"], "dtype", otherwise)


def schedule_recompute(graph: fx.Graph) -> list[Block]:
    """Fill in each fused op's replay. A block stays inside one graph and one checkpoint."""
    runs: list[list[fx.Node]] = []
    by_last: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=ops.write_read):
        previous = producer(node.args[0])
        run = by_last.pop(previous, None)
        if run is None or regions.of(previous) != regions.of(node) or _form(previous) != _form(node):
            runs.append(run := [])
        run.append(node)
        by_last[node] = run
    return [block for run in runs for block in _schedule(run)]


def _form(node: fx.Node) -> tuple[int, bool, bool]:
    """All the writes of a block lay out their gates alike, and all or none have a ReLU."""
    rule = node.meta[STEP].rule
    return rule.entries, rule.single_pass, rule.rectifies


def _compacts(node: fx.Node) -> bool:
    add, rule, recompute, dtype, *_ = node.meta[STEP]
    if recompute != "auto" or not kernels.compacts(str(node.args[PATH]), rule, dtype, dtype_of(node.args[1], dtype)):
        return False
    return nodes.requires_grad(add) and tensors.is_ordinary(nodes.example(add))


def _kept(step: fx.Node) -> fx.Node:
    """A step's compact streams."""
    with step.graph.inserting_after(step):
        kept = step.graph.create_node("call_function", operator.getitem, (step, 4), name=f"{step.name}_kept")
    kept.meta["regions"] = regions.of(step)
    return kept


def _schedule(run: list[fx.Node]) -> list[Block]:
    _, rule, recompute, dtype, width, sizes = run[0].meta[STEP]
    hints, compact = [tensors.hint(size) for size in sizes], all(map(_compacts, run))
    opens = producer(run[0].args[0]).target == "expand"  # type: ignore[arg-type]

    def costs(members: list[fx.Node]) -> cost.Run:
        norms = sum(bool(node.meta[STEP].rule.norm) for node in members)
        return cost.Run(
            len(members), rule.unfolded, width, dtype.itemsize, opens and members[0] is run[0], norms, compact
        )

    blocks, start = [], 0
    for length in cost.block_lengths(costs(run), recompute):
        members = run[start : start + length]
        for node in members if compact else ():
            set_rule(node, compact=True)
        replay = [_kept(members[0]) if compact else members[0].args[0]]
        for previous, node in itertools.pairwise(members):
            replay += [*previous.args[1:3], *previous.args[BLEND:]]
            node.update_arg(REPLAY, list(replay))
        per_token = costs(members).saved_bytes.xreplace({cost.BLOCKS: 1, cost.TOKENS: 1})
        per_token += width * dtype.itemsize * sum(len(node.args) > BLEND for node in members)  # the shifts
        saved = None if None in hints else int(per_token) * math.prod(hints)  # type: ignore[arg-type]
        formula = sympy.sympify(per_token) * math.prod(map(tensors.expression, sizes))
        blocks.append(Block(tuple(node.meta[STEP].add for node in members), saved, formula))
        start += length
    return blocks
