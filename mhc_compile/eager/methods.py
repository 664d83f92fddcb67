"""Methods that hold adds and are called directly, as in ``block.forward(x)``. Only a wrapper shows such a call."""

import inspect
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

from torch import fx, nn

from mhc_compile.compat import frames, tensors
from mhc_compile.errors import MHCError
from mhc_compile.model import branches, mixers
from mhc_compile.model.methods import adds
from mhc_compile.model.plan import COVERED, plan_of
from mhc_compile.model.wrappers import REPLACED, bypassed, is_wrapper, wrapped_of
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import Detection
from mhc_compile.runtime import contexts
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.matching import Match
from mhc_compile.runtime.search import defines


def unwrapped(
    found: Detection, around: Callable[[fx.Node], Sequence[nn.Module]], known: Collection[nn.Module]
) -> Iterator[tuple[nn.Module, str]]:
    """The methods of ``known`` modules to wrap, so that a second look shows whose adds these are."""
    seen: set[tuple[type, tuple[nodes.Line, ...]]] = set()
    for candidate in found.candidates.values():
        caller, lines = next(reversed(around(candidate.add)), None), tuple(nodes.lines(candidate.add))
        if (type(caller), lines) in seen:
            continue
        seen.add((type(caller), lines))
        for line in reversed(lines):
            if defines(type(caller), line):
                break
            classes = {cls for cls in set(map(type, known)) if defines(cls, line)}
            for module in (module for module in known if type(module) in classes and line.function != "__call__"):
                plan = plan_of(module)
                if line.function not in wrapped_of(module).methods:
                    yield from [] if caller is not None and COVERED in vars(caller) else [(module, line.function)]
                elif plan is not None and plan.holds_adds and line is not lines[0]:
                    refuse_bypass(module, line.function)
            if classes:
                break


def require_owner(branch: Call) -> None:
    """Refuse the call of a branch whose owner's method is running without its wrapper."""
    in_wrapper = contexts.is_set()
    if in_wrapper and branch.parent and (plan := plan_of(branch.parent.module)) is not None and plan.slots:
        return
    wrapped = {outer.module for outer in branch.path} if in_wrapper else set()
    frame: Any = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not frames.BACKWARD:
        scope = frame.f_locals if code.co_flags & inspect.CO_OPTIMIZED else {}
        for name, owner in list(scope.items()):
            plan = plan_of(owner) if issubclass(type(owner), nn.Module) and owner not in wrapped else None
            if plan is None or not _has_site_around(owner, branch):
                continue
            forward, is_self = vars(owner).get("forward"), code.co_varnames[:1] == (name,)
            runs_forward = code is getattr(getattr(forward, "func", forward), "__code__", None)
            if not is_wrapper(forward) and (runs_forward or (is_self and code is frames.MODULE_CALL)):
                raise MHCError(REPLACED.format(type(owner).__name__))
            if is_self and code.co_name in ("forward", *plan.methods):
                refuse_bypass(owner, code.co_name)
        frame = frame.f_back
    if not in_wrapper and threading.current_thread() is not threading.main_thread():  # its caller shows on no stack
        for owner in (owner for owner in bypassed() if _has_site_around(owner, branch)):
            raise MHCError(REPLACED.format(type(owner).__name__))


def _has_site_around(owner: nn.Module, branch: Call) -> bool:
    if (plan := plan_of(owner)) is None or Match().is_off(owner):
        return False
    return any(inner is branch.module for item in branches.of(owner, plan) for inner in item.modules())


def require_no_add(module: nn.Module, given: Any, frame: Any) -> None:
    """For the branch of a plain function's site: refuse an eager call whose result may yet be added to its input."""
    if Match().is_off(module):
        return
    shapes, is_nearest = {item.shape for item in tensors.floats_among(given)}, True
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("torch."):
            if (is_nearest or any(item.shape in shapes for item in contexts.tensors_of(frame))) and _adds_later(frame):
                break
            is_nearest = False
        frame = frame.f_back
    if frame is not None and mixers.have_moved(module):
        raise MHCError(
            f"This {type(module).__name__} has trained mixers for an add in a plain function. An eager call cannot see "
            f'that add, so {frame.f_code.co_name} would skip them. Compile it with backend="mhc", or move the add into '
            "a module. To run it as it is, use mhc_compile.disabled."
        )


def _adds_later(frame: Any) -> bool:
    is_script = not frame.f_code.co_flags & inspect.CO_OPTIMIZED  # its later lines are about other things
    end = max(end for _, end, line in frame.f_code.co_lines() if not is_script or line == frame.f_lineno)
    return adds(frame.f_code, range(frame.f_lasti, end))


def refuse_bypass(module: nn.Module, name: str) -> NoReturn:
    raise MHCError(
        f"{type(module).__name__}.{name} has mHC sites, but was called through its class, or was bound before the "
        f"mixers were attached, and so would run as plain residual code. Call module.{name}(...) or module(...)."
    )
