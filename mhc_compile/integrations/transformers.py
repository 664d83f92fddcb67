"""transformers' saving and loading.

A saved config gets an entry in ``fusion_config``, which declares the mixers. transformers refuses an entry that it does
not know, and prints its name. ``folders`` stops the loaders that never read it.
"""

import copy
import functools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mhc_compile.checkpoint import files, parts, restoring
from mhc_compile.checkpoint.files import MARK
from mhc_compile.compat.modules import plain_path
from mhc_compile.errors import MHCError
from mhc_compile.integrations import folders, peft
from mhc_compile.integrations.patching import Call, shadowed
from mhc_compile.model import encoding, mixers, undo
from mhc_compile.model.plan import FORMAT_KEY, PLAN_KEY

_ADAPTER = "_mhc_loading_adapter"  # on a model during load_adapter: the adapter's name
_DISTRIBUTE = "_mhc_distribute"  # on a model that is being loaded: the call that shards it


def accept_mark(fusions: Any) -> None:
    fusions._FUSION_REGISTRY[MARK] = type("Nothing", (fusions.ModuleFusionSpec,), {"is_fused": lambda *_: False})()


def _fusions(config: Any) -> dict[str, Any]:
    return getattr(config, "fusion_config", None) or {}


def _set_marks(config: Any, marked: bool) -> None:
    fusions = {name: value for name, value in _fusions(config).items() if name != MARK}
    classes = {name: value for name, value in (vars(config).get("auto_map") or {}).items() if value != folders.LOADER}
    if marked:
        fusions, classes = {**fusions, MARK: False}, {"AutoConfig": folders.LOADER, **classes}
    for name, value in {"fusion_config": fusions, "auto_map": classes}.items():
        vars(config).update({name: value}) if value else vars(config).pop(name, None)


def save_pretrained(
    call: Call, self: Any, save_directory: Any, state_dict: Any, variant: str | None, kwargs: Any
) -> Any:
    folder, marked = Path(save_directory), mixers.has_mixers(self)
    if getattr(self, "_hf_peft_config_loaded", False):
        return _save_adapter(call, self)
    if not marked and MARK not in _fusions(self.config):
        result = call()
        folders.unseal(folder, variant)
        return result
    if marked and kwargs.get("distributed_checkpoint"):
        raise MHCError(
            "from_pretrained cannot read mHC mixers from a distributed checkpoint. Leave out distributed_checkpoint, "
            "or use torch.distributed.checkpoint."
        )
    if marked and state_dict:  # Trainer gives that of the compiled wrapper
        state_dict = {plain_path(key): value for key, value in state_dict.items()}
    pending: list[Call] = []

    def save_config(*args: Any, **kwargs: Any) -> None:
        """Only the rank that writes calls it. Other models may share the config, so a copy gets the marks."""
        if marked and state_dict:
            _require_entries(self, state_dict)
        config = copy.copy(self.config)
        del config.save_pretrained
        _set_marks(config, marked)
        config.save_pretrained(*args, **kwargs)
        if marked:
            folders.add_loader(folder)
        pending.append(folders.seal if marked else folders.unseal)

    def finish(then: Call = lambda: None, /, *args: Any, **kwargs: Any) -> Any:
        while pending:
            pending.pop()(folder, variant)
        return then(*args, **kwargs)

    # The folder must be whole before it is uploaded, and before other ranks go on.
    last = [
        name for name in ("_upload_modified_files", "barrier_after_gathered_checkpoint_save") if hasattr(self, name)
    ]
    with (
        shadowed(self.config, save_pretrained=save_config),
        shadowed(self, **{name: functools.partial(finish, getattr(self, name)) for name in last}),
    ):
        result = call(state_dict=state_dict)
    finish()
    return result


def _require_entries(model: Any, state: dict[str, Any]) -> None:
    own = [(plain_path(path), mixers.own_names(module)) for path, module in model.named_modules()]
    if absent := {parts.join(path, name) for path, names in own if names for name in (PLAN_KEY, *names)} - state.keys():
        raise MHCError(
            f"The state_dict to save lacks {parts.some(absent)}, so the folder would hold another model. Pass all of "
            "model.state_dict(), or call mhc_compile.remove(model) to save the plain model."
        )


def _save_adapter(call: Call, model: Any) -> Any:
    """``save_pretrained`` may upload the folder before it returns, so mark the config as it is written."""
    name = next(iter(model.active_adapters()), "")
    if (config := model.peft_config.get(name)) is None:
        return call()

    def save(folder: str, **kwargs: Any) -> None:
        type(config).save_pretrained(config, folder, **kwargs)
        peft.finish_folder(model, name, Path(folder))

    with shadowed(config, save_pretrained=save):
        return call()


def distribute(call: Call, model: Any) -> Any:
    """Sharding waits until the model has its mixers."""
    if MARK not in _fusions(model.config):
        return call()
    vars(model)[_DISTRIBUTE] = call
    return model


def from_pretrained(call: Call) -> Any:
    result = call()
    model = result[0] if isinstance(result, tuple) else result
    if MARK in _fusions(model.config):
        raise MHCError(
            "The checkpoint has mHC mixers, which this way of loading drops. "
            "Build the model from its config, and call mhc_compile.load(model, folder)."
        )
    return result


def load_weights(call: Call, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any) -> Any:
    source, conversions = load_config.pretrained_model_name_or_path, load_config.weight_mapping or ()
    paths = checkpoint_files and [path for path in checkpoint_files if not files.is_notice(path)]
    call = functools.partial(call, checkpoint_files=paths)

    @functools.cache
    def read(entries_only: bool) -> dict[str, Any]:
        shards = [files.read(path, entries_only).state for path in paths] if state_dict is None else [state_dict]
        state = {plain_path(key): value for shard in shards for key, value in shard.items()}
        return parts.entries(state) if entries_only else parts.without_entries(state)

    def restore() -> None:
        restoring.restore(model, restoring.checked(model, _renamed(model, read(entries_only=True), conversions)))

    if _ADAPTER in vars(model):
        stored = read(entries_only=True)
        stored = peft.complete(stored, source, load_config.download_kwargs) if state_dict is None else stored
        with peft.receiving(model, vars(model)[_ADAPTER], stored):
            return call(state_dict=read(entries_only=False)) if stored else call()

    if declared := MARK in _fusions(model.config):
        files.require_mixers(read(entries_only=True), source)
    if _DISTRIBUTE in vars(model):
        restore()
        for _, parameter in mixers.named_parameters(model) if model.config.distributed_config.dp_size > 1 else ():
            parameter.data = parameter.data.to(model.dtype)  # FSDP2 wants one dtype in a group
        vars(model).pop(_DISTRIBUTE)()
    prepared = mixers.has_mixers(model)  # just now, or by its own constructor
    result = call(state_dict=read(entries_only=False)) if prepared else call()
    if not (declared or prepared or any(map(parts.is_entry, result[0].unexpected_keys))):
        return result
    if any(plain_path(key) != key for key in result[0].unexpected_keys):  # saved from a compiled wrapper
        result = call(state_dict=read(entries_only=False))
    restore()
    report = result[0]
    report.unexpected_keys = {key for key in report.unexpected_keys if not parts.is_entry(key)}
    report.missing_keys = {key for key in report.missing_keys if not parts.is_entry(key)}
    _require_used(model, read(entries_only=True), report.unexpected_keys)
    for _, parameter in mixers.named_parameters(model):
        vars(parameter)["_is_hf_initialized"] = True  # as a weight that transformers has loaded
    _set_marks(model.config, False)
    return result


def _require_used(model: Any, stored: Mapping[str, Any], unused: Collection[str]) -> None:
    """A model may take a part of a checkpoint, and leave the mixers of the blocks whose weights it leaves too."""
    owners = {parts.owner_path(key) for key in stored if not parts.is_plan_entry(key)}
    members = encoding.decode(stored.get(FORMAT_KEY), stored[PLAN_KEY], "")[1] if PLAN_KEY in stored else ()
    if len(owners) < len(members):
        raise MHCError(f"The checkpoint is incomplete: it lacks the mixers of {parts.some(set(members) - owners)}.")
    taken = sum(bool(mixers.own_names(module)) for _, module in model.named_modules(remove_duplicate=False))
    if taken < len(owners) and not unused and not type(model)._keys_to_ignore_on_load_unexpected:
        raise MHCError(
            f"{type(model).__name__} took all of the checkpoint's weights, but has a place for the mHC mixers of only "
            f"{taken} of its {len(owners)} blocks. Load it with the class that saved it."
        )


def _renamed(model: Any, stored: Mapping[str, Any], conversions: Any) -> dict[str, Any]:
    """The entries under the names that transformers gives the other weights. The model may take only some."""
    from transformers.core_model_loading import WeightRenaming

    paths, prefix = parts.by_path(model), f"{model.base_model_prefix}."
    converted = {}
    for key in stored:
        converted[key] = key
        for renaming in (item for item in conversions if isinstance(item, WeightRenaming)):
            converted[key] = renaming.rename_source_key(converted[key])[0]
    # A checkpoint with a head may go into the base model, and the reverse.
    choices = [
        {
            rename(name): value
            for key, value in stored.items()
            for name in [name for name in (converted[key], key) if parts.owner_path(rename(name)) in paths][:1]
        }
        for rename in (str, lambda key: key.removeprefix(prefix), prefix.__add__)
    ]
    return max(choices, key=len)


def load_adapter(call: Call, self: Any, adapter_name: str | None) -> Any:
    with undo.on_failure(self, errors=MHCError):
        vars(self)[_ADAPTER] = adapter_name or "default"
        try:
            return call()
        finally:
            del vars(self)[_ADAPTER]


def load_shards(call: Call, model: Any, folder: Any, strict: bool, prefer_safe: bool) -> Any:
    """A plan and its mixers may lie in different shards, so all go in together. Either side may have been compiled."""
    indexes = [os.path.join(folder, f"{name}.index.json") for name in ("model.safetensors", "pytorch_model.bin")]
    index = next(filter(os.path.isfile, indexes if prefer_safe else indexes[::-1]), None)
    if index is None or not (b"mhc" in Path(index).read_bytes() or mixers.has_mixers(model)):
        return call()
    own = {plain_path(key): key for key in model.state_dict()}
    state = {own.get(plain_path(key), key): value for key, value in files.read(index).state.items()}
    return model.load_state_dict(state, strict)
