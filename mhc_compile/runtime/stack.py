"""Where in a forward pass the running code is, read from the Python stack.

A context lives in the locals of its frame. So it ends with the call, belongs to one thread, and exists on a
model's very first call, before anything has been attached to the model.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mhc_compile.compat import frames, modules
from mhc_compile.options import Options
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.tape import Tape
from mhc_compile.runtime.values import Position, Value

_KEY = "<mhc context>"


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
    function: Value | None = None  # stands for the autograd.Function that is running
    position: Position | None = None  # in the model's source, where the code on the stack is not the model's

    def enter(self, module: Any, arguments: Arguments) -> "Context":
        """The context of a call of one of the module's methods."""
        call, is_pass = self.call, arguments.method in frames.WHOLE_CALLS
        if isinstance(module, DistributedDataParallel):
            call.ddp = module
            return self
        if modules.unwrap(module) is not module or (module is call.module and (call.is_pass or not is_pass)):
            return self
        inner = Call(module, call, self.options)
        inner.is_pass = is_pass
        return Context(inner, self.tape, self.options, self, arguments)

    def arguments_of(self, call: Call) -> Arguments | None:
        context: Context | None = self
        while context is not None and not (context.call is call and context.arguments):
            context = context.outer
        return context and context.arguments  # type: ignore[return-value]


def outside(tape: Tape | None = None, options: Options | None = None) -> Context:
    return Context(Call(None, None, options), tape or Tape(), options)


def within(context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in this context, whatever else is on the stack."""
    return function(*args, **kwargs)


frames.never_compile(within)
_WITHIN, _MODULE_CALL, _COMPILED_CALL, _BACKWARD = _MARKS = (
    within.__code__,
    frames.MODULE_CALL,
    frames.COMPILED_CALL,
    frames.BACKWARD,
)
_MARK_IDS = frozenset(map(id, _MARKS))


def current() -> Context:
    return of_frame(sys._getframe(1))


def of_frame(frame: FrameType | None) -> Context:
    """A backward pass is not inside the calls that started it."""
    in_function = not frames.outside_functions()
    while frame is not None:
        code = frame.f_code
        if id(code) in _MARK_IDS or (in_function and code.co_name == "forward" and frames.is_function_forward(code)):
            if code is _BACKWARD:
                break
            scope = frame.f_locals
            if code is _WITHIN:
                return scope["context"]
            if (context := scope.get(_KEY)) is not None:
                return context
            if code is not _COMPILED_CALL:
                outer = of_frame(frame.f_back)
                if code is _MODULE_CALL:
                    context = outer.enter(scope["self"], Arguments("forward", scope["args"], scope["kwargs"]))
                else:
                    given = (item for value in scope.values() for item in (value if type(value) is tuple else [value]))
                    inputs = [item for item in given if isinstance(item, Tensor)]
                    context = outer._replace(function=outer.function or outer.tape.unseen(inputs, outer.call))
                scope[_KEY] = context
                return context
        frame = frame.f_back
    return outside()


def position(frame: FrameType | None) -> Position:
    """The source lines that lead from the innermost context to this frame."""
    lines = []
    while frame is not None and id(frame.f_code) not in _MARK_IDS:
        lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(lines))


def enter_compiled(frame: FrameType, options: Options) -> Context:
    """Give the ``torch.compile`` call that has just begun a context. It may be of a module's method."""
    while frame.f_code is not _COMPILED_CALL:
        frame = frame.f_back  # type: ignore[assignment]
    outer, scope = of_frame(frame.f_back), frame.f_locals
    if outer.call.outside.options is not None:  # prepare and explain give the options themselves
        options = outer.call.outside.options
    context = outer._replace(options=options, outer=outer, arguments=None)
    function, args = scope["fn"], scope["args"]
    if not hasattr(function, "__self__") and hasattr(getattr(function, "__wrapped__", None), "__self__"):
        function = function.__wrapped__
    name, module = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if module is None and args and hasattr(type(args[0]), name):  # a decorated method
        module, args = args[0], args[1:]
    if isinstance(module, nn.Module):
        method = "forward" if name in frames.WHOLE_CALLS else name
        context = context.enter(module, Arguments(method, args, scope["kwargs"]))
        if context.call.module is module:
            context.call.options = options
    scope[_KEY] = context
    return context
