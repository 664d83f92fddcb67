"""What torch.distributed's wrappers know and do not tell. Nothing here imports them."""

import sys
from typing import Any

from torch import Tensor, nn

from mhc_compile.compat import tensors


def has_group() -> bool:
    """``torch.distributed.is_initialized()``, which takes five times as long."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d is not None and c10d._world.default_pg is not None


def is_dtensor(value: Any) -> bool:
    return isinstance(value, Tensor) and tensors.placement(value) is not None


def holds_dtensors(module: nn.Module | None) -> bool:
    return module is not None and any(map(is_dtensor, module.parameters()))


def is_fsdp_unit(module: nn.Module | None) -> bool:
    """Whether ``fully_shard`` was called on this very module."""
    return hasattr(type(module), "_get_fsdp_state")


def has_fsdp1(model: nn.Module) -> bool:
    return any("_fsdp_wrapped_module" in module._modules for module in model.modules())


def fsdp_parameters(model: nn.Module) -> set[tuple[nn.Module, str]]:
    """The owner and name of each parameter whose gradient one of the model's FSDP2 groups reduces."""
    found: set[tuple[nn.Module, str]] = set()
    for unit in filter(is_fsdp_unit, model.modules()):
        state = unit._get_fsdp_state()  # type: ignore[operator]
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in filter(None, groups):
            found.update((item._module_info.module, item._module_info.param_name) for item in group.fsdp_params)
    return found


def is_replicated(module: nn.Module | None) -> bool:
    """Whether the composable ``replicate``, which is DDP without a wrapper, was called on the module."""
    contract = sys.modules.get("torch.distributed._composable.contract")
    return contract is not None and "replicate" in (contract._get_registry(module) or ())
