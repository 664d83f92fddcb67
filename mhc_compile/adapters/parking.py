"""Mixers that wait while those of another adapter run. They stay parameters of their module, under other names."""

import copy

from torch import nn

from mhc_compile.model import attach, mixers
from mhc_compile.model.plan import Plan, plan_of

PREFIX = "mhc_parked_"
_PLANS = "_mhc_parked"  # on a module: its waiting plans, by owner


def owners(model: nn.Module) -> set[str]:
    return {owner for module in model.modules() for owner in vars(module).get(_PLANS, ())}


def parked(model: nn.Module, owner: str) -> dict[nn.Module, tuple[Plan, dict[str, nn.Parameter]]]:
    plans = {module: vars(module)[_PLANS][owner] for module in model.modules() if owner in vars(module).get(_PLANS, ())}
    return {
        module: (plan, {name: getattr(module, f"{PREFIX}{owner}_{name}") for name in mixers.names(plan)})
        for module, plan in plans.items()
    }


def park(model: nn.Module, owner: str) -> None:
    """Leave the model plain, with its mixers waiting under ``owner``."""
    for module in model.modules():
        if (plan := plan_of(module)) is not None:
            _put(module, owner, plan, {name: getattr(module, name) for name in mixers.names(plan)})
        attach.clear(module)


def duplicate(model: nn.Module, source: str, owner: str) -> None:
    for module, (plan, parameters) in parked(model, source).items():
        _put(module, owner, plan, copy.deepcopy(parameters))


def _put(module: nn.Module, owner: str, plan: Plan, parameters: dict[str, nn.Parameter]) -> None:
    vars(module)[_PLANS] = {**vars(module).get(_PLANS, {}), owner: plan}
    for name, parameter in parameters.items():
        module.register_parameter(f"{PREFIX}{owner}_{name}", parameter)


def unpark(model: nn.Module, owner: str) -> None:
    for module in model.modules():
        attach.clear(module)
    for module, (plan, parameters) in parked(model, owner).items():
        attach.set_plan(module, plan, "meta")
        for name, parameter in parameters.items():
            module.register_parameter(name, parameter)
    discard(model, owner)


def discard(model: nn.Module, owner: str) -> list[nn.Parameter]:
    """Forget an owner's waiting mixers, and return them."""
    waiting = parked(model, owner)
    for module, (_, parameters) in waiting.items():
        for name in parameters:
            delattr(module, f"{PREFIX}{owner}_{name}")
        if others := {name: plan for name, plan in vars(module).pop(_PLANS).items() if name != owner}:
            vars(module)[_PLANS] = others
    return [parameter for _, parameters in waiting.values() for parameter in parameters.values()]
