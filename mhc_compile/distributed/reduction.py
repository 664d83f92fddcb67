"""Mixers beside a tensor-parallel trunk: every rank uses the whole mixer, and their gradients are summed.

The sum is an autograd node between the parameters and the graph, so the graph is the same on one device or many.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from mhc_compile.compat import frames
from mhc_compile.compat.distributed import fsdp_parameters, is_dtensor
from mhc_compile.distributed import placements
from mhc_compile.distributed.placements import Groups
from mhc_compile.errors import MHCError
from mhc_compile.passes import nodes
from mhc_compile.passes.facts import Facts
from mhc_compile.runtime.matching import Mixer, Site, mixer_path


class _SumGradients(torch.autograd.Function):
    """The identity. Its backward sums one mixer's gradients over the groups, in one message for each."""

    @staticmethod
    def forward(ctx: Any, groups: Groups, *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.groups = groups
        return parts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        for group in ctx.groups:
            distributed.all_reduce(flat, group=group)
        sums = flat.split([gradient.numel() for gradient in gradients])
        return None, *(total.view(like.shape).to(like.dtype) for total, like in zip(sums, gradients, strict=True))


def whole_mixers(facts: Facts, sites: Sequence[Site], mixers: dict[Mixer, list[Tensor]]) -> dict[Mixer, list[Tensor]]:
    """The plain tensors to use for the mixers' parameters. Raises if a trunk is spread in a way that cannot run."""
    groups: dict[Mixer | None, Groups] = {}
    chains: dict[int, list[Site]] = {}
    for site in sites:
        if is_dtensor(nodes.example(site.add)):
            groups[site.mixer] = placements.of_dtensor(site.reading, site.slot.axis)
            if site.opener is not None:
                early = site.seen.history.candidate(site.add) if site.slot.early else None
                groups[site.opener] = placements.of_dtensor(site.reading, site.slot.axis, early)
        else:
            chains.setdefault(site.leaving.opening, []).append(site)
    # A chain has one trunk, so what any of its sites shows holds for the later ones.
    known = sites[0].call.outside.forward_pass.token_groups
    for opening, members in chains.items():
        known[opening] = agreed = _agree(facts, members, known.get(opening))
        groups.update({mixer: agreed for site in members for mixer in (site.opener, site.mixer)})
    whole = {}
    for mixer, parts in mixers.items():
        pending = groups[mixer]
        if any(map(is_dtensor, parts)):
            parts, pending = _unwrap(mixer_path(sites[0].root, mixer), parts, pending)
        if pending and torch.is_grad_enabled():
            summed = iter(_SumGradients.apply(pending, *(part for part in parts if part.requires_grad)))
            parts = [next(summed) if part.requires_grad else part for part in parts]
        whole[mixer] = parts
    return whole


def _agree(facts: Facts, sites: list[Site], groups: Groups | None) -> Groups:
    checking = torch.is_grad_enabled() and not frames.in_backward()  # a recomputation sees only a part
    for site in sites:
        shown = placements.of_plain_tensor(facts, site.reading)
        if checking and shown is not None and groups is not None and set(shown) != set(groups):
            cause = (
                "its branch and the chain's earlier sites disagree on whether the trunk, a plain tensor, is one "
                "rank's share of the tokens. Parallelise every block alike, or pass use_local_output=False"
            )
            placements.refuse(site.reading, cause)
        groups = shown if groups is None else groups
    first = sites[0].reading
    hidden = sites[0].seen.history.candidate(first.add) is None or any("layer" in node.meta for node in first.branch)
    if checking and groups is None and hidden and is_tensor_parallel(sites[0].owner):
        cause = (
            "a graph break hides whether its trunk, a plain tensor, is one rank's share of the tokens. "
            "Remove the break, or pass use_local_output=False"
        )
        placements.refuse(first, cause)
    return groups or ()


def is_tensor_parallel(model: torch.nn.Module) -> bool:
    sharded = fsdp_parameters(model)
    return any(
        is_dtensor(parameter) and ((module, name) not in sharded or parameter.device_mesh.ndim > 1)  # type: ignore[attr-defined]
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    )


def _unwrap(path: str, mixer: list[Any], groups: Groups) -> tuple[list[Tensor], Groups]:
    """A replicated DTensor mixer gets a ``Partial`` gradient, as a norm does. Returns the groups outside its mesh."""
    from torch.distributed.tensor import Partial, Replicate

    spread = [getattr(part, "placements", None) for part in mixer]
    if len(set(spread)) > 1 or not all(placement.is_replicate() for placement in spread[0] or ()):
        raise MHCError(
            f"The mixer {path} is used while it is sharded (placements {spread}), but every rank "
            "needs all of it. Keep mixers out of the tensor-parallel plan. Under FSDP2, the module that was given to "
            "fully_shard must be running: call it, not its forward, and do not skip the block that opens a chain."
        )
    mesh = mixer[0].device_mesh
    own = [mesh.get_group(dim) for dim in range(mesh.ndim)]
    gradient = [Partial() if group in groups else Replicate() for group in own]
    return [part.to_local(grad_placements=gradient) for part in mixer], tuple(
        item for item in groups if item not in own
    )
