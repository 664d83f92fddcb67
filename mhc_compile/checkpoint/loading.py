"""``mhc_compile.load``: a whole checkpoint from any source. Everything is checked before any change."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from mhc_compile.checkpoint import files, parts, restoring, saving, sharded, state_dicts
from mhc_compile.compat import modules
from mhc_compile.errors import MHCError

Model = TypeVar("Model", bound=nn.Module)


def load(model: Model, checkpoint: Mapping[str, Any] | str | os.PathLike[str]) -> Model:
    """Load a state dict, a file or a folder, with or without mixers, or mixers alone."""
    inner = saving.require_module(model, "load")
    if not isinstance(checkpoint, Mapping | str | os.PathLike):
        raise MHCError(f"A checkpoint is a state dict, a file or a folder, not {type(checkpoint).__name__}.")
    own = parts.without_entries(inner.state_dict(keep_vars=True))
    if any(isinstance(value, Tensor) and value.is_meta for value in own.values()):
        raise MHCError(
            "The model is on the meta device, so it could hold nothing. Call model.to_empty(device=...) first."
        )
    ours = {modules.plain_path(key): value for key, value in own.items()}
    if isinstance(checkpoint, Mapping):
        state, metadata = _plain_keys(checkpoint, ours), dict[str, str]()
    elif _is_adapter(path := Path(checkpoint).expanduser(), inner):
        _load_adapter(inner, path)
        return model
    else:
        state, metadata = _read(inner, path, ours)

    if mismatch := _base_mismatch(state, ours):
        parts.refuse(mismatch)
    found = restoring.checked(inner, state)
    if saving.BASE_KEY in metadata:
        _check_base(saving.describe_base(inner, parts.planned(found)), metadata[saving.BASE_KEY])
    weights = {key: state[plain] for key in own if (plain := modules.plain_path(key)) in state}

    def load_weights() -> None:
        try:
            with state_dicts.undone_on_failure(inner, own, weights, strict=False):
                inner.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            raise MHCError(f"The checkpoint's weights do not fit the model. {error}") from error

    restoring.restore(inner, found, load_weights)
    return model


def _is_adapter(path: Path, model: nn.Module) -> bool:
    """A folder may also hold the base model's weights, which a model without adapters takes."""
    return (path / "adapter_config.json").is_file() and (
        hasattr(model, "peft_config") or not (path / "config.json").is_file()
    )


def _load_adapter(model: Any, folder: Path) -> None:
    if not getattr(model, "peft_config", None):
        raise MHCError(
            f"{folder} holds an adapter, and the model has none. Use peft.PeftModel.from_pretrained(model, folder)."
        )
    import peft

    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), "cpu"), active[0])


def _read(model: Any, path: Path, ours: Mapping[str, Any]) -> files.Checkpoint:
    if (path / sharded.METADATA).is_file():
        return files.Checkpoint(_plain_keys(sharded.read(path, ours.keys()), ours), {})
    state, metadata = files.read(path)
    state = _plain_keys(state, ours)
    if (path / "config.json").is_file() and hasattr(model, "base_model_prefix") and _base_mismatch(state, ours):
        # transformers may rename and split weights as it saves, and only it knows the way back.
        try:
            other, report = type(model).from_pretrained(path, output_loading_info=True)
        except MHCError:
            raise
        except Exception as error:
            raise MHCError(f"{type(model).__name__} cannot read the checkpoint {path}: {error}") from error
        if report["missing_keys"]:
            parts.refuse(f"it lacks {parts.some(report['missing_keys'])}")
        state = _plain_keys(other.state_dict(), ours)
    return files.Checkpoint(state, metadata)


def _plain_keys(state: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """The keys without what ``torch.compile`` and DDP put in them."""
    if not any(isinstance(value, Tensor) for value in state.values()) or any(type(key) is not str for key in state):
        raise MHCError(
            f"The checkpoint is not a state dict: its entries are [{parts.some(map(str, state))}]. "
            "Pass the model's part."
        )
    plain = {modules.plain_path(key): value for key, value in state.items()}
    if all(key.startswith("module.") for key in plain) and not all(key.startswith("module.") for key in ours):
        return {key.removeprefix("module."): value for key, value in plain.items()}
    return plain


def _base_mismatch(state: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    """How the checkpoint's other tensors differ from the model's. It may have none, and one name of tied ones."""
    theirs = parts.without_entries(state)
    if not theirs:
        return None
    if unknown := theirs.keys() - ours.keys():
        return f"the model has no {parts.some(unknown)}"
    given = {id(ours[key]) for key in theirs}
    if missing := [key for key, value in ours.items() if id(value) not in given]:
        return f"it lacks {parts.some(missing)}"
    for key, value in theirs.items():
        if not isinstance(ours[key], Tensor):
            continue
        if not isinstance(value, Tensor) or value.is_meta:
            raise MHCError(f"The checkpoint's {key} is not a tensor with data. Save a model that is not offloaded.")
        if value.shape != ours[key].shape:
            return f"{key} has shape {tuple(value.shape)} there and {tuple(ours[key].shape)} in the model"
    return None


def _check_base(ours: Mapping[str, Any], text: str) -> None:
    """Mixers saved alone say what blocks they came from. Adapters may differ, so only shared names count."""
    try:
        theirs = {path: {name: [*shape] for name, shape in shapes.items()} for path, shapes in json.loads(text).items()}
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise MHCError(f"The checkpoint's metadata {saving.BASE_KEY} is damaged. Use another copy.") from error
    if ours.keys() != theirs.keys():
        parts.refuse(f"only one of the two has {parts.some(ours.keys() ^ theirs.keys())}")
    for path, shapes in theirs.items():
        for name in shapes.keys() & ours[path].keys():
            if shapes[name] != ours[path][name]:
                parts.refuse(
                    f"{path}.{name} had shape {tuple(shapes[name])}, and has {tuple(ours[path][name])} in the model"
                )
