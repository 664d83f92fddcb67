"""The recorder that runs the mHC model: at each add it asks the detector and the plan, and runs the site."""

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from mhc_compile.compat import frames, tensors
from mhc_compile.discovery import growth, search
from mhc_compile.discovery.growth import Change, Grower
from mhc_compile.eager import early, following, inference, sites
from mhc_compile.eager.following import TapeWeaver
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import COVERED, Slot, plan_of
from mhc_compile.runtime import matching, stack, values
from mhc_compile.runtime.carry import Carry
from mhc_compile.runtime.matching import Match, Sighting, Site, Unsearched
from mhc_compile.runtime.recorder import Recorder
from mhc_compile.runtime.slices import Slice
from mhc_compile.runtime.stack import Context
from mhc_compile.runtime.tape import Held, leaf, noted
from mhc_compile.runtime.values import Op, Value

_WATCHES = ("requires_grad", "retain_grad", "register_hook")  # these ask for a tensor's gradient


class _Causal(Match):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.early = context.tape.early

    def waits(self, owner: nn.Module, number: int, slot: Slot) -> int:
        if slot.waits is None and self.early is not None:
            return self.early.survey.waits.get((owner, number), 0)
        return slot.waits or 0


class Runner(Recorder):
    def __init__(self, grower: Grower) -> None:
        super().__init__()
        self.grower = grower

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or (op := values.op_of(func)).is_query:
            return func(*args, **kwargs)
        if (block := inference.current.block) is not None:
            if op.is_add and isinstance(args[-1] if len(args) > 1 else args, Tensor | tuple):
                if op.may_wait and len(args) == 2 and not kwargs and (read := block.site(*args)) is not None:
                    return read
            elif op.may_wait and not (kwargs and (kwargs.get("inplace") or "out" in kwargs)):
                result = func(*args, **kwargs)
                block.noted.append(noted((op, args, kwargs, result, block.context.call)))
                return result
            elif kwargs.get("training") is False and values.is_dropout(op):
                return args[0]
            block.context.tape.catch_up()
        return self.record(op, args, kwargs, sys._getframe(1))

    def run(self, op: Op, context: Context, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType) -> Any:
        tape, call = context.tape, context.call
        if op.is_layer and context.options is not None and not call.active:
            self.grower.grow_at_first_sight(context, functools.partial(following.head_of, context=context))
        value, operands, parents = tape.describe(op, args, kwargs, call)
        if op.is_add and _may_hold_sites(context) and (len(operands) > 1 or (operands and value.inputs[0].is_open)):
            value.position = context.position or stack.position(frame)
            result = self._add(value, operands, parents, context, args, kwargs)
        elif parents and values.is_dropout(op) and parents[0].reached:
            result = _dropout(value, operands, parents, context, args, kwargs)
        else:
            if parents and op.name in _WATCHES and (streams := following.settle(operands[0], context)) is not None:
                streams.watched = True
            if tape.early is not None and tape.early.unopened:
                args, kwargs = tape.early.operands(value, operands, context) or (args, kwargs)
            result = op.function(*args, **kwargs)
            if not values.changes_something(op, args, kwargs, result):
                return result
            tape.record(value, operands, parents, result)
            if op.name == "view_as" and parents and parents[0].carry and operands[0] is operands[-1]:
                tape.bind_streams(result, value, parents[0].carry)  # an autograd.Function hands its input back so
        if tape.early is not None:
            tape.early.count(value)
        return result

    def _add(
        self, value: Value, operands: list[Tensor], parents: list[Held], context: Context, args: Any, kwargs: Any
    ) -> Any:
        """An add is judged before it runs: a site needs no plain sum, and an in-place one would lose a summand."""
        op, tape = value.op, context.tape
        assert op is not None
        example = _example(op, operands, args, kwargs)
        site = history = None
        if example is not None:
            value.describe(example)
            history = Slice(value, parents, as_add=True)
            site = self._place(history, context) if history.verdict.candidate is not None else None
        if site is None or history is None or example is None:
            kept = [operands[0].clone(), *operands[1:]] if op.in_place else operands  # a longer sum may be a site
            result = op.function(*args, **kwargs)
            held = tape.record(value, operands, parents, result, keep=True)
            held.operands, held.versions = kept, [*map(tensors.version, kept)]
            return result
        weaver = TapeWeaver(history, context, list(zip(value.inputs, operands, strict=True)))
        gates = None
        if site.opener is not None and site.slot.early:
            if tape.early is None:
                raise MHCError(early.UNOPENED.format(type(site.owner).__name__))
            gates = tape.early.gates(site, weaver)
        read, after, replay = sites.connect(site, weaver, example, operands[0] if op.in_place else None, gates)
        if op.in_place:
            read = operands[0].copy_(read)
        tape.sites += 1
        context.call.outside.notes["found"] = True
        streams = Carry(site.head, after.values, after.gates, read, replay)
        tape.bind_streams(read, leaf(read), streams)
        if op.in_place:
            tape.spread_site(value, streams, read)
        return read

    def _place(self, history: Slice, context: Context) -> Site | None:
        candidate, last = history.verdict.candidate, history.values[-1]
        assert candidate is not None and candidate.layer is not None
        call = context.call
        branch = [history.value(node).call or call for node in candidate.branch] if call.module is None else ()
        seen = Sighting(
            candidate,
            call,
            history.value(candidate.layer).call,
            branch,
            history.head(),
            context.options,
            history.lost(),
        )
        for searched in (False, True):
            match = _Causal(context)
            try:
                site = match.place(seen)
                break
            except Unsearched as unsearched:
                holder = unsearched.holder
            if searched:
                raise MHCError(growth.unsearchable(holder.module, "running it once more did not reach them"))  # type: ignore[arg-type]
            if holder.module is not None:
                self.grower.grow(holder, context, functools.partial(following.head_of, context=context))
                continue
            found = search.Search(lambda _: False, False, {})  # a plain function cannot be run again
            found.place(seen._replace(displaced=()))
            with Change(context.tape.observer) as change:
                self.grower.attach(found, [item.module for inner in branch for item in inner.path], change)  # type: ignore[misc]
        match.commit()
        if site is not None and not torch.is_grad_enabled():
            inference.remember(site, seen, history)
        if site is None:
            reason = match.declined[-1][1]
            last.is_open = reason in (matching.WAITING, matching.UNPLANNED) and match.is_pending(call)
            if context.tape.observer is not None and reason != matching.WAITING:
                context.tape.observer.declined(seen, reason)
        return site


frames.never_compile(Runner.__torch_function__, nor_callees=True)


def _may_hold_sites(context: Context) -> bool:
    module = context.call.module
    if module is None:
        return context.options is not None
    return COVERED not in vars(module) or ((plan := plan_of(module)) is not None and bool(plan.slots))


def _example(op: Op, operands: list[Tensor], args: Any, kwargs: Any) -> Tensor | None:
    """A tensor like the sum, or None for a sum that cannot be a site."""
    first, last = operands[0], operands[-1]
    if "out" in kwargs or not (first.is_floating_point() or last.is_floating_point()):
        return None
    if op.in_place:
        return first
    if len(operands) == 2 and _layout(first) == _layout(last):
        return last if last.requires_grad else first
    return op.function(*args, **kwargs)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    sizes = [*map(tensors.hint, (*tensor.shape, *tensor.stride()))]
    return tensor.dtype, tensor.device, tensors.placement(tensor), sizes


def _dropout(
    value: Value, operands: list[Tensor], parents: list[Held], context: Context, args: Any, kwargs: Any
) -> Tensor:
    """Dropout that streams may reach has one mask for all, drawn as the plain model would draw it."""
    op, source = value.op, operands[0]
    assert op is not None
    named = {**dict(zip(("input", "p", "training"), args, strict=False)), **kwargs}
    if not named.get("training", named.get("train", True)) or named.get("p") == 0:
        return source
    rest = {name: item for name, item in kwargs.items() if name != "input"}
    mask = op.function(torch.ones_like(source), *args[1:], **rest)
    result = source.mul_(mask) if op.in_place or kwargs.get("inplace") else source * mask
    context.tape.record(value, operands, parents, result).mask = mask
    return result
