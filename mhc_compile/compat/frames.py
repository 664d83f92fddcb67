"""The Python frames that torch puts around a model's code, and Dynamo's hook into frames."""

import contextlib
import functools
import inspect
import threading
import uuid
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame, trace_rules
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.fx._symbolic_trace import is_fx_symbolic_tracing as is_symbolic_tracing

# set_eval_frame is a C function, so calling it makes no frame that Dynamo could compile.
__all__ = ["is_symbolic_tracing", "set_eval_frame"]

MODULE_CALL = nn.Module._call_impl.__code__  # with the locals self, args and kwargs
COMPILED_CALL = next(  # with the locals fn, args and kwargs
    code
    for code in eval_frame._TorchDynamoContext.__call__.__code__.co_consts
    if getattr(code, "co_name", None) == "compile_wrapper"
)
BACKWARD = torch.autograd.graph._engine_run_backward.__code__
WHOLE_CALLS = ("forward", "__call__", "_call_impl", "_wrapped_call_impl")  # the methods that are a call of their module

outside_functions = torch._C._is_fwd_grad_enabled  # False in an autograd.Function's forward, and in inference mode


def never_compile(function: Callable[..., Any], nor_callees: bool = False) -> None:
    """Dynamo may inline this function, but never starts a graph from it."""
    below = FrameAction.SKIP if nor_callees else FrameAction.DEFAULT
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, below))


class _Stance:
    """Torch has one for the whole process. The last thread to leave ``uncompiled`` puts it back."""

    lock, users, before = threading.Lock(), 0, eval_frame._stance


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Inside, compiled functions run eagerly. Unlike ``set_stance``, it may be used inside a compiled call."""
    callback = set_eval_frame(None)
    with _Stance.lock:
        if not _Stance.users:
            _Stance.before, eval_frame._stance = eval_frame._stance, eval_frame.DynamoStance("force_eager")
        _Stance.users += 1
    try:
        yield
    finally:
        with _Stance.lock:
            _Stance.users -= 1
            if not _Stance.users:
                eval_frame._stance = _Stance.before
        set_eval_frame(callback)


def _through(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def new_entry(key: Any) -> Callable[..., Any]:
    """A frame for Dynamo to start from, as it would not from one inside torch.nn. It keeps graphs per code object."""
    name = f"compiled_{getattr(key, '__name__', 'function')}_{uuid.uuid4().hex[:8]}"
    return FunctionType(_through.__code__.replace(co_name=name), globals())


entry_for: Callable[[Any], Callable[..., Any]] = functools.lru_cache(maxsize=256)(new_entry)


def is_entry(code: CodeType) -> bool:
    return (code.co_filename, code.co_firstlineno) == (__file__, _through.__code__.co_firstlineno)


def in_backward() -> bool:
    return backward_id() != -1


backward_id = torch._C._current_graph_task_id


@functools.lru_cache(maxsize=4096)
def is_function_forward(code: CodeType) -> bool:
    """Whether this is the forward of an ``autograd.Function``."""
    classes: list[Any] = [torch.autograd.Function]
    for cls in classes:
        classes += cls.__subclasses__()
    return any(getattr(inspect.unwrap(cls.forward), "__code__", None) is code for cls in classes)


def is_skipped(function: Callable[..., Any]) -> bool:
    """Whether Dynamo traces this function only when it is called from other traced code, as in torch.nn."""
    code = getattr(function, "__code__", None)
    return code is not None and _is_skipped(code)


@functools.lru_cache(maxsize=1024)
def _is_skipped(code: CodeType) -> bool:
    return trace_rules.check(code)
