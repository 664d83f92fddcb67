"""Putting plans and mixers on modules, and taking them off again."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from mhc_compile.compat import modules
from mhc_compile.compat.distributed import claim_unwrapped
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers
from mhc_compile.model.plan import COVERED, FORMAT, FORMAT_KEY, PLAN_KEY, Plan, decode, encode, plan_of


def set_plan(module: nn.Module, plan: Plan, device: torch.device | str) -> list[nn.Parameter]:
    """Give a module a plan, or a longer one. Returns the parameters that this adds."""
    if plan_of(module) is None:
        module.register_state_dict_post_hook(_store_plan)
        module.register_load_state_dict_pre_hook(_check_plans)
    known = set(mixers.own_names(module))
    vars(module).update({PLAN_KEY: plan, FORMAT_KEY: FORMAT})
    added = []
    with torch.inference_mode(False):  # the first call may be an evaluation
        for name, value in mixers.fresh_state(module, device).items():
            if name not in known:
                module.register_parameter(name, parameter := nn.Parameter(value))
                added.append(parameter)
    return added


def keep_unfused(module: nn.Module, args: Any) -> None:
    """A forward hook that does nothing. Any hook switches off a fused inference path that would hide the adds."""


def clear(module: nn.Module) -> None:
    """Take a module's own plan and mixers off it."""
    for name in mixers.own_names(module):
        delattr(module, name)
    for name in (PLAN_KEY, FORMAT_KEY, COVERED):
        vars(module).pop(name, None)
    modules.remove_hooks(module, _store_plan, _check_plans, keep_unfused)


def stored_plan(module: nn.Module) -> Plan | None:
    """The plan as checkpoints have it. With one stream the model is the plain one, and so is its checkpoint."""
    plan = plan_of(module)
    return plan if plan is not None and plan.architecture.streams > 1 else None


def _store_plan(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if (plan := stored_plan(module)) is not None:
        state.update({prefix + key: value for key, value in encode(plan).items()})


def _check_plans(module: nn.Module, state: dict[str, Any], prefix: str, *reports: Any) -> None:
    """Before ``load_state_dict`` copies anything: refuse other plans, and give a plain checkpoint fresh mixers."""
    state.update(claim_unwrapped(prefix, (PLAN_KEY, FORMAT_KEY), unexpected=reports[3]))
    below = {prefix + modules.plain_path(f"{path}.").lstrip("."): item for path, item in module.named_modules()}
    plain = {modules.plain_path(key): key for key in state}
    for path, item in below.items():
        if (key := plain.get(modules.plain_path(path + PLAN_KEY))) is not None:
            stored = decode(state.get(key.removesuffix(PLAN_KEY) + FORMAT_KEY), state[key], path[:-1])
            require_same_plan(stored, stored_plan(item), path[:-1])
    for key in (PLAN_KEY, FORMAT_KEY):
        state.pop(prefix + key, None)
    if _is_whole_plain_checkpoint(module, plain, prefix):
        state.update({prefix + key: value for key, value in fresh_mixers(module).items()})


def _is_whole_plain_checkpoint(module: nn.Module, keys: Mapping[str, str], prefix: str) -> bool:
    plan = plan_of(module)
    if plan is None or not plan.root:
        return False
    added = {modules.plain_path(prefix + name) for name, _ in mixers.named_parameters(module)}
    base = {modules.plain_path(prefix + name) for name, _ in module.named_parameters()} - added
    return added.isdisjoint(keys) and base.issubset(keys)


def fresh_mixers(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in mixers.fresh_state(module, "cpu").items()
    }


def require_same_plan(stored: Plan, existing: Plan | None, path: str) -> None:
    """Raise unless a checkpoint's plan for a module describes the function that the module has."""
    if existing is not None and stored.architecture != existing.architecture:
        theirs, ours = asdict(stored.architecture), asdict(existing.architecture)
        name = next(name for name in ours if ours[name] != theirs[name])
        difference = f"has {name}={theirs[name]!r} where the model has {name}={ours[name]!r}"
    elif stored.slots != (existing.slots if existing else ()):
        difference = f"has other mHC sites in '{path or 'the root module'}' than the model has"
    else:
        return
    raise MHCError(
        f"The checkpoint is of another architecture: it {difference}. To take the checkpoint's, call "
        "mhc_compile.load on a model without mixers (mhc_compile.remove makes one)."
    )
