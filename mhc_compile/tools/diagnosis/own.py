"""Trace the connections that a model has itself: ``HyperConnection`` modules, or mHC that its code spells out."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile import definition, mixings
from mhc_compile.compat import modules
from mhc_compile.eager import dry_run
from mhc_compile.eager.dry_run import Recording
from mhc_compile.layer import HyperConnection
from mhc_compile.passes import nodes
from mhc_compile.passes.elements import Values, sizes
from mhc_compile.passes.lower import by_token
from mhc_compile.passes.wide import Write
from mhc_compile.runtime.contexts import Arguments
from mhc_compile.tools.diagnosis.padding import Padding
from mhc_compile.tools.diagnosis.trace import Trace, plain_arithmetic


@contextlib.contextmanager
def watching_layers(model: nn.Module | None, padding: Padding, traces: list[Trace]) -> Iterator[None]:
    """A write continues the chain whose gates it takes, or else the one that was read last."""
    paths = {item: modules.plain_path(path) for path, item in (model.named_modules() if model else ())}
    after: list[tuple[Tensor, Trace, Trace]] = []  # some gates, their trace, and that as it was then

    def note(layer: HyperConnection, args: Any, kwargs: Any, result: tuple[Tensor, Tensor, Tensor]) -> None:
        (streams, _, gates), rule, name = result, layer.rule, paths[layer]
        used = args[2] if len(args) > 2 else kwargs.get("gates")
        if not gates.numel() or (used is not None and not after):
            return
        with plain_arithmetic(gates):
            mixer = definition.static_mixer(layer.bias, rule, layer.width) if rule.static else layer.mixer_parameters
            weight, bias, scale = mixer
            pre = definition.coefficients(*definition.project(streams, weight), bias, scale, rule)[0]
            pre = definition.reading(pre, used, rule)
            if used is None:
                traces.append(trace := Trace(rule, name, pre, gates, padding.of_next_chain(gates.shape[:-1])))
            else:
                _, trace, then = next((item for item in after if item[0] is used), after[-1])
                if len(trace) != len(then):
                    traces.append(trace := copy.copy(then))
                trace.add_site(name, name, "", used, streams, pre, gates)
        after.append((gates, trace, copy.copy(trace)))

    with contextlib.ExitStack() as hooks:
        for layer in (item for item in paths if isinstance(item, HyperConnection)):
            hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        yield


def of_spelled(model: Any, args: Any, kwargs: Any, padding: Padding) -> list[Trace]:
    recording = dry_run.record(model, Arguments("__call__", args, kwargs), None, training=False, keeps=True)
    spelled, traces, after = recording.found.spelled, [], dict[Any, Trace]()
    paths = (
        {item: modules.plain_path(path) for path, item in model.named_modules()} if isinstance(model, nn.Module) else {}
    )
    reads = {read.streams.key: read.pre for read in reversed(spelled.reads)}
    takers = {write.streams.key: write for write in reversed(spelled.writes)}
    projected = {step.streams.key: step.projections[0].node for step in spelled.steps if step.projections}

    def path(node: Any) -> str:
        return next((paths[item] for item in reversed(recording.around(node)) if item in paths), "")

    def pre(streams: Values, like: Tensor) -> Tensor:
        n = len(streams.index)
        found = _tokens(recording, reads[streams.key]) if streams.key in reads else like.new_full((1, n), 1 / n)
        return found.expand(len(like), n)

    for number, write in enumerate(spelled.writes if spelled.is_present else ()):
        with plain_arithmetic(_tokens(recording, write.post)):
            used, rule = _gates(recording, write), definition.Rule(len(write.streams.index), _mixing(write))
            if (trace := after.pop(write.streams.key, None)) is None:
                mask = padding.of_next_chain(
                    write.elements.tokens if len(sizes(write.add)) < 4 else sizes(write.add)[:-2]
                )
                mixer = path(projected.get(write.streams.key, write.add))
                traces.append(trace := Trace(rule, mixer, pre(write.streams, used), used, mask))
            following = _gates(recording, takers[write.result.key]) if write.result.key in takers else used
            module, written = path(write.add), _tokens(recording, write.result)
            name = (
                path(projected[write.result.key])
                if write.result.key in projected
                else f"{module}.write{number}".lstrip(".")
            )
            trace.add_site(name, module, str(nodes.line(write.add)), used, written, pre(write.result, used), following)
        after[write.result.key] = trace
    return traces


def _mixing(write: Write) -> str:
    return "identity" if write.res is None else mixings.OWN


def _tokens(recording: Recording, values: Values) -> Tensor:
    tensor = recording.tensor(values.node)
    assert tensor is not None
    return by_token(tensor.detach(), values).to(definition.coefficient_dtype(tensor.dtype))


def _gates(recording: Recording, write: Write) -> Tensor:
    count = nodes.elements(write.add) // write.result.size
    return torch.cat([_tokens(recording, item).flatten(1).expand(count, -1) for item in write.gates], 1)
