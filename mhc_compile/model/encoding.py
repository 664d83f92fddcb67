"""A plan's stored form: two state-dict entries.

Formats 2 and 3 store bits as floats, and read each against the largest. So averaging or casting every entry of a state
dict leaves the plan as it was.
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mhc_compile.errors import MHCError
from mhc_compile.mixings import OtherMixing
from mhc_compile.model.plan import FORMAT_KEY, PLAN_KEY, Plan, Slot
from mhc_compile.options import Architecture

FORMAT = 3
MAX_BYTES = 2**22
MAX_NUMBER = 2**20
MAX_AXES = 64
# What each slot of an earlier format has, without saying so.
IMPLIED: dict[int, dict[str, Any]] = {
    1: {"early": True, "waits": None, "recorded": None, "routed": False, "parallel": False},
    2: {"recorded": None, "routed": False, "parallel": False},
}
_LACKING = {1: ("single_pass", "static"), 2: ("static",)}  # options that an earlier format has not
_RANGES = {
    **dict.fromkeys(("chain", "position", "turn", "waits"), range(MAX_NUMBER + 1)),
    "width": range(1, MAX_NUMBER + 1),
    "axis": range(-MAX_AXES, 0),
    "adds": range(1, MAX_AXES + 1),
}
_NULLABLE = ("waits", "adds", "recorded")

# For each plan entry of a live state dict, a weak reference to its module: some loaders write into entries in place.
sources = WeakIdKeyDictionary()


def encode(plan: Plan, members: Sequence[str] = ()) -> dict[str, Tensor]:
    """``members`` are the paths of a root's modules that have mixers, so that a loader can tell that one is missing."""
    stored = {
        "architecture": plan.architecture.stored(),
        "slots": [asdict(slot) for slot in plan.slots],
        "methods": plan.methods,
        "root": plan.root,
        "members": list(dict.fromkeys(members)),
    }
    text = json.dumps(stored, separators=(",", ":")).encode()
    bits = np.unpackbits(np.frombuffer(text + _checksum(text), np.uint8)).reshape(-1, 8)
    return {
        FORMAT_KEY: torch.tensor([FORMAT], dtype=torch.float32, device="cpu"),
        PLAN_KEY: torch.tensor(bits, dtype=torch.float32, device="cpu"),
    }


def decode(version: Any, data: Any, where: str) -> tuple[Plan, list[str]]:
    """The plan and members of any format. ``where`` is the module's path, for messages."""
    try:
        found, text = _unpack(version, data)
        if found <= FORMAT:
            return _parse(json.loads(text), found)
    except OtherMixing:
        raise
    except (ArithmeticError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise MHCError(
            f"The checkpoint's mHC plan for '{where}' is damaged: {cause}. Use another copy of the checkpoint."
        ) from error
    raise MHCError(f"The checkpoint has mHC format {found}, newer than this release's {FORMAT}. Upgrade mhc-compile.")


def format_of(data: Tensor) -> Tensor:
    """The format entry that goes with a plan entry."""
    if data.ndim != 2 or not 0 < data.numel() <= MAX_BYTES * 8 or data.is_meta or data.layout != torch.strided:
        return torch.tensor(1, device="cpu")
    one = data.float().max()
    return one * (FORMAT if b'"routed":' in np.packbits((data.float() > one / 2).cpu().numpy()).tobytes() else 2)


def _checksum(text: bytes) -> bytes:
    return zlib.crc32(text).to_bytes(4, "big")


def _require(valid: bool, fault: str) -> None:
    if not valid:
        raise ValueError(fault)


def _unpack(version: Any, data: Any) -> tuple[int, bytes]:
    _require(isinstance(version, Tensor) and isinstance(data, Tensor), f"it needs both {PLAN_KEY} and {FORMAT_KEY}")
    _require(0 < data.numel() <= MAX_BYTES * (8 if data.ndim == 2 else 1), f"it is empty or over {MAX_BYTES} bytes")
    values = data.detach().cpu().float().numpy()
    one = float(values.max()) if values.ndim == 2 else 1.0
    found = round(version.item() / one)
    if found > FORMAT:
        return found, b""
    _require(min(found, 2) == values.ndim > 0, f"its entries are not those of format {found}")
    if found == 1:
        return found, bytes(round(value) for value in values.tolist())
    packed = np.packbits(values > one / 2).tobytes()
    _require(_checksum(packed[:-4]) == packed[-4:], "its checksum is wrong, as in an average of different plans")
    return found, packed[:-4]


def _parse(stored: Any, version: int) -> tuple[Plan, list[str]]:
    slots = tuple(_slot({**slot, **IMPLIED.get(version, {})}) for slot in stored["slots"])
    _require(len({(slot.chain, slot.position) for slot in slots}) == len(slots), "two sites have one place in a chain")
    _require(type(stored["root"]) is bool, "root is neither true nor false")
    architecture = Architecture.from_stored(
        {**stored["architecture"], **dict.fromkeys(_LACKING.get(version, ()), False)}
    )
    _require(architecture.streams > 1, "it has one stream")
    plan = Plan(architecture, slots, tuple(_texts(stored["methods"])), stored["root"])
    return plan, _texts(stored["members"]) if version > 1 else []


def _slot(stored: Any) -> Slot:
    for name, allowed in _RANGES.items():
        value = stored.get(name) if name == "adds" else stored[name]
        valid = (type(value) is int and value in allowed) or (name in _NULLABLE and value is None)
        _require(valid, f"{name} is {value!r:.40}, not a whole number from {allowed[0]} to {allowed[-1]}")
    for name in ("early", "recorded", "routed", "parallel"):
        valid = type(stored[name]) is bool or (name in _NULLABLE and stored[name] is None)
        _require(valid, f"{name} is neither true nor false")
    _require(isinstance(stored["branch"], str | None), "a branch is not a name")
    trunk = None if stored["trunk"] is None else tuple(_texts(stored["trunk"]))
    return Slot(**{**stored, "trunk": trunk, "norms": tuple(_texts(stored.get("norms", [])))})


def _texts(value: Any) -> list[str]:
    _require(type(value) is list and all(type(item) is str for item in value), f"{value!r:.40} is not a list of names")
    return value
