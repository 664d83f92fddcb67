"""What a wrapper runs. A pickle may name ``call``, so it must stay here, under that name.

In an eager call it turns the recorder on around sites, and off inside a branch. Dynamo traces through it, and learns
that the graph has mixers.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat import frames, modes, patches
from mhc_compile.compat.dynamo import comptime, mark_module_call
from mhc_compile.compat.frames import set_eval_frame
from mhc_compile.distributed import ranks
from mhc_compile.eager import checkpoints, discovery, following, methods, taps
from mhc_compile.eager.runner import RUNNER
from mhc_compile.errors import MHCError
from mhc_compile.format1 import recorded
from mhc_compile.model import wrappers
from mhc_compile.model.plan import ASKED, HANDLE, plan_of
from mhc_compile.model.wrappers import Handle, Wrapped, wrapped_of
from mhc_compile.runtime import audit, contexts, states
from mhc_compile.runtime.calls import serials
from mhc_compile.runtime.contexts import Arguments, Context
from mhc_compile.runtime.matching import Match
from mhc_compile.runtime.tape import Tape

Function = Callable[..., Any]


def call(handle: Handle, name: str, inner: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    """``inner`` is the instance attribute that the wrapper replaced, if there was one."""
    module = handle.module()
    if module is None:
        module = handle.revived()
    if torch.compiler.is_dynamo_compiling():
        comptime(mark_module_call)
        return getattr(type(module), name)(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)
    callback = set_eval_frame(None)  # or Dynamo would compile our own code
    paused = modes.pause()
    try:
        function = types.MethodType(getattr(type(module), name), module) if inner is None else inner
        if callback is not None and frames.is_skipped(function):
            function = functools.partial(frames.entry_for(type(module)), function)
        caller, wrapped = sys._getframe(1), wrapped_of(module)
        context = contexts.at(caller.f_back if caller.f_code is frames.MODULE_CALL else caller)
        if paused is None and name == "forward" and wrappers.is_added_outside(module):
            methods.require_no_add(module, (args, kwargs), caller)
        if wrapped.is_norm and paused and callback is None and len(args) == 1 and not kwargs and _may_skip_ops(context):
            return _norm(function, args[0], context)
        context = context.enter(module, arguments := Arguments(name, args, kwargs))
        run = functools.partial(_run, function, arguments, callback)
        if context.tape.log is not None:  # a dry run
            result = run(context, paused)
            context.tape.record_call(context.call, (args, kwargs), result, recorded=True)
            return result
        if ASKED in module.__dict__ and not modes.is_transformed() and context.tape.observer is None:
            discovery.before_call(context, discovery.when_asked)
            if not (wrapped := wrapped_of(module)).around_sites:
                return run(context, paused or (RUNNER, 0))
        if wrapped.is_branch and (name == "forward" or (context.call.method == name and not wrapped.around_sites)):
            return _branch(handle, wrapped, arguments, run, context, paused)
        if wrapped.around_sites:
            return _around_sites(handle, wrapped, arguments, run, context, paused)
        return run(context, paused)
    finally:
        modes.resume(paused)
        set_eval_frame(callback)


def _run(function: Function, arguments: Arguments, callback: Any, context: Context, mode: Any) -> Any:
    """Run the model's own code, with Dynamo's callback and our mode on."""
    modes.resume(mode)
    try:
        set_eval_frame(callback)
        return contexts.within(context, function, *arguments.args, **arguments.kwargs)
    finally:
        set_eval_frame(None)
        modes.pause()


def _may_skip_ops(context: Context) -> bool:
    tape = context.tape
    return tape.observer is None and tape.log is None and tape.format1 is None and not ranks.has_group()


def _norm(function: Function, hidden: Any, context: Context) -> Any:
    """The streams need none of the ops of a norm beside a branch."""
    result, tape = function(hidden), context.tape
    if isinstance(hidden, Tensor) and isinstance(result, Tensor) and result is not hidden:
        tape.record_unseen(result, [tape.entry(hidden, context.call).value], context.call).is_layer = False
    return result


def _branch(
    handle: Handle, wrapped: Wrapped, arguments: Arguments, run: Function, context: Context, paused: Any
) -> Any:
    """A branch's result depends on all that it was given, so its ops need no recording unless they touch the trunk."""
    methods.require_owner(context.call)
    if not contexts.is_set():
        vars(context.call.module).get(HANDLE, handle).ran_at = next(serials)  # a copy's wrapper may have another
    is_recorded = wrapped.recorded or wrapped.around_sites or not (context.call.is_pass and _may_skip_ops(context))
    if wrapped.around_sites:
        result = _around_sites(handle, wrapped, arguments, run, context, paused)
    else:
        result = run(context, paused if is_recorded else None)
    if paused is not None:
        context.call.note_branch()
        context.tape.record_call(context.call, arguments[1:], result, is_recorded)
    return result


def _around_sites(
    handle: Handle, wrapped: Wrapped, arguments: Arguments, run: Function, context: Context, paused: Any
) -> Any:
    this, match, outermost = context.call, Match(), paused is None
    plan = plan_of(this.module)
    if match.is_off(this.module) or (outermost and plan is None and match.is_off(match.root(this).module)):
        if not frames.outside_functions() and contexts.is_disabled(this.module):
            checkpoints.require_remembered()
        return run(context, paused)
    if outermost:
        context = _begin(context, arguments, match)
    tape, before = context.tape, context.tape.format1
    is_own = this.method == arguments.method or (this.is_pass and arguments.method == "forward")
    if (
        is_own
        and not this.begun
        and (wrapped.opens_early or outermost or plan is not None)
        and match.root(this) is this
    ):
        this.begun = this.outside.found_sites = True
        tape.format1 = recorded.begin(arguments, context) if wrapped.opens_early else None
    holds_adds = plan is not None and plan.holds_adds
    if plan is not None and holds_adds:
        this.is_audited = True
        wrappers.wrap_new_branches(this.branches(plan), plan)
        if torch.is_grad_enabled() and following.is_watched(context):
            following.materialize_all(arguments[1:], context)
    (calls := vars(this.module).get(HANDLE, handle).calls).append(None)  # a copy's wrapper may have another handle
    try:
        result = run(context, paused or (RUNNER, 0))
    finally:
        calls.pop()
        tape.format1 = before
    if plan is not None and holds_adds and is_own and (this.is_pass or arguments.method in plan.methods):
        audit.require_sites_ran(match, this)
    if this.begun and not tape.may_hold_streams():
        return result  # as after one graph that holds the whole pass
    if outermost and torch.is_grad_enabled():
        taps.watch_kept_states(tape)
    if this.begun and is_own and audit.ends_pass(match, this) and not following.is_watched(context):
        states.end_pass(this.serial)
    elif holds_adds or outermost:
        return following.hand_on(result, context, outermost)
    return result


def _begin(context: Context, arguments: Arguments, match: Match) -> Context:
    """The context of a call that turns the recorder on."""
    if torch.jit.is_tracing() or frames.is_symbolic_tracing():
        raise MHCError(f"torch.jit.trace and torch.fx {wrappers.CANNOT_FOLLOW}")
    root = match.root(context.call)
    if root is context.call:  # nothing is kept between its passes
        context = context._replace(tape=Tape(observer=context.tape.observer))
    elif not contexts.is_set() and (outer := context.of_call(root)) is not None:
        contexts.keep(outer)
    context.tape.record_inputs(arguments[1:], context.call)
    return context


def is_whole_call(code: types.CodeType, module: nn.Module) -> bool:
    """Whether a frame of this code is all of the module's forward: itself, a decorator around it, or an entry."""
    function: Any = vars(module).get("forward")
    function = (function.args[2] if wrappers.is_wrapper(function) else function) or type(module).forward
    while function is not None and getattr(function, "__code__", None) is not code:
        function = getattr(function, "__wrapped__", None)
    return function is not None or frames.is_entry(code)


frames.never_compile(call)
patches.share_graphs_across(call)
checkpoints.install()
