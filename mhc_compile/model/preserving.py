"""Running a model so that it, its inputs and the random state stay as they were."""

import contextlib
import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat import attention, modules
from mhc_compile.compat.tensors import storage_id, tree_leaves
from mhc_compile.errors import MHCError


def arguments(model: object, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Check a model and its example inputs. A lone tensor stands for one argument, and a mapping for keywords."""
    if not callable(model):
        raise MHCError(f"The model must be an nn.Module or a function, not {type(model).__name__}.")
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    args = (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise MHCError("Example inputs are a tuple of arguments and a dict of keywords, as in args=(x,).")
    return tuple(args), dict(kwargs or {})


def named_models(model: Callable[..., Any]) -> dict[str, nn.Module]:
    """The modules that paths start from: the model, a method's module, or those that a function refers to by name."""
    function = inspect.unwrap(model) if modules.is_compiled(model) else model
    if isinstance(owner := getattr(function, "__self__", function), nn.Module):
        return {"": owner}
    if not inspect.isfunction(function):
        return {}
    variables = inspect.getclosurevars(function)
    named = {**variables.globals, **variables.nonlocals}
    lists = {name: value for name, value in named.items() if isinstance(value, list | tuple)}
    named |= {f"{name}.{index}": item for name, items in lists.items() for index, item in enumerate(items)}
    return {name: value for name, value in named.items() if isinstance(value, nn.Module)}


def private_copy(
    args: Sequence[Any], kwargs: Mapping[str, Any], copied: Callable[[Tensor, Tensor], object] = lambda old, new: None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inputs that the model may edit, as it does a KV cache. Modules and uncopyable objects are shared."""
    memo: dict[int, Any] = {}
    for item in _contents((args, kwargs), set()):
        memo[id(item)] = item if isinstance(item, nn.Module) else item.detach().clone()
        if isinstance(item, Tensor):
            copied(item, memo[id(item)])

    def private(value: Any) -> Any:
        try:
            return copy.deepcopy(value, memo)
        except (RuntimeError, TypeError):
            return value

    return tuple(map(private, args)), {name: private(value) for name, value in kwargs.items()}


def _contents(value: Any, seen: set[int]) -> Iterator[Tensor | nn.Module]:
    """The tensors and modules in containers and in objects' attributes."""
    for item in tree_leaves(value):
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, Tensor | nn.Module):
                yield item
            elif not callable(item) and not isinstance(item, type(copy)):
                yield from _contents(getattr(item, "__dict__", {}), seen)


@contextlib.contextmanager
def preserved(model: object, inputs: object, training: bool) -> Iterator[None]:
    """Inside, the model is in the given mode with gradients on. Its buffers and counters are put back afterwards."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else []
    modes = {module: module.training for module in parts}
    settled = [module for module in parts if not modules.is_lazy(module)]
    numbers = [
        (vars(item), name, value)
        for item in settled
        for name, value in vars(item).items()
        if type(value) in (int, float)
    ]
    buffers = [
        (module, name, item, item.detach().clone())
        for module in settled
        for name, item in module.named_buffers(recurse=False)
    ]
    tensors = [item for item in tree_leaves(inputs) if isinstance(item, Tensor)]
    tensors += (item for module in settled for item in module.parameters(recurse=False))
    on_meta = attention.allowed_on_meta() if any(item.is_meta for item in tensors) else contextlib.nullcontext()
    python_state, restore_weights = random.getstate(), _weights_as_they_are(settled)
    try:
        for module in parts:
            module.training = training
        with torch.inference_mode(False), torch.enable_grad(), _same_randomness(tensors), on_meta:
            yield
    finally:
        random.setstate(python_state)
        restore_weights()
        for module, mode in modes.items():
            module.training = mode
        for attributes, name, value in numbers:
            attributes[name] = value
        for module, name, buffer, value in buffers:
            if not buffer.is_meta and not torch.equal(buffer, value):
                buffer.data.copy_(value)  # not as an edit, which the backward of a call under way would notice
            setattr(module, name, buffer)


def _weights_as_they_are(parts: Sequence[nn.Module]) -> Callable[[], None]:
    """A function that undoes assignments to weights and what they carry, as when a quantised layer repacks itself."""
    weights = [(item, item.data) for module in parts for item in module.parameters(recurse=False)]
    tables = [vars(item) for item, _ in weights if type(item) is not nn.Parameter and type(item.data) is Tensor]
    tables += [vars(value) for table in tables for value in table.values() if _is_record(value)]
    contents = list(map(dict, tables))

    def restore() -> None:
        for parameter, data in weights:
            if type(data) is Tensor and storage_id(parameter) != storage_id(data):
                parameter.data = data
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)

    return restore


def _is_record(value: object) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor)


def _same_randomness(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    devices = {item.device for item in tensors if item.device.type not in ("cpu", "meta")}
    kind = next((device.type for device in devices), "cuda")
    return torch.random.fork_rng([device for device in devices if device.type == kind], device_type=kind)
