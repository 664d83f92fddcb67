"""What makes a folder of transformers load whole or not at all, in a program that has not imported this package.

Loaders that skip unknown keys would run the plain model. So the weights are always listed as shards, and the last shard
is a notice that no safetensors reader accepts: it has the mark for a dtype, which the reader's error prints. The config
names a module in the folder, which ``trust_remote_code=True`` runs and which imports this package.
"""

import json
from pathlib import Path

from safetensors import safe_open

from mhc_compile.checkpoint.files import MARK, NOTICE

LOADER = "load_mhc.Config"
_SOURCE = '''"""This model has mHC mixers. Importing mhc_compile makes transformers load them."""

import mhc_compile  # noqa: F401
from transformers import AutoConfig


class Config:
    @classmethod
    def register_for_auto_class(cls, *args):
        pass

    @classmethod
    def from_pretrained(cls, name, **kwargs):
        return AutoConfig.from_pretrained(name, **{**kwargs, "trust_remote_code": False})
'''
_IMPORT = "import mhc_compile  # noqa: E402, F401  (this model has mHC mixers)\n"


def _paths(folder: Path, variant: str | None) -> tuple[Path, Path, Path]:
    """The single weights file, the index and the notice."""
    dotted = "" if variant is None else f".{variant}"
    names = f"model{dotted}.safetensors", f"model.safetensors.index{dotted}.json", f"model{dotted}{NOTICE}"
    return folder / names[0], folder / names[1], folder / names[2]


def seal(folder: Path, variant: str | None) -> None:
    whole, index, notice = _paths(folder, variant)
    if _lists_shards(index):
        whole.unlink(missing_ok=True)  # from an earlier save, and loaders would prefer it
        listed = json.loads(index.read_bytes())
    else:
        shard = whole.replace(whole.with_name(f"{whole.stem}-00001-of-00001.safetensors"))
        with safe_open(shard, "pt") as tensors:
            keys = tensors.keys()
        listed = {"metadata": {"total_size": shard.stat().st_size}, "weight_map": dict.fromkeys(keys, shard.name)}
    header = json.dumps({"mhc_notice": {"dtype": MARK, "shape": [0], "data_offsets": [0, 0]}}).encode()
    notice.write_bytes(len(header).to_bytes(8, "little") + header)
    listed["weight_map"]["mhc_notice"] = notice.name
    index.write_text(json.dumps(listed, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def unseal(folder: Path, variant: str | None) -> None:
    """After a plain model was saved over one with mixers: transformers deletes old shards, but not their index."""
    _, index, notice = _paths(folder, variant)
    if index.is_file() and notice.name in index.read_text(encoding="utf-8") and not _lists_shards(index):
        index.unlink(missing_ok=True)


def _lists_shards(index: Path) -> bool:
    """Whether the index is from the latest save."""
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else ()
    return bool(names) and all(index.with_name(name).is_file() for name in names)


def add_loader(folder: Path) -> None:
    """A model that has code of its own gets the import there."""
    named = json.loads((folder / "config.json").read_bytes())["auto_map"]["AutoConfig"]
    module = folder / f"{named.partition('.')[0]}.py"
    if named == LOADER:
        module.write_text(_SOURCE, encoding="utf-8")
    elif module.parent == folder and module.is_file() and _IMPORT.encode() not in (source := module.read_bytes()):
        module.write_bytes(source + b"\n" + _IMPORT.encode())
