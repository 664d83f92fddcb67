"""What FSDP2 cannot see for itself: mixers outside its groups, and streams that leave a unit beside its output."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat import frames, tensors
from mhc_compile.compat.distributed import fsdp_parameters, is_fsdp_unit, is_replicated
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers
from mhc_compile.runtime.binding import Binding
from mhc_compile.runtime.calls import Call

_reduced: weakref.WeakKeyDictionary[Call, set[tuple[nn.Module, str]]] = weakref.WeakKeyDictionary()


def require_reduced(bound: Binding) -> None:
    """In a model that FSDP2 shards, refuse a trainable mixer that nothing keeps equal across ranks."""
    stack = bound.scene.stack
    if not stack.calls or stack.ddp is not None or not torch.is_grad_enabled() or frames.in_backward():
        return
    outermost = stack.calls[0]
    if outermost not in _reduced:
        _reduced[outermost] = fsdp_parameters(outermost.module)  # type: ignore[arg-type]
    reduced = _reduced[outermost]
    for index, (owner, name) in enumerate(bound.resolved.mixers if reduced else ()):
        names = (f"{name}_{part}" for part in mixers.PARTS)
        if any((owner, item) not in reduced and getattr(owner, item).requires_grad for item in names):
            models = {placed.holder.module or placed.owner for placed in bound.resolved.placed.values()}
            sharded = {module for module, _ in reduced}
            if any(not sharded.isdisjoint(model.modules()) for model in models) and not any(
                is_replicated(call.module) for call in stack.calls
            ):
                raise MHCError(
                    f"FSDP2 shards this model but not its mixer {bound.mixer_paths()[index]}, which would drift apart "
                    "across ranks. Call mhc_compile.prepare(model, args) or mhc_compile.load before fully_shard, call "
                    "fully_shard on the whole model last, and keep the mixers out of ignored_params."
                )


def order_backward(bound: Binding, outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """Have the backward reach a unit's output before the streams that left with it.

    FSDP2 gathers a unit's weights in a hook on its output, and a norm on the trunk needs them for the streams too.
    Autograd runs the youngest node first, so a copy does it. A graph that is one autograd node needs none.
    """
    departures = bound.layout.departures
    if not any(is_fsdp_unit(call.module) for call in bound.scene.stack.calls):
        return outputs
    outputs = list(outputs)
    for position, streams in zip(departures, outputs[len(outputs) - 2 * len(departures) :: 2], strict=True):
        hidden = outputs[position]
        if streams.grad_fn is None or tensors.base(hidden).grad_fn is tensors.base(streams).grad_fn:
            continue
        if all(tensors.storage_id(item) != tensors.storage_id(hidden) for item in inputs if isinstance(item, Tensor)):
            outputs[position] = hidden.clone()
    return outputs
