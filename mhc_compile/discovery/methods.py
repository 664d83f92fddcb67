"""Methods that hold adds and are called directly, as in ``block.forward(x)``. Only a wrapper shows such a call."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NoReturn

from torch import fx, nn

from mhc_compile.discovery.search import defines
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import COVERED, WRAPPED, plan_of
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import Detection


def unwrapped(
    found: Detection, around: Callable[[fx.Node], Sequence[nn.Module]], known: Collection[nn.Module]
) -> Iterator[tuple[nn.Module, str]]:
    """The methods of ``known`` modules to wrap, so that a second look shows whose adds these are."""
    seen: set[tuple[type, tuple[nodes.Line, ...]]] = set()
    for candidate in found.candidates:
        caller, lines = next(reversed(around(candidate.add)), None), tuple(nodes.lines(candidate.add))
        if not candidate.readers or (type(caller), lines) in seen:
            continue
        seen.add((type(caller), lines))
        for line in reversed(lines):
            if defines(type(caller), line):
                break
            classes = {cls for cls in set(map(type, known)) if defines(cls, line)}
            for module in (module for module in known if type(module) in classes and line.function != "__call__"):
                wrapped, plan = vars(module).get(WRAPPED), plan_of(module)
                if wrapped is None or line.function not in wrapped.methods:
                    yield from [] if caller is not None and COVERED in vars(caller) else [(module, line.function)]
                elif plan is not None and plan.holds_adds and line is not lines[0]:
                    refuse_bypass(module, line.function)
            if classes:
                break


def refuse_bypass(module: nn.Module, name: str) -> NoReturn:
    raise MHCError(
        f"{type(module).__name__}.{name} has mHC sites, but was called through its class, or was bound before the "
        f"mixers were attached, and so would run as plain residual code. Call module.{name}(...) or module(...)."
    )
