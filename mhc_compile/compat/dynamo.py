"""Dynamo's view of the frame that it is compiling: its modules, its inputs and its guards."""

import functools
import inspect
import operator
import re
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch._dynamo import guards
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator

from mhc_compile.errors import MHCError

__all__ = ["comptime"]

Check = Callable[[dict[str, Any]], bool]

set_grad_enabled = torch._C._set_grad_enabled
HAS_MIXERS = "mhc_has_mixers"  # an attribute of an output graph that has traced a wrapper
CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
FUSED_LAYER = "_transformer_encoder_layer_fwd"  # nn.TransformerEncoderLayer's inference path, which has no adds
_RESUME = re.compile(r"torch_dynamo_resume_in_(.*)_at_\d+")
_ISOLATE = {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}


def plain_name(name: str) -> str:
    """The name of the function that a frame belongs to, also after a graph break."""
    while resumed := _RESUME.fullmatch(name):
        name = resumed[1]
    return name


def innermost(backend: Any) -> Any:
    """The function that ``torch.compile`` was given as its backend."""
    while True:
        if inspect.ismethod(backend) and hasattr(backend.__self__, "backend_compile_fn"):
            backend = backend.__self__.backend_compile_fn
        elif (inner := getattr(backend, "_torchdynamo_orig_backend", None)) is not None:
            backend = inner
        else:
            return getattr(backend, "compiler_fn", backend)


def backend_keywords(callback: Any) -> dict[str, Any]:
    """The ``mode`` and ``options`` that ``torch.compile`` was given."""
    while callback is not None and not hasattr(callback, "compiler_fn"):
        callback = getattr(callback, "_torchdynamo_orig_backend", None)
    return dict(getattr(callback, "kwargs", {}))


def is_static_input(node: fx.Node) -> bool:
    """Whether a placeholder is a module's parameter or buffer."""
    return isinstance(node.meta.get("example_value"), nn.Parameter) or is_owned_input(node)


def is_owned_input(node: fx.Node) -> bool:
    """Whether the frame took it from a module's tables. A parameter may also be an argument, as a soft prompt is."""
    return "._parameters[" in node.meta["source"] or "._buffers[" in node.meta["source"]


def sets_grad(node: fx.Node) -> bool | None:
    """What a node switches gradients to, as ``torch.no_grad()`` inside compiled code does. None for other nodes."""
    return bool(node.args[0]) if node.target is set_grad_enabled else None


def module_calls(node: fx.Node) -> tuple[str, ...]:
    """Dynamo's keys repeat for a module that has two names, but each call has an entry object of its own."""
    entries = node.meta.get("nn_module_stack") or {}
    return tuple(f"{key.partition('@')[0]}@{id(entry)}" for key, entry in entries.items())


class Frame:
    """The frame that Dynamo is compiling now."""

    def __init__(self) -> None:
        self._tx: Any = InstructionTranslator.current_tx()

    @property
    def backend(self) -> Any:
        return innermost(self._tx.output.compiler_fn)

    @property
    def code(self) -> CodeType:
        return self._tx.f_code

    @property
    def locals(self) -> dict[str, Any]:
        return self._tx.f_locals

    @property
    def resumes(self) -> bool:
        """Whether the frame starts after a graph break."""
        return plain_name(self.code.co_name) != self.code.co_name

    @property
    def graph_break(self) -> str | None:
        """Where and why the graph ends before the frame does."""
        reason = self._tx.output.compile_subgraph_reason
        if not reason.graph_break:
            return None
        where = "".join(f"{entry.filename}:{entry.lineno}: " for entry in reason.user_stack[-1:])
        return where + reason.reason.strip().partition("\n")[0]

    def input_sources(self, module: fx.GraphModule) -> list[str]:
        """For each graph input, an expression for it in the frame's locals ``L`` and globals ``G``."""
        return [node._dynamo_source.name for node in module.graph.find_nodes(op="placeholder")]

    def modules(self) -> dict[int, tuple[nn.Module, str]]:
        """The modules that the trace has touched, by id, each with its source."""
        tracked = self._tx.output.side_effects.id_to_variable
        return {
            key: (variable.value, variable.source.name)
            for key, variable in tracked.items()
            if isinstance(vars(variable).get("value"), nn.Module) and variable.source is not None
        }

    def reader(self, sources: Sequence[str]) -> Callable[[dict[str, Any]], list[Any]]:
        """A function from the locals of any call of this frame to the values of ``sources``."""
        scope = {**guards._get_closure_vars(), "G": self._tx.output.global_scope}
        function = functools.cache(lambda: eval(f"lambda L: [{', '.join(sources)}]", scope))  # as in Dynamo's guards
        return lambda scope: function()(scope)

    def guard(self, check: Check, on_error: Callable[[BaseException], bool], description: str) -> None:
        """Reuse the graph only where ``check`` accepts the frame's locals. It runs after the other guards.

        Dynamo would swallow its exceptions, Ctrl-C too, so ``on_error`` gets them and gives the answer.
        """

        def install(builder: Any, guard: Any) -> None:
            builder.guard_manager.root.add_epilogue_lambda_guard(_Guard(check, on_error), [description], None)

        guards.install_guard(GlobalStateSource().make_guard(install))

    def restart(self) -> NoReturn:
        """Trace the frame again, because the modules have changed. No other restart passes through a backend."""
        self._tx.speculation_log.clear()
        raise TensorifyScalarRestartAnalysis(restart_reason="mHC changed the modules")


class _Guard(threading.local):
    """Python raises a pending Ctrl-C as it enters a function, before any ``try``. A generator resumes inside one."""

    __call__ = property(operator.attrgetter("checks.send"))

    def __init__(self, check: Check, on_error: Callable[[BaseException], bool]) -> None:
        self.checks = _checks(check, on_error)
        next(self.checks)


def _checks(check: Check, on_error: Callable[[BaseException], bool]) -> Generator[bool, dict[str, Any], None]:
    answer = False
    while True:
        try:
            while True:
                answer = check((yield answer))
        except GeneratorExit:
            return
        except BaseException as error:
            answer = on_error(error)


def mark_module_call(context: Any) -> None:
    """A ``comptime`` callback: record what follows as a call of the local ``module``, unless it already is.

    Dynamo records ``module(x)``, but neither ``module.forward(x)`` nor another method.
    """
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if tx.output.export or torch.compiler.is_exporting():
        raise MHCError(
            "Strict export cannot follow a model with mHC mixers. Use torch.export.export(..., strict=False)."
        )
    vars(tx.output)[HAS_MIXERS] = True
    module = tx.symbolic_locals["module"].realize().value
    innermost_call = next(reversed(tx.nn_module_stack), "")
    if innermost_call.partition("@")[0] != str(id(module)):
        tx.nn_module_stack[f"{id(module)}@method"] = (type(module).__name__, type(module))


def capture(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for an eager call, apart from the recompile budget of the user's own ``torch.compile``."""
    return torch.compile(function, backend=backend, **_ISOLATE)  # type: ignore[call-overload]


def no_recompile_limit() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)


def log_artifact(name: str, text: Callable[[], str]) -> None:
    """Attach a text to the compilation under way, for tlparse."""
    torch._logging.trace_structured("artifact", lambda: {"name": name, "encoding": "string"}, payload_fn=text)
