"""Skip the match for a graph that holds whole forward passes and sees the same plans again, as in decoding.

It lives in Dynamo's cache, so it knows modules only by id, and never keeps a model alive.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from mhc_compile.backend.binding import Binding
from mhc_compile.compat.modules import own_weight
from mhc_compile.distributed import ranks
from mhc_compile.model import mixers
from mhc_compile.model.plan import PLAN_KEY
from mhc_compile.runtime import contexts, states
from mhc_compile.runtime.contexts import Context


def _is_alone(context: Context, inputs: Iterable[Tensor]) -> bool:
    """Whether nothing outside the graph can bear on the match."""
    call, tape = context.call, context.tape
    return (
        (call.parent is None or call.parent.parent is None)
        and not tape.sites
        and tape.observer is None
        and not contexts.disabled.get()
        and not ranks.has_group()
        and all(states.receive(tensor) is None for tensor in inputs)
    )


def _forms(parameters: Sequence[Tensor | None]) -> list[object]:
    return [
        item if item is None else (type(item), item.dtype, item.requires_grad, item.device, item.shape)
        for item in parameters
    ]


def _key(modules: Sequence[object]) -> list[int]:
    return list(map(id, [*modules, *[module.__dict__.get(PLAN_KEY) for module in modules if module is not None]]))


class CachedMatch:
    def __init__(self, binding: Binding, modules: list[nn.Module | None]) -> None:
        call = binding.context.call
        self._plans = [getattr(module, PLAN_KEY, None) for module in modules]  # held, so that their ids stay theirs
        self._key, self._ran = _key(modules), binding.match.forward_pass(call).ran(call)
        places = {module: place for place, module in enumerate(modules)}
        self._names = [(places[owner], f"{name}_{part}") for owner, name in binding.mixers for part in mixers.PARTS]
        self._forms = _forms([tensor for mixer in binding.mixers.values() for tensor in mixer])

    @classmethod
    def of(cls, binding: Binding) -> "CachedMatch | None":
        """For a binding that has not run yet, if it has no effect beyond its own call."""
        layout, context = binding.layout, binding.context
        modules = [*binding.called, context.call.module]
        usable = (
            layout is not None
            and layout.connections
            and not layout.departures
            and binding.captured.is_whole
            and all(binding.holds_all_of(site.root) for site in binding.sites.values())
            and set(modules).issuperset(owner for owner, _ in binding.mixers)
            and _is_alone(context, binding.inputs.values())
        )
        return cls(binding, modules) if usable else None

    def mixers(self, context: Context, called: Sequence[nn.Module], inputs: Iterable[Tensor]) -> list[Tensor] | None:
        """The graph's added inputs, if this call is like the first."""
        modules = [*called, context.call.module]
        if _key(modules) != self._key or not _is_alone(context, inputs):
            return None
        found = [own_weight(modules[place], name) for place, name in self._names]  # type: ignore[arg-type]
        return found if _forms(found) == self._forms else None

    def commit(self, context: Context) -> None:
        call = context.call
        call.outside.found_sites = True
        if self._ran:
            call.forward_pass.note_ran(call, self._ran)
