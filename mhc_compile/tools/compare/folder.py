"""A comparison on disk: its results as they come, and what it needs to resume."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from mhc_compile.errors import MHCError
from mhc_compile.tools.compare.records import Run
from mhc_compile.tools.compare.result import Comparison, as_json
from mhc_compile.tools.compare.settings import blame

RESULTS, TABLE, STATE = "results.json", "table.md", "resume.pt"
LOSSES, GAINS, MIXING = "loss.png", "gains.png", "mixing-{}.png"


def take_over(folder: Path, comparison: Comparison) -> str | None:
    """Give the comparison the runs that the folder holds of it, and return what the user should know.

    Another comparison's files are moved aside if it has finished. If not, this may be a mistyped attempt to resume it.
    """
    with blame(f"Cannot use the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        stored = _read(folder / RESULTS)
        changed = _changes(stored, comparison) if stored else None
        if stored and not changed:
            comparison.runs, comparison.reruns = stored.runs, stored.reruns
            return (
                f"The finished runs in {folder} are used as they are. Delete the folder to train them again."
                if stored.finished
                else f"Resuming the comparison in {folder}."
            )
        if stored and not stored.finished:
            raise MHCError(
                f"{folder} holds an unfinished comparison that differs from this one in: {', '.join(changed or ())}. "
                "Repeat its settings to resume it, name another folder, or delete this one."
            )
        patterns = RESULTS, TABLE, STATE, LOSSES, GAINS, MIXING.format("*")
        if not (files := [file for pattern in patterns for file in folder.glob(pattern)]):
            return None
        aside = next(path for count in itertools.count(1) if not (path := folder / f"earlier-{count}").exists())
        aside.mkdir()
        for file in files:
            file.rename(aside / file.name)
        return f"The results that were in {folder} are now in {aside}."


def _read(path: Path) -> Comparison | None:
    """None unless the file is one that can be resumed."""
    try:
        record = json.loads(path.read_bytes())
        runs, reruns = ([Run(**run) for run in record[key]] for key in ("runs", "reruns"))
        return Comparison(record["settings"], record["fingerprint"], runs, reruns, finished=record["finished"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _changes(stored: Comparison, new: Comparison) -> list[str]:
    """More seeds are no change. The fingerprint follows from the settings, so it is named only where they agree."""
    settings = new.settings | {"seeds": new.settings["seeds"][: len(stored.settings["seeds"])]}
    traits = {key: value for key, value in as_json(new.fingerprint).items() if key in stored.fingerprint}
    for old, own in ((stored.settings, settings), (stored.fingerprint, traits)):
        if changed := [key for key in old | own if not _alike(old.get(key), own.get(key))]:
            return changed
    return []


def _alike(old: Any, new: Any) -> bool:
    """Equal, up to the rounding by which a loss may differ from one process to the next."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_alike, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-5)
    return bool(old == new)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Wherever the process stops, the path holds the old file or the whole new one."""
    draft = path.with_name(f"{path.name}.part")
    with blame(f"Cannot write {path}"):
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def write_results(folder: Path, comparison: Comparison) -> None:
    for name, text in ((RESULTS, comparison.to_json()), (TABLE, comparison.to_markdown())):
        with _replacing(folder / name) as file:
            file.write(text.encode())


def write_state(folder: Path, state: dict[str, Any]) -> None:
    with _replacing(folder / STATE) as file:
        torch.save(state, file)


def read_state(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / STATE).exists():
        return None
    with blame(f"Cannot resume from {path}. Delete it, and only the runs that were under way start again"):
        return dict(torch.load(path, map_location="cpu", weights_only=True))
