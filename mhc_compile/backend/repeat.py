"""Skip the match for a graph that holds whole forward passes and sees the same plans again, as in decoding.

It lives in Dynamo's cache, so it knows modules only by id, and never keeps a model alive.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, distributed, nn

from mhc_compile.backend.binding import Binding
from mhc_compile.compat.modules import own_weight
from mhc_compile.model import mixers
from mhc_compile.model.plan import PLAN_KEY
from mhc_compile.runtime import carry
from mhc_compile.runtime.calls import Call, Progress
from mhc_compile.runtime.stack import Context


def _is_alone(context: Context, inputs: Iterable[Tensor]) -> bool:
    """Whether nothing outside the graph can bear on the match."""
    call, tape = context.call, context.tape
    return (
        (call.parent is None or call.parent.parent is None)
        and call.progress == Progress()
        and not tape.sites
        and tape.observer is None
        and not (distributed.is_available() and distributed.is_initialized())
        and all(carry.receive(tensor) is None for tensor in inputs)
    )


def _forms(parameters: Sequence[Tensor | None]) -> list[object]:
    return [
        item if item is None else (type(item), item.dtype, item.requires_grad, item.device, item.shape)
        for item in parameters
    ]


def _key(modules: Sequence[object]) -> list[int]:
    return list(map(id, [*modules, *[module.__dict__.get(PLAN_KEY) for module in modules if module is not None]]))


class Again(NamedTuple):
    call: Call
    progress: Progress
    mixers: list[Tensor]

    def commit(self) -> list[Tensor]:
        self.call.progress, self.call.outside.notes["found"] = self.progress, True
        return self.mixers


class Repeat:
    def __init__(self, binding: Binding, modules: list[nn.Module | None]) -> None:
        self._plans = [getattr(module, PLAN_KEY, None) for module in modules]  # held, so that their ids stay theirs
        self._key, self._progress = _key(modules), binding.match.progress(binding.context.call)
        places = {module: place for place, module in enumerate(modules)}
        self._names = [(places[owner], f"{name}_{part}") for owner, name in binding.mixers for part in mixers.PARTS]
        self._forms = _forms([tensor for mixer in binding.mixers.values() for tensor in mixer])

    @classmethod
    def of(cls, binding: Binding) -> "Repeat | None":
        """For a binding that has not run yet, if it has no effect beyond its own call."""
        layout, context = binding.layout, binding.context
        modules = [*binding.called, context.call.module]
        usable = (
            layout is not None
            and layout.connections
            and not layout.departures
            and binding.captured.is_whole
            and all(binding.holds_all_of(site.holder) for site in binding.sites.values())
            and set(modules).issuperset(owner for owner, _ in binding.mixers)
            and _is_alone(context, binding.inputs.values())
        )
        return cls(binding, modules) if usable else None

    def again(self, context: Context, called: Sequence[nn.Module], inputs: Iterable[Tensor]) -> Again | None:
        """The match, if this call is like the first."""
        modules = [*called, context.call.module]
        if _key(modules) != self._key or not _is_alone(context, inputs):
            return None
        found = [own_weight(modules[place], name) for place, name in self._names]  # type: ignore[arg-type]
        return Again(context.call, self._progress, found) if _forms(found) == self._forms else None
