"""diffusers' saving and loading.

A saved config names the mark as its quantisation method. diffusers refuses a method that it does not know, and prints
its name, so without this package ``from_pretrained`` fails and says why.
"""

import json
import types
from pathlib import Path
from typing import Any

from torch import nn

from mhc_compile.checkpoint import files, parts, restoring
from mhc_compile.checkpoint.files import MARK
from mhc_compile.errors import MHCError
from mhc_compile.integrations import peft
from mhc_compile.integrations.patching import Original, bind, patch
from mhc_compile.optim import registry

_QUANTIZATION = "quantization_config"


def adapt_models(module: Any) -> None:
    from diffusers.configuration_utils import ConfigMixin

    patch(ConfigMixin, "to_json_string", _write_config)
    patch(ConfigMixin, "_dict_from_json_file", _read_config)
    patch(module.ModelMixin, "_load_pretrained_model", _load_weights)


def adapt_averages(module: Any) -> None:
    patch(module.EMAModel, "save_pretrained", _save_average)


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


def _save_average(original: Original, average: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It copies its tensors, by position, into a new plain model. That one needs the averaged model's plan."""
    kind, shapes = average.model_cls, [item.shape for item in average.shadow_params]
    models = (module for model in registry.models for module in model.modules() if type(module) is kind)
    sources = [
        item for item in models if parts.has_mixers(item) and [each.shape for each in item.parameters()] == shapes
    ]
    if not sources:
        return original(average, *args, **kwargs)
    if len({tuple(parts.plans(source).values()) for source in sources}) > 1:
        raise MHCError(
            f"Several {kind.__name__} with different mHC plans fit this EMAModel. Use its copy_to on the model that it "
            "averages, and save that model."
        )

    def from_config(config: Any) -> nn.Module:
        model = kind.from_config(config)
        restoring.restore(model, restoring.checked(model, sources[0].state_dict()))
        return model

    average.model_cls = types.SimpleNamespace(from_config=from_config)
    try:
        return original(average, *args, **kwargs)
    finally:
        average.model_cls = kind
