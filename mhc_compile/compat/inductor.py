"""Handing a rewritten graph to Inductor."""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._guards import TracingContext
from torch._inductor import config, list_mode_options
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

_split_graph = DDPOptimizer.compile_fn
_splitter: contextvars.ContextVar[DDPOptimizer | None] = contextvars.ContextVar("splitter", default=None)


def option_names() -> list[str]:
    return list(config.get_config_copy())


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings for a ``mode`` and its own options, checked as ``torch.compile`` checks them."""
    return {
        **list_mode_options(mode or "default"),
        **torch._TorchCompileInductorWrapper(None, dict(options), None).config,
    }


def cache_tag(tag: str) -> AbstractContextManager[Any]:
    """Inside, ``tag`` joins the keys of compiled graphs, for what a graph does not show."""
    keys: Any = torch.compiler.config
    return keys.patch(cache_key_tag=keys.cache_key_tag + tag)


def call_directly(op: Any, function: Callable[..., Any]) -> None:
    """Have Inductor's code call an op's Python function without the dispatcher, and trust its results' layout.

    A profile still shows the op.
    """
    name, path, record = op.name(), f"torch.ops.{op.overloadpacket}", torch._C._profiler._RecordFunctionFast

    def directly(*args: Any) -> Any:
        with record(name):
            return function(*args)

    def generate(node: Any, writeline: object) -> None:
        node.python_kernel_name = f"{path}.directly"
        for result in node.outputs:
            result.skip_size_stride_alignment_checks = True
        torch._inductor.virtualized.V.graph.wrapper_code.generate_fallback_kernel(node)

    op.overloadpacket.directly = directly
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"{path}.default"] = CustomCodegen(python=generate)


def is_compiled_backward(node: object) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx  # slow to import, and eager calls never need it

    def compiler(graph: fx.GraphModule, examples: list[Any]) -> Any:
        return compile_fx(graph, examples, config_patches=dict(patches))

    splitter = _splitter.get()
    if splitter is None:
        return compiler(module, list(inputs))
    backend, splitter.backend_compile_fn = splitter.backend_compile_fn, compiler
    try:
        return _split_graph(splitter, module, list(inputs))
    finally:
        splitter.backend_compile_fn = backend


def split_after_rewrite(is_ours: Callable[[object], bool]) -> None:
    """Under DDP, Dynamo cuts a graph at bucket boundaries before a backend sees it, which hides sites.

    For our backend alone, put the cut off until ``compile_graph``. Other backends are left as they are.
    """

    def compile_fn(self: DDPOptimizer, module: fx.GraphModule, inputs: list[Any], **keywords: Any) -> Any:
        if not is_ours(self.backend_compile_fn):
            return _split_graph(self, module, inputs, **keywords)
        token = _splitter.set(self)
        try:
            return self.backend_compile_fn(module, inputs)
        finally:
            _splitter.reset(token)

    DDPOptimizer.compile_fn = compile_fn  # type: ignore[assignment, method-assign]


def fake(tensor: torch.Tensor, static: bool) -> torch.Tensor:
    """An example of a new graph input, in the fake mode of the compilation under way."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    return mode.from_tensor(tensor, static_shapes=static)


def inherit_from_dynamo(module: fx.GraphModule, original: fx.GraphModule, static: Sequence[fx.Node]) -> None:
    """Give a rebuilt graph what AOTAutograd expects of Dynamo's. ``static`` inputs keep their addresses."""
    module.meta.update(original.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
        if hasattr(original, name):
            setattr(module, name, getattr(original, name))
    sources = [node._dynamo_source for node in original.graph.find_nodes(op="placeholder")]
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        added = torch._dynamo.source.ConstantSource(node.name)
        node._dynamo_source = sources[index] if index < len(sources) else added
    for node in module.graph.find_nodes(op="call_method"):  # without the key, the graph bypasses AOTAutograd's cache
        node.all_input_nodes[0].meta.setdefault("example_value", None)
    for node in static:
        node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
