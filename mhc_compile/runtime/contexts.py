"""Where in a forward pass the running code is.

A wrapper or a compiled call puts its context in a context variable. Modules without wrappers show on the Python stack,
which is only read:

    Net.forward      wrapped: within() sets the variable
      norm(h)        a frame of Module.__call__ above that of within()
        h.pow(2)     at(frame) gives the context of norm's call
"""

import contextvars
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mhc_compile.compat import frames, modules
from mhc_compile.model.plan import ASKED, HANDLE
from mhc_compile.options import Options
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.tape import Tape
from mhc_compile.runtime.values import Position, Value


class Arguments(NamedTuple):
    method: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Context(NamedTuple):
    call: Call
    tape: Tape
    options: Options | None = None
    outer: "Context | None" = None
    arguments: Arguments | None = None  # of the call, where this context starts it
    frame: FrameType | None = None  # where it was read from the stack
    function: Value | None = None  # stands for the autograd.Function that is running
    position: Position | None = None  # in the model's source, where the code on the stack is not the model's

    def enter(self, module: Any, arguments: Arguments, frame: FrameType | None = None) -> "Context":
        """The context of a call of one of the module's methods."""
        call = self.call
        if module is call.module and (call.is_pass or arguments.method not in frames.WHOLE_CALLS):
            return self
        if DistributedDataParallel in type(module).__mro__:  # isinstance would run its metaclass
            call.ddp = module
            return self
        if modules.unwrap(module) is not module:
            return self
        options = self.options or module.__dict__.get(ASKED)
        return Context(Call(module, call, options, arguments.method), self.tape, options, self, arguments, frame)

    def of_call(self, call: Call) -> "Context | None":
        """The context that started a call around this one."""
        context: Context | None = self
        while context is not None and not (context.call is call and context.arguments):
            context = context.outer
        return context


# A context, the id of the frame that set it, and each frame that was last seen above that one with its context.
Scope = tuple[Context, int, list[tuple[FrameType, Context]]]

_scope = contextvars.ContextVar[Scope | None]("mhc_scope", default=None)
disabled = contextvars.ContextVar[tuple[frozenset[nn.Module], ...]](
    "mhc_disabled", default=()
)  # one set for each block

_MODULE_CALL, _BACKWARD = frames.MODULE_CALL, frames.BACKWARD


def is_disabled(module: nn.Module | None) -> bool:
    return bool(blocks := disabled.get()) and any([module in block for block in blocks])


def outside(tape: Tape | None = None, options: Options | None = None) -> Context:
    return Context(Call(None, None, options), tape or Tape(), options)


def within(context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in this context, whatever else is on the stack."""
    seen: list[Any] = []
    token = _scope.set((context, id(sys._getframe()), seen))
    try:
        return function(*args, **kwargs)
    finally:
        _scope.reset(token)
        seen.clear()  # its frames refer to this one


frames.never_compile(within)


def is_set() -> bool:
    return _scope.get() is not None


def current() -> Context:
    return at(sys._getframe(1))


def at(frame: FrameType | None) -> Context:
    """A backward pass is not inside the calls that started it, nor a task inside the call that created it."""
    context, stop, seen = _scope.get() or (None, 0, [])
    in_function, found = not frames.outside_functions(), []
    while frame is not None and id(frame) != stop and (code := frame.f_code) is not _BACKWARD:
        if code is _MODULE_CALL or (in_function and code.co_name == "forward" and frames.is_function_forward(code)):
            found.append(frame)
        frame = frame.f_back
    if context is None or id(frame) != stop:
        context = outside()
        for frame in reversed(found):
            context = _kept(frame) or _enter(context, frame)
        return context
    for depth, frame in enumerate(reversed(found)) if found else ():
        if depth >= len(seen) or seen[depth][0] is not frame:
            seen[depth:] = [(frame, _enter(context, frame))]
        context = seen[depth][1]
    return context


def _enter(outer: Context, frame: FrameType) -> Context:
    scope = frame.f_locals
    if frame.f_code is _MODULE_CALL:
        return outer.enter(scope["self"], Arguments("forward", scope["args"], scope["kwargs"]), frame)
    return outer._replace(function=outer.function or outer.tape.unseen(tensors_of(frame), outer.call))


def tensors_of(frame: FrameType) -> list[Tensor]:
    """Those among a frame's locals."""
    given = (item for value in frame.f_locals.values() for item in (value if type(value) is tuple else [value]))
    return [item for item in given if isinstance(item, Tensor)]


def keep(context: Context) -> None:
    """Have a call that passed no wrapper stay one call until it returns: it began before its module had any."""
    if context.frame is not None and (handle := vars(context.call.module).get(HANDLE)) is not None:
        handle.running[threading.get_ident()] = context


def _kept(frame: FrameType) -> Context | None:
    handle = vars(frame.f_locals["self"]).get(HANDLE) if frame.f_code is _MODULE_CALL else None
    if handle is None or (context := handle.running.get(threading.get_ident())) is None:
        return None
    if context.frame is not frame:
        del handle.running[threading.get_ident()]
    return context if context.frame is frame else None


def position(frame: FrameType | None) -> Position:
    """The source lines that lead from the innermost module call to this frame."""
    lines, stop = [], (_scope.get() or (None, 0))[1]
    while frame is not None and id(frame) != stop and frame.f_code is not _MODULE_CALL:
        lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(lines))


def enter_compiled(frame: FrameType, options: Options) -> tuple[Context, Callable[[], None]]:
    """Set the context of the ``torch.compile`` call that has just begun. Also returns the function that ends it."""
    while frame.f_code is not frames.COMPILED_CALL:
        frame = frame.f_back  # type: ignore[assignment]
    outer, scope = at(frame.f_back), frame.f_locals
    if outer.call.outside.options is not None:  # prepare and explain give the options themselves
        options = outer.call.outside.options
    context = Context(outer.call, outer.tape, options, outer, None, None, outer.function, outer.position)
    function, args = scope["fn"], scope["args"]
    if not hasattr(function, "__self__") and hasattr(getattr(function, "__wrapped__", None), "__self__"):
        function = function.__wrapped__
    name, module = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if module is None and args and hasattr(type(args[0]), name):  # a decorated method
        module, args = args[0], args[1:]
    if isinstance(module, nn.Module):
        method = "__call__" if name in frames.WHOLE_CALLS and name != "forward" else name
        context = context.enter(module, Arguments(method, args, scope["kwargs"]))
        if context.call.module is module:
            context.call.options = options
            context.call.owns_tape = outer.call.parent is None and not is_set()
    seen: list[Any] = []
    token = _scope.set((context, id(frame), seen))

    def leave() -> None:
        _scope.reset(token)
        seen.clear()

    return context, leave
