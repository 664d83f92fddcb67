"""Which adapter a model's mixers belong to. One owner's are attached, and the others' are parked.

``base`` is always the model that the adapters were put in.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.checkpoint import parts, restoring
from mhc_compile.checkpoint.parts import Part, Parts
from mhc_compile.compat.distributed import holds_dtensors
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, encoding, mixers, parking, wrappers
from mhc_compile.model.parking import BASE, OWNER
from mhc_compile.model.plan import PLAN_KEY, Plan
from mhc_compile.optim import optimizers, registry

_OFF = "_mhc_adapter_off"  # the attached mixers are inactive because their adapter is disabled


def claim(base: nn.Module, active: Sequence[str]) -> None:
    """Before adapters change: mixers that came since the last change belong to the adapter that was active."""
    if parts.has_mixers(base):
        vars(base).setdefault(OWNER, active[0] if active else BASE)
    else:
        vars(base).pop(OWNER, None)


def current(base: nn.Module) -> str | None:
    return vars(base).get(OWNER)


def owners(base: nn.Module) -> set[str]:
    return parking.owners(base) | ({vars(base)[OWNER]} if OWNER in vars(base) else set())


def owner_for(base: nn.Module, names: Collection[str]) -> str | None:
    """Whose mixers run with these adapters."""
    known = owners(base)
    if len(found := known.intersection(names)) > 1:
        raise MHCError(
            f"The adapters {parts.some(found)} each have their own mHC mixers, and a model can run only one set. "
            "Use one of them at a time."
        )
    return next(iter(found), BASE if BASE in known else None)


def follow(base: nn.Module, active: Sequence[str], enabled: bool) -> None:
    """Run the mixers that these adapters call for."""
    owner = owner_for(base, active)
    _switch(base, BASE if not enabled and BASE in owners(base) else owner)
    _set_off(base, not enabled and current(base) not in (None, BASE))


def keep_only(base: nn.Module, names: Collection[str], merged: Collection[str]) -> None:
    """Drop the mixers of adapters that are gone. Those of one that was merged stay, as the base model's."""
    gone = owners(base) - {BASE, *names}
    if heir := owner_for(base, gone.intersection(merged)):
        _switch(base, heir)
        _set_off(base, False)
        vars(base)[OWNER], gone = BASE, {*gone, BASE}
        _take_root(base)
    elif current(base) in gone:
        _switch(base, None)
    if removed := [parameter for owner in gone for parameter in parking.discard(base, owner)]:
        optimizers.leave(removed, optimizers.live())


def entries(base: nn.Module, name: str, prefix: str, gathered: Mapping[str, Any]) -> dict[str, Tensor]:
    """What an adapter's file needs so that it gives this function on any copy of the base model.

    ``gathered`` is the state dict that a distributed run made, with whole tensors.
    """
    if (owner := owner_for(base, [name])) is None:
        return {}
    found = _parts(base, owner)
    top = found.setdefault(base, Part(""))
    top.plan = replace(top.plan or Plan(next(iter(parts.planned(found).values())).architecture), root=True)
    members = sorted(part.path for part in found.values() if part.values)
    result = {}
    for module, plan in parts.planned(found).items():
        path = parts.join(prefix, found[module].path)
        for key, value in found[module].values.items():
            stored = key if owner == current(base) else f"{parking.PREFIX}{owner}_{key}"
            result[parts.join(path, key)] = gathered.get(parts.join(path, stored), value).detach()
        for key, value in encoding.encode(plan, members if module is base else ()).items():
            result[parts.join(path, key)] = value
    return result


def checked(base: nn.Module, state: Mapping[str, Any]) -> Parts:
    """The entries of an adapter's file. Their keys start with the path of the base model in PEFT's wrappers."""
    paths, stored = parts.by_path(base), parts.entries(state)
    holders = [key for key in stored if not parts.is_plan_entry(key)]

    def fit(prefix: str) -> int:
        return sum(key.startswith(prefix) and parts.owner_path(key[len(prefix) :]) in paths for key in holders)

    prefix = max(("base_model.model.", "base_model.", ""), key=fit)
    inside = {
        key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix) or key in holders
    }
    found = parts.gather(base, inside)
    parts.require_whole(base, found)
    return found


def give(base: nn.Module, name: str, found: Parts) -> None:
    """Make checked parts an adapter's mixers. The caller then calls ``follow``."""
    known = owners(base)
    if name not in known and (not found or (BASE in known and _same(found, _parts(base, BASE)))):
        return
    _switch(base, name)
    _set_off(base, False)
    restoring.restore(base, found)
    vars(base)[OWNER] = name


def set_trainable(base: nn.Module, trainable: bool) -> None:
    for _, parameter in mixers.named_parameters(base):
        parameter.requires_grad_(trainable)


def _parts(base: nn.Module, owner: str) -> Parts:
    if owner == current(base):
        return parts.attached(base)
    paths = {module: path for path, module in reversed(parts.by_path(base).items())}
    return {
        module: Part(paths[module], plan, {**values}) for module, (plan, values) in parking.parked(base, owner).items()
    }


def _same(stored: Parts, own: Parts) -> bool:
    def sites(found: Parts) -> dict[nn.Module, Plan]:
        return {module: replace(plan, root=False) for module, plan in parts.planned(found).items() if plan.slots}

    return sites(stored) == sites(own) and all(
        torch.equal(value.to(own[module].values[name]), own[module].values[name])
        for module, part in stored.items()
        for name, value in part.values.items()
    )


def _switch(base: nn.Module, owner: str | None) -> None:
    previous = current(base)
    if owner == previous:
        return
    if (previous is not None or owner in owners(base)) and holds_dtensors(base):
        raise MHCError("A sharded model cannot change to another adapter's mHC mixers. Choose the adapter first.")
    if previous is not None:
        _set_off(base, False)
        if previous != BASE:
            set_trainable(base, False)
        _take_root(base)
        parking.park(base, vars(base).pop(OWNER))
        wrappers.unwrap(base)
    if owner is not None and owner in parking.owners(base):
        for module in base.modules():
            attach.clear(module)
        parking.unpark(base, owner)
        vars(base)[OWNER] = owner
        wrappers.wrap(base)
        restoring.cover(base)


def _take_root(base: nn.Module) -> None:
    """Make the base model whole by itself. What was prepared around it, such as PEFT's wrapper, becomes plain."""
    restoring.make_root(base)
    inside = set(base.modules())
    for outer in [model for model in registry.models if model is not base and base in model.modules()]:
        outside = [module for module in outer.modules() if module not in inside]
        if not any(map(mixers.own_names, outside)):
            for module in outside:
                attach.clear(module)
            wrappers.unwrap(outer)
    wrappers.wrap(base)


def _set_off(base: nn.Module, off: bool) -> None:
    if off != vars(base).pop(_OFF, False):
        for module, plan in parts.plans(base).items():
            vars(module)[PLAN_KEY] = replace(plan, active=not off)
    if off:
        vars(base)[_OFF] = True
