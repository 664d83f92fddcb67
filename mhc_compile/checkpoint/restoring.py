"""Giving a model the plans and mixers of a checkpoint, in place of those that it has."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.adapters import switches
from mhc_compile.checkpoint import parts
from mhc_compile.checkpoint.parts import Parts
from mhc_compile.compat.distributed import is_dtensor
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, mixers, undo, wrappers
from mhc_compile.model.plan import Plan, plan_of
from mhc_compile.optim import optimizers

LOAD_FIRST = "Call mhc_compile.load(model, folder) first, before you shard or wrap the model."


def checked(model: nn.Module, state: Mapping[str, Any]) -> Parts:
    """The entries of a whole checkpoint, once it is certain that ``restore`` can take them."""
    found, existing = parts.gather(model, state), mixers.plans(model)
    if found and not parts.planned(found):  # the mixers of a model with the same plan
        for module, own in parts.attached(model).items():
            found.setdefault(module, parts.Part(own.path)).plan = own.plan
    check(model, found, existing)
    parts.require_root(model, found)
    return found


def check(model: nn.Module, found: Parts, replaced: Mapping[nn.Module, Plan]) -> None:
    parts.require_same_architecture(found, replaced.values())
    parts.require_whole(model, found)
    for module, plan in replaced.items() if found else ():
        stored = found[module].plan if module in found else None
        if layout(stored) != layout(plan) and any(map(is_dtensor, module.parameters(recurse=False))):
            raise MHCError(
                "The checkpoint has other mHC sites than the model, whose mixers are sharded and cannot change. "
                "Call mhc_compile.load on the model before you shard it."
            )


def restore(model: nn.Module, found: Parts, load_weights: Callable[[], object] = lambda: None) -> None:
    """Take a whole checkpoint's parts. A plain checkpoint has none, and fresh mixers give its function."""
    if any(plan.slots for plan in parts.planned(found).values()):
        with installing(model, found, mixers.plans(model)):
            load_weights()
    else:
        load_weights()
        reset(model)


def reset(model: nn.Module) -> None:
    for module in mixers.plans(model):
        for name, value in mixers.fresh_state(module, "cpu").items():
            _fill(module, name, value, _like(module, model))


@contextlib.contextmanager
def installing(model: nn.Module, found: Parts, replaced: Collection[nn.Module]) -> Iterator[None]:
    """Attach checked parts, around a block that loads the other weights. If that fails, the old plans come back.

    A module of ``replaced`` that has no part loses its plan.
    """
    old, before = mixers.plans(model), _parameters(model)
    with undo.on_failure(model):
        _set_plans(model, found, replaced)
        after = _parameters(model)
        added = {parameter: module for parameter, module in after.items() if parameter not in before}
        live = optimizers.live() if after.keys() != before.keys() else []
        if added:  # first, since an optimizer may refuse them
            optimizers.join(model, [(module, parameter) for parameter, module in added.items()], live)
        try:
            yield
        except BaseException:
            optimizers.leave(added, live)
            raise
    optimizers.leave(before.keys() - after.keys(), live)
    for module, part in found.items():
        for name, value in part.values.items():
            _fill(module, name, value, _like(module, model))
    if mixers.plans(model) != old:
        wrappers.wrap(model)
        for top in [module for module, plan in parts.planned(found).items() if plan.root] or [model]:
            attach.cover(top)
        switches.adopt(model, _parameters(model).keys() - before.keys() if added else ())


@contextlib.contextmanager
def changing_plans_only(found: Parts) -> Iterator[None]:
    """Around a loader that writes into the mixers where they are. Each stored plan must have the model's own mixers."""
    changes: Parts = {}
    for module, plan in parts.planned(found).items():
        own, part = plan_of(module), {module: parts.Part(found[module].path, plan)}
        parts.require_same_architecture(part, [own] if own else [])
        if layout(plan) != layout(own):
            raise MHCError(
                f"The checkpoint has other mHC sites in '{found[module].path}' than the model has. {LOAD_FIRST}"
            )
        changes.update(part)
    inner = {item for module in changes for item in module.modules() if item is not module}
    with contextlib.ExitStack() as stack:
        for top in changes.keys() - inner:
            stack.enter_context(installing(top, {item: changes[item] for item in top.modules() if item in changes}, ()))
        yield


def _set_plans(model: nn.Module, found: Parts, replaced: Collection[nn.Module]) -> None:
    old, before, stored = mixers.plans(model), _parameters(model), parts.planned(found)
    rooted = any(plan.root for plan in stored.values())
    active = all(plan.active for plan in old.values())
    for module in replaced:
        if module not in stored and old[module].root and not rooted:
            _set_plan(module, replace(old[module], slots=(), methods=()), "cpu")
        elif module not in stored:
            attach.clear(module)
    for module, plan in stored.items():
        if (own := old.get(module)) is not None:
            plan = replace(plan, root=plan.root or (own.root and not rooted), tuning=own.tuning, sealed=own.sealed)
        like = _like(module, model)
        _set_plan(module, replace(plan, active=active), like.device)
        for name, value in found[module].values.items():
            parameter = getattr(module, name)
            if parameter not in before and value.dtype == like.dtype:  # mixers that were cast with their model
                parameter.data = parameter.data.to(like.dtype)
    if not old and not rooted and any(plan.holds_adds for plan in stored.values()):
        attach.make_root(model)


def _parameters(model: nn.Module) -> dict[nn.Parameter, nn.Module]:
    return {getattr(module, name): module for module in model.modules() for name in mixers.own_names(module)}


def layout(plan: Plan | None) -> list[tuple[str, tuple[tuple[int, ...], ...]]]:
    return [(name, mixers.shapes(plan.architecture.rule, width)) for name, _, width in plan.mixers] if plan else []


def _like(module: nn.Module, model: nn.Module) -> Tensor:
    """A tensor where the module's mixers belong. It is on the meta device only if the whole model is."""
    real = (item for owner in (module, model) for item in owner.parameters() if not item.is_meta)
    return next(itertools.chain(real, model.parameters()), torch.empty(0, device="cpu"))


def _set_plan(module: nn.Module, plan: Plan, device: torch.device | str) -> None:
    """Parameters that fit the new plan stay the same objects, which optimizers and DDP hold."""
    own = plan_of(module)
    if own == plan:
        return
    if own is None or layout(own) == layout(plan):
        attach.set_plan(module, plan, device)
        return
    kept = {name: getattr(module, name) for name in mixers.own_names(module)}
    attach.clear(module)
    attach.set_plan(module, plan, device)
    for name in mixers.own_names(module):
        if name in kept and kept[name].shape == getattr(module, name).shape:
            module.register_parameter(name, kept[name])


def _fill(module: nn.Module, name: str, value: Any, like: Tensor) -> None:
    if (parameter := getattr(module, name)).is_meta:
        device = value.device if like.is_meta else like.device
        parameter = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
        module.register_parameter(name, parameter)
    mixers.assign(parameter, value)
