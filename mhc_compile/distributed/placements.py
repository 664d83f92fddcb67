"""How a site's trunk is spread over devices, as its graph shows it.

A connection treats each token alone and all of its channels together. So on each mesh axis the trunk may be
replicated or sharded over tokens, and over the sharded axes a mixer's gradient is a partial sum.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import fx

from mhc_compile.compat import tensors
from mhc_compile.compat.distributed import is_dtensor
from mhc_compile.errors import MHCError
from mhc_compile.passes import nodes, trunk
from mhc_compile.passes.detect import Candidate
from mhc_compile.passes.facts import Facts
from mhc_compile.passes.readings import Reading

Groups = tuple[Any, ...]  # the process groups among which a trunk's tokens are divided

_COLLECTIVE = re.compile(r".*(all_reduce|all_to_all|broadcast|permute_tensor|wait_tensor).*")


def refuse(site: Reading, cause: str) -> NoReturn:
    raise MHCError(
        f"The mHC site at {nodes.line(site.add)} cannot run: {cause}. The trunk must be replicated or sharded over "
        "tokens, as RowwiseParallel leaves it with output_layouts=Replicate() or Shard(1)."
    )


def of_dtensor(site: Reading, axis: int, early: Candidate | None = None) -> Groups:
    """The groups of a DTensor trunk, at the add, or where a chain that opens early leaves it."""
    node = early.forked if early else site.add
    if early:
        axis = next(start for start, end in trunk.axis_map(node, early.steps[early.fork :]).items() if end == axis)
    example = nodes.example(node)
    if not is_dtensor(example):
        refuse(site, "its skip is a plain tensor, and its sum a DTensor")
    for placement in example.placements:
        dim = getattr(placement, "dim", None)
        if dim == example.ndim + axis:
            refuse(site, f"its trunk is sharded over channels, with placements {example.placements}")
        if dim is None and not placement.is_replicate():
            refuse(site, f"its trunk has the placements {example.placements}")
    return tuple(group for group, placement in _axes(example) if not placement.is_replicate())


def of_plain_tensor(facts: Facts, site: Reading) -> Groups | None:
    """The groups of a trunk that is each rank's local tensor. None if the branch does not show them.

    A plain tensor does not know that it is a shard. The branch does, where it wraps the trunk in a DTensor,
    and where it unwraps its result.
    """
    if "groups" not in site.add.meta:
        site.add.meta["groups"] = _shown(facts, site)
    return site.add.meta["groups"]


def _shown(facts: Facts, site: Reading) -> Groups | None:
    sharded: dict[Any, bool] = {}
    seen = False
    for example, gathered in _borders(facts, site):
        seen = True
        for group, placement in _axes(example):
            if placement.is_partial() and not gathered:
                refuse(site, f"its trunk holds the local part of a DTensor with placements {example.placements}")
            is_shard = not gathered and not placement.is_replicate()
            if sharded.setdefault(group, is_shard) != is_shard:
                refuse(site, "its branch takes the trunk both as replicated and as sharded")
    return tuple(group for group, is_shard in sharded.items() if is_shard) if seen else None


def _axes(example: Any) -> Iterator[tuple[Any, Any]]:
    mesh = example.device_mesh
    return ((mesh.get_group(dim), item) for dim, item in enumerate(example.placements) if mesh.size(dim) > 1)


def _elements(example: Any) -> int:
    """Those on this rank, leaving out sizes that depend on data."""
    return math.prod(tensors.hint(size) or 1 for size in tensors.local(example).shape)


def _borders(facts: Facts, site: Reading) -> Iterator[tuple[Any, bool]]:
    """The DTensors next to the trunk at either end of the branch, and whether each was gathered to get there."""
    branch, elements = set(site.branch), _elements(nodes.example(site.add))

    def like_trunk(node: fx.Node) -> bool:
        return nodes.is_float(node) and node not in facts.static and _elements(nodes.example(node)) == elements

    ends = [item for term in site.split.others for item in term.tensors]
    readers = [node for node in site.branch if not set(site.trunk).isdisjoint(facts.inputs[node])]
    for start, forwards in ((readers, True), (ends, False)):
        pending = list(start)
        for node in pending:
            if node not in branch or not (like_trunk(node) or nodes.holds_tensors(node)):
                continue
            if is_dtensor(nodes.example(node)):
                yield nodes.example(node), False
            elif nodes.name(node) == "full_tensor":
                yield nodes.example(node.all_input_nodes[0]), True
            elif node not in facts.layers and not _COLLECTIVE.fullmatch(nodes.name(node)):
                # The recorder guesses what an unwrapping came from, and may name values from before the DTensor too.
                unwrapped = [
                    item for item in node.all_input_nodes if item in branch and is_dtensor(nodes.example(item))
                ]
                following = node.users if forwards else unwrapped or node.all_input_nodes
                pending += [item for item in following if item not in pending]
