"""One Dynamo graph from capture to callable: detect, match with the plan, rewrite, compile."""

import functools
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from mhc_compile import decisions, kernels, ops
from mhc_compile.compat import dynamo, inductor, tensors
from mhc_compile.distributed import ranks, shards
from mhc_compile.distributed.reduction import Reduction
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers
from mhc_compile.options import Options
from mhc_compile.passes import detect, facts, fuse, nodes, outline, pipeline, regions
from mhc_compile.passes.layout import Arrival, Layout, Spec
from mhc_compile.passes.recompute import Block
from mhc_compile.runtime import calls, expose, session
from mhc_compile.runtime.binding import Binding
from mhc_compile.runtime.resolve import Resolver
from mhc_compile.runtime.scene import Captured, Scene
from mhc_compile.runtime.shortcut import Repeat, Shortcut

_pending = threading.local()  # the binding that a graph's guard has just made, for the run that follows it


@functools.cache
def _cache_tag() -> str:
    """Inductor's caches key on the graph, which names our ops but does not show their backward."""
    return "mhc" + hashlib.sha256(Path(ops.__file__).read_bytes()).hexdigest()


class Compilation:
    """The callable that the backend returns. It finds each call's mixers and streams, and runs the graph."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Options, use_inductor: bool) -> None:
        frame = dynamo.Frame()
        self.before, self.options = module, options
        sources = frame.input_sources(module)
        graph = regions.flatten(module, sources)
        facts.follow_mutations(graph)
        self.found = detect.detect(graph)
        touched = {str(key): item for key, item in frame.modules().items()}
        if expose.expose(self.found, {key: item for key, (item, _) in touched.items()}, calls.current()):
            frame.restart()

        summary = outline.describe(self.found, touched, frame.call_result)
        self.captured = Captured(summary, frame.code, frame.resumes, frame.graph_break)
        links = [item.link for item in summary.candidates] + [item.link for item in summary.exits]
        self._positions = sorted({link.input for link in links if link.input is not None})
        self._inputs = frame.reader([sources[position] for position in self._positions])
        self._called = frame.reader([touched[key.partition("@")[0]][1] for key in summary.calls])
        self._refusal: MHCError | None = None
        self._shortcut: Shortcut | None = None

        self.layout: Layout | None = None
        self.blocks: list[Block] = []
        self.with_backward = torch.is_grad_enabled() or any(map(dynamo.enables_grad, graph.nodes))
        bound = self._bind(frame.locals)
        if isinstance(bound, Binding):
            try:
                self._check(bound)
            except MHCError as error:
                bound = self._refusal = error
        if isinstance(bound, Binding):
            if bound.scene.draft.plans and frame.is_first_compile and session.active.get() is None:
                # Dynamo guards on what attaching changes. Tracing again now spares the second call a recompile.
                bound.grow()
                frame.restart()
            self.layout, self.names = bound.layout, [re.sub(r"\W", "_", path) for path in bound.mixer_paths()]
            self._compiled = self._build(bound.layout, examples, use_inductor)
            decisions.log(self.found, bound, self.blocks, self.after)
        frame.guard(self._guard, "mhc: the modules' plans, their mixers and the incoming streams fit this graph")
        _pending.call = self, bound

    def _bind(self, scope: dict[str, Any]) -> Binding | MHCError:
        trial, inputs = session.active.get(), dict(zip(self._positions, self._inputs(scope), strict=True))
        scene = Scene(
            self.captured, self._called(scope), inputs, trial.options if trial else self.options, trial is not None
        )
        try:
            return Binding(Resolver(scene))
        except MHCError as error:
            return error.with_traceback(None)

    def _guard(self, scope: dict[str, Any]) -> bool:
        shortcut = self._shortcut if session.active.get() is None else None
        if shortcut is not None and (repeat := shortcut.take(self._called(scope), self._inputs(scope))) is not None:
            _pending.call = self, repeat
            return True
        bound: Binding | MHCError = self._bind(scope)
        if isinstance(bound, Binding) and self._refusal is not None:
            try:
                self._check(bound)
            except MHCError as error:
                bound = error
        if isinstance(bound, Binding):
            if bound.layout != self.layout:
                return False
            if session.active.get() is None:
                self._shortcut = Shortcut.of(bound, self._called(scope))
        _pending.call = self, bound  # any graph of the frame can raise an error, so none is compiled for that
        return True

    def _check(self, bound: Binding) -> None:
        """Refuse what the kernels could not run, before the model is changed."""
        layout, paths = bound.layout, bound.mixer_paths()
        self._reduction = Reduction(self.found, bound)
        for placed in bound.resolved.placed.values():
            connection = placed.connection
            example = nodes.example(self.found.sites[connection.candidate].add)
            dtype = connection.tuning.stream_dtype or example.dtype
            kernels.require(connection.tuning.kernels, connection.rule, example.device, dtype)
            expected = mixers.shapes(connection.rule, placed.slot.width)
            for mixer in filter(lambda index: index is not None, (connection.opening, connection.mixer)):
                for part, spec, shape in zip(mixers.PARTS, layout.mixers[mixer], expected, strict=True):  # type: ignore[index]
                    if (tuple(spec.shape), spec.device) != (shape, example.device):
                        raise MHCError(
                            f"The mixer {paths[mixer]}_{part} has shape {tuple(spec.shape)} on {spec.device}, but its "  # type: ignore[index]
                            f"site needs {shape} on {example.device}. Move the whole model with model.to(device)."
                        )

    def stages(self, observe: Callable[[str, fx.Graph], None]) -> fx.GraphModule:
        """Run the passes, showing ``observe`` the flat graph after each. Returns the finished module."""
        assert self.layout is not None
        graph, self.blocks = pipeline.run(self.found, self.layout, self.names, self.with_backward, observe)
        shards.run_on_shards(graph, self.found, self.layout)
        if not self.with_backward:
            fuse.drop_autograd(graph)
        return regions.assemble(graph)

    def _build(self, layout: Layout, examples: Sequence[Any], use_inductor: bool) -> Callable[..., Any]:
        module, inputs = self.before, list(examples)
        if layout != Layout():
            module = self.stages(lambda stage, graph: None)
        self.after = module
        if not use_inductor:
            return module.forward
        if module is not self.before:
            added = module.graph.find_nodes(op="placeholder")[len(inputs) :]
            inputs += [inductor.fake(_example(spec), static=True) for mixer in layout.mixers for spec in mixer]
            for arrival in layout.arrivals:
                inputs += self._arrival_examples(arrival)
            for node, value in zip(added, inputs[len(examples) :], strict=True):
                node.meta["example_value"] = value
            inductor.inherit_from_dynamo(module, self.before, added[: 3 * len(layout.mixers)])
        compiled = inductor.compile_graph(module, inputs, self.options.inductor, _cache_tag())
        return functools.partial(_first_order_only, compiled) if layout.connections and self.with_backward else compiled

    def _arrival_examples(self, arrival: Arrival) -> list[torch.Tensor]:
        """Streams and gates with the token sizes, symbolic or not, of the input that they come with."""
        trunk = nodes.example(self.found.graph.find_nodes(op="placeholder")[arrival.input])
        tokens = inductor.fake(tensors.local(trunk).detach(), static=False).movedim(arrival.axis, -1)[..., 0]
        examples = []
        for spec in (arrival.streams, arrival.gates):
            spread = tokens[(..., *[None] * len(spec.shape))].expand(*tokens.shape, *spec.shape)
            example = spread.to(spec.dtype).clone(memory_format=torch.contiguous_format)
            examples.append(example.requires_grad_(spec.requires_grad))
        return examples

    def __call__(self, *args: Any) -> Sequence[Any]:
        compilation, bound = vars(_pending).pop("call", (None, None))
        if compilation is not self:
            raise MHCError(
                "An mHC graph ran without its guards, which find each call's mixers. Do not use skip_guard_eval_unsafe "
                'or guard_filter_fn with backend="mhc".'
            )
        if isinstance(bound, MHCError):
            raise bound
        if isinstance(bound, Repeat):
            return bound.run(self._compiled, args)
        trial, compiled = session.active.get(), ranks.adapt(self._compiled, self._reduction, bound)
        if trial is None:
            outputs = bound.run(compiled, args)
        else:
            for module in bound.scene.called:
                trial.protect(module)
            bound.sizes = {position: size for position, size in enumerate(args) if isinstance(size, int)}
            trial.graphs.append((self, bound))
            with trial.around_graph(bound):
                outputs = bound.run(compiled, args)
        if self.captured.graph_break is not None or bound.scene.stack.calls[1:]:
            bound.note_reads(args, outputs)
        return outputs


def _first_order_only(compiled: Callable[..., Any], *args: Any) -> Any:
    """Inductor's backward hides our ops, and would answer ``create_graph=True`` with an error of its own."""
    outputs = compiled(*args)
    for node in {getattr(output, "grad_fn", None) for output in outputs} - {None}:
        node.register_prehook(_refuse_create_graph)  # type: ignore[union-attr]
    return outputs


def _refuse_create_graph(gradients: Any) -> None:
    if torch.is_grad_enabled():
        ops.refuse_second_order()


def _example(spec: Spec) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.nn.Parameter(torch.empty(spec.shape, dtype=spec.dtype, device=spec.device), spec.requires_grad)
