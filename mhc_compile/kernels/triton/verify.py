"""A variant's first use: build its kernels, shrink the tiles until they fit, and compare them with the definition.

A pass leaves a file in the cache, whose name is a digest of the machine code, the card and the code that launches it.
That file spares later processes the comparison and nothing else. A failure leaves none, and so is found anew.
"""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from mhc_compile.errors import MHCError
from mhc_compile.kernels import cache, variants
from mhc_compile.kernels.triton import launches, runtime, step, tiles, tuning
from mhc_compile.kernels.triton.step import Tiled
from mhc_compile.kernels.triton.tiles import Overrides
from mhc_compile.kernels.variants import Sample, Unusable, Variant

log = logging.getLogger(__name__)

PROCESSORS = 2  # on so few, even a sample's programs loop and leave several partial sums
_REPORT = "Please report this with the output of `mhc-compile check`"


@contextlib.contextmanager
def _or_unusable() -> Iterator[None]:
    """A full card is no fault of the kernels, and may pass."""
    try:
        yield
    except (MHCError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[-600:]}"
        fix = "Triton needs a C compiler, Python's headers and a writable TRITON_CACHE_DIR"
        raise Unusable("The Triton kernels cannot be built or launched", cause, fix) from error


@_or_unusable()
def verify(variant: Variant) -> Tiled:
    """On the user's tuned tiles, if there are any and they pass."""
    runtime.require(variant.device)
    if runtime.INTERPRETED:
        return Tiled()
    if tuned := tuning.load(variant):
        try:
            return with_tiles(variant, tuned)
        except Unusable as unusable:
            untuned = with_tiles(variant, ())  # if these fail too, the file is not the cause
            tuning.ignore(tuning.path(variant), f"its tiles do not work ({unusable.summary})")
            return untuned
    return with_tiles(variant, ())


@_or_unusable()
def with_tiles(variant: Variant, overrides: Overrides) -> Tiled:
    with runtime.on(variant.device):
        overrides, kernels = _fit(variant, overrides)
        confirm(variant, overrides, kernels)
    return Tiled(overrides)


def _load(kernel: Any) -> None:
    kernel[1, 1, 1]
    threads = kernel.metadata.num_warps * kernel.metadata.target.warp_size
    if threads > kernel.n_max_threads:  # Triton says so only at the first try
        raise OutOfResources(threads, kernel.n_max_threads, "threads")


def _fit(variant: Variant, overrides: Overrides) -> tuple[Overrides, list[Any]]:
    """The largest tiles that the card can load, from these down, and the loaded kernels."""
    sample = Sample.of(variant).to(variant.device)
    while True:
        kernels = []
        for compile_kernel in step.rehearse(sample, overrides):
            kernels.append(kernel := compile_kernel())
            try:
                _load(kernel)
            except OutOfResources as error:
                table = tiles.table(runtime.chip(variant.device))
                tile = dict(overrides).get(kernel.name) or table.get((kernel.name, variant.dtype.itemsize))
                if (smaller := tile and tiles.smaller(tile, error.name == "threads")) is None:
                    cause = f"{kernel.name} needs {error.required} of {error.name}, and the limit is {error.limit}"
                    raise Unusable("No tile of the Triton kernels fits the card", cause, _REPORT) from error
                log.info("%s does not fit with %s (%s), so it tries %s", kernel.name, tile, error.name, smaller)
                overrides = tuple((dict(overrides) | {kernel.name: smaller}).items())
                break
        else:
            return overrides, kernels


def confirm(variant: Variant, overrides: Overrides, kernels: list[Any]) -> None:
    facts = f"{runtime.card(variant.device)}: {variant._replace(device=variant.device.type)!r}, {overrides}\n"  # type: ignore[arg-type]
    digest = hashlib.sha256(b"".join([facts.encode(), _sources(), *(kernel.kernel for kernel in kernels)]))
    verdict = cache.folder() / "passed" / digest.hexdigest()[:32]
    with contextlib.suppress(OSError):
        if verdict.is_file():
            return
    path = Tiled(overrides, functools.partial(launches.Launches, processors=PROCESSORS))
    for error in variants.errors(variant, path):
        if not error.is_tolerable:
            cause = f"for {variant}, the {error.name} is off by {error.size:.2g} of its largest value"
            raise Unusable("The Triton kernels give wrong results", cause, _REPORT)
    with contextlib.suppress(OSError):  # only the name counts, so processes may write it at once
        verdict.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        verdict.write_text(facts, encoding="utf-8")


@functools.cache
def _sources() -> bytes:
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(variants.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
