"""At the end of a call: whether it has left out a site, and whether its chains end with it."""

from mhc_compile.errors import MHCError
from mhc_compile.model.plan import OUTSIDE
from mhc_compile.model.wrappers import wrapped_of
from mhc_compile.runtime import adds, order
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.matching import RESTORE, Match


def require_sites_ran(match: Match, call: Call) -> None:
    """A slot may stay unused only if its branch has not run, and nothing took its place."""
    owner, plan = call.module, match.plan(call.module)
    if owner is None or plan is None or match.is_off(owner):
        return
    state = match.forward_pass(match.root(call))
    if (ran := state.ran(call)).bit_count() == len(plan.slots):
        return
    done = [slot for number, slot in enumerate(plan.slots) if ran >> number & 1]
    turn, covered = done[0].turn if done else 0, {OUTSIDE, *(slot.branch for slot in done)}
    known, (due, line) = match.branches(call, plan), state.displaced(call) or (None, "")
    active = {path for branch, paths in known.items() if adds.has_run(branch, call) for path in paths}
    for number, slot in enumerate(plan.slots):
        if slot.turn != turn or ran >> number & 1:
            continue
        site = f"{type(owner).__name__} has the site mhc{number} around '{slot.branch or 'its own code'}'"
        if slot.branch not in covered and (slot.branch in active if slot.branch else call.active):
            raise MHCError(
                f"The mHC plan cannot be honoured: {site}, which ran, but its result was not added to its input. "
                f"To silence a branch, multiply its result by 0. {RESTORE}"
            )
        if number == due:
            raise MHCError(
                f"The mHC plan cannot be honoured: {site}, but something else is added in its place, at {line}. "
                f"Call the branch, or one of its methods. {RESTORE}"
            )


def ends_pass(match: Match, root: Call) -> bool:
    """For a call that counts as a forward pass: whether nothing can continue its chains."""
    plan, ends, state = match.plan(root.module), wrapped_of(root.module).ends, match.forward_pass(root)
    if plan is not None and plan.ends_chains and root.parent is root.outside and order.is_whole(root, plan):
        return True
    in_stage = any(hasattr(type(call.module), "sends_streams") for call in root.path)
    return ends is not None and not in_stage and all(state.position(chain) == last for chain, last in ends)
