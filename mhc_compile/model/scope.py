"""Modules within a model: their paths, their plans, and whether the options include them."""

import difflib
import fnmatch
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import Plan, plan_of
from mhc_compile.options import Architecture


def path(root: nn.Module, module: nn.Module | None) -> str | None:
    return next((modules.plain_path(name) for name, item in root.named_modules() if item is module), None)


@dataclass(frozen=True)
class OwnStreams:
    """A model has mHC in its own code."""

    parameters: frozenset[str]  # the names of those that its gates are computed with


# The models that have been searched for sites.
searched: weakref.WeakKeyDictionary[nn.Module, OwnStreams | None] = weakref.WeakKeyDictionary()


def own_mixer_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those of the connections that a model has itself: in a ``HyperConnection``, or where a search found one."""
    found = {item for module in model.modules() for item in getattr(module, "mixer_parameters", ())}
    for module in model.modules():
        if (own := searched.get(module)) is not None:
            found |= {item for name, item in module.named_parameters() if modules.plain_path(name) in own.parameters}
    return found


def members(
    model: nn.Module | None, plan: Callable[[nn.Module], Plan | None] = plan_of
) -> list[tuple[nn.Module, Plan]]:
    """The planned modules of a model. A model inside it that has its own root numbers its own chains."""
    found, pending, seen = [], [] if model is None else [model], set()
    while pending:
        module = pending.pop()
        own = plan(module)
        if module not in seen and (module is model or own is None or not own.root):
            seen.add(module)
            found += [(module, own)] if own is not None else []
            pending += reversed(modules.children(module))
    return found


def opener(
    model: nn.Module | None, chain: int, plan: Callable[[nn.Module], Plan | None] = plan_of
) -> tuple[nn.Module, str] | None:
    """The owner and name of a chain's opening mixer, if that lies in the model."""
    for module, own in members(model, plan):
        for number, name in own.openings.items():
            if own.slots[number].chain == chain:
                return module, name
    return None


def is_root(module: nn.Module | None) -> bool:
    return (plan := plan_of(module)) is not None and plan.root


def is_planned(model: nn.Module) -> bool:
    return plan_of(model) is not None or bool(members(model))


def require_matches(architecture: Architecture, root: nn.Module) -> None:
    """A glob that matches nothing is a slip, which would change the model in silence."""
    for option in ("include", "exclude"):
        for glob in set(getattr(architecture, option)) - set(Architecture.include):
            paths = [modules.plain_path(name) for name, _ in root.named_modules() if name]
            if not any(fnmatch.fnmatchcase(name, glob) for name in paths):
                nearest = "".join(f" The nearest is {name!r}." for name in difflib.get_close_matches(glob, paths, 1))
                raise MHCError(
                    f"{option}={glob!r} matches no module of {type(root).__name__}.{nearest} Paths start from the "
                    "module that is called first, or that mhc_compile.prepare is given."
                )


def is_included(architecture: Architecture, root: nn.Module, named: Iterable[nn.Module | None]) -> bool:
    """Whether ``include`` matches one of the modules or one above them, and ``exclude`` none."""
    if (architecture.include, architecture.exclude) == (Architecture.include, Architecture.exclude):
        return True
    parts = [found.split(".") for module in named if (found := path(root, module)) is not None]
    names = {".".join(item[:end]) for item in parts for end in range(1, len(item) + 1)}

    def matches(globs: tuple[str, ...]) -> bool:
        return any(fnmatch.fnmatchcase(name, glob) for name in names for glob in globs)

    return matches(architecture.include) and not matches(architecture.exclude)
