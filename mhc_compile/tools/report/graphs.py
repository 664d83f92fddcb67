"""A captured graph after each pass, as code in which every value is named after its module."""

import difflib
import itertools
import re
from collections.abc import Sequence
from functools import cached_property

from torch import fx

from mhc_compile.backend.compilation import Compilation
from mhc_compile.compat import dynamo, modules
from mhc_compile.errors import MHCError
from mhc_compile.passes import nodes, pipeline, regions
from mhc_compile.passes.layout import Layout

_ATTRIBUTE = re.compile(r"\._(?:modules|parameters|buffers)\['(.*?)'\]")
_RELEASES = re.compile(r";  (\w+ = )+None$", re.MULTILINE)  # FX frees each value after its last use
_SIGNATURE = re.compile(r"^( *)def forward\((.*)\):$", re.MULTILINE)
_INPUT = re.compile(r'\w+(?:: "[^"]*")?')


class Graph:
    """One of Dynamo's graphs. Where it serves several blocks, its names are those of the first."""

    def __init__(self, index: int, compilation: Compilation, paths: Sequence[str], mixers: Sequence[str]) -> None:
        self.index, self.runs = index, 0
        self._compilation = compilation
        self._code: dict[str, str] = {}
        self._paths = dict(zip(compilation.captured.calls, paths, strict=True))
        self._mixers = [_identifier(key) for key in mixers]

    @cached_property
    def stages(self) -> dict[str, fx.GraphModule]:
        """The graph as captured, and after each pass that ran."""
        compilation = self._compilation
        stages = {"captured": self._named(compilation.captured.graph)}

        def observe(stage: str, graph: fx.Graph) -> None:
            stages[stage] = self._named(graph)

        if compilation.layout not in (None, Layout()):
            pipeline.run(
                compilation.captured.found, compilation.layout, self._mixers, compilation.with_backward, observe
            )
        return stages

    @property
    def before(self) -> fx.GraphModule:
        return self.stages["captured"]

    @property
    def after(self) -> fx.GraphModule:
        return list(self.stages.values())[-1]

    def code(self, stage: str | None = None) -> str:
        """A stage, by default the last, with its shapes and source lines."""
        if stage is not None and stage not in self.stages:
            raise MHCError(f"Graph {self.index} has no stage {stage!r}. It has {', '.join(map(repr, self.stages))}.")
        stage = stage or list(self.stages)[-1]
        if stage not in self._code:
            code = _RELEASES.sub("", self.stages[stage].print_readable(print_output=False))
            self._code[stage] = _SIGNATURE.sub(_one_input_a_line, code).rstrip() + "\n"
        return self._code[stage]

    def diff(self, start: str = "captured", end: str | None = None) -> str:
        """A unified diff between two stages, by default the first and the last."""
        end = end or list(self.stages)[-1]
        old, new = (self.code(stage).splitlines(keepends=True) for stage in (start, end))
        return "".join(difflib.unified_diff(old, new, start, end))

    @cached_property
    def diffs(self) -> dict[str, str]:
        """What each pass changed."""
        return {end: self.diff(start, end) for start, end in itertools.pairwise(self.stages)}

    def _named(self, graph: fx.Graph) -> fx.GraphModule:
        named, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        own = {node.name for node in self._compilation.captured.graph.nodes}
        for node in graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            name = node.name if "mhc" in node.name and node.name not in own else self._name(node)
            copies[node] = named.create_node(node.op, node.target, args, kwargs, name)
            copies[node].meta = dict(node.meta)
        return regions.assemble(named)

    def _name(self, node: fx.Node) -> str:
        if node.op == "placeholder":
            source = node.meta.get("source")
            parts = _ATTRIBUTE.findall(source or "") or re.findall(r"\w+", source or "")[1:] or [node.name]
            name = _identifier(modules.plain_path(".".join(parts)))
            return "module" if name == "self" else name
        path = next((self._paths[call] for call in reversed(nodes.scopes(node)) if call in self._paths), "")
        return _identifier(f"{path}.{nodes.name(node) or node.name}")

    def __repr__(self) -> str:
        return f"<Graph {self.index} of {dynamo.plain_name(self._compilation.captured.code.co_name)}>"


def _one_input_a_line(signature: re.Match[str]) -> str:
    indent, inputs = signature[1], _INPUT.findall(signature[2])
    return "".join([f"{indent}def forward(\n", *(f"{indent}    {item},\n" for item in inputs), f"{indent}):"])


def _identifier(path: str) -> str:
    name = re.sub(r"\W+", "_", path, flags=re.ASCII).strip("_")
    return name if name[:1].isalpha() else f"_{name}"
