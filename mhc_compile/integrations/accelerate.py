"""accelerate's big-model loading and its unwrapping. Mixers are small, so they are never offloaded."""

import contextvars
import types
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from mhc_compile.checkpoint import parts, restoring
from mhc_compile.errors import MHCError
from mhc_compile.integrations.patching import Original, bind, patch, patch_everywhere
from mhc_compile.integrations.torch import from_rank_0
from mhc_compile.model import parking, undo, wrappers

_arrived = contextvars.ContextVar[dict[str, Any] | None]("mhc_arrived", default=None)


def adapt(accelerate: Any) -> None:
    patch_everywhere(accelerate.utils.modeling, "load_checkpoint_in_model", _load_checkpoint)
    patch(accelerate.utils.modeling, "load_state_dict", _read_shard)
    patch(accelerate.big_modeling, "check_device_map", _check_device_map)
    patch(accelerate.hooks, "named_module_tensors", _offloaded_tensors)
    patch(accelerate.hooks.AlignDevicesHook, "init_hook", _init_hook)
    for name in ("add_hook_to_module", "remove_hook_from_module"):
        patch_everywhere(accelerate.hooks, name, _change_hook)
    patch_everywhere(accelerate.utils.other, "extract_model_from_parallel", _unwrap_model)


def _load_checkpoint(original: Original, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """accelerate loads shard by shard, and only keys that the model has. The entries go in together at the end."""
    stored: dict[str, Any] = {}  # the entries, and the names of the other weights
    token = _arrived.set(stored)
    try:
        with undo.on_failure(model, errors=MHCError):
            result = original(model, *args, **kwargs)
            if bind(original, model, *args, **kwargs).arguments.get("broadcast_from_rank0"):
                stored = from_rank_0(stored)
            found = restoring.checked(model, parts.within(model, stored)) if parts.entries(stored) else {}
    finally:
        _arrived.reset(token)
    if found or (parts.has_mixers(model) and _is_whole(model, stored)):
        restoring.restore(model, found)
    return result


def _is_whole(model: nn.Module, keys: Collection[str]) -> bool:
    weights = parts.without_entries(dict(model.named_parameters(remove_duplicate=False)))
    return {weight for name, weight in weights.items() if name in keys} == set(weights.values())


def _read_shard(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    state, stored = original(*args, **kwargs), _arrived.get()
    if stored is None:
        return state
    stored.update({key: value.cpu() if parts.is_entry(key) else None for key, value in state.items()})
    return parts.without_entries(state) if parts.entries(state) else state


def _check_device_map(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A plan needs no device, and a map that was made for the plain model names no mixer."""
    if parts.plans(model):
        state = parts.without_entries(model.state_dict())
        model = types.SimpleNamespace(named_modules=model.named_modules, state_dict=lambda: state)
    return original(model, *args, **kwargs)


def _offloaded_tensors(original: Original, /, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
    """The hooks ask without the non-persistent buffers exactly when they offload or fetch."""
    tensors = original(*args, **kwargs)
    return (item for item in tensors if not _stays(item[0])) if kwargs.get("remove_non_persistent") else tensors


def _stays(name: str) -> bool:
    return parts.is_entry(name) or parking.PREFIX in name


def _init_hook(original: Original, hook: Any, module: nn.Module) -> Any:
    result = original(hook, module)
    if hook.offload and hook.execution_device is not None:
        for name, parameter in module.named_parameters(recurse=hook.place_submodules):
            if _stays(name) and not parameter.is_meta:
                parameter.data = parameter.data.to(hook.execution_device)
    return result


def _change_hook(original: Original, /, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Both go back to the ``forward`` from before the first hook, which drops a wrapper of ours that came later."""
    later = hasattr(module, "_old_forward") and wrappers.is_wrapper(module.forward)
    result = original(module, *args, **kwargs)
    if later:
        wrappers.rewrap(module, ["forward"])
    return result


def _unwrap_model(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Taking off mixed precision puts back the ``forward`` that the model had before, which may be the plain one."""
    call = bind(original, *args, **kwargs).arguments
    model = call["model"]
    if call["keep_fp32_wrapper"] or not isinstance(model, nn.Module) or not parts.has_mixers(model):
        return original(*args, **kwargs)
    wrappers.unwrap(model)
    result = original(*args, **kwargs)
    wrappers.wrap(result)
    return result
