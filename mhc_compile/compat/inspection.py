"""What Dynamo knows of a call, but tells no backend."""

import contextlib
import inspect
import logging
import re
from collections.abc import Iterator
from typing import Any

from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.symbolic_convert import graph_break_log
from torch._subclasses import fake_tensor

from mhc_compile.compat import functions, modules

_BREAK = re.compile(r"in user code at ([^\n]+:\d+)\n.*?^(?:Graph Break Reason: )?([^\n]+)\n +Explanation:", re.S | re.M)


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[str]]:
    """Collect each break that Dynamo traces, also one that ends no graph because the whole frame is given up."""
    heard: list[str] = []
    level, shown = graph_break_log.level, graph_break_log.getEffectiveLevel()

    def listen(record: logging.LogRecord) -> bool:
        if found := _BREAK.search(record.getMessage()):
            heard.append(f"{found[1]}: {found[2]}")
        elif record.getMessage() == functions.MENDED and heard and heard[-1].endswith("autograd.Function"):
            heard[:] = [cause for cause in heard if cause != heard[-1]]
        return record.levelno >= shown

    graph_break_log.addFilter(listen)
    graph_break_log.setLevel(logging.DEBUG)
    try:
        yield heard
    finally:
        graph_break_log.setLevel(level)
        graph_break_log.removeFilter(listen)


def compile_options(model: Any, backend: str) -> dict[str, Any]:
    """The ``options`` that a module or function was compiled with, if it was compiled with this backend."""
    function = getattr(model, "_compiled_call_impl", None) or model
    if modules.unwrap(model) is not model:
        link = model.dynamo_ctx.callback
    elif modules.is_compiled(function) and inspect.isfunction(function):
        link = getattr(inspect.getclosurevars(function).nonlocals.get("self"), "callback", None)
    else:
        return {}
    while link is not None and not hasattr(link, "compiler_name"):
        link = getattr(link, "_torchdynamo_orig_backend", None)
    return dict(link.kwargs.get("options") or {}) if link is not None and link.compiler_name == backend else {}


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Let an error in the model's own code through as it is, without the tracer's wrapping and logged traceback."""
    disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        yield
    except TorchRuntimeError as error:
        cause: BaseException = error
        while "Dynamo" in str(cause) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        raise cause from None
    finally:
        fake_tensor.log.disabled = disabled
