"""The torch function mode that puts each op of an eager call on the tape."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from mhc_compile.compat import frames, modes
from mhc_compile.runtime import contexts, values
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.values import Op


class Recorder(modes.Mode):
    """It holds no state, which is all in the context of the running call."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or (op := values.op_of(func)).is_query:
            return func(*args, **kwargs)
        context = contexts.at(frame := sys._getframe(1))
        if context.function is not None:
            return self.run_inside(op, context, args, kwargs)
        if op.sets_data:
            func(*args)
            return context.tape.replace(args[0], context.call)
        return self.run(op, context, args, kwargs, frame)

    def run_inside(self, op: Op, context: Context, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An op in the forward of an ``autograd.Function``."""
        result = op.function(*args, **kwargs)
        if values.changes_something(op, args, kwargs, result):
            context.tape.record_inside(context.function, result)  # type: ignore[arg-type]
        return result

    def run(self, op: Op, context: Context, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType) -> Any:
        described = context.tape.describe(op, args, kwargs, context.call)
        if op.is_add:
            described[0].position = context.position or contexts.position(frame)
        result = op.function(*args, **kwargs)
        if values.changes_something(op, args, kwargs, result):
            context.tape.record(*described, result)
        return result


frames.never_compile(Recorder.__torch_function__, nor_callees=True)
