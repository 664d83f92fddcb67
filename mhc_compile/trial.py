"""One watched run of a model, as ``explain`` and ``diagnose`` make it. All that it attaches is taken off again."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from mhc_compile import backend, wrappers
from mhc_compile.backend.binding import Binding
from mhc_compile.backend.compilation import Compilation
from mhc_compile.compat import dynamo, frames, modes
from mhc_compile.discovery import state
from mhc_compile.discovery.growth import Change
from mhc_compile.options import Options
from mhc_compile.runtime import stack
from mhc_compile.runtime.matching import Sighting, Site
from mhc_compile.runtime.tape import Tape

_captures: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


class Trial:
    """The tape's observer. A subclass overrides the events that it needs."""

    def __init__(self) -> None:
        self.changes: list[Change] = []

    def graph(self, compilation: Compilation, binding: Binding, args: Sequence[Any]) -> None:
        """A graph is about to run."""

    def opened(self, site: Site, mixer: Sequence[Tensor], gates: Tensor, statistics: Tensor) -> None:
        """The recorder has run a chain's opening read."""

    def written(
        self, site: Site, mixer: Sequence[Tensor], used: Tensor, streams: Tensor, gates: Tensor, statistics: Tensor
    ) -> None:
        """The recorder has run a write with the gates ``used``, and the next read."""

    def declined(self, seen: Sighting, reason: str) -> None:
        """The recorder has left a residual add plain."""

    def run(self, model: Any, args: Any, kwargs: Mapping[str, Any] | None, options: Options, compiled: bool) -> None:
        """Call the model in eval mode, eagerly or through Dynamo without Inductor."""
        args, kwargs = state.arguments(model, args, kwargs)
        if compiled:
            key = type(model) if isinstance(model, nn.Module) else getattr(model, "__code__", type(model))
            if key not in _captures:
                _captures[key] = dynamo.capture(wrappers.new_entry(key), backend.without_compiler)
        with contextlib.ExitStack() as around:
            around.enter_context(state.preserved(model, (args, kwargs), training=False))
            around.callback(lambda: [change.undo() for change in reversed(self.changes)])
            around.enter_context(dynamo.no_recompile_limit() if compiled else frames.uncompiled())
            args, kwargs = state.private_copy(args, kwargs)
            function, args = (_captures[key], (model, *args)) if compiled else (model, args)
            with modes.only(wrappers.runner):
                stack.within(stack.outside(Tape(observer=self), options), function, *args, **kwargs)
