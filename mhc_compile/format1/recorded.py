"""Format 1 in eager calls. Its chains open early: the first branch takes the opening read, not the trunk.

The recorder meets that branch before its add. So one dry run finds the address of each op that reads the trunk there,
and later calls hand those ops the read. It also counts the adds that only look like a site, which format 1 left out.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_compile import eager_ops
from mhc_compile.distributed import ranks
from mhc_compile.eager import dry_run, following, sites
from mhc_compile.errors import UNOPENED, MHCError
from mhc_compile.model import scope
from mhc_compile.model.plan import HANDLE, plan_of
from mhc_compile.passes import streams, trunk
from mhc_compile.passes.layout import Connection
from mhc_compile.passes.readings import Reading
from mhc_compile.runtime import matching, values
from mhc_compile.runtime.adds import AddInCall
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.contexts import Arguments, Context
from mhc_compile.runtime.matching import Match, Site
from mhc_compile.runtime.values import Value

Address = tuple[nn.Module | None, str, int]  # the innermost module, an op's name, and its count in that call
Place = tuple[nn.Module, int]  # an owner, and the number of one of its slots


class Reader(NamedTuple):
    place: Place
    axes: dict[int, int]  # the channel axis of each operand that is the trunk


class Survey(NamedTuple):
    readers: dict[Address, list[Reader]]
    counts: dict[Place, int]  # of readers
    waits: dict[Place, int]


class _Planned(Match):
    """Counts the adds that only look like a site."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[Place, int] = {}

    def is_lookalike(self, seen: AddInCall, reading: Reading, owner: nn.Module, number: int, waited: int) -> bool:
        if not (waits := super().is_lookalike(seen, reading, owner, number, waited)):
            self.counts[owner, number] = waited
        return waits

    def unplanned(self, seen: AddInCall, owner: nn.Module, root: Call, missed: object) -> Site | None:
        return None


def _survey(module: nn.Module, arguments: Arguments, context: Context) -> Survey:
    recording = dry_run.record(module, arguments, None, False, lambda item: following.position_of(item, context))
    walk = dry_run.RecordedMatch(recording, match := _Planned())
    walk.place_all()
    counted, ordinals = collections.Counter[tuple[Call | None, str]](), dict[Value, int]()
    for value in recording.values:
        if value.op is not None:
            ordinals[value] = counted[value.call, value.op.name]
            counted[value.call, value.op.name] += 1
    survey = Survey(collections.defaultdict(list), {}, match.counts)
    for add, site in walk.sites.items():
        if (candidate := walk.candidate(add)) is None:
            continue
        place, skip = (site.owner, site.number), candidate.steps[candidate.fork :]
        survey.counts[place] = len(candidate.readers)
        axes = {
            walk.value(node): start
            for index, node in enumerate([candidate.forked, *(step.result for step in skip)])
            for start, end in trunk.axis_map(node, skip[index:]).items()
            if end == site.slot.axis
        }
        for value in map(walk.value, candidate.readers):
            assert value.op is not None and value.call is not None
            operands = {index: axes[item] for index, item in enumerate(value.inputs) if item in axes}
            survey.readers[value.call.module, value.op.name, ordinals[value]].append(Reader(place, operands))
    return survey


def begin(arguments: Arguments, context: Context) -> "Early":
    """The state for a forward pass of a module that has chains of format 1."""
    module = context.call.module
    assert module is not None
    kinds = [getattr(item, "ndim", type(item).__name__) for item in (*arguments.args, *arguments.kwargs.values())]
    parts = tuple((id(item), id(plan_of(item))) for item in module.modules())
    surveys, key = vars(module)[HANDLE].surveys, (arguments.method, *arguments.kwargs, *kinds)
    if surveys.get(key, [None])[0] != parts:
        surveys[key] = parts, _survey(module, arguments, context)
    chains = {slot.chain for _, plan in scope.members(module) for slot in plan.slots if slot.early}
    return Early(surveys[key][1], chains)


class Early:
    def __init__(self, survey: Survey, chains: set[int]) -> None:
        self.survey, self.unopened = survey, chains
        self.counted = collections.Counter[tuple[int, str]]()
        self.handed: dict[Place, tuple[tuple[Value, Value, int, Tensor], ...]] = {}  # reader, trunk, axis, gates

    def copy(self) -> "Early":
        twin = Early(self.survey, set(self.unopened))
        twin.counted, twin.handed = self.counted.copy(), dict(self.handed)
        return twin

    def operands(
        self, value: Value, operands: list[Tensor], context: Context
    ) -> tuple[Sequence[Any], dict[str, Any]] | None:
        """The op's arguments with the opening read in place of the trunk, if it is a first branch's reader."""
        op, call = value.op, value.call
        assert op is not None and call is not None
        waiting = self.unopened and self.survey.readers.get((call.module, op.name, self.counted[call.serial, op.name]))
        if not waiting:
            return None
        root = Match().root(call)
        reader = next((item for item in waiting if not _has_run(root, *item.place)), None)
        if reader is None:
            return None
        owner, number = reader.place
        plan = plan_of(owner)
        assert plan is not None
        slot, own = plan.slots[number], plan.openings.get(number)
        opener = (owner, own) if own else scope.opener(root.module, slot.chain)
        if not slot.early or root.forward_pass.opening(slot.chain) or opener is None:
            return None
        tuning = (call.options or matching.NO_OPTIONS).tuning_for(plan.tuning)
        site = Site(root, owner, number, slot, opener, plan.architecture.rule, tuning, None, None)  # type: ignore[arg-type]
        changed = list(operands)
        for index, axis in reader.axes.items():
            changed[index], gates = _read(site, operands[index], axis, context, reader.place not in self.handed)
            self.handed[reader.place] = (*self.handed.get(reader.place, ()), (value, value.inputs[index], axis, gates))
        rest = iter(changed)
        return values.thaw(value.args, rest, True), dict(values.thaw(value.kwargs, rest, True))

    def count(self, value: Value) -> None:
        self.counted[value.call.serial, value.op.name] += 1  # type: ignore[union-attr]

    def waits(self, owner: nn.Module, number: int) -> int:
        return self.survey.waits.get((owner, number), 0)

    def gates(self, builder: Any, connection: Connection) -> Tensor:
        """The opening read's gates, with the token axes that the skip has at the add."""
        site = builder.site
        place, candidate = (site.owner, site.number), builder.history.candidate(site.add)
        handed, readers = (
            self.handed.pop(place, ()),
            set(map(builder.history.value, candidate.readers if candidate else ())),
        )
        given = {reader for reader, *_ in handed}
        if not given or not given <= readers or len(given) != self.survey.counts.get(place):
            raise MHCError(UNOPENED.format(type(site.owner).__name__))
        _, read, axis, gates = handed[0]
        skip = candidate.steps[candidate.fork :]
        start = [builder.history.value(node) for node in (candidate.forked, *(step.result for step in skip))].index(
            read
        )
        self.unopened.discard(site.slot.chain)
        return builder.move_gates(gates, skip[start:], axis)


def _has_run(root: Call, owner: nn.Module, number: int) -> bool:
    opening = root.forward_pass.opening(plan_of(owner).slots[number].chain)  # type: ignore[union-attr]
    return opening is not None and bool(root.forward_pass.used(opening.serial, owner) >> number & 1)


def _read(site: Site, hidden: Tensor, axis: int, context: Context, first: bool) -> tuple[Tensor, Tensor]:
    assert site.opener is not None
    if ranks.splits_tokens(site, hidden):
        raise MHCError(UNOPENED.format(type(site.owner).__name__))
    dtype = site.tuning.stream_dtype or hidden.dtype
    start = streams.channels_last(hidden, axis).to(dtype).clone(memory_format=torch.contiguous_format)
    mixer = sites.parameters(site.opener, site, hidden.device)
    path = sites.kernel_path(site, context, start, *mixer)
    read, gates, statistics = eager_ops.read(
        streams.copies(start.contiguous(), hidden.ndim, site.rule.streams), mixer, site.rule, path
    )
    if first and context.tape.observer is not None:
        context.tape.observer.opened(site, mixer, gates, statistics)
    return streams.like(read, dtype, axis, hidden), gates
