"""``load_state_dict``, which has no hook on a plain model, and ``torch.distributed.checkpoint``."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.checkpoint import parts, restoring, saving, state_dicts
from mhc_compile.errors import MHCError
from mhc_compile.integrations.patching import Call, shadowed
from mhc_compile.model import encoding, mixers
from mhc_compile.model.plan import FORMAT_KEY, PLAN_KEY, plan_of


def load_state_dict(call: Call, self: nn.Module, state_dict: Any, strict: bool) -> Any:
    if not isinstance(state_dict, Mapping) or not (any(map(parts.is_entry, state_dict)) or mixers.has_mixers(self)):
        return call()
    return state_dicts.load(self, state_dict, strict, lambda state: call(state_dict=state))


def _load_checked(call: Call, planner: Any, **changes: Any) -> Any:
    """A planner reads only the keys that it is asked for, into tensors of the size that they have."""

    def create_local_plan() -> Any:
        stored, wanted = planner.metadata.state_dict_metadata, planner.state_dict
        for key in parts.entries(stored):
            if parts.is_plan_entry(key):
                if stored[key].size.numel() > encoding.MAX_BYTES * 8:
                    raise MHCError(f"The checkpoint's {key} is damaged: it is far too large. Use another copy.")
                if key in wanted and wanted[key].shape != stored[key].size:
                    wanted[key].resize_(stored[key].size)
            elif key not in wanted and _has_weights(wanted, key.rpartition("mhc")[0]):
                raise MHCError(
                    f"The checkpoint has mHC mixers that the model lacks, such as {key}. {restoring.LOAD_FIRST}"
                )
        return type(planner).create_local_plan(planner)

    if not isinstance(planner, torch.distributed.checkpoint.DefaultLoadPlanner):
        return call()
    with shadowed(planner, create_local_plan=create_local_plan):
        return call(planner=planner, **changes)


def _has_weights(wanted: Mapping[str, Any], prefix: str) -> bool:
    return any(other.startswith(prefix) and not parts.is_entry(other) for other in wanted)


def _flatten(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def load_in_place(call: Call, state_dict: Any, planner: Any) -> Any:
    """The weights arrive in the model's own tensors, with or without a ``load_state_dict`` after. So must the plans."""
    owners = {
        key.removesuffix(PLAN_KEY): encoding.sources[value]()
        for key, value in _flatten(state_dict)
        if key.endswith(PLAN_KEY) and isinstance(value, Tensor) and value in encoding.sources
    }
    entries = {prefix + name: torch.empty(0, device="cpu") for prefix in owners for name in (PLAN_KEY, FORMAT_KEY)}
    if entries:
        partial = torch.distributed.checkpoint.DefaultLoadPlanner(allow_partial_load=True)
        _load_checked(call, partial, state_dict=entries, no_dist=True)
    found: parts.Parts = {}
    for prefix, module in owners.items():
        if module is not None and plan_of(module) and entries[prefix + PLAN_KEY].numel():
            plan, _ = encoding.decode(entries[prefix + FORMAT_KEY], entries[prefix + PLAN_KEY], prefix[:-1])
            found[module] = parts.Part(prefix[:-1], plan)
    with restoring.changing_plans_only(found):
        return _load_checked(call, planner or torch.distributed.checkpoint.DefaultLoadPlanner())


def set_model_state(call: Call, model: nn.Module, state_dict: Any, info: Any) -> Any:
    """Rank 0 broadcasts only what the model has as parameters. So the plans go first, and bring any new mixers."""
    if not (info.handle_model and info.broadcast_from_rank0):
        return call()
    stored = from_rank_0({key: value.cpu() for key, value in parts.entries(state_dict).items()})
    if not stored:
        return call()
    inner = saving.require_module(model, "set_model_state_dict")
    with state_dicts.taking_plans(inner, parts.gather(inner, parts.within(inner, stored))):
        return call(state_dict={key: value for key, value in state_dict.items() if not parts.is_plan_entry(key)})


def from_rank_0(entries: dict[str, Any]) -> dict[str, Any]:
    sent = [entries]
    torch.distributed.broadcast_object_list(sent, src=0)
    return sent[0]
