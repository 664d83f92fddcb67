"""diffusers' saving and loading.

A saved config names the mark as its quantisation method. diffusers refuses a method that it does not know, and prints
its name, so without this package ``from_pretrained`` fails and says why.
"""

import json
from pathlib import Path
from typing import Any

from torch import nn

from mhc_compile.checkpoint import files, parts, restoring
from mhc_compile.checkpoint.files import MARK
from mhc_compile.integrations import peft
from mhc_compile.integrations.patching import Original, bind, patch

_QUANTIZATION = "quantization_config"


def adapt_models(module: Any) -> None:
    from diffusers.configuration_utils import ConfigMixin

    patch(ConfigMixin, "to_json_string", _write_config)
    patch(ConfigMixin, "_dict_from_json_file", _read_config)
    patch(module.ModelMixin, "_load_pretrained_model", _load_weights)


def adapt_adapters(module: Any) -> None:
    for name in (
        *("set_adapter", "set_adapters", "delete_adapters", "unload_lora"),
        *("disable_adapters", "enable_adapters", "disable_lora", "enable_lora"),
    ):
        patch(module.PeftAdapterMixin, name, peft.followed)


def _write_config(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> str:
    text = original(model, *args, **kwargs)
    if not isinstance(model, nn.Module) or not parts.has_mixers(model):
        return text
    config = json.loads(text)
    config[_QUANTIZATION] = {"quant_method": MARK, "inner": config.get(_QUANTIZATION)}
    return json.dumps(config, indent=2, sort_keys=True) + "\n"


def _read_config(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    marked = isinstance(config.get(_QUANTIZATION), dict) and config[_QUANTIZATION].get("quant_method") == MARK
    if marked and (inner := config.pop(_QUANTIZATION).get("inner")) is not None:
        config[_QUANTIZATION] = inner
    return config


def _load_weights(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, *args, **kwargs)
    model, state, paths, keys = (
        call.arguments[name] for name in ("model", "state_dict", "resolved_model_file", "loaded_keys")
    )
    if not any(map(parts.is_entry, keys)):
        if files.is_marked(Path(paths[0]).with_name("config.json")):
            files.require_mixers({}, Path(paths[0]).parent)
        return original(*args, **kwargs)
    call.arguments["loaded_keys"] = [key for key in keys if not parts.is_entry(key)]
    if state is None:
        state = {key: value for path in paths for key, value in files.read(path, entries_only=True).state.items()}
    else:
        call.arguments["state_dict"] = parts.without_entries(state)
    found = restoring.checked(model, parts.within(model, state))
    result = original(*call.args, **call.kwargs)
    restoring.restore(model, found)
    return result
