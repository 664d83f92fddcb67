"""A match that drafts a slot for each site that the detector finds. A draft changes nothing until it is attached."""

import collections
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import distributed, fx, nn

from mhc_compile import kernels
from mhc_compile.compat import frames, modules
from mhc_compile.compat.distributed import holds_dtensors
from mhc_compile.errors import UNPREPARED, MHCError
from mhc_compile.model import branches, scope
from mhc_compile.model.branches import Branches
from mhc_compile.model.plan import COVERED, OUTSIDE, Plan, Slot, plan_of
from mhc_compile.options import Architecture
from mhc_compile.passes import nodes, trunk
from mhc_compile.passes.readings import Reading
from mhc_compile.runtime import matching
from mhc_compile.runtime.adds import AddInCall, Fit
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.graphs import GraphMatch
from mhc_compile.runtime.matching import Match, Site, Unsearched
from mhc_compile.runtime.states import ChainPosition

Place = tuple[nn.Module, int]  # an owner, and the number of one of its slots


class _Draft(Match):
    """A match with plans that the modules do not have yet."""

    def __init__(self, plans: dict[nn.Module, Plan]) -> None:
        super().__init__(tentative=True)
        self.plans = plans

    def plan(self, module: nn.Module | None) -> Plan | None:  # type: ignore[override]
        return self.plans.get(module) or plan_of(module)  # type: ignore[arg-type]


def _is_new(owner: nn.Module, number: int) -> bool:
    return number >= len(getattr(plan_of(owner), "slots", ()))


class Search(_Draft):
    """``sees`` says whether all of a forward pass is in view. ``prepare`` may also add to modules that have run."""

    def __init__(self, sees: Callable[[Call], bool], preparing: bool, joins: Mapping[fx.Node, int]) -> None:
        super().__init__({})
        self.sees, self.preparing = sees, preparing
        self.joins = dict(joins)  # new sites that come before a planned chain, and so open it
        self.sites: list[Site] = []
        self.devices: dict[nn.Module, torch.device] = {}
        self.roots: dict[nn.Module, nn.Module] = {}  # for each changed module, the model that it belongs to
        self.new_roots: set[Call] = set()
        self._on_the_trunk: set[nn.Module | None] = set()
        self._norms: dict[Place, tuple[str, ...]] = {}
        self._lengths: dict[Call, dict[int, int]] = {}
        self._openers: dict[tuple[int, int], fx.Node] = {}  # of the new chains, by pass and chain
        self._paths: dict[nn.Module, dict[object, str]] = {}
        self._branches: dict[nn.Module, Branches] = {}
        self._turns: dict[tuple[Call, nn.Module], int] = {}  # the next one of each owner in each pass

    def branches(self, call: Call, plan: Plan) -> Branches:
        assert call.module is not None
        if call.module not in self._branches:
            self._branches[call.module] = branches.of(call.module, plan)
        return self._branches[call.module]

    def is_lookalike(self, seen: AddInCall, reading: Reading, owner: nn.Module, number: int, waited: int) -> bool:
        if _is_new(owner, number):
            return not seen.history.is_candidate(reading)
        return super().is_lookalike(seen, reading, owner, number, waited)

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
        slot, before = self.plan(owner).slots[number], seen.history.arriving(reading)  # type: ignore[union-attr]
        first = before and self._openers.get((before.root, before.chain))
        new = (root.serial, slot.chain) in self._openers or _is_new(owner, number)
        if first and not new and not slot.early and self.forward_pass(root).opening(slot.chain) is None:
            self.joins.setdefault(first, slot.chain)
        site = super().take(seen, reading, root, owner, number, arriving, called)
        if root is seen.call and root in self.new_roots:
            site = site._replace(leaving=site.leaving._replace(may_continue_outside=True))
        self._turns[root, owner] = max(self._turns.get((root, owner), 0), slot.turn + 1)
        self.sites.append(site)
        return site

    def require_spent(self, seen: AddInCall, owner: nn.Module, root: Call, fit: Fit) -> None:
        stored = [number for number in fit.numbers if not _is_new(owner, number)]
        super().require_spent(seen, owner, root, fit._replace(numbers=stored))

    def unplanned(
        self, seen: AddInCall, owner: nn.Module, root: Call, missed: tuple[Reading, Fit] | None
    ) -> Site | None:
        model, candidate = root.module or owner, seen.history.candidate(seen.add)
        residuals = (item for item in seen.readings if seen.last_layer(item) and seen.history.is_candidate(item))
        reading = next((item for item in residuals if candidate is None or item.split == candidate.split), None)
        if reading is None:
            return None
        if candidate is not None and candidate.is_incidental and seen.history.arriving(reading) is None:
            return self.decline(seen, matching.INCIDENTAL)
        planned = scope.is_planned(model)
        if root.module is not None and not planned and root not in self.new_roots:
            scope.require_matches(self.architecture(seen, owner, root)[0], model)
        if self.objection(seen, reading, owner, root, covered=False) or (planned and self._is_final(owner, model)):
            return super().unplanned(seen, owner, root, missed)
        if missed is not None:
            self.require_spent(seen, owner, root, missed[1])
        if root.module is not None and not self.sees(root):
            raise Unsearched(root)
        architecture, tuning = self.architecture(seen, owner, root)
        blank = Plan(architecture, tuning=tuning)
        if seen.options is None and not planned:
            self._put(owner, self.plan(owner) or blank, root, seen)  # so that it stays plain in checkpoints too
            return self.decline(seen, matching.NOT_COMPILED)
        refuse_if_distributed(seen.call, owner, self.preparing)
        if frames.in_backward():
            matching.fail(seen, owner, "it first appears in a checkpoint's recomputation")
        dtype = tuning.stream_dtype or nodes.example(seen.add).dtype
        kernels.require(tuning.kernels, architecture.rule, nodes.device(seen.add), dtype)
        if root.module is not None and not planned and root not in self.new_roots:
            self._put(model, replace(self.plan(model) or blank, root=True), root, seen)
            self.new_roots.add(root)
        return self._add_slot(seen, reading, owner, root, blank)

    def note_unrecorded(self, graph: GraphMatch) -> None:
        """Once all sites are known: find the modules whose ops the recorder will not need."""
        self._on_the_trunk = _modules_on_the_trunk(graph)
        for site in graph.sites.values():
            inside = [(site.call.below(graph.call(node))[:1], node) for node in site.reading.branch]
            norms = {calls[0].module for calls, node in inside if calls and trunk.reduced_axes(node) is not None}
            norms -= {calls[0].module for calls, node in inside if calls and node in graph.found.facts.layers}
            paths = [scope.path(site.owner, module) for module in norms - self._on_the_trunk]
            self._norms[site.owner, site.number] = tuple(sorted(filter(None, paths)))

    def with_unrecorded(self, owner: nn.Module, number: int, slot: Slot) -> Slot:
        """A slot that has run, with what it says about recording brought up to date."""
        if (owner, number) not in self._norms or slot.early:
            return slot
        branch = modules.child(owner, slot.branch) if slot.branch and slot.branch != OUTSIDE else None
        passes = branch is not None and not self._on_the_trunk.isdisjoint(branch.modules())
        return replace(slot, recorded=passes or bool(slot.recorded), norms=self._norms[owner, number])

    def _put(self, module: nn.Module, plan: Plan, root: Call, seen: AddInCall) -> None:
        self.plans[module], self.roots[module] = plan, root.module or module
        self.devices[module] = nodes.device(seen.add)

    def _is_final(self, owner: nn.Module, model: nn.Module) -> bool:
        """Format 1 does not say which adds it left plain, so nothing may be added to it."""
        if COVERED not in vars(owner):
            return False
        plan = plan_of(owner)
        if not self.preparing or (plan is not None and not plan.slots and not plan.root):
            return True
        return any(slot.early for _, other in scope.members(model) for slot in other.slots)

    def _add_slot(self, seen: AddInCall, reading: Reading, owner: nn.Module, root: Call, blank: Plan) -> Site:
        arriving = self._continued(seen, reading, root, blank)
        plan = self.plans.get(owner) or branches.renumbered(owner, plan_of(owner) or blank)
        if owner not in self.plans:
            self._branches.pop(owner, None)
        holding = holding_method(type(owner), nodes.lines(seen.add)) or "forward"
        methods = plan.methods if holding in ("forward", "__call__", *plan.methods) else (*plan.methods, holding)
        chain, position = self._place_in_chain(seen, root, arriving)
        axis, ran = arriving.axis if arriving else matching.channel_axis(seen), self.forward_pass(root).ran(seen.call)
        in_same_call = ran and seen.call.module is owner
        slot = Slot(
            chain=chain,
            position=position,
            width=int(nodes.shape(seen.add)[axis]),
            axis=axis,
            branch=OUTSIDE if root.module is None else self._branch_path(seen, reading, owner),
            trunk=None if arriving is None else tuple(arriving.kinds & {"norm"}),
            turn=plan.slots[ran.bit_length() - 1].turn if in_same_call else self._turns.get((root, owner), 0),
            recorded=False,
            routed=reading.has_zeros and _gathers(seen, reading),
            parallel=seen.is_parallel(reading),
            adds=len(reading.split.adds),
        )
        self._put(owner, replace(plan, slots=(*plan.slots, slot), methods=methods), root, seen)
        if owner in self._branches and slot.branch not in plan.numbers:
            self._branches[owner] |= branches.of(owner, replace(blank, slots=(slot,)))
        return self.take(seen, reading, root, owner, len(plan.slots), arriving, seen.calls_to_last_layer(reading))

    def _continued(self, seen: AddInCall, reading: Reading, root: Call, blank: Plan) -> ChainPosition | None:
        """The chain that a new site lengthens, which must not be another model's or pass's."""
        arriving, owner = seen.history.arriving(reading), self.plan(seen.call.module)
        if arriving is None or arriving.rule != blank.architecture.rule:
            return None
        is_next_block = arriving.may_continue_outside and root is seen.call and not (owner and owner.slots)
        return arriving if arriving.root == root.serial or is_next_block else None

    def _place_in_chain(self, seen: AddInCall, root: Call, arriving: ChainPosition | None) -> tuple[int, int]:
        if root not in self._lengths:
            slots = (slot for _, other in self.members(root.module) for slot in other.slots)
            self._lengths[root] = dict(sorted((slot.chain, slot.position + 1) for slot in slots))
        lengths, state = self._lengths[root], self.forward_pass(root)
        chain = arriving.chain if arriving else self.joins.get(seen.add)
        if chain is None:
            chain = max([-1, *lengths]) + 1
            while state.opening(chain) is not None:
                chain += 1
            self._openers[root.serial, chain] = seen.add
        position = max(lengths.get(chain, 0), arriving.position + 1 if arriving else 0)
        lengths[chain] = position + 1
        return chain, position

    def _branch_path(self, seen: AddInCall, reading: Reading, owner: nn.Module) -> str:
        """The child that runs the branch's last layer, or else holds its weights. For an expert, the container."""
        if owner not in self._paths:
            named = [(modules.plain_path(name), item) for name, item in owner.named_modules()]
            callable_ones = (pair for pair in reversed(named) if modules.has_forward(pair[1]))
            self._paths[owner] = {id(weight): name for name, item in callable_ones for weight in item.parameters(False)}
            self._paths[owner] |= {item: name for name, item in named}
        paths, called, layer = self._paths[owner], seen.calls_to_last_layer(reading), seen.last_layer(reading)
        assert layer is not None
        if not called:
            return next(filter(None, map(paths.get, layer[0].weights(layer[1].node))), "")
        path = paths.get(called[0].module, "")
        return (_gathers(seen, reading) and _container(owner, path)) or path


def _gathers(seen: AddInCall, reading: Reading) -> bool:
    """Whether the owner's own code puts the branch's results at some indices."""
    return any(seen.history.call(node) is seen.call for node in reading.gathering)


class _Lookalikes(_Draft):
    """Meets the adds as a later call will, and counts those that it would take for a new site before its time."""

    def __init__(self, search: Search) -> None:
        super().__init__(search.plans)
        self.adds = {site.add for site in search.sites}
        self.counts: dict[Place, int] = {}

    def is_lookalike(self, seen: AddInCall, reading: Reading, owner: nn.Module, number: int, waited: int) -> bool:
        if not _is_new(owner, number):
            return super().is_lookalike(seen, reading, owner, number, waited)
        if seen.add in self.adds:
            self.counts.setdefault((owner, number), waited)
        return seen.add not in self.adds

    def unplanned(self, seen: AddInCall, owner: nn.Module, root: Call, missed: object) -> Site | None:
        return None


def draft(walk: Callable[[Match], GraphMatch], sees: Callable[[Call], bool], preparing: bool = False) -> Search:
    """Search a graph. Where that shows new sites in front of a planned chain, search again to join them."""
    search = Search(sees, preparing, {})
    (graph := walk(search)).place_all()
    if search.joins:
        search = Search(sees, preparing, search.joins)
        (graph := walk(search)).place_all()
    search.note_unrecorded(graph)
    _change_new_slots(search, lambda owner, _, slot: replace(slot, branch=_chosen_among(search, owner, slot)))
    _change_new_slots(search, search.with_unrecorded)
    walk(counter := _Lookalikes(search)).place_all()
    _change_new_slots(search, lambda owner, number, slot: replace(slot, waits=counter.counts.get((owner, number), 0)))
    return search


def refreshed(plan: Plan, owner: nn.Module, found: Search) -> Plan:
    """The plan with what the search has seen of its slots, which older formats did not store."""
    if branches.renumbered(owner, plan) is not plan:
        return plan
    return replace(plan, slots=tuple(found.with_unrecorded(owner, *pair) for pair in enumerate(plan.slots)))


def _change_new_slots(search: Search, change: Callable[[nn.Module, int, Slot], Slot]) -> None:
    for owner, plan in search.plans.items():
        slots = [change(owner, at, slot) if _is_new(owner, at) else slot for at, slot in enumerate(plan.slots)]
        search.plans[owner] = replace(plan, slots=tuple(slots))


def _modules_on_the_trunk(graph: GraphMatch) -> set[nn.Module | None]:
    """Those in whose calls an op on the trunk runs, or a skip is made beside its branch."""
    ops = [node for route in graph.routes.values() for step in route.steps for node in step.body]
    ops += [node for site in graph.sites.values() for node in site.reading.trunk if node not in graph.sites]
    return {call.module for node in ops if node.op != "placeholder" for call in graph.call(node).path}


def _container(owner: nn.Module, path: str | None) -> str | None:
    parent = (path or "").rpartition(".")[0]
    container = modules.child(owner, parent) if parent else None
    return parent if isinstance(container, branches.UNCALLED) and len(container) > 1 else None


def _chosen_among(search: Search, owner: nn.Module, slot: Slot) -> str | None:
    """Where just one of a container's like entries is a branch in each call, the input may choose another next time."""
    plan, parent = search.plans[owner], _container(owner, slot.branch)
    if parent is None or (plan.architecture.include, plan.architecture.exclude) != (Architecture.include, ()):
        return slot.branch
    kinds = set(map(type, modules.child(owner, parent).children()))  # type: ignore[union-attr]
    turns = collections.Counter(other.turn for other in plan.slots if (other.branch or "").startswith(f"{parent}."))
    return parent if len(kinds) == 1 and max(turns.values()) == 1 else slot.branch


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
