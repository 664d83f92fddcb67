"""Match residual adds with the plans of the modules that run them. Graphs and the recorder both ask here.

A match changes nothing until it is committed, so it can be a graph's guard.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from torch import nn

from mhc_compile.compat import modules
from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError
from mhc_compile.model import scope
from mhc_compile.model.plan import COVERED, OUTSIDE, WRAPPED, Plan, Slot, plan_of
from mhc_compile.options import Architecture, Options, Tuning
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import Candidate
from mhc_compile.runtime import values
from mhc_compile.runtime.calls import Call, Progress
from mhc_compile.runtime.carry import Head

Mixer = tuple[nn.Module, str]  # an owner, and the prefix of three of its parameters

EXCLUDED = "the include and exclude options leave it out"
ONE_STREAM = "streams=1 is the plain residual"
UNPLANNED = "the model's plan covers this module, and has no such site"
WAITING = "a later add completes it"
DISABLED = "mHC is disabled"
NOT_COMPILED = 'it does not run under backend="mhc"'
NO_WIDTH = "its width is zero or depends on the data"
SPELLED = "the model spells out mHC itself, so it gets no mixers"
ENDS_CHAINS = (EXCLUDED, NOT_COMPILED, NO_WIDTH)
_RESTORE = (
    "Run the model as it was when its mixers were attached, call mhc_compile.prepare with these inputs, or start over "
    "with mhc_compile.remove(model)."
)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
NO_OPTIONS = Options()


class Sighting(NamedTuple):
    """A candidate, and where this call runs it."""

    candidate: Candidate
    call: Call  # the innermost around the add
    layer: Call | None  # the innermost around the branch's last layer
    branch: Sequence[Call]  # those around the branch's ops, where no module holds the add
    arriving: Head | None  # the chain that reaches its skip
    options: Options | None
    lost: str | None = None  # why none does, if that is known
    displaced: Sequence["Sighting"] | None = None  # None for the recorder, which meets those adds one by one


class Site(NamedTuple):
    """A candidate that the plan makes a site, in this call."""

    candidate: Candidate
    call: Call
    holder: Call  # the forward pass
    owner: nn.Module
    number: int  # of its slot
    slot: Slot
    opener: Mixer | None  # where it opens a chain
    rule: Rule
    tuning: Tuning
    arriving: Head | None  # where it continues one
    head: Head

    @property
    def mixer(self) -> Mixer:
        return self.owner, f"mhc{self.number}"

    def path(self, mixer: Mixer) -> str:
        """A mixer's keys in the state dict of the forward pass's module, without their last part."""
        owner, name = mixer
        return f"{scope.path(self.holder.module or owner, owner) or ''}.{name}".lstrip(".")


class Unsearched(Exception):
    """A candidate lies in a module that has not been searched for sites yet."""

    def __init__(self, holder: Call) -> None:
        self.holder = holder


class Match:
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.declined: list[tuple[Sighting, str]] = []
        self.advanced: dict[Call, Progress] = {}

    def plan(self, module: nn.Module | None) -> Plan | None:
        return plan_of(module)

    def progress(self, call: Call) -> Progress:
        return self.advanced.get(call, call.progress)

    def commit(self) -> None:
        for call, progress in self.advanced.items():
            call.progress = progress

    def holder(self, call: Call) -> Call:
        """The call that counts as the forward pass: the root's, or else the outermost of a planned model's."""
        inner = call
        while inner.parent is not None:
            if (plan := self.plan(inner.module)) is not None and plan.root:
                return inner
            inner = inner.parent
        path = call.path
        for outer in path:
            if (wrapped := vars(outer.module).get(WRAPPED)) is not None and wrapped.around_sites:
                return outer
        return _first_root(path) if path else call

    def members(self, model: nn.Module | None) -> list[tuple[nn.Module, Plan]]:
        return scope.members(model, self.plan)

    def place(self, seen: Sighting) -> Site | None:
        """The site that a candidate is, if any."""
        owner = seen.call.module if seen.call.module is not None else _outside_owner(seen)
        if owner is None:
            return self._decline(seen, ONE_STREAM)
        holder, plan = self.holder(seen.call), self.plan(owner)
        if any(item is not None and not item.active for item in (plan, self.plan(holder.module))):
            return self._decline(seen, DISABLED)
        head = seen.arriving
        if head is not None and head.holder is not holder.token and not self._crosses(seen, owner, holder, head):
            head = None
        number = next(self._slots(seen, owner, self.progress(holder).used.get(id(owner), 0)), None)
        if number is None:
            return self.unplanned(seen, owner, holder)
        assert plan is not None
        progress = self.progress(seen.call)
        if seen.displaced is None and progress.waited.count(number) < self.waits(owner, number, plan.slots[number]):
            self.advanced[seen.call] = progress._replace(waited=(*progress.waited, number))
            return self._decline(seen, WAITING)
        return self.connect(seen, owner, holder, number, head)

    def waits(self, owner: nn.Module, number: int, slot: Slot) -> int:
        return slot.waits or 0

    def lookalikes(self, seen: Sighting, owner: nn.Module, slot: Slot) -> int:
        """How many earlier adds of this call the recorder would take for the site."""
        return sum(other.call is seen.call and self.fits(other, owner, slot) for other in seen.displaced or ())

    def _decline(self, seen: Sighting, reason: str) -> Site | None:
        self.declined.append((seen, reason))
        return None

    def unplanned(self, seen: Sighting, owner: nn.Module, holder: Call) -> Site | None:
        if (objection := self.objection(seen, owner, holder)) is not None:
            return self._decline(seen, objection)
        planned = scope.is_planned(holder.module or owner)
        if not (planned and COVERED in vars(owner)) and (planned or seen.options is not None):
            raise Unsearched(holder)
        if next(self._slots(seen, owner, 0), None) is not None:
            fail(seen, owner, "it runs more often in one forward pass than when the plan was made")
        return self._decline(seen, UNPLANNED)

    def architecture(self, seen: Sighting, owner: nn.Module, holder: Call) -> tuple[Architecture, Tuning]:
        """Those of the model that the owner is part of, or else those asked for."""
        known = self.plan(owner) or self.plan(holder.module)
        known = known or next((plan for _, plan in self.members(holder.module)), None)
        options = seen.options or NO_OPTIONS
        return options.architecture_for(known.architecture if known else None), options.tuning_for(
            known.tuning if known else Tuning()
        )

    def objection(self, seen: Sighting, owner: nn.Module, holder: Call) -> str | None:
        """Why an add cannot be a new site. A glob may name its owner, its branch, or a module above them."""
        architecture, _ = self.architecture(seen, owner, holder)
        if architecture.streams == 1:
            return ONE_STREAM
        if seen.candidate.beside_spelled or (holder.module is not None and holder.module in scope.spelled_out):
            return SPELLED
        width = nodes.shape(seen.candidate.add)[seen.candidate.axis]
        if not isinstance(width, int) or not width:
            return NO_WIDTH
        named = (owner, *(call.module for call in below(seen)[:1]))
        return None if scope.is_included(architecture, holder.module or owner, named) else EXCLUDED

    def _slots(self, seen: Sighting, owner: nn.Module, used: int) -> Iterator[int]:
        """The owner's unused slots that the add could be. Branches tell them apart, since a mode may skip some."""
        plan = self.plan(owner)
        slots = plan.slots if plan else ()
        for number in range((~used & (used + 1)).bit_length() - 1, len(slots)):
            if not used >> number & 1 and self.fits(seen, owner, slots[number]):
                yield number

    def fits(self, seen: Sighting, owner: nn.Module, slot: Slot) -> bool:
        if slot.branch == OUTSIDE or seen.call.module is None:
            return slot.branch == OUTSIDE and seen.call.module is None
        if slot.branch is None:
            return True
        called = below(seen)
        if slot.branch:
            child = modules.child(owner, slot.branch)
            return any([call.module is child for call in called])
        return not called or scope.path(owner, called[0].module) is None

    def _crosses(self, seen: Sighting, owner: nn.Module, holder: Call, head: Head) -> bool:
        """Streams from outside this forward pass continue only a chain that cannot have begun inside it."""
        progress, plan = self.progress(holder), self.plan(owner)
        number = next(self._slots(seen, owner, progress.used.get(id(owner), 0) | head.used.get(id(owner), 0)), None)
        if plan is None or number is None or plan.slots[number].chain != head.chain or not plan.slots[number].position:
            return False
        root = self.plan(holder.module)
        if root is not None and root.root and self.opener(holder.module, head.chain):
            return False
        used = {key: head.used.get(key, 0) | progress.used.get(key, 0) for key in (*head.used, *progress.used)}
        self.advanced[holder] = progress._replace(used=used)
        return True

    def opener(self, model: nn.Module | None, chain: int) -> Mixer | None:
        """A chain's opening mixer, if it lies in ``model``."""
        for module, plan in self.members(model):
            for number, name in plan.openings.items():
                if plan.slots[number].chain == chain:
                    return module, name
        return None

    def connect(self, seen: Sighting, owner: nn.Module, holder: Call, number: int, head: Head | None) -> Site:
        plan, options, progress = self.plan(owner), seen.options or NO_OPTIONS, self.progress(holder)
        assert plan is not None
        slot, rule = plan.slots[number], options.architecture_for(plan.architecture).rule
        shape, opener = nodes.shape(seen.candidate.add), None
        if len(shape) < -slot.axis or shape[slot.axis] != slot.width:
            fail(seen, owner, f"its mixers are for {slot.width} channels, but the trunk has shape {shape}")
        if head is not None and head.chain == slot.chain:
            _check_link(seen, owner, slot, rule, head)
        else:  # whichever of a chain's sites runs first opens it, with the chain's only opening mixer
            head = None
            if slot.chain not in progress.opened or holder.unrecorded:
                own = plan.openings.get(number)
                opener = (owner, own) if own else self.opener(holder.module, slot.chain)
            if opener is None:
                _fail_unlinked(seen, owner)
        used = {**progress.used, id(owner): progress.used.get(id(owner), 0) | 1 << number}
        opened = progress.opened if slot.chain in progress.opened else progress.opened | {slot.chain}
        self.advanced[holder] = Progress(progress.ran, progress.waited, used, opened)
        own_progress = self.progress(seen.call)
        self.advanced[seen.call] = Progress((*own_progress.ran, number), *own_progress[1:])
        loose = holder is seen.call and holder.founding
        after = Head(
            slot.chain,
            slot.position,
            slot.axis,
            slot.width,
            rule,
            holder.token,
            used,
            next(values.serials),
            loose=loose,
        )
        tuning = options.tuning_for(plan.tuning)
        site = Site(seen.candidate, seen.call, holder, owner, number, slot, opener, rule, tuning, head, after)
        self.sites.append(site)
        return site

    def is_pending(self, call: Call) -> bool:
        """Whether the call's module has sites that the pass has yet to run."""
        plan = self.plan(call.module)
        used = self.progress(self.holder(call)).used.get(id(call.module), 0)
        return plan is not None and plan.active and used != (1 << len(plan.slots)) - 1

    def check_complete(self, call: Call) -> None:
        """At the end of a call: every site whose branch has run must have run too."""
        owner, plan, ran = call.module, self.plan(call.module), self.progress(call).ran
        if owner is None or plan is None or len(ran) >= len(plan.slots) or not plan.active:
            return
        turn, seen = plan.slots[min(ran)].turn if ran else 0, {OUTSIDE, *(plan.slots[number].branch for number in ran)}
        for number, slot in enumerate(plan.slots):
            if slot.turn != turn or slot.branch in seen:
                continue
            if modules.child(owner, slot.branch) in call.active if slot.branch else call.active:
                raise MHCError(
                    f"The mHC plan cannot be honoured: {type(owner).__name__} has the site mhc{number} around "
                    f"'{slot.branch or 'its own code'}', which ran, but its result was not added to its input. To "
                    f"silence a branch, multiply its result by 0. {_RESTORE}"
                )


def below(seen: Sighting) -> list[Call]:
    """The calls from the owner's child down to the branch's last layer."""
    calls, call = [], seen.layer
    while call is not None and call.token is not seen.call.token:
        calls.append(call)
        call = call.parent
    return calls[::-1] if call is not None else []


def _first_root(path: list[Call]) -> Call:
    """With no plan yet it is the compiled module, unless that is one block of a model that is calling it."""
    outermost = next((call for call in path if call.is_pass), path[-1])
    compiled = next((call for call in path if call.is_pass and call.options is not None), path[-1])
    if compiled is outermost or outermost.module is None:
        return outermost
    containers = (module for module in outermost.module.modules() if isinstance(module, _CONTAINERS))
    blocks = (modules.unwrap(child) for container in containers for child in container.children())
    return outermost if compiled is path[-1] or any(block is compiled.module for block in blocks) else compiled


def _outside_owner(seen: Sighting) -> nn.Module | None:
    """The owner of a site whose add lies in a plain function: the branch's first module with parameters."""
    called = [call.path[0].module for call in seen.branch if call.module is not None]
    if called:
        return next((item for item in called if item and next(item.parameters(), None) is not None), called[0])
    if seen.options is None or seen.options.architecture.get("streams") == 1:
        return None
    raise MHCError(
        f"The residual add at {nodes.line(seen.candidate.add)} belongs to no module, and its branch calls none, so "
        "nothing could own, train and save its mixers. Put the add or the branch in an nn.Module."
    )


def fail(seen: Sighting, owner: nn.Module, cause: str, fix: str = _RESTORE) -> NoReturn:
    where = f"{type(owner).__name__} ({nodes.line(seen.candidate.add)})"
    raise MHCError(f"The mHC plan cannot be honoured at the site in {where}: {cause}. {fix}")


def _fail_unlinked(seen: Sighting, owner: nn.Module) -> NoReturn:
    cause = f"the hidden state has lost its streams, because {seen.lost}"
    if seen.lost is None:
        cause = (
            "the site continues a chain, but no streams reach it. The block was called on its own, or its input was "
            "replaced, changed outside the model, or went through an op that ends a chain, such as a layer or a slice"
        )
    fix = "Run the whole model, and change a hidden state only by elementwise ops or by assignment, as in h[:] = other."
    fail(seen, owner, cause, fix)


def _check_link(seen: Sighting, owner: nn.Module, slot: Slot, rule: Rule, head: Head) -> None:
    if (head.axis, head.width, head.rule) != (slot.axis, slot.width, rule):
        fail(seen, owner, "the streams that reach it have another layout than the plan says")
    if slot.trunk and "norm" in slot.trunk and slot.position == head.position + 1 and "norm" not in head.kinds:
        cause = "the plan has a norm on the trunk before it, and this call has none, or has a graph break inside it"
        fail(seen, owner, cause)
