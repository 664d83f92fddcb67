"""A checkpoint's mHC entries, sorted by the module that they belong to and checked. Nothing here changes a model."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mhc_compile.compat import modules, tensors
from mhc_compile.compat.distributed import is_dtensor
from mhc_compile.errors import MHCError
from mhc_compile.model import encoding, mixers
from mhc_compile.model.plan import FORMAT_KEY, PLAN_KEY, Plan, plan_of


@dataclass
class Part:
    path: str
    plan: Plan | None = None
    values: dict[str, Tensor] = field(default_factory=dict)  # by the parameter's name
    members: list[str] = field(default_factory=list)  # of a root: the paths below it that had mixers


Parts = dict[nn.Module, Part]
SLACK = 2**20  # values that any model's mixers may have without storing them


def is_entry(key: object) -> bool:
    return isinstance(key, str) and "mhc" in key and mixers.is_key(key)


def is_plan_entry(key: str) -> bool:
    return key.rpartition(".")[2] in (PLAN_KEY, FORMAT_KEY)


def entries(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if is_entry(key)}


def without_entries(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not is_entry(key)}


def join(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")


def owner_path(key: str) -> str:
    return modules.plain_path(key.rpartition(".")[0])


def by_path(model: nn.Module) -> dict[str, nn.Module]:
    """A wrapper and the module inside it share a plain path, and the inner one comes later."""
    return {modules.plain_path(path): item for path, item in model.named_modules(remove_duplicate=False)}


def planned(parts: Parts) -> dict[nn.Module, Plan]:
    return {module: part.plan for module, part in parts.items() if part.plan is not None}


def some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def refuse(cause: str) -> NoReturn:
    raise MHCError(f"The checkpoint is of another architecture: {cause}. Build the model that it was saved from.")


def within(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of the modules that the model has, for loaders that may take a part of a checkpoint."""
    paths = by_path(model)
    return {key: value for key, value in entries(state).items() if owner_path(key) in paths}


def gather(model: nn.Module, state: Mapping[str, Any]) -> Parts:
    """A shared module's entries may lie under any of its paths."""
    paths, groups = by_path(model), dict[str, dict[str, Any]]()
    for key, value in entries(state).items():
        groups.setdefault(owner_path(key), {})[key.rpartition(".")[2]] = value
    parts: Parts = {}
    for path, group in groups.items():
        if path not in paths:
            refuse(f"it has mHC sites in {path}, and the model has no such module")
        part = parts.setdefault(paths[path], Part(path))
        if PLAN_KEY in group or FORMAT_KEY in group:
            plan, part.members = encoding.decode(group.pop(FORMAT_KEY, None), group.pop(PLAN_KEY, None), path)
            if part.plan not in (None, plan):
                refuse(f"its {path} and {part.path} have different mHC sites, and are one module in the model")
            _require_code(paths[path], path, plan)
            part.plan = plan
        part.values.update(group)
    return parts


def _require_code(module: nn.Module, path: str, plan: Plan) -> None:
    absent = [branch for branch in plan.branches if not isinstance(modules.child(module, branch), nn.Module)]
    absent += [name for name in plan.methods if not inspect.isfunction(getattr(type(module), name, None))]
    if absent:
        refuse(f"its mHC sites need {some(join(path, name) for name in absent)}, which the model lacks")


def require_whole(model: nn.Module, parts: Parts) -> None:
    """Raise unless each plan comes with its mixers, each mixer with its plan, and no module has lost both."""
    expected = {
        join(part.path, f"{name}_{kind}"): shape
        for part in parts.values()
        if part.plan is not None
        for name, _, width in part.plan.mixers
        for kind, shape in mixers.parts(part.plan.architecture.rule, width).items()
    }
    given = {join(part.path, name): value for part in parts.values() for name, value in part.values.items()}
    shards = "If it is one shard of several, give their folder to mhc_compile.load."
    if stray := given.keys() - expected.keys():
        raise MHCError(
            f"The checkpoint has the mixers {some(stray)} but not their plan ({PLAN_KEY} and {FORMAT_KEY}). Save "
            f"the whole state_dict(), or mhc_compile.prepare the model before loading. {shards}"
        )
    if missing := (expected.keys() - given.keys()) or [f"of {path}" for path in _lost(model, parts)]:
        raise MHCError(f"The checkpoint is incomplete: it lacks the mixers {some(missing)}. {shards}")
    for key, value in given.items():
        if not (isinstance(value, Tensor) and value.is_floating_point() and has_data(value)):
            raise MHCError(f"The checkpoint's {key} is not a dense tensor of floats with data. Use another copy.")
        if tuple(value.shape) != expected[key]:
            refuse(f"{key} has shape {tuple(value.shape)}, not {expected[key]}")
    # A view of a few bytes can have any shape. Mixers may be tied, so the model's own size is allowed on top.
    views = [value for value in given.values() if not is_dtensor(value)]
    stored = {tensors.storage_id(view): view.untyped_storage().nbytes() // view.element_size() for view in views}
    wanted = sum(view.numel() for view in views)
    if wanted > sum(stored.values()) + sum(item.numel() for item in model.parameters() if not is_lazy(item)) + SLACK:
        refuse(f"its mixers have {wanted} values, far more than it stores or the model has")


def has_data(value: Tensor) -> bool:
    return not value.is_meta and value.layout == torch.strided


def _lost(model: nn.Module, parts: Parts) -> list[str]:
    """The model's modules that had mixers when the checkpoint was saved, and have no entries in it."""
    paths, stored = by_path(model), planned(parts)
    absent = {path: module for path, module in paths.items() if module not in stored}
    listed = [join(part.path, member) for part in parts.values() for member in part.members]
    if lost := [path for path in listed if path in absent]:
        return lost
    # Format 1 lists no members, but a gap in a chain shows that a block like the others is missing.
    places = {(slot.chain, slot.position) for plan in stored.values() for slot in plan.slots}
    if listed or all(position == 0 or (chain, position - 1) in places for chain, position in places):
        return []
    blocks = {type(module) for module, plan in stored.items() if plan.holds_adds}
    return [path for path, module in absent.items() if type(module) in blocks]


def require_root(model: nn.Module, parts: Parts) -> None:
    """A part of a model is saved without the root's list of members. Then no block may lack what those beside it have.

    A block may also have been left out by the options, or never have run. Only a prepared model can vouch for that.
    """
    stored, existing = planned(parts), mixers.plans(model)
    chosen = any(plan.architecture.exclude or plan.architecture.include != ("*",) for plan in stored.values())
    for path, parent in () if chosen or any(plan.root for plan in stored.values()) else by_path(model).items():
        blocks = {type(item) for item in parent.children() if item in stored and stored[item].holds_adds}
        for name, item in parent.named_children():
            if type(item) in blocks and item not in stored and (item in existing or not existing):
                raise MHCError(
                    f"The checkpoint is incomplete: it lacks the mixers of {join(path, name)}, and the entry "
                    f"{PLAN_KEY} that lists them. If that block never had any, mhc_compile.prepare the model first."
                )


def require_same_architecture(parts: Parts, existing: Iterable[Plan]) -> None:
    """The options are the user's choice, so a checkpoint does not overrule them."""
    ours = [plan.architecture for plan in existing]
    for architecture in {plan.architecture for plan in planned(parts).values()} if ours else ():
        if architecture not in ours:
            theirs, own = asdict(architecture), asdict(ours[0])
            name = next(name for name in own if own[name] != theirs[name])
            raise MHCError(
                f"The checkpoint is of another architecture: it has {name}={theirs[name]!r} where the model has "
                f"{name}={own[name]!r}. To take the checkpoint's, load it into a model without mixers "
                "(mhc_compile.remove makes one)."
            )
        if (own_rule := ours[ours.index(architecture)].rule) != architecture.rule:
            raise MHCError(
                f"The model's mixers were made before the mixing {own_rule.mixing!r} was registered anew. Load the "
                "checkpoint into a model without mixers (mhc_compile.remove makes one)."
            )


def attached(model: nn.Module) -> Parts:
    """The model's own plans and mixers."""
    return {
        module: Part(path, plan, {name: getattr(module, name) for name in mixers.own_names(module)})
        for path, module in reversed(by_path(model).items())
        if (plan := plan_of(module)) is not None
    }
