"""The options: the architecture, which stays with a model, and the tuning, which changes only its cost."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch

from mhc_compile import mixings
from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError
from mhc_compile.kernels import PATHS

MAX_STREAMS = 16
MAX_PERMUTED_STREAMS = 5
MAX_ITERATIONS = 1000
STREAM_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def _require(name: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise MHCError(f"The option {name} must be {expected}, not {value!r}.")


def _require_count(name: str, value: Any, most: int) -> None:
    _require(name, value, type(value) is int and 1 <= value <= most, f"a whole number from 1 to {most}")


def _require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    _require(name, value, isinstance(value, str) and value in choices, f"one of {', '.join(map(repr, choices))}")


@dataclass(frozen=True)
class Architecture:
    streams: int = 4
    mixing: str = "sinkhorn"
    iterations: int = 20
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    single_pass: bool = False
    static: bool = False

    def __post_init__(self) -> None:
        _require_count("streams", self.streams, MAX_STREAMS)
        _require_choice("mixing", self.mixing, mixings.names())
        _require_count("iterations", self.iterations, MAX_ITERATIONS)
        for name in ("single_pass", "static"):
            _require(name, getattr(self, name), type(getattr(self, name)) is bool, "True or False")
        fits = self.mixing != "permutations" or self.streams <= MAX_PERMUTED_STREAMS
        _require("streams", self.streams, fits, f'at most {MAX_PERMUTED_STREAMS} with mixing="permutations"')
        for name, default in (("include", ("*",)), ("exclude", ())):
            given: Any = getattr(self, name)
            globs = default if given is None else (given,) if isinstance(given, str) else given
            valid = isinstance(globs, list | tuple | set | frozenset) and all(isinstance(glob, str) for glob in globs)
            _require(name, given, valid, 'a glob on module paths, or a list of them, such as ["layers.*"]')
            object.__setattr__(self, name, tuple(sorted(globs)))

    @cached_property
    def rule(self) -> Rule:
        """From its first use on it keeps a registered mixing, whatever is registered under that name later."""
        is_registered = self.mixing not in mixings.BUILT_IN and self.streams > 1
        key = mixings.of(self.mixing, self.streams).key if is_registered else ""
        return Rule(self.streams, self.mixing, self.iterations, self.single_pass, self.static, key)

    def stored(self) -> dict[str, Any]:
        """A registered mixing is stored as its name, and its results on some fixed logits."""
        registered = self.rule.registered
        return asdict(self) | ({} if registered is None else {"fingerprint": registered.fingerprint})

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Architecture":
        options = {item.name: stored[item.name] for item in fields(cls)}
        if "fingerprint" in stored or options["mixing"] in mixings.names()[len(mixings.BUILT_IN) :]:
            _require_count("streams", options["streams"], MAX_STREAMS)
            mixings.require_unchanged(options["mixing"], options["streams"], stored["fingerprint"])
        return cls(**options)


@dataclass(frozen=True)
class Tuning:
    recompute: int | str = "auto"
    kernels: str = "auto"
    stream_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        blocks = self.recompute
        valid = blocks is False or blocks == "auto" or (type(blocks) is int and blocks >= 1)
        _require("recompute", blocks, valid, '"auto", False, or the number of sites in a segment')
        _require_choice("kernels", self.kernels, ("auto", *PATHS))
        given: Any = self.stream_dtype
        dtype = STREAM_DTYPES.get(given, given) if isinstance(given, str) else given
        valid = dtype is None or dtype in list(STREAM_DTYPES.values())
        _require("stream_dtype", given, valid, "None, torch.bfloat16, torch.float16 or torch.float32")
        object.__setattr__(self, "stream_dtype", dtype)


_ARCHITECTURE = tuple(option.name for option in fields(Architecture))
_TUNING = tuple(option.name for option in fields(Tuning))


def _unknown(name: object, of_inductor: Iterable[str]) -> str:
    own = [*_ARCHITECTURE, *_TUNING, "mode"]
    if nearest := difflib.get_close_matches(str(name), [*own, *of_inductor], 1, 0.75):
        return f"There is no option {name!r}. The nearest valid name is {nearest[0]!r}."
    return f"There is no option {name!r}. The options are {', '.join(own)}, and Inductor's own."


@dataclass(frozen=True)
class Options:
    """What one call asked for. An option that it left out takes the model's value, or else the default."""

    architecture: Mapping[str, Any] = field(default_factory=dict)
    tuning: Mapping[str, Any] = field(default_factory=dict)
    inductor: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        from mhc_compile.compat import inductor  # slow to import

        others = {name: value for name, value in given.items() if name not in (*_ARCHITECTURE, *_TUNING, "mode")}
        known = inductor.option_names() if others else ()
        for name in others:
            if str(name).replace("-", "_") not in known:
                raise MHCError(_unknown(name, known))
        try:
            patches = inductor.settings(given.get("mode"), others) if others or given.get("mode") else {}
        except (RuntimeError, TypeError) as error:
            raise MHCError(f"Inductor refuses the mode or an option: {error}") from error
        architecture = Architecture(**{name: given[name] for name in _ARCHITECTURE if name in given})
        tuning = Tuning(**{name: given[name] for name in _TUNING if name in given})
        return cls(
            {name: getattr(architecture, name) for name in _ARCHITECTURE if name in given},
            {name: getattr(tuning, name) for name in _TUNING if name in given},
            patches,
        )

    def architecture_for(self, existing: Architecture | None) -> Architecture:
        """The architecture of a model that has ``existing``, which these options must not contradict."""
        if existing is None:
            return Architecture(**self.architecture)
        for name, value in self.architecture.items():
            if value != getattr(existing, name):
                raise MHCError(
                    f"The option {name}={value!r} contradicts the model, whose mixers were made with "
                    f"{name}={getattr(existing, name)!r}. Leave the option out, or start over with "
                    "mhc_compile.remove(model)."
                )
        return existing

    def tuning_for(self, existing: Tuning) -> Tuning:
        return replace(existing, **self.tuning) if self.tuning else existing
