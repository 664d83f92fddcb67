"""Keeping the mixers through transformers' and PEFT's own saving and loading, which would drop them.

A saved config gets an entry in ``fusion_config``. transformers refuses an entry that it does not know, and prints
its name, so without this package ``from_pretrained`` fails and says why. With it, the mixers are restored.
"""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from mhc_compile.checkpoint import files, loading, saving
from mhc_compile.model import mixers

MARK = "mhc (this checkpoint has mHC mixers: import mhc_compile before calling from_pretrained)"


def _has_mixers(model: Any) -> bool:
    return next(mixers.named_parameters(model), None) is not None


def _adapt_transformers(module: ModuleType) -> None:
    model_class = module.PreTrainedModel
    save = model_class.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_mixers(self):
            return save(self, *args, **kwargs)
        before = getattr(self.config, "fusion_config", None)  # other models may share the config, so put it back
        self.config.fusion_config = {**(before or {}), MARK: False}
        try:
            return save(self, *args, **kwargs)
        finally:
            _set_fusions(self.config, before)

    model_class.save_pretrained = save_pretrained
    fusions: Any = importlib.util.find_spec("transformers.fusion_mapping") and importlib.import_module(
        "transformers.fusion_mapping"
    )
    registry, load_weights = (
        getattr(fusions, "_FUSION_REGISTRY", None),
        getattr(model_class, "_load_pretrained_model", None),
    )
    if fusions is None or registry is None or load_weights is None:
        return  # in such a release only mhc_compile.load restores the mixers

    def load_with_mixers(model: Any, state: Any, paths: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        result = load_weights(model, state, paths, load_config, *args, **kwargs)
        dropped = {key for key in result[0].unexpected_keys if mixers.is_key(key)}
        declared = getattr(model.config, "fusion_config", None) or {}
        if dropped or MARK in declared:
            _restore(model, [state] if state is not None else paths, load_config.weight_mapping or ())
            result[0].unexpected_keys -= dropped
            _set_fusions(model.config, {name: value for name, value in declared.items() if name != MARK})
        return result

    model_class._load_pretrained_model = staticmethod(load_with_mixers)
    registry[MARK] = type("Nothing", (fusions.ModuleFusionSpec,), {"is_fused": lambda *_: False})()


def _set_fusions(config: Any, fusions: dict[str, Any] | None) -> None:
    if fusions:
        config.fusion_config = fusions
    else:
        vars(config).pop("fusion_config", None)


def _restore(model: Any, sources: list[Any], conversions: Any) -> None:
    """Load the mHC entries under the names that transformers gives the other weights."""
    from transformers.core_model_loading import WeightRenaming

    state = {}
    for source in sources:
        for key, value in files.read(source, containing="mhc").state.items():
            for renaming in (item for item in conversions if isinstance(item, WeightRenaming)):
                key = renaming.rename_source_key(key)[0]
            if mixers.is_key(key):
                state[key] = value
    # A checkpoint with a head may go into the base model, and the reverse.
    prefix, paths = f"{model.base_model_prefix}.", {path for path, _ in model.named_modules()}
    for rename in (str, lambda key: key.removeprefix(prefix), prefix.__add__):
        renamed = {rename(key): value for key, value in state.items()}
        if all(key.rpartition(".")[0] in paths for key in renamed):
            state = renamed
            break
    if state:
        loading.restore(model, state, {})


def _adapt_peft(module: ModuleType) -> None:
    """PEFT saves only its adapters, so the mixers go in a file beside them."""
    save, load = module.PeftModel.save_pretrained, module.PeftModel.load_adapter

    @functools.wraps(save)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        save(self, save_directory, *args, **kwargs)
        if _has_mixers(self) and kwargs.get("is_main_process", True):
            given = {key: value for key, value in (kwargs.get("state_dict") or {}).items() if mixers.is_key(key)}
            saving.write(self, given or self.state_dict(), Path(save_directory, files.MIXERS_FILE), mixers_only=True)

    @functools.wraps(load)
    def load_adapter(self: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(self, model_id, *args, **kwargs)
        path = Path(model_id, kwargs.get("subfolder") or "", files.MIXERS_FILE)
        if path.is_file():
            loading.restore(self, *files.read(path))
        return result

    module.PeftModel.save_pretrained, module.PeftModel.load_adapter = save_pretrained, load_adapter


class _AfterImport(importlib.abc.MetaPathFinder):
    """Adapts a library once it is imported, so that we never import it ourselves."""

    def __init__(self, adapters: dict[str, Callable[[ModuleType], None]]) -> None:
        self._adapters, self._finding = adapters, set[str]()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._adapters or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._adapters[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install() -> None:
    adapters: dict[str, Callable[[ModuleType], None]] = {
        "transformers.modeling_utils": _adapt_transformers,
        "peft.peft_model": _adapt_peft,
    }
    for name in adapters.keys() & sys.modules.keys():
        adapters.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(adapters))
