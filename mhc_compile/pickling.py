"""The one name of this package that a pickled model holds: ``lookup``. It must stay here, under that name.

Whatever a model keeps of ours pickles as a call of a stable function on plain data, so the code may move freely.

    @stable("plan")                      # pickles as lookup("plan")
    def _unpickle(fields): ...
"""

from collections.abc import Callable
from typing import Any, ClassVar

from mhc_compile.errors import MHCError


class StableFunction:
    """A function that pickles by a name of its own. Its arguments are part of the stored format too."""

    by_name: ClassVar[dict[str, "StableFunction"]] = {}

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        self.by_name[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return lookup, (self.name,)


def stable(name: str) -> Callable[[Callable[..., Any]], StableFunction]:
    return lambda function: StableFunction(name, function)


def lookup(name: str) -> StableFunction:
    if name not in StableFunction.by_name:
        raise MHCError("This model was pickled by a newer release. Upgrade mhc-compile.")
    return StableFunction.by_name[name]
