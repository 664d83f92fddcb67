"""Sites on one of several ranks. Without a process group nothing here does anything."""

from collections.abc import Sequence

from torch import Tensor, nn

from mhc_compile.compat import modules
from mhc_compile.compat.distributed import has_group, is_dtensor
from mhc_compile.distributed import fsdp, reduction, stages
from mhc_compile.errors import UNPREPARED, MHCError
from mhc_compile.passes.facts import Facts
from mhc_compile.runtime.matching import Mixer, Site


def whole_mixers(facts: Facts, sites: Sequence[Site], mixers: dict[Mixer, list[Tensor]]) -> dict[Mixer, list[Tensor]]:
    """The plain tensors to run these sites with. Raises if ranks would not keep their mixers equal."""
    if not sites or not has_group():
        return mixers
    whole = reduction.whole_mixers(facts, sites, mixers)
    for site in sites:
        _require_synchronised(site, mixers[site.mixer])
        fsdp.require_reduced(site)
        stages.require_uncut(site)
    return whole


def splits_tokens(site: Site, hidden: Tensor) -> bool:
    """Whether the ranks may hold different tokens of one trunk."""
    return has_group() and (is_dtensor(hidden) or reduction.is_tensor_parallel(site.owner))


def _require_synchronised(site: Site, parts: Sequence[Tensor]) -> None:
    ddp, root = site.call.ddp, site.root
    if ddp is not None:
        root.synchronised = root.synchronised or set(map(id, modules.synchronised_by(ddp)))
        if any(
            isinstance(item, nn.Parameter) and item.requires_grad and id(item) not in root.synchronised
            for item in parts
        ):
            raise MHCError(UNPREPARED)
