"""Inference through a block whose sites are plain ``h + branch(…h…)``, where recording would be most of the time.

Ops that change nothing in place are only noted, and reach the tape if something asks for their history. A branch
that is layers alone runs unrecorded, as one op. An add that is like one which the detector has accepted here before
runs at once. Anything else takes the usual way, so the function is the same.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from mhc_compile import kernels
from mhc_compile.compat import modes, tensors
from mhc_compile.eager import sites
from mhc_compile.model.plan import WRAPPED, Plan, Wrapped
from mhc_compile.runtime import matching, values
from mhc_compile.runtime.calls import Call, Progress
from mhc_compile.runtime.carry import Carry, Head
from mhc_compile.runtime.matching import Sighting, Site
from mhc_compile.runtime.slices import Slice
from mhc_compile.runtime.stack import Arguments, Context
from mhc_compile.runtime.tape import leaf, noted

LONGEST = 64  # noted ops keep their tensors alive, so they go on the tape after this many
_PLAIN = (Tensor, nn.Parameter)


class _Current(threading.local):
    block: "Block | None" = None


current = _Current()


def remember(site: Site, seen: Sighting, history: Slice) -> None:
    """Note a site's branch, and its slot if it has the plain form."""
    candidate, called, route = site.candidate, matching.below(seen), history.verdict.route
    split, wrapped = candidate.split, vars(site.owner).get(WRAPPED)
    terms = (split.skip, *split.others)
    plain = len(terms) == 2 and not any(term.factors for term in terms) and site.slot.axis == -1 and not site.slot.waits
    if wrapped is not None and called:
        plain = plain and route is not None and not route.steps and not candidate.displaced
        wrapped.seen_sites[site.number] = called[0].module, site.slot if plain else None


def form(arguments: Arguments) -> tuple[Any, ...]:
    given = (*arguments.args, *arguments.kwargs.values())
    return *arguments.kwargs, *[item is None or item is False for item in given]


class Block:
    """One call of a module that holds sites."""

    def __init__(self, context: Context, holder: Call, plan: Plan, wrapped: Wrapped) -> None:
        self.context, self.holder, self.plan, self.known = context, holder, plan, wrapped.seen_sites
        self.noted = context.tape.noted

    @staticmethod
    def suits(context: Context, wrapped: Wrapped) -> bool:
        tape = context.tape
        watched = tape.observer is not None or context.options is not None or (tape.early and tape.early.unopened)
        return bool(wrapped.seen_sites) and not watched and not modes.is_transformed() and not _has_group()

    def has_branch(self, module: nn.Module) -> bool:
        return module in [branch for branch, _ in self.known.values()]

    def branch(self, module: nn.Module, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Run a branch that is layers alone. The recorder is off."""
        result = function(*arguments.args, **arguments.kwargs)
        call = self.context.call
        call.note_layer(module)
        self.noted.append(noted((module, arguments.args, arguments.kwargs, result, call)))
        return result

    def site(self, first: Tensor, second: Tensor) -> Tensor | None:
        """The read that stands for ``first + second``, if that is the next site in its known form."""
        tape, call, holder = self.context.tape, self.context.call, self.holder
        owner, progress = call.module, holder.progress
        used = progress.used.get(id(owner), 0)
        number = (~used & (used + 1)).bit_length() - 1
        branch, slot = self.known.get(number, (None, None))
        if slot is None or slot is not self.plan.slots[number] or not self.noted or torch.is_grad_enabled():
            return None
        last = self.noted[-1]
        output = last.result[0] if type(last.result) is tuple else last.result
        skip = second if output is first else first
        entry = tape.entries.get(id(skip))
        start = entry and entry.held and entry.held.carry
        if last.op is not branch or (output is not first and output is not second) or not start or not entry:
            return None
        head, streams, gates, dtype, device = start.head, start.streams, start.gates, skip.dtype, skip.device
        if head.holder is not holder.token or head.chain != slot.chain or head.axis != -1 or head.kinds:
            return None
        if not (dtype is output.dtype is start.dtype and skip.shape == output.shape and self._reads(skip)):
            return None
        mixer = sites.fitting((owner, f"mhc{number}"), head.rule, slot.width, device)  # type: ignore[arg-type]
        if mixer is None or entry.version != tensors.version(skip) or not (device == output.device == gates.device):
            return None
        weight, bias, scale = mixer
        operands = (skip, output, streams, gates, weight, bias, scale)
        if not all([type(item) in _PLAIN and item.is_contiguous() for item in operands]) or not skip.numel():
            return None
        kernel, rule = kernels.load(kernels.choose(self.plan.tuning.kernels, device, dtype)).forward, head.rule
        written, read, gates, _ = kernel(streams, output, gates, *mixer, rule)
        used_now = {**progress.used, id(owner): used | 1 << number}
        holder.progress = Progress(progress.ran, progress.waited, used_now, progress.opened)
        ran, *rest = call.progress
        call.progress = Progress((*ran, number), *rest)  # type: ignore[arg-type, misc]
        head = Head(slot.chain, slot.position, -1, slot.width, rule, head.holder, used_now, next(values.serials))
        tape.bind_streams(read, leaf(read), Carry(head, written, gates, read))
        tape.sites += 1
        if len(self.noted) > LONGEST:
            tape.catch_up()
        return read

    def _reads(self, skip: Tensor) -> bool:
        """Whether the last noted op, the branch, took a tensor that was made from the skip."""
        wanted = {*map(id, self.noted[-1].args), *map(id, self.noted[-1].kwargs.values())}
        for _, args, _, result, _ in reversed(self.noted):
            if id(skip) in wanted:
                return True
            if id(result) in wanted:
                wanted.update(map(id, args))
        return id(skip) in wanted


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def observe_branch(wrapped: Wrapped, arguments: Arguments, context: Context, result: Any, sites_before: int) -> None:
    """After a recorded call of a branch: note whether it was layers alone, with nothing of the trunk in its results."""
    tape, call, key = context.tape, context.call, form(arguments)
    entries = [tape.entry(item, call) for item in tensors.tree_leaves(result) if isinstance(item, Tensor)]
    trunk = any(entry.held is not None and entry.held.reached for entry in entries)
    wrapped.opaque[key] = (
        bool(call.active) and tape.sites == sites_before and not trunk and wrapped.opaque.get(key, True)
    )
