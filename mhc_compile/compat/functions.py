"""Two habits of an ``autograd.Function`` at which Dynamo breaks the graph. Megatron-LM's Sinkhorn has both.

A break inside a hand-written connection would part its projection from its read.
"""

import inspect
from collections.abc import Callable
from traceback import walk_tb
from typing import Any
from unittest import mock

from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import graph_break_log
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.misc import AutogradFunctionVariable

MENDED = "That autograd.Function stays in the graph"  # logged after a graph break that does not take place
_GETTER = next(
    name for name in ("tp_getattro_impl", "getattro_impl", "var_getattr") if hasattr(AutogradFunctionVariable, name)
)
_get = getattr(AutogradFunctionVariable, _GETTER)


def keep_in_graphs(is_wanted: Callable[[], bool]) -> None:
    """A number on the class, such as ``Sinkhorn.eps``, becomes a guarded constant.

    A backward that calls ``torch.autograd.grad`` is left to AOTAutograd, as ``allow_in_graph`` would leave it, but only
    once Dynamo has traced the forward, and so has guarded on all that it reads.
    """
    trace = AutogradFunctionVariable.call_apply

    def call_apply(self: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        if not is_wanted():
            return trace(self, translator, args, kwargs)
        try:
            with mock.patch.object(AutogradFunctionVariable, _GETTER, _get_constant):
                return trace(self, translator, args, kwargs)
        except Unsupported as error:
            stages = {frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)}
            names = getattr(getattr(self.fn_cls.backward, "__code__", None), "co_names", ())
            recomputes = "trace_backward_graph" in stages and {"autograd", "grad"}.issubset(names)
            if not recomputes or kwargs or not all(map(_is_plain, args)):
                raise
        for name in (name for name in names if _is_number(self, name)):  # Dynamo may not have come so far
            _get_constant(self, translator, name)
        graph_break_log.debug(MENDED)
        call = translator.output.create_proxy("call_function", _applying(self.fn_cls), *proxy_args_kwargs(args, {}))
        return wrap_fx_proxy(translator, call)

    AutogradFunctionVariable.call_apply = call_apply  # type: ignore[method-assign, assignment]


def _applying(function: Any) -> Callable[..., Any]:
    """It has the name of Dynamo's own. Being no function of torch, it keeps the graph out of AOTAutograd's cache."""

    def trampoline_autograd_apply(*args: Any) -> Any:
        return function.apply(*args)

    trampoline_autograd_apply.recomputing = function  # type: ignore[attr-defined]
    return trampoline_autograd_apply


def is_applied(target: object) -> bool:
    """Whether a node's target applies a Function that Dynamo has not traced, here or after ``allow_in_graph``."""
    return getattr(target, "__name__", None) == "trampoline_autograd_apply"


def _is_number(variable: Any, name: str) -> bool:
    kind = type(inspect.getattr_static(variable.fn_cls, name, None))
    return variable.source is not None and kind in (int, float, bool)


def _get_constant(self: Any, translator: Any, name: str) -> Any:
    if not _is_number(self, name):
        return _get(self, translator, name)
    install_guard(AttrSource(self.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
    return ConstantVariable.create(getattr(self.fn_cls, name))


def _is_plain(argument: Any) -> bool:
    return argument.is_tensor() or isinstance(argument.realize(), ConstantVariable)
