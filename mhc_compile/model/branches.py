"""The modules that a plan's slots name as their branches, as the owner has them now.

A slot names a child by its path. Deleting or inserting a layer renumbers the later ones, so each branch also remembers
the path that it was planned under, and its mixers follow it.
"""

import re
from dataclasses import replace

from torch import nn

from mhc_compile.compat import modules
from mhc_compile.model.plan import PLANNED_AS, REMOVED, Plan

UNCALLED = (nn.ModuleList, nn.ModuleDict)  # as a branch, such a container stands for each of its entries
CONTAINERS = (*UNCALLED, nn.Sequential)
_NUMBER = re.compile(r"(?<=\.)\d+\b|^\d+\b")

Branches = dict[nn.Module, tuple[str, ...]]  # each with the paths that slots name it by


def of(owner: nn.Module, plan: Plan) -> Branches:
    found: Branches = {}
    for path, module in by_path(owner, plan).items():
        for item in map(modules.unwrap, modules.children(module)) if isinstance(module, UNCALLED) else [module]:
            if item is not None:
                found[item] = (*found.get(item, ()), path)
    return found


def by_path(owner: nn.Module, plan: Plan) -> dict[str, nn.Module | None]:
    found = {path: modules.child(owner, path) for path in plan.branches}
    if all([_planned_path(found[path], plan) == path for path in plan.numbered_branches]):
        return found
    moved: dict[str, nn.Module] = {}
    for name, module in _numbered_children(owner, plan).items():
        planned = next(filter(None, (_planned_path(item, plan) for item in module.modules())), None)
        if planned is not None and _NUMBER.sub("", planned) == _NUMBER.sub("", name):
            moved[planned] = module if name == planned else moved.get(planned, module)
    displaced = {module for path, module in moved.items() if found[path] is not module}
    return {path: moved.get(path, None if module in displaced else module) for path, module in found.items()}


def remember_paths(owner: nn.Module, plan: Plan) -> None:
    found = by_path(owner, plan)
    for path in plan.numbered_branches:
        if (module := found[path]) is not None and _planned_path(module, plan) is None:
            vars(module)[PLANNED_AS] = plan.numbered_branches, path


def renumbered(owner: nn.Module, plan: Plan) -> Plan:
    """The plan with the paths that its branches have now, which is what a newly built model would call them."""
    found = by_path(owner, plan)
    moved = [path for path, module in found.items() if module is None or module is not modules.child(owner, path)]
    if not moved:
        return plan
    names = {module: name for name, module in _numbered_children(owner, plan).items()}
    paths: dict[str | None, str] = {path: names.get(found[path], REMOVED) for path in moved}  # type: ignore[arg-type]
    slots = (replace(slot, branch=paths.get(slot.branch, slot.branch)) for slot in plan.slots)
    return replace(plan, slots=tuple(slots))


def _planned_path(module: nn.Module | None, plan: Plan) -> str | None:
    among, path = getattr(module, "__dict__", {}).get(PLANNED_AS, (None, None))
    return path if among is plan.numbered_branches or among == plan.numbered_branches else None


def _numbered_children(owner: nn.Module, plan: Plan) -> dict[str, nn.Module]:
    """The modules whose paths differ from a branch's in their numbers at most."""
    forms = {_NUMBER.sub("", path) for path in plan.numbered_branches}
    paths = (modules.plain_path(name) for name, _ in owner.named_modules(remove_duplicate=False))
    found = {path: modules.child(owner, path) for path in paths if _NUMBER.sub("", path) in forms}
    return {path: module for path, module in found.items() if module is not None}
