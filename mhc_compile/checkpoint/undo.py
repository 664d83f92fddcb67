"""Leaving a model as it was when a load fails."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_TABLES = (dict, OrderedDict, list, set)


@contextlib.contextmanager
def on_failure(
    model: nn.Module, tensors: Iterable[Tensor] = (), errors: type[BaseException] = BaseException
) -> Iterator[None]:
    """Put back each module's attributes, children, parameters and hooks, and the values of ``tensors``."""
    tables: list[Any] = [vars(module) for module in model.modules()]
    tables += [value for table in tables for value in table.values() if type(value) in _TABLES]
    contents = [copy.copy(table) for table in tables]
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    values = {tensor: tensor.detach().clone() for tensor in tensors}
    try:
        yield
    except errors:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(content)
        for parameter, flag in trainable.items():
            parameter.requires_grad_(flag)
        with torch.no_grad():
            for tensor, value in values.items():
                tensor.copy_(value)
        raise
