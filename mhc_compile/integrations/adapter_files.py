"""An adapter's mixers as entries of its weights file. ``base`` is the model that the adapters were put in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.adapters import owners, parking
from mhc_compile.checkpoint import parts, restoring
from mhc_compile.checkpoint.parts import Part, Parts
from mhc_compile.model import encoding
from mhc_compile.model.plan import Plan


def entries(base: nn.Module, name: str, prefix: str, gathered: Mapping[str, Any]) -> dict[str, Tensor]:
    """What an adapter's file needs so that it gives this function on any copy of the base model.

    ``gathered`` is the state dict that a distributed run made, with whole tensors.
    """
    if (owner := owners.chosen(base, [name])) is None:
        return {}
    found = _parts(base, owner)
    top = found.setdefault(base, Part(""))
    top.plan = replace(top.plan or Plan(next(iter(parts.planned(found).values())).architecture), root=True)
    members = sorted(part.path for part in found.values() if part.values)
    result = {}
    for module, plan in parts.planned(found).items():
        path = parts.join(prefix, found[module].path)
        for key, value in found[module].values.items():
            stored = key if owner == owners.current(base) else f"{parking.PREFIX}{owner}_{key}"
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
    parts.require_root(base, found)
    return found


def give(base: nn.Module, name: str, found: Parts) -> None:
    """Make checked parts an adapter's mixers. Call it inside ``switches.following``."""
    known = owners.of(base)
    if name in vars(base).get(owners.UNLOADED, ()):
        vars(base)[owners.UNLOADED] -= {name}
    if name in known or (found and not (owners.BASE in known and _same(found, _parts(base, owners.BASE)))):
        owners.switch(base, name)
        restoring.restore(base, found)
        vars(base)[owners.OWNER] = name


def _parts(base: nn.Module, owner: str) -> Parts:
    if owner == owners.current(base):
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
