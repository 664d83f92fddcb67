"""Wrapping another library's functions, once that library is imported. We never import one ourselves.

A wrapper names the arguments that it needs, as the library does. ``call`` goes on with all, and may change some:

    def _load_state_dict(call, self, state_dict):
        return call(state_dict=without_entries(state_dict))

If the release is out of range, or lacks one target or argument, none of the library's wrappers runs. Its functions then
refuse whatever has mixers, and pass everything else on.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from mhc_compile.checkpoint import parts
from mhc_compile.checkpoint.files import MARK
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers

Call = Callable[..., Any]


@dataclass
class Library:
    name: str  # of its package
    oldest: str
    below: str
    patches: Mapping[str, Call]  # by "module:function" or "module:Class.method"
    setups: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)  # by module: entries in its registries
    newer: Mapping[str, Call] = field(default_factory=dict)  # patches of features that the oldest release lacks
    missing: str | None = None

    def modules(self, *more: str) -> set[str]:
        return {target.partition(":")[0] for target in (*self.patches, *self.setups, *more)}

    def adapt(self, module: ModuleType) -> None:
        for target, function in {**self.patches, **self.newer, **self.setups}.items():
            name, _, path = target.partition(":")
            try:
                if name == module.__name__ and (path or self.fault is None):
                    self._patch(module, path, function) if path else function(module)
            except (AttributeError, KeyError) as error:
                if target not in self.newer or isinstance(error, KeyError):
                    self.missing = f"lacks {name}.{path} as it is in the tested releases"

    @property
    def fault(self) -> str | None:
        if "_other_release" not in vars(self):  # a package may set its version after it has imported our target
            self._other_release = self._check_release()
        return self._other_release or self.missing

    def _check_release(self) -> str | None:
        package = sys.modules[self.name.partition(".")[0]]
        if not _release(self.oldest) <= _release(getattr(package, "__version__", "0")) < _release(self.below):
            return f"is release {getattr(package, '__version__', '0')}"
        for name in self.modules() - sys.modules.keys():
            path = Path(package.__path__[0], *name.split(".")[1:])
            if not path.is_dir() and not any(path.parent.glob(f"{path.name}.py*")):
                return f"lacks {name}"
        return None

    def _patch(self, module: ModuleType, target: str, wrapper: Call) -> None:
        *path, name = target.split(".")
        owner = functools.reduce(getattr, path, module)
        found = inspect.getattr_static(owner, name)
        original = found.__func__ if isinstance(found, staticmethod | classmethod) else found
        theirs, (_, *ours) = inspect.signature(original).parameters, inspect.signature(wrapper).parameters.values()
        wanted = [item.name for item in ours if item.name in theirs or item.default is item.empty]
        positional = [key for key, item in theirs.items() if item.kind <= item.POSITIONAL_OR_KEYWORD]
        rest = next((key for key, item in theirs.items() if item.kind is item.VAR_KEYWORD), "")
        defaults = {key: item.default for key, item in theirs.items() if item.default is not item.empty}

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            def call(**changes: Any) -> Any:
                first = [changes.pop(key, value) for key, value in zip(positional, args, strict=False)]
                return original(*first, *args[len(first) :], **kwargs | changes)

            given = {**defaults, **dict(zip(positional, args, strict=False)), **kwargs, rest: kwargs}
            if self.fault is None and all(key in given for key in wanted):
                return wrapper(call, *(given.get(item.name, item.default) for item in ours))
            self._refuse_mixers([args, kwargs])
            return self._refuse_mixers(call())

        setattr(owner, name, patched if original is found else type(found)(patched))
        for other in list(sys.modules.values()) if owner is module else ():  # those that have imported it by its name
            # A lazy module would load itself at an ordinary attribute access.
            if issubclass(type(other), ModuleType) and object.__getattribute__(other, "__dict__").get(name) is original:
                setattr(other, name, patched)
        if absent := set(wanted) - theirs.keys():
            raise KeyError(absent)

    def _refuse_mixers(self, value: Any) -> Any:
        if self.fault is not None and _has_mixers(value):
            raise MHCError(
                f"The installed {self.name} {self.fault}, so it would lose the mHC mixers. Install "
                f"{self.name.partition('.')[0]}>={self.oldest},<{self.below}, or use mhc_compile.save and load."
            )
        return value


@contextlib.contextmanager
def shadowed(owner: object, **values: Any) -> Iterator[None]:
    """Inside, this one object has other attributes."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _has_mixers(value: Any) -> bool:
    """Whether a model, a state dict, a config or a list of keys or files has mixers, or the mark of them."""
    if isinstance(value, nn.Module):
        return mixers.has_mixers(value) or _has_mixers(getattr(getattr(value, "config", None), "__dict__", None))
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_mixers, value.items() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and (MARK in value or parts.is_entry(value))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, libraries: dict[str, Library]) -> None:
        self._libraries, self._finding = libraries, set[str]()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._libraries or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._libraries[name].adapt(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install(libraries: Sequence[Library]) -> None:
    """Patch each module now, or when it is imported."""
    by_module = {name: library for library in libraries for name in library.modules(*library.newer)}
    sys.meta_path.insert(0, _AfterImport({name: item for name, item in by_module.items() if name not in sys.modules}))
    for name in [name for name in by_module if sys.modules.get(name) is not None]:
        by_module[name].adapt(sys.modules[name])
