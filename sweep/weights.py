"""Gives a toy model weights under which every branch has a visible effect."""

import re
from typing import Any

import torch
from torch import nn

from sweep.outputs import run

_GAIN = re.compile(r"(?!.*bias).*(weight|gamma|lambda|scale|gate|alpha|gain).*")


@torch.no_grad()
def wake(model: nn.Module) -> None:
    """The usual std of 0.02 is far too small at this width, and many gains and biases start at or near 0."""
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            if isinstance(module, nn.Embedding):
                parameter.normal_(std=0.4)
            elif name == "weight" and parameter.ndim > 1 and parameter[0].numel() > 1:
                parameter.normal_(std=0.8 * parameter[0].numel() ** -0.5)
            elif parameter.squeeze().ndim > 1 and ("expert" in path or not parameter.abs().max() < 1e4):
                parameter.normal_(std=0.8 * parameter.shape[-1] ** -0.5)
            elif parameter.squeeze().ndim <= 1 and _GAIN.fullmatch(name) and parameter.abs().max() <= 0.11:
                parameter.uniform_(0.5, 1.0)
            elif not parameter.any():
                parameter.normal_(std=0.1)


@torch.no_grad()
def calibrate(model: nn.Module, inputs: dict[str, Any]) -> None:
    """Fill the BatchNorm statistics, so that eval mode has sane magnitudes."""

    def measure(norm: nn.Module, args: tuple) -> None:
        norm.running_var.fill_(args[0].square().mean() + 1e-3)  # a toy batch is too small for one value per channel

    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    try:
        if hooks:
            run(model, inputs)
    finally:
        for hook in hooks:
            hook.remove()
