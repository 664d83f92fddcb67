"""One forward and backward pass of any model, which can be repeated."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat.tensors import tree_leaves, tree_map_only

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def _tensors(output: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += _tensors(list(leaf.values()))
        elif is_dataclass(leaf):
            found += _tensors([getattr(leaf, item.name) for item in fields(leaf)])
    return found


def differentiable(output: Any) -> list[Tensor]:
    """Where the backward starts: the output's ``loss`` if it has one, or else every tensor that has a gradient."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return [tensor for tensor in _tensors(loss if isinstance(loss, Tensor) else output) if tensor.requires_grad]


@dataclass
class Step:
    """``run`` is ``model`` or a compiled form of it. Without ``trains`` a step is a forward pass alone."""

    model: nn.Module
    run: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    trains: bool = True
    _gradients: dict[Any, Tensor] = field(default_factory=dict, init=False)

    def inputs(self) -> Inputs:
        """A copy of the inputs, because a model may edit them, as it does a KV cache."""
        leaves = tree_map_only(
            Tensor, lambda item: item.detach().requires_grad_(item.requires_grad), (self.args, self.kwargs)
        )
        return copy.deepcopy(leaves)

    def accelerators(self) -> set[torch.device]:
        """The devices that a timing must wait for: those of the model and the inputs, and else the current one."""
        if (current := torch.accelerator.current_accelerator(check_available=True)) is None:
            return set()
        held = *self.model.parameters(), *self.model.buffers(), *_tensors((self.args, self.kwargs))
        return {item.device for item in held if item.device.type == current.type} or {current}

    def forward(self, inputs: Inputs) -> list[Tensor]:
        with torch.set_grad_enabled(self.trains):
            output = self.run(*inputs[0], **inputs[1])
        return differentiable(output) if self.trains else []

    def backward(self, outputs: list[Tensor]) -> None:
        if outputs:
            torch.autograd.backward(outputs, [self._gradient(output) for output in outputs])

    def clear(self) -> None:
        """Free what a step leaves behind."""
        self.model.zero_grad()
        torch.clear_autocast_cache()

    def _gradient(self, output: Tensor) -> Tensor:
        """A fixed random gradient stands in for a loss, and takes no time."""
        key = output.shape, output.dtype, output.device
        if key not in self._gradients:
            self._gradients[key] = torch.randn_like(output)
        return self._gradients[key]
