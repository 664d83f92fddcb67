"""Attaching a model's mixers, taking them off, and looking at the model with and without them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mhc_compile.adapters import switches
from mhc_compile.compat import modes, modules
from mhc_compile.compat.distributed import is_dtensor, is_fsdp_unit
from mhc_compile.eager import discovery, following
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, mixers, preserving, scope, wrappers
from mhc_compile.model.plan import PLAN_KEY, Plan, plan_of
from mhc_compile.optim import optimizers
from mhc_compile.options import Options, Tuning
from mhc_compile.runtime import contexts, search
from mhc_compile.runtime.contexts import Arguments

Model = TypeVar("Model")
Module = TypeVar("Module", bound=nn.Module)


def prepare(model: Model, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any) -> Model:
    """Find the model's residuals by running it on example inputs, and attach their mixers in place.

    It runs in eval mode, and once more in train mode if that leaves weights unused. The model's mode and buffers and
    the random state stay as they were. Called again with other inputs, it adds the sites that only those reach.
    """
    parsed, inner = Options.parse(options), modules.unwrap(model)
    parts = list(inner.modules()) if isinstance(inner, nn.Module) else []
    planned = [plan for module in parts if (plan := plan_of(module))]
    for plan in planned:
        parsed.architecture_for(plan.architecture)
    if parsed.architecture.get("streams") == 1:
        if parts and not planned:
            attach.set_plan(
                inner, Plan(parsed.architecture_for(None), root=True, tuning=parsed.tuning_for(Tuning())), "cpu"
            )
        return model

    arguments = Arguments("__call__", *preserving.arguments(inner, args, kwargs))
    with discovery.Change() as change:
        found = discovery.discover_sites(inner, arguments, parsed, change, preparing=True)
        if not found.sites and not (parts and (scope.searched.get(inner) or scope.own_mixer_parameters(inner))):
            causes = sorted({f"An add stays plain because {reason}. " for _, reason in found.declined})
            raise MHCError(
                f"The model has no residual add h + f(h) to rewrite. {''.join(causes)}"
                "mhc_compile.explain(model, args) lists the adds that were left alone, and why."
            )
    for module in dict.fromkeys([*(site.owner for site in found.sites), *parts]):
        if (plan := plan_of(module)) is not None:  # type: ignore[assignment]
            sealed = plan.sealed or module is inner
            plan = search.refreshed(plan, module, found)
            vars(module)[PLAN_KEY] = replace(plan, tuning=parsed.tuning_for(plan.tuning), sealed=sealed)
    if parts and plan_of(inner):
        wrappers.wrap(inner)
    return model


def remove(model: nn.Module) -> nn.Module:
    """Turn the model back into the plain residual model, in place. Its mixers leave any optimizer too."""
    _require_module("remove", model)
    switches.remove(model)
    optimizers.leave([parameter for _, parameter in mixers.named_parameters(model)], optimizers.live())
    for module in model.modules():
        scope.searched.pop(module, None)
        attach.clear(module)
    wrappers.unwrap(model)
    return model


def initialize(model: Module) -> Module:
    """Reset the model's mixers in place, sharded or not, so that it computes what the plain model does.

    Call it after ``to_empty``, and after any initialisation of your own that walks over all parameters.
    It draws no random numbers and does not communicate.
    """
    _require_module("initialize", model)
    planned = [module for module in model.modules() if plan_of(module)]
    if not planned:
        raise MHCError("The model has no mixers to initialise. Call mhc_compile.prepare(model, args) before sharding.")
    if any(parameter.is_meta for _, parameter in mixers.named_parameters(model)):
        raise MHCError("The mixers are still on the meta device. Call model.to_empty(device=...) first.")
    for unit in filter(is_fsdp_unit, model.modules()):
        unit.reshard()  # type: ignore[operator]  # an edit of a gathered copy would be lost
    with torch.no_grad():
        for module in planned:
            for name, value in mixers.fresh_state(module, "cpu").items():
                parameter = getattr(module, name)
                if is_dtensor(parameter):
                    from torch.distributed.tensor import distribute_tensor

                    value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
                parameter.copy_(value)
    return model


@contextlib.contextmanager
def disabled(model: nn.Module) -> Iterator[nn.Module]:
    """Inside, this thread or task runs the plain residual model. The mixers stay, and get no gradient."""
    block = _disable(model)
    try:
        yield model
    finally:
        _enable(block)


@torch.compiler.disable
def _disable(model: nn.Module) -> frozenset[nn.Module]:
    _require_module("disabled", model)
    if not any(map(plan_of, model.modules())):
        raise MHCError("The model has no mixers to disable. Attach them first, with mhc_compile.prepare(model, args).")
    contexts.disabled.set((*contexts.disabled.get(), block := frozenset(model.modules())))
    return block


@torch.compiler.disable
def _enable(block: frozenset[nn.Module]) -> None:
    """Blocks in generators may end in any order."""
    contexts.disabled.set(tuple(other for other in contexts.disabled.get() if other is not block))


@torch.compiler.disable
def streams_of(hidden: Tensor) -> Tensor:
    """A copy of the streams behind a hidden state, as ``[*tokens, n, C]``. Call it during the forward pass."""
    if not isinstance(hidden, Tensor):
        raise MHCError(f"streams_of takes a hidden state, not a {type(hidden).__name__}. Pass the tensor in it.")
    with modes.only(None):
        state = following.streams_behind(hidden, contexts.current())
        if state is None:
            raise MHCError(
                "This tensor has no streams. They exist from a chain's first add on, behind the hidden state that "
                "goes from block to block, while the model's forward pass runs."
            )
        return state.streams.clone()


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise MHCError(
            f"{function} takes an nn.Module, not {type(model).__name__}. Pass the module that has the mixers."
        )
