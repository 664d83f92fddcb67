"""Activation checkpoints inside a recorded call. Their recomputation goes on from where the forward pass stood."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile.compat import checkpointing, frames, modes
from mhc_compile.eager import following, taps
from mhc_compile.eager.runner import RUNNER
from mhc_compile.errors import MHCError
from mhc_compile.runtime import contexts
from mhc_compile.runtime.calls import serials
from mhc_compile.runtime.contexts import Context
from mhc_compile.runtime.states import REENTRANT, ChainPosition, StreamState
from mhc_compile.runtime.tape import Entry, Tape, leaf

Function = Callable[..., Any]


def install() -> None:
    """Outside a call of a model with mixers, checkpoints stay as they are."""
    checkpointing.adapt_recomputation(_adapt_recomputation)
    checkpointing.adapt_reentrant(_apply_reentrant)


class _Moment:
    """The forward pass as a checkpoint found it. It refers only to what came before, so it makes no cycle."""

    def __init__(self, context: Context, args: Sequence[Any]) -> None:
        tape = context.tape
        with modes.only(None):
            hidden = [item if isinstance(item, Tensor) else None for item in args]
            self.streams = [None if item is None else following.materialize_streams(item, context) for item in hidden]
            self.entries = [None if item is None else tape.entry(item, context.call) for item in hidden]
        for streams in filter(None, self.streams):
            streams.pinned = True
        self.call, self.options, self.others = context.call.fork(), context.options, dict[int, Entry]()
        with checkpointing.unselected():  # as the sites will run, should this one lie inside a selective checkpoint
            self.settings = tape.watched, following.is_transformed(context), tape.format1 and tape.format1.copy()
            self.selective = tape.selective or checkpointing.is_selective()
        is_nested = checkpointing.is_inside() or not torch.is_grad_enabled()
        tape.checkpoints = [*(tape.checkpoints if is_nested else ()), (next(serials), self.others)]

    def resume(self, args: Sequence[Any]) -> Context:
        """A context for one recomputation, in which ``args`` stand for the forward's."""
        tape = Tape()
        tape.watched, tape.transformed, format1 = self.settings
        tape.format1, tape.selective = format1 and format1.copy(), self.selective
        others = [(entry.tensor(), entry) for entry in self.others.values()]
        for item, entry in (*others, *zip(args, self.entries, strict=True)):
            if item is not None and entry is not None:
                tape.bind(item, entry.value, entry.pending)
        return Context(self.call.fork(), tape, self.options)


def _is_running() -> bool:
    if modes.is_on():
        return contexts.current().tape.log is None
    return any(call.unrecorded for call in contexts.current().call.path)


def _as_disabled(function: Function) -> Function:
    """The function, with the same models disabled whenever it runs."""
    disabled = contexts.disabled.get()

    def run(*inputs: Any) -> Any:
        token = contexts.disabled.set(disabled)
        try:
            return function(*inputs)
        finally:
            contexts.disabled.reset(token)

    frames.never_compile(run)
    return run


def require_remembered() -> None:
    """Refuse a disabled model inside a home-made checkpoint, whose backward might run it again with mHC."""
    frame: Any = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not frames.BACKWARD:
        is_foreign = (
            code.co_name == "forward" and code is not checkpointing.REENTRANT and frames.is_function_forward(code)
        )
        if is_foreign and any(item.requires_grad for item in contexts.tensors_of(frame)):
            raise MHCError(
                "mhc_compile.disabled does not reach the backward of an autograd.Function, and this one runs blocks "
                "with mixers. Use torch.utils.checkpoint in its place, or run under torch.no_grad()."
            )
        frame = frame.f_back


def _adapt_recomputation(recompute: Function, args: Sequence[Any]) -> Function:
    if not _is_running() or not torch.is_grad_enabled():
        return _as_disabled(recompute) if contexts.disabled.get() else recompute
    moment, count = _Moment(contexts.current(), args), len(args)

    def resumed(*inputs: Any) -> Any:
        with modes.only(None):
            context = moment.resume(inputs[len(inputs) - count :])
        with modes.only(RUNNER):
            return contexts.within(context, recompute, *inputs)

    frames.never_compile(resumed, nor_callees=False)
    return _as_disabled(resumed)


def _apply_reentrant(apply: Function, function: Function, args: Sequence[Any]) -> Any:
    """Gradients cross a reentrant checkpoint only in its arguments and results, so the streams join those."""
    if not modes.is_on() and not _is_running():
        return apply(_as_disabled(function) if contexts.disabled.get() else function, *args)
    context = contexts.current()
    if not _is_running() or not torch.is_grad_enabled():
        return contexts.within(context, function, *args)
    moment, count = _Moment(context, args), len(args)
    incoming = {index: streams.at for index, streams in enumerate(moment.streams) if streams is not None}
    with modes.only(None):
        extra = [
            item
            for hidden, streams in zip(args, moment.streams, strict=True)
            if streams is not None
            for item in taps.continued(streams, hidden, following.is_watched(context))
        ]
    outgoing: dict[int, ChainPosition] = {}
    live, alone = [context], [False]

    def run(*inputs: Any) -> Any:
        own, first = inputs[:count], bool(live)
        with modes.only(None):
            inner = live.pop() if first else moment.resume(own)
            if not first:
                _attach(inner, own, incoming, inputs[count:])
        with modes.only(RUNNER):
            result = contexts.within(inner, function, *own)
        alone[0] = not isinstance(result, tuple)
        results = (result,) if alone[0] else result
        with modes.only(None):
            found = [following.streams_behind(item, inner) if isinstance(item, Tensor) else None for item in results]
            outgoing.update({index: streams.at for index, streams in enumerate(found) if first and streams})
            if not all(found[index] for index in outgoing):
                raise MHCError(f"A reentrant checkpoint cannot recompute its streams, because {REENTRANT}.")
            pairs = (item for index in outgoing for item in (found[index].streams, found[index].gates))  # type: ignore[union-attr]
            return (*results, *pairs) if outgoing else result

    result = apply(_as_disabled(run), *args, *extra)
    if not outgoing:
        return result
    own = result[: -2 * len(outgoing)]
    with modes.only(None):
        _attach(context, own, outgoing, result[len(own) :])
    return own[0] if alone[0] else own


def _attach(
    context: Context, hidden: Sequence[Any], positions: dict[int, ChainPosition], pairs: Sequence[Tensor]
) -> None:
    for (index, at), streams, gates in zip(positions.items(), pairs[::2], pairs[1::2], strict=True):
        tensor, entry = hidden[index], context.tape.entries.get(id(hidden[index]))
        value = entry.value if entry is not None and entry.tensor() is tensor else leaf(tensor)
        context.tape.bind_streams(tensor, value, StreamState(at, streams, gates, tensor))
        following.materialize_streams(tensor, context)
