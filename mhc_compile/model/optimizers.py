"""Adding new mixers to optimizers that were built before the mixers existed.

They join at once, before any gradient, so that unscaling and clipping see them, and they join existing
groups, so that schedulers stay intact.
"""

import gc
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from mhc_compile.compat import modules
from mhc_compile.errors import MHCWarning
from mhc_compile.model import mixers

_unchecked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_hook: object = None


def live() -> list[Optimizer]:
    """Torch keeps no list of optimizers, so ask the collector."""
    return [item for item in gc.get_objects() if issubclass(type(item), Optimizer) and "param_groups" in vars(item)]


def join(model: nn.Module, added: Iterable[tuple[nn.Module, nn.Parameter]], optimizers: Sequence[Optimizer]) -> None:
    """Put each parameter in the groups of its nearest relative: a matrix for a matrix, a vector for a vector."""
    watch(model)
    groups: dict[int, list[dict[str, Any]]] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if not any(group is known for known in groups.setdefault(id(parameter), [])):
                    groups[id(parameter)].append(group)
    if not groups:
        return
    named = list(model.named_parameters())
    rank = {id(parameter): index for index, (_, parameter) in enumerate(named)}
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    held = [parameter for _, parameter in named if id(parameter) in groups]
    for owner, parameter in added:
        if not held or id(parameter) in groups:
            continue
        near = {id(item) for item in owner.parameters()}
        relative = max(
            held,
            key=lambda item: (
                item.requires_grad,
                (item.ndim > 1) == (parameter.ndim > 1),
                id(item) in near,
                id(item) not in tables,
            ),
        )
        for group in groups[id(relative)]:
            _insert(group, parameter, rank, modules.plain_path(named[rank[id(parameter)]][0]))


def _insert(group: dict[str, Any], parameter: nn.Parameter, rank: dict[int, int], name: str) -> None:
    """Keep the model's order, since a saved optimizer state is matched to parameters by position."""
    ranks = [(index, rank[id(item)]) for index, item in enumerate(group["params"]) if id(item) in rank]
    position = next((index for index, other in ranks if other > rank[id(parameter)]), ranks[-1][0] + 1)
    group["params"].insert(position, parameter)
    if "param_names" in group:
        group["param_names"].insert(position, name)


def watch(model: nn.Module) -> None:
    """Warn at an optimizer's first step if the model trains and its mixers do not, as after a stale parameter list."""
    global _hook
    _unchecked.add(model)
    _hook = _hook or register_optimizer_step_post_hook(_check_trained)


def _check_trained(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _seen:
        return
    _seen.add(optimizer)
    own = _held([optimizer])
    for model in [model for model in _unchecked if any(id(item) in own for item in model.parameters())]:
        _unchecked.discard(model)
        idle = [name for name, item in mixers.named_parameters(model) if item.grad is not None and id(item) not in own]
        held = _held(live()) if idle else own
        if idle := [name for name, item in mixers.named_parameters(model) if name in idle and id(item) not in held]:
            warnings.warn(
                f"{idle[0]} and other mHC mixers get gradients but are in no optimizer, so they are not trained. Build "
                "the optimizer from model.parameters() as it is now, or freeze the mixers with requires_grad_(False).",
                MHCWarning,
                stacklevel=2,
            )


def _held(optimizers: Sequence[Optimizer]) -> set[int]:
    return {id(item) for optimizer in optimizers for group in optimizer.param_groups for item in group["params"]}


def leave(removed: Iterable[nn.Parameter], optimizers: Sequence[Optimizer]) -> None:
    """Take parameters that no longer belong to a model out of the optimizers."""
    gone = {id(parameter): parameter for parameter in removed}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for index in reversed([index for index, item in enumerate(group["params"]) if id(item) in gone]):
                optimizer.state.pop(group["params"].pop(index), None)
                if "param_names" in group:
                    del group["param_names"][index]
