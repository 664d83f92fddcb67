"""A match that drafts a slot for each new site. The draft changes nothing until it is attached."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import distributed, nn

from mhc_compile import kernels
from mhc_compile.compat import frames, modules
from mhc_compile.compat.distributed import holds_dtensors
from mhc_compile.errors import UNPREPARED, MHCError
from mhc_compile.model import scope
from mhc_compile.model.plan import COVERED, OUTSIDE, Plan, Slot, plan_of
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import Candidate
from mhc_compile.runtime import matching
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.carry import Head
from mhc_compile.runtime.graphs import GraphMatch
from mhc_compile.runtime.matching import Match, Sighting, Site, Unsearched

Walk = TypeVar("Walk", bound=GraphMatch)


class Search(Match):
    """``sees`` says whether all of a forward pass is in view. ``prepare`` may also add to modules that have run."""

    def __init__(self, sees: Callable[[Call], bool], preparing: bool, joins: Mapping[Candidate, int]) -> None:
        super().__init__()
        self.sees, self.preparing = sees, preparing
        self.joins = dict(joins)  # new sites that come before a planned chain, and so open it
        self.plans: dict[nn.Module, Plan] = {}
        self.devices: dict[nn.Module, torch.device] = {}
        self.roots: dict[nn.Module, nn.Module] = {}  # for each changed module, the model that it belongs to
        self.founded: set[Call] = set()  # the calls whose modules become roots
        self._lengths: dict[Call, dict[int, int]] = {}
        self._openers: dict[tuple[object, int], Candidate] = {}  # of the new chains
        self._paths: dict[nn.Module, dict[nn.Module | None, str]] = {}

    def plan(self, module: nn.Module | None) -> Plan | None:
        return self.plans.get(module) or plan_of(module)  # type: ignore[arg-type]

    def _put(self, module: nn.Module, plan: Plan, holder: Call, seen: Sighting) -> None:
        self.plans[module], self.roots[module] = plan, holder.module or module
        self.devices[module] = nodes.device(seen.candidate.add)

    def connect(self, seen: Sighting, owner: nn.Module, holder: Call, number: int, head: Head | None) -> Site:
        slot = self.plan(owner).slots[number]  # type: ignore[union-attr]
        first = head and self._openers.get((head.holder, head.chain))
        new = (holder.token, slot.chain) in self._openers or number >= len(getattr(plan_of(owner), "slots", ()))
        if first and not new and not slot.early and slot.chain not in self.progress(holder).opened:
            self.joins.setdefault(first, slot.chain)
        site = super().connect(seen, owner, holder, number, head)
        if holder is seen.call and holder in self.founded:
            site = self.sites[-1] = site._replace(head=site.head._replace(loose=True))
        return site

    def unplanned(self, seen: Sighting, owner: nn.Module, holder: Call) -> Site | None:
        model = holder.module or owner
        planned = scope.is_planned(model)
        if self.objection(seen, owner, holder) or (planned and self._is_final(owner, model)):
            return super().unplanned(seen, owner, holder)
        if holder.module is not None and not self.sees(holder):
            raise Unsearched(holder)
        architecture, tuning = self.architecture(seen, owner, holder)
        blank = Plan(architecture, tuning=tuning)
        if seen.options is None and not planned:
            self._put(owner, self.plan(owner) or blank, holder, seen)  # so that it stays plain in checkpoints too
            return self._decline(seen, matching.NOT_COMPILED)
        refuse_if_distributed(seen.call, owner, self.preparing)
        if frames.in_backward():
            matching.fail(seen, owner, "it first appears in a checkpoint's recomputation")
        example = nodes.example(seen.candidate.add)
        dtype = tuning.stream_dtype or example.dtype
        kernels.require(tuning.kernels, architecture.rule, nodes.device(seen.candidate.add), dtype)
        if holder.module is not None and not planned and holder not in self.founded:
            self._put(model, replace(self.plan(model) or blank, root=True), holder, seen)
            self.founded.add(holder)
        head = seen.arriving if self._may_continue(seen, holder, blank) else None
        plan = self.plan(owner) or blank
        holding = holding_method(type(owner), nodes.lines(seen.candidate.add)) or "forward"
        methods = plan.methods if holding in ("forward", "__call__", *plan.methods) else (*plan.methods, holding)
        slot = self._slot(seen, owner, holder, plan, head)
        self._put(owner, replace(plan, slots=(*plan.slots, slot), methods=methods), holder, seen)
        return self.connect(seen, owner, holder, len(plan.slots), head)

    def _is_final(self, owner: nn.Module, model: nn.Module) -> bool:
        """Format 1 does not say which adds it left plain, so nothing may be added to it."""
        if COVERED not in vars(owner):
            return False
        plan = plan_of(owner)
        if not self.preparing or (plan is not None and not plan.slots and not plan.root):
            return True
        return any(slot.early for _, other in scope.members(model) for slot in other.slots)

    def _may_continue(self, seen: Sighting, holder: Call, blank: Plan) -> bool:
        """Whether a new site lengthens the chain that reaches it, which must not be another model's or pass's."""
        head = seen.arriving
        if head is None or head.rule != blank.architecture.rule:
            return False
        owner = self.plan(seen.call.module)
        return head.holder is holder.token or (head.loose and holder is seen.call and not (owner and owner.slots))

    def _slot(self, seen: Sighting, owner: nn.Module, holder: Call, plan: Plan, head: Head | None) -> Slot:
        opened = self.progress(holder).opened
        if holder not in self._lengths:
            self._lengths[holder] = {}
            for slot in (slot for _, other in self.members(holder.module) for slot in other.slots):
                self._lengths[holder][slot.chain] = max(self._lengths[holder].get(slot.chain, 0), slot.position + 1)
        lengths = self._lengths[holder]
        chain = head.chain if head else self.joins.get(seen.candidate)
        if chain is None:
            chain = max([-1, *lengths, *opened]) + 1
            self._openers[holder.token, chain] = seen.candidate
        position = max(lengths.get(chain, 0), head.position + 1 if head else 0)
        lengths[chain] = position + 1
        axis, ran, called = (
            head.axis if head else seen.candidate.axis,
            self.progress(seen.call).ran,
            matching.below(seen),
        )
        if called and owner not in self._paths:
            self._paths[owner] = {item: modules.plain_path(name) for name, item in owner.named_modules()}
        earlier = (slot.turn + 1 for number, slot in enumerate(plan.slots) if self._used(holder, owner, number))
        slot = Slot(
            chain=chain,
            position=position,
            width=int(nodes.shape(seen.candidate.add)[axis]),
            axis=axis,
            branch=OUTSIDE if holder.module is None else self._paths[owner].get(called[0].module, "") if called else "",
            trunk=None if head is None else tuple(head.kinds & {"norm"}),
            turn=plan.slots[ran[0]].turn if ran and seen.call.module is owner else max(earlier, default=0),
        )
        return replace(slot, waits=self.lookalikes(seen, owner, slot))

    def _used(self, holder: Call, owner: nn.Module, number: int) -> bool:
        return bool(self.progress(holder).used.get(id(owner), 0) >> number & 1)


def draft(walk: Callable[[Match], Walk], sees: Callable[[Call], bool], preparing: bool = False) -> Search:
    """Search a graph. Where that shows new sites in front of a planned chain, search again to join them."""
    search = Search(sees, preparing, {})
    walk(search).place_all()
    if search.joins:
        search = Search(sees, preparing, search.joins)
        walk(search).place_all()
    return search


def is_distributed(call: Call) -> bool:
    several = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    return several or _is_wrapped(call)


def _is_wrapped(call: Call) -> bool:
    return call.ddp is not None or any(modules.is_sharded(outer.module) for outer in call.path)


def refuse_if_distributed(call: Call, owner: nn.Module | None, preparing: bool) -> None:
    """Parameters that appear after wrapping are neither synchronised nor sharded, and ranks would drift apart."""
    if _is_wrapped(call) or (is_distributed(call) and (not preparing or holds_dtensors(owner))):
        raise MHCError(UNPREPARED)


def holding_method(cls: type, lines: list[nodes.Line]) -> str | None:
    """The innermost of these source lines' functions that is an instance method of the class."""
    return next((line.function for line in reversed(lines) if defines(cls, line)), None)


def defines(cls: type, line: nodes.Line) -> bool:
    for base in cls.__mro__:
        method = vars(base).get(line.function)
        code = getattr(inspect.unwrap(method), "__code__", None) if inspect.isfunction(method) else None
        if code is not None and code.co_filename == line.file and any(line.number == n for *_, n in code.co_lines()):
            return True
    return False
