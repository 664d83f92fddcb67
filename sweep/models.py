"""Lists the models, and builds one by name."""

import importlib.util
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import nn
from transformers.models.auto import configuration_auto, modeling_auto

from sweep import families, special, weights
from sweep.inputs import Inputs, batches
from sweep.outputs import run, seed
from sweep.shrink import DEEP, DEEPER, FULL, NARROW, SHALLOW, Size, shrink_config

MAX_PARAMETERS = 100_000_000

_TASKS = "OBJECT_DETECTION IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM"
_AUTO = [
    *(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS.split()),
    *(table for name, table in vars(modeling_auto).items() if name.startswith("MODEL") and name.endswith("_NAMES")),
]


class Unbuildable(Exception):
    """No recipe gives a plain model that runs."""

    def __init__(self, setbacks: list[str]) -> None:
        super().__init__(" | ".join(setbacks))
        self.setbacks = setbacks


@dataclass
class Case:
    make: Callable[[], nn.Module]  # a new model of the same architecture, with the library's own weights
    model: nn.Module  # seeded, float32, in eval mode
    inputs: dict[str, Any]
    recipe: str
    setbacks: list[str]  # why the recipes before this one failed
    idle: list[str]  # the stacks of layers that the inputs do not reach


def names() -> list[str]:
    """Every model type with an auto class or a folder of its own. The others are parts of these."""
    types = configuration_auto.CONFIG_MAPPING_NAMES
    whole = [
        name
        for name in types
        if any(name in table for table in _AUTO) or configuration_auto.model_type_to_module_name(name) == name
    ]
    return [*whole, *(f"timm/{family}" for family in timm.list_modules())]


def build(name: str) -> tuple[nn.Module, dict[str, Any]]:
    """The plain toy model in eval mode, and the keyword arguments to call it with."""
    case = build_case(name)
    return case.model, case.inputs


def build_case(name: str) -> Case:
    """Follow the first recipe that gives a model that runs. If none does, raise `Unbuildable`."""
    setbacks: dict[str, Exception] = {}
    for recipe, make, feed in _recipes(name):
        make = partial(_limited, make)
        try:
            model = make()
            weights.wake(model)
            for number, inputs in enumerate(feed(model)):
                try:
                    weights.calibrate(model, inputs)
                    return Case(make, model, inputs, recipe, _described(setbacks), _try(model, inputs))
                except Exception as error:
                    setbacks[f"{recipe}, batch {number}"] = error
        except Exception as error:
            setbacks[recipe] = error
    raise Unbuildable(_described(setbacks)) from next(iter(setbacks.values()))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]


def _described(setbacks: dict[str, Exception]) -> list[str]:
    """Each distinct error once."""
    first: dict[str, str] = {}
    for recipe, error in setbacks.items():
        first.setdefault(describe(error), recipe)
    return [f"{recipe}: {text}" for text, recipe in first.items()]


def _recipes(name: str) -> Iterator[tuple[str, Callable, Callable]]:
    """Ways to build and to feed a model, best first."""
    if name.startswith("timm/"):
        for size, small in itertools.product((NARROW, SHALLOW, FULL), (True, False)):
            make = partial(families.make, name.removeprefix("timm/"), size, small)
            yield size.name + ("" if small else ", full image"), make, partial(families.batches, small_image=small)
        return

    def make(size: Size) -> nn.Module:
        changes = {key: value for entry in _entries(special.CONFIGS, name) for key, value in entry.items()}
        return _class_of(name)(shrink_config(configuration_auto.CONFIG_MAPPING[name](), size, changes))

    def feed(model: nn.Module) -> Iterator[Inputs]:
        entries = [entry(model.config) for entry in _entries(special.INPUTS, name)]
        return batches(model, {key: value for entry in entries for key, value in entry.items()})

    for size in NARROW, DEEPER, SHALLOW:
        yield size.name, partial(make, size), feed
    for size in NARROW, DEEPER:
        yield f"{size.name}, text only", partial(make, size), partial(batches, changes={}, media=False)
    yield DEEP.name, partial(make, DEEP), feed


def _entries(table: dict[str, Any], name: str) -> list[Any]:
    return [entry for key, entry in table.items() if name in key.split()]


def _class_of(name: str) -> type:
    config = configuration_auto.CONFIG_MAPPING[name]
    listed = [entry if isinstance(entry, str) else entry[0] for table in _AUTO if (entry := table.get(name))]
    path = config.__module__.replace(".configuration_", ".modeling_")
    if listed and importlib.util.find_spec(path) is None:  # a config for another type's model
        return getattr(transformers, listed[0])
    source = importlib.import_module(path)
    for candidate in [*listed, *source.__all__]:
        cls = getattr(source, candidate, None) or getattr(transformers, candidate, None)
        if inspect.isclass(cls) and getattr(cls, "config_class", None) is config and cls.forward != nn.Module.forward:
            return cls
    raise LookupError(f"no model with a forward method takes a {config.__name__}")


def _limited(make: Callable[[], nn.Module]) -> nn.Module:
    """Make the model under a seed, and give up as soon as it is no toy."""
    sizes = {}

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        sizes[id(module), name] = parameter.numel()
        if sum(sizes.values()) > MAX_PARAMETERS:
            raise MemoryError(f"too large, at {type(module).__name__}.{name} of shape {list(parameter.shape)}")

    seed()
    with nn.modules.module.register_module_parameter_registration_hook(count):
        return make().float().eval()


def _try(model: nn.Module, inputs: dict[str, Any]) -> list[str]:
    """Run the model once, and name its outermost lists of layers of which nothing ran."""
    ran = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: ran.add(module)), torch.no_grad():
        output = run(model, inputs)
    if not output or any(tensor.isnan().any() for tensor in output.values()):
        raise ValueError("the output holds NaN, or no floating tensor")
    idle: list[str] = []
    for path, module in model.named_modules():
        stack = isinstance(module, nn.ModuleList) and any(list(block.children()) for block in module.children())
        if stack and ran.isdisjoint(module.modules()) and not path.startswith(tuple(idle)):
            idle.append(path)
    return idle
