"""``load_state_dict`` where the model or the checkpoint has mixers. The checkpoint may be a part or a shard."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mhc_compile.adapters import parking
from mhc_compile.checkpoint import parts, restoring, saving
from mhc_compile.checkpoint.parts import Parts
from mhc_compile.compat import modules
from mhc_compile.compat.distributed import has_fsdp1, is_dtensor
from mhc_compile.errors import MHCError
from mhc_compile.model import encoding, mixers, undo
from mhc_compile.model.plan import FORMAT_KEY, PLAN_KEY, Plan, plan_of


def load(model: nn.Module, state: Mapping[str, Any], strict: bool, copy_in: Callable[[Mapping[str, Any]], Any]) -> Any:
    """``copy_in`` is torch's own load."""
    inner = saving.require_module(model, "load_state_dict")
    if has_fsdp1(model):  # its state_dict is a collective, and its parameters are flat
        with restoring.changing_plans_only(parts.gather(inner, _paired(parts.within(inner, state)))):
            return copy_in({key: value for key, value in state.items() if not parts.is_plan_entry(key)})
    own, weights = _tensors(model), parts.without_entries(state)
    if weights and own.keys().isdisjoint(weights):
        return copy_in(state)  # under other names no weight is loaded, and torch says so

    def plain(key: str) -> str:
        """torch.distributed.checkpoint puts a wrapper's prefix only on keys that the model has as parameters."""
        return modules.plain_path(key).removeprefix("" if inner is modules.unwrap(model) else "module.")

    def is_given(module: nn.Module) -> bool:
        """Whether the checkpoint has all of the module's other weights."""
        others = [item for name, item in module.named_parameters() if not parts.is_entry(name)]
        return bool(others) and all(id(item) in given for item in others)

    def copy_but(taken: Collection[str], later: Collection[nn.Module]) -> Any:
        """The mixers of ``later`` are filled afterwards, and must not count as missing."""
        now, paths = _tensors(model), parts.by_path(inner)
        passed = OrderedDict((key, value) for key, value in state.items() if key not in taken)
        passed.update({key: now[key] for key in parts.entries(now) if paths[parts.owner_path(plain(key))] in later})
        vars(passed).update(getattr(state, "__dict__", {}))  # the modules' versions
        with undone_on_failure(model, now, passed, strict):
            return copy_in(passed)

    given = {id(own[key]) for key in own.keys() & weights.keys()}
    entries = parts.within(inner, {plain(key): value for key, value in parts.entries(state).items()})
    keys = {key for key in parts.entries(state) if plain(key) in entries}
    found = parts.gather(inner, _paired(entries))
    if parts.planned(found):
        _require_same_parked(own, state)
    if (replaced := _replaced(inner, found, is_given)) is not None:
        restoring.check(inner, found, replaced)
        if weights.keys() == own.keys():  # a whole plain model
            parts.require_root(inner, found)
        with restoring.installing(inner, found, replaced):
            return copy_but(keys, found)

    roots = (module for module, plan in mixers.plans(inner).items() if plan.root)
    reset = [root for root in roots if is_given(root) and found.keys().isdisjoint(root.modules())]  # plain weights
    result = copy_but(set(filter(parts.is_plan_entry, keys)), {item for root in reset for item in root.modules()})
    for root in reset:
        restoring.reset(root)
    return result


def taking_plans(model: nn.Module, found: Parts) -> contextlib.AbstractContextManager[None]:
    """Around a loader that fills only the parameters that the model has: give it the checkpoint's plans, if other."""
    if (replaced := _replaced(model, found, lambda module: False)) is None:
        return contextlib.nullcontext()
    restoring.check(model, found, replaced)
    return restoring.installing(model, found, replaced)


def _tensors(model: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if not parts.is_plan_entry(key)}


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
    existing, stored = mixers.plans(model), parts.planned(found)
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
