"""One of Dynamo's graphs, flattened and searched for candidates, with the frame that it came from."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, fx, nn

from mhc_compile.compat import dynamo, modules
from mhc_compile.passes import detect, facts, nodes, regions, trunk
from mhc_compile.passes.trunk import Kind

Path = tuple[int, ...]  # module calls, outermost first


class Captured:
    """Module calls are given by index, since Dynamo reuses a graph for other modules."""

    def __init__(self, module: fx.GraphModule, frame: dynamo.Frame) -> None:
        self.code, self.resumes, self.graph_break = frame.code, frame.resumes, frame.graph_break
        sources = frame.input_sources(module)
        self.graph = regions.flatten(module, sources)
        facts.follow_mutations(self.graph)
        self.found = detect.detect(self.graph)
        self.inputs = {node: position for position, node in enumerate(self.graph.find_nodes(op="placeholder"))}
        self.body = [node for node in self.graph.nodes if node.op not in ("placeholder", "output")]

        known = {str(key): source for key, (_, source) in frame.modules().items()}
        self.calls: dict[str, int] = {}  # by Dynamo's key
        self.paths: dict[fx.Node, Path] = {}
        for node in self.body:  # a call of a module that has no source belongs to the code around it
            keys = (key for key in nodes.scopes(node) if key.partition("@")[0] in known)
            self.paths[node] = tuple(self.calls.setdefault(key, len(self.calls)) for key in keys)
        floats = [node for node in self.inputs if nodes.is_float(node)]
        self.flowing = [node for node in floats if not dynamo.is_owned_input(node)]
        self._floats, self._read_floats = floats, frame.reader([sources[self.inputs[node]] for node in floats])
        self._called = frame.reader([known[key.partition("@")[0]] for key in self.calls])
        self._flowing = frame.reader([sources[self.inputs[node]] for node in self.flowing])

    def read(self, scope: dict[str, Any]) -> tuple[list[nn.Module], dict[fx.Node, Tensor]]:
        """From the locals of a call of the frame: the module of each call, and the inputs that may be a trunk."""
        called = [modules.unwrap(module) for module in self._called(scope)]
        pairs = zip(self.flowing, self._flowing(scope), strict=True)
        return called, {node: value for node, value in pairs if isinstance(value, Tensor)}  # a float may pose as one

    def read_weights(self, scope: dict[str, Any]) -> dict[fx.Node, object]:
        return dict(zip(self._floats, self._read_floats(scope), strict=True))

    @property
    def is_whole(self) -> bool:
        return not self.resumes and self.graph_break is None

    @cached_property
    def layer_paths(self) -> Sequence[Path]:
        return list(dict.fromkeys(self.paths[node] for node in self.body if node in self.found.facts.layers))

    @cached_property
    def all_paths(self) -> Sequence[Path]:
        return list(dict.fromkeys(path[:end] for path in set(self.paths.values()) for end in range(len(path) + 1)))

    @cached_property
    def float_outputs(self) -> Sequence[tuple[int, fx.Node]]:
        return [(position, node) for position, node in enumerate(regions.outputs(self.graph)) if nodes.is_float(node)]

    @cached_property
    def assigned_inputs(self) -> Sequence[fx.Node]:
        """Those that may be assigned to a tensor's elements, here or after the graph."""
        return [node for node in self.flowing if any(map(trunk.assigns, trunk.reworked(node))) or _leaves(node)]

    @cached_property
    def parted(self) -> Sequence[fx.Node]:
        """Tensors of which some elements leave the graph, and may yet be assigned back to them."""
        parts = (node for node in self.body if nodes.name(node) in nodes.PARTS and _leaves(node))
        sources = (node.all_input_nodes[0] for node in parts if nodes.is_float(node.args[0]))
        return [node for node in sources if self.graph_break or not self.found.facts.layers]

    @cached_property
    def half_activated(self) -> Sequence[fx.Node]:
        """Tensors that outlive a graph break beside an elementwise function of themselves, as h and sigmoid(h) do."""
        results = [node for node in regions.outputs(self.graph) if nodes.is_tensor(node)] if self.graph_break else []
        steps = [step for node in results if (step := self.found.trunk.step(node)) and step.kind is Kind.ACTIVATION]
        masks = [node for node in results if not nodes.is_float(node) and trunk.is_pointwise(nodes.name(node))]
        sources = [*(step.source for step in steps), *(item for node in masks for item in node.all_input_nodes)]
        return [node for node in sources if nodes.is_float(node) and (node in results or node in self.inputs)]

    @cached_property
    def edited_inputs(self) -> Sequence[fx.Node]:
        return [node for node in self.flowing if self.found.facts.edited(node, node, None)]

    def fused_layers(self) -> Iterator[fx.Node]:
        """Layers of torch.nn that ran as one op, which shows no adds."""
        return (node for node in self.body if nodes.name(node) == dynamo.FUSED_LAYER)


def _leaves(node: fx.Node) -> bool:
    return any(user.op == "output" for user in trunk.reworked(node))
