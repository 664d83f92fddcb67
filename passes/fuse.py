"""Fuse each write with the read that follows it, so the streams cross memory once per site."""

import operator

from torch import fx

from mhc_compile import ops


def fuse(graph: fx.Graph) -> None:
    for read in graph.find_nodes(op="call_function", target=ops.read):
        write = read.args[0]
        if write.target is not ops.write:
            continue
        blend = [value for value in write.args[3:] if value is not None]
        read.target = ops.write_read
        read.args = (*write.args[:3], *read.args[1:4], [], *read.args[4:], *blend)
        for part in list(read.users):
            part.args = (read, part.args[1] + 1)
        # The write's node becomes the fused op's first result, and so keeps its name and its users.
        write.target, write.args = operator.getitem, (read, 0)
        read.append(write)
