"""One site on real tensors: the write of its branch, and the next read."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mhc_compile import eager_ops, kernels, ops
from mhc_compile.compat import checkpointing, modes, modules, tensors
from mhc_compile.definition import Rule
from mhc_compile.distributed import ranks, shards
from mhc_compile.eager.following import TapeWeaver
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers, scope
from mhc_compile.passes import cost, streams
from mhc_compile.passes.streams import Streams
from mhc_compile.runtime.carry import Carry
from mhc_compile.runtime.matching import Mixer, Site


def fitting(mixer: Mixer, rule: Rule, width: int, device: torch.device) -> list[Tensor] | None:
    """A mixer's weight, bias and scale, if they have the shapes and the device that a site needs."""
    owner, name = mixer
    found = [modules.own_weight(owner, key) for key in _keys(name)]
    forms = [None if item is None or item.device != device else item.shape for item in found]
    return found if forms == _shapes(rule, width) else None


def parameters(mixer: Mixer, site: Site, device: torch.device) -> list[Tensor]:
    found = fitting(mixer, site.rule, site.slot.width, device)
    for key, shape in zip(_keys(mixer[1]), _shapes(site.rule, site.slot.width), strict=True) if found is None else ():
        tensor, path = modules.own_weight(mixer[0], key), site.path((mixer[0], key))
        if tensor is None:
            raise MHCError(f"The mixer's parameter {path} is missing. Reload the model with mhc_compile.load.")
        if (tensor.shape, tensor.device) != (shape, device):
            raise MHCError(
                f"The mixer {path} has shape {tuple(tensor.shape)} on {tensor.device}, but its site needs {shape} on "
                f"{device}. Move the whole model with model.to(device)."
            )
    assert found is not None
    return found


@functools.cache
def _keys(name: str) -> list[str]:
    return [f"{name}_{part}" for part in mixers.PARTS]


@functools.cache
def _shapes(rule: Rule, width: int) -> list[tuple[int, ...]]:
    return list(mixers.shapes(rule, width))


def kernel_path(site: Site, values: Tensor, *others: Tensor) -> str:
    if modes.is_transformed() or not all(map(tensors.is_concrete, (values, *others))):
        return "definition"
    return kernels.choose(site.tuning.kernels, values.device, values.dtype)


def connect(
    site: Site, weaver: TapeWeaver, example: Tensor, overwritten: Tensor | None, gates: Tensor | None
) -> tuple[Tensor, Streams, Sequence[Tensor]]:
    """The read that stands for the sum ``example``, its streams, and their recompute block.

    The sum will be stored in ``overwritten``. ``gates`` are those of a chain that has opened early.
    """
    candidate, axis, rule, device = site.candidate, site.slot.axis, site.rule, example.device
    dtype = site.tuning.stream_dtype or example.dtype
    found, tape = weaver.history.verdict.found, weaver.context.tape
    used = [site.mixer] if site.opener is None or gates is not None else [site.mixer, site.opener]
    mixer, *opening = ranks.whole_mixers(
        found, [site], {item: parameters(item, site, device) for item in used}
    ).values()
    start: Carry | None = None
    replay: Sequence[Tensor] = ()
    current: Streams | None = None
    if site.opener is None:
        arrived, start, replay = weaver.arrive()
        current = weaver.skip_factors(arrived.cast(dtype, device), candidate)
        replay = replay if current is arrived and not checkpointing.is_inside() else ()
        values, gates = shards.shard_like(example, axis, current.values, current.gates)
    else:
        skip = weaver.product(candidate.split.skip)
        (first,) = shards.shard_like(example, axis, streams.channels_last(skip, axis).to(device, dtype))
        first = first.clone(memory_format=torch.contiguous_format) if skip is overwritten else first
        values = streams.copies(first, example.ndim, rule.streams)
        if gates is None:
            _, gates, statistics = eager_ops.read(values, opening[0], rule, kernel_path(site, values, *opening[0]))
            if tape.observer is not None:
                tape.observer.opened(site, opening[0], gates, statistics)
    summands = (weaver.value(item) for term in candidate.split.others for item in term.tensors)
    branch = weaver.branch(candidate, axis, overwritten is not None and any(item is overwritten for item in summands))
    (branch,) = shards.shard_like(example, axis, branch)
    blend = () if current is None else current.blend(branch)
    if replay and len(ops.each_write(replay[1:])) >= _block_length(site, dtype):
        replay = ()
    path = kernel_path(site, values, branch, gates, *mixer, *blend)
    written, read, next_gates, statistics = eager_ops.write_read(
        values, branch, gates, mixer, replay, rule, path, *blend
    )
    if tape.observer is not None:
        tape.observer.written(site, mixer, gates, written, next_gates, statistics)
    if start is not None:
        start.take()
    keeps = written.requires_grad and path != "definition" and not checkpointing.is_inside()
    if tensors.placement(example) is not None:
        read = shards.from_shard(read, example, axis, ())
    after = Streams(written, next_gates, rule.streams, axis, dtype, device)
    return (
        streams.like(read, dtype, axis, example),
        after,
        (*(replay or [values]), branch, gates, *blend) if keeps else (),
    )


def _block_length(site: Site, dtype: torch.dtype) -> int:
    notes, slot = site.holder.notes, site.slot
    if "chains" not in notes:
        notes["chains"] = [other.chain for _, plan in scope.members(site.holder.module) for other in plan.slots]
    run = cost.Run(max(notes["chains"].count(slot.chain), 1), site.rule, slot.width, dtype.itemsize)
    return cost.block_lengths(run, site.tuning.recompute)[0]
