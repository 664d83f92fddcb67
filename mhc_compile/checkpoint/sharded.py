"""Reading a model's whole tensors from a ``torch.distributed.checkpoint`` folder, in one process."""

import pickle
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from mhc_compile.checkpoint import parts
from mhc_compile.compat import checkpoints
from mhc_compile.errors import MHCError

METADATA = ".metadata"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not checkpoints.may_be_in_metadata(module, name):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}, and loading never unpickles other objects")
        return super().find_class(module, name)


def read(folder: Path, keys: Collection[str]) -> dict[str, Any]:
    """The part of the checkpoint that has most of a model's ``keys``: optimizers and the like may lie beside it."""
    import torch.distributed.checkpoint as dcp

    try:
        with (folder / METADATA).open("rb") as file:
            metadata = _Unpickler(file).load()
        stored = metadata.state_dict_metadata
        prefix = _prefix(stored.keys(), keys, folder)
        wanted = {
            key: torch.empty(item.size, dtype=item.properties.dtype, device="meta")
            for key, item in stored.items()
            if key.startswith(prefix) and hasattr(item, "size")
        }
        if sum(value.nbytes for value in wanted.values()) > sum(item.stat().st_size for item in folder.iterdir()):
            raise ValueError("its files are smaller than the tensors that it lists")
        state = {key: torch.empty_like(value, device="cpu") for key, value in wanted.items()}
        reader = dcp.FileSystemReader(folder)
        reader.read_metadata = lambda *args, **kwargs: metadata  # type: ignore[method-assign]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.load(state, storage_reader=reader, no_dist=True)
    except MHCError:
        raise
    except (Exception, dcp.CheckpointException) as error:  # a damaged pickle can raise anything
        cause = str(error).strip().rpartition("\n")[2]
        raise MHCError(f"The checkpoint {folder} is truncated, damaged or of another format ({cause}).") from error
    return {key.removeprefix(prefix): value for key, value in state.items()}


def _prefix(stored: Collection[str], keys: Collection[str], folder: Path) -> str:
    counts: dict[str, int] = {}
    for key in stored:
        for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == ".")):
            if key[start:] in keys:
                counts[key[:start]] = counts.get(key[:start], 0) + 1
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if not best:
        parts.refuse(f"it has none of {parts.some(keys)}")
    if len(best) > 1:
        raise MHCError(
            f"{folder} holds several such models, under {parts.some(best)}. Prepare the model, and choose one with "
            "torch.distributed.checkpoint.load."
        )
    return best[0]
