"""Wrapping another library's functions, once that library is imported. We never import one ourselves."""

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Original = Callable[..., Any]


def patch(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make a class's method or a module's function call ``wrapper(original, ...)``, if this release has it."""
    if (found := vars(owner).get(name)) is None:
        return
    original = found.__func__ if isinstance(found, staticmethod | classmethod) else found

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patched if original is found else type(found)(patched))


def patch_everywhere(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Also in the modules that have imported the function by its name, such as the user's script."""
    if (original := vars(module).get(name)) is None:
        return
    patch(module, name, wrapper)
    for other in list(sys.modules.values()):
        # A lazy module would load itself at an ordinary attribute access.
        if issubclass(type(other), ModuleType) and object.__getattribute__(other, "__dict__").get(name) is original:
            setattr(other, name, vars(module)[name])


def bind(original: Original, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """A call's arguments by name, with the defaults."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, adapters: dict[str, Callable[[Any], None]]) -> None:
        self._adapters, self._finding = adapters, set[str]()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._adapters or name in self._finding:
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
                self._adapters[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def after_import(adapters: dict[str, Callable[[Any], None]]) -> None:
    """Call each function with its module, now or when that is imported."""
    sys.meta_path.insert(0, _AfterImport({name: adapt for name, adapt in adapters.items() if name not in sys.modules}))
    for name in [name for name in adapters if sys.modules.get(name) is not None]:
        adapters[name](sys.modules[name])
