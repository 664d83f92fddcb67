"""What a comparison trains and how, checked on construction."""

import contextlib
import difflib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.errors import MHCError
from mhc_compile.options import Options
from mhc_compile.tools.compare.records import PLAIN

WARM_UP, FINAL_RATE, WEIGHT_DECAY = 0.05, 0.1, 0.1
DEFAULT_VARIANTS: Mapping[str, Mapping[str, Any]] = {"mhc": {}}
_OF_MIXERS = ("mixer_learning_rate", "mixer_scale", "after_attach")
_NAME = re.compile(r"[^\W_][\w .,=+()%-]{0,59}")  # stays text in a table, a legend and a file's name


def adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    groups = [
        {"params": [item for item in parameters if item.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [item for item in parameters if item.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)


def cosine(step: int, steps: int) -> float:
    """A linear warm-up, and a cosine decay."""
    decay = FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * step / steps)) / 2
    return decay * min(1.0, (step + 1) / (WARM_UP * steps))


def require(name: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise MHCError(f"{name} must be {expected}, not {value!r:.80}.")


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Say which of the user's arguments an error came from."""
    try:
        yield
    except MHCError:
        raise
    except Exception as error:
        raise MHCError(f"{what}: {type(error).__name__}: {error}") from error


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


@dataclass(frozen=True)
class Variant:
    name: str
    options: Mapping[str, Any]  # the backend's
    build: Callable[[], nn.Module]
    learning_rate: float | None
    mixer_learning_rate: float | None
    mixer_scale: float | None
    after_attach: Callable[[nn.Module], object] | None

    def __post_init__(self) -> None:
        valid = isinstance(self.name, str) and _NAME.fullmatch(self.name) is not None
        require("A variant's name", self.name, valid, "a letter or digit and up to 59 more, or spaces and _.,=+()%-")
        valid = callable(self.build) and not isinstance(self.build, nn.Module)
        require("build", type(self.build).__name__, valid, "a function that returns the model, such as lambda: model")
        rate = self.learning_rate
        require("learning_rate", rate, rate is None or (_is_size(rate) and rate > 0), "a positive number")
        for name, value in (("mixer_learning_rate", self.mixer_learning_rate), ("mixer_scale", self.mixer_scale)):
            require(name, value, value is None or _is_size(value), "a number, 0 or more")
        valid = self.after_attach is None or callable(self.after_attach)
        require("after_attach", self.after_attach, valid, "a function that takes the model")
        if self.options.get("static") and self.mixer_scale is not None:
            raise MHCError(f"The variant {self.name!r} has static mixers, which have no scale. Leave out mixer_scale.")

    @property
    def of_mixers(self) -> dict[str, object]:
        """For the record. A function stands there by its name."""
        name = getattr(self.after_attach, "__qualname__", type(self.after_attach).__name__)
        numbers = {"mixer_learning_rate": self.mixer_learning_rate, "mixer_scale": self.mixer_scale}
        return {**numbers, **({} if self.after_attach is None else {"after_attach": name})}

    @property
    def mixed(self) -> bool:
        return self.options.get("streams") != 1


def make_variants(given: Any, shared: Mapping[str, Any]) -> tuple[Variant, ...]:
    """The plain model, then the others. Each takes from ``shared`` what it does not set itself."""
    given = DEFAULT_VARIANTS if given is None else given
    valid = isinstance(given, Mapping) and all(isinstance(own, Mapping) for own in given.values())
    require("variants", given, valid, 'a dict of options for each name, such as {"two": {"streams": 2}}')
    require("variants", given, bool(given.keys() - {PLAIN}), "at least one besides the plain model")
    variants = []
    for name, own in {PLAIN: {}, **given}.items():
        options = {**shared, **own}
        training = {key: options.pop(key) for key in ("build", "learning_rate", *_OF_MIXERS)}
        parsed = _parse(options)
        if name == PLAIN or options.get("streams") == 1:
            of_mhc = {*parsed.architecture, *parsed.tuning, *_OF_MIXERS}
            if extra := [key for key in own if key in of_mhc and (key, own[key]) != ("streams", 1)]:
                raise MHCError(f"The variant {name!r} has no mixers, so it cannot take {extra[0]}={own[extra[0]]!r}.")
            options = {key: value for key, value in options.items() if key not in of_mhc} | {"streams": 1}
        variants.append(Variant(name, options, **training))
    return tuple(variants)


def _parse(options: Mapping[str, Any]) -> Options:
    keywords = [item.name for item in (*fields(Settings), *fields(Variant)[2:])]
    for name in options:
        if name in keywords:
            raise MHCError(f"{name} is the same for all variants. Give it to compare itself.")
        if near := difflib.get_close_matches("learning_rate" if name == "lr" else str(name), keywords, 1, 0.8):
            raise MHCError(f"There is no option {name!r}. The nearest valid name is {near[0]!r}.")
    return Options.parse(options)


def make_seeds(given: Any) -> tuple[int, ...]:
    seeds: Any = range(given) if type(given) is int else given
    valid = isinstance(seeds, Sequence) and all(type(seed) is int and 0 <= seed < 2**32 for seed in seeds)
    require("seeds", given, valid and 0 < len(seeds) == len(set(seeds)), "a count, or a list of different seeds")
    return tuple(seeds)


@dataclass(frozen=True)
class Settings:
    loss: Callable[[Any, Any], Tensor]
    training: Any
    validation: Any
    variants: tuple[Variant, ...]
    steps: int
    seeds: tuple[int, ...]
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer]
    schedule: Callable[[int, int], float]
    clip: float | None
    evaluations: int
    equal_time: bool
    device: torch.device | str | None
    compile: bool

    def __post_init__(self) -> None:
        for name, count in (("steps", self.steps), ("evaluations", self.evaluations)):
            require(name, count, type(count) is int and count > 0, "a whole number, 1 or more")
        require("loss", self.loss, callable(self.loss), "a function loss(model, batch)")
        valid = callable(self.optimizer)
        require("optimizer", type(self.optimizer).__name__, valid, "a function from parameters to a new optimizer")
        require("clip", self.clip, self.clip is None or (_is_size(self.clip) and self.clip > 0), "positive, or None")
        for length in (self.steps, 2 * self.steps)[: 1 + bool(self.equal_time)]:
            with blame("schedule(step, steps) must give a factor for the learning rate, but it failed"):
                for step in range(length):
                    factor = self.schedule(step, length)
                    require(f"schedule({step}, {length})", factor, _is_size(factor), "a number, 0 or more")
        if not self.compile and any(Options.parse(variant.options).inductor for variant in self.variants):
            raise MHCError("Inductor's mode and options have no effect without compile=True.")
        try:
            torch.zeros(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError, TypeError) as error:
            raise MHCError(f"Cannot train on the device {self.device!r}: {str(error).splitlines()[0]}") from error

    def describe(self) -> dict[str, Any]:
        """Those that are not code or data."""
        variants = {
            variant.name: {"learning_rate": variant.learning_rate, **variant.options}
            | (variant.of_mixers if variant.mixed else {})
            for variant in self.variants
        }
        names = ("steps", "seeds", "clip", "evaluations", "equal_time", "device", "compile")
        return {"variants": variants, "threads": torch.get_num_threads()} | {
            name: getattr(self, name) for name in names
        }
