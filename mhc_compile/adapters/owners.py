"""Which adapter a model's mixers belong to. One owner's are attached, and the others' are parked.

``base`` is always the model that the adapters were put in.
"""

from collections.abc import Collection
from dataclasses import replace

from torch import Tensor, nn

from mhc_compile.adapters import parking
from mhc_compile.compat.distributed import holds_dtensors
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, mixers, wrappers
from mhc_compile.model.plan import PLAN_KEY, plan_of
from mhc_compile.optim import optimizers, registry

OWNER = "_mhc_owner"  # on a model with adapters: the one whose mixers are attached
BASE = ""  # the owner of the mixers that a model had before its adapters
UNLOADED = "_mhc_unloaded"  # and its adapters that were added beside mixers, and that no file has filled


def current(base: nn.Module) -> str | None:
    return vars(base).get(OWNER, BASE) if mixers.has_mixers(base) else None


def of(base: nn.Module) -> set[str]:
    return parking.owners(base) | (set() if (owner := current(base)) is None else {owner})


def chosen(base: nn.Module, names: Collection[str]) -> str | None:
    """Whose mixers run with these adapters."""
    known = of(base)
    if len(found := known.intersection(names)) > 1:
        raise MHCError(
            f"The adapters {', '.join(sorted(found))} each have their own mHC mixers, and a model can run only one "
            "set. Use one of them at a time."
        )
    return next(iter(found), BASE if BASE in known else None)


def follow(base: nn.Module, active: Collection[str], enabled: bool) -> None:
    """Run the mixers that these adapters call for."""
    owner = chosen(base, active)
    switch(base, BASE if not enabled and BASE in of(base) else owner)
    _set_active(base, enabled or not current(base))


def keep_only(base: nn.Module, names: Collection[str], merged: Collection[str]) -> None:
    """Drop the mixers of adapters that are gone. Those of one that was merged stay, as the base model's."""
    gone = of(base) - {BASE, *names}
    if heir := chosen(base, gone.intersection(merged)):
        switch(base, heir)
        vars(base)[OWNER], gone = BASE, {*gone, BASE}
        attach.make_root(base)  # it will be used without PEFT's wrapper, which may have been the root
        for module in set(_scope(base).modules()).difference(base.modules()):
            attach.clear(module)
        _wrap(base)
    elif current(base) in gone:
        switch(base, None)
    if removed := [parameter for owner in gone for parameter in parking.discard(_scope(base), owner)]:
        optimizers.leave(removed, optimizers.live())


def complete_copies(base: nn.Module, names: Collection[str]) -> None:
    """An adapter that was added, and then given the very weights of another, is its copy. It gets its mixers too."""
    for name in vars(base).get(UNLOADED, frozenset()).intersection(names) - of(base):
        if source := next((other for other in sorted(of(base) - {BASE}) if _is_copy(base, name, other)), None):
            switch(base, None)
            parking.duplicate(_scope(base), source, name)


def _is_copy(base: nn.Module, name: str, source: str) -> bool:
    def weights(adapter: str) -> dict[str, Tensor]:
        named = ((f"{key}.", item) for key, item in base.named_parameters())
        return {key.replace(f".{adapter}.", "."): item for key, item in named if f".{adapter}." in key}

    ours, theirs = weights(name), weights(source)
    comparable = bool(ours) and ours.keys() == theirs.keys() and not holds_dtensors(base)
    return comparable and all(not item.is_meta and item.equal(theirs[key].to(item)) for key, item in ours.items())


def switch(base: nn.Module, owner: str | None) -> None:
    """Attach an owner's mixers, or none if it has none."""
    previous = current(base)
    if owner == previous:
        return
    if (previous is not None or owner in of(base)) and holds_dtensors(base):
        raise MHCError("A sharded model cannot change to another adapter's mHC mixers. Choose the adapter first.")
    scope = _scope(base)
    if previous is not None:
        _set_active(base, True)
        for _, parameter in mixers.named_parameters(base) if previous != BASE else ():
            parameter.requires_grad_(False)
        parking.park(scope, previous)
        wrappers.unwrap(scope)
        optimizers.watch(scope)
    if owner is not None and owner in parking.owners(base):
        parking.unpark(scope, owner)
        vars(base)[OWNER] = owner
        if not any(plan.root for plan in mixers.plans(_outermost(base)).values()):  # a copy of the base model alone
            attach.make_root(base)
        _wrap(base)
        attach.cover(scope if plan_of(scope) else base)


def _outermost(base: nn.Module) -> nn.Module:
    """The largest model that was prepared around the base model, such as PEFT's wrapper, or else that one."""
    around = [base, *(model for model in registry.models() if base in model.modules())]
    return max(around, key=lambda model: len(list(model.modules())))


def _scope(base: nn.Module) -> nn.Module:
    """The plans that wait with an owner's mixers include the root's, unless other mixers lie under that too.

    A switch there and back must leave the root where it was: a backward pass may still recompute the forward before it.
    """
    outer, inside = _outermost(base), set(base.parameters())
    return (
        base
        if any(
            name.rpartition(".")[2].startswith("mhc") and item not in inside for name, item in outer.named_parameters()
        )
        else outer
    )


def _wrap(base: nn.Module) -> None:
    wrappers.wrap(outer := _outermost(base))
    for model in (base, outer):
        optimizers.watch(model)


def _set_active(base: nn.Module, active: bool) -> None:
    for module, plan in mixers.plans(base).items():
        if plan.active != active:
            vars(module)[PLAN_KEY] = replace(plan, active=active)
