"""Match a graph's candidates with the plans of the modules that this call runs it for.

It changes nothing, so it can be the graph's guard: the graph is reused wherever the layout comes out the same.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from mhc_compile.compat import frames, modules
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import OUTSIDE, Plan, Slot
from mhc_compile.passes.layout import Connection
from mhc_compile.passes.outline import Candidate, Link
from mhc_compile.runtime import carry, growth, verify
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.carry import Opening, Run
from mhc_compile.runtime.scene import Scene

Mixer = tuple[nn.Module, str]  # an owner, and the prefix of three of its parameters

CUT = "a graph break cuts its branch before a chain has opened"
UNPLANNED = "the model's plan covers this module, and has no such site"


class Placed(NamedTuple):
    """A candidate that is a site in this call."""

    connection: Connection
    owner: nn.Module
    slot: Slot
    holder: Call


class _Seat(NamedTuple):
    """Where a candidate runs."""

    site: Candidate
    call: Call  # of its owner
    owner: nn.Module
    holder: Call  # the forward pass
    branch: nn.Module | None  # the owner's child that runs the last layer; the owner if none does; None if unseen


class Resolver:
    def __init__(self, scene: Scene) -> None:
        self.scene, self.draft = scene, scene.draft
        self.placed: dict[str, Placed] = {}  # by the name of the add
        self.mixers: dict[Mixer, int] = {}
        self.declined: dict[str, str] = {}  # why the plan or the options keep a residual add plain
        self.cut: list[Candidate] = []
        self.consumed: list[tuple[int, nn.Module]] = []  # the inputs whose streams are continued, and by whom
        self.openings: list[tuple[int, Opening]] = []
        self._runs: dict[str, Run] = {}
        self._continued: set[str | int | None] = set()
        for index, candidate in enumerate(scene.outline.candidates):
            if candidate.add not in self.placed:
                self._place(index, candidate)
        self.vouched = verify.check_whole_calls(scene)
        self.departures = dict(self._departures())

    def _incoming(self, link: Link) -> Run | None:
        """The chain that reaches the end of a link."""
        if link.add is not None:
            run = self._runs.get(link.add)
        else:
            found = self.scene.receive(link)
            run = found[0].run._replace(axis=found[1]) if isinstance(found, tuple) else None
        if run is None or run.axis not in link.axes:
            return None
        unchanged = link.axes[run.axis] == run.axis and not link.ops
        return run if unchanged else run._replace(axis=link.axes[run.axis], ops=run.ops | link.ops)

    def _place(self, index: int, site: Candidate) -> None:
        scene, run = self.scene, self._incoming(site.link)
        if site.hidden and run is None:
            self._note_cut(site)
            return
        seat = self._seat(site)
        if seat is None or (
            site.hidden and not self._ends_a_branch(site, next(self._slots(seat, 0), None) is not None)
        ):
            return
        if scene.receive(site.link) == carry.REENTRANT:
            verify.fail_unlinked(scene, site, seat.owner)
        opener, planned_run = self._recall_opening(seat), run
        if run is not None and run.holder is not seat.holder.token:
            planned_run = run if opener is None and self._crosses(seat, run) else None
        slot = next(self._slots(seat, scene.progress(seat.holder).used.get(id(seat.owner), 0)), None)
        if slot is not None:
            self._connect(index, seat, planned_run, slot, opener)
        elif scene.is_covered(seat.owner, seat.holder):
            if not site.hidden and next(self._slots(seat, 0), None) is not None:
                verify.fail(site, seat.owner, "it runs more often in one forward pass than when the plan was made")
            self.declined[site.add] = UNPLANNED
        elif (objection := growth.objection(scene, seat.owner, seat.holder, seat.branch)) is not None:
            self.declined[site.add] = objection
        else:
            taken = (site.link.add or site.link.input) in self._continued or scene.consumers(site.link)
            if run is not None and (taken or not growth.may_continue(scene, run, seat.call, seat.holder)):
                run = None
            width = site.shape[site.axis]
            if run is not None or (not site.hidden and isinstance(width, int) and width):
                self._connect(
                    index, seat, run, growth.add_site(scene, site, run, seat.call, seat.holder, seat.branch), None
                )

    def _seat(self, site: Candidate) -> _Seat | None:
        scene, path = self.scene, self.scene.path(site.calls)
        if not path:
            owner = self._outside_owner(site)
            return None if owner is None else _Seat(site, Call(owner), owner, scene.stack.invocation, owner)
        call = path[-1]
        assert call.module is not None
        if site.layer_calls is None:
            branch = None if self.placed else call.branch
        else:
            below = scene.path(site.layer_calls)[len(path) - 1 :]
            branch = below[1].module if len(below) > 1 and below[0] is call else call.module
        return _Seat(site, call, call.module, scene.holder(path), branch)

    def _outside_owner(self, site: Candidate) -> nn.Module | None:
        """The owner of a site whose add lies in a plain function: the branch's first module with parameters."""
        called = [self.scene.called[index] for index in site.branch_calls]
        if called:
            return next((module for module in called if next(module.parameters(), None) is not None), called[0])
        if site.hidden or self.scene.options.architecture.get("streams") == 1:
            return None
        raise MHCError(
            f"The residual add at {site.lines[-1]} belongs to no module, and its branch calls none, so nothing "
            "could own, train and save its mixers. Put the add or the branch in an nn.Module."
        )

    def _slots(self, seat: _Seat, used: int) -> Iterator[int]:
        """The owner's unused slots that the site could be. Branches tell them apart, since a mode may skip some."""
        plan = self.draft.plan(seat.owner)
        if plan is None:
            return
        first_unused = (~used & (used + 1)).bit_length() - 1
        unused = (index for index in range(first_unused, len(plan.slots)) if not used >> index & 1)
        yield from (index for index in unused if self._fits(seat, plan.slots[index]))
        if seat.site.layer_calls is None and seat.holder.module is not None:  # an unseen branch: go by order
            after = max(self.scene.progress(seat.call).ran, default=-1)
            later = (index for index in range(after + 1, len(plan.slots)) if not used >> index & 1)
            yield from (index for index in later if plan.slots[index].branch != OUTSIDE)

    def _fits(self, seat: _Seat, slot: Slot) -> bool:
        if slot.branch == OUTSIDE or seat.holder.module is None:
            return slot.branch == OUTSIDE and seat.holder.module is None
        if slot.branch is None or seat.branch is None:
            return seat.branch is not None
        if slot.branch:
            return modules.child(seat.owner, slot.branch) is seat.branch
        return seat.branch is seat.owner or self.draft.path(seat.owner, seat.branch) is None

    def _ends_a_branch(self, site: Candidate, planned: bool) -> bool:
        """Whether a summand from outside the graph is a branch's output, and not a position or a condition."""
        if site.follows_break or (not self.placed and any(call.branch is not None for call in self.scene.stack.calls)):
            return True
        return planned and (site.layer_calls is not None or self.scene.captured.resumes)

    def _crosses(self, seat: _Seat, run: Run) -> bool:
        """Streams from outside this forward pass continue only a chain that cannot have begun inside it."""
        used, plan, holder = self.scene.progress(seat.holder).used, self.draft.plan(seat.owner), seat.holder
        index = next(self._slots(seat, used.get(id(seat.owner), 0) | run.used.get(id(seat.owner), 0)), None)
        if plan is None or index is None or plan.slots[index].chain != run.chain:
            return False
        recomputing = id(seat.owner) in self.scene.consumers(seat.site.link)
        begins_here = plan.slots[index].position == 0 or (
            self.scene.is_root(holder) and self.draft.opener(holder.module, run.chain)
        )
        if begins_here and not recomputing:
            return False
        used.update({key: mask | used.get(key, 0) for key, mask in run.used.items()})
        return True

    def _recall_opening(self, seat: _Seat) -> Mixer | None:
        """In a checkpoint's recomputation, open the chain as the forward pass did."""
        scene, plan, link = self.scene, self.draft.plan(seat.owner), seat.site.link
        if not frames.in_backward() or plan is None or scene.is_root(seat.holder):
            return None
        notes = carry.openings.get(scene.inputs[link.input]) if link.input is not None else None
        own, used = [note for note in notes or () if note.owner == id(seat.owner)], scene.progress(seat.holder).used
        if len(own) == 1:
            used.update(own[0].used)
            return own[0].opener
        if len({plan.slots[index].turn for index in plan.openings}) > 1 and not used and self._incoming(link) is None:
            cause = "the module opens several chains, and a checkpoint's recomputation cannot tell which it repeats"
            verify.fail(seat.site, seat.owner, cause, "Put the checkpoint inside the compiled code.")
        return None

    def _connect(self, index: int, seat: _Seat, run: Run | None, slot_index: int, opener: Mixer | None) -> None:
        scene, (site, call, owner, holder, _) = self.scene, seat
        plan, progress = self.draft.plan(owner), scene.progress(holder)
        assert plan is not None
        slot, rule = plan.slots[slot_index], scene.options.architecture_for(plan.architecture).rule
        if run is not None and run.chain == slot.chain:
            verify.check_link(site, owner, plan, slot, run)
            opening = None
            self._continued.add(site.link.add or site.link.input)
            if site.link.input is not None:
                self.consumed.append((site.link.input, owner))
        elif site.hidden:
            return
        else:
            opening = self.mixers.setdefault(self._open(seat, plan, slot_index, opener), len(self.mixers))
        verify.check_width(site, owner, slot)
        mixer = self.mixers.setdefault((owner, f"mhc{slot_index}"), len(self.mixers))
        connection = Connection(index, opening, mixer, slot.axis, rule, scene.options.tuning_for(plan.tuning))
        self.placed[site.add] = Placed(connection, owner, slot, holder)
        progress.opened.add(slot.chain)
        progress.used[id(owner)] = progress.used.get(id(owner), 0) | 1 << slot_index
        scene.progress(call).ran.append(slot_index)
        loose = holder is call and self.draft.is_founding(holder)
        self._runs[site.add] = Run(
            slot.chain, slot.position, slot.axis, slot.width, rule, holder.token, progress.used, loose=loose
        )

    def _open(self, seat: _Seat, plan: Plan, index: int, opener: Mixer | None) -> Mixer:
        """The mixer that opens a chain at this site: the chain's only one, whichever of its sites runs first."""
        site, slot, progress = seat.site, plan.slots[index], self.scene.progress(seat.holder)
        if opener is None and slot.chain not in progress.opened:
            own = plan.openings.get(index)
            opener = (seat.owner, own) if own else self.draft.opener(seat.holder.module, slot.chain)
        if opener is None or slot.axis not in site.openable:
            verify.fail_unlinked(self.scene, site, seat.owner)
        if site.link.input is not None and (slot.position or len(plan.openings) > 1):
            self.openings.append((site.link.input, Opening(id(seat.owner), progress.used.copy(), opener)))
        return opener

    def _note_cut(self, site: Candidate) -> None:
        """Record an add that ends a branch begun in an earlier graph, on a trunk that has no streams."""
        scene, path = self.scene, self.scene.path(site.calls)
        if site.link.input is None or not scene.captured.resumes or not self._ends_a_branch(site, False):
            return
        skip, read = scene.inputs[site.link.input], scene.stack.invocation.read
        call = path[-1] if path else scene.stack.invocation
        arguments = () if call.has_sites else call.args  # around sites, an add on an argument is a long skip
        if (read is not None and read.get(id(skip)) is skip) or any(skip is item for item in arguments):
            self.declined[site.add] = CUT
            if not path or growth.keep_plain(scene, site, path):
                self.cut.append(site)

    def _departures(self) -> Iterator[tuple[int, Run]]:
        """Outputs that hold a chain's latest read take its streams along, unless the forward pass ends here."""
        exits = self.scene.outline.exits
        plain = {(item.link.add, item.link.input) for item in exits if item.is_plain}
        for item in exits:
            link = item.link
            if (link.add or link.input) in self._continued or (not item.is_plain and (link.add, link.input) in plain):
                continue
            run = self._incoming(link)
            if run is not None and not (link.add and self._ends_here(self.placed[link.add].holder)):
                yield item.output, run

    def _ends_here(self, holder: Call) -> bool:
        plan, outer = self.draft.plan(holder.module), self.scene.stack.calls
        if plan is None or not plan.ends_chains:
            return False
        return not outer or (outer == [holder] and holder in self.vouched)
