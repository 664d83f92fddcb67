"""Giving mixers their initial values, for a model that was built without memory."""

from typing import TypeVar

import torch
from torch import nn

from mhc_compile.compat.distributed import is_dtensor, is_fsdp_unit
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers
from mhc_compile.model.plan import plan_of

Model = TypeVar("Model", bound=nn.Module)


def initialize(model: Model) -> Model:
    """Reset the model's mixers in place, sharded or not, so that it computes what the plain model does.

    Call it after ``to_empty``, and after any initialisation of your own that walks over all parameters.
    It draws no random numbers and does not communicate.
    """
    if not isinstance(model, nn.Module):
        raise MHCError(f"initialize takes an nn.Module, not {type(model).__name__}.")
    planned = [module for module in model.modules() if plan_of(module)]
    if not planned:
        raise MHCError("The model has no mixers to initialise. Call mhc_compile.prepare(model, args) before sharding.")
    if any(parameter.is_meta for _, parameter in mixers.named_parameters(model)):
        raise MHCError("The mixers are still on the meta device. Call model.to_empty(device=...) first.")
    for unit in filter(is_fsdp_unit, model.modules()):
        unit.reshard()  # type: ignore[operator]  # an edit of a gathered copy would be lost
    with torch.no_grad():
        for module in planned:
            for name, value in mixers.fresh_state(module, "cpu").items():
                parameter = getattr(module, name)
                if is_dtensor(parameter):
                    from torch.distributed.tensor import distribute_tensor

                    value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
                parameter.copy_(value)
    return model
