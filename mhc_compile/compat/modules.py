"""Modules: torch's wrappers around them, and their hook tables."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import jit, nn
from torch.nn.modules import module as base

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_HOOK_TABLES = ("_forward_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks")
REPLICATE = "_replicate_for_data_parallel"  # the method that nn.DataParallel copies a module with
SCRIPTABLE = "__prepare_scriptable__"  # the method that gives torch.jit.script the module to compile


def unwrap(module: Any) -> Any:
    """The module that ``torch.compile`` was given."""
    while hasattr(type(module), "_opt_mod_attributes"):  # its class, without importing Dynamo
        module = module._orig_mod
    return module


def child(module: nn.Module, path: str) -> nn.Module | None:
    """The submodule at a path, if it is still there. Wrappers on the way pass attributes through."""
    found: Any = module
    for name in path.split("."):
        children = getattr(found, "_modules", {})
        found = children[name] if name in children else getattr(found, name, None)
    return unwrap(found)


def children(module: nn.Module) -> list[nn.Module]:
    """Several times as fast as ``module.children()``."""
    return [item for item in module._modules.values() if item is not None]


def own_weight(module: nn.Module, name: str) -> Any:
    """The parameter, what a parametrization makes of it, or None. Several times as fast as ``getattr``."""
    found = module._parameters.get(name)
    return getattr(module, name, None) if found is None else found


def _tree(model: nn.Module) -> list[nn.Module]:
    found: list[Any] = [model]
    for module in found:
        if module is not None and module._modules:
            found += module._modules.values()
    return [module for module in found if module is not None]


def plain_weights(model: nn.Module) -> set[int]:
    """The ids of the model's buffers and parameters."""
    return {
        id(item)
        for module in _tree(model)
        for table in (module._buffers, module._parameters)
        for item in table.values()
    }


def owns(module: nn.Module, tensor: object) -> bool:
    return any([item is tensor for table in (module._buffers, module._parameters) for item in table.values()])


def keeps(module: nn.Module, tensor: object) -> bool:
    """Whether the tensor is a plain attribute of the module."""
    return any([item is tensor for item in vars(module).values()])


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, jit.ScriptModule)


def has_forward(module: nn.Module) -> bool:
    return hasattr(module, "forward") if is_scripted(module) else type(module).forward is not nn.Module.forward


def is_lazy(module: nn.Module) -> bool:
    return hasattr(module, "_initialize_hook")


def has_hooks(model: nn.Module) -> bool:
    """Whether any hook sees the inputs or outputs of the model's modules, other than torch's own and ours."""
    tables = [base._global_forward_hooks, base._global_forward_pre_hooks]
    for module in _tree(model):
        if module._forward_hooks or module._forward_pre_hooks:
            tables += (module._forward_hooks, module._forward_pre_hooks)
    hooks = (getattr(hook, "func", hook) for table in tables if table for hook in table.values())
    return any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "mhc_compile.")) for hook in hooks)


@contextlib.contextmanager
def after_every_call(hook: Callable[..., None]) -> Iterator[None]:
    """A forward hook with keywords on all modules. Torch's handle leaves a trace that ``torch.compile`` warns of."""
    with base.register_module_forward_hook(hook, with_kwargs=True) as handle:
        try:
            yield
        finally:
            del base._global_forward_hooks_with_kwargs[handle.id]


def plain_path(path: str) -> str:
    """A module path or state-dict key without the parts that torch's wrappers add."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPER_NAMES)


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def remove_hooks(module: nn.Module, *hooks: Callable[..., Any]) -> None:
    """Remove hooks by their function. Handles would not follow a copy of the module."""
    for name in _HOOK_TABLES:
        table = getattr(module, name)
        for key in [key for key, hook in table.items() if getattr(hook, "hook", hook) in hooks]:
            del table[key]


def has_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def synchronised_by(ddp: nn.Module) -> list[nn.Parameter]:
    """The parameters that a ``DistributedDataParallel`` found when it was built."""
    return list(ddp._module_parameters)  # type: ignore[arg-type]


def is_sharded(module: nn.Module | None) -> bool:
    """Whether FSDP manages the module."""
    return hasattr(module, "_get_fsdp_state") or getattr(module, "_is_fsdp_managed_module", False) is True
