"""What FSDP2 cannot see for itself: mixers outside its groups, and streams that leave a unit beside its output."""

import torch
from torch import Tensor

from mhc_compile.compat import frames, modules, tensors
from mhc_compile.compat.distributed import fsdp_parameters, is_replicated
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.matching import Site, mixer_path


def require_reduced(site: Site) -> None:
    """In a model that FSDP2 shards, refuse a trainable mixer that nothing keeps equal across ranks."""
    path = site.call.path
    if not path or site.call.ddp is not None or not torch.is_grad_enabled() or frames.in_backward():
        return
    if path[0].sharded is None:
        path[0].sharded = fsdp_parameters(path[0].module)  # type: ignore[arg-type]
    reduced = path[0].sharded
    for owner, name in filter(None, (site.opener, site.mixer)) if reduced else ():
        names = (f"{name}_{part}" for part in mixers.parts(site.rule))
        if any((owner, item) not in reduced and getattr(owner, item).requires_grad for item in names):
            sharded = not {module for module, _ in reduced}.isdisjoint((site.root.module or owner).modules())
            if sharded and not any(is_replicated(call.module) for call in path):
                key = mixer_path(site.root, (owner, name))
                raise MHCError(
                    f"FSDP2 shards this model but not its mixer {key}, which would drift apart "
                    "across ranks. Call mhc_compile.prepare(model, args) or mhc_compile.load before fully_shard, call "
                    "fully_shard on the whole model last, and keep the mixers out of ignored_params."
                )


def ahead_of_streams(hidden: Tensor, streams: Tensor, call: Call) -> Tensor:
    """Have the backward reach a unit's output before the streams that leave with it.

    FSDP gathers a unit's weights in a hook on its output, and a norm on the trunk needs them for the streams too.
    Autograd runs the youngest node first, so a copy does it. Where one node makes both, none is needed.
    """
    if streams.grad_fn is None or tensors.base(hidden).grad_fn is tensors.base(streams).grad_fn:
        return hidden
    return hidden.clone() if any(modules.is_sharded(outer.module) for outer in call.path) else hidden
