"""Reading a checkpoint, wherever it lies, as a flat dict of tensors. Nothing here unpickles arbitrary objects."""

import errno
import json
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from mhc_compile.checkpoint import parts
from mhc_compile.errors import MHCError

MARK = "mhc (this checkpoint has mHC mixers: import mhc_compile before calling from_pretrained)"  # in saved configs
OLD_FILE = "mhc_mixers.safetensors"  # format 1 kept an adapter's mixers beside it
NOTICE = "-99999-of-99999.safetensors"  # ends the name of the shard that stops other loaders
_FOLDER_FILES = [
    name + index
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    )
    for index in ("", ".index.json")
]


class Checkpoint(NamedTuple):
    state: dict[str, Any]
    metadata: dict[str, str]


def read(path: str | os.PathLike[str], entries_only: bool = False) -> Checkpoint:
    """A file, an index of shards or a ``save_pretrained`` folder. ``entries_only`` leaves out the other weights."""
    try:
        return _read_folder(Path(path)) if Path(path).is_dir() else _read_file(Path(path), entries_only)
    except pickle.UnpicklingError as error:
        raise MHCError(
            f"{path} is not a checkpoint of tensors alone, and loading never unpickles other objects. "
            "Save it with mhc_compile.save(model, path) or torch.save(model.state_dict(), path)."
        ) from error
    except OSError as error:
        cause = "it is truncated or damaged" if error.errno == errno.EINVAL else error  # torch seeks past the end
        raise MHCError(f"The checkpoint {path} cannot be read: {cause}.") from error
    except MHCError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise MHCError(f"The checkpoint {path} is truncated, damaged or of another format ({error}).") from error


def is_notice(path: object) -> bool:
    return str(path).endswith(NOTICE)


def is_marked(config: str | os.PathLike[str]) -> bool:
    return Path(config).is_file() and MARK.encode() in Path(config).read_bytes()


def require_mixers(state: Mapping[str, Any], where: object) -> None:
    """For a checkpoint whose config has the mark."""
    if not parts.entries(state):
        raise MHCError(
            f"The config of {where} declares mHC mixers, but the weights have none. If an older save left its "
            "weights file in the folder, delete that file. Otherwise save the model again."
        )


def _read_folder(folder: Path) -> Checkpoint:
    present = [name for name in _FOLDER_FILES if (folder / name).is_file()]
    if not present and (folder / OLD_FILE).is_file():
        return read(folder / OLD_FILE)
    if not present:
        raise MHCError(f"The folder {folder} has none of {', '.join(_FOLDER_FILES)}. Give the checkpoint's file.")
    first = read(folder / present[0])
    for name in present[1:]:
        if not _agree(first.state, read(folder / name).state):
            raise MHCError(
                f"{present[0]} and {name} in {folder} hold different weights. Delete the older one, or give the file "
                "that you mean."
            )
    if is_marked(folder / "config.json"):
        require_mixers(first.state, folder)
    return first


def _agree(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """One of two formats may leave out the second names of tied weights."""
    shared = one.keys() & other.keys()
    return (
        len(shared) == min(len(one), len(other))
        and parts.entries(one).keys() == parts.entries(other).keys()
        and all(one[key].shape == other[key].shape and bool((one[key] == other[key]).all()) for key in shared)
    )


def _read_index(path: Path, entries_only: bool) -> dict[str, Any]:
    index = json.loads(path.read_bytes())
    places = index.get("weight_map", index)  # accelerate also takes the bare map
    places = {
        key: name for key, name in places.items() if (parts.is_entry(key) or not entries_only) and not is_notice(name)
    }
    shards = {name: read(path.with_name(name), entries_only).state for name in set(places.values()) - {path.name}}
    if absent := [key for key, name in places.items() if key not in shards.get(name, ())]:
        raise MHCError(f"{path} lists {parts.some(absent)}, which its shards lack. They are from different saves.")
    if unlisted := {key for shard in shards.values() for key in shard} - places.keys():
        raise MHCError(f"{path} does not list {parts.some(unlisted)} of its shards. They are from different saves.")
    return {key: shards[name][key] for key, name in places.items()}


def _read_file(path: Path, entries_only: bool) -> Checkpoint:
    if path.suffix == ".json":
        return Checkpoint(_read_index(path, entries_only), {})
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise EOFError(f"it has {len(start)} bytes")
    if start[8:] == b"{":  # safetensors: the length of a JSON header, then the header
        with safe_open(path, "pt") as tensors:
            keys = [key for key in tensors.keys() if not entries_only or parts.is_entry(key)]  # noqa: SIM118
            return Checkpoint({key: tensors.get_tensor(key) for key in keys}, tensors.metadata() or {})
    with path.open("rb") as file:
        state = torch.load(file, map_location="cpu", weights_only=True)
    if not isinstance(state, Mapping):
        raise MHCError(f"{path} holds a {type(state).__name__}, not a state dict.")
    return Checkpoint(parts.entries(state) if entries_only else dict(state), {})
