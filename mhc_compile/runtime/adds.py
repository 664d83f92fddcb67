"""An add as one call runs it, and the slots whose branch its summands come from."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from torch import fx, nn

from mhc_compile.compat import modules
from mhc_compile.model import branches, scope
from mhc_compile.model.branches import Branches
from mhc_compile.model.plan import HANDLE, Plan
from mhc_compile.options import Options
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import Candidate
from mhc_compile.passes.facts import LAYER
from mhc_compile.passes.readings import OTHER, SKIP, SKIP_AT_ALL, UNKNOWN, Reading, Source, is_add
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.states import ChainPosition


class History(Protocol):
    """What the nodes before an add stand for in this call: those of a graph, or those of a slice of the tape."""

    def call(self, node: fx.Node) -> Call: ...

    def weights(self, layer: fx.Node) -> Iterable[int]:
        """The ids of a layer's parameters and buffers."""

    def sources(self, reading: Reading) -> Iterable[tuple["History", Source]]:
        """The reading's, and then those before the graph."""

    def has_unknown(self, reading: Reading) -> bool: ...

    def arriving(self, reading: Reading) -> ChainPosition | None:
        """The chain that reaches the skip."""

    def lost(self) -> str | None:
        """Why none does, if that is known."""

    def candidate(self, add: fx.Node) -> Candidate | None:
        """What the detector makes of the add."""

    def is_candidate(self, reading: Reading) -> bool:
        """Also where the detector sees too little to tell."""

    def format1_waits(self, owner: nn.Module, number: int) -> int | None:
        """A slot's ``waits``, which format 1 did not store. None where the detector sees the whole sum."""

    @property
    def spells_mhc(self) -> bool: ...


class AddInCall(NamedTuple):
    add: fx.Node
    readings: list[Reading]
    call: Call  # the innermost around the add
    options: Options | None
    history: History

    def last_layer(self, reading: Reading) -> tuple[History, Source] | None:
        """The newest layer between the skip and the other summands. With one, the add is a residual."""
        sources = self.history.sources(reading)
        return next((pair for pair in sources if pair[1].is_layer and pair[1].made_from & SKIP), None)

    def is_parallel(self, reading: Reading) -> bool:
        """Whether the other summands hold a sum of whole tensors that this call has made after its last layers."""
        pending, size = [item for term in reading.split.others for item in term.tensors], nodes.shape(self.add)
        for node in pending:
            name = nodes.name(node)
            is_end = node.op == "placeholder" or "layer" in node.meta or name == "unseen" or LAYER.fullmatch(name)
            if is_end or node in reading.trunk:
                continue
            whole = [item for item in node.all_input_nodes if nodes.is_float(item) and nodes.shape(item) == size]
            if len(whole) > 1 and is_add(node) and self.history.call(node) is self.call:
                return True
            pending += [item for item in whole if item not in pending]
        return False

    def calls_to_last_layer(self, reading: Reading) -> list[Call]:
        layer = self.last_layer(reading)
        return [] if layer is None else self.call.below(layer[0].call(layer[1].node))


class Fit(NamedTuple):
    """Slots that an add could be the site of."""

    numbers: list[int]
    called: list[Call]  # from the owner's child down to the source
    certain: bool  # the branch is known to come from the skip, and no other layer follows it


def fits(seen: AddInCall, reading: Reading, plan: Plan, known: Branches, ran: int) -> Iterator[Fit]:
    """The best first. ``known`` are the owner's branches, and ``ran`` has a bit for each slot that has run."""
    owner, newest, met = seen.call.module, True, set[Call]()
    assert owner is not None
    for history, source in seen.history.sources(reading):
        called, made_from = seen.call.below(history.call(source.node)), source.made_from
        paths: list[str | None] = [path for call in called for path in known.get(call.module, ())]  # type: ignore[arg-type]
        proven = made_from & (SKIP_AT_ALL if paths else SKIP)  # a branch's result depends on all that it was given
        is_result = bool(called) and called[0] not in met  # and not some weight that the call computes on its way
        met.update(called[:1])
        possible = made_from & UNKNOWN or (paths and not made_from & OTHER and is_result)
        if not (paths or source.is_layer) or not (proven or (possible and _may_be_trunk(seen, reading))):
            continue
        if not paths:
            paths = _parts_of_branches(known, called, history, source)
            if newest and (not called or scope.path(owner, called[0].module) is None):
                paths.append("")
        if reading.gathering and called:
            paths += _other_experts(owner, plan, called[0].module)
        if newest and None in plan.numbers and source.is_layer:
            paths.append(None)
        if numbers := _numbers(plan, paths):
            yield Fit(
                numbers if proven else _spelled_alike(seen, reading, plan, numbers), called, bool(proven) and newest
            )
        elif called and not scope.is_included(plan.architecture, _outermost(seen.call), (owner, called[0].module)):
            return
        newest = newest and not source.is_layer
    if reading.is_blank and not reading.skip_is_weight:
        routed = [number for number, slot in enumerate(plan.slots) if slot.routed and not ran >> number & 1]
        yield Fit(_spelled_alike(seen, reading, plan, routed), [], False)
    if seen.history.has_unknown(reading) and _may_be_trunk(seen, reading):
        due = _numbers(plan, list(_awaiting_add(seen, reading, plan, known, ran)))
        yield Fit(_spelled_alike(seen, reading, plan, due), [], False)


def _may_be_trunk(seen: AddInCall, reading: Reading) -> bool:
    """For a skip that no op leads from to the branch. In ``latents + a + b`` a branch's result would pass for it."""
    count = len(reading.split.adds)
    rivals = (other for other in seen.readings if other.skip_is_weight and len(other.split.adds) == count > 1)
    return not reading.skip_is_weight and (
        all(nodes.is_uninitialised(other.root) for other in rivals) or seen.history.arriving(reading) is not None
    )


def _awaiting_add(seen: AddInCall, reading: Reading, plan: Plan, known: Branches, ran: int) -> Iterator[str | None]:
    """The branches that have run, and have had no site since."""
    arriving, call = seen.history.arriving(reading), seen.call
    for branch, paths in known.items():
        again = arriving is not None and max(_ran_elsewhere(branch), call.ran_at.get(branch, -1)) > arriving.age
        for path in paths if has_run(branch, call) else ():
            if again or not any(ran >> number & 1 for number in plan.numbers[path]):
                yield path


def has_run(branch: nn.Module, call: Call) -> bool:
    """Whether a branch has run during a call of its owner, in any thread."""
    return branch in call.active or _ran_elsewhere(branch) > call.serial


def _ran_elsewhere(branch: nn.Module) -> int:
    return getattr(vars(branch).get(HANDLE), "ran_at", -1)


def _numbers(plan: Plan, paths: list[str | None]) -> list[int]:
    if len(paths) == 1:
        return plan.numbers.get(paths[0], [])
    return sorted({number for path in paths for number in plan.numbers.get(path, ())})


def _spelled_alike(seen: AddInCall, reading: Reading, plan: Plan, numbers: list[int]) -> list[int]:
    """Where no op leads from the skip to the branch, only the slot can tell which part of a sum is the skip."""
    count = len(reading.split.adds)
    accepted = (count, None) if all(len(other.split.adds) == count for other in seen.readings) else (count,)
    slots = {number: plan.slots[number] for number in numbers}  # one that waits also counts its sum's first parts
    if any(slot.parallel for slot in slots.values()) and not seen.is_parallel(reading):  # then this is the inner sum
        slots = {number: slot for number, slot in slots.items() if slot.routed or slot.waits or not slot.parallel}
    return [
        number for number, slot in slots.items() if slot.adds in accepted or (slot.waits and count < (slot.adds or 0))
    ]


def _parts_of_branches(known: Branches, called: list[Call], history: History, layer: Source) -> list[str | None]:
    """The branches that hold a layer's module or weights, which any of their methods may run."""
    if called:
        inner = {call.module for call in called}
        return [path for branch, paths in known.items() if not inner.isdisjoint(branch.modules()) for path in paths]
    weights = set(history.weights(layer.node)) if known else set()
    return [path for branch, paths in known.items() if weights & modules.plain_weights(branch) for path in paths]


def _other_experts(owner: nn.Module, plan: Plan, expert: nn.Module | None) -> list[str | None]:
    """Before format 3, a slot named the entry of a container that happened to run last."""
    found: list[str | None] = []
    for parent in {path.rpartition(".")[0] for path in plan.branches} - {""}:
        container = modules.child(owner, parent)
        named = [path for path in plan.branches if path.rpartition(".")[0] == parent]
        if (
            isinstance(container, branches.UNCALLED)
            and len(named) < len(container)
            and expert in modules.children(container)
        ):
            found += named
    return found


def _outermost(call: Call) -> nn.Module:
    """The model that the include and exclude options speak of."""
    return next((item.module for item in reversed(call.path) if scope.is_root(item.module)), call.module)  # type: ignore[return-value]
