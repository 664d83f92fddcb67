"""The mixings that users register, and the programs that a ``Rule`` names by key."""

import functools
import math
import re
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.gates import functions
from mhc_compile.gates.builder import require_short
from mhc_compile.gates.program import Program, Unsupported, evaluate

BUILT_IN = ("sinkhorn", "identity", "permutations", "unconstrained")
OWN = "own"  # the mixing of a model that computes its gates itself
DIAGONAL = 4.0  # the logit that keeps about 95% of a stream in place, while its gradient stays alive
MOST_LOGITS = 256
TOLERANCE = 1e-4
SHRINKING = 1.5e-6  # the most that a write may lose to an epsilon for deep mixers to make up for it
_SPREADS = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # of the logits that a fingerprint is taken on. Checkpoints store it.

Function = Callable[[Tensor], Tensor]


class OtherMixing(MHCError):
    """A stored model's mixing is not the one that is registered."""


class Mixing(NamedTuple):
    """A registered function, for one number of streams."""

    key: str
    function: Function
    start: Tensor
    program: Program | None
    lacks: str  # what kept it from being a program
    fingerprint: tuple[float, ...]
    kept: float  # the share of equal streams that a fresh write keeps

    def matrix(self, logits: Tensor) -> Tensor:
        """From flat logits. Every path runs the program, so a later change to the function reaches none of them."""
        if self.program is None:
            return self.function(logits.unflatten(-1, self.start.shape))
        matrix = evaluate(self.program, {"logits": logits})["matrix"]
        return matrix.expand(*logits.shape[:-1], -1, -1)


_registered: dict[str, Callable[[int], Mixing]] = {}
by_key: dict[str, Mixing | Program] = {}  # a key stands for one function for ever


def _diagonal(streams: int) -> Tensor:
    return DIAGONAL * torch.eye(streams)


def register_mixing(name: str, function: Function, start: Callable[[int], Tensor] = _diagonal) -> None:
    """Make ``mixing=name`` an option. ``function`` takes logits ``[..., *shape]`` and returns ``M [..., n, n]``.

    ``start(n)`` gives the initial logits, and so their shape. A write mixes the streams by the transpose of ``M``, so
    fresh mixers give the plain model if its columns then sum to 1. Registering a name again leaves existing models as
    they are.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]{0,59}", name, re.ASCII):
        raise MHCError(f"A mixing's name must be a letter and up to 59 more, or digits and _.-, not {name!r:.80}.")
    if name in (*BUILT_IN, OWN):
        raise MHCError(f"The mixing {name!r} is built in. Choose another name.")
    for what, given, form in (("function", function, "function(logits)"), ("start", start, "start(n)")):
        if not callable(given):
            raise MHCError(f"The {what} of a mixing must be callable as {form}, not a {type(given).__name__}.")
    _registered[name] = functools.cache(functools.partial(_build, name, function, start))


def names() -> tuple[str, ...]:
    return *BUILT_IN, *_registered


def of(name: str, streams: int) -> Mixing:
    return _registered[name](streams)


def add_program(program: Program) -> str:
    by_key[program.digest] = program
    return program.digest


def require_unchanged(name: str, streams: int, fingerprint: Sequence[float]) -> None:
    """For what was stored with this mixing."""
    if name not in _registered:
        raise OtherMixing(
            f"The stored model uses the mixing {name!r:.80}, which is not registered. Call "
            "mhc_compile.register_mixing with the function that it was trained with, before you load it."
        )
    for stored, own in zip(fingerprint, of(name, streams).fingerprint, strict=True):
        if not math.isclose(stored, own, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            raise OtherMixing(
                f"The mixing {name!r} now computes something else than when the model was stored. Register the "
                "function that it was trained with under that name."
            )


def _build(name: str, function: Function, start: Callable[[int], Tensor], streams: int) -> Mixing:
    mixing, error = functions.in_isolation(_examine, name, function, start, streams)
    if not error <= TOLERANCE:
        warnings.warn(
            f"With the mixing {name!r}, fresh mixers do not give the plain model: at start({streams}), a column of M "
            f"misses a sum of 1 by {error:.2g}. A pretrained model needs a start at which all do.",
            MHCWarning,
            stacklevel=2,
        )
    by_key[mixing.key] = mixing
    return mixing


def _examine(name: str, function: Function, start: Callable[[int], Tensor], streams: int) -> tuple[Mixing, float]:
    """The mixing, and how far its start is from the plain model."""
    first, samples, matrices = _try_out(name, function, start, streams)
    try:
        flat = {"logits": (first.numel(),)}
        program = functions.trace(lambda logits: {"matrix": function(logits.unflatten(-1, first.shape))}, flat, {})
        mixing = Mixing(require_short(program).digest, function, first, program, "", (), 1.0)
        if not _agree(mixing.matrix(samples.flatten(1)), matrices):
            raise Unsupported("values that it takes out of a tensor")
    except Exception as error:  # it runs, so only the tracing has failed
        lacks = str(error) if isinstance(error, Unsupported) else f"code that cannot be traced ({error!r:.200})"
        mixing = Mixing(uuid.uuid4().hex, function, first, None, lacks, (), 1.0)
    weights = torch.arange(1, streams**2 + 1, dtype=torch.float64).square().cos()
    fingerprint = (matrices.flatten(1).double().nan_to_num(0, 0, 0) @ weights).tolist()
    columns = matrices[0].double().sum(0)
    distance = float((columns - 1).abs().max())
    kept = min(round(float(columns.mean()), 6), 1.0) if distance <= SHRINKING else 1.0
    key = f"{mixing.key}{hash(tuple(first.flatten().tolist())) % 2**32:x}"
    return mixing._replace(key=key, fingerprint=tuple(fingerprint), kept=kept), distance


def _agree(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, 1e-3, 1e-3 * float(other.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)


def _try_out(name: str, function: Function, start: Callable[[int], Tensor], streams: int) -> tuple[Tensor, ...]:
    """The initial logits, sample logits, and their matrices."""

    def refuse(cause: str) -> MHCError:
        return MHCError(f"The mixing {name!r} cannot serve {streams} streams: {cause}.")

    try:
        first = torch.as_tensor(start(streams)).detach().to("cpu", torch.float32, copy=True)
        if not (first.ndim and 0 < first.numel() <= MOST_LOGITS and first.isfinite().all()):
            raise refuse(f"start({streams}) must give 1 to {MOST_LOGITS} finite logits, with at least one axis")
        wave = torch.arange(len(_SPREADS) * first.numel(), dtype=torch.float64).add(1).square().sin()
        samples = first + (torch.tensor(_SPREADS)[:, None] * wave.view(len(_SPREADS), -1)).float().view(
            -1, *first.shape
        )
        matrices, wanted = function(samples.clone()), (len(_SPREADS), streams, streams)
        if not isinstance(matrices, Tensor) or matrices.shape != wanted or not matrices.is_floating_point():
            found = (
                f"{matrices.dtype} {list(matrices.shape)}" if isinstance(matrices, Tensor) else type(matrices).__name__
            )
            raise refuse(f"for logits {list(samples.shape)} it must return floats {list(wanted)}, not {found}")
        if matrices.requires_grad:
            raise refuse(
                "it uses a parameter of its own, which nothing would train or save. Make that one of the logits"
            )
        alone = torch.stack([function(sample.clone()) for sample in samples])
    except MHCError:
        raise
    except Exception as error:
        raise refuse(f"it raised {error!r:.300}") from error
    if not _agree(alone, matrices):
        raise refuse("a token's matrix must depend on its own logits alone, not on other tokens or on chance")
    return first, samples, matrices.float()
