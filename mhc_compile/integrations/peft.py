"""PEFT: an adapter's mixers travel in its weights file.

A saved adapter's ``peft_type`` gets the mark. PEFT knows no such type, so without this package it fails and prints it.
"""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mhc_compile.adapters import owners, switches
from mhc_compile.adapters.switches import base_of
from mhc_compile.checkpoint import files, parts
from mhc_compile.checkpoint.files import MARK, OLD_FILE
from mhc_compile.compat import checkpoints, modules
from mhc_compile.compat.distributed import is_dtensor
from mhc_compile.errors import MHCError
from mhc_compile.integrations import adapter_files
from mhc_compile.integrations.patching import Call
from mhc_compile.model import undo

CONFIG = "adapter_config.json"
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download", "subfolder")


@contextlib.contextmanager
def receiving(model: Any, name: str, state: Mapping[str, Any]) -> Iterator[None]:
    """Around the load of an adapter's other weights: check its mixers first, and attach them afterwards."""
    base = base_of(model)
    found = adapter_files.checked(base, state) if parts.entries(state) else {}
    with switches.following(model) if found or owners.of(base) else contextlib.nullcontext():
        yield
        adapter_files.give(base, name, found)


def inject_adapter(call: Call, self: Any, model: Any, adapter_name: str) -> Any:
    config = self.peft_config[adapter_name]
    if isinstance(start := getattr(config, "init_lora_weights", None), str) and start.startswith(MARK):
        config.init_lora_weights = json.loads(start.removeprefix(MARK))  # from diffusers' file of an adapter
    if not owners.of(model):
        return call()
    with switches.following(self):
        switches.wrap(self)
        result = call()
    vars(model)[owners.UNLOADED] = vars(model).get(owners.UNLOADED, frozenset()) | {adapter_name}
    return result


def get_state(call: Call, model: Any, state_dict: Any, adapter_name: str) -> Any:
    if not owners.of(base := base_of(model)):
        return call()
    prefix = next(path for path, module in parts.by_path(model).items() if module is base)
    given = {modules.plain_path(key): value for key, value in (state_dict or {}).items()}
    if state_dict and model is modules.unwrap(model):  # Trainer gives the state dict of the compiled wrapper
        state_dict = {key.removeprefix(checkpoints.COMPILED): value for key, value in state_dict.items()}
    result = _uncompiled(parts.without_entries(call(state_dict=state_dict)))
    whole = not any(map(is_dtensor, result.values()))  # as PEFT left its own
    entries: dict[str, Any] = adapter_files.entries(base, adapter_name, prefix, given)
    return result | {key: item.full_tensor() if whole and is_dtensor(item) else item for key, item in entries.items()}


def set_state(call: Call, model: Any, peft_model_state_dict: Any, adapter_name: str) -> Any:
    state = peft_model_state_dict
    if not parts.entries(state) and not (owners.of(base_of(model)) and _is_whole(model, adapter_name, state)):
        return call()
    with receiving(model, adapter_name, state):
        inner = modules.unwrap(model)
        return call(model=inner, peft_model_state_dict=_as_compiled(inner, _uncompiled(parts.without_entries(state))))


def _uncompiled(state: Mapping[str, Any]) -> dict[str, Any]:
    """A file must not depend on what was compiled. PEFT would skip such weights, and the mixers would load alone."""
    return {key.replace(checkpoints.COMPILED, ""): value for key, value in state.items()}


def _as_compiled(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    for path in (f"{path}." for path, module in model.named_modules() if module is not modules.unwrap(module)):
        state = {
            path + checkpoints.COMPILED + key.removeprefix(path) if key.startswith(path) else key: value
            for key, value in state.items()
        }
    return state


def _is_whole(model: Any, name: str, state: Mapping[str, Any]) -> bool:
    """A whole adapter without mixers resets those of the adapter that it replaces. A few weights do not."""
    own = sys.modules["peft"].get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    return len(state) >= len(parts.without_entries(own))


def hotswap(call: Call, model: Any, state_dict: Any, adapter_name: str) -> Any:
    with receiving(model, adapter_name, state_dict):
        return call(state_dict=parts.without_entries(state_dict))


def from_pretrained(call: Call, model: Any) -> Any:
    with undo.on_failure(model, errors=MHCError):
        return call()


def load_adapter(call: Call, self: Any) -> Any:
    return from_pretrained(call, self)


def save_pretrained(call: Call, self: Any, save_directory: Any, selected_adapters: Any, is_main_process: bool) -> Any:
    result, folder = call(), Path(save_directory)
    if is_main_process:
        if (folder / OLD_FILE).is_file() and not (folder / CONFIG).is_file():
            for config in folder.glob(f"*/{CONFIG}"):  # named adapters that format 1 saved here still need it
                shutil.copy(folder / OLD_FILE, config.with_name(OLD_FILE))
            (folder / OLD_FILE).unlink()
        for name in self.peft_config if selected_adapters is None else selected_adapters:
            finish_folder(self, name, folder if name == "default" else folder / name)
    return result


def finish_folder(model: Any, name: str, folder: Path) -> None:
    """Mark the config that was just saved, and delete the mixers that an older save left."""
    (folder / OLD_FILE).unlink(missing_ok=True)
    if owners.chosen(base_of(model), [name]) is not None:
        config = json.loads((folder / CONFIG).read_bytes())
        config["peft_type"] += f" with {MARK}"
        (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def read_config(call: Call) -> Any:
    config = call()
    if isinstance(config.get("peft_type"), str):
        config["peft_type"] = config["peft_type"].removesuffix(f" with {MARK}")
    return config


def load_weights(call: Call, model_id: Any, hf_hub_download_kwargs: Mapping[str, Any]) -> Any:
    return complete(call(), model_id, hf_hub_download_kwargs)


def complete(state: dict[str, Any], source: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """An adapter's weights with its mixers, wherever their format keeps them."""
    if parts.entries(state):
        return state
    if os.path.isdir(source):
        folder = Path(source, options.get("subfolder") or "").absolute()
        named = [] if (folder.parent / CONFIG).is_file() else [folder.parent]  # saved below the file, under its name
        old = next((place / OLD_FILE for place in (folder, *named) if (place / OLD_FILE).is_file()), None)
        config: Path | None = folder / CONFIG
    else:
        old, config = _download(source, OLD_FILE, options), _download(source, CONFIG, options)
    if config is not None and files.is_marked(config):
        files.require_mixers(state, source)
    return state if old is None else {**state, **files.read(old).state}


def _download(repository: Any, name: str, options: Mapping[str, Any]) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(
            hf_hub_download(str(repository), name, **{key: options[key] for key in _HUB_OPTIONS if key in options})
        )
    except (EntryNotFoundError, LocalEntryNotFoundError):
        return None
