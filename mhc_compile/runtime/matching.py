"""Match adds with the plans of the modules that run them. Graphs and the recorder both ask here."""

import threading
from typing import NamedTuple, NoReturn

from torch import fx, nn

from mhc_compile.compat import modules
from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError
from mhc_compile.model import branches, scope
from mhc_compile.model.branches import Branches
from mhc_compile.model.plan import COVERED, OUTSIDE, Plan, Slot, plan_of
from mhc_compile.model.wrappers import REPLACED, has_lost_wrapper, wrapped_of
from mhc_compile.options import Architecture, Options, Tuning
from mhc_compile.passes import nodes
from mhc_compile.passes.readings import SKIP, Reading
from mhc_compile.runtime import adds, contexts
from mhc_compile.runtime.adds import AddInCall, Fit
from mhc_compile.runtime.calls import Call, ForwardPass, Opening, serials
from mhc_compile.runtime.order import Order
from mhc_compile.runtime.states import ChainPosition

Mixer = tuple[nn.Module, str]  # an owner, and the prefix of three of its parameters

EXCLUDED = "the include and exclude options leave it out"
ONE_STREAM = "streams=1 is the plain residual"
UNPLANNED = "the model's plan covers this module, and has no such site"
WAITING = "a later add completes it"
DISABLED = "mHC is disabled"
NOT_COMPILED = 'it does not run under backend="mhc"'
NO_WIDTH = "its width is zero or depends on the data"
INCIDENTAL = "its branch has no weights, and no other site comes before or after it on its trunk"
SPELLED = "the model has hand-written mHC, so it gets no mixers"
ENDS_CHAINS = (EXCLUDED, NOT_COMPILED, NO_WIDTH)
RESTORE = (
    "Run the model as it was when its mixers were attached, call mhc_compile.prepare with these inputs, or start over "
    "with mhc_compile.remove(model)."
)
NO_OPTIONS = Options()


class Site(NamedTuple):
    """A slot that runs in this call, and the add that is matched with it."""

    root: Call  # the one that counts as the forward pass
    owner: nn.Module
    number: int  # of its slot
    slot: Slot
    opener: Mixer | None  # where it opens a chain
    rule: Rule
    tuning: Tuning
    arriving: ChainPosition | None  # where it continues one
    leaving: ChainPosition
    seen: AddInCall = None  # type: ignore[assignment]  # these two are left out where no graph is at hand
    reading: Reading = None  # type: ignore[assignment]

    @property
    def add(self) -> fx.Node:
        return self.seen.add

    @property
    def call(self) -> Call:
        return self.seen.call

    @property
    def mixer(self) -> Mixer:
        return self.owner, f"mhc{self.number}"


def mixer_path(root: Call, mixer: Mixer) -> str:
    """A mixer's keys in the state dict of the forward pass's module, without their last part."""
    owner, name = mixer
    return f"{scope.path(root.module or owner, owner) or ''}.{name}".lstrip(".")


class Unsearched(Exception):
    """A residual add lies in a module that has not been searched for sites yet."""

    def __init__(self, root: Call) -> None:
        self.root = root


class Match:
    """With ``tentative``, it changes nothing until it is committed, and so can be a graph's guard."""

    def __init__(self, tentative: bool = False) -> None:
        self.declined: list[tuple[AddInCall, str]] = []
        self._planned: dict[nn.Module, bool] = {}
        self._forks: dict[Call, ForwardPass] | None = {} if tentative else None

    plan = staticmethod(plan_of)

    def branches(self, call: Call, plan: Plan) -> Branches:
        return call.branches(plan)

    def members(self, model: nn.Module | None) -> list[tuple[nn.Module, Plan]]:
        return scope.members(model, self.plan)

    def forward_pass(self, root: Call) -> ForwardPass:
        if self._forks is None:
            return root.forward_pass
        if root not in self._forks:
            self._forks[root] = ForwardPass(root.forward_pass)
        return self._forks[root]

    def commit(self) -> None:
        for root, fork in (self._forks or {}).items():
            root.forward_pass.merge(fork)

    def root(self, call: Call) -> Call:
        """The call that counts as the forward pass: a root's, or else the outermost of a planned model's."""
        inner = call
        while inner.parent is not None:
            if (plan := self.plan(inner.module)) is not None and plan.root:
                return inner
            inner = inner.parent
        path = call.path
        outermost = next((outer for outer in path if wrapped_of(outer.module).around_sites), None)
        return outermost or (_first_root(path) if path else call)

    def is_off(self, module: nn.Module | None) -> bool:
        return contexts.is_disabled(module) or ((plan := self.plan(module)) is not None and not plan.active)

    def place(self, seen: AddInCall) -> Site | None:
        """The site that an add is, if any."""
        owner, outer_reading = (seen.call.module, None) if seen.call.module is not None else _outside_owner(seen)
        if owner is None:
            return self.decline(seen, ONE_STREAM) if outer_reading else None
        root, plan = self.root(seen.call), self.plan(owner)
        if self.is_off(owner) or self.is_off(root.module):
            return self.decline(seen, DISABLED) if any(map(seen.last_layer, seen.readings)) else None
        state, missed = self.forward_pass(root), None
        for reading in ([outer_reading] if outer_reading else seen.readings) if plan and plan.slots else ():
            assert plan is not None
            if outer_reading is None:
                fits = adds.fits(seen, reading, plan, self.branches(seen.call, plan), state.ran(seen.call))
            else:
                fits = iter([Fit(plan.numbers.get(OUTSIDE, []), seen.calls_to_last_layer(reading), True)])
            for fit in (fit for fit in fits if fit.numbers):
                order = Order(seen, reading, owner, plan.slots, root, state, self.plan)
                choice = order.choose(fit, seen.history.arriving(reading))
                ran = state.ran(seen.call)
                number = choice[0] if choice else next((item for item in fit.numbers if not ran >> item & 1), None)
                if number is not None and self._waits(seen, reading, state, owner, number):
                    return self.decline(seen, WAITING)
                if choice is not None:
                    return self.take(seen, reading, root, owner, *choice, fit.called)
                if fit.certain and missed is None:
                    missed = reading, fit
        return self.unplanned(seen, owner, root, missed)

    def decline(self, seen: AddInCall, reason: str) -> Site | None:
        self.declined.append((seen, reason))
        return None

    def _waits(self, seen: AddInCall, reading: Reading, state: ForwardPass, owner: nn.Module, number: int) -> bool:
        """Whether the add only looks like the slot's site: it is part of a longer sum, or lies inside the branch."""
        slot = self.plan(owner).slots[number]  # type: ignore[union-attr]
        waited = state.waited(seen.call, slot.branch)
        waits = self.is_lookalike(seen, reading, owner, number, waited)
        if waits or waited:
            state.note_waited(seen.call, slot.branch, waited + 1 if waits else 0)
        return waits

    def is_lookalike(self, seen: AddInCall, reading: Reading, owner: nn.Module, number: int, waited: int) -> bool:
        waits = self.plan(owner).slots[number].waits  # type: ignore[union-attr]
        waits = seen.history.format1_waits(owner, number) if waits is None else waits
        return not seen.history.is_candidate(reading) if waits is None else waited < waits

    def take(
        self,
        seen: AddInCall,
        reading: Reading,
        root: Call,
        owner: nn.Module,
        number: int,
        arriving: ChainPosition | None,
        called: list[Call],
    ) -> Site:
        plan, state = self.plan(owner), self.forward_pass(root)
        assert plan is not None
        slot, rule = plan.slots[number], (seen.options or NO_OPTIONS).architecture_for(plan.architecture).rule
        shape, opener = nodes.shape(seen.add), None
        if len(shape) < -slot.axis or shape[slot.axis] != slot.width:
            fail(seen, owner, f"its mixers are for {slot.width} channels, but the trunk has shape {shape}")
        if arriving is None:
            if root.module is owner and _may_be_a_later_turn(plan, slot):
                cause = "its model calls it several times, and in a thread of its own it cannot tell which call this is"
                fail(seen, owner, cause, "Run it in the thread that runs the model.")
            own = plan.openings.get(number)
            opener = (owner, own) if own else scope.opener(root.module, slot.chain, self.plan)
        elif (fault := _link_fault(slot, rule, arriving)) is not None:
            fail(seen, owner, fault)
        opening = next(serials) if arriving is None else arriving.opening
        latest = None if arriving is None else state.opening(slot.chain)
        if arriving is None or (arriving.root != root.serial and (latest is None or latest.serial < opening)):
            calls = frozenset([call.serial for call in (*seen.call.path, *called[:1])])
            state.note_opening(slot.chain, Opening(opening, calls))
        state.note_site(seen.call, owner, number, opening, slot.chain, slot.position)
        if len(reading.split.adds) > 1:
            state.note_displaced(seen.call, None)  # that was the start of this sum
        tuning, leaving = (
            (seen.options or NO_OPTIONS).tuning_for(plan.tuning),
            _after(slot, rule, root, seen.call, opening),
        )
        return Site(root, owner, number, slot, opener, rule, tuning, arriving, leaving, seen, reading)

    def take_next(self, call: Call, options: Options | None, branch: nn.Module, arriving: ChainPosition) -> Site | None:
        """The site of a simple sum around this branch, if it is the chain's next in a pass that is under way."""
        root, owner, plan = self.root(call), call.module, self.plan(call.module)
        assert owner is not None and plan is not None
        paths = self.branches(call, plan).get(branch, ())
        if len(paths) != 1 or arriving.root != root.serial or self.is_off(owner) or self.is_off(root.module):
            return None
        state, options = self.forward_pass(root), options or NO_OPTIONS
        used, rule = state.used(arriving.opening, owner), options.architecture_for(plan.architecture).rule
        for number in plan.numbers[paths[0]]:
            if not used >> number & 1:
                break
        else:
            return None
        slot = plan.slots[number]
        if slot.chain != arriving.chain or slot.position <= arriving.position or _link_fault(slot, rule, arriving):
            return None
        state.note_site(call, owner, number, arriving.opening, slot.chain, slot.position)
        leaving = _after(slot, rule, root, call, arriving.opening)
        return Site(root, owner, number, slot, None, rule, options.tuning_for(plan.tuning), arriving, leaving)

    def unplanned(
        self, seen: AddInCall, owner: nn.Module, root: Call, missed: tuple[Reading, Fit] | None
    ) -> Site | None:
        """An add that takes no slot. ``missed`` are slots that it fits, but cannot run."""
        if missed is not None:
            self.require_spent(seen, owner, root, missed[1])
        reading = missed[0] if missed else next(filter(seen.last_layer, seen.readings), None)
        if reading is None:
            for item in seen.readings:  # zeros may come from a method of the branch, which no weight then gives away
                if not item.skip_is_weight and (item.is_blank or seen.history.has_unknown(item)):
                    self._note_displaced(seen, item, root)
            slots, ran = getattr(self.plan(owner), "slots", ()), self.forward_pass(root).ran(seen.call)
            may_start_sum = any((slot.adds or 1) > 1 for slot in slots[ran.bit_length() :][:1])
            return self.decline(seen, WAITING) if may_start_sum else None
        if (model := root.module or owner) not in self._planned:
            self._planned[model] = scope.is_planned(model)
        planned = self._planned[model]
        covered = planned and COVERED in vars(owner)
        if not covered and not seen.history.is_candidate(reading):
            return None
        if (objection := self.objection(seen, reading, owner, root, covered)) is not None:
            return self.decline(seen, objection)
        if not covered and (planned or seen.options is not None):
            raise Unsearched(root)
        if missed is not None:
            fail(seen, owner, "it runs more often in one forward pass than when the plan was made")
        called = seen.calls_to_last_layer(reading)
        if not called or scope.path(owner, called[0].module) is None:  # around another child, it is another route
            self._note_displaced(seen, reading, root)
        if not self.is_pending(seen.call):
            self._require_own_branch(seen, root, called)
        return self.decline(seen, UNPLANNED)

    def require_spent(self, seen: AddInCall, owner: nn.Module, root: Call, fit: Fit) -> None:
        """Raise if one of the slots is still due, and so only lacks its streams."""
        state, slots = self.forward_pass(root), self.plan(owner).slots  # type: ignore[union-attr]
        for number in fit.numbers:
            opening = state.opening(slots[number].chain)
            if opening is None or not state.used(opening.serial, owner) >> number & 1:
                _fail_unlinked(seen, owner)

    def _note_displaced(self, seen: AddInCall, reading: Reading, root: Call) -> None:
        plan, state = self.plan(seen.call.module), self.forward_pass(root)
        due = state.ran(seen.call).bit_length()
        if (
            plan is not None
            and due < len(plan.slots)
            and (not plan.slots[due].position or seen.history.arriving(reading))
        ):
            state.note_displaced(seen.call, (due, str(nodes.line(seen.add))))
            if not seen.call.is_audited and has_lost_wrapper(owner := seen.call.module):
                raise MHCError(REPLACED.format(type(owner).__name__))

    def _require_own_branch(self, seen: AddInCall, root: Call, called: list[Call]) -> None:
        """Refuse a residual around a branch whose site belongs to a module that is not running."""
        running = {call.module for call in (*seen.call.path, *called)}
        for branch in (call.module for call in called if wrapped_of(call.module).is_branch):
            owners = [item for item, plan in self.members(root.module) if branch in branches.of(item, plan)]
            if running.isdisjoint(owners) and (owners or root.module is None):  # a plain function shows no owner
                owner = type(owners[0]).__name__ if owners else f"the module that holds this {type(branch).__name__}"
                raise MHCError(
                    f"The residual add at {nodes.line(seen.add)} is around a branch of {owner}, whose mHC site it "
                    "would skip. Call that module, or move the add into a method of its class."
                )

    def architecture(self, seen: AddInCall, owner: nn.Module, root: Call) -> tuple[Architecture, Tuning]:
        """Those of the model that the owner is part of, or else those asked for."""
        known = self.plan(owner) or self.plan(root.module)
        known = known or next((plan for _, plan in self.members(root.module)), None)
        options = seen.options or NO_OPTIONS
        return options.architecture_for(known.architecture if known else None), options.tuning_for(
            known.tuning if known else Tuning()
        )

    def objection(self, seen: AddInCall, reading: Reading, owner: nn.Module, root: Call, covered: bool) -> str | None:
        """Why an add cannot be a new site. A glob may name its owner, its branch, or a module above them."""
        architecture, _ = self.architecture(seen, owner, root)
        if architecture.streams == 1:
            return ONE_STREAM
        if seen.history.spells_mhc or (root.module is not None and scope.searched.get(root.module)):
            return SPELLED
        width = 1 if covered else nodes.shape(seen.add)[channel_axis(seen)]
        if not isinstance(width, int) or not width:
            return NO_WIDTH
        named = (owner, *(call.module for call in seen.calls_to_last_layer(reading)[:1]))
        return None if scope.is_included(architecture, root.module or owner, named) else EXCLUDED

    def is_pending(self, call: Call) -> bool:
        """Whether the call's module has sites that this call may yet run."""
        plan = self.plan(call.module)
        if plan is None or self.is_off(call.module):
            return False
        ran = self.forward_pass(self.root(call)).ran(call)
        turn = plan.slots[ran.bit_length() - 1].turn if ran else 0
        return any(slot.turn == turn and not ran >> number & 1 for number, slot in enumerate(plan.slots))


def channel_axis(seen: AddInCall) -> int:
    """That of a chain that opens at this add."""
    return -1 if (candidate := seen.history.candidate(seen.add)) is None else candidate.axis


def _first_root(path: list[Call]) -> Call:
    """With no plan yet it is the compiled module, unless that is one block of a model that is calling it."""
    outermost = next((call for call in path if call.is_pass), path[-1])
    compiled = next((call for call in path if call.is_pass and call.options is not None), path[-1])
    if compiled is outermost or outermost.module is None:
        return outermost
    containers = (module for module in outermost.module.modules() if isinstance(module, branches.CONTAINERS))
    blocks = (modules.unwrap(child) for container in containers for child in container.children())
    return outermost if compiled is path[-1] or any(block is compiled.module for block in blocks) else compiled


def _outside_owner(seen: AddInCall) -> tuple[nn.Module | None, Reading | None]:
    """For a residual add in a plain function: its owner, the branch's first module with parameters, and its reading."""
    reading = next(filter(seen.last_layer, seen.readings), None)
    if reading is None:
        return None, None
    calls = [history.call(item.node) for history, item in seen.history.sources(reading) if item.made_from & SKIP]
    called = [call.path[0].module for call in reversed(calls) if call.module is not None]
    if called:
        return next((item for item in called if item and next(item.parameters(), None) is not None), called[0]), reading
    if seen.options is None or seen.options.architecture.get("streams") == 1:
        return None, reading
    if not seen.history.is_candidate(reading):
        return None, None
    raise MHCError(
        f"The residual add at {nodes.line(seen.add)} belongs to no module, and its branch calls none, so "
        "nothing could own, train and save its mixers. Put the add or the branch in an nn.Module."
    )


def fail(seen: AddInCall, owner: nn.Module, cause: str, fix: str = RESTORE) -> NoReturn:
    where = f"{type(owner).__name__} ({nodes.line(seen.add)})"
    raise MHCError(f"The mHC plan cannot be honoured at the site in {where}: {cause}. {fix}")


def _fail_unlinked(seen: AddInCall, owner: nn.Module) -> NoReturn:
    cause = f"the hidden state has lost its streams, because {seen.history.lost()}"
    if seen.history.lost() is None:
        cause = (
            "the site continues a chain, but no streams reach it. The block was called on its own, or its input was "
            "replaced, changed outside the model, or went through an op that ends a chain, such as a layer or a slice"
        )
    fix = "Run the whole model, and change a hidden state only by elementwise ops or by assignment, as in h[:] = other."
    fail(seen, owner, cause, fix)


def _may_be_a_later_turn(plan: Plan, slot: Slot) -> bool:
    """For a block that sees no model around it, and no streams: an edit in the model's thread may have hidden them."""
    is_looped = not plan.root and any(other.turn and other.chain == slot.chain for other in plan.slots)
    return is_looped and threading.current_thread() is not threading.main_thread()


def _link_fault(slot: Slot, rule: Rule, arriving: ChainPosition) -> str | None:
    if (arriving.axis, arriving.width, arriving.rule) != (slot.axis, slot.width, rule):
        return "the streams that reach it have another layout than the plan says"
    if slot.trunk and "norm" in slot.trunk and slot.position == arriving.position + 1 and "norm" not in arriving.kinds:
        return "the plan has a norm on the trunk before it, and this call has none, or has a graph break inside it"
    return None


def _after(slot: Slot, rule: Rule, root: Call, call: Call, opening: int) -> ChainPosition:
    place = slot.chain, slot.position, slot.axis, slot.width, rule, root.serial, opening, next(serials)
    return ChainPosition(*place, frozenset(), scope.is_root(root.module), root is call and root.attached_during_call)
