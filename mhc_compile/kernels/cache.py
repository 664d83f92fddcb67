"""The folder in which processes share what they have built, checked and tuned."""

import os
from pathlib import Path


def folder() -> Path:
    if named := os.environ.get("MHC_CACHE_DIR"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "mhc-compile"
