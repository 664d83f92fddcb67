"""What torch.distributed.checkpoint keeps private. Nothing here imports it."""

import torch

# Beneath load, once each Stateful has given its state dict; and beneath set_model_state_dict and set_state_dict.
LOAD = "torch.distributed.checkpoint.state_dict_loader:_load_state_dict"
SET_MODEL = "torch.distributed.checkpoint.state_dict:_load_model_state_dict"
COMPILED = "_orig_mod."  # what starts the keys of a compiled wrapper

_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


def may_be_in_metadata(module: str, name: str) -> bool:
    """Whether torch pickles this global into a checkpoint's ``.metadata``."""
    return name in _IN_METADATA.get(module, ()) or (module == "torch" and type(vars(torch).get(name)) is torch.dtype)
