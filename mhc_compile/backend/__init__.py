"""The ``torch.compile`` backend, and what gives any other backend the rewritten graphs of a model with mixers."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import fx, nn

from mhc_compile import entry
from mhc_compile.backend.compilation import Compilation, Compiler
from mhc_compile.compat import dynamo, frames, functions, inductor, modes, patches
from mhc_compile.eager import discovery
from mhc_compile.eager.runner import RUNNER
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.model import scope, wrappers
from mhc_compile.options import Options
from mhc_compile.runtime import contexts

__all__ = ["backend", "entry"]

_warned: weakref.WeakSet[Any] = weakref.WeakSet()


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """``torch.compile(model, backend="mhc")``."""
    parsed = _parse({"mode": mode, "options": options})
    compilation = Compilation(
        module, examples, lambda graph, inputs: inductor.compile_graph(graph, inputs, parsed.inductor)
    )
    if parsed.architecture.get("streams") != 1:
        _warn_unless_found(compilation)
    return compilation


def without_compiler(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """A backend that runs the rewritten graph as it is."""
    return Compilation(module, examples, None)


def _parse(keywords: Mapping[str, Any]) -> Options:
    return Options.parse({"mode": keywords.get("mode"), **(keywords.get("options") or {})})


@contextlib.contextmanager
def _compiling(model: Any, keywords: Mapping[str, Any]) -> Iterator[Callable[[FrameType], object]]:
    options = functools.cache(lambda: _parse(keywords))
    if getattr(model, "__name__", "forward") != "forward" and model.__name__ in frames.WHOLE_CALLS:
        model = getattr(model, "__self__", None)  # as in model.compile()
    if isinstance(model, nn.Module):
        wrappers.stop_waiting(model)  # torch looks at its forward
    yield lambda frame: _enter(frame, options())
    with contextlib.suppress(MHCError):  # the call reports a bad option
        if isinstance(model, nn.Module) and model not in scope.searched and options().architecture.get("streams") != 1:
            wrappers.await_first_call(model, options())


def _enter(frame: FrameType, options: Options) -> Callable[[], object]:
    """The recorder is on beneath each compiled call, and runs whatever Dynamo leaves out."""
    context, leave = contexts.enter_compiled(frame, options)
    paused = modes.pause()
    try:
        discovery.before_call(context, discovery.at_first_sight)
        if context.arguments is not None:
            context.tape.record_inputs(context.arguments[1:], context.call)
    except BaseException:
        leave()
        raise
    finally:
        modes.resume(paused)
    if paused is not None:
        return leave
    modes.push(RUNNER)
    return lambda: (modes.pause(), leave())


def _before(other: Compiler) -> Compiler:
    if dynamo.innermost(other) is without_compiler:
        return other
    return lambda module, examples: Compilation(module, examples, other)


def _has_own_streams() -> bool:
    """Whether the running call is that of a model with hand-written mHC, under this backend."""
    context = contexts.current()
    return context.options is not None and any(scope.searched.get(call.module) for call in context.call.path)  # type: ignore[arg-type]


def _warn_unless_found(compilation: Compilation) -> None:
    """A later graph may still have sites, so the verdict waits until the outermost call returns."""
    context = contexts.current()
    outside, path = context.call.outside, context.call.path
    if context.tape.observer is None and not frames.in_backward() and not outside.warns and not _has_own_streams():
        outside.warns = True
        subject = path[0].module if path else compilation.captured.code
        weakref.finalize(outside, _warn, vars(outside), subject).atexit = False


def _warn(outside: Mapping[str, Any], subject: Any) -> None:
    if not outside.get("found_sites") and subject not in _warned:
        _warned.add(subject)
        warnings.warn(
            'backend="mhc" found no residual add to rewrite, so this runs as the plain model under Inductor. '
            "mhc_compile.explain(model, args) lists the adds that were left alone, and why.",
            MHCWarning,
            stacklevel=2,
        )


frames.never_compile(_warn, nor_callees=True)
patches.around_compiling(backend, _compiling)
patches.before_other_backends(backend, _before)
patches.trace_past_our_mode()
patches.trace_checkpoints_with_side_effects((backend, without_compiler))
patches.trace_past_profiler_ranges((backend, without_compiler))
functions.keep_in_graphs(_has_own_streams)
inductor.split_after_rewrite(lambda compiler: dynamo.innermost(compiler) is backend)
