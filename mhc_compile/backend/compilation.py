"""One Dynamo graph from capture to callable: detect, match with the plan, rewrite, compile."""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from mhc_compile import decisions, kernels, ops
from mhc_compile.backend import fallback
from mhc_compile.backend.binding import Binding
from mhc_compile.backend.cached import MatchCache
from mhc_compile.backend.captured import Captured
from mhc_compile.backend.flows import Flows
from mhc_compile.compat import dynamo, inductor, modes, modules, tensors
from mhc_compile.distributed import shards
from mhc_compile.eager import discovery, methods
from mhc_compile.eager.discovery import Change
from mhc_compile.errors import MHCError
from mhc_compile.model import attach
from mhc_compile.passes import nodes, pipeline, regions
from mhc_compile.passes.layout import Arrival, Layout, Spec
from mhc_compile.passes.recompute import Block
from mhc_compile.runtime import contexts, search
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.matching import Match, Unsearched, mixer_path

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


class Compilation:
    """The callable that the backend returns. It finds each call's mixers and streams, and runs the graph.

    Its guard only reads. Where a model has not been searched for sites, the guard fails, and the compilation searches:

        Dynamo traces -> the graph shows an unsearched add -> discovery attaches mixers -> Dynamo traces again

    An error is kept for the call to raise. Raised here it would be wrapped, or swallowed under ``suppress_errors``.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], compiler: Compiler | None) -> None:
        frame, context = dynamo.Frame(), contexts.current()
        self.before = self.after = module
        self.captured = Captured(module, frame)
        self.layout: Layout | None = None
        self.blocks: list[Block] = []
        self.with_backward = torch.is_grad_enabled() or any(map(dynamo.sets_grad, self.captured.body))
        self._matches = MatchCache()
        self._grown = False
        self._found = threading.local()  # what the guard has just found, for the run that follows it

        called, inputs = self.captured.read(frame.locals)
        bound: Binding | MHCError
        try:
            if self._expose(context, called, [item for item, _ in frame.modules().values()]):
                frame.restart()
            bound = self._search_and_bind(context, frame.locals)
            for connection in bound.layout.connections if bound.layout else ():
                example = nodes.example(connection.add)
                kernels.require(
                    connection.tuning.kernels, connection.rule, example.device, connection.stream_dtype(example)
                )
            if bound.layout and (tuning := bound.layout.spelled):
                for step in self.captured.found.spelled.steps:
                    dtype = tuning.stream_dtype or step.streams.dtype
                    kernels.require(tuning.kernels, step.rule, nodes.device(step.streams.node), dtype)
        except MHCError as error:
            bound, context.call.outside.found_sites = error.with_traceback(None), True
        if self._grown:
            frame.restart()  # Dynamo guards on what attaching changes, so this spares the second call a recompile
        if isinstance(bound, Binding) and bound.layout is not None:
            self.layout = bound.layout
            names = {mixer: site for site in bound.sites.values() for mixer in (site.opener, site.mixer)}
            self._names = [re.sub(r"\W", "_", mixer_path(names[mixer].root, mixer)) for mixer in bound.mixers]
            self._flows = Flows(self.captured.found, inputs.keys(), bound.sites, bound.in_branches())
            self._compiled = self._build(bound.layout, examples, compiler)
            decisions.log(self.describe(bound), self.after)
        self._refused = isinstance(bound, MHCError)
        description = "mhc: the modules' plans, their mixers and the incoming streams fit this graph"
        frame.guard(self._guard, self._keep_for_call, description)
        self._found.bound = bound

    def describe(self, bound: Binding, args: Sequence[Any] = ()) -> decisions.Run:
        return decisions.Run(bound, self.blocks, self.captured.graph_break, args, bound.layout and bound.layout.spelled)

    def _expose(self, context: Context, called: Sequence[nn.Module], touched: Sequence[nn.Module]) -> bool:
        """Change the model so that a second trace shows its adds, and whose they are. False if it already does."""
        captured, outer = self.captured, [call.module for call in context.call.path]

        def around(node: fx.Node) -> list[Any]:
            return [*outer, *(called[index] for index in captured.paths[node])]

        paths = [path for node in captured.fused_layers() if (path := around(node))]
        kinds = {(path[0], type(path[-1])) for path in paths}  # their like too, which would each cost a recompile
        fused = {item for top, kind in kinds for item in top.modules() if type(item) is kind}
        fused = {module for module in fused if not modules.has_forward_pre_hook(module, attach.keep_unfused)}
        unwrapped = list(methods.unwrapped(captured.found, around, touched))
        with Change(context.tape.observer) as change:
            for module in fused:
                change.protect(module)
                module.register_forward_pre_hook(attach.keep_unfused)
            for module, name in unwrapped:
                change.wrap_method(module, name)
        return bool(fused or unwrapped)

    def _search_and_bind(self, context: Context, scope: dict[str, Any]) -> Binding:
        """Match the graph with this call. Modules that have not been searched for sites are searched first."""
        bind = functools.partial(Binding, self.captured, context, scope)
        binding, searched = bind(Match(tentative=True)), set()
        if not all(map(binding.holds_all_of, context.call.path)):
            self._grown |= discovery.at_first_sight(context)
        while True:
            try:
                return bind(Match(tentative=True)).resolve()
            except Unsearched as unsearched:
                root = unsearched.root
            if root.module in searched:
                raise discovery.unsearchable(root.module, "running it once more did not reach them")
            searched.add(root.module)
            try:
                found = search.draft(bind, binding.holds_all_of)
            except Unsearched as unsearched:
                discovery.during(unsearched.root, context)
            else:
                with Change(context.tape.observer) as change:
                    discovery.cover(change.attach(found, filter(None, [*binding.called, context.call.module])))
            self._grown = True

    def _guard(self, scope: dict[str, Any]) -> bool:
        if self._refused:  # Dynamo tries a new graph's guards before its first call
            return True
        paused = modes.pause()
        try:
            self._found.bound = bound = self._match(contexts.current(), scope)
        except Unsearched:
            return False
        finally:
            modes.resume(paused)
        return bound is not None

    def _keep_for_call(self, error: BaseException) -> bool:
        """Any graph of the frame can raise it."""
        self._found.bound = error.with_traceback(None) if isinstance(error, MHCError) else error
        return True

    def _match(self, context: Context, scope: dict[str, Any]) -> Binding | None:
        """None if this call needs another graph."""
        bound = self._matches.resolve(Binding(self.captured, context, scope, Match(tentative=True)))
        return bound if bound.layout is None or bound.layout == self.layout else None

    def _rewrite(self, layout: Layout) -> fx.GraphModule:
        graph, self.blocks = pipeline.run(self.captured.found, layout, self._names, self.with_backward)
        if layout.spelled is None:
            shards.run_on_shards(graph, self.captured.found, layout)
        return regions.assemble(graph)

    def _build(self, layout: Layout, examples: Sequence[Any], compiler: Compiler | None) -> Callable[..., Any]:
        if layout == Layout():
            return self.before.forward if compiler is None else compiler(self.before, list(examples))
        self.after = module = self._rewrite(layout)
        if compiler is None:
            return module.forward
        inputs = [*examples, *(inductor.fake(_example(spec), static=True) for mixer in layout.mixers for spec in mixer)]
        for arrival in layout.arrivals:
            inputs += self._arrival_examples(arrival)
        placeholders = module.graph.find_nodes(op="placeholder")
        for node, value in list(zip(placeholders, inputs, strict=True))[len(examples) :]:
            node.meta["example_value"] = value
        inductor.inherit_from_dynamo(module, self.before, layout.split_inputs(placeholders)[1])
        with inductor.cache_tag(ops.source_digest()):
            return compiler(module, inputs)

    def _arrival_examples(self, arrival: Arrival) -> list[Tensor]:
        """Streams and gates with the token sizes, symbolic or not, of the input that they come with."""
        trunk = nodes.example(list(self.captured.inputs)[arrival.input])
        tokens = inductor.fake(tensors.local(trunk).detach(), static=False).movedim(arrival.axis, -1)[..., 0]
        examples = []
        for spec in (arrival.streams, arrival.gates):
            spread = tokens[(..., *[None] * len(spec.shape))].expand(*tokens.shape, *spec.shape)
            example = spread.to(spec.dtype).clone(memory_format=torch.contiguous_format)
            examples.append(example.requires_grad_(spec.requires_grad))
        return examples

    def __call__(self, *args: Any) -> Sequence[Any]:
        if (bound := vars(self._found).pop("bound", None)) is None:
            raise MHCError(
                "An mHC graph ran without its guards, which find each call's mixers. Do not use skip_guard_eval_unsafe "
                "or guard_filter_fn on a model with mixers."
            )
        if isinstance(bound, BaseException):
            self._refused = False
            raise bound
        paused = modes.pause()
        try:
            if bound.layout is None:
                return fallback.run(bound, args)
            if (observer := bound.context.tape.observer) is not None:
                observer.graph(self, bound, args)
            return bound.run(self._run, args, self._flows)
        finally:
            modes.resume(paused)

    def _run(self, *inputs: Any) -> Any:
        """A compiled backward hides our ops, and would answer ``create_graph=True`` with an error of its own."""
        outputs = self._compiled(*inputs)
        if self.with_backward and self.after is not self.before:
            for node in {getattr(output, "grad_fn", None) for output in outputs}:
                if inductor.is_compiled_backward(node):
                    node.register_prehook(_refuse_create_graph)  # type: ignore[union-attr]
        return outputs


def _refuse_create_graph(gradients: Any) -> None:
    if torch.is_grad_enabled():
        ops.refuse_second_order()


def _example(spec: Spec) -> Tensor:
    with torch.inference_mode(False):
        return nn.Parameter(torch.empty(spec.shape, dtype=spec.dtype, device=spec.device), spec.requires_grad)
