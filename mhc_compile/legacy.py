"""Models that earlier releases pickled whole. Those pickles name internals, which stand here under their old names.

Each module is upgraded as soon as it has its state, so nothing else in the package knows about them.
"""

import functools
import sys
import types
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from torch import nn

from mhc_compile import entry
from mhc_compile.compat import modules
from mhc_compile.definition import Rule
from mhc_compile.model import attach, encoding, wrappers
from mhc_compile.model.plan import COVERED, FORMAT_KEY, HANDLE, PLAN_KEY, WRAPPED, Plan, Slot
from mhc_compile.model.wrappers import Handle, Wrapped
from mhc_compile.options import Architecture

_INNER = "_mhc_inner"  # release 0.1.0: for each wrapped method, the instance attribute that it replaced


class _Dropped:
    """Stands for a cache or a function that the upgrade discards."""

    def __new__(cls, *args: Any) -> "_Dropped":
        return super().__new__(cls)


class _Slot1:
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **encoding.IMPLIED[1])
        self.__class__ = Slot  # type: ignore[assignment]


def _wrapper(module: nn.Module, name: str, inner: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """It is only called where another library's wrapper lies around it."""
    return entry.call(vars(module).get(HANDLE) or Handle(module), name, inner, *args, **kwargs)


def _guard(module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _wrapper(module, name, vars(module)[_INNER][name], *args, **kwargs)


def _upgrade(module: nn.Module) -> None:
    attributes, hidden = vars(module), []
    old = attributes.pop(WRAPPED, None)
    for name in attributes.get(_INNER) or getattr(old, "methods", ()):
        method = attributes.get(name)
        if getattr(method, "func", None) not in (_wrapper, _guard):
            hidden.append(name)
        elif (inner := attributes[_INNER][name] if old is None else method.args[2]) is None:  # type: ignore[union-attr]
            del attributes[name]
        else:
            attributes[name] = inner
    for name in ("__reduce_ex__", modules.REPLICATE, *([] if hidden else [_INNER])):
        attributes.pop(name, None)
    is_branch = getattr(old, "is_branch", False)
    attributes[WRAPPED] = Wrapped(tuple(hidden), is_branch=is_branch, recorded=is_branch)
    if is_branch:
        wrappers.wrap_method(module, "forward")
    for item in module.modules():
        _upgrade_plan(item)
    wrappers.wrap(module)


def _upgrade_plan(module: nn.Module) -> None:
    """Building the records anew drops what they had cached."""
    attributes = vars(module)
    if COVERED in attributes:
        attributes[COVERED] = True
    if (plan := attributes.get(PLAN_KEY)) is not None and attributes[FORMAT_KEY] != encoding.FORMAT:
        architecture = Architecture(
            **{item.name: getattr(plan.architecture, item.name) for item in fields(Architecture)}
        )
        upgraded = Plan(architecture, plan.slots, plan.methods, plan.root, plan.tuning, plan.sealed, plan.active)
        attributes.update({PLAN_KEY: upgraded, FORMAT_KEY: encoding.FORMAT})
        modules.remove_hooks(module, _Dropped)


@functools.cache
def _upgrade_modules_of_0_1_0() -> None:
    """Those pickles call nothing of ours once a module has its state. So from the first of them on, torch does."""
    set_state = nn.Module.__setstate__

    def set_and_upgrade(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        if _INNER in vars(module) and WRAPPED not in vars(module):
            _upgrade(module)
        elif vars(module).get(FORMAT_KEY) == 1:
            _upgrade_plan(module)

    nn.Module.__setstate__ = set_and_upgrade  # type: ignore[assignment, method-assign]
    Rule.__setstate__ = lambda rule, state: None  # type: ignore[attr-defined]  # it was a dataclass, and only a cache


_NAMES: dict[str, dict[str, Any]] = {
    # Release 0.1.0, which stored format 1
    "plan": {"Plan": Plan, "Slot": _Slot1},
    "runtime.attach": {"_store_plan": attach.store_plan, "_check_plans": _Dropped, "keep_unfused": attach.keep_unfused},
    "runtime.guards": {"guard": _guard, "_refuse_replica": _Dropped},
    # The release that stored format 2
    "wrappers": {
        "wrapper": _wrapper,
        "_rebuild": functools.partial(wrappers.rebuild, finish=_upgrade),
        "_reduce": _Dropped,
        "_refuse_replica": _Dropped,
    },
    "eager.early": {"Survey": _Dropped, "Reader": _Dropped},
    "model.plan": {"Wrapped": _Dropped},
    "model.attach": {"_store_plan": attach.store_plan},
}


def _lookup(path: str, name: str) -> Any:
    if name not in _NAMES[path]:
        raise AttributeError(f"module 'mhc_compile.{path}' has no attribute {name!r}")
    if path in ("plan", "runtime.attach"):
        _upgrade_modules_of_0_1_0()
    return _NAMES[path][name]


def install() -> None:
    for path in _NAMES:
        name = f"mhc_compile.{path}"
        vars(sys.modules.setdefault(name, types.ModuleType(name)))["__getattr__"] = functools.partial(_lookup, path)
