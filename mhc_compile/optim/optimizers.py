"""Adding new mixers to optimizers that were built before the mixers existed.

They join at once, before any gradient, so that unscaling and clipping see them, and they join existing
groups, so that schedulers stay intact.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, mixers
from mhc_compile.optim import averages, first_steps, groups, registry, resuming
from mhc_compile.optim.groups import OWN_OPTIMIZER, Group, held
from mhc_compile.optim.registry import live
from mhc_compile.pickling import stable

__all__ = ["join", "leave", "live", "watch"]


def join(model: nn.Module, added: Iterable[tuple[nn.Module, nn.Parameter]], optimizers: Sequence[Optimizer]) -> None:
    """Put each parameter, given with its owner, in the model's optimizers. If this raises, it has changed nothing."""
    added, own = list(added), set(model.parameters())
    if added and registry.is_in_deepspeed(own):
        raise MHCError(
            "DeepSpeed has already taken this model's parameters, so it would never train the mHC mixers. Call "
            "mhc_compile.prepare(model, args), or load the mixers, before deepspeed.initialize or Trainer.train."
        )
    optimizers = [optimizer for optimizer in optimizers if own & held(optimizer)]
    names = {parameter: modules.plain_path(name) for name, parameter in model.named_parameters()}
    places = list(_places(model, added, optimizers, names))
    averages.warn_of_copies(model, {parameter for _, parameter in added})
    order = {parameter: index for index, parameter in enumerate(names)}
    for optimizer, group, parameter in places:
        _insert(group, parameter, order, names[parameter])
        resuming.start_state(optimizer, parameter)
    registry.note(*optimizers)
    watch(model)


def watch(model: nn.Module) -> None:
    """From now on, look at the steps and states of the model's optimizers, and of those of its copies."""
    vars(model)[attach.WATCHED] = _Watched(model)


class _Watched:
    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)
        registry.note(with_mixers=[model])
        resuming.install()
        first_steps.watch()

    def __reduce__(self) -> tuple[Any, ...]:
        return (bool, ()) if (model := self.model()) is None else (_watched, (model,))


_watched = stable("watched")(_Watched)


def leave(removed: Iterable[nn.Parameter], optimizers: Sequence[Optimizer]) -> None:
    """Take parameters that no longer belong to a model out of the optimizers."""
    gone = set(removed)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for index in reversed([index for index, item in enumerate(group["params"]) if item in gone]):
                optimizer.state.pop(group["params"].pop(index), None)
                if "param_names" in group:
                    del group["param_names"][index]


def _places(
    model: nn.Module,
    added: Sequence[tuple[nn.Module, nn.Parameter]],
    optimizers: Sequence[Optimizer],
    names: dict[nn.Parameter, str],
) -> Iterator[tuple[Optimizer, Group, nn.Parameter]]:
    """The best group for each parameter. Optimizers over the same parameters are alternatives, so each gets it."""
    fits = {optimizer: groups.Fit(optimizer, model, optimizers) for optimizer in optimizers}
    members = {optimizer: held(optimizer) for optimizer in optimizers}
    tables, earlier = groups.tables(model), {item for _, item in mixers.named_parameters(model)}
    taken = held(*optimizers)

    @functools.cache
    def best(owner: nn.Module, is_matrix: bool) -> list[tuple[Optimizer, Group]]:
        parameter = next(item for module, item in added if module is owner and (item.ndim > 1) == is_matrix)
        near = set(owner.parameters())

        def kinship(item: Tensor) -> tuple[bool, ...]:
            alike = (item.ndim > 1) == is_matrix
            return item in names, item.requires_grad, alike and item in earlier, item not in tables, alike, item in near

        def closeness(group: Group) -> tuple[Any, ...]:
            return max(map(kinship, group["params"]), default=()), -_rate(group)

        def merit(group: Group) -> tuple[Any, ...]:
            # Decay pulls a bias to zero, and so the matrix from the identity to the uniform one.
            return _rate(group) > 0, is_matrix or not group.get("weight_decay"), closeness(group)

        offers = []
        for optimizer, fit in fits.items():
            if fitting := [group for group in optimizer.param_groups if not fit.objection(group, parameter)]:
                rank = any(map(_rate, fitting)), groups.steps_as_torch(optimizer), max(map(closeness, fitting))
                offers.append((rank, optimizer, max(fitting, key=merit)))
        if not offers:
            causes = {
                f"{type(optimizer).__name__} {fit.objection(group, parameter)}": None
                for optimizer, fit in fits.items()
                for group in optimizer.param_groups
            }
            raise MHCError(
                f"The mHC mixer's {names[parameter]}, of shape {tuple(parameter.shape)}, fits no optimizer of the "
                f"model: {'; '.join(causes)}. {OWN_OPTIMIZER}"
            )
        chosen: list[tuple[Optimizer, Group]] = []
        for _, optimizer, group in sorted(offers, key=lambda offer: offer[0], reverse=True):
            if all(
                members[optimizer] & members[other] and all(given is not item for item in optimizer.param_groups)
                for other, given in chosen  # a wrapper shares its groups with the optimizer inside it
            ):
                chosen.append((optimizer, group))
        return chosen

    for owner, parameter in added:
        if optimizers and parameter not in taken:
            yield from ((optimizer, group, parameter) for optimizer, group in best(owner, parameter.ndim > 1))


def _rate(group: Group) -> float:
    """The learning rate before any schedule. Optimizers that choose their own have none."""
    rate = group.get("initial_lr", group.get("lr"))
    return float(rate) if isinstance(rate, int | float | Tensor) else 1.0


def _insert(group: Group, parameter: nn.Parameter, order: dict[nn.Parameter, int], name: str) -> None:
    """Keep the model's order, which a group that is built after the mixers would have too."""
    later = (index for index, item in enumerate(group["params"]) if order.get(item, -1) > order[parameter])
    own = [index for index, item in enumerate(group["params"]) if item in order]
    position = next(later, own[-1] + 1 if own else len(group["params"]))
    group["params"].insert(position, parameter)
    if "param_names" in group:
        group["param_names"].insert(position, name)
