"""Check each site's GPU kernels now, and give those that fail the plain path, which a compiler can then trace.

The ops check again as they run, on their true arguments. So a dtype that is misjudged here costs only time.
"""

import itertools

import torch
from torch import fx

from mhc_compile import ops
from mhc_compile.passes import nodes
from mhc_compile.passes.layout import Layout
from mhc_compile.passes.recompute import BLEND, PATH, REPLAY, STEP, dtype_of, producer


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
            mixer, branch, at = (*node.args[3:6], *node.kwargs.values()), dtype_of(node.args[1], dtype), PATH
            earlier = blends[producer(node.args[0])] if node.args[REPLAY] else ()
            blends[node] = *earlier, len(node.args) > BLEND
        mixer_dtypes = tuple(
            dtypes.get(part.args[0] if part.target == "new_empty" else part) or dtype_of(part, torch.float32)
            for part in mixer
        )
        step = rule.text, width, nodes.device(add), dtype, mixer_dtypes, branch, blends.get(node, ())
        node.update_arg(at, ops.checked_path(node.args[at], *step))
