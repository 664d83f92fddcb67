"""Leaving a model as it was, after a trial run or when attaching or loading fails."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_TABLES = (dict, OrderedDict, list, set)


def snapshot(model: nn.Module, tensors: Iterable[Tensor] = ()) -> Callable[[], None]:
    """A function that puts back each module's attributes, children, parameters and hooks, and the tensors' values."""
    tables: list[Any] = [vars(module) for module in model.modules()]
    tables += [value for table in tables for value in table.values() if type(value) in _TABLES]
    contents = [copy.copy(table) for table in tables]
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    values = {tensor: tensor.detach().clone() for tensor in tensors}

    def restore() -> None:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(content)
        for parameter, flag in trainable.items():
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
        with torch.no_grad():
            for tensor, value in values.items():
                tensor.copy_(value)

    return restore


@contextlib.contextmanager
def on_failure(
    model: nn.Module, tensors: Iterable[Tensor] = (), errors: type[BaseException] = BaseException
) -> Iterator[None]:
    restore = snapshot(model, tensors)
    try:
        yield
    except errors:
        restore()
        raise
