"""Record what was decided for each graph: for ``explain``, for ``TORCH_LOGS=+mhc_compile`` and for tlparse."""

import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx, nn

from mhc_compile import kernels, records
from mhc_compile.compat import dynamo, modules, tensors
from mhc_compile.definition import Rule
from mhc_compile.model import mixers
from mhc_compile.model.plan import OUTSIDE
from mhc_compile.options import Tuning
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import NO_LAYER, UNRELATED
from mhc_compile.passes.recompute import Block
from mhc_compile.records import Decisions, Skipped
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.graphs import GraphMatch
from mhc_compile.runtime.matching import Mixer, Site

_TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.MultiheadAttention)

logger = logging.getLogger(__name__)


class Run(NamedTuple):
    """One run of one graph."""

    matched: GraphMatch
    blocks: Sequence[Block]
    graph_break: str | None
    args: Sequence[Any]
    spelled: Tuning | None  # where the model's own mHC is fused


class Ledger:
    """Gathers the decisions of one call. Paths start at ``models``, each under its prefix."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self.decisions = Decisions()
        self._paths: dict[nn.Module, str] = {}
        self._mixers: set[Mixer] = set()
        self._chains: dict[int, tuple[int, int | None]] = {}  # by the age of a write: its chain and its graph's run
        self._opened = self._runs = 0
        self._last_spelled: records.Site | None = None
        for prefix, model in models.items():
            self._name(model, prefix)

    def _name(self, model: nn.Module, prefix: str) -> None:
        for path, module in model.named_modules(prefix=prefix):
            self._paths.setdefault(module, modules.plain_path(path))

    def path(self, module: nn.Module, call: Call) -> str:
        """A module outside the given models is named from the outermost call that contains it."""
        for outer in (*(item.module for item in call.path), module):
            if module not in self._paths and outer is not None and outer not in self._paths:
                self._name(outer, "")
        return self._paths[module]

    def key(self, mixer: Mixer, call: Call) -> str:
        return f"{self.path(mixer[0], call)}.{mixer[1]}".lstrip(".")

    def add_run(self, run: Run, graph: int) -> None:
        matched, first = run.matched, len(self.decisions.blocks)
        self._runs += 1
        block_of = {member: index for index, block in enumerate(run.blocks, first) for member in block.adds}
        sites = {add: self.add_site(site, graph, block_of.get(add)) for add, site in matched.sites.items()}
        rewritten = {add for site in matched.sites.values() for add in site.reading.split.adds}
        declined = {seen.add: reason for seen, reason in matched.match.declined}
        proven = {add: reason for add, reason in matched.found.skipped.items() if reason not in (UNRELATED, NO_LAYER)}
        reasons = {**matched.found.skipped, **declined, **proven}
        reasons |= matched.found.spelled.missed
        if run.spelled is not None:
            sites |= self._add_spelled(matched, run.spelled, graph, block_of)
            rewritten |= matched.found.spelled.replaced
        for add in sorted(reasons.keys() - rewritten, key=matched.found.facts.order.__getitem__):
            self.add_skipped(add, matched.call(add), graph, reasons[add])
        self.decisions.blocks += _blocks(run, sites)
        if run.graph_break is not None:
            self.decisions.breaks.append(run.graph_break)

    def add_site(self, site: Site, graph: int | None, block: int | None) -> records.Site:
        slot, arriving, run = site.slot, site.arriving, None if graph is None else self._runs
        chain, before = self._chains.get(arriving.age, (None, -1)) if arriving else (None, run)
        if chain is None:
            chain, self._opened = self._opened, self._opened + 1
        self._chains[site.leaving.age] = chain, run
        for mixer in {site.opener, site.mixer} - {None} - self._mixers:
            self._mixers.add(mixer)  # type: ignore[arg-type]
            self.decisions.mixers += 1
            self.decisions.added_parameters += sum(map(math.prod, mixers.shapes(site.rule, slot.width)))
        dtype = site.tuning.stream_dtype or nodes.example(site.add).dtype
        record = records.Site(
            self.path(site.owner, site.call),
            type(site.owner).__name__,
            *_source(site.add, site.call),
            graph=graph,
            chain=chain,
            position=slot.position,
            resumes=before != run,
            branch=None if slot.branch == OUTSIDE else slot.branch or None,
            trunk=tuple(sorted(arriving.kinds - ({"scale"} if "norm" in arriving.kinds else set())))
            if arriving
            else (),
            width=slot.width,
            streams=site.rule.streams,
            mixing=site.rule.mixing,
            single_pass=site.rule.single_pass,
            static=site.rule.static,
            dtype=str(dtype).removeprefix("torch."),
            kernels=_kernel_path(site.tuning.kernels, nodes.device(site.add), dtype, site.rule),
            mixer=self.key(site.mixer, site.call),
            opening_mixer=site.opener and self.key(site.opener, site.call),
            block=block,
        )
        self.decisions.sites.append(record)
        return record

    def _add_spelled(
        self, matched: GraphMatch, tuning: Tuning, graph: int, block_of: Mapping[fx.Node, int]
    ) -> dict[fx.Node, records.Site]:
        """Streams that enter the graph whole are taken to continue the chain before."""
        own, sites = matched.found.spelled, dict[fx.Node, records.Site]()
        mixers_at = {step.streams.key: step.projections[0].node for step in own.steps if step.projections}
        for step, write in ((step, step.write) for step in own.steps if step.write):
            n, width = write.streams.index.shape
            resumes = write.streams.node.op == "placeholder" and write.streams.size > width
            before = self._last_spelled if resumes else sites.get(write.streams.node)
            self._opened += before is None
            projection, dtype = mixers_at.get(write.streams.key), tuning.stream_dtype or write.result.dtype
            sites[write.add] = self._last_spelled = records.Site(
                *self._place(write.add, matched.call(write.add)),
                graph=graph,
                chain=before.chain if before else self._opened - 1,
                position=before.position + 1 if before else 0,
                resumes=resumes and before is not None,
                branch=None,
                trunk=(),
                width=width,
                streams=n,
                mixing=step.rule.mixing,
                single_pass=step.rule.single_pass,
                dtype=str(dtype).removeprefix("torch."),
                kernels=_kernel_path(tuning.kernels, nodes.device(write.add), dtype, step.rule),
                mixer=self._place(projection, matched.call(projection))[0] if projection else "",
                opening_mixer=None,
                block=block_of.get(write.add),
                spelled=True,
            )
        self.decisions.sites += sites.values()
        return sites

    def _place(self, add: fx.Node, call: Call) -> tuple[str, str, str, int, str]:
        """The innermost module's path and type, passing over helpers that are no submodule, and the source line."""
        named = [
            (self.path(item.module, call), type(item.module).__name__) for item in call.path if item.module is not None
        ]
        path, kind = next((item for item in reversed(named) if item[0]), named[0] if named else ("", "function"))
        return path, kind, *_source(add, call)

    def add_skipped(self, add: fx.Node, call: Call, graph: int | None, reason: str) -> None:
        self.decisions.skipped.append(Skipped(*self._place(add, call), graph, reason))


def _source(add: fx.Node, call: Call) -> tuple[str, int, str]:
    """Dynamo notes no lines inside torch.nn, so an add there is placed at the start of its module's forward."""
    module, line = call.module, nodes.line(add)
    if isinstance(module, _TORCH_LAYERS) and type(module).forward.__module__.startswith("torch.nn."):
        forward = type(module).forward
        return forward.__code__.co_filename, forward.__code__.co_firstlineno, f"in {forward.__qualname__}"
    return line.file, line.number, line.code


def _kernel_path(requested: str, device: torch.device, dtype: torch.dtype, rule: Rule) -> str:
    """A model on the meta device has yet to choose its hardware."""
    if device.type != "meta" or requested != "auto":
        return kernels.describe(requested, device, dtype, rule)
    return ", ".join(
        f"{kernels.describe(requested, torch.device(kind), dtype, rule)} on {kind}" for kind in ("cuda", "cpu")
    )


def _blocks(run: Run, sites: Mapping[fx.Node, records.Site]) -> Iterator[records.Block]:
    """Predict for the sizes of this call, which a graph with symbolic shapes was not compiled for."""
    examples = enumerate(map(nodes.example, run.matched.found.graph.find_nodes(op="placeholder")))
    symbols = {position: size for position, size in examples if isinstance(size, torch.SymInt)}
    sizes = {tensors.expression(size): run.args[at] if run.args else tensors.hint(size) for at, size in symbols.items()}

    def evaluate(formula: sympy.Expr) -> int | None:
        value = sympy.sympify(formula.xreplace({symbol: size for symbol, size in sizes.items() if size is not None}))
        return int(value) if value.is_number else None

    for block in run.blocks:
        members, first = [sites[member] for member in block.adds], block.adds[0]
        values = math.prod(map(tensors.expression, nodes.example(first).shape))
        values *= 1 if members[0].spelled else members[0].streams
        rebuilt = (len(members) - 1) * values * getattr(torch, members[0].dtype).itemsize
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
        start = "is the model's own" if first.spelled else start
        yield (
            f"chain {number} {start}: {first.streams} {first.dtype} streams of width {first.width}, "
            f"{first.kind}, {first.kernels} kernels"
        )
        for site in chain:
            yield f"  site {site.position} in {site.label}, mixer {site.mixer}, at {site.source}"
    for index, block in enumerate(decisions.blocks):
        yield (
            f"recompute segment {index}: chain {block.chain}, sites {records.span(block.positions)}, "
            f"keeps {records.readable_bytes(block.saved_bytes)}"
        )
    for add in decisions.skipped:
        yield f"skipped in {add.label}, because {add.reason}, at {add.source}"
    for graph_break in decisions.breaks:
        yield f"graph break at {graph_break}"


def _is_asked_for(level: int) -> bool:
    """A program that sets its root logger to INFO has not asked for a line per site."""
    return bool(logger.level or logging.getLogger(__package__).level) and logger.isEnabledFor(level)


def log(run: Run, after: fx.GraphModule) -> None:
    """Show one graph's decisions to whoever listens. With nobody listening, none are gathered."""

    @functools.cache
    def text() -> str:
        ledger = Ledger({})
        ledger.add_run(run, 0)
        return "\n".join(_lines(ledger.decisions))

    code = functools.cache(lambda: after.print_readable(print_output=False))
    dynamo.log_artifact("mhc_decisions", text)
    if _is_asked_for(logging.INFO):
        logger.info("%s", text())
    if run.matched.sites or run.spelled:
        dynamo.log_artifact("mhc_rewritten_graph", code)
        if _is_asked_for(logging.DEBUG):
            logger.debug("The rewritten graph:\n%s", code())
