"""Check each site's GPU kernels now, and give those that fail the plain path, which a compiler can then trace.

The ops check again as they run, on their true arguments. So a dtype that is misjudged here costs only time.
"""

import itertools

import torch
from torch import fx

from mhc_compile import ops
from mhc_compile.passes import nodes
from mhc_compile.passes.layout import Layout
from mhc_compile.passes.recompute import BLEND, REPLAY, STEP, producer


def check_kernels(graph: fx.Graph, layout: Layout) -> None:
    inputs = layout.split_inputs(graph.find_nodes(op="placeholder"))[1]
    dtypes = {node: spec.dtype for node, spec in zip(inputs, itertools.chain(*layout.mixers), strict=True)}
    blends: dict[fx.Node, tuple[bool, ...]] = {}
    for node in graph.nodes:
        if node.target not in (ops.read, ops.write_read):
            continue
        add, rule, _, dtype, width, _ = node.meta[STEP]
        if node.target is ops.read:
            mixer, branch, at = node.args[1:4], None, 5
        else:
            mixer, branch, at = node.args[3:6], _dtype(node.args[1], dtype), BLEND - 1
            earlier = blends[producer(node.args[0])] if node.args[REPLAY] else ()
            blends[node] = *earlier, len(node.args) > BLEND
        mixer_dtypes = tuple(
            dtypes.get(part.args[0] if part.target == "new_empty" else part) or _dtype(part, torch.float32)
            for part in mixer
        )
        step = rule.text, width, nodes.device(add), dtype, mixer_dtypes, branch, blends.get(node, ())
        node.update_arg(at, ops.checked_path(node.args[at], *step))


def _dtype(node: fx.Node, otherwise: torch.dtype) -> torch.dtype:
    """Only nodes that were copied from the model's graph have examples."""
    while node.meta.get("example_value") is None:
        if not node.all_input_nodes or node.target == "to":
            return otherwise
        node = node.all_input_nodes[0]
    return getattr(node.meta["example_value"], "dtype", otherwise)
