"""``load_state_dict``, which has no hook on a plain model, and ``torch.distributed.checkpoint``."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.checkpoint import parts, restoring, state_dicts
from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.integrations.patching import Call
from mhc_compile.model import encoding, mixers
from mhc_compile.model.plan import FORMAT_KEY, PLAN_KEY, plan_of

_FIX = "Call mhc_compile.load(model, folder) first, before you shard or wrap the model."


def load_state_dict(call: Call, self: nn.Module, state_dict: Any, strict: bool) -> Any:
    if not isinstance(state_dict, Mapping) or not (any(map(parts.is_entry, state_dict)) or mixers.has_mixers(self)):
        return call()
    return state_dicts.load(self, state_dict, strict, lambda state: call(state_dict=state))


@contextlib.contextmanager
def _checking(planner: Any) -> Iterator[Any]:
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
                raise MHCError(f"The checkpoint has mHC mixers that the model lacks, such as {key}. {_FIX}")
        return type(planner).create_local_plan(planner)

    if isinstance(planner, torch.distributed.checkpoint.DefaultLoadPlanner):
        vars(planner)["create_local_plan"] = create_local_plan
    try:
        yield planner
    finally:
        vars(planner).pop("create_local_plan", None)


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
        with _checking(torch.distributed.checkpoint.DefaultLoadPlanner(allow_partial_load=True)) as partial:
            call(state_dict=entries, no_dist=True, planner=partial)
    changes: parts.Parts = {}
    for prefix, module in owners.items():
        if module is not None and (own := plan_of(module)) is not None and entries[prefix + PLAN_KEY].numel():
            plan, _ = encoding.decode(entries[prefix + FORMAT_KEY], entries[prefix + PLAN_KEY], prefix[:-1])
            part = {module: parts.Part(prefix[:-1], plan)}
            parts.require_same_architecture(part, [own])
            if restoring.layout(plan) != restoring.layout(own):
                raise MHCError(f"The checkpoint has other mHC sites in '{prefix[:-1]}' than the model has. {_FIX}")
            changes.update(part)
    inner = {item for module in changes for item in module.modules() if item is not module}
    with contextlib.ExitStack() as stack:
        for top in changes.keys() - inner:
            below = {item: changes[item] for item in top.modules() if item in changes}
            stack.enter_context(restoring.installing(top, below, ()))
        planner = planner or torch.distributed.checkpoint.DefaultLoadPlanner()
        return call(planner=stack.enter_context(_checking(planner)))


def set_model_state(call: Call, model: nn.Module, state_dict: Any, info: Any) -> Any:
    """Rank 0 broadcasts only what the model has as parameters, which leaves out plans and new mixers."""
    if info.handle_model and info.broadcast_from_rank0:
        own = {name.removeprefix("module.") for name, _ in mixers.named_parameters(model)}
        extra = {key: value for key, value in parts.entries(state_dict).items() if modules.plain_path(key) not in own}
        state_dict.update(from_rank_0({key: value.cpu() for key, value in extra.items()}))
    return call()


def from_rank_0(entries: dict[str, Any]) -> dict[str, Any]:
    sent = [entries]
    torch.distributed.broadcast_object_list(sent, src=0)
    return sent[0]
