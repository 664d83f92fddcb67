"""Fuse each write with the read that follows it, so the streams cross memory once per site."""

import operator

import torch
from torch import fx

from mhc_compile import ops  # noqa: F401  (registers torch.ops.mhc)


def fuse(graph: fx.Graph) -> None:
    for read in graph.find_nodes(op="call_function", target=torch.ops.mhc.read.default):
        write = read.args[0]
        if write.target is not torch.ops.mhc.write.default:
            continue
        blend = [value for value in write.args[3:] if value is not None]
        read.target = torch.ops.mhc.write_read.default
        read.args = (*write.args[:3], *read.args[1:4], [], *read.args[4:], *blend)
        for part in list(read.users):
            part.args = (read, part.args[1] + 1)
        # The write's node becomes the fused op's first result, and so keeps its name and its users.
        write.target, write.args = operator.getitem, (read, 0)
        read.append(write)


def drop_autograd(graph: fx.Graph) -> None:
    """Give each fused op that no gradient will reach its leaner form."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.mhc.write_read.default):
        node.target, node.args = torch.ops.mhc.infer.default, (*node.args[:6], *node.args[7:])
