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
from mhc_compile.discovery import dry_run
from mhc_compile.distributed import ranks
from mhc_compile.eager import following, sites
from mhc_compile.eager.following import TapeWeaver
from mhc_compile.errors import MHCError
from mhc_compile.model import scope
from mhc_compile.model.plan import WRAPPED, Wrapped, plan_of
from mhc_compile.passes import streams, trunk
from mhc_compile.runtime import matching, values
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.matching import Match, Sighting, Site
from mhc_compile.runtime.stack import Arguments, Context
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
    def unplanned(self, seen: Sighting, owner: nn.Module, holder: Call) -> None:
        self._decline(seen, matching.UNPLANNED)


def _survey(module: nn.Module, arguments: Arguments, context: Context) -> Survey:
    recording = dry_run.record(module, arguments, None, False, lambda item: following.head_of(item, context))
    walk = dry_run.RecordedMatch(recording, _Planned())
    walk.place_all()
    counted, ordinals = collections.Counter[tuple[Call | None, str]](), dict[Value, int]()
    for value in recording.values:
        if value.op is not None:
            ordinals[value] = counted[value.call, value.op.name]
            counted[value.call, value.op.name] += 1
    survey = Survey(collections.defaultdict(list), {}, {})
    for add, site in walk.sites.items():
        candidate, place = site.candidate, (site.owner, site.number)
        survey.waits[place] = walk.match.lookalikes(walk.sightings[add], site.owner, site.slot)
        survey.counts[place] = len(candidate.readers)
        skip = candidate.steps[candidate.fork :]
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


def begin(module: nn.Module, arguments: Arguments, context: Context) -> "Early | None":
    """The state for a forward pass of this module, if any of its plan is of format 1."""
    wrapped = vars(module)[WRAPPED]
    if wrapped.scanned is not Wrapped.generation:
        wrapped.early = {slot.chain for _, plan in scope.members(module) for slot in plan.slots if slot.early}
        wrapped.scanned = Wrapped.generation
    if not wrapped.early:
        return None
    kinds = [getattr(item, "ndim", type(item).__name__) for item in (*arguments.args, *arguments.kwargs.values())]
    surveys, key = wrapped.surveys, (arguments.method, *arguments.kwargs, *kinds)
    if key not in surveys:
        surveys[key] = _survey(module, arguments, context)
    return Early(surveys[key], set(wrapped.early))


class Early:
    def __init__(self, survey: Survey, chains: set[int]) -> None:
        self.survey, self.unopened = survey, chains
        self.counted = collections.Counter[tuple[object, str]]()
        self.handed: dict[Place, tuple[tuple[Value, Value, int, Tensor], ...]] = {}  # reader, trunk, axis, gates

    def copy(self) -> "Early":
        twin = Early(self.survey, set(self.unopened))
        twin.counted, twin.handed = self.counted.copy(), dict(self.handed)
        return twin

    def operands(
        self, value: Value, operands: list[Tensor], observer: Any
    ) -> tuple[Sequence[Any], dict[str, Any]] | None:
        """The op's arguments with the opening read in place of the trunk, if it is a first branch's reader."""
        op, call = value.op, value.call
        assert op is not None and call is not None
        waiting = self.survey.readers.get((call.module, op.name, self.counted[call.token, op.name]), ())
        holder = Match().holder(call) if waiting else call
        used = holder.progress.used
        reader = next((item for item in waiting if not used.get(id(item.place[0]), 0) >> item.place[1] & 1), None)
        if reader is None:
            return None
        owner, number = reader.place
        plan = plan_of(owner)
        assert plan is not None
        slot, own = plan.slots[number], plan.openings.get(number)
        opener = (owner, own) if own else Match().opener(holder.module, slot.chain)
        if not slot.early or slot.chain in holder.progress.opened or opener is None:
            return None
        tuning = (call.options or matching.NO_OPTIONS).tuning_for(plan.tuning)
        site = Site(None, call, holder, owner, number, slot, opener, plan.architecture.rule, tuning, None, None)  # type: ignore[arg-type]
        changed = list(operands)
        for index, axis in reader.axes.items():
            changed[index], gates = _read(
                site, operands[index], axis, None if reader.place in self.handed else observer
            )
            self.handed[reader.place] = (*self.handed.get(reader.place, ()), (value, value.inputs[index], axis, gates))
        rest = iter(changed)
        return values.thaw(value.args, rest, True), dict(values.thaw(value.kwargs, rest, True))

    def count(self, value: Value) -> None:
        self.counted[value.call.token, value.op.name] += 1  # type: ignore[union-attr]

    def gates(self, site: Site, weaver: TapeWeaver) -> Tensor:
        """The opening read's gates, with the token axes that the skip has at the add."""
        place, candidate = (site.owner, site.number), site.candidate
        handed, readers = self.handed.pop(place, ()), set(map(weaver.history.value, candidate.readers))
        given = {reader for reader, *_ in handed}
        if not given or not given <= readers or len(given) != self.survey.counts.get(place):
            raise MHCError(UNOPENED.format(type(site.owner).__name__))
        _, read, axis, gates = handed[0]
        skip = candidate.steps[candidate.fork :]
        start = [weaver.history.value(node) for node in (candidate.forked, *(step.result for step in skip))].index(read)
        for step in trunk.joined(skip[start:]):
            gates, axis = weaver.move_tokens(gates, 1, step, axis), trunk.moved_axis(step, axis) or 0
        self.unopened.discard(site.slot.chain)
        return gates


UNOPENED = (
    "{} opens a chain of checkpoint format 1, whose first branch takes the opening read. That branch is cut by a graph "
    "break, starts with an autograd.Function, or runs other ops than in eval mode. Compile the model with "
    'backend="mhc", with no break in that branch.'
)


def _read(site: Site, hidden: Tensor, axis: int, observer: Any) -> tuple[Tensor, Tensor]:
    assert site.opener is not None
    if ranks.splits_tokens(site, hidden):
        raise MHCError(UNOPENED.format(type(site.owner).__name__))
    dtype = site.tuning.stream_dtype or hidden.dtype
    start = streams.channels_last(hidden, axis).to(dtype).clone(memory_format=torch.contiguous_format)
    mixer = sites.parameters(site.opener, site, hidden.device)
    path = sites.kernel_path(site, start, *mixer)
    read, gates, statistics = eager_ops.read(
        streams.copies(start, hidden.ndim, site.rule.streams), mixer, site.rule, path
    )
    if observer is not None:
        observer.opened(site, mixer, gates, statistics)
    return streams.like(read, dtype, axis, hidden), gates
