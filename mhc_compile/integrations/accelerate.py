"""accelerate's big-model loading and its unwrapping. Mixers are small, so they are never offloaded."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from mhc_compile.adapters import parking
from mhc_compile.checkpoint import files, parts, restoring
from mhc_compile.integrations.patching import Call, shadowed
from mhc_compile.integrations.torch import from_rank_0
from mhc_compile.model import mixers, wrappers

_loading = contextvars.ContextVar[Callable[[dict[str, Any]], None] | None]("mhc_loading", default=None)


def load_checkpoint(call: Call, model: nn.Module, checkpoint: Any, broadcast_from_rank0: bool = False) -> Any:
    """accelerate loads shard by shard, and only keys that the model has. The entries go in together at the end.

    They are checked before any weight changes: those of shards through their index, those of one file as it is read.
    """
    stored: dict[str, Any] = {}  # the entries, and the names of the other weights
    index = None if broadcast_from_rank0 else _index(Path(checkpoint))

    def checked(state: dict[str, Any]) -> parts.Parts:
        return restoring.checked(model, parts.within(model, state)) if parts.entries(state) else {}

    def arrive(shard: dict[str, Any]) -> None:
        stored.update({key: value.cpu() if parts.is_entry(key) else None for key, value in shard.items()})
        if index is None and not broadcast_from_rank0:
            checked(stored)

    if index is not None and b"mhc" in index.read_bytes():
        checked(files.read(index, entries_only=True).state)
    token = _loading.set(arrive)
    try:
        result = call()
    finally:
        _loading.reset(token)
    stored = from_rank_0(stored) if broadcast_from_rank0 else stored
    if (found := checked(stored)) or (mixers.has_mixers(model) and _is_whole(model, stored)):
        restoring.restore(model, found)
    return result


def _index(path: Path) -> Path | None:
    """The index of shards that accelerate takes, if any."""
    if not path.is_dir():
        return path if path.suffix == ".json" and path.is_file() else None
    has_whole = (path / "model.safetensors").exists() or (path / "pytorch_model.bin").exists()
    return None if has_whole else next(path.glob("*.index.json"), None)


def _is_whole(model: nn.Module, keys: Collection[str]) -> bool:
    weights = parts.without_entries(dict(model.named_parameters(remove_duplicate=False)))
    return {weight for name, weight in weights.items() if name in keys} == set(weights.values())


def read_shard(call: Call, checkpoint_file: Any) -> Any:
    state = {} if files.is_notice(checkpoint_file) and _loading.get() else call()
    if (arrive := _loading.get()) is None:
        return state
    arrive(state)
    return parts.without_entries(state) if parts.entries(state) else state


def check_device_map(call: Call, model: Any) -> Any:
    """A plan needs no device, and a map that was made for the plain model names no mixer."""
    with _hiding(model, parts.is_entry):
        return call()


def load_into_shards(call: Call, model: nn.Module, full_sd: Any) -> Any:
    """It takes each entry for a parameter or a buffer. The state dict is the model's own, so its plans are in place."""
    with _hiding(model, parts.is_plan_entry):
        return call(full_sd={key: value for key, value in full_sd.items() if not parts.is_plan_entry(key)})


def _hiding(model: nn.Module, is_hidden: Callable[[str], bool]) -> contextlib.AbstractContextManager[None]:
    def state_dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {key: value for key, value in whole(*args, **kwargs).items() if not is_hidden(key)}

    whole = model.state_dict
    return shadowed(model, state_dict=state_dict) if mixers.plans(model) else contextlib.nullcontext()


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


def unwrap_model(call: Call, model: Any, keep_fp32_wrapper: bool) -> Any:
    """Taking off mixed precision puts back the ``forward`` that the model had before, which may be the plain one."""
    if keep_fp32_wrapper or not isinstance(model, nn.Module) or not mixers.has_mixers(model):
        return call()
    wrappers.unwrap(model)
    result = call()
    if wrappers.is_wrapper(unbound := getattr(result.forward, "__func__", None)):  # older releases bind what they find
        result.forward = unbound
    wrappers.wrap(result)
    return result
