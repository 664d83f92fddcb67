"""Optimizer states that load whether the mixers joined the optimizer, were grouped by the script, or did not exist.

Torch matches a saved state to parameters by position. So a state also names its mixers, and loading puts each where
it was. An optimizer that is built after the mixers never passes through our hands, and torch has no global hook for
states, so both methods are wrapped once a model has mixers.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mhc_compile.compat import heap
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import plan_of
from mhc_compile.optim import first_steps, registry
from mhc_compile.optim.groups import Group, held, keeps_own_list
from mhc_compile.optim.registry import mixers_beside

KEY = "mhc_mixers"  # beside "state" and "param_groups": each mixer's index there, by name
ELSEWHERE = -1  # the index of a mixer that another optimizer holds


def start_state(optimizer: Optimizer, parameter: Tensor) -> None:
    """Torch's optimizers make a parameter's state at its first step, but for Adagrad in older releases."""
    if isinstance(optimizer, torch.optim.Adagrad):
        settings = {key: optimizer.defaults[key] for key in ("initial_accumulator_value", "fused")}
        optimizer.state.update(torch.optim.Adagrad([parameter], **settings).state)


@functools.cache
def install() -> None:
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        state = save(self, *args, **kwargs)
        if (names := mixers_beside(self)) and "param_groups" in state:
            state[KEY] = _indices(self, state, names)
        return state

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if state_dict.get(KEY) and not mixers_beside(self):  # a model that was copied or unpickled with its mixers
            own = held(self)
            planned = list(filter(plan_of, heap.instances(nn.Module)))
            registry.note(with_mixers=[item for item in planned if not own.isdisjoint(item.parameters())])
        names = mixers_beside(self)
        if not (names or state_dict.get(KEY)) or (layout := _layout(self, state_dict, names)) is None:
            return load(self, state_dict, *args, **kwargs)
        before = list(self.param_groups), [(group, dict(group), list(group["params"])) for group in self.param_groups]
        try:
            result = load(self, _arrange(self, state_dict, layout, names), *args, **kwargs)
        except BaseException:
            self.param_groups[:] = before[0]
            for group, settings, members in before[1]:
                group.update(settings)
                group["params"][:] = members
            raise
        for item in (held(self) & names.keys()) - self.state.keys():
            start_state(self, item)
        registry.note(self)
        first_steps.watch()  # a mixer may have left for an optimizer that is never loaded
        return result

    Optimizer.state_dict, Optimizer.load_state_dict = state_dict, load_state_dict  # type: ignore[method-assign]


def _indices(optimizer: Optimizer, state: Mapping[str, Any], names: Mapping[Tensor, str]) -> dict[str, list[int]]:
    """A name has several indices if several models in the optimizer use it."""
    indices: dict[str, list[int]] = {}
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        for item, index in zip(group["params"], saved["params"], strict=False):
            if item in names:
                indices.setdefault(names[item], []).append(index)
    for item in (held(*registry.optimizers) & names.keys()) - held(optimizer):
        indices.setdefault(names[item], []).append(ELSEWHERE)
    return indices


def _match(optimizer: Optimizer, indices: Mapping[str, list[int]], names: Mapping[Tensor, str]) -> dict[Tensor, int]:
    """Each saved mixer's parameter. A wrapper around the model may have put a prefix on either name."""
    own = [item for group in optimizer.param_groups for item in group["params"] if item in names]
    free = {item: f".{names[item]}" for item in (*own, *names)}
    matched = {}
    for name, index in ((f".{name}", index) for name, found in indices.items() for index in found):
        like = [item for item, other in free.items() if other == name]
        like = like or [item for item, other in free.items() if other.endswith(name) or name.endswith(other)]
        if like:
            matched[like[0]] = index
            del free[like[0]]
        elif index != ELSEWHERE:
            raise MHCError(
                f"The optimizer's state has the mHC mixer {name[1:]}, which the model lacks. Load the model's "
                "checkpoint before the optimizer's."
            )
    return matched


# A group as it will be: the optimizer's own if it has one, the saved one, and each parameter with its saved index.
_Arranged = tuple[Group | None, Group, list[tuple[Tensor, Any]]]


def _layout(optimizer: Optimizer, state: Mapping[str, Any], names: Mapping[Tensor, str]) -> list[_Arranged] | None:
    """The groups that fit the state. None if the optimizer's are right already, or differ in more than mixers."""
    ours, saved = optimizer.param_groups, state.get("param_groups", ())
    if KEY not in state and [len(group["params"]) for group in ours] == [len(group["params"]) for group in saved]:
        return None
    matched = _match(optimizer, state.get(KEY, {}), names)
    at, unused = {index: item for item, index in matched.items()}, itertools.count(ELSEWHERE - 1, -1)

    def base(group: Group) -> list[Tensor]:
        return [item for item in group["params"] if item not in names]

    def newer(group: Group) -> list[tuple[Tensor, Any]]:
        """Mixers that the state does not know stay in their group, and start afresh."""
        return [(item, next(unused)) for item in group["params"] if item in names and item not in matched]

    # Groups of mixers alone may exist on one side only. The others must pair off.
    full, bare = [group for group in ours if base(group)], [group for group in ours if not base(group)]
    layout: list[_Arranged] = []
    for theirs in saved:
        count = sum(index not in at for index in theirs["params"])
        pool = full if count else bare
        group = pool.pop(0) if pool else None
        rest = base(group) if group else []
        if len(rest) != count:
            return None
        members = [(at[index] if index in at else rest.pop(0), index) for index in theirs["params"]]
        if group is not None:
            for member in newer(group):
                position = next(index for index, item in enumerate(group["params"]) if item is member[0])
                members.insert(position, member)
        layout.append((group, theirs, members))
    if full:
        return None
    for position, group in enumerate(ours):
        if any(group is other for other in bare) and newer(group):
            layout.insert(position, (group, group, newer(group)))
    moved = [[id(item) for item, _ in members] for *_, members in layout] != [
        [id(item) for item in group["params"]] for group in ours
    ]
    if moved and keeps_own_list(optimizer):
        raise MHCError(
            f"The state has the mHC mixers in other groups than this {type(optimizer).__name__}, which keeps its own "
            "list of the parameters. Build it as in the run that saved the state."
        )
    return layout


def _arrange(
    optimizer: Optimizer, state: Mapping[str, Any], layout: list[_Arranged], names: Mapping[Tensor, str]
) -> dict[str, Any]:
    """Give the optimizer the groups of the layout. Returns the state with an index for each of their parameters."""
    labels = {
        item: label
        for group in optimizer.param_groups
        for item, label in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    ours, saved = [], []
    for group, theirs, members in layout:
        group = group or {"params": []}
        group["params"][:] = [item for item, _ in members]
        entry = {**theirs, "params": [index for _, index in members]}
        if "param_names" in group or "param_names" in theirs:
            stored = dict(zip(theirs["params"], theirs.get("param_names", ()), strict=False))
            entry["param_names"] = [stored.get(index) or labels.get(item) or names[item] for item, index in members]
        ours.append(group)
        saved.append(entry)
    optimizer.param_groups[:] = ours
    return {**state, "param_groups": saved}
