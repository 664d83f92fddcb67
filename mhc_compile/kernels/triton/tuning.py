"""The tiles that ``mhc-compile check --tune`` found: a JSON file for each card, width, dtype and stream count."""

import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.kernels import cache
from mhc_compile.kernels.triton import runtime
from mhc_compile.kernels.triton.tiles import TILES, Overrides, Tile
from mhc_compile.kernels.variants import Variant

_KERNELS = sorted({kernel for kernel, _ in TILES})
_MOST = Tile(tokens=256, columns=8192, warps=32, stages=8, programs=32)
_POWERS_OF_TWO = ("tokens", "columns", "warps")
_ignored: set[tuple[Path, str]] = set()


def path(variant: Variant) -> Path:
    dtype = str(variant.dtype).removeprefix("torch.")
    name = f"{runtime.card(variant.device)}-{variant.rule.streams}x{variant.width}-{dtype}"
    return cache.folder() / "tiles" / f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}.json"


def load(variant: Variant) -> Overrides:
    """Tiles change only the rounding, so a file that cannot be used is a warning."""
    file = path(variant)
    try:
        return parse(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except (OSError, ValueError, RecursionError) as error:
        ignore(file, str(error))
        return ()


def ignore(file: Path, cause: str) -> None:
    if (file, cause) not in _ignored:
        fix = "The built-in tiles are used. Delete the file, or run `mhc-compile check --tune` again."
        warnings.warn(f"The tuning file {file} is ignored: {cause}. {fix}", MHCWarning, stacklevel=2)
        _ignored.add((file, cause))


def parse(content: bytes) -> Overrides:
    try:
        found = json.loads(content)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(found, dict):
        raise ValueError("it must be an object with a tile for each kernel")
    return tuple((kernel, _tile(kernel, found[kernel])) for kernel in sorted(found))


def _tile(kernel: str, sizes: Any) -> Tile:
    if kernel not in _KERNELS:
        raise ValueError(f"there is no kernel {kernel!r}, only {', '.join(_KERNELS)}")
    if not isinstance(sizes, dict) or sizes.keys() != set(Tile._fields):
        raise ValueError(f"the tile of {kernel} must have exactly {', '.join(Tile._fields)}")
    for name, most in _MOST._asdict().items():
        size, is_power = sizes[name], name in _POWERS_OF_TWO
        if type(size) not in (int, float) or size not in range(1, most + 1) or (is_power and int(size).bit_count() > 1):
            kind = "power of two" if is_power else "whole number"
            raise ValueError(f"{name} of {kernel} must be a {kind} from 1 to {most}, not {json.dumps(size)}")
    return Tile(*(int(sizes[name]) for name in Tile._fields))


def save(variant: Variant, overrides: Overrides) -> Path:
    """The file appears by a rename, so no process reads half of one."""
    file = path(variant)
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as private:
            draft = Path(private, file.name)
            draft.write_text(json.dumps({kernel: tile._asdict() for kernel, tile in overrides}, indent=2) + "\n")
            return draft.replace(file)
    except OSError as error:
        raise MHCError(f"{file} cannot be written: {error}. Set MHC_CACHE_DIR to a writable folder.") from error
