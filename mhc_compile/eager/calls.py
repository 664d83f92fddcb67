"""A call of a wrapped module, outside a graph: around sites, or as a site's branch."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat import frames, modes, modules, tensors
from mhc_compile.compat.frames import set_eval_frame
from mhc_compile.discovery import methods
from mhc_compile.eager import early, following
from mhc_compile.eager.runner import Runner
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import WRAPPED, Wrapped, plan_of
from mhc_compile.runtime import carry, stack
from mhc_compile.runtime.matching import Match
from mhc_compile.runtime.stack import Arguments, Context
from mhc_compile.runtime.tape import Tape, summary

Function = Callable[..., Any]


def call(runner: Runner, module: nn.Module, function: Function, arguments: Arguments, callback: Any) -> Any:
    """Run a wrapped method. ``callback`` is Dynamo's, which is on only while the model's own code runs."""
    paused = modes.pause()
    try:
        wrapped: Wrapped = vars(module).get(WRAPPED) or Wrapped()
        context = stack.current().enter(module, arguments)
        if context.tape.log is not None:
            return _run(context, function, arguments, callback, paused)
        if wrapped.is_branch:
            _require_owner(module, context, paused is not None)
        if wrapped.around_sites:
            return _around_sites(runner, module, function, arguments, callback, context, paused)
        if paused is None or callback is not None or module.training or torch.is_grad_enabled():
            return _run(context, function, arguments, callback, paused)
        return _branch(wrapped, function, arguments, context, paused)
    finally:
        modes.resume(paused)


def _run(context: Context, function: Function, arguments: Arguments, callback: Any, mode: Any) -> Any:
    modes.resume(mode)
    try:
        set_eval_frame(callback)
        return stack.within(context, function, *arguments.args, **arguments.kwargs)
    finally:
        set_eval_frame(None)
        modes.pause()


def _around_sites(
    runner: Runner,
    module: nn.Module,
    function: Function,
    arguments: Arguments,
    callback: Any,
    context: Context,
    paused: Any,
) -> Any:
    plan, this = plan_of(module), context.call
    if plan is not None and not plan.active:
        return _run(context, function, arguments, callback, paused)
    if torch.jit.is_tracing() or frames.is_symbolic_tracing():
        raise MHCError(
            "torch.jit.trace and torch.fx cannot follow a model with mHC mixers. Use torch.export, or "
            "mhc_compile.remove(model) if the plain model is what you want."
        )
    this.outside.notes["found"], outermost = True, paused is None
    if outermost and plan is not None and plan.root:
        context = context._replace(tape=Tape(observer=context.tape.observer))  # nothing is kept between its passes
    tape, before = context.tape, context.tape.early
    if Match().holder(this) is this and "begun" not in this.notes:
        this.notes["begun"], tape.early = True, early.begin(module, arguments, context)
    holds = plan is not None and plan.holds_adds
    if holds and following.is_watched(context):
        following.settle_all((arguments.args, arguments.kwargs), context)
    try:
        result = _run(context, function, arguments, callback, paused or (runner, 0))
    finally:
        tape.early = before
    if (
        holds
        and arguments.method in ("forward", *plan.methods)
        and context.arguments_of(this).method == arguments.method
    ):  # type: ignore[union-attr]
        Match().check_complete(this)
    if plan is not None and plan.ends_chains and this.parent is this.outside and not following.is_watched(context):
        carry.end_pass(this.token)
    elif holds or outermost:
        following.settle_all(result, context)
        if outermost and torch.is_inference_mode_enabled():
            return _with_versions(result, context)
    return result


def _with_versions(result: Any, context: Context) -> Any:
    """A hidden state that leaves the recorder must be an ordinary tensor, so that an in-place edit is noticed."""
    if type(result) is tuple:
        return tuple(_with_versions(item, context) for item in result)
    streams = following.streams_behind(result, context) if isinstance(result, Tensor) else None
    if streams is not None and result.is_inference():
        with torch.inference_mode(False):
            result = result.clone()
        carry.send(result, streams)
    return result


def _branch(wrapped: Wrapped, function: Function, arguments: Arguments, context: Context, paused: Any) -> Any:
    """In inference, a branch that has shown itself to be layers alone is recorded as one op."""
    tape, this = context.tape, context.call
    given = (*arguments.args, *arguments.kwargs.values())
    key = (*arguments.kwargs, *[item is None or item is False for item in given])
    if not wrapped.opaque.get(key) or (tape.early is not None and tape.early.unopened) or tape.observer is not None:
        sites = tape.sites
        result = _run(context, function, arguments, None, paused)
        entries = [tape.entry(item, this) for item in tensors.tree_leaves(result) if isinstance(item, Tensor)]
        plain = (
            bool(this.active)
            and tape.sites == sites
            and not any(entry.held and entry.held.reached for entry in entries)
        )
        wrapped.opaque[key] = plain and wrapped.opaque.get(key, True)
        return result
    inputs = [item for value in given for item in (value if type(value) in (tuple, list) else [value])]
    history = [tape.entry(item, this).value for item in inputs if isinstance(item, Tensor)]
    result = stack.within(context, function, *arguments.args, **arguments.kwargs)
    for item in (
        result if type(result) is tuple else [result] if isinstance(result, Tensor) else tensors.tree_leaves(result)
    ):
        if isinstance(item, Tensor) and not any([item is other for other in inputs]):
            tape.bind(item, summary(history, item, this, is_layer=True))
            this.note_layer()
    return result


def _require_owner(branch: nn.Module, context: Context, recorded: bool) -> None:
    """Refuse a branch whose owner's method is running without its wrapper."""
    parent = context.call.parent
    if recorded and parent is not None and (plan := plan_of(parent.module)) is not None and plan.slots:
        return
    on_path = {outer.module for outer in context.call.path} if recorded else set()
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not frames.BACKWARD:
        code = frame.f_code
        owner: Any = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        plan = plan_of(owner) if issubclass(type(owner), nn.Module) and owner not in on_path else None
        slots = plan.slots if plan is not None and plan.active and code.co_name in ("forward", *plan.methods) else ()
        if any(slot.branch and modules.child(owner, slot.branch) is branch for slot in slots):
            methods.refuse_bypass(owner, code.co_name)
        frame = frame.f_back
