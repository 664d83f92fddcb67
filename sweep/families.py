"""Builds one toy model for each family of timm, a family being one of its source files."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import timm
from torch import nn

from sweep.inputs import randn
from sweep.shrink import IMAGE, Size, shrink_value
from sweep.special import TIMM_MODELS

_SIZES = "atto", "femto", "pico", "nano", "xxs", "tiny", "xs", "_t$|_t_|_ti", "small", "_s$|_s_", "base"


def smallest(family: str) -> str:
    """The family's smallest model, as far as the names tell."""

    def rank(name: str) -> int:
        return next((place for place, size in enumerate(_SIZES) if re.search(size, name)), len(_SIZES))

    names = [name for name in timm.list_models(module=family) if not name.startswith("test_")]
    return min(names, key=rank)


def make(family: str, size: Size, small_image: bool) -> nn.Module:
    name, changes = TIMM_MODELS.get(family) or (smallest(family), {})
    source = importlib.import_module(f"timm.models.{family}")

    def build(cls: Any, *args: Any, **settings: Any) -> nn.Module:
        settings = {key: shrink_value(key, value, size) for key, value in settings.items()} | changes
        if small_image and ("img_size" in inspect.signature(cls).parameters or "img_size" in settings):
            settings["img_size"] = IMAGE
        return timm.models.build_model_with_cfg(cls, *args, **settings)

    with mock.patch.object(source, "build_model_with_cfg", build, create=True):
        model = timm.create_model(name, num_classes=10)
    if size.layers:
        _drop_repeats(model)
    return model


def batches(model: nn.Module, small_image: bool) -> Iterator[dict[str, Any]]:
    channels, *size = model.pretrained_cfg["input_size"]
    name = next(iter(inspect.signature(model.forward).parameters))
    for shape in [(IMAGE, IMAGE), (96, 96)] if small_image else [size]:
        yield {name: randn(channels, *shape)}


def _drop_repeats(module: nn.Module) -> None:
    """Cut each run of like blocks to two, for the families whose depth is not an argument."""
    if type(module) is nn.Sequential:
        kinds = [(type(block), [p.shape for p in block.parameters()]) for block in module]
        for place in reversed(range(2, len(module))):
            if kinds[place][1] and kinds[place] == kinds[place - 1] == kinds[place - 2]:
                del module[place]
    for child in module.children():
        _drop_repeats(child)
