"""Watching ATen ops: the mode, an op's arguments by name, and torch's decompositions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """That would import Dynamo."""
        return False


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults."""
    schema = op._schema.arguments
    defaults = {item.name: item.default_value for item in schema if item.has_default_value()}
    return defaults | dict(zip((item.name for item in schema), args, strict=False)) | dict(kwargs)


def is_mutable(op: Any) -> bool:
    return op._schema.is_mutable


def decomposition(op: Any) -> Callable[..., Any] | None:
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        return op.decompose
    from torch import _decomp

    return _decomp.decomposition_table.get(op)
