"""A function of ours as a method of one module, which copies and pickles take along."""

import weakref
from typing import Any

from torch import nn

from mhc_compile.errors import MHCError
from mhc_compile.pickling import StableFunction, stable


class Bound:
    """Calls ``function(module, *args, ...)``. The reference is weak, so ``del model`` frees the weights at once."""

    def __init__(self, function: StableFunction, module: nn.Module, *args: Any) -> None:
        self.function, self.module, self.args = function, weakref.ref(module), args

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            raise MHCError("The model was deleted before this call of its method. Keep it in a variable.")
        return self.function(module, *self.args, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, (self.function, self.module(), *self.args)


_new = stable("bound")(Bound)


def adopt(module: nn.Module) -> None:
    """For a shallow copy, whose methods are still those of the original."""
    attributes = vars(module)
    for name, value in attributes.items():
        if type(value) is Bound:
            attributes[name] = Bound(value.function, module, *value.args)


def remove(module: nn.Module, function: StableFunction) -> None:
    attributes = vars(module)
    for name in [name for name, value in attributes.items() if type(value) is Bound and value.function is function]:
        del attributes[name]
