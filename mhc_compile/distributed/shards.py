"""The ops' sharding rule, as a pass: on a DTensor trunk, each rank runs them on its own tokens.

Streams, branch, gates and results all take the placements that the site's sum had, so the ops communicate
nothing. Mixers enter the graph as plain tensors, and between graphs the streams and gates are local tensors.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mhc_compile.compat import tensors
from mhc_compile.compat.distributed import is_dtensor
from mhc_compile.passes import nodes, regions
from mhc_compile.passes.detect import Detection
from mhc_compile.passes.layout import Layout
from mhc_compile.passes.recompute import REPLAY


def _token_placements(trunk: Any, axis: int) -> tuple[Any, ...]:
    """The trunk's placements, for a tensor that has its token axes first."""
    result = []
    for placement in trunk.placements:
        if getattr(placement, "dim", -1) > trunk.ndim + axis:
            placement = type(placement)(placement.dim - 1, **_split_factor(placement))
        result.append(placement)
    return tuple(result)


def _split_factor(placement: Any) -> dict[str, int]:
    return {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}


def _placing(placements: tuple[Any, ...]) -> Callable[[Any], Any]:
    def place(value: Any) -> Any:
        return value if value.placements == placements else value.redistribute(placements=placements)

    return place


def to_shard(value: Any) -> Tensor:
    return value.to_local()


def local(value: Tensor) -> Tensor:
    return to_shard(value) if is_dtensor(value) else value


def shard_like(trunk: Any, axis: int, *values: Tensor) -> Sequence[Tensor]:
    """This rank's part of tensors that have the token axes of ``trunk`` first."""
    if type(trunk) is not Tensor and is_dtensor(trunk):
        values = tuple(to_shard(_placing(_token_placements(trunk, axis))(value)) for value in values)
    return [value if type(value) is Tensor else tensors.arrived(value) for value in values]


def from_shard(shard: Tensor, like: Any, axis: int, others: tuple[int, ...]) -> Any:
    """A contiguous shard as a DTensor with the tokens of ``like``: all its axes but ``axis`` and ``others``."""
    from torch.distributed.tensor import DTensor

    tokens = [size for dim, size in enumerate(like.shape) if dim - like.ndim not in (axis, *others)]
    shape, strides = [*tokens, *shard.shape[len(tokens) :]], [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    placements = _token_placements(like, axis)
    return DTensor.from_local(shard, like.device_mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def run_on_shards(graph: fx.Graph, found: Detection, layout: Layout) -> None:
    """Wrap the ops of a finished flat graph wherever their trunk is a DTensor."""
    _Sharder(graph).run(found, layout)


class _Sharder:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.shards: dict[tuple[fx.Node, object], tuple[fx.Node, fx.Node]] = {}

    def run(self, found: Detection, layout: Layout) -> None:
        inputs = self.graph.find_nodes(op="placeholder")
        for arrival, pair in zip(layout.arrivals, layout.split_inputs(inputs)[2], strict=True):
            trunk = inputs[arrival.input]
            if is_dtensor(nodes.example(trunk)):
                for shard in pair:
                    self._wrap(shard, inputs[-1], trunk, arrival.axis)
        for node in list(self.graph.nodes):
            if "mhc_site" in node.meta and is_dtensor(node.meta["mhc_site"][1]):
                self._localise(node)
        output = self.graph.output_node()
        own, pairs = layout.split_outputs(regions.outputs(self.graph))
        results = list(own)
        for departure, pair in zip(layout.departures, pairs, strict=True):
            spread = is_dtensor(nodes.example(regions.outputs(found.graph)[departure.output]))
            results += [self._call(output, to_shard, item) for item in pair] if spread else pair
        output.args = (tuple(results),)

    def _call(self, user: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
        with self.graph.inserting_before(user):
            node = self.graph.call_function(function, args)
        node.meta["regions"] = regions.of(user)
        return node

    def _wrap(self, shard: fx.Node, after: fx.Node, like: fx.Node, axis: int, *others: int) -> None:
        """Give a shard's users the DTensor."""
        with self.graph.inserting_after(after):
            whole = self.graph.call_function(from_shard, (shard, like, axis, others))
        shard.replace_all_uses_with(whole, lambda user: user is not whole)
        whole.meta = copy.copy(shard.meta)
        shard.meta.pop("example_value", None)

    def _localise(self, op: fx.Node) -> None:
        connection, example = op.meta["mhc_site"]
        args: list[Any] = list(op.args)
        if op.target is torch.ops.mhc.read.default:  # an early opening's read stays where the trunk is
            placing = _placing(_token_placements(example, connection.axis))
            streams = args[0] if connection.early else self._call(op, placing, args[0])
            args[0] = self._call(op, to_shard, streams)
        else:
            placements = _token_placements(example, connection.axis)
            key = (placements, tuple(map(str, example.shape)), connection.axis)
            for value in args[:3]:
                if (value, key) not in self.shards:
                    placed = self._call(op, _placing(placements), value)
                    self.shards[value, key] = placed, self._call(op, to_shard, placed)
            streams = self.shards[args[0], key][0]
            args[:3] = [self.shards[value, key][1] for value in args[:3]]
            # A replay needs every write of its block on the same tokens. Failing that, the op keeps its streams.
            replay = [self.shards.get((value, key)) for value in args[REPLAY]]
            args[REPLAY] = [] if None in replay else [pair[1] for pair in replay if pair]
        op.args = tuple(args)
        for part in list(op.users):
            self._wrap(part, part, streams, -1, -2)
