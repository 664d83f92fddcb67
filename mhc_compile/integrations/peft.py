"""PEFT: an adapter's mixers travel in its weights file, and run when it does.

A saved adapter's ``peft_type`` gets the mark. PEFT knows no such type, so without this package it fails and prints it.
"""

import contextlib
import importlib
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import nn

from mhc_compile.checkpoint import adapters, files, parts
from mhc_compile.checkpoint.files import MARK, OLD_FILE
from mhc_compile.compat import modules
from mhc_compile.compat.distributed import is_dtensor
from mhc_compile.errors import MHCError
from mhc_compile.integrations.patching import Original, bind, patch, patch_everywhere
from mhc_compile.model import mixers, parking, undo

CONFIG = "adapter_config.json"
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download", "subfolder")
_CHANGES = ("set_adapter", "delete_adapter", "set_requires_grad", "enable_adapter_layers", "disable_adapter_layers")


def adapt(peft: Any) -> None:
    hotswap = importlib.import_module("peft.utils.hotswap")
    patch_everywhere(peft, "get_peft_model_state_dict", _get_state)
    patch_everywhere(peft, "set_peft_model_state_dict", _set_state)
    patch_everywhere(peft, "load_peft_weights", _load_weights)
    patch_everywhere(hotswap, "hotswap_adapter_from_state_dict", _hotswap)
    patch(peft.config.PeftConfigMixin, "from_json_file", _read_config)
    patch(peft.PeftModel, "__init__", _wrap_model)
    patch(peft.PeftModel, "save_pretrained", _save_pretrained)
    patch(peft.PeftModel, "from_pretrained", _from_pretrained)
    patch(peft.PeftModel, "load_adapter", _load_adapter)
    patch(peft.PeftModel, "disable_adapter", _disable_adapter)
    patch(peft.LoraModel, "subtract_mutated_init", _convert_to_lora)
    patch(peft.LoraModel, "_enable_peft_forward_hooks", _mixed_batch)
    for name in _CHANGES:
        patch(peft.PeftModel, name, followed)
    for tuner in _family(peft.tuners.tuners_utils.BaseTuner):
        for name in (*_CHANGES, "inject_adapter"):
            patch(tuner, name, followed)
        patch(tuner, "_unload_and_optionally_merge", _unload)
        patch(tuner, "add_weighted_adapter", _combine)


def _family(base: type) -> set[type]:
    return {base}.union(*map(_family, base.__subclasses__()))


class _Status(NamedTuple):
    active: list[str]
    enabled: bool
    merged: list[str]


def _base(model: Any) -> nn.Module:
    """The model inside PEFT's wrappers."""
    model, peft = modules.unwrap(model), sys.modules.get("peft")
    if peft is not None and isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        model = model.base_model
    if peft is not None and isinstance(model, peft.tuners.tuners_utils.BaseTuner | peft.AdaptionPromptModel):
        model = model.model
    return modules.unwrap(model)


def _status(model: Any) -> _Status:
    """Read from the layers, which every way of switching adapters ends in. Prompt learning has none."""
    peft = importlib.import_module("peft")
    layers = [item for item in _base(model).modules() if isinstance(item, peft.tuners.tuners_utils.BaseTunerLayer)]
    if not layers and isinstance(model := modules.unwrap(model), peft.PeftModel):
        return _Status(model.active_adapters, not getattr(model, "_adapters_disabled", False), [])
    return _Status(
        list(dict.fromkeys(name for layer in layers for name in layer.active_adapters)),
        not any(layer.disable_adapters for layer in layers),
        [name for layer in layers for name in layer.merged_adapters],
    )


def _has_any(model: nn.Module) -> bool:
    return parts.has_mixers(model) or bool(parking.owners(model))


def _owners(model: Any) -> set[str]:
    if not _has_any(model):
        return set()
    adapters.claim(_base(model), _status(model).active)
    return adapters.owners(_base(model))


def _trains(model: nn.Module, name: str | None) -> bool:
    return any(item.requires_grad for key, item in model.named_parameters() if name in key.split("."))


@contextlib.contextmanager
def following(model: Any) -> Iterator[None]:
    """After a block that may change the model's adapters, the mixers are those that the adapters call for."""
    base = _base(model)
    if not _owners(model):
        yield
        if adapters.owners(base):  # the block loaded some
            _follow(model, _Status([], True, []), None, {})
        return
    owner = adapters.current(base)
    before, flags = _status(model), {item: item.requires_grad for _, item in mixers.named_parameters(base)}
    trained = _trains(model, owner)
    with undo.on_failure(model, errors=MHCError):
        yield
        _follow(model, before, (owner, trained), flags)


def _follow(model: Any, before: _Status, was: tuple[str | None, bool] | None, flags: Mapping[Any, bool]) -> None:
    base, now = _base(model), _status(model)
    adapters.keep_only(base, getattr(model, "peft_config", {}), before.merged)
    adapters.follow(base, now.active, now.enabled)
    if owner := adapters.current(base):
        # The mixers train when their adapter does. Where that did not change, the user's own choice stays.
        trains = _trains(model, owner)
        same = was == (owner, trains) or (was is not None and was[0] == owner and not (now.enabled and before.enabled))
        for _, item in mixers.named_parameters(base):
            item.requires_grad_(flags.get(item, trains) if same else trains)


def followed(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with following(model):
        return original(model, *args, **kwargs)


@contextlib.contextmanager
def receiving(model: Any, name: str, state: Mapping[str, Any]) -> Iterator[None]:
    """Around the load of an adapter's other weights: check its mixers first, and attach them afterwards."""
    base = _base(model)
    found = adapters.checked(base, state) if parts.entries(state) else {}
    with following(model):
        yield
        adapters.give(base, name, found)


def _wrap_model(original: Original, wrapper: Any, /, model: Any, *args: Any, **kwargs: Any) -> None:
    """Prompt learning injects nothing, so this is where it finds the base model's own mixers."""
    _owners(model)
    original(wrapper, model, *args, **kwargs)


@contextlib.contextmanager
def _disable_adapter(original: Original, model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with following(model):
            stack.enter_context(original(model))
        try:
            yield
        finally:
            with following(model):
                stack.close()


def _unload(original: Original, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _owners(tuner):
        return original(tuner, *args, **kwargs)
    base, status, call = _base(tuner), _status(tuner), bind(original, tuner, *args, **kwargs).arguments
    chosen = status.active if call.get("adapter_names") is None else call["adapter_names"]
    merged = [*status.merged, *(chosen if call.get("merge", True) else ())]
    adapters.owner_for(base, merged)  # refuses two sets before any weight changes
    result = original(tuner, *args, **kwargs)
    adapters.keep_only(base, (), merged)
    adapters.follow(base, (), enabled=True)
    return result


def _combine(original: Original, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if known := _owners(tuner) - {parking.BASE}:
        names = known.intersection(bind(original, tuner, *args, **kwargs).arguments.get("adapters", ()))
        if names:
            raise MHCError(
                f"The adapter {parts.some(names)} has mHC mixers, which a weighted sum of adapters cannot hold. "
                "Call merge_and_unload, and add the other adapters to the result."
            )
    return original(tuner, *args, **kwargs)


def _mixed_batch(original: Original, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("adapter_names") is not None and _owners(tuner):
        base = _base(tuner)
        if any(adapters.owner_for(base, [name]) != adapters.current(base) for name in set(kwargs["adapter_names"])):
            raise MHCError(
                "adapter_names asks for other mHC mixers than the active adapter's, and a batch can run only one set. "
                "Split the batch, and choose with set_adapter or disable_adapter."
            )
    return original(tuner, *args, **kwargs)


def _get_state(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    result, call = original(*args, **kwargs), bind(original, *args, **kwargs).arguments
    model = modules.unwrap(call["model"])
    if not _owners(model):
        return result
    prefix = next(path for path, module in parts.by_path(model).items() if module is _base(model))
    given = {modules.plain_path(key): value for key, value in (call["state_dict"] or {}).items()}
    entries: dict[str, Any] = adapters.entries(_base(model), call["adapter_name"], prefix, given)
    whole = not any(map(is_dtensor, result.values()))  # as PEFT left its own
    entries = {
        key: cast(Any, item).full_tensor() if whole and is_dtensor(item) else item for key, item in entries.items()
    }
    return {**parts.without_entries(result), **entries}


def _set_state(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    model, state, name = (call.arguments[key] for key in ("model", "peft_model_state_dict", "adapter_name"))
    if not parts.entries(state) and name not in _owners(model):
        return original(*args, **kwargs)
    call.arguments["peft_model_state_dict"] = parts.without_entries(state)
    if parts.entries(state) or _is_whole(model, name, state):
        with receiving(model, name, state):
            return original(*call.args, **call.kwargs)
    return original(*args, **kwargs)


def _is_whole(model: Any, name: str, state: Mapping[str, Any]) -> bool:
    """A whole adapter without mixers resets those of the adapter that it replaces. A few weights do not."""
    own = sys.modules["peft"].get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    return len(state) >= len(parts.without_entries(own))


def _hotswap(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    with receiving(call.arguments["model"], call.arguments["adapter_name"], call.arguments["state_dict"]):
        call.arguments["state_dict"] = parts.without_entries(call.arguments["state_dict"])
        return original(*call.args, **call.kwargs)


def _convert_to_lora(original: Original, tuner: Any, /, output_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    return {**original(tuner, output_state_dict, *args, **kwargs), **parts.entries(output_state_dict)}


def _from_pretrained(original: Original, cls: type, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    with undo.on_failure(model, errors=MHCError):
        return original(cls, model, *args, **kwargs)


def _load_adapter(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with undo.on_failure(model, errors=MHCError):
        return original(model, *args, **kwargs)


def _save_pretrained(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    result, call = original(model, *args, **kwargs), bind(original, model, *args, **kwargs).arguments
    if call["is_main_process"]:
        folder = Path(call["save_directory"])
        names = model.peft_config if call["selected_adapters"] is None else call["selected_adapters"]
        if (folder / OLD_FILE).is_file() and not (folder / CONFIG).is_file():
            for config in folder.glob(f"*/{CONFIG}"):  # named adapters that format 1 saved here still need it
                shutil.copy(folder / OLD_FILE, config.with_name(OLD_FILE))
            (folder / OLD_FILE).unlink()
        for name in names:
            finish_folder(model, name, folder if name == "default" else folder / name)
    return result


def finish_folder(model: Any, name: str, folder: Path) -> None:
    """Mark the config that was just saved, and delete the mixers that an older save left."""
    (folder / OLD_FILE).unlink(missing_ok=True)
    if _owners(model) & {name, parking.BASE}:
        config = json.loads((folder / CONFIG).read_bytes())
        config["peft_type"] += f" with {MARK}"
        (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _read_config(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    if isinstance(config.get("peft_type"), str):
        config["peft_type"] = config["peft_type"].removesuffix(f" with {MARK}")
    return config


def _load_weights(original: Original, /, model_id: Any, *args: Any, **kwargs: Any) -> Any:
    return complete(original(model_id, *args, **kwargs), model_id, kwargs)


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
