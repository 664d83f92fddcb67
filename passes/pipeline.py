"""The passes that follow detection, in order."""

from collections.abc import Callable, Sequence

from torch import fx

from mhc_compile.passes.check_kernels import check_kernels
from mhc_compile.passes.detect import Detection
from mhc_compile.passes.fuse import fold_copies, fold_relus, fuse
from mhc_compile.passes.layout import Layout
from mhc_compile.passes.lower import lower
from mhc_compile.passes.norms import fold_norms
from mhc_compile.passes.recompute import Block, schedule_recompute
from mhc_compile.passes.rewrite import rewrite


def run(
    found: Detection,
    layout: Layout,
    names: Sequence[str],
    with_backward: bool,
    observe: Callable[[str, fx.Graph], None] = lambda stage, graph: None,
) -> tuple[fx.Graph, list[Block]]:
    """The finished flat graph and its recompute plan. ``observe`` sees the graph after each pass."""
    graph = rewrite(found, layout, names) if layout.spelled is None else lower(found, layout.spelled)
    observe("rewrite", graph)
    fuse(graph)
    fold_norms(graph)
    fold_copies(graph)
    fold_relus(graph)
    observe("fuse", graph)
    blocks = schedule_recompute(graph) if with_backward else []
    check_kernels(graph, layout)
    observe("recompute", graph)
    return graph, blocks
