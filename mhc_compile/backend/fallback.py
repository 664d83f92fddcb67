"""Run a graph op by op through the recorder, which is right wherever the graph cannot tell its sites."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from mhc_compile.backend.binding import Binding
from mhc_compile.compat import modes
from mhc_compile.eager.runner import RUNNER
from mhc_compile.passes import nodes, regions
from mhc_compile.runtime import audit, contexts
from mhc_compile.runtime.matching import Match


def run(binding: Binding, args: Sequence[Any]) -> Sequence[Any]:
    captured = binding.captured
    values = dict(zip(captured.inputs, args, strict=True))
    last_use = {item: node for node in captured.graph.nodes for item in node.all_input_nodes}
    with modes.only(RUNNER):
        for node in captured.body:
            operands, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            context = binding.context_at(captured.paths[node])._replace(position=tuple(nodes.lines(node)[-1:]))
            if node.op == "get_attr":
                values[node] = node.meta["attribute"]
            elif node.op == "call_method":
                values[node] = contexts.within(
                    context, operator.methodcaller(node.target, *operands[1:], **keywords), operands[0]
                )
            else:
                values[node] = contexts.within(context, node.meta.get("attribute", node.target), *operands, **keywords)
            for item in node.all_input_nodes:
                if last_use[item] is node:
                    del values[item]
    for call in binding.calls():
        audit.require_sites_ran(Match(), call)
    return fx.map_arg(tuple(regions.outputs(captured.graph)), values.__getitem__)
