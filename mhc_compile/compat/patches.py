"""Changes to Dynamo that apply only to our backend, and to calls of a model with mixers."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import nn_module
from torch._dynamo.variables.ctx_manager import NullContextVariable
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._dynamo.variables.torch_function import SymbolicTorchFunctionState

from mhc_compile.compat import dynamo, modes

Backend = Callable[..., Any]


def around_compiling(backend: Backend, hook: Callable[[Any, Mapping[str, Any]], AbstractContextManager[Any]]) -> None:
    """``torch.compile(model, backend)`` runs inside ``hook(model, keywords)``, which gives a function that runs as each
    call starts. That function gets the call's frame, and returns one that runs as the call ends."""
    apply = eval_frame._TorchDynamoContext.__call__

    def call(self: Any, model: Any) -> Any:
        if dynamo.innermost(self.callback) is not backend or getattr(self, "mhc_applied", False):
            return apply(self, model)  # for a module, the same object goes on to compile its call
        with hook(model, dynamo.backend_keywords(self.callback)) as enter:
            self.mhc_applied = True
            self.enter_exit_hooks.insert(0, lambda: enter(sys._getframe(1)))
            return apply(self, model)

    eval_frame._TorchDynamoContext.__call__ = call  # type: ignore[assignment, method-assign]


def _has_mixers(output: Any) -> bool:
    return vars(output).get(dynamo.HAS_MIXERS, False) or any(
        isinstance(mode, modes.Mode) for mode in output.torch_function_mode_stack
    )


def before_other_backends(backend: Backend, adapt: Callable[[Backend], Backend]) -> None:
    """A graph from a model with mixers goes to ``adapt(other)``, where another backend was asked for."""
    call = OutputGraph.call_user_compiler

    def call_user_compiler(self: Any, *args: Any, **kwargs: Any) -> Any:
        other = self.compiler_fn
        if _has_mixers(self) and not self.export and dynamo.innermost(other) is not backend:
            self.compiler_fn = adapt(other)
        try:
            return call(self, *args, **kwargs)
        finally:
            self.compiler_fn = other

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign]


def trace_past_our_mode() -> None:
    """Our mode lets every traced op through, so Dynamo need not trace it again for each."""
    any_mode = SymbolicTorchFunctionState.in_torch_function_mode

    def in_torch_function_mode(self: Any) -> bool:
        if len(self.mode_stack) == 1:
            (mode,) = self.mode_stack
            if isinstance(getattr(mode, "value", None) if mode.is_realized() else mode.peek_value(), modes.Mode):
                return False
        return any_mode(self)

    SymbolicTorchFunctionState.in_torch_function_mode = in_torch_function_mode  # type: ignore[method-assign]


def trace_checkpoints_with_side_effects(backends: tuple[Backend, ...]) -> None:
    """A side effect in a checkpointed function, as in transformers' layers, makes Dynamo leave it uncompiled.

    Let it happen in the forward and not again in the backward, as ``skip_fwd_side_effects_in_bwd_under_checkpoint``
    does for all.
    """
    build = CheckpointHigherOrderVariable.__init__

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        ours = dynamo.innermost(InstructionTranslator.current_tx().output.compiler_fn) in backends
        self.allow_side_effects = self.allow_side_effects or ours

    CheckpointHigherOrderVariable.__init__ = initialise  # type: ignore[method-assign]


def trace_past_profiler_ranges(backends: tuple[Backend, ...]) -> None:
    """An NVTX range breaks the graph, and Megatron-LM has five in a connection. It marks nothing in compiled code."""

    def handle(self: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        return NullContextVariable() if dynamo.innermost(translator.output.compiler_fn) in backends else None

    TorchInGraphFunctionVariable._get_handlers()[torch.cuda.nvtx.range] = handle


def share_graphs_across(function: Callable[..., Any]) -> None:
    """Let modules whose ``forward`` is a partial of ``function`` share a graph.

    Dynamo guards on the identity of that partial or its arguments, and so would compile once for each block. Tracing
    through it already guards on what it holds.
    """
    guard_on_forward = nn_module.guard_to_detect_forward_monkeypatching

    def guard_unless_ours(source: Any, module: nn.Module) -> None:
        if getattr(vars(module).get("forward"), "func", None) is not function:
            guard_on_forward(source, module)

    nn_module.guard_to_detect_forward_monkeypatching = guard_unless_ours  # type: ignore[assignment]
