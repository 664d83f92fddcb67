"""Parameter groups: which of an optimizer's can take a mixer's tensor, and the ones that we recommend.

An optimizer does not say what it can step, and a trial step would run the user's collectives and compiled code. So
torch's own optimizers are known, and any other is judged by what its groups were given.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers, scope

Group = dict[str, Any]
OWN_OPTIMIZER = """Attach the mixers before you build any optimizer, and give them one of their own:

    mhc_compile.prepare(model, args)  # args: example inputs
    mixers = dict(mhc_compile.named_parameters(model))
    others = [p for name, p in model.named_parameters() if name not in mixers]  # build yours from these
    mixer_optimizer = torch.optim.AdamW(mixers.values(), weight_decay=0.0)  # step and zero it beside yours
"""


def held(*optimizers: Optimizer) -> set[Tensor]:
    return {item for optimizer in optimizers for group in optimizer.param_groups for item in group["params"]}


def tables(model: nn.Module) -> set[Tensor]:
    return {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}


def steps_as_torch(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's optimizers, or a subclass that keeps their step."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


def keeps_own_list(optimizer: Optimizer) -> bool:
    """Whether it also records its parameters outside its groups, as sharded optimizers do, so would miss a change."""
    own = held(optimizer)
    known = {id(optimizer.state), *(id(group["params"]) for group in optimizer.param_groups)}
    return any(
        isinstance(item, Tensor) and item in own
        for value in vars(optimizer).values()
        if isinstance(value, Mapping | list | tuple | set) and id(value) not in known
        for item in value
    )


class Fit:
    """What one optimizer can take of one model's mixers."""

    def __init__(self, optimizer: Optimizer, model: nn.Module, everyone: Sequence[Optimizer]) -> None:
        self._optimizer, self._tables = optimizer, tables(model)
        self._trained = {item for item in model.parameters() if item.requires_grad}
        self._trained -= {item for _, item in mixers.named_parameters(model)}
        self._closed = _why_closed(optimizer, everyone)
        self._objections = {id(group): self._objection(group) for group in optimizer.param_groups}

    def objection(self, group: Group, parameter: Tensor) -> str | None:
        """Why the group cannot take the parameter, as a phrase that follows the optimizer's name."""
        if isinstance(self._optimizer, torch.optim.Muon) and parameter.ndim != 2:
            return "takes only matrices"
        return self._closed or self._objections[id(group)]

    def _objection(self, group: Group) -> str | None:
        if steps_as_torch(self._optimizer):
            return None
        alike = [other["params"] for other in self._optimizer.param_groups if _algorithm(other) == _algorithm(group)]
        shapes = [shape for members in alike for shape in {item.shape for item in members}]
        if len(shapes) == len(set(shapes)) == sum(map(bool, alike)) < sum(map(len, alike)):
            return "has one shape in each group, so it may stack them"
        given = {item for members in alike for item in members}
        if not (any(item.ndim < 2 for item in given) or given & self._tables or given >= self._trained):
            return "was given only some matrices, so it may take no vector and move no weight that starts at zero"
        states = [self._optimizer.state.get(item) for item in given if item.requires_grad]
        if states and all(map(_is_unstepped, states)):
            return "makes each parameter's state when it is built"
        return None


def _algorithm(group: Group) -> dict[str, object]:
    """What tells the update rules of a combined optimizer apart: the group's keys, and its switches."""
    return {key: value if isinstance(value, bool | str) else None for key, value in group.items() if "name" not in key}


def _is_unstepped(state: Mapping[str, Any] | None) -> bool:
    """State that exists, with a counter or a moment that is still zero."""
    return any(
        not value.is_meta and not value.any() if isinstance(value, Tensor) else type(value) is int and value == 0
        for value in (state or {}).values()
    )


def _why_closed(optimizer: Optimizer, everyone: Sequence[Optimizer]) -> str | None:
    around = [other for other in everyone if any(value is optimizer for value in vars(other).values())]
    if any(map(keeps_own_list, [optimizer, *around])):
        return "keeps its own list of the parameters"
    if isinstance(optimizer, torch.optim.SparseAdam):
        return "takes only sparse gradients"
    if isinstance(optimizer, torch.optim.LBFGS) and optimizer.state:
        return "has a history over a fixed set of parameters"
    return None


@overload
def param_groups(
    model: nn.Module, weight_decay: float | None = ..., *, mixer_lr: float | None = ..., muon: Literal[False] = ...
) -> list[Group]: ...
@overload
def param_groups(
    model: nn.Module, weight_decay: float | None = ..., *, mixer_lr: float | None = ..., muon: Literal[True]
) -> tuple[list[Group], list[Group]]: ...
def param_groups(
    model: nn.Module, weight_decay: float | None = None, *, mixer_lr: float | None = None, muon: bool = False
) -> list[Group] | tuple[list[Group], list[Group]]:
    """The model's trainable parameters as optimizer groups: matrices with weight decay, and vectors without.

    The decay is the optimizer's own unless it is given. ``mixer_lr`` puts the mixers in groups of their own, at that
    rate. With ``muon``, returns two lists: the hidden matrices' groups for Muon, and the others for AdamW.
    """
    if not isinstance(model, nn.Module):
        raise MHCError(f"param_groups takes an nn.Module, not {type(model).__name__}. Pass the model itself.")
    for name, value in (("weight_decay", weight_decay), ("mixer_lr", mixer_lr)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0):
            raise MHCError(f"{name} must be a number of at least 0, not {value!r}.")
    added = {item for _, item in mixers.named_parameters(model)} | scope.own_mixer_parameters(model)
    if mixer_lr is not None and not added:
        is_known = any(scope.searched.get(module) for module in model.modules())
        fix = (
            "Its own streams have no mHC gates that we recognise"
            if is_known
            else "Call mhc_compile.prepare(model, args) first"
        )
        raise MHCError(f"mixer_lr needs the mixers, and the model has none. {fix}.")
    hidden = {item for item in (*_in_layers(model), *added) if item.ndim == 2} - tables(model) if muon else set()
    trained = [item for item in model.parameters() if item.requires_grad]
    if not trained:
        raise MHCError("No parameter of the model trains. Unfreeze some, or attach mixers with mhc_compile.prepare.")
    if muon and hidden.isdisjoint(trained):
        raise MHCError(
            "The model has no trainable matrix in a list of layers, so Muon would get nothing. Leave out muon=True, "
            "or choose its matrices yourself."
        )
    decay = {} if weight_decay is None else {"weight_decay": weight_decay}

    def groups(members: list[nn.Parameter], **settings: Any) -> list[Group]:
        return [
            {"params": [item for item in members if item.ndim > 1], **decay, **settings},
            {"params": [item for item in members if item.ndim < 2], "weight_decay": 0.0, **settings},
        ]

    def split(members: list[nn.Parameter]) -> list[Group]:
        if mixer_lr is None:
            return groups(members)
        own = groups([item for item in members if item in added], lr=mixer_lr)
        return groups([item for item in members if item not in added]) + own

    # These stay even when they are empty: mixers that are attached later need a group without decay.
    others = split([item for item in trained if item not in hidden])
    if not muon:
        return others
    return [group for group in split([item for item in trained if item in hidden]) if group["params"]], others


def _in_layers(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters in the model's lists of layers, without the stem and head of a model that is itself a list."""
    model = modules.unwrap(model)
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            layers = list(module)
            for layer in layers:
                is_end = module is model and (layer is layers[0] or layer is layers[-1])
                if not is_end or next(layer.children(), None) is not None:
                    yield from layer.parameters()
