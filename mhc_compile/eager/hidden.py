"""What a dry run assumes of work that shows no op: a kernel that writes through a pointer, or a scripted function.

A tensor that no op has filled is taken to come from what was at hand: its frame's tensors, or its module's arguments.

    out = torch.empty_like(x)
    kernel(x.data_ptr(), out.data_ptr())
"""

import contextlib
import functools
import itertools
from collections.abc import Container
from types import FrameType
from typing import Any

from torch import Tensor, nn

from mhc_compile.compat import modes, modules, tensors
from mhc_compile.model import mixers
from mhc_compile.runtime import contexts
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.tape import Tape
from mhc_compile.runtime.values import Op, Value

_HANDS_OUT_MEMORY = ("data_ptr", "numpy", "array", "dlpack")


class HiddenWork:
    """``older`` has the ids of the tensors from outside that an earlier dry run met too. This one did not make them."""

    def __init__(self, older: Container[int]) -> None:
        self.older = older
        self.outsiders: list[Tensor] = []  # the tensors that came from nowhere
        self._buffers: dict[int | None, tuple[Value, list[Value]]] = {}  # by storage, while no op has written them
        self._handed_out: set[Value] = set()
        self._written: list[tuple[Value, list[Value]]] = []

    def before(self, op: Op, args: Any, kwargs: Any, context: Context, frame: FrameType) -> None:
        for tensor in tensors.floats_among((args, kwargs)):
            if id(tensor) not in context.tape.entries:
                self._meet(tensor, context, frame)
        is_real = self._buffers and args and isinstance(args[0], Tensor) and not nn.parameter.is_lazy(args[0])
        key = tensors.storage_id(args[0]) if is_real else 0
        if key in self._buffers and op.in_place:
            del self._buffers[key]
        elif key in self._buffers and op.name in _HANDS_OUT_MEMORY:
            self._handed_out.add(self._buffers[key][0])

    def _meet(self, tensor: Tensor, context: Context, frame: FrameType) -> None:
        if context.tape.entry(tensor, context.call).value.is_unknown:
            self.outsiders.append(tensor)
            if id(tensor) not in self.older:
                given = [value for value in self._around(context, frame) if not value.is_unknown]
                context.tape.record_unseen(tensor, [*given, *_unused(context)], context.call)

    def watching_calls(self, tape: Tape) -> contextlib.AbstractContextManager[Any]:
        if not self.older:
            return contextlib.nullcontext()
        return modules.after_every_call(functools.partial(self._after_call, tape))

    def _after_call(self, tape: Tape, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        """A forward hook. It runs within the module's call, whose result may be all that shows of it."""
        with modes.only(None):
            if (context := contexts.current()).tape is tape and context.call.module is module:
                made = [item for item in tensors.floats_among(result) if id(item) not in self.older]
                tape.record_call(context.call, (args, kwargs), made, recorded=True)

    def after(self, op: Op, result: Any, context: Context, frame: FrameType) -> None:
        if ("empty" in op.name or "zeros" in op.name) and isinstance(result, Tensor) and result.is_floating_point():
            value, key = context.tape.entry(result, context.call).value, tensors.storage_id(result)
            self._written += [self._buffers[key]] if key in self._buffers else []  # its tensor has gone
            self._buffers[key] = value, self._around(context, frame)

    def finish(self) -> None:
        for value, given in (*self._written, *self._buffers.values()):
            if value.op is not None and ("empty" in value.op.name or value in self._handed_out):
                value.become_unseen([item for item in given if item.serial < value.serial])

    def _around(self, context: Context, frame: FrameType) -> list[Value]:
        """What the model's code has at hand, its module's own weights included."""
        while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
            frame = frame.f_back
        module, known = context.call.module, context.tape.entries
        own = (
            []
            if module is None
            else [item for key, item in module.named_parameters("", False) if not mixers.is_key(key)]
        )
        at_hand = [item for item in contexts.tensors_of(frame) if id(item) in known or _is_parameter(item)]
        return [context.tape.entry(item, context.call).value for item in (*at_hand, *own) if item.is_floating_point()]


def _unused(context: Context) -> list[Value]:
    """The results in this call that no op was seen to take."""
    recent = list(
        itertools.takewhile(lambda value: value.serial > context.call.serial, reversed(context.tape.log or ()))
    )
    taken = {item for value in recent for item in value.inputs}
    return [value for value in recent if value not in taken and value.shape is not None]


def _is_parameter(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad
