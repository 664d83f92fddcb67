"""diffusers' saving and loading.

A saved config names the mark as its quantisation method. diffusers refuses a method that it does not know, and prints
its name, so without this package ``from_pretrained`` fails and says why.
"""

import json
import types
from collections import ChainMap
from pathlib import Path
from typing import Any

from torch import nn

from mhc_compile.adapters import owners
from mhc_compile.checkpoint import files, parts, restoring
from mhc_compile.checkpoint.files import MARK
from mhc_compile.errors import MHCError
from mhc_compile.integrations.patching import Call, shadowed
from mhc_compile.model import mixers
from mhc_compile.optim import registry

_QUANTIZATION = "quantization_config"


def write_config(call: Call, self: Any) -> str:
    text = call()
    if not isinstance(self, nn.Module) or not mixers.has_mixers(self):
        return text
    config = json.loads(text)
    config[_QUANTIZATION] = {"quant_method": MARK, "inner": config.get(_QUANTIZATION)}
    return json.dumps(config, indent=2, sort_keys=True) + "\n"


def read_config(call: Call) -> Any:
    config = call()
    marked = isinstance(config.get(_QUANTIZATION), dict) and config[_QUANTIZATION].get("quant_method") == MARK
    if marked and (inner := config.pop(_QUANTIZATION).get("inner")) is not None:
        config[_QUANTIZATION] = inner
    return config


def load_weights(call: Call, model: Any, state_dict: Any, resolved_model_file: Any, loaded_keys: Any) -> Any:
    if not any(map(parts.is_entry, loaded_keys)):
        if files.is_marked(Path(resolved_model_file[0]).with_name("config.json")):
            files.require_mixers({}, Path(resolved_model_file[0]).parent)
        return call()
    shards = [state_dict] if state_dict else [files.read(path, entries_only=True).state for path in resolved_model_file]
    found = restoring.checked(model, parts.within(model, ChainMap(*shards)))
    others = [key for key in loaded_keys if not parts.is_entry(key)]
    result = call(state_dict=state_dict and parts.without_entries(state_dict), loaded_keys=others)
    restoring.restore(model, found)
    return result


def read_single_file(call: Call) -> Any:
    """``from_single_file`` renames the keys that it knows, and skips the rest."""
    if parts.entries(state := call()):
        raise MHCError(
            "The file has mHC mixers, which from_single_file would drop. Use from_pretrained on its folder, or build "
            "the model and call mhc_compile.load(model, file)."
        )
    return state


def save_average(call: Call, self: Any) -> Any:
    """It copies its tensors, by position, into a new plain model. That one needs the averaged model's plan."""
    kind, shapes = self.model_cls, [item.shape for item in self.shadow_params]
    models = (module for model in registry.models() for module in model.modules() if type(module) is kind)
    sources = [
        item for item in models if mixers.has_mixers(item) and [each.shape for each in item.parameters()] == shapes
    ]
    if not sources:
        return call()
    if len({tuple(mixers.plans(source).values()) for source in sources}) > 1:
        raise MHCError(
            f"Several {kind.__name__} with different mHC plans fit this EMAModel. Use its copy_to on the model that it "
            "averages, and save that model."
        )

    def from_config(config: Any) -> nn.Module:
        model = kind.from_config(config)
        restoring.restore(model, restoring.checked(model, sources[0].state_dict()))
        return model

    with shadowed(self, model_cls=types.SimpleNamespace(from_config=from_config)):
        return call()


def save_adapter(call: Call, self: Any, adapter_name: str | None, safe_serialization: bool) -> Any:
    """The file's metadata names the mark as its way to initialise weights. PEFT knows none such, and prints it."""
    config = getattr(self, "peft_config", {}).get(adapter_name)
    if config is None or owners.chosen(self, [adapter_name or ""]) is None:
        return call()
    if not safe_serialization or "init_lora_weights" not in (fields := config.to_dict()):
        raise MHCError(
            "Only a LoRA in a safetensors file can declare its mHC mixers, and other loaders would drop them. Leave "
            "out safe_serialization=False, or use mhc_compile.save(model, path)."
        )
    fields["init_lora_weights"] = MARK + json.dumps(fields["init_lora_weights"])
    with shadowed(config, to_dict=lambda: fields):
        return call()
