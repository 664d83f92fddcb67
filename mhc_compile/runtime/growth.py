"""How a plan grows when a module runs for the first time."""

import fnmatch
from dataclasses import replace

from torch import distributed, nn

from mhc_compile.compat import frames, modules
from mhc_compile.compat.distributed import holds_dtensors
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import OUTSIDE, Plan, Slot, trunk_kinds
from mhc_compile.options import Architecture, Tuning
from mhc_compile.passes.outline import Candidate
from mhc_compile.runtime import verify
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.carry import Run
from mhc_compile.runtime.scene import Scene

EXCLUDED = "the include and exclude options leave it out"
ONE_STREAM = "streams=1 is the plain residual"
UNPREPARED = (
    "This model gets its mHC mixers after it was wrapped, sharded or started on several processes, so they would "
    "not be kept equal across ranks. Call mhc_compile.prepare(model, args) on every rank, before DDP, fully_shard, "
    "parallelize_module or the split into pipeline stages."
)


def _blank(scene: Scene, owner: nn.Module, holder: Call) -> Plan:
    """A plan with no sites, with the options of the model that the owner is part of."""
    draft = scene.draft
    known = draft.plan(owner) or draft.plan(holder.module)
    known = known or next((plan for _, plan in draft.members(holder.module)), None)
    architecture = scene.options.architecture_for(known.architecture if known else None)
    return Plan(architecture, tuning=scene.options.tuning_for(known.tuning if known else Tuning()))


def objection(scene: Scene, owner: nn.Module, holder: Call, branch: nn.Module | None) -> str | None:
    """Why the options keep an add plain. A glob may name its owner, its branch, or a module above them."""
    architecture = _blank(scene, owner, holder).architecture
    if architecture.streams == 1:
        return ONE_STREAM
    if (architecture.include, architecture.exclude) == (Architecture.include, Architecture.exclude):
        return None
    paths = [scene.draft.path(holder.module or owner, module) for module in (owner, branch)]
    parts = [path.split(".") for path in paths if path is not None]
    names = {".".join(path[:end]) for path in parts for end in range(1, len(path) + 1)}

    def matches(globs: tuple[str, ...]) -> bool:
        return any(fnmatch.fnmatchcase(name, glob) for name in names for glob in globs)

    return None if matches(architecture.include) and not matches(architecture.exclude) else EXCLUDED


def may_continue(scene: Scene, run: Run, call: Call, holder: Call) -> bool:
    """Whether a new site lengthens the chain that reaches it, which must not be another model's or pass's."""
    assert call.module is not None
    next_block = run.loose and holder is call and scene.draft.plan(call.module) is None
    return (run.holder is holder.token or next_block) and run.rule == _blank(
        scene, call.module, holder
    ).architecture.rule


def add_site(scene: Scene, site: Candidate, run: Run | None, call: Call, holder: Call, branch: nn.Module | None) -> int:
    """Draft a slot for a site, at the end of the chain ``run`` or else of one that opens here. Returns its index."""
    draft, owner, opened = scene.draft, call.module, scene.progress(holder).opened
    assert owner is not None
    axis = run.axis if run else site.axis
    width, blank = site.shape[axis], _blank(scene, owner, holder)
    assert isinstance(width, int)
    _refuse_if_distributed(scene, scene.path(site.calls) or [call])
    if frames.in_backward():
        verify.fail(site, owner, "it first appears in a checkpoint's recomputation")
    _found(scene, holder, blank, site)

    lengths = draft.chain_lengths(holder)
    chain = run.chain if run else draft.sibling_chain(holder, owner, width, opened)
    chain = max([-1, *lengths, *opened]) + 1 if chain is None else chain
    position = max(lengths.get(chain, 0), run.position + 1 if run else 0)
    lengths[chain] = position + 1
    ran, slots = scene.progress(call).ran, (draft.plan(owner) or blank).slots
    slot = Slot(
        chain=chain,
        position=position,
        width=width,
        axis=axis,
        branch=OUTSIDE if holder.module is None else None if branch is None else draft.path(owner, branch) or "",
        trunk=trunk_kinds(run.ops) if run else None,
        turn=slots[ran[0]].turn if ran else max((slot.turn + 1 for slot in slots), default=0),
    )
    return draft.add_slot(owner, slot, site.lines, blank, holder.module or owner, site.device)


def keep_plain(scene: Scene, site: Candidate, path: list[Call]) -> bool:
    """Give the owner of a cut site a plan, so that the add stays plain in checkpoints too. False if it is no news."""
    holder, owner = scene.holder(path), path[-1].module
    assert owner is not None and holder.module is not None
    if objection(scene, owner, holder, None) or scene.is_covered(owner, holder) or frames.in_backward():
        return False
    blank = _blank(scene, owner, holder)
    _found(scene, holder, blank, site)
    if scene.draft.plan(owner) is None:
        scene.draft.put(owner, blank, holder.module, site.device)
    return True


def _found(scene: Scene, holder: Call, blank: Plan, site: Candidate) -> None:
    """Make the holder's module the root of a new plan, unless it is part of a model that has one."""
    if holder.module is not None and not scene.draft.is_planned(holder.module):
        scene.draft.put(holder.module, replace(blank, root=True), holder.module, site.device)
        scene.draft.founded.add(holder)


def _refuse_if_distributed(scene: Scene, path: list[Call]) -> None:
    """Parameters that appear after wrapping are neither synchronised nor sharded, and ranks would drift apart."""
    wrapped = scene.stack.ddp is not None or any(modules.is_sharded(call.module) for call in path)
    several = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    if wrapped or (several and (not scene.preparing or holds_dtensors(path[-1].module))):
        raise MHCError(UNPREPARED)
