"""Tensors: their storage, their version counter, their symbolic sizes, and containers of them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

_ORDINARY, _is_wrapped = {Tensor, torch.nn.Parameter}, torch._C._functorch.is_functorch_wrapped_tensor
_is_tensor = functools.partial(type.__instancecheck__, Tensor)


def floats_among(value: Any) -> list[Tensor]:
    """Those in nested tuples, lists and dicts, and in the attributes of objects there. Faster than a pytree."""
    found, pending = [], [value]
    for item in pending:
        if isinstance(item, Tensor):
            if item.is_floating_point():
                found.append(item)
        elif isinstance(item, (tuple, list)):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        elif attributes := getattr(item, "__dict__", None):
            pending += filter(_is_tensor, attributes.values())
    return found


def local(tensor: Tensor) -> Tensor:
    """The plain tensor inside a DTensor, its stand-in (whose type is ``Tensor``), or a pending collective."""
    while (inner := getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))) is not None:
        tensor = inner
    return tensor


def storage_id(tensor: Tensor) -> int | None:
    """Equal for aliases, while the storage lives. None for a tensor that has no storage."""
    tensor = local(tensor)
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def version(tensor: Tensor) -> int | None:
    """A count of in-place edits. Inference tensors keep none."""
    return None if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor that every view of this one keeps alive."""
    return tensor if tensor._base is None else tensor._base


def hint(size: Any) -> int | None:
    """A size's value in the call being compiled, without a guard. None where it depends on data, or is jagged."""
    value: Any = getattr(size.node, "hint", None) if isinstance(size, torch.SymInt | torch.SymFloat) else size
    return value


def expression(size: Any) -> Any:
    """A size as an int or a sympy expression."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def placement(tensor: Tensor) -> object:
    """A hashable account of how a DTensor is spread. None for a plain tensor."""
    return getattr(tensor, "_spec", None)


def is_concrete(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, and not one that a tracer or a function transform stands in with."""
    return type(tensor) in _ORDINARY and not _is_wrapped(tensor)


def are_concrete(*items: Tensor) -> bool:
    return _ORDINARY.issuperset(map(type, items)) and not any(map(_is_wrapped, items))


def is_ordinary(example: Tensor) -> bool:
    """Whether a graph's example stands for a dense tensor that is neither spread over ranks nor under a transform."""
    is_dense = placement(example) is None and example.layout is torch.strided
    return is_dense and not _is_wrapped(example)


def has_memory(tensor: Tensor) -> bool:
    return is_concrete(tensor) and torch._C._has_storage(tensor)


def arrived(tensor: Tensor) -> Tensor:
    """The result of a collective that may still be under way, as an ordinary tensor. Any op waits for it."""
    return tensor.clone() if hasattr(tensor, "trigger_wait") else tensor


def same_view(one: Tensor, other: Tensor) -> bool:
    """For two views of one tensor."""
    return is_concrete(one) and (one.shape, one.stride(), one.storage_offset()) == (
        other.shape,
        other.stride(),
        other.storage_offset(),
    )


def is_custom(node: object) -> bool:
    """Whether an autograd node is a Python function's, which may watch or change the gradient. FSDP2's does neither."""
    made_by = getattr(node, "_forward_cls", None)
    return made_by is not None and not made_by.__module__.startswith("torch.distributed")


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def written_argument(target: Any) -> tuple[int, str] | None:
    """The position and name of the argument that takes the result of an operator which returns nothing."""
    schema = getattr(getattr(target, "default", target), "_schema", None)
    arguments = enumerate(schema.arguments if isinstance(schema, torch.FunctionSchema) and not schema.returns else ())
    return next(((index, item.name) for index, item in arguments if item.alias_info and item.alias_info.is_write), None)


def stand_in(shape: tuple[int, ...], dtype: torch.dtype, spread: Any) -> Tensor:
    """A tensor without memory. With a ``placement``, it tells what a DTensor would."""
    example = torch.empty(shape, dtype=dtype, device="meta")
    if spread is not None:
        sizes = [
            -(
                -size
                // math.prod(
                    spread.mesh.size(axis)
                    for axis, item in enumerate(spread.placements)
                    if getattr(item, "dim", None) == dim
                )
            )
            for dim, size in enumerate(shape)
        ]
        vars(example).update(
            _spec=spread, placements=spread.placements, device_mesh=spread.mesh, _local_tensor=example.new_empty(sizes)
        )
    return example


# From sizes, strides and a dtype, as Inductor's code allocates: without the dispatcher.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
