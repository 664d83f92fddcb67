"""Skip the match for a graph that holds whole forward passes and sees the same plans again, as in decoding.

A shortcut lives in Dynamo's cache, so it knows modules only by id, and never keeps a model alive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributed, nn

from mhc_compile.compat.modules import own_parameter
from mhc_compile.model import mixers
from mhc_compile.model.plan import PLAN_KEY
from mhc_compile.runtime import calls, carry
from mhc_compile.runtime.binding import Binding
from mhc_compile.runtime.calls import Stack
from mhc_compile.runtime.guards import COVERED
from mhc_compile.runtime.resolve import UNPLANNED


@dataclass(frozen=True, slots=True)
class Repeat:
    """A call that repeats an earlier one."""

    stack: Stack
    parameters: list[Tensor]

    def run(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Sequence[Any]:
        self.stack.invocation.found[0] = self.stack.invocation.has_sites = True
        for call in self.stack.calls:
            call.vouched = True
        return compiled(*args, *self.parameters)


def _is_alone(stack: Stack) -> bool:
    """Whether nothing outside the graph can bear on the match."""
    started = any(call.has_sites or call.branch is not None for call in stack.calls)
    return len(stack.calls) <= 1 and not started and not (distributed.is_available() and distributed.is_initialized())


def _forms(parameters: Sequence[Any]) -> list[object]:
    return [
        item if item is None else (type(item), item.dtype, item.requires_grad, item.device, item.shape)
        for item in parameters
    ]


class Shortcut:
    def __init__(self, bound: Binding, called: Sequence[nn.Module]) -> None:
        modules = [*called, *(call.module for call in bound.scene.stack.calls)]
        self._plans = [vars(module).get(PLAN_KEY) for module in modules]  # held, so that their ids stay theirs
        self._key = [*map(id, modules), *map(id, self._plans)]
        places = {id(module): place for place, module in enumerate(modules)}
        self._names = [
            (places[id(owner)], f"{name}_{part}") for owner, name in bound.resolved.mixers for part in mixers.PARTS
        ]
        self._forms = _forms([getattr(modules[place], name) for place, name in self._names])

    @classmethod
    def of(cls, bound: Binding, called: Sequence[nn.Module]) -> "Shortcut | None":
        """The shortcut to a binding that has not run yet, if it has no effect beyond its own call."""
        resolved, scene = bound.resolved, bound.scene
        passes = all(placed.holder in resolved.vouched for placed in resolved.placed.values())
        covered = all(COVERED in vars(module) for module in scene.called)
        settled = covered and not scene.draft.plans and set(resolved.declined.values()) <= {UNPLANNED}
        closed = not resolved.departures and not resolved.openings and not any(scene.received.values())
        whole = all(call in resolved.vouched for call in scene.stack.calls) and list(called) == scene.called
        ran = {placed.owner for placed in resolved.placed.values()}  # LayerDrop may skip an opening mixer's owner
        usable = (
            ran
            and ran.issuperset(owner for owner, _ in resolved.mixers)
            and passes
            and settled
            and closed
            and whole
            and _is_alone(scene.stack)
        )
        return cls(bound, called) if usable else None

    def take(self, called: Sequence[nn.Module], inputs: Sequence[Tensor]) -> Repeat | None:
        stack = calls.current()
        if not _is_alone(stack) or any(carry.carries.get(tensor) is not None for tensor in inputs):
            return None
        modules: list[Any] = [*called, *(call.module for call in stack.calls)]
        if [*map(id, modules), *(id(module.__dict__.get(PLAN_KEY)) for module in modules)] != self._key:
            return None
        parameters: list[Any] = [own_parameter(modules[place], name) for place, name in self._names]
        return Repeat(stack, parameters) if _forms(parameters) == self._forms else None
