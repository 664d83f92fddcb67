"""Live objects by their class, without disturbing other threads.

While a list from ``gc.get_objects()`` exists, a thread that is building a tuple fails with a ``SystemError``. So that
list is made, filtered and dropped within one call into C, during which no other thread runs.
"""

import functools
import gc
import itertools
from collections.abc import Callable
from typing import Any


def of_types(is_wanted: Callable[[type], bool]) -> list[Any]:
    """``is_wanted`` must be a function of C, such as a set's ``__contains__``."""
    everything, found = list[Any](), list[Any]()
    fill = map(everything.extend, itertools.starmap(gc.get_objects, [()]))
    select = map(found.extend, [itertools.compress(everything, map(is_wanted, map(type, everything)))])
    list(itertools.chain(fill, select, itertools.starmap(everything.clear, [()])))
    others = [item for item in found if item is not found]
    found.clear()  # it may hold itself
    return others


def instances(cls: type) -> list[Any]:
    return of_types(functools.partial(type.__subclasscheck__, cls))
