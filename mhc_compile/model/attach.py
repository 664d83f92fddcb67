"""Putting plans and mixers on modules, and taking them off again."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from mhc_compile.compat import modules
from mhc_compile.model import bound, branches, encoding, mixers
from mhc_compile.model.plan import COVERED, FORMAT_KEY, PLAN_KEY, PLANNED_AS, Plan, plan_of
from mhc_compile.pickling import stable

_RESET = "reset_parameters"
WATCHED = "_mhc_watched"  # on a model whose optimizers are watched


def set_plan(module: nn.Module, plan: Plan, device: torch.device | str) -> list[nn.Parameter]:
    """Give a module a plan, or a longer one. Returns the parameters that this adds."""
    if plan_of(module) is None:
        module.register_state_dict_post_hook(store_plan)
    if plan.slots and (hasattr(type(module), _RESET) or next(module.parameters(recurse=False), None) is None):
        vars(module).setdefault(_RESET, bound.Bound(_reset_parameters, module))
    known = set(mixers.own_names(module))
    vars(module).update({PLAN_KEY: plan, FORMAT_KEY: encoding.FORMAT})
    added = []
    with torch.inference_mode(False):  # the first call may be an evaluation
        for name, value in mixers.fresh_state(module, device).items():
            if name not in known:
                module.register_parameter(name, parameter := nn.Parameter(value))
                added.append(parameter)
    return added


@stable("reset_parameters")
def _reset_parameters(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Frameworks that build on the meta device call it on each module that has parameters of its own."""
    result = getattr(type(module), _RESET)(module, *args, **kwargs) if hasattr(type(module), _RESET) else None
    for name, value in mixers.fresh_state(module, "cpu").items():
        mixers.assign(getattr(module, name), value)
    return result


def make_root(model: nn.Module) -> None:
    plan = plan_of(model) or Plan(next(iter(mixers.plans(model).values())).architecture)
    if not plan.root:
        set_plan(model, replace(plan, root=True), "cpu")


def cover(model: nn.Module) -> None:
    """A loaded plan is final, whatever this release's detector finds. Only a block like the planned ones that has
    no plan itself can never have run, as under LayerDrop, and may still get one."""
    blocks = {type(module) for module, plan in mixers.plans(model).items() if plan.holds_adds}
    unseen = {
        item
        for module in model.modules()
        if type(module) in blocks and not plan_of(module)
        for item in module.modules()
    }
    for module in model.modules():
        if module not in unseen or plan_of(module):
            vars(module)[COVERED] = True


@stable("keep_unfused")
def keep_unfused(module: nn.Module, args: Any) -> None:
    """A forward hook that does nothing. Any hook switches off a fused inference path that would hide the adds."""


def clear(module: nn.Module) -> None:
    """Take a module's own plan and mixers off it."""
    for name in mixers.own_names(module):
        delattr(module, name)
    for name in (PLAN_KEY, FORMAT_KEY, COVERED, PLANNED_AS, WATCHED):
        vars(module).pop(name, None)
    bound.remove(module, _reset_parameters)
    modules.remove_hooks(module, store_plan, keep_unfused)


@stable("store_plan")
def store_plan(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """With one stream the model is the plain one, and so is its checkpoint."""
    if (plan := plan_of(module)) is None or plan.architecture.streams == 1:
        return
    below = module.named_modules() if plan.root else ()
    members = [modules.plain_path(path) for path, item in below if mixers.own_names(item)]
    entries = encoding.encode(branches.renumbered(module, plan), members)
    device = next((item.device for item in module.parameters() if not item.is_meta), None)
    entries = {key: value.to(device) for key, value in entries.items()}
    encoding.sources[entries[PLAN_KEY]] = weakref.ref(module)
    state.update({prefix + key: value for key, value in entries.items()})
