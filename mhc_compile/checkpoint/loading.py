"""Attaching a checkpoint's plan and mixers to a model, and loading it. Everything is checked before any change."""

import inspect
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from mhc_compile import wrappers
from mhc_compile.checkpoint import files, saving
from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, mixers, optimizers
from mhc_compile.model.plan import COVERED, FORMAT_KEY, OUTSIDE, PLAN_KEY, Plan, decode, plan_of

Model = TypeVar("Model", bound=nn.Module)


def load(model: Model, checkpoint: Mapping[str, Any] | str | os.PathLike[str]) -> Model:
    """Load a state dict, a file or a ``save_pretrained`` folder, with or without mixers, or mixers alone."""
    inner = saving.require_module(model, "load")
    state, metadata = files.read(checkpoint)
    own = inner.state_dict(keep_vars=True)
    state = _plain_keys(state, own)
    is_folder = not isinstance(checkpoint, Mapping) and Path(checkpoint, "config.json").is_file()
    if is_folder and hasattr(inner, "from_pretrained") and _base_mismatch(state, own):
        # transformers may rename and split weights as it saves, and only it knows the way back.
        state = _plain_keys(type(inner).from_pretrained(checkpoint).state_dict(), own)  # type: ignore[attr-defined]
    if mismatch := _base_mismatch(state, own):
        _refuse(mismatch)
    if any(isinstance(value, Tensor) and value.is_meta for value in own.values()):
        raise MHCError(
            "The model is on the meta device, so it could hold nothing. Call model.to_empty(device=...) first."
        )
    restore(inner, state, metadata)
    return model


def restore(model: nn.Module, state: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Check the checkpoint's mHC part against the model, attach what is missing, and copy ``state`` in."""
    # A wrapper and the module inside it share a plain path, and the inner one comes later.
    by_path = {modules.plain_path(path): item for path, item in model.named_modules(remove_duplicate=False)}
    plans = _plans(state, by_path)
    owned = {by_path[path]: (path, plan) for path, plan in plans.items()}
    existing = {path: plan for path, item in by_path.items() if (plan := plan_of(item)) is not None}
    for path in dict.fromkeys([*plans, *existing]) if plans and existing else ():
        _, stored = owned.get(by_path[path]) or (path, Plan(existing[path].architecture))
        attach.require_same_plan(stored, existing.get(path), path)
    mixed = any(map(mixers.is_key, state))
    if mixed:
        _check_mixers(state, plans or existing)
    if saving.BASE_KEY in metadata:
        ours = saving.describe_base(model, {owner: plan for owner, (_, plan) in owned.items()})
        _check_base(ours, json.loads(metadata[saving.BASE_KEY]))

    if plans and not existing:
        _attach(model, owned, state)
    values = (
        dict(state) if mixed else {**state, **{modules.plain_path(k): v for k, v in attach.fresh_mixers(model).items()}}
    )
    keys = {key: modules.plain_path(key) for key in model.state_dict(keep_vars=True)}
    model.load_state_dict({key: values[plain] for key, plain in keys.items() if plain in values}, strict=False)


def _refuse(cause: str) -> NoReturn:
    raise MHCError(f"The checkpoint is of another architecture: {cause}. Build the model that it was saved from.")


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _plain_keys(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The keys without what ``torch.compile`` and DDP put in them."""
    if (
        not state
        or not any(isinstance(value, Tensor) for value in state.values())
        or any(type(key) is not str for key in state)
    ):
        raise MHCError(
            f"The checkpoint is not a state dict: its entries are [{_some(map(str, state))}]. Pass the model's part."
        )
    plain = {modules.plain_path(key): value for key, value in state.items()}
    if all(key.startswith("module.") for key in plain) and not all(key.startswith(("module.", "mhc")) for key in own):
        return {key.removeprefix("module."): value for key, value in plain.items()}
    return plain


def _base_mismatch(state: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """How the checkpoint's other tensors differ from the model's. It may have none, and one name of tied ones."""
    theirs = {key: value for key, value in state.items() if not mixers.is_key(key)}
    ours = {modules.plain_path(key): value for key, value in own.items() if not mixers.is_key(key)}
    if not theirs:
        return None
    if unknown := theirs.keys() - ours.keys():
        return f"the model has no {_some(unknown)}"
    given = {id(ours[key]) for key in theirs}
    if missing := [key for key, value in ours.items() if id(value) not in given]:
        return f"it lacks {_some(missing)}"
    for key, value in theirs.items():
        if isinstance(ours[key], Tensor) and getattr(value, "shape", None) != ours[key].shape:
            return (
                f"{key} has shape {tuple(getattr(value, 'shape', ()))} there and {tuple(ours[key].shape)} in the model"
            )
    return None


def _plans(state: Mapping[str, Any], by_path: Mapping[str, nn.Module]) -> dict[str, Plan]:
    plans = {}
    for path in dict.fromkeys(
        key.rpartition(".")[0] for key in state if key.rpartition(".")[2] in (PLAN_KEY, FORMAT_KEY)
    ):
        prefix = f"{path}." if path else ""
        plans[path] = plan = decode(state.get(prefix + FORMAT_KEY), state.get(prefix + PLAN_KEY), path)
        if path not in by_path:
            _refuse(f"it has mHC sites in {path}, and the model has no such module")
        owner = by_path[path]
        branches = {slot.branch for slot in plan.slots if slot.branch and slot.branch != OUTSIDE}
        absent = [branch for branch in branches if modules.child(owner, branch) is None]
        absent += [name for name in plan.methods if not inspect.isfunction(getattr(type(owner), name, None))]
        if absent:
            _refuse(f"its mHC sites need {_some(prefix + name for name in absent)}, which the model lacks")
    return plans


def _check_mixers(state: Mapping[str, Any], plans: Mapping[str, Plan]) -> None:
    expected = {
        f"{path}.{name}_{part}".lstrip("."): shape
        for path, plan in plans.items()
        for name, _, width in plan.mixers
        for part, shape in zip(mixers.PARTS, mixers.shapes(plan.architecture.rule, width), strict=True)
    }
    stray = [
        key for key in state if mixers.is_key(key) and key not in expected and not key.endswith((PLAN_KEY, FORMAT_KEY))
    ]
    if stray:
        raise MHCError(
            f"The checkpoint has the mixers {_some(stray)} but not their plan ({PLAN_KEY} and {FORMAT_KEY}). Save "
            "the whole state_dict(), or mhc_compile.prepare the model before loading."
        )
    if missing := expected.keys() - state.keys():
        raise MHCError(f"The checkpoint is incomplete: it lacks the mixers {_some(missing)}.")
    for key, shape in expected.items():
        if tuple(getattr(state[key], "shape", ())) != shape:
            _refuse(f"{key} has shape {tuple(getattr(state[key], 'shape', ()))}, not {shape}")


def _check_base(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Mixers saved alone say what blocks they came from. Adapters may differ, so only shared names count."""
    if ours.keys() != theirs.keys():
        _refuse(f"only one of the two has {_some(ours.keys() ^ theirs.keys())}")
    for path, shapes in theirs.items():
        for name in shapes.keys() & ours[path].keys():
            if shapes[name] != ours[path][name]:
                _refuse(
                    f"{path}.{name} had shape {tuple(shapes[name])}, and has {tuple(ours[path][name])} in the model"
                )


def _attach(model: nn.Module, plans: Mapping[nn.Module, tuple[str, Plan]], state: Mapping[str, Any]) -> None:
    added = []
    for module, (path, plan) in plans.items():
        like = next(
            (item for owner in (module, model) for item in owner.parameters() if not item.is_meta), torch.empty(0)
        )
        added += [(module, parameter) for parameter in attach.set_plan(module, plan, like.device)]
        for name in mixers.own_names(module):  # mixers that were cast with their model stay so
            if state[f"{path}.{name}".lstrip(".")].dtype == like.dtype:
                getattr(module, name).data = getattr(module, name).data.to(like.dtype)
    if not any(plan.root for _, plan in plans.values()) and any(plan.holds_adds for _, plan in plans.values()):
        first = next(iter(plans.values()))[1]
        attach.set_plan(model, replace(plan_of(model) or Plan(first.architecture), root=True), "cpu")
    wrappers.wrap(model)
    _cover(model)
    optimizers.join(model, added, optimizers.live())


def _cover(model: nn.Module) -> None:
    """A loaded plan is final, whatever this release's detector finds. Only a block like the planned ones that has
    no plan itself can never have run, as under LayerDrop, and may still get one."""
    blocks = {type(module) for module in model.modules() if (plan := plan_of(module)) and plan.holds_adds}
    unseen = {
        item
        for module in model.modules()
        if type(module) in blocks and not plan_of(module)
        for item in module.modules()
    }
    for module in model.modules():
        if module not in unseen or plan_of(module):
            vars(module)[COVERED] = True
