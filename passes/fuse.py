"""Fuse each write with the read that follows it, so the streams cross memory once per site."""

import operator

from torch import fx

from mhc_compile import kernels, ops
from mhc_compile.compat import dynamo
from mhc_compile.passes import regions
from mhc_compile.passes.recompute import BLEND, PATH, set_rule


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


def fold_copies(graph: fx.Graph) -> None:
    """The write that opens a chain needs no gradient for each stream."""
    for step in graph.find_nodes(op="call_function", target=ops.write_read):
        streams = step.args[0]
        source = streams.args[0] if (streams.op, streams.target) == ("call_method", "expand") else streams
        are_copies = source is not streams and source.target == "unsqueeze" and source.args[1:] == (-2,)
        if are_copies and len(streams.users) == 1 and not step.args[BLEND:] and kernels.folds_copies(step.args[PATH]):
            set_rule(step, copies=True)


def fold_relus(graph: fx.Graph) -> None:
    """A ReLU on the trunk, as in a ResNet, goes into the next write. Its streams can then be recomputed."""
    if any(dynamo.sets_grad(node) is not None for node in graph.nodes):
        return
    for step in graph.find_nodes(op="call_function", target=ops.write_read):
        relu = step.args[0]
        is_relu = (relu.op, relu.target) == ("call_method", "relu")
        is_alone = is_relu and len(relu.users) == 1 and regions.of(relu) == regions.of(step)
        if is_alone and not step.args[BLEND:] and kernels.folds_relu(step.args[PATH]):
            step.update_arg(0, relu.args[0])
            graph.erase_node(relu)
            set_rule(step, rectifies=True)
