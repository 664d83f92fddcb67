"""Which of the slots that an add fits is due, and whether it continues a chain or opens one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from mhc_compile.model import scope
from mhc_compile.model.plan import Plan, Slot
from mhc_compile.passes import nodes
from mhc_compile.passes.facts import LAYER
from mhc_compile.passes.readings import Reading
from mhc_compile.runtime.adds import AddInCall, Fit
from mhc_compile.runtime.calls import Call, ForwardPass, Opening
from mhc_compile.runtime.states import SLICED, ChainPosition

# How a slot can be run, from the usual way to the least likely.
_NEXT, _OPENS, _OUT_OF_ORDER, _OPENS_AGAIN, _OPENS_LATE, _OPENS_LATE_AGAIN = range(6)

Choice = tuple[int, ChainPosition | None]  # a slot's number, and the chain that it continues


def is_whole(root: Call, plan: Plan | None) -> bool:
    """Whether the call is all of a forward pass, and not a method that may run several."""
    return root.is_pass or (plan is not None and root.method in plan.methods)


def _starts_at_layers(reading: Reading) -> bool:
    """Whether the skip was made from layers and weights, and from no tensor that could have lost its streams."""
    pending = [reading.root]
    for node in pending:
        if node.op == "placeholder" and not node.meta.get("static"):
            return False
        if not (node.meta.get("layer") or LAYER.fullmatch(nodes.name(node))):
            pending += [item for item in node.all_input_nodes if nodes.is_float(item) and item not in pending]
    return True


class Order(NamedTuple):
    """One add of one owner, in its forward pass."""

    seen: AddInCall
    reading: Reading
    owner: nn.Module
    slots: Sequence[Slot]
    root: Call
    state: ForwardPass
    plan_of: Callable[[nn.Module | None], Plan | None]

    def choose(self, fit: Fit, arriving: ChainPosition | None) -> Choice | None:
        best: tuple[int, Choice] | None = None
        for number in fit.numbers:
            continued = arriving if arriving is not None and self._links(arriving, self.slots[number]) else None
            way = self._way(number, fit, arriving, continued)
            if way == _NEXT:
                return number, continued
            if way is not None and (best is None or way < best[0]):
                best = way, (number, continued)
        return None if best is None else best[1]

    def _way(
        self, number: int, fit: Fit, arriving: ChainPosition | None, continued: ChainPosition | None
    ) -> int | None:
        slot, opening = self.slots[number], self.state.opening(self.slots[number].chain)
        if continued is not None:
            if self._has_run(number, continued.opening):
                return None
            return _NEXT if slot.position > continued.position else _OUT_OF_ORDER
        if opening is None or self.root.unrecorded:
            if opening is not None and self._has_run(number, opening.serial):
                return None
            return _OPENS if not slot.position else _OPENS_LATE if self._may_open_late(slot) else None
        if (arriving is None or arriving.root != self.root.serial) and self._may_open_again(number, fit, opening):
            return _OPENS_LATE_AGAIN if slot.position else _OPENS_AGAIN
        return None

    def _has_run(self, number: int, opening: int) -> bool:
        return bool(self.state.used(opening, self.owner) >> number & 1)

    def _holds_opener(self, module: nn.Module | None, slot: Slot) -> bool:
        return scope.opener(module, slot.chain, self.plan_of) is not None

    def _links(self, arriving: ChainPosition, slot: Slot) -> bool:
        """Streams from another call continue only a chain that is not meant to begin in this one."""
        root = self.root
        if arriving.chain != slot.chain or arriving.root == root.serial:
            return arriving.chain == slot.chain
        if slot.position <= arriving.position:
            return False
        plan, opening = self.plan_of(root.module), self.state.opening(slot.chain)
        if plan is None or not plan.root or not root.is_pass or not self._holds_opener(root.module, slot):
            return True
        if opening is not None and arriving.opening <= opening.serial:  # a block of this pass ran in another thread
            return opening.serial == arriving.opening
        return arriving.age > root.serial and not arriving.in_whole_pass

    def _may_open_late(self, slot: Slot) -> bool:
        """Whichever of a chain's sites runs first opens it, as under LayerDrop, with the chain's only opening mixer."""
        is_first = self.seen.history.lost() in (None, SLICED)  # or an earlier one has run in another thread
        holds_start = is_whole(self.root, self.plan_of(self.root.module)) or _starts_at_layers(self.reading)
        return is_first and holds_start and self._holds_opener(self.root.module, slot)

    def _may_open_again(self, number: int, fit: Fit, opening: Opening) -> bool:
        """A new call of what holds a chain's start, as of a Siamese encoder, runs the chain again."""
        slot, call, shape = self.slots[number], self.seen.call, nodes.shape(self.seen.add)
        later = (other for other in fit.numbers if other > number and self.slots[other].chain == slot.chain)
        if not all(self._has_run(other, opening.serial) for other in later) or shape[slot.axis :][:1] != (slot.width,):
            return False  # a loop is under way, and has lost its streams
        new = [item for item in (*self.root.below(call), *fit.called[:1]) if item.serial not in opening.calls]
        if not slot.position:
            return bool(new)
        return any(item is not call and self._holds_opener(item.module, slot) for item in new)
