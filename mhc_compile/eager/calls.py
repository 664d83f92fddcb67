"""A call of a wrapped module, outside a graph: around sites, or as a site's branch."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat import frames, modes, modules
from mhc_compile.compat.frames import set_eval_frame
from mhc_compile.discovery import methods
from mhc_compile.distributed import fsdp
from mhc_compile.eager import early, following, inference
from mhc_compile.eager.inference import Block
from mhc_compile.eager.runner import Runner
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import WRAPPED, Wrapped, plan_of
from mhc_compile.runtime import carry, stack
from mhc_compile.runtime.matching import Match
from mhc_compile.runtime.stack import Arguments, Context
from mhc_compile.runtime.tape import Tape

Function = Callable[..., Any]


def call(runner: Runner, module: nn.Module, function: Function, arguments: Arguments, callback: Any) -> Any:
    """Run a wrapped method. ``callback`` is Dynamo's, which is on only while the model's own code runs."""
    paused, block = modes.pause(), inference.current.block
    try:
        inference.current.block = None
        wrapped: Wrapped = vars(module).get(WRAPPED) or Wrapped()
        infers = paused is not None and callback is None and not module.training and not torch.is_grad_enabled()
        if block is not None:
            if infers and wrapped.opaque.get(inference.form(arguments)) and block.has_branch(module):
                return block.branch(module, function, arguments)
            block.context.tape.catch_up()
        context = stack.current().enter(module, arguments)
        if context.tape.log is not None:
            return _run(context, function, arguments, callback, paused)
        if wrapped.is_branch:
            _require_owner(module, context, paused is not None)
        if wrapped.around_sites:
            return _around_sites(runner, module, function, arguments, callback, context, paused)
        sites = context.tape.sites
        result = _run(context, function, arguments, callback, paused)
        if infers:
            inference.observe_branch(wrapped, arguments, context, result, sites)
        return result
    finally:
        inference.current.block = block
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
    outermost = paused is None
    if outermost and (torch.jit.is_tracing() or frames.is_symbolic_tracing()):
        raise MHCError(
            "torch.jit.trace and torch.fx cannot follow a model with mHC mixers. Use torch.export, or "
            "mhc_compile.remove(model) if the plain model is what you want."
        )
    if outermost and plan is not None and plan.root:
        context = context._replace(tape=Tape(observer=context.tape.observer))  # nothing is kept between its passes
    tape, before = context.tape, context.tape.early
    holder = Match().holder(this)
    if holder is this and "begun" not in this.notes:
        this.outside.notes["found"] = True
        this.notes["begun"], tape.early = True, early.begin(module, arguments, context)
    holds = plan is not None and plan.holds_adds
    if holds and torch.is_grad_enabled():
        if following.is_watched(context):
            following.settle_all((arguments.args, arguments.kwargs), context)
    elif holds and callback is None and not module.training and Block.suits(context, wrapped := vars(module)[WRAPPED]):
        inference.current.block = Block(context, holder, plan, wrapped)  # type: ignore[arg-type]
    try:
        result = _run(context, function, arguments, callback, paused or (runner, 0))
    finally:
        tape.early, inference.current.block = before, None
    if tape.noted:
        if isinstance(result, Tensor) and id(result) in tape.entries:
            tape.noted.clear()
        tape.catch_up()
    if plan is not None and holds and len(this.progress.ran) < len(plan.slots):
        own = context.arguments_of(this) or arguments
        if own.method == arguments.method and own.method in ("forward", *plan.methods):
            Match().check_complete(this)
    if plan is not None and plan.ends_chains and this.parent is this.outside and not following.is_watched(context):
        carry.end_pass(this.token)
    elif holds or outermost:
        if not outermost and not torch.is_grad_enabled() and following.is_settled(result, context):
            return result
        following.settle_all(result, context)
        return _sendable(result, context, outermost)
    return result


def _sendable(result: Any, context: Context, outermost: bool) -> Any:
    """The result, with a copy of each hidden state that could not go on as it is."""
    if type(result) is tuple:
        return tuple([_sendable(item, context, outermost) for item in result])
    entry = context.tape.entries.get(id(result))
    if entry is None or entry.held is None or (streams := entry.held.carry) is None:
        return result
    if outermost and result.is_inference():
        with torch.inference_mode(False):  # an ordinary tensor, so that an edit outside the recorder is noticed
            sent = result.clone()
    elif not result.requires_grad or (sent := fsdp.ahead_of_streams(result, streams.streams, context.call)) is result:
        return result
    context.tape.bind_streams(sent, entry.value, streams)
    carry.send(sent, streams)
    return sent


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
