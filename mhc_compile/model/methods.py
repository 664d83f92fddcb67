"""Which methods of a module may run its sites, as far as their code tells."""

import dis
import functools
import inspect
from collections.abc import Collection, Iterator
from types import CodeType

from torch import nn

from mhc_compile.model.plan import plan_of

_OF_EVERY_MODULE = {getattr(item, "__code__", None) for item in vars(nn.Module).values()}


def running_sites(module: nn.Module, children: Collection[str]) -> list[str]:
    """The methods besides ``forward`` that hold planned adds, spell them again, or use one of these children.

    A ``decode`` beside ``forward`` adds and names a branch. An ``encode`` names the list of blocks, or calls a method
    that does.
    """
    plan, codes = plan_of(module), dict(_own_methods(type(module)))
    names = {name: set(_names(code)) for name, code in codes.items()}
    branches = {path.partition(".")[0] for path in plan.branches} if plan else set()
    found = list(plan.methods) if plan and plan.holds_adds else []
    found += [name for name, code in codes.items() if not branches.isdisjoint(names[name]) and adds(code)]
    found += [name for name in codes if not names[name].isdisjoint(children)]
    for callee in found:
        found += [name for name in codes if callee in names[name] and name not in found]
    return list(dict.fromkeys(found))


def named_by(owner: nn.Module, branch: nn.Module) -> list[str]:
    """The branch's methods besides ``forward`` that its owner's code may call, as a decoder does a ``step``."""
    return _named_by(*map(type, (owner, branch)))


@functools.lru_cache(maxsize=1024)
def _named_by(owner: type, branch: type) -> list[str]:
    functions = [item for base in owner.__mro__ for item in vars(base).values() if inspect.isfunction(item)]
    codes = {getattr(inspect.unwrap(item), "__code__", item.__code__) for item in functions}
    named = {name for code in codes - _OF_EVERY_MODULE for name in _names(code)}
    return [name for name, code in _own_methods(branch) if name in named and code not in codes]


def _own_methods(cls: type) -> Iterator[tuple[str, CodeType]]:
    """Those of the classes that have a ``forward``. Mixins and base classes hold saving, generation and the like."""
    for base in reversed(cls.__mro__):
        if getattr(base, "forward", nn.Module.forward) is not nn.Module.forward and base is not nn.Sequential:
            for name in vars(base):
                method = inspect.getattr_static(cls, name)
                if inspect.isfunction(method) and name != "forward" and not name.startswith("__"):
                    yield name, getattr(inspect.unwrap(method), "__code__", method.__code__)


def _names(code: CodeType) -> Iterator[str]:
    """The attributes and globals that code names, its lambdas and comprehensions included."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def adds(code: CodeType, offsets: range | None = None) -> bool:
    among = (item for item in dis.get_instructions(code) if offsets is None or item.offset in offsets)
    spelled = ((item.opname, item.argrepr) for item in among)
    return any(opname.endswith("_ADD") or argument in ("+", "+=", "add", "add_") for opname, argument in spelled)
