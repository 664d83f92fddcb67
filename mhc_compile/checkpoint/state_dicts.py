"""``load_state_dict`` where the model or the checkpoint has mixers. The checkpoint may be a part or a shard."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mhc_compile.checkpoint import parts, restoring, saving, undo
from mhc_compile.checkpoint.parts import Parts
from mhc_compile.compat import modules
from mhc_compile.compat.distributed import is_dtensor
from mhc_compile.errors import MHCError
from mhc_compile.model import encoding, mixers, parking
from mhc_compile.model.plan import FORMAT_KEY, PLAN_KEY, Plan, plan_of


def load(model: nn.Module, state: Mapping[str, Any], strict: bool, copy_in: Callable[[Mapping[str, Any]], Any]) -> Any:
    """``copy_in`` is torch's own load. It gets the weights first, so that its errors come before any new plan."""
    inner = saving.require_module(model, "load_state_dict")
    own = {key: value for key, value in model.state_dict(keep_vars=True).items() if not parts.is_plan_entry(key)}
    weights = parts.without_entries(state)
    if weights and own.keys().isdisjoint(weights):
        return copy_in(state)  # under other names no weight is loaded, and torch says so

    # torch.distributed.checkpoint puts a wrapper's prefix only on the keys that the model has as parameters.
    prefix = "" if inner is modules.unwrap(model) else "module."
    plain = {key: modules.plain_path(key).removeprefix(prefix) for key in (*own, *parts.entries(state))}
    entries = parts.within(inner, {plain[key]: value for key, value in parts.entries(state).items()})
    found = parts.gather(inner, _paired(entries))
    if parts.planned(found):
        _require_same_parked(own, state)
    paths, given = parts.by_path(inner), {id(own[key]) for key in own.keys() & weights.keys()}
    owners = {key: paths[parts.owner_path(plain[key])] for key in parts.entries(own)}

    def is_given(module: nn.Module) -> bool:
        """Whether the checkpoint has all of the module's other weights."""
        others = [item for name, item in module.named_parameters() if not parts.is_entry(name)]
        return bool(others) and all(id(item) in given for item in others)

    replaced, plain_roots = _replaced(inner, found, is_given), []
    if replaced is not None:
        restoring.check(inner, found, replaced)
    else:
        roots = (module for module, plan in parts.plans(inner).items() if plan.root)
        plain_roots = [root for root in roots if is_given(root) and found.keys().isdisjoint(root.modules())]
    taken = {key for key in state if plain.get(key) in entries and (replaced is not None or parts.is_plan_entry(key))}
    later = {*(replaced or ()), *(module for root in plain_roots for module in root.modules())}
    passed = OrderedDict((key, value) for key, value in state.items() if key not in taken)
    passed.update({key: own[key] for key, module in owners.items() if module in later})  # so that none is missing
    vars(passed).update(getattr(state, "__dict__", {}))  # the modules' versions

    with undone_on_failure(model, own, passed, strict):
        result = copy_in(passed)
    if replaced is not None:
        restoring.install(inner, found, replaced)
    for root in plain_roots:
        restoring.reset(root)
    return result


def _paired(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A shard may end between a plan's two entries."""
    result: dict[str, Any] = {}
    for key, value in entries.items():
        if key.endswith(PLAN_KEY) and isinstance(value, Tensor):
            result.setdefault(key.removesuffix(PLAN_KEY) + FORMAT_KEY, encoding.format_of(value))
        if not key.endswith(FORMAT_KEY) or key.removesuffix(FORMAT_KEY) + PLAN_KEY in entries:
            result[key] = value
    return result


def _replaced(model: nn.Module, found: Parts, is_given: Callable[[nn.Module], bool]) -> dict[nn.Module, Plan] | None:
    """The plans that give way to the checkpoint's, or None if it only has values for the mixers that are there."""
    existing, stored = parts.plans(model), parts.planned(found)
    lost = [module for module, plan in existing.items() if plan.slots and module not in found and is_given(module)]
    differs = any(plan != plan_of(module) for module, plan in stored.items())
    unknown = any(part.values.keys() - set(mixers.own_names(module)) for module, part in found.items())
    if not (differs or unknown or (stored and lost)):
        return None
    below = {item for module, plan in stored.items() if plan.root for item in module.modules()}
    return {module: plan for module, plan in existing.items() if module in below or module in found or module in lost}


def undone_on_failure(
    model: nn.Module, own: Mapping[str, Any], state: Mapping[str, Any], strict: bool
) -> contextlib.AbstractContextManager[None]:
    """The weights are worth a copy only if the load looks like failing. Hooks may still mend it, so torch decides."""
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor) and not is_lazy(value)}
    fits = all(_fits(tensors[key], state[key]) for key in tensors.keys() & state.keys())
    if fits and (not strict or own.keys() == state.keys()):
        return contextlib.nullcontext()
    return undo.on_failure(model, tensors.values())


def _fits(own: Tensor, value: Any) -> bool:
    alike = isinstance(value, Tensor) and is_dtensor(value) == is_dtensor(own)
    return alike and value.shape == own.shape and parts.has_data(value)


def _require_same_parked(own: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    ours, theirs = ({modules.plain_path(key) for key in keys if parking.PREFIX in key} for keys in (own, state))
    if ours != theirs:
        raise MHCError(
            f"The checkpoint and the model differ in the mixers of adapters that are not active: "
            f"{parts.some(ours ^ theirs)}. Activate the adapter that was active when the checkpoint was saved, or "
            "move adapters with save_pretrained and load_adapter."
        )
