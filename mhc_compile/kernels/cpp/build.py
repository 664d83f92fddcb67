"""Compile the kernels, or generated gate code, into a cache that processes can share."""

import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError
from mhc_compile.kernels import cache, programs

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FALLBACK = 'or pass kernels="reference" to run without the C++ kernels'

_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-fvisibility=hidden")
# Under the default tuning some versions of GCC split multiply-adds and unaligned loads in two.
_AVX2 = ("-mavx2", "-mfma", "-mtune=skylake")
VECTOR_FLAGS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")}


def compiler() -> list[str]:
    """The command in ``CXX``, else the compiler that ``torch.compile`` would use."""
    named = os.environ.get("CXX", "").strip()
    candidates = [named] if named else ["clang++", "g++"] if sys.platform == "darwin" else ["g++", "clang++"]
    for candidate in candidates:
        program, *arguments = [candidate] if shutil.which(candidate) else shlex.split(candidate)
        if path := shutil.which(program):
            return [path, *arguments]
    cause = f"CXX names {named!r}, which was not found" if named else "neither g++ nor clang++ is on the PATH"
    raise MHCError(f"The CPU kernels need a C++ compiler, but {cause}. Install one and name it in CXX, {FALLBACK}.")


def vector_flags(capability: str) -> list[str]:
    """``capability`` is torch's name for the CPU's vectors. Any but AVX2 and AVX512 gets 128 bits."""
    return [*_FLAGS, *VECTOR_FLAGS.get(capability, ())]


def flags(rule: Rule, dtype: torch.dtype, branch_dtype: torch.dtype, capability: str) -> list[str]:
    """Those of the kernels. Rules with the same sizes share them, whatever their gates."""
    macros: dict[str, object] = {"STREAMS": rule.streams, "ROWS": rule.rows, "MIXES": int(rule.entries > 0)}
    macros |= {"SOFTMAX_SIZE": programs.of(rule).softmax_size, "SINGLE_PASS": int(rule.single_pass)}
    macros |= {"RECTIFIES": int(rule.rectifies), "STREAM_DTYPE": dtype, "BRANCH_DTYPE": branch_dtype}
    defines = [f"-DMHC_{name}={str(value).removeprefix('torch.')}" for name, value in macros.items()]
    return [*vector_flags(capability), *defines]


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        output = str(error)
    else:
        if done.returncode == 0:
            return done.stdout
        output = done.stderr.strip()[:2000] or f"exit status {done.returncode}"
    raise MHCError(
        f"The CPU kernels failed to build. Set CXX to a working g++ or clang++ with C++17, {FALLBACK}.\n"
        f"$ {shlex.join(command)}\n{output}"
    )


def _key(command: Sequence[str], options: Sequence[str]) -> str:
    version = _run([*command, "--version"])
    digest = hashlib.sha256(repr((command, version, options, platform.machine(), platform.libc_ver())).encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _name(key: str, library: Path) -> str:
    """The name holds a digest of the contents, since loading a truncated library kills the process."""
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def build(options: Sequence[str], source: str = '#include "library.cpp"\n') -> Path:
    """The shared library of this source. It appears by a rename, so no process sees half of one."""
    command, folder = compiler(), cache.folder()
    key = _key(command, [*options, source])
    try:
        for library in folder.glob(f"{key}-*.so"):
            if library.name == _name(key, library):
                return library
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft, main = Path(private) / "library.so", Path(private) / "main.cpp"
            main.write_text(source, encoding="utf-8")
            log.info("Building %s in %s with %s", key, folder, shlex.join([*command, *options]))
            _run([*command, *options, "-shared", "-fPIC", f"-I{SOURCES}", str(main), "-o", str(draft)])
            return draft.replace(folder / _name(key, draft))
    except OSError as error:
        raise MHCError(
            f"The CPU kernels cannot be built in {folder}: {error}. Set MHC_CACHE_DIR to a writable folder, {FALLBACK}."
        ) from error
