"""Having Inductor trace through an op, and compile each function that the op ``call``s once for a whole graph.

    op(x), op(y)      becomes      g = compiled(function); ...g(x)..., ...g(y)...

It happens after the graph is split into forward and backward, so what is saved stays as the op's autograd decided.
Compile time then grows with the kinds of call, and hardly with their number.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from mhc_compile.compat.saved_tensors import unhooked
from mhc_compile.compat.tensors import expression

Function = Callable[..., Sequence[Tensor]]


class _Call(NamedTuple):
    """A function with its arguments, of which the tensors are left open."""

    function: Function
    arguments: tuple[Any, ...]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """Inductor takes a subgraph's results for new buffers, so none may be an input or a view."""
        given = iter(tensors)
        results = self.function(*(next(given) if item is Tensor else item for item in self.arguments))
        return [result.clone(memory_format=torch.contiguous_format) for result in results]


class _Expansion:
    """The calls of one graph."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.results: dict[Any, list[Tensor]] = {}
        self.latest: list[Tensor] = []  # the results of the call being marked. Tracing it may have changed its form.
        self.names: dict[Any, str] = {}  # of the subgraphs


_expansion: contextvars.ContextVar[_Expansion] = contextvars.ContextVar("expansion")


def _form(index: int, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    sizes = [tuple(map(expression, (*item.shape, *item.stride(), item.storage_offset()))) for item in tensors]
    return index, *sizes, *((item.dtype, item.device) for item in tensors)


def _examples(tensors: list[Tensor], index: int) -> list[Tensor]:
    return [item.new_empty(item.shape) for item in _expansion.get().latest]


_library = torch.library.Library("mhc", "FRAGMENT")
_library.define("subgraph(Tensor[] tensors, int index) -> Tensor[]")  # it marks a call, until its graph is traced
_library.impl("subgraph", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("mhc::subgraph", _examples, lib=_library)


def call(function: Function, *arguments: Any) -> Sequence[Tensor]:
    """``function(*arguments)``, inside an op that is being expanded. Arguments that are no tensors must be hashable."""
    expansion, tensors = _expansion.get(), [item for item in arguments if isinstance(item, Tensor)]
    made = _Call(function, tuple(Tensor if isinstance(item, Tensor) else item for item in arguments))
    if made not in expansion.calls:
        expansion.calls.append(made)
    if (form := _form(index := expansion.calls.index(made), tensors)) not in expansion.results:
        with disable_proxy_modes_tracing():
            expansion.results[form] = made(*tensors)
    expansion.latest = expansion.results[form]
    return torch.ops.mhc.subgraph(tensors, index)


def _small_product(left: Tensor, right: Tensor) -> Tensor:
    """Inductor leaves a batched product to a library, but fuses this."""
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _trace(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch._inductor.virtualized import V

    decompositions = {**select_decomp_table(), torch.ops.aten.bmm.default: _small_product}
    with V.fake_mode, torch.no_grad(), torch._C._DisableAutocast(), enable_python_dispatcher(), unhooked():
        module = make_fx(function, decompositions)(*examples)
    module.graph.eliminate_dead_code()
    view_to_reshape(module)
    return module


def _values(nodes: Any) -> Any:
    return fx.map_arg(nodes, lambda node: node.meta["val"])


def _symbols(graph: fx.Graph, examples: Sequence[Tensor]) -> list[fx.Node]:
    """The graph's inputs that are symbols of these sizes. A subgraph could not recover them from a product."""
    wanted = free_symbols(list(examples))
    sizes = (node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), torch.SymInt))
    return [node for node in sizes if expression(node.meta["val"]) in wanted]


def _run(forward: Callable[..., Any], results: Sequence[Tensor], *inputs: Any) -> Any:
    """Inductor runs a subgraph on examples at each of its calls, only to learn the results' shapes."""
    return [item.new_empty(item.shape) for item in results] if is_fake(inputs[0]) else forward(*inputs)


def _invoke(module: fx.GraphModule, names: dict[Any, str]) -> None:
    """Turn each marked call into that of a subgraph."""
    graph, calls = module.graph, _expansion.get().calls
    for node in graph.find_nodes(op="call_function", target=torch.ops.mhc.subgraph.default):
        tensors, index = node.args
        examples, symbols = _values(tensors), _symbols(graph, _values(tensors))
        if (name := names.get(form := _form(index, examples))) is None:
            made, count = calls[index], len(examples)
            fresh = [item.detach() for item in examples]  # one tensor may be given twice
            inner = _trace(lambda *given, made=made, count=count: made(*given[:count]), [*fresh, *_values(symbols)])
            _invoke(inner, {})
            inner.recompile()
            inner.forward = functools.partial(_run, inner.forward, node.meta["val"])
            name = names[form] = f"mhc_{made.function.__name__.strip('_')}_{len(names)}"
            module.add_submodule(name, inner)
        node.meta.pop("eager_input_vals", None)
        with graph.inserting_before(node):
            node.target, node.args = (
                torch.ops.higher_order.invoke_subgraph,
                (graph.get_attr(name), name, *tensors, *symbols),
            )


def _donate_nothing() -> None:
    """Inductor numbers a subgraph's inputs as if they were the backward's, and would overwrite the donated numbers."""
    if (context := TracingContext.try_get()) is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []


def expand(op: Any, function: Callable[..., list[Tensor]], when: Callable[..., bool]) -> None:
    """From now on Inductor traces ``function`` in place of the op, ``when`` its arguments say so."""
    from torch._inductor.fx_passes.post_grad import pass_patterns  # slow to import
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    def applies(match: Any) -> bool:
        """Sizes that depend on data are no inputs of the graph, and so could not be handed on."""
        tensors = [item for item in tree_leaves(_values(match.args)) if isinstance(item, Tensor)]
        return when(*match.args) and not free_unbacked_symbols(tensors)

    @register_graph_pattern(CallFunctionVarArgs(op), applies, pass_dict=pass_patterns[0])  # type: ignore[arg-type]
    def replace(match: Any, *arguments: Any) -> None:
        node, graph = match.output_node(), match.graph
        inputs, module = node.all_input_nodes, graph.owning_module

        def traced(*given: Tensor) -> list[Tensor]:
            return function(*fx.map_arg(arguments, dict(zip(inputs, given, strict=True)).__getitem__))

        _donate_nothing()
        token = _expansion.set(expansion := vars(graph).setdefault("_mhc_expansion", _Expansion()))
        try:
            inner = _trace(traced, [item.detach() for item in _values(inputs)]).graph
            with graph.inserting_before(node):
                results = graph.graph_copy(inner, dict(zip(inner.find_nodes(op="placeholder"), inputs, strict=True)))
            for user in list(node.users):
                user.replace_all_uses_with(results[user.args[1]])
                graph.erase_node(user)
            graph.erase_node(node)
            _invoke(module, expansion.names)
        finally:
            _expansion.reset(token)
