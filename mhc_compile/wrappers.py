"""The instance-level methods that make a model with a plan run as the mHC model."""

from torch import nn

from mhc_compile.runtime import guards


def wrap(model: nn.Module) -> None:
    """Wrap the modules that the model's plans need. Call it after the plans change."""
    guards.guard_tree(model)


def unwrap(model: nn.Module) -> None:
    for module in model.modules():
        guards.uninstall(module)
