"""One site on real tensors: the write of its branch, and the next read."""

import collections
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from mhc_compile import eager_ops, kernels, ops
from mhc_compile.compat import checkpointing, modes, modules, tensors
from mhc_compile.definition import Rule
from mhc_compile.distributed import ranks, shards
from mhc_compile.eager import transposing
from mhc_compile.eager.following import TapeBuilder, is_transformed
from mhc_compile.eager.slices import Slice
from mhc_compile.errors import UNOPENED, MHCError
from mhc_compile.model import mixers, scope
from mhc_compile.model.plan import plan_of
from mhc_compile.passes import cost
from mhc_compile.passes.layout import Connection
from mhc_compile.passes.streams import SiteBuilder, Streams, opening_operands
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.matching import Mixer, Site, mixer_path
from mhc_compile.runtime.states import Rectifying, StreamState


def parameters(mixer: Mixer, site: Site, device: torch.device) -> list[Tensor]:
    """A mixer's parameters, which must have the shapes and the device that the site needs."""
    owner, found = mixer[0], []
    for key, shape in _forms(mixer[1], site.rule, site.slot.width):
        tensor = modules.own_weight(owner, key)
        if tensor is None:
            path = mixer_path(site.root, (owner, key))
            raise MHCError(f"The mixer's parameter {path} is missing. Reload the model with mhc_compile.load.")
        if tensor.shape != shape or tensor.device != device:
            raise MHCError(
                f"The mixer {mixer_path(site.root, (owner, key))} has shape {tuple(tensor.shape)} on {tensor.device}, "
                f"but its site needs {shape} on {device}. Move the whole model with model.to(device)."
            )
        found.append(tensor)
    return found


@functools.cache
def _forms(name: str, rule: Rule, width: int) -> list[tuple[str, tuple[int, ...]]]:
    return [(f"{name}_{part}", shape) for part, shape in mixers.parts(rule, width).items()]


def kernel_path(site: Site, context: Context, values: Tensor, *others: Tensor) -> str:
    if is_transformed(context) or not tensors.are_concrete(values, *others):
        return "constants" if site.rule.static and not site.owner.training else "definition"
    return kernels.choose(site.tuning.kernels, values.device, values.dtype, site.rule)


def write_read(
    site: Site,
    context: Context,
    mixer: list[Tensor],
    replay: Sequence[Tensor],
    streams: Tensor,
    *write: Tensor,
    rectifies: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Sequence[Tensor]]:
    """The written streams, their read, the next gates, and the recompute block that goes on from ``replay``.

    ``write`` is the branch's output, the gates and any blend.
    """
    path, rule = kernel_path(site, context, streams, *write, *mixer), site.rule
    if rectifies and not kernels.folds_relu(path):
        streams, replay, rectifies = streams.relu(), (), False
    in_checkpoint = torch.is_grad_enabled() and checkpointing.is_inside()
    if replay and (in_checkpoint or rectifies != (type(replay) is Rectifying) or _is_full(replay, site, streams.dtype)):
        replay = ()
    rule = rule._replace(rectifies=True) if rectifies else rule
    rule = rule._replace(copies=True) if site.opener is not None and kernels.folds_copies(path) else rule
    is_fused = path not in eager_ops.ATEN
    may_keep = in_checkpoint and is_fused and not (context.tape.selective or checkpointing.is_selective())
    is_last = may_keep and _ends_turn(site)
    with modes.counting_edits(), checkpointing.saving(streams, write[0] if is_last else None):
        written, read, gates, statistics = eager_ops.write_read(
            streams, write[0], write[1], mixer, replay, rule, path, *write[2:]
        )
    if may_keep and not is_last:
        checkpointing.save_early(written)
    if (observer := context.tape.observer) is not None:
        observer.written(site, mixer, write[1], written, gates, statistics)
    if not (written.requires_grad and is_fused) or in_checkpoint:
        return written, read, gates, ()
    return written, read, gates, (Rectifying if rectifies else tuple)((*(replay or [streams]), *write))


def _ends_turn(site: Site) -> bool:
    """Whether it is the last site of its owner's call."""
    later = plan_of(site.owner).slots[site.number + 1 :]  # type: ignore[union-attr]
    return not later or later[0].turn != site.slot.turn


def run(
    site: Site, history: Slice, context: Context, operands: list[Tensor], example: Tensor
) -> tuple[Tensor, StreamState]:
    """The read that stands for the sum of ``operands``, and its streams. ``example`` is like that sum."""
    builder, early, slot = _SiteBuilder(site, history, context, operands, example), None, site.slot
    if site.opener is not None and slot.early and (early := context.tape.format1) is None:
        raise MHCError(UNOPENED.format(type(site.owner).__name__))
    used = [site.mixer] if site.opener is None or early else [site.mixer, site.opener]
    own = {mixer: parameters(mixer, site, example.device) for mixer in used}
    builder.mixers = list(ranks.whole_mixers(history.analysis.found.facts, [site], own).values())
    split, start = site.reading.split, None
    if site.opener is None:
        arrived, start, builder.replay, builder.owes_relu = builder.arrive(split.skip.value)
        if builder.owes_relu and split.skip.factors:
            arrived, builder.owes_relu = arrived._replace(values=arrived.values.relu()), False
        builder.arrived = arrived
    connection = Connection(
        split, None, None if site.opener is None else 1, early, 0, slot.axis, site.rule, site.tuning
    )
    read, after = builder.connect(connection, builder.arrived, example)
    if start is not None:
        start.take()
    if builder.overwritten is not None:
        read = builder.overwritten.copy_(read)
    return read, StreamState(site.leaving, after.values, after.gates, read, builder.replay)


class _SiteBuilder(TapeBuilder, SiteBuilder):
    """The ops get this rank's share of a DTensor."""

    mixers: list[list[Tensor]]
    arrived: Streams | None = None
    owes_relu = False
    replay: Sequence[Tensor] = ()  # the recompute block that the site continues, and then the one that it leaves

    def __init__(self, site: Site, history: Slice, context: Context, operands: list[Tensor], example: Tensor) -> None:
        add = history.values[-1]
        super().__init__(history, context, zip(add.inputs, operands, strict=True))
        self.site, self.example = site, example
        self.overwritten = operands[0] if add.op is not None and add.op.in_place else None

    def is_overwritten(self, node: fx.Node, connection: Connection) -> bool:
        return self.overwritten is not None and self.value(node) is self.overwritten

    def open(self, start: Tensor, connection: Connection) -> Tensor:
        site, own = self.site, self.mixers[1]
        path = kernel_path(site, self.context, tensors.local(start), *own)
        values, weights = opening_operands(start, own, connection, path, self.example)
        (values,) = shards.shard_like(self.example, connection.axis, values)
        _, gates, statistics = eager_ops.read(values, weights, site.rule, path)
        if (observer := self.context.tape.observer) is not None:
            observer.opened(site, own, gates, statistics)
        return self._whole(gates)

    def write_read(self, current: Streams, branch: Tensor, connection: Connection) -> tuple[Tensor, Tensor, Tensor]:
        values, gates, branch = shards.shard_like(self.example, connection.axis, current.values, current.gates, branch)
        mixer, replay = self.mixers[connection.mixer], self.replay if current is self.arrived else ()
        write = branch, gates, *current.blend(branch)
        written, read, gates, self.replay = write_read(
            self.site, self.context, mixer, replay, values, *write, rectifies=self.owes_relu
        )
        return written, self._whole(read), gates

    def packed(self, value: Tensor, axis: int, copy: bool) -> Tensor:
        if self._rotates(value, axis):
            return transposing.rotated(value, axis, axis + 1)
        return super().packed(value, axis, copy)

    def as_sum(self, read: Tensor, dtype: torch.dtype, axis: int, example: Tensor) -> Tensor:
        if self._rotates(read, axis) and example.is_contiguous():
            return transposing.rotated(read.to(example.dtype), axis, -1)
        return super().as_sum(read, dtype, axis, example)

    def _rotates(self, value: Tensor, axis: int) -> bool:
        is_plain = axis != -1 and type(value) is Tensor and value.is_cpu and not is_transformed(self.context)
        return is_plain and value.numel() >= transposing.LEAST_ELEMENTS and value.is_contiguous()

    def _whole(self, shard: Tensor) -> Tensor:
        is_plain = tensors.placement(self.example) is None
        return shard if is_plain else shards.from_shard(shard, self.example, self.site.slot.axis, ())


def _is_full(replay: Sequence[Tensor], site: Site, dtype: torch.dtype) -> bool:
    lengths, slot = site.root.forward_pass.chain_lengths, site.slot
    if not lengths:
        lengths |= collections.Counter(item.chain for _, plan in scope.members(site.root.module) for item in plan.slots)
    run = cost.Run(lengths.get(slot.chain, 1), site.rule, slot.width, dtype.itemsize)
    return len(ops.each_write(replay[1:])) >= cost.block_lengths(run, site.tuning.recompute)[0]
