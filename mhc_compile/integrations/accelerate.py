"""accelerate's big-model loading and its unwrapping. Mixers are small, so they are never offloaded."""

import contextvars
import types
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from mhc_compile.adapters import parking
from mhc_compile.checkpoint import parts, restoring
from mhc_compile.errors import MHCError
from mhc_compile.integrations.patching import Call
from mhc_compile.integrations.torch import from_rank_0
from mhc_compile.model import mixers, undo, wrappers

_arrived = contextvars.ContextVar[dict[str, Any] | None]("mhc_arrived", default=None)


def load_checkpoint(call: Call, model: nn.Module, broadcast_from_rank0: bool) -> Any:
    """accelerate loads shard by shard, and only keys that the model has. The entries go in together at the end."""
    stored: dict[str, Any] = {}  # the entries, and the names of the other weights
    token = _arrived.set(stored)
    try:
        with undo.on_failure(model, errors=MHCError):
            result = call()
            if broadcast_from_rank0:
                stored = from_rank_0(stored)
            found = restoring.checked(model, parts.within(model, stored)) if parts.entries(stored) else {}
    finally:
        _arrived.reset(token)
    if found or (mixers.has_mixers(model) and _is_whole(model, stored)):
        restoring.restore(model, found)
    return result


def _is_whole(model: nn.Module, keys: Collection[str]) -> bool:
    weights = parts.without_entries(dict(model.named_parameters(remove_duplicate=False)))
    return {weight for name, weight in weights.items() if name in keys} == set(weights.values())


def read_shard(call: Call) -> Any:
    state, stored = call(), _arrived.get()
    if stored is None:
        return state
    stored.update({key: value.cpu() if parts.is_entry(key) else None for key, value in state.items()})
    return parts.without_entries(state) if parts.entries(state) else state


def check_device_map(call: Call, model: Any) -> Any:
    """A plan needs no device, and a map that was made for the plain model names no mixer."""
    if mixers.plans(model):
        state = parts.without_entries(model.state_dict())
        model = types.SimpleNamespace(named_modules=model.named_modules, state_dict=lambda: state)
    return call(model=model)


def offloaded_tensors(call: Call, remove_non_persistent: bool) -> Iterator[tuple[str, Any]]:
    """The hooks ask without the non-persistent buffers exactly when they offload or fetch."""
    return (item for item in call() if not (remove_non_persistent and _stays(item[0])))


def _stays(name: str) -> bool:
    return parts.is_entry(name) or parking.PREFIX in name


def init_hook(call: Call, self: Any, module: nn.Module) -> Any:
    result = call()
    if self.offload and self.execution_device is not None:
        for name, parameter in module.named_parameters(recurse=self.place_submodules):
            if _stays(name) and not parameter.is_meta:
                parameter.data = parameter.data.to(self.execution_device)
    return result


def change_hook(call: Call, module: nn.Module) -> Any:
    """Both go back to the ``forward`` from before the first hook, which drops a wrapper of ours that came later."""
    later = hasattr(module, "_old_forward") and wrappers.is_wrapper(module.forward)
    result = call()
    if later:
        wrappers.rewrap(module, ["forward"])
    return result


def unwrap_model(call: Call, model: Any, keep_fp32_wrapper: bool) -> Any:
    """Taking off mixed precision puts back the ``forward`` that the model had before, which may be the plain one."""
    if keep_fp32_wrapper or not isinstance(model, nn.Module) or not mixers.has_mixers(model):
        return call()
    wrappers.unwrap(model)
    result = call()
    wrappers.wrap(result)
    return result
