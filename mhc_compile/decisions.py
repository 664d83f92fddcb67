"""Record what was decided for each graph: for ``explain``, for ``TORCH_LOGS=+mhc_compile`` and for tlparse."""

import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import sympy
import torch
from torch import fx, nn

from mhc_compile import kernels, records
from mhc_compile.compat import dynamo, modules, tensors
from mhc_compile.model.plan import OUTSIDE, trunk_kinds
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import Detection
from mhc_compile.passes.layout import Connection
from mhc_compile.passes.outline import Link, Path
from mhc_compile.passes.recompute import Block
from mhc_compile.records import Decisions, Site, Skipped
from mhc_compile.runtime.binding import Binding
from mhc_compile.runtime.scene import Scene

NO_WIDTH = "its width is zero or depends on the data"
_TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.MultiheadAttention)

logger = logging.getLogger(__name__)


class Recorder:
    """Gathers the decisions of the graphs of one call. Paths start at ``models``, each under its prefix."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self.decisions = Decisions()
        self._paths: dict[nn.Module, str] = {}
        self._mixers: set[tuple[nn.Module, str]] = set()
        self._chains: dict[tuple[object, int], int] = {}  # by forward pass and by the plan's number
        self._opened = 0
        for prefix, model in models.items():
            self._name(model, prefix)

    def _name(self, model: nn.Module, prefix: str) -> None:
        for path, module in model.named_modules(prefix=prefix):
            self._paths.setdefault(module, modules.plain_path(path))

    def path(self, module: nn.Module, scene: Scene) -> str:
        """A module outside the given models is named from the outermost call that contains it."""
        if module not in self._paths:
            for outer in (*(call.module for call in scene.stack.calls), *scene.called, module):
                if outer is not None and outer not in self._paths:
                    self._name(outer, "")
        return self._paths[module]

    def mixer_keys(self, binding: Binding) -> list[str]:
        return [f"{self.path(owner, binding.scene)}.{name}".lstrip(".") for owner, name in binding.resolved.mixers]

    def add(self, found: Detection, binding: Binding, blocks: Sequence[Block], graph: int) -> None:
        sites = self._sites(found, binding, blocks, graph)
        self.decisions.sites += sites.values()
        self.decisions.skipped += self._skipped(found, binding, graph)
        self.decisions.blocks += _blocks(found, binding, blocks, sites)
        if (graph_break := binding.scene.captured.graph_break) is not None:
            self.decisions.breaks.append(graph_break)
        for mixer, specs in zip(binding.resolved.mixers, binding.layout.mixers, strict=True):
            if mixer not in self._mixers:
                self._mixers.add(mixer)
                self.decisions.mixers += 1
                self.decisions.added_parameters += sum(math.prod(spec.shape) for spec in specs)

    def _sites(self, found: Detection, binding: Binding, blocks: Sequence[Block], graph: int) -> dict[int, Site]:
        """The graph's sites, by the number of their candidate."""
        scene, keys, first = binding.scene, self.mixer_keys(binding), len(self.decisions.blocks)
        block_of = {member: index for index, block in enumerate(blocks, first) for member in block.candidates}
        sites: dict[int, Site] = {}
        chains: dict[str | None, int] = {}
        for add, (connection, owner, slot, holder) in binding.resolved.placed.items():
            candidate, dtype = scene.outline.candidates[connection.candidate], _stream_dtype(found, connection)
            opens = connection.opening is not None
            chain = None if opens else chains.get(candidate.link.add, self._arriving(scene, candidate.link))
            if chain is None:
                chain, self._opened = self._opened, self._opened + 1
            chains[add] = self._chains[holder.token, slot.chain] = chain
            sites[connection.candidate] = Site(
                self.path(owner, scene),
                type(owner).__name__,
                *_source(scene, candidate.calls, candidate.lines[-1]),
                graph=graph,
                chain=chain,
                position=slot.position,
                resumes=not opens and candidate.link.input is not None,
                branch=None if slot.branch == OUTSIDE else slot.branch or None,
                trunk=() if opens else slot.trunk or trunk_kinds(candidate.link.ops),
                width=slot.width,
                streams=connection.rule.streams,
                mixing=connection.rule.mixing,
                dtype=str(dtype).removeprefix("torch."),
                kernels=_kernel_path(connection.tuning.kernels, candidate.device, dtype),
                mixer=keys[connection.mixer],
                opening_mixer=None if connection.opening is None else keys[connection.opening],
                block=block_of.get(connection.candidate),
            )
        return sites

    def _arriving(self, scene: Scene, link: Link) -> int | None:
        """The chain whose streams an earlier graph sent along this link."""
        received = scene.receive(link)
        return (
            self._chains.get((received[0].run.holder, received[0].run.chain)) if isinstance(received, tuple) else None
        )

    def _skipped(self, found: Detection, binding: Binding, graph: int) -> Iterator[Skipped]:
        scene, outline = binding.scene, binding.scene.outline
        adds: dict[str, tuple[Path, nodes.Line, str]] = {
            item.add: (item.calls, item.lines[-1], NO_WIDTH) for item in outline.candidates if not item.hidden
        }
        adds |= {add: (calls, line, reason) for add, calls, line, reason in outline.skipped}
        for item in outline.candidates:
            if item.add in binding.resolved.declined:
                adds[item.add] = item.calls, item.lines[-1], binding.resolved.declined[item.add]
        sites = (found.sites[connection.candidate] for connection in binding.layout.connections)
        rewritten = {add for site in sites for add in site.split.adds}
        for node in found.graph.nodes:
            if node.name in adds and node not in rewritten:
                calls, line, reason = adds[node.name]
                path, module_type = self._holder(scene, calls)
                yield Skipped(path, module_type, *_source(scene, calls, line), graph, reason)

    def _holder(self, scene: Scene, calls: Path) -> tuple[str, str]:
        """The path and type of the innermost module around an add, passing over helpers that are no submodule."""
        around = [call.module for call in scene.path(calls) if call.module is not None]
        named = [(self.path(module, scene), type(module).__name__) for module in around]
        return next((item for item in reversed(named) if item[0]), named[0] if named else ("", "function"))


def _source(scene: Scene, calls: Path, line: nodes.Line) -> tuple[str, int, str]:
    """Dynamo notes no lines inside torch.nn, so an add there is placed at the start of its module's forward."""
    module = next((call.module for call in reversed(scene.path(calls))), None)
    if isinstance(module, _TORCH_LAYERS) and type(module).forward.__module__.startswith("torch.nn."):
        forward = type(module).forward
        return forward.__code__.co_filename, forward.__code__.co_firstlineno, f"in {forward.__qualname__}"
    return line.file, line.number, line.code


def _stream_dtype(found: Detection, connection: Connection) -> torch.dtype:
    return connection.tuning.stream_dtype or nodes.example(found.sites[connection.candidate].add).dtype


def _kernel_path(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """A model on the meta device has yet to choose its hardware."""
    if device.type != "meta" or requested != "auto":
        return kernels.choose(requested, device, dtype)
    return ", ".join(f"{kernels.choose(requested, torch.device(kind), dtype)} on {kind}" for kind in ("cuda", "cpu"))


def _blocks(
    found: Detection, binding: Binding, blocks: Sequence[Block], sites: Mapping[int, Site]
) -> Iterator[records.Block]:
    """Predict for the sizes of this call, which a graph with symbolic shapes was not compiled for."""
    examples = enumerate(map(nodes.example, found.graph.find_nodes(op="placeholder")))
    symbols = {position: size for position, size in examples if isinstance(size, torch.SymInt)}
    sizes = {tensors.expression(size): binding.sizes.get(at, tensors.hint(size)) for at, size in symbols.items()}
    connections = {connection.candidate: connection for connection in binding.layout.connections}

    def evaluate(formula: sympy.Expr) -> int | None:
        value = sympy.sympify(formula.xreplace({symbol: size for symbol, size in sizes.items() if size is not None}))
        return int(value) if value.is_number else None

    for block in blocks:
        members, first = [sites[member] for member in block.candidates], block.candidates[0]
        values = math.prod(map(tensors.expression, nodes.example(found.sites[first].add).shape))
        rebuilt = (len(members) - 1) * members[0].streams * values * _stream_dtype(found, connections[first]).itemsize
        positions = tuple(site.position for site in members)
        saved, without = evaluate(block.formula), evaluate(block.formula + rebuilt)
        yield records.Block(members[0].chain, positions, saved, without, str(block.formula))


def _lines(decisions: Decisions) -> Iterator[str]:
    yield (
        f"{records.counted(len(decisions.sites), 'site')}, {records.counted(len(decisions.skipped), 'skipped add')}, "
        f"{records.counted(decisions.added_parameters, 'parameter')} in {records.counted(decisions.mixers, 'mixer')}"
    )
    for number, chain in enumerate(decisions.chains):
        first = chain[0]
        start = f"opens with {first.opening_mixer}" if first.opening_mixer else "continues from an earlier graph"
        yield (
            f"chain {number} {start}: {first.streams} {first.dtype} streams of width {first.width}, "
            f"{first.mixing} mixing, {first.kernels} kernels"
        )
        for site in chain:
            yield f"  site {site.position} in {site.label}, mixer {site.mixer}, at {site.source}"
    for index, block in enumerate(decisions.blocks):
        yield (
            f"recompute block {index}: chain {block.chain}, sites {records.span(block.positions)}, "
            f"keeps {records.readable_bytes(block.saved_bytes)}"
        )
    for add in decisions.skipped:
        yield f"skipped in {add.label}, because {add.reason}, at {add.source}"
    for graph_break in decisions.breaks:
        yield f"graph break at {graph_break}"


def log(found: Detection, binding: Binding, blocks: Sequence[Block], after: fx.GraphModule) -> None:
    """Show one graph's decisions to whoever listens. With nobody listening, none are gathered."""

    @functools.cache
    def text() -> str:
        recorder = Recorder({})
        recorder.add(found, binding, blocks, 0)
        return "\n".join(_lines(recorder.decisions))

    code = functools.cache(lambda: after.print_readable(print_output=False))
    dynamo.log_artifact("mhc_decisions", text)
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", text())
    if binding.layout.connections:
        dynamo.log_artifact("mhc_rewritten_graph", code)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("The rewritten graph:\n%s", code())
