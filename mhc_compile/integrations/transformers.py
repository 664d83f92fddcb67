"""transformers' saving and loading.

A saved config gets an entry in ``fusion_config``. transformers refuses an entry that it does not know, and prints
its name, so without this package ``from_pretrained`` fails and says why.
"""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mhc_compile.checkpoint import files, parts, restoring
from mhc_compile.checkpoint.files import MARK
from mhc_compile.errors import MHCError
from mhc_compile.integrations import peft
from mhc_compile.integrations.patching import Original, bind, patch, patch_everywhere
from mhc_compile.model import undo

_ARRIVED = "_mhc_arrived"  # on a model that is being loaded: its checked parts
_ADAPTER = "_mhc_loading_adapter"  # on a model during load_adapter: the adapter's name


def adapt_models(module: Any) -> None:
    model = module.PreTrainedModel
    patch(model, "save_pretrained", _save_pretrained)
    patch(model, "from_pretrained", _from_pretrained)
    if importlib.util.find_spec("transformers.fusion_mapping") is not None:
        fusions = importlib.import_module("transformers.fusion_mapping")
        fusions._FUSION_REGISTRY[MARK] = type("Nothing", (fusions.ModuleFusionSpec,), {"is_fused": lambda *_: False})()
        patch(model, "_load_pretrained_model", _load_weights)
        patch(model, "_finalize_model_loading", _finalize)
    patch(module.PeftAdapterMixin, "load_adapter", _load_adapter)
    for name in ("set_adapter", "disable_adapters", "enable_adapters", "delete_adapter"):
        patch(module.PeftAdapterMixin, name, peft.followed)


def adapt_trainer(module: Any) -> None:
    patch_everywhere(module, "load_sharded_checkpoint", _load_shards)


def _fusions(config: Any) -> dict[str, Any]:
    return getattr(config, "fusion_config", None) or {}


def _set_mark(config: Any, marked: bool) -> None:
    if marked:
        config.fusion_config = {**_fusions(config), MARK: False}
    elif MARK in _fusions(config):
        config.fusion_config = {name: value for name, value in _fusions(config).items() if name != MARK}
        if not config.fusion_config:
            del config.fusion_config


def _save_pretrained(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "_hf_peft_config_loaded", False):
        with _marking_adapter(model):
            return original(model, *args, **kwargs)
    marked = MARK in _fusions(model.config)  # other models may share the config, so put it back
    _set_mark(model.config, parts.has_mixers(model))
    try:
        return original(model, *args, **kwargs)
    finally:
        _set_mark(model.config, marked)


@contextlib.contextmanager
def _marking_adapter(model: Any) -> Iterator[None]:
    """``save_pretrained`` may upload the folder before it returns, so mark the config as it is written."""
    name = model.active_adapters()[0]
    config = model.peft_config[name]

    def save(folder: str, **kwargs: Any) -> None:
        type(config).save_pretrained(config, folder, **kwargs)
        peft.finish_folder(model, name, Path(folder))

    config.save_pretrained = save
    try:
        yield
    finally:
        del config.save_pretrained


def _from_pretrained(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    if MARK in _fusions(model.config):
        raise MHCError(
            "The checkpoint has mHC mixers, which this release of transformers drops. "
            "Upgrade it, or build the model from its config and call mhc_compile.load(model, folder)."
        )
    return result


def _load_weights(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Find and check the entries. They are attached only once transformers has initialised what was missing."""
    call = bind(original, *args, **kwargs)
    model, state, paths, options = (
        call.arguments[name] for name in ("model", "state_dict", "checkpoint_files", "load_config")
    )

    def read(entries_only: bool) -> dict[str, Any]:
        if state is not None:
            return dict(state)
        return {key: value for path in paths for key, value in files.read(path, entries_only).state.items()}

    if _ADAPTER in vars(model):
        stored = parts.entries(read(entries_only=True))
        if state is None:
            stored = peft.complete(stored, options.pretrained_model_name_or_path, options.download_kwargs)
        with peft.receiving(model, vars(model)[_ADAPTER], stored):
            if not stored:
                return original(*args, **kwargs)
            call.arguments["state_dict"] = parts.without_entries(read(entries_only=False))
            return original(*call.args, **call.kwargs)

    if prepared := parts.has_mixers(model):  # by its own constructor
        call.arguments["state_dict"] = parts.without_entries(read(entries_only=False))
    result = original(*call.args, **call.kwargs) if prepared else original(*args, **kwargs)
    report, declared = result[0], MARK in _fusions(model.config)
    if declared or prepared or any(map(parts.is_entry, report.unexpected_keys)):
        stored = parts.entries(read(entries_only=True))
        if declared:
            files.require_mixers(stored, options.pretrained_model_name_or_path)
        vars(model)[_ARRIVED] = restoring.checked(model, _renamed(model, stored, options.weight_mapping or ()))
        report.unexpected_keys = {key for key in report.unexpected_keys if not parts.is_entry(key)}
        report.missing_keys = {key for key in report.missing_keys if not parts.is_entry(key)}
    return result


def _finalize(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = vars(model).pop(_ARRIVED, None)
    result = original(model, *args, **kwargs)
    if found is not None:
        restoring.restore(model, found)
        _set_mark(model.config, False)
    return result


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


def _load_adapter(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = bind(original, model, *args, **kwargs).arguments["adapter_name"] or "default"
    with undo.on_failure(model, errors=MHCError), peft.following(model):
        vars(model)[_ADAPTER] = name
        try:
            return original(model, *args, **kwargs)
        finally:
            del vars(model)[_ADAPTER]


def _load_shards(original: Original, model: Any, folder: Any, *args: Any, **kwargs: Any) -> Any:
    """A plan and its mixers may lie in different shards, so they go in first, together."""
    indexes = [os.path.join(folder, f"{name}.index.json") for name in ("model.safetensors", "pytorch_model.bin")]
    preferred = indexes if bind(original, model, folder, *args, **kwargs).arguments["prefer_safe"] else indexes[::-1]
    index = next(filter(os.path.isfile, preferred), None)
    if index is None or not (b"mhc" in Path(index).read_bytes() or parts.has_mixers(model)):
        return original(model, folder, *args, **kwargs)
    found = restoring.checked(model, files.read(index, entries_only=True).state)
    restoring.restore(model, found)
    return original(model, folder, *args, **kwargs)
