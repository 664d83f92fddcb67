"""Skip the match for a graph that holds a whole call, of a model or of one block, and is called as it was before.

The key holds all that the match reads, apart from the parameters and the inputs' history, which are checked. It lives
in Dynamo's cache, so it knows modules only by id, and never keeps a model alive.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from mhc_compile.backend.binding import Binding
from mhc_compile.compat.modules import own_weight
from mhc_compile.distributed import ranks
from mhc_compile.model import mixers
from mhc_compile.model.plan import PLAN_KEY, WRAPPED, plan_of
from mhc_compile.runtime import contexts
from mhc_compile.runtime.calls import Opening, serials
from mhc_compile.runtime.states import ChainPosition

KEPT = 4096  # matches for one graph


class MatchCache:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}

    def resolve(self, binding: Binding) -> Binding:
        situation = _Situation(binding)
        known = self._known.get(situation.key)
        if known is not None and known.restore(situation):
            return binding
        if binding.resolve().layout is not None and situation.key is not None and _can_be_kept(situation):
            if len(self._known) >= KEPT:
                self._known.clear()
            self._known[situation.key] = _Known(situation)
        return binding


class _Situation:
    """A call of the graph, as the match would see it. ``key`` is None where it would read more."""

    key: Hashable = None

    def __init__(self, binding: Binding) -> None:
        self.binding, (call, tape, options, *_) = binding, binding.context
        if not binding.captured.is_whole or tape.observer is not None or contexts.disabled.get() or ranks.has_group():
            return
        self.root, path = binding.match.root(call), call.path
        self.modules: list[Any] = [*binding.called, *[outer.module for outer in path]]
        self.records = [module.__dict__.get(PLAN_KEY) for module in self.modules]
        self.arriving: list[ChainPosition] = []
        inputs: list[Any] = []
        for tensor in binding.inputs.values() if tape.may_hold_streams() else ():
            _, value, pending, _ = tape.entry(tensor, call)
            state = pending and pending.state
            if value.is_open or (pending and not (state and state.at.root == self.root.serial)):
                return
            self.arriving += [state.at] if state else []
            inputs.append(
                state and (*state.at[:5], state.at.kinds, state.dtype, state.gates.dtype, tensor.requires_grad)
            )
        progress = self._progress() if self.root.has_begun_sites else ()
        self.records += [options, *[outer.module.__dict__.get(WRAPPED) for outer in path]]
        calls = [(outer.method, outer.options is None, outer.unrecorded, outer.attached_during_call) for outer in path]
        self.key = *map(id, self.modules), *map(id, self.records), *calls, *inputs, *progress

    def _progress(self) -> list[Any]:
        """How far the forward pass has come with the slots that the graph could run."""
        state, call = self.root.forward_pass, self.binding.context.call
        found: list[Any] = [state.ran(call), state.displaced(call)]
        for module, plan in zip(self.modules, self.records, strict=True):
            if plan is not None and plan.slots:
                found += [state.used(at.opening, module) for at in self.arriving]
                found += [state.opening(plan.slots[number].chain) is None for number in plan.openings]
        return found


def _can_be_kept(situation: _Situation) -> bool:
    """Whether each site has simply opened its chain or gone on with it, and the graph's call is over."""
    binding, root, call = situation.binding, situation.root, situation.binding.context.call
    if binding.has_read_history or (call.module is not None and not binding.holds_all_of(call)):
        return False
    if not {owner for owner, _ in binding.mixers}.issubset(situation.modules):
        return False
    if all(binding.holds_all_of(site.root) for site in binding.sites.values()) and not binding.leaving:
        return True
    opened = [site.slot for site in binding.sites.values() if site.opener is not None]
    chains = [slot.chain for slot in opened] + [at.chain for at in situation.arriving]
    return (
        all(site.root is root for site in binding.sites.values())
        and not any(slot.position or root.forward_pass.opening(slot.chain) for slot in opened)
        and len(set(chains)) == len(chains)
        and all(at.age > call.serial for at in binding.leaving)
    )


class _Known:
    def __init__(self, situation: _Situation) -> None:
        binding, call = situation.binding, situation.binding.context.call
        places = {module: place for place, module in enumerate(situation.modules)}
        self._records = situation.records  # held, so that their ids stay theirs
        self.layout, self.leaving = binding.layout, binding.leaving
        self.ran_layer, self.ran_branch = bool(call.active), call.ran_branch
        self.unrelated, self.ran = binding.unrelated_inputs(), binding.match.forward_pass(situation.root).ran(call)
        self.mixers = [
            (places[owner], name, [f"{name}_{part}" for part in mixers.parts(plan_of(owner).architecture.rule)])  # type: ignore[union-attr]
            for owner, name in binding.mixers
        ]
        self.forms = _forms([tensor for mixer in binding.mixers.values() for tensor in mixer])
        outlasting = [site for site in binding.sites.values() if self.leaving or not binding.holds_all_of(site.root)]
        self.sites = [(places[site.owner], site.number, site.slot, site.opener is not None) for site in outlasting]

    def restore(self, situation: _Situation) -> bool:
        """Give the binding what its match would find. False if that may be something else."""
        binding, root, modules = situation.binding, situation.root, situation.modules
        found = {
            (modules[place], name): [own_weight(modules[place], key) for key in keys]
            for place, name, keys in self.mixers
        }
        if _forms([tensor for mixer in found.values() for tensor in mixer]) != self.forms:
            return False
        if not binding.are_unrelated(self.unrelated):
            return False
        state, call = binding.match.forward_pass(root), binding.context.call
        openings = {at.chain: at.opening for at in situation.arriving}
        for place, number, slot, opens in self.sites:
            if opens:
                openings[slot.chain] = next(serials)
                state.note_opening(
                    slot.chain, Opening(openings[slot.chain], frozenset(item.serial for item in call.path))
                )
            state.note_site(call, modules[place], number, openings[slot.chain], slot.chain, slot.position)
        state.note_ran(call, self.ran)
        ages = {age: next(serials) for age in sorted({at.age for at in self.leaving})}
        binding.leaving = [
            at._replace(root=root.serial, opening=openings[at.chain], age=ages[at.age]) for at in self.leaving
        ]
        binding.layout, binding.mixers = self.layout, found
        if self.ran_layer:
            call.note_layer()
        if self.ran_branch:
            call.note_inner_branch()
        return True


def _forms(parameters: Sequence[Tensor | None]) -> list[object]:
    return [
        item if item is None else (type(item), item.dtype, item.requires_grad, item.device, item.shape)
        for item in parameters
    ]
