"""Changes to a model that let Dynamo show its residual adds, and whose they are, on a second trace."""

from collections.abc import Iterator, Mapping

from torch import nn

from mhc_compile.compat import dynamo, modules
from mhc_compile.model import attach
from mhc_compile.passes import nodes
from mhc_compile.passes.detect import Detection
from mhc_compile.runtime import draft, guards, session
from mhc_compile.runtime.calls import Stack


def expose(found: Detection, touched: Mapping[str, nn.Module], stack: Stack) -> bool:
    """Returns whether anything changed. ``touched`` has the modules that the trace saw, by id."""
    outer = [call.module for call in stack.calls if call.module is not None]
    fused, methods = list(_fused_layers(found, touched, outer)), list(_unrecorded_methods(found, touched, outer))
    if (trial := session.active.get()) is not None:
        for module in (*fused, *(module for module, _ in methods)):
            trial.protect(module)
    for module in fused:
        module.register_forward_pre_hook(attach.keep_unfused)
    for module, name in methods:
        guards.install(module, name)
    return bool(fused or methods)


def _around(node: object, touched: Mapping[str, nn.Module], outer: list[nn.Module]) -> list[nn.Module]:
    keys = (key.partition("@")[0] for key in nodes.scopes(node))  # type: ignore[arg-type]
    return [*outer, *(modules.unwrap(touched[key]) for key in keys if key in touched)]


def _fused_layers(found: Detection, touched: Mapping[str, nn.Module], outer: list[nn.Module]) -> Iterator[nn.Module]:
    """Layers that ran as one fused op, and their like, which would each cost a recompile."""
    seen: set[nn.Module] = set()
    for node in found.graph.nodes:
        if (
            nodes.name(node) == dynamo.FUSED_LAYER
            and (around := _around(node, touched, outer))
            and around[-1] not in seen
        ):
            for module in around[0].modules():
                if type(module) is type(around[-1]) and module not in seen:
                    seen.add(module)
                    if not modules.has_forward_pre_hook(module, attach.keep_unfused):
                        yield module


def _unrecorded_methods(
    found: Detection, touched: Mapping[str, nn.Module], outer: list[nn.Module]
) -> Iterator[tuple[nn.Module, str]]:
    """Methods that hold adds and were called directly, as in ``model.forward(x)``. A guard records such calls."""
    seen: set[tuple[type | None, tuple[nodes.Line, ...]]] = set()
    for site in found.sites:
        around, lines = _around(site.add, touched, outer), tuple(nodes.lines(site.add)[1:])
        caller = around[-1] if around else None
        if not site.readers or (type(caller), lines) in seen or (caller is not None and guards.COVERED in vars(caller)):
            continue
        seen.add((type(caller), lines))
        for line in reversed(lines):
            if draft.defines(type(caller), line):
                break
            classes = {cls for cls in set(map(type, touched.values())) if draft.defines(cls, line)}
            for module in touched.values():
                if type(module) in classes and line.function not in (*vars(module).get(guards.INNER, ()), "__call__"):
                    yield module, line.function
            if classes:
                break
