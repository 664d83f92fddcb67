"""transformers' saving and loading.

A saved config gets an entry in ``fusion_config``. transformers refuses an entry that it does not know, and prints
its name, so without this package ``from_pretrained`` fails and says why.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mhc_compile.checkpoint import files, parts, restoring
from mhc_compile.checkpoint.files import MARK
from mhc_compile.errors import MHCError
from mhc_compile.integrations import peft
from mhc_compile.integrations.patching import Call
from mhc_compile.model import mixers, undo

_ADAPTER = "_mhc_loading_adapter"  # on a model during load_adapter: the adapter's name


def accept_mark(fusions: Any) -> None:
    fusions._FUSION_REGISTRY[MARK] = type("Nothing", (fusions.ModuleFusionSpec,), {"is_fused": lambda *_: False})()


def _fusions(config: Any) -> dict[str, Any]:
    return getattr(config, "fusion_config", None) or {}


def _set_mark(config: Any, marked: bool) -> None:
    if marked:
        config.fusion_config = {**_fusions(config), MARK: False}
    elif MARK in _fusions(config):
        config.fusion_config = {name: value for name, value in _fusions(config).items() if name != MARK}
        if not config.fusion_config:
            del config.fusion_config


def save_pretrained(call: Call, self: Any) -> Any:
    if getattr(self, "_hf_peft_config_loaded", False):
        with _marking_adapter(self):
            return call()
    marked = MARK in _fusions(self.config)  # other models may share the config, so put it back
    _set_mark(self.config, mixers.has_mixers(self))
    try:
        return call()
    finally:
        _set_mark(self.config, marked)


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
    source = load_config.pretrained_model_name_or_path

    def read(entries_only: bool) -> dict[str, Any]:
        if state_dict is not None:
            return parts.entries(state_dict) if entries_only else dict(state_dict)
        return {key: value for path in checkpoint_files for key, value in files.read(path, entries_only).state.items()}

    if _ADAPTER in vars(model):
        stored = read(entries_only=True)
        stored = peft.complete(stored, source, load_config.download_kwargs) if state_dict is None else stored
        with peft.receiving(model, vars(model)[_ADAPTER], stored):
            return call(state_dict=parts.without_entries(read(entries_only=False))) if stored else call()

    prepared = mixers.has_mixers(model)  # by its own constructor
    result = call(state_dict=parts.without_entries(read(entries_only=False))) if prepared else call()
    report, declared = result[0], MARK in _fusions(model.config)
    if declared or prepared or any(map(parts.is_entry, report.unexpected_keys)):
        stored = read(entries_only=True)
        if declared:
            files.require_mixers(stored, source)
        restoring.restore(model, restoring.checked(model, _renamed(model, stored, load_config.weight_mapping or ())))
        for _, parameter in mixers.named_parameters(model):
            vars(parameter)["_is_hf_initialized"] = True  # as a weight that transformers has loaded
        report.unexpected_keys = {key for key in report.unexpected_keys if not parts.is_entry(key)}
        report.missing_keys = {key for key in report.missing_keys if not parts.is_entry(key)}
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


def load_adapter(call: Call, self: Any, adapter_name: str | None) -> Any:
    with undo.on_failure(self, errors=MHCError):
        vars(self)[_ADAPTER] = adapter_name or "default"
        try:
            return call()
        finally:
            del vars(self)[_ADAPTER]


def load_shards(call: Call, model: Any, folder: Any, prefer_safe: bool) -> Any:
    """A plan and its mixers may lie in different shards, so they go in first, together."""
    indexes = [os.path.join(folder, f"{name}.index.json") for name in ("model.safetensors", "pytorch_model.bin")]
    index = next(filter(os.path.isfile, indexes if prefer_safe else indexes[::-1]), None)
    if index is not None and (b"mhc" in Path(index).read_bytes() or mixers.has_mixers(model)):
        restoring.restore(model, restoring.checked(model, files.read(index, entries_only=True).state))
    return call()
