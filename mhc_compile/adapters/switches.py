"""The methods that switch a model's adapters, wrapped on that model alone once it has mixers.

    peft_model.set_adapter = Bound(_switch, peft_model, "set_adapter")

PEFT's wrapper, its tuner, and a model of transformers or diffusers each have such methods. All of them end in the
adapter layers, so after any of them the layers say which mixers to run.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from mhc_compile.adapters import owners, parking
from mhc_compile.compat import heap, modules
from mhc_compile.errors import MHCError
from mhc_compile.model import bound, mixers, undo
from mhc_compile.optim import optimizers
from mhc_compile.pickling import stable

Method = Callable[..., Any]


class _Status(NamedTuple):
    active: list[str]
    enabled: bool
    merged: list[str]


def _is_a(module: object, *names: str) -> bool:
    return any(kind.__name__ in names and kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def base_of(model: Any) -> nn.Module:
    """The model inside PEFT's wrappers."""
    if _is_a(model := modules.unwrap(model), "PeftModel", "PeftMixedModel"):
        model = getattr(model, "base_model", model)  # its constructor may have failed
    return modules.unwrap(model.model if _is_a(model, "BaseTuner", "AdaptionPromptModel") else model)


def _status(model: Any) -> _Status:
    """Read from the layers. Prompt learning has none."""
    layers: list[Any] = [item for item in base_of(model).modules() if _is_a(item, "BaseTunerLayer")]
    if not layers and _is_a(model := modules.unwrap(model), "PeftModel") and not _is_a(model.base_model, "BaseTuner"):
        return _Status(model.active_adapters, not getattr(model, "_adapters_disabled", False), [])
    return _Status(
        list(dict.fromkeys(name for layer in layers for name in layer.active_adapters)),
        not any(layer.disable_adapters for layer in layers),
        [name for layer in layers for name in layer.merged_adapters],
    )


def adopt(root: nn.Module, added: Collection[nn.Parameter]) -> None:
    """A model's first mixers belong to its active adapter. PEFT's wrappers may lie around ``root``, or in it."""
    if not added or "peft" not in sys.modules:
        return
    around = heap.instances(nn.Module)
    for model in filter(has_adapters, dict.fromkeys([*root.modules(), *around])):
        own = {item for _, item in mixers.named_parameters(base_of(model))}
        if not own.isdisjoint(added):
            wrap(model)
            if own.issubset(added):
                claim(model)


def has_adapters(module: nn.Module) -> bool:
    return "peft_config" in vars(module) or "_peft_config" in vars(module)


def claim(model: nn.Module) -> None:
    vars(base_of(model))[owners.OWNER] = next(iter(_status(model).active), owners.BASE)


def wrap(model: nn.Module) -> None:
    vars(model).update({name: bound.Bound(_switch, model, name) for name in _METHODS if hasattr(type(model), name)})


def remove(model: nn.Module) -> None:
    """Drop the mixers that wait, also from optimizers, and take the wrappers off."""
    if parked := [parameter for owner in parking.owners(model) for parameter in parking.discard(model, owner)]:
        optimizers.leave(parked, optimizers.live())
    for module in model.modules():
        bound.remove(module, _switch)
        for name in (owners.OWNER, owners.UNLOADED):
            vars(module).pop(name, None)


@stable("switch")
def _switch(model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _METHODS[name](getattr(type(model), name), model, *args, **kwargs)


@contextlib.contextmanager
def following(model: Any) -> Iterator[None]:
    """After a block that may change the model's adapters, the mixers are those that the adapters call for."""
    base = base_of(model)
    owner, before = owners.current(base), _status(model)
    flags, trained = {item: item.requires_grad for _, item in mixers.named_parameters(base)}, _trains(model, owner)
    with undo.on_failure(model, errors=MHCError):
        yield
        now = _status(model)
        owners.keep_only(base, getattr(model, "peft_config", {}), before.merged)
        owners.complete_copies(base, now.active)
        owners.follow(base, now.active, now.enabled)
    if current := owners.current(base):
        # The mixers train when their adapter does. Where that did not change, the user's own choice stays.
        trains = _trains(model, current)
        same = current == owner and (trains == trained or not (now.enabled and before.enabled))
        for _, item in mixers.named_parameters(base):
            item.requires_grad_(flags.get(item, trains) if same else trains)


def _trains(model: nn.Module, name: str | None) -> bool:
    return any(item.requires_grad for key, item in model.named_parameters() if name in key.split("."))


def _followed(method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with following(model):
        return method(model, *args, **kwargs)


@contextlib.contextmanager
def _disable_adapter(method: Method, model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with following(model):
            stack.enter_context(method(model))
        try:
            yield
        finally:
            with following(model):
                stack.close()


def _unload(method: Method, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    base, status, call = base_of(tuner), _status(tuner), inspect.getcallargs(method, tuner, *args, **kwargs) | kwargs
    names = status.active if call.get("adapter_names") is None else call["adapter_names"]
    merged = [*status.merged, *(names if call.get("merge", True) else ())]
    owners.chosen(base, merged)  # refuses two sets before any weight changes
    result = method(tuner, *args, **kwargs)
    owners.keep_only(base, (), merged)
    owners.follow(base, (), enabled=True)
    remove(tuner)
    return result


def _combine(method: Method, tuner: Any, /, adapters: Any, *args: Any, **kwargs: Any) -> Any:
    if names := owners.of(base_of(tuner)).intersection(adapters):
        raise MHCError(
            f"The adapter {min(names)} has mHC mixers, which a weighted sum of adapters cannot hold. "
            "Call merge_and_unload, and add the other adapters to the result."
        )
    return method(tuner, adapters, *args, **kwargs)


def _mixed_batch(method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    for name in set(kwargs.get("adapter_names") or ()):
        if owners.chosen(base := base_of(model), [name]) != owners.current(base):
            raise MHCError(
                "adapter_names asks for other mHC mixers than the active adapter's, and a batch can run only one set. "
                "Split the batch, and choose with set_adapter or disable_adapter."
            )
    return method(model, *args, **kwargs)


def _convert_to_lora(method: Method, tuner: Any, /, output_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    entries = {key: value for key, value in output_state_dict.items() if mixers.is_key(key)}
    return {**method(tuner, output_state_dict, *args, **kwargs), **entries}


_METHODS: dict[str, Method] = {
    **dict.fromkeys(("set_adapter", "set_adapters", "set_requires_grad"), _followed),
    **dict.fromkeys(("enable_adapter_layers", "enable_adapters", "enable_lora"), _followed),
    **dict.fromkeys(("disable_adapter_layers", "disable_adapters", "disable_lora"), _followed),
    **dict.fromkeys(("delete_adapter", "delete_adapters", "unload_lora"), _followed),
    "disable_adapter": _disable_adapter,
    "_unload_and_optionally_merge": _unload,
    "add_weighted_adapter": _combine,
    "_enable_peft_forward_hooks": _mixed_batch,
    "subtract_mutated_init": _convert_to_lora,
}
