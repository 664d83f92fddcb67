"""The graph breaks that end no graph. For one in a loop or try block, Dynamo runs the whole frame in Python."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from mhc_compile.backend.captured import Captured
from mhc_compile.compat import dynamo

# Dynamo never traces such a frame again, so its causes are kept for later reports on the same class or code.
_known: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def outside_graphs(model: Any, graphs: Sequence[Captured], heard: Sequence[str]) -> list[str]:
    """The causes that Dynamo gave, or failing those, the places where Python called one graph after another."""
    places = {graph.graph_break.partition(": ")[0] for graph in graphs if graph.graph_break}
    causes = [cause for cause in dict.fromkeys(heard) if cause.partition(": ")[0] not in places]
    alone = [after for before, after in itertools.pairwise(graphs) if not before.graph_break and not after.resumes]
    key = getattr(model, "__code__", type(model))
    if causes:
        _known[key] = causes
    elif alone or not graphs:
        causes = _known.get(key) or [
            f"{graph.code.co_filename}:{graph.code.co_firstlineno}: {dynamo.plain_name(graph.code.co_name)} is "
            "captured alone, as after a break in a loop around it. TORCH_LOGS=graph_breaks shows the cause"
            for graph in alone
        ]
    return causes
