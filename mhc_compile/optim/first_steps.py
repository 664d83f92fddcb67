"""Watching an optimizer's steps until one has shown that the mixers train."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from mhc_compile.compat import tensors
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.model import mixers
from mhc_compile.optim import registry
from mhc_compile.optim.groups import OWN_OPTIMIZER, held, steps_as_torch


@dataclass(frozen=True)
class _Trial:
    """A step that should move zero weights. Some steps move nothing, so another parameter is its witness."""

    weights: dict[str, Tensor]
    witness: Tensor | None
    before: Tensor | None
    states: int

    def was_real(self, optimizer: Optimizer) -> bool:
        if self.witness is None or self.before is None:
            return len(optimizer.state) == self.states  # some optimizers spend a first step on making their state
        return not torch.equal(_values(self.witness), self.before)


def watch() -> None:
    """Look at every optimizer's next steps, since mixers have joined or left one."""
    registry.note(*registry.optimizers)
    _install()


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """Once an optimizer has passed, its entry is the list of the frozen mixers, any of which may yet thaw."""
    if torch.compiler.is_compiling():
        return
    if isinstance(frozen := registry.optimizers.get(optimizer), list) and not any(
        item.requires_grad for item in frozen
    ):
        return
    registry.note(optimizer)
    beside = registry.mixers_beside(optimizer)
    names = {item: name for item, name in beside.items() if item.requires_grad}
    graded = {item for item in names if item.grad is not None}
    if names and not graded:
        return
    if steps_as_torch(optimizer) or not _start_trial(optimizer, names):
        _passed(optimizer)
    sets = [beside]
    if not any(isinstance(item, nn.Parameter) for item in held(optimizer)):  # flat copies, of any model's weights
        training = (model for model in registry.models() if any(item.requires_grad for item in model.parameters()))
        sets = [{item: name for name, item in mixers.named_parameters(model)} for model in training]
    if any(not any(item.requires_grad for item in own) and _are_fresh(own) for own in sets):
        warnings.warn(
            "The model trains, but its mHC mixers are all frozen at their initial values, so it stays the plain model. "
            "Adding a PEFT adapter freezes them: call mhc_compile.prepare after get_peft_model, or call "
            "requires_grad_() on each of mhc_compile.named_parameters(model) before you build the optimizer.",
            MHCWarning,
            stacklevel=3,
        )
    if graded - held(*registry.optimizers) and (idle := graded - held(*registry.live())):
        warnings.warn(
            f"{min(names[item] for item in idle)} and other mHC mixers get gradients but are in no optimizer, so they "
            "are not trained. Build the optimizer from model.parameters() as it is now, or freeze the mixers with "
            "requires_grad_(False).",
            MHCWarning,
            stacklevel=3,
        )


def _passed(optimizer: Optimizer) -> None:
    registry.optimizers[optimizer] = [item for item in registry.mixers_beside(optimizer) if not item.requires_grad]


def _are_fresh(names: Mapping[Tensor, str]) -> bool:
    """Static mixers have no weights, so their biases tell."""
    weights = [_values(item) for item, name in names.items() if name.endswith("weight") and not item.is_meta]
    if weights:
        return any(item.numel() for item in weights) and not any(item.any() for item in weights)
    owners = (module for model in registry.models() for module in mixers.plans(model))
    starts = {
        getattr(module, name): start for module in owners for name, start in mixers.fresh_state(module, "cpu").items()
    }
    biases = [(_values(item), starts[item]) for item in names if item in starts and not item.is_meta]
    return bool(biases) and all(torch.isin(values, start.to(values)).all() for values, start in biases)


def _start_trial(optimizer: Optimizer, names: Mapping[Tensor, str]) -> bool:
    """Returns whether the optimizer has yet to show that it moves a zero weight."""
    graded = [(item, group) for group in optimizer.param_groups for item in group["params"] if item.grad is not None]
    weights = {item: group for item, group in graded if item in names and item.ndim > 1}
    zero = {item for item in weights if not _values(item).any()}
    pushed = [item for item in weights if item in zero and weights[item].get("lr") != 0 and _is_live(item.grad)]
    if not pushed:
        return bool(zero) and len(zero) == len(weights)
    others = [(item, group) for item, group in graded if item not in zero]
    others.sort(key=lambda pair: (pair[1] is not weights[pushed[0]], pair[0].ndim < 2, pair[0].numel()))
    witness = others[0][0] if others else None
    before = None if witness is None else _values(witness).clone()
    trial = _Trial({names[item]: item for item in pushed}, witness, before, len(optimizer.state))
    registry.optimizers[optimizer] = trial
    return True


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """An update that keeps a weight's norm leaves a zero weight at zero, or divides by its norm."""
    if torch.compiler.is_compiling() or not isinstance(trial := registry.optimizers.get(optimizer), _Trial):
        return
    if any(map(_is_live, trial.weights.values())):
        _passed(optimizer)
    elif trial.was_real(optimizer):
        for item in trial.weights.values():
            _values(item).zero_()
        raise MHCError(
            f"{type(optimizer).__name__} cannot train the mHC mixers' weights: {next(iter(trial.weights))} starts at "
            "zero, and a step did not move it to a finite value, as happens when an update keeps a weight's norm. "
            + OWN_OPTIMIZER
        )


def _values(tensor: Any) -> Tensor:
    """This rank's values, so that a check starts no collective."""
    return tensors.local(tensor).detach()


def _is_live(tensor: Any) -> bool:
    return bool(_values(tensor).any() and _values(tensor).isfinite().all())
