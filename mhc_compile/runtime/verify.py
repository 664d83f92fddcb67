"""Checks that a graph honours the stored plan, and the errors for one that cannot."""

from typing import NoReturn

from torch import nn

from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import OUTSIDE, Plan, Slot, trunk_kinds
from mhc_compile.passes.outline import Candidate
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.carry import Run
from mhc_compile.runtime.scene import Scene

_RESTORE = "Run the model as it was when its mixers were attached, or start over with mhc_compile.remove(model)."


def fail(site: Candidate, owner: nn.Module | None, cause: str, fix: str = _RESTORE) -> NoReturn:
    raise MHCError(
        f"The mHC plan cannot be honoured at the site in {type(owner).__name__} ({site.lines[-1]}): {cause}. {fix}"
    )


def fail_unlinked(scene: Scene, site: Candidate, owner: nn.Module | None) -> NoReturn:
    found = scene.receive(site.link)
    if isinstance(found, str):
        cause = f"the hidden state has lost its streams, because {found}"
    elif site.link.input is not None:
        cause = (
            "the site continues a chain, but no streams reach it. The block was called on its own, an earlier "
            "site was not captured, or the hidden state was copied or changed between two graphs"
        )
    else:
        cause = "the site continues a chain, but an op that ends a chain, or an in-place edit, lies on the trunk"
    fail(site, owner, cause, "Run the whole chain, and hand each block's output to the next unchanged.")


def check_width(site: Candidate, owner: nn.Module, slot: Slot) -> None:
    if len(site.shape) < -slot.axis or site.shape[slot.axis] != slot.width:
        fail(site, owner, f"its mixers are for {slot.width} channels, but the trunk has shape {site.shape}")


def check_link(site: Candidate, owner: nn.Module, plan: Plan, slot: Slot, run: Run) -> None:
    if (run.axis, run.width, run.rule) != (slot.axis, slot.width, plan.architecture.rule):
        fail(site, owner, "the streams that reach it have another layout than the plan says")
    if slot.trunk is not None and slot.position == run.position + 1 and trunk_kinds(run.ops) != slot.trunk:
        found = list(trunk_kinds(run.ops))
        fail(site, owner, f"the trunk before it has the ops {found}, where the plan has {list(slot.trunk)}")


def check_whole_calls(scene: Scene) -> list[Call]:
    """Each planned call that lies wholly in this graph must run every site whose branch it runs. Returns them."""
    inside = [scene.call(index) for index, module in enumerate(scene.called) if scene.draft.plan(module) is not None]
    checked = []
    for call in dict.fromkeys([*inside, *filter(None, [scene.whole_call])]):
        plan = scene.draft.plan(call.module)
        if plan is not None:
            scene.options.architecture_for(plan.architecture)
            if len(scene.progress(call).ran) < len(plan.slots):
                _check_missing(scene, call, plan)
            checked.append(call)
    return checked


def _check_missing(scene: Scene, call: Call, plan: Plan) -> None:
    ran, owner = set(scene.progress(call).ran), call.module
    assert owner is not None
    turn, seen = plan.slots[min(ran)].turn if ran else 0, {OUTSIDE, *(plan.slots[index].branch for index in ran)}
    missing = {index: slot for index, slot in enumerate(plan.slots) if slot.turn == turn and slot.branch not in seen}
    active = _modules_with_layers(scene, call) if missing else set()
    for index, slot in missing.items():
        if modules.child(owner, slot.branch) in active if slot.branch else active:
            raise MHCError(
                f"The mHC plan cannot be honoured: {type(owner).__name__} has the site mhc{index} around "
                f"'{slot.branch or 'its own code'}', but this graph does not show it as a residual add. {_RESTORE}"
            )


def _modules_with_layers(scene: Scene, around: Call) -> set[nn.Module | None]:
    outline = scene.outline
    paths = (scene.path((*outline.parents[index], index)) for index in outline.with_layers)
    own = {around.module} if around in scene.stack.calls and outline.has_layers else set()
    return {path[-1].module for path in paths if around in path} | own
