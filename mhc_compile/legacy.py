"""Models that earlier releases pickled whole. Those pickles name internals, which stand here under their old names.

Each module is upgraded as soon as it has its state, so nothing else in the package knows about them.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from torch import nn

from mhc_compile.adapters import owners, switches
from mhc_compile.compat import modules
from mhc_compile.definition import Rule
from mhc_compile.model import attach, encoding, wrappers
from mhc_compile.model.plan import COVERED, FORMAT_KEY, HANDLE, PLAN_KEY, WRAPPED, Plan, Slot
from mhc_compile.model.wrappers import Handle, Wrapped
from mhc_compile.optim import optimizers
from mhc_compile.options import Architecture

_NEW_RULE: Any = Rule.__new__
_INNER = "_mhc_inner"  # release 0.1.0: for each wrapped method, the instance attribute that it replaced
_upgraded: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # their adapters may not have claimed their mixers yet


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
    handle = vars(module).get(HANDLE) or Handle(module)
    return handle.call(handle, name, inner, *args, **kwargs)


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
        _upgrade_attributes(item)
    wrappers.wrap(module)


def _upgrade_attributes(module: nn.Module) -> None:
    attributes = vars(module)
    if COVERED in attributes:
        attributes[COVERED] = True
    if attributes.get(FORMAT_KEY, encoding.FORMAT) != encoding.FORMAT:
        attributes[FORMAT_KEY] = encoding.FORMAT
        modules.remove_hooks(module, _Dropped)
        _upgraded.add(module)
        if attributes[PLAN_KEY].root:
            optimizers.watch(module)


def _upgrade_plan(plan: Plan, state: dict[str, Any]) -> None:
    """Only an old pickle sets a plan's state. Building the records anew drops what they had cached."""
    architecture = Architecture(*(getattr(state["architecture"], item.name) for item in fields(Architecture)))
    vars(plan).update(
        {item.name: state.get(item.name, item.default) for item in fields(Plan)}, architecture=architecture
    )
    _upgrade_modules()


@functools.cache
def _upgrade_modules() -> None:
    """A pickle may call nothing of ours once a module has its state. So from the first old one on, torch does."""
    set_state = nn.Module.__setstate__

    def set_and_upgrade(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        _upgrade_attributes(module)
        if _INNER in vars(module) and WRAPPED not in vars(module):
            _upgrade(module)
        if switches.has_adapters(module) and owners.of(base := switches.base_of(module)):
            switches.wrap(module)
            if owners.OWNER not in vars(base) and not _upgraded.isdisjoint(base.modules()):
                switches.claim(module)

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
        _upgrade_modules()
    return _NAMES[path][name]


def _new_rule(cls: type[Rule], *given: Any, **named: Any) -> Rule:
    """Format 2's had a number as its fifth field. Only the first four ever differed in a model's own."""
    return _NEW_RULE(cls, *(given[:4] if given[4:] and type(given[4]) is not bool else given), **named)


def install() -> None:
    Rule.__new__ = _new_rule  # type: ignore[assignment, method-assign]
    Plan.__setstate__ = _upgrade_plan  # type: ignore[attr-defined]
    for path in _NAMES:
        name = f"mhc_compile.{path}"
        vars(sys.modules.setdefault(name, types.ModuleType(name)))["__getattr__"] = functools.partial(_lookup, path)
