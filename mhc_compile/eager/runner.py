"""The recorder that runs the mHC model: at each add it asks the plan, and runs the site.

It is a torch function mode, so it meets each op before the op runs, and cannot look ahead:

    y = self.attn(self.norm(h))     the norm's ops go on the tape; the branch's call goes on it as one op
    h = h + y                       its slice shows the branch, and streams behind h: the write and the next read run
"""

import math
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from mhc_compile.compat import checkpointing, tensors
from mhc_compile.eager import direct, discovery, following, sites
from mhc_compile.eager.recorder import Recorder
from mhc_compile.eager.slices import Slice
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import COVERED, plan_of
from mhc_compile.runtime import contexts, matching, values
from mhc_compile.runtime.adds import AddInCall
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.matching import Match, Site, Unsearched
from mhc_compile.runtime.tape import PendingOp
from mhc_compile.runtime.values import Op, Value

_WATCHES = ("requires_grad", "retain_grad", "register_hook")  # these ask for a tensor's gradient
_COPIES = ("view_as", "view", "clone", "contiguous")  # how an autograd.Function hands its input back


class Runner(Recorder):
    def run(self, op: Op, context: Context, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType) -> Any:
        tape, call = context.tape, context.call
        if op.is_layer and context.options is not None and not call.active:
            discovery.at_first_sight(context)
        is_simple = op.is_add and not (op.in_place or kwargs or tape.format1) and [*map(type, args)] == [Tensor] * 2
        if is_simple and (read := direct.add(args[0], args[1], context)) is not None:
            return read
        value, operands, parents = tape.describe(op, args, kwargs, call)
        if op.is_add and (len(operands) > 1 or (operands and value.inputs[0].is_open)) and _may_hold_sites(context):
            value.position = context.position or contexts.position(frame)
            result = _add(value, operands, parents, context, args, kwargs)
        elif parents and op.is_dropout and parents[0].reached:
            result = _dropout(value, operands, parents, context, args, kwargs)
        else:
            if parents and op.name in _WATCHES and (state := following.materialize_streams(operands[0], context)):
                state.watched = True
            if tape.format1 is not None:
                args, kwargs = tape.format1.operands(value, operands, context) or (args, kwargs)
            result = op.function(*args, **kwargs)
            if not values.changes_something(op, args, kwargs, result):
                return result
            tape.record(value, operands, parents, result)
            if op.name == "view_as" and parents and operands[0] is operands[-1]:  # autograd does that too
                _hand_back(operands[0], result, value, context)
        if tape.format1 is not None:
            tape.format1.count(value)
        return result

    def run_inside(self, op: Op, context: Context, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = super().run_inside(op, context, args, kwargs)
        if op.name in _COPIES and result is not args[0] and result.shape == args[0].shape:
            _hand_back(args[0], result, context.tape.entry(result, context.call).value, context)
        return result


RUNNER = Runner()


def _hand_back(source: Tensor, result: Tensor, value: Value, context: Context) -> None:
    """An ``autograd.Function`` that returns its input, as a gradient reversal does, returns its streams too."""
    if (state := following.streams_behind(source, context)) is not None:
        context.tape.bind_streams(result, value, state)


def may_hold_sites(call: Call) -> bool:
    """Whether an add in a module's call is worth a look."""
    module = call.module
    return (
        COVERED not in vars(module) or call.ran_branch or ((plan := plan_of(module)) is not None and bool(plan.slots))
    )


def _may_hold_sites(context: Context) -> bool:
    call = context.call
    return context.options is not None or call.ran_branch if call.module is None else may_hold_sites(call)


def _add(
    value: Value, operands: list[Tensor], parents: list[PendingOp], context: Context, args: Any, kwargs: Any
) -> Any:
    """An add is judged before it runs: a site needs no plain sum, and an in-place one would lose a summand."""
    op, tape = value.op, context.tape
    assert op is not None
    with checkpointing.unselected():
        example = _example(op, operands, args, kwargs)
        if example is not None:
            value.describe(example)
            constant_skips = [
                item.serial for item in value.inputs if item.floor == math.inf and item.shape == value.shape
            ]
            value.floor = min([value.floor, *constant_skips])
            history = Slice(value, parents, True, tape)
            if history.analysis.readings and (site := _place(history, context)) is not None:
                read, state = sites.run(site, history, context, operands, example)
                tape.bind_site(read, state, context.call)
                if op.in_place:
                    tape.spread_site(value, state, read)
                return read
        kept = [operands[0].clone(), *operands[1:]] if op.in_place else operands  # a longer sum may be a site
    result = op.function(*args, **kwargs)
    pending = tape.record(value, operands, parents, result, keep=True)
    pending.operands, pending.versions = kept, [*map(tensors.version, kept)]
    return result


def _place(history: Slice, context: Context) -> Site | None:
    analysis, call = history.analysis, context.call
    seen = AddInCall(analysis.last, analysis.readings, call, context.options, history)
    try:
        site = (match := Match()).place(seen)
    except Unsearched as unsearched:
        discovery.search_for(seen, unsearched.root, context)
        try:
            site = (match := Match()).place(seen)
        except Unsearched as again:
            raise discovery.unsearchable(again.root.module, "running it once more did not reach them") from None
    for _, reason in match.declined:
        is_open = reason == matching.WAITING or (reason == matching.UNPLANNED and match.is_pending(call))
        history.values[-1].is_open = is_open
        if context.tape.observer is not None and reason != matching.WAITING and history.candidate(seen.add):
            context.tape.observer.declined(seen, reason)
    return site


def _example(op: Op, operands: list[Tensor], args: Any, kwargs: Any) -> Tensor | None:
    """A tensor like the sum, or None for a sum that cannot be a site."""
    first, last = operands[0], operands[-1]
    if "out" in kwargs or not (first.is_floating_point() or last.is_floating_point()):
        return None
    if first.is_nested or last.is_nested:
        raise MHCError("mHC cannot run on nested tensors. Pad the batch, or pack its sequences into one.")
    if op.in_place:
        return first
    if len(operands) == 2 and _layout(first) == _layout(last):
        return last if last.requires_grad else first
    return op.function(*args, **kwargs)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    if type(tensor) is Tensor:
        return tensor.dtype, tensor.device, None, tensor.shape, tensor.stride()
    sizes, strides = (tuple(map(tensors.hint, item)) for item in (tensor.shape, tensor.stride()))
    return tensor.dtype, tensor.device, tensors.placement(tensor), sizes, strides


def _dropout(
    value: Value, operands: list[Tensor], parents: list[PendingOp], context: Context, args: Any, kwargs: Any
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
