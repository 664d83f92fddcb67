"""Flatten activation-checkpoint subgraphs so that the passes see one graph, and wrap them again afterwards.

A flattened node carries ``meta["regions"]``: the checkpoints around it, outermost first.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from mhc_compile.compat import dynamo
from mhc_compile.passes import nodes


@dataclass(frozen=True, eq=False)
class Region:
    """One call of ``checkpoint``: its keywords and the metadata of its call and its body."""

    keywords: dict[str, Any]
    call_meta: dict[str, Any]
    body_meta: dict[str, Any]


def outputs(graph: fx.Graph) -> Sequence[fx.Node]:
    return graph.output_node().args[0]  # type: ignore[return-value]


def of(node: fx.Node) -> tuple[Region, ...]:
    return node.meta.get("regions", ())


def label_since(graph: fx.Graph, last: fx.Node | None, original: fx.Node) -> list[fx.Node]:
    """Place the nodes added since ``last`` in the module, source line and checkpoint of the original."""
    added = list(itertools.takewhile(lambda node: node is not last, reversed(graph.nodes)))
    for node in added:
        node.meta.update(
            (key, original.meta[key]) for key in ("nn_module_stack", "stack_trace") if key in original.meta
        )
        node.meta["regions"] = of(original)
    return added


def flatten(module: fx.GraphModule, sources: Sequence[str]) -> fx.Graph:
    """A flat copy of the graph. Its ``get_attr`` nodes hold their values, and its inputs their sources."""
    graph = fx.Graph()
    inputs = []
    for node, source in zip(module.graph.find_nodes(op="placeholder"), sources, strict=True):
        inputs.append(graph.node_copy(node))
        inputs[-1].meta.pop("grapharg", None)
        inputs[-1].meta["source"] = source
    graph.output(_inline(module, graph, inputs, ()))
    return graph


def _inline(module: fx.GraphModule, graph: fx.Graph, inputs: Sequence[Any], regions: tuple[Region, ...]) -> Any:
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op == "output":
            return fx.map_arg(node.args[0], values.__getitem__)
        if node.op == "placeholder" or (node.op == "get_attr" and _is_body(node)):
            continue
        if node.target is dynamo.CHECKPOINT:
            body = module.get_submodule(node.args[0].target)
            region = Region(dict(node.kwargs), node.meta, body.meta)  # type: ignore[arg-type]
            operands = fx.map_arg(node.args[1:], values.__getitem__)
            values[node] = _inline(body, graph, operands, (*regions, region))  # type: ignore[arg-type]
        elif node.target is operator.getitem and getattr(node.args[0], "target", None) is dynamo.CHECKPOINT:
            values[node] = values[node.args[0]][node.args[1]]
        else:
            values[node] = copy = graph.node_copy(node, values.__getitem__)
            copy.meta["regions"] = regions
            if node.op in ("get_attr", "call_module"):
                copy.meta["attribute"] = operator.attrgetter(node.target)(module)


def _is_body(node: fx.Node) -> bool:
    return bool(node.users) and all(user.target is dynamo.CHECKPOINT and user.args[0] is node for user in node.users)


def assemble(graph: fx.Graph) -> fx.GraphModule:
    """A runnable module from a flat graph, with a checkpoint subgraph for each region."""
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    return _outline(graph.find_nodes(op="placeholder"), body, graph.output_node().args[0], 0)


def _outline(inputs: Sequence[fx.Node], body: Sequence[fx.Node], results: Any, depth: int) -> fx.GraphModule:
    graph, attributes = fx.Graph(), torch.nn.Module()
    values = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in values.items():
        placeholder.meta = dict(node.meta)

    def hold(node: fx.Node, value: object) -> fx.Node:
        """AOTAutograd knows the parameters of a frozen model by the names that Dynamo gave them."""
        name = str(node.target)
        node.target = name if name.isidentifier() and getattr(attributes, name, value) is value else f"{node.name}_held"
        setattr(attributes, node.target, value)
        return node

    for regions, group in itertools.groupby(body, lambda node: of(node)[depth : depth + 1]):
        members = list(group)
        if not regions:
            for node in members:
                values[node] = graph.node_copy(node, values.__getitem__)
                if "attribute" in node.meta:
                    hold(values[node], values[node].meta.pop("attribute"))
            continue
        inside = set(members)
        operands = list(dict.fromkeys(item for node in members for item in node.all_input_nodes if item not in inside))
        outputs = tuple(node for node in members if not inside.issuperset(node.users))
        subgraph = _outline(operands, members, outputs, depth + 1)
        subgraph.meta.update(regions[0].body_meta)
        attribute = hold(graph.create_node("get_attr", "checkpointed"), subgraph)
        call = graph.call_function(dynamo.CHECKPOINT, (attribute, *map(values.get, operands)), regions[0].keywords)
        call.meta = {**regions[0].call_meta, "example_value": tuple(map(nodes.example, outputs))}
        for index, node in enumerate(outputs):
            values[node] = graph.create_node("call_function", operator.getitem, (call, index), name=node.name)
            values[node].meta = dict(node.meta)
    graph.output(fx.map_arg(results, values.__getitem__))
    return fx.GraphModule(attributes, graph)
