"""Back to the plain residual model."""

from torch import nn

from mhc_compile import wrappers
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, mixers, optimizers, parking


def remove(model: nn.Module) -> nn.Module:
    """Turn the model back into the plain residual model, in place. Its mixers leave any optimizer too."""
    if not isinstance(model, nn.Module):
        raise MHCError(f"remove takes an nn.Module, not {type(model).__name__}. Pass the module that has the mixers.")
    parked = [parameter for owner in parking.owners(model) for parameter in parking.discard(model, owner)]
    optimizers.leave([*parked, *(parameter for _, parameter in mixers.named_parameters(model))], optimizers.live())
    for module in model.modules():
        vars(module).pop(parking.OWNER, None)
        attach.clear(module)
    wrappers.unwrap(model)
    return model
