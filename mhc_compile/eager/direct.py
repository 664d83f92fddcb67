"""The commonest add, ``h + branch(…h…)`` with streams right behind ``h``, has only one reading, and needs no slice.

Where that reading takes the chain's next slot, the site runs at once. Any other add is left to the general way, which
gives the same for this one.
"""

import torch
from torch import Tensor

from mhc_compile.compat import checkpointing
from mhc_compile.distributed import ranks
from mhc_compile.eager import following, sites, taps
from mhc_compile.model.plan import plan_of
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.matching import Match
from mhc_compile.runtime.states import StreamState


def add(first: Tensor, second: Tensor, context: Context) -> Tensor | None:
    """The read that stands for the sum, or None if the add is not of this kind."""
    tape, call = context.tape, context.call
    plan = plan_of(call.module)
    if plan is None or not plan.has_simple_sums or tape.observer is not None or ranks.has_group():
        return None
    skip, made = tape.entry(first, call), tape.entry(second, call).value
    if skip.pending is None:
        first, second, skip, made = second, first, tape.entry(second, call), skip.value
    while made.is_layer is False and len(made.inputs) == 1:  # a norm after the branch
        made = made.inputs[0]
    state, value = skip.pending and skip.pending.state, skip.value
    if not (state and made.is_branch and made.call.parent is call) or (value.op and value.op.is_add):  # type: ignore[union-attr]
        return None
    if value not in made.inputs and not any(item.is_function_of(value) for item in made.inputs):
        return None
    alike = first.shape == second.shape and first.device == second.device and first.is_contiguous()
    if not (alike and second.is_contiguous() and torch.promote_types(first.dtype, second.dtype) is first.dtype):
        return None
    tuning = context.options.tuning_for(plan.tuning) if context.options else plan.tuning
    if state.at.axis != -1 or state.owes_relu or (tuning.stream_dtype or first.dtype) is not state.dtype:
        return None
    if (site := Match().take_next(call, context.options, made.call.module, state.at)) is None:  # type: ignore[arg-type, union-attr]
        return None
    with checkpointing.unselected():
        streams, gates = taps.continued(state, first, following.is_watched(context))
        mixer = sites.parameters(site.mixer, site, first.device)
        written, read, gates, replay = sites.write_read(site, context, mixer, state.replay, streams, second, gates)
        read = read if read.dtype is first.dtype else read.to(first.dtype)
    state.take()
    tape.bind_site(read, StreamState(site.leaving, written, gates, read, replay), call)
    return read
