"""One watched run of a model, as ``explain`` and ``diagnose`` make it. All that it attaches is taken off again."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from mhc_compile import backend
from mhc_compile.backend.binding import Binding
from mhc_compile.backend.compilation import Compilation
from mhc_compile.compat import dynamo, frames, modes
from mhc_compile.eager.discovery import Change
from mhc_compile.eager.runner import RUNNER
from mhc_compile.model import preserving
from mhc_compile.options import Options
from mhc_compile.runtime import contexts
from mhc_compile.runtime.adds import AddInCall
from mhc_compile.runtime.matching import Site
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

    def declined(self, seen: AddInCall, reason: str) -> None:
        """The recorder has left a residual add plain."""

    def _undo(self) -> None:
        for change in reversed(self.changes):
            change.undo()

    def run(
        self, model: Any, args: Any, kwargs: Mapping[str, Any] | None, options: Options | None, compiled: bool
    ) -> None:
        """Call the model in eval mode, eagerly or through Dynamo without Inductor."""
        args, kwargs = preserving.arguments(model, args, kwargs)
        if compiled:
            key = type(model) if isinstance(model, nn.Module) else getattr(model, "__code__", type(model))
            if key not in _captures:
                _captures[key] = dynamo.capture(frames.new_entry(key), backend.without_compiler)
        with contextlib.ExitStack() as around:
            around.enter_context(preserving.preserved(model, (args, kwargs), training=False))
            around.callback(self._undo)
            around.enter_context(dynamo.no_recompile_limit() if compiled else frames.uncompiled())
            args, kwargs = preserving.private_copy(args, kwargs)
            function, args = (_captures[key], (model, *args)) if compiled else (model, args)
            with modes.only(RUNNER):
                contexts.within(contexts.outside(Tape(observer=self), options), function, *args, **kwargs)
