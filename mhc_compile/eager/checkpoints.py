"""Activation checkpoints inside a recorded call. Their recomputation goes on from where the forward pass stood."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile.compat import checkpointing, frames, modes
from mhc_compile.discovery import growth
from mhc_compile.eager import following, taps
from mhc_compile.eager.runner import Runner
from mhc_compile.runtime import stack
from mhc_compile.runtime.carry import Carry, Head
from mhc_compile.runtime.stack import Context
from mhc_compile.runtime.tape import leaf

Function = Callable[..., Any]


def install(runner: Runner) -> None:
    """Outside a recorded call, checkpoints stay as they are."""
    checkpointing.adapt_recomputation(functools.partial(_adapt_recomputation, runner))
    checkpointing.adapt_reentrant(functools.partial(_apply_reentrant, runner))


class _Moment:
    """The forward pass as a checkpoint found it. It refers only to what came before, so it makes no cycle."""

    def __init__(self, context: Context, args: Sequence[Any]) -> None:
        with modes.only(None):
            self.streams = [following.settle(item, context) if isinstance(item, Tensor) else None for item in args]
            self.entries = [
                context.tape.entry(item, context.call) if isinstance(item, Tensor) else None for item in args
            ]
        for streams in filter(None, self.streams):
            streams.pinned = True
        self.context = Context(context.call.copy(), context.tape.copy(), context.options)
        self.context.tape.transformed = following.is_transformed(context)

    def resume(self, args: Sequence[Any]) -> Context:
        """A context for one recomputation, in which ``args`` stand for the forward's."""
        context = self.context._replace(call=self.context.call.copy(), tape=self.context.tape.copy())
        for item, entry in zip(args, self.entries, strict=True):
            if entry is not None and entry.tensor() is not item:
                context.tape.bind(item, entry.value, entry.held)
        return context


def _is_running() -> bool:
    if modes.is_on():
        return stack.current().tape.log is None
    return bool(growth.unrecorded) and any(call.unrecorded for call in stack.current().call.path)


def _adapt_recomputation(runner: Runner, recompute: Function, args: Sequence[Any]) -> Function:
    if not _is_running() or not torch.is_grad_enabled():
        return recompute
    moment, count = _Moment(stack.current(), args), len(args)

    def resumed(*inputs: Any) -> Any:
        with modes.only(None):
            context = moment.resume(inputs[len(inputs) - count :])
        with modes.only(runner):
            return stack.within(context, recompute, *inputs)

    frames.never_compile(resumed, nor_callees=False)
    return resumed


def _apply_reentrant(runner: Runner, apply: Function, function: Function, args: Sequence[Any]) -> Any:
    """Gradients cross a reentrant checkpoint only in its arguments and results, so the streams join those."""
    if not modes.is_on() and not _is_running():
        return apply(function, *args)
    context = stack.current()
    if not _is_running() or not torch.is_grad_enabled():
        return stack.within(context, function, *args)
    moment, count = _Moment(context, args), len(args)
    incoming = {index: streams.head for index, streams in enumerate(moment.streams) if streams is not None}
    with modes.only(None):
        extra = [
            item
            for hidden, streams in zip(args, moment.streams, strict=True)
            if streams is not None
            for item in (taps.streams_of(streams, hidden, following.is_watched(context)), streams.gates)
        ]
    outgoing: dict[int, Head] = {}
    live, alone = [context], [False]

    def run(*inputs: Any) -> Any:
        own, first = inputs[:count], bool(live)
        with modes.only(None):
            inner = live.pop() if first else moment.resume(own)
            if not first:
                _attach(inner, own, incoming, inputs[count:])
        with modes.only(runner):
            result = stack.within(inner, function, *own)
        alone[0] = not isinstance(result, tuple)
        results = (result,) if alone[0] else result
        with modes.only(None):
            found = [following.streams_behind(item, inner) if isinstance(item, Tensor) else None for item in results]
            outgoing.update({index: streams.head for index, streams in enumerate(found) if first and streams})
            pairs = (item for index in outgoing for item in (found[index].streams, found[index].gates))  # type: ignore[union-attr]
            return (*results, *pairs) if outgoing else result

    result = apply(run, *args, *extra)
    if not outgoing:
        return result
    own = result[: -2 * len(outgoing)]
    with modes.only(None):
        _attach(context, own, outgoing, result[len(own) :])
    return own[0] if alone[0] else own


def _attach(context: Context, hidden: Sequence[Any], heads: dict[int, Head], pairs: Sequence[Tensor]) -> None:
    for (index, head), streams, gates in zip(heads.items(), pairs[::2], pairs[1::2], strict=True):
        tensor, entry = hidden[index], context.tape.entries.get(id(hidden[index]))
        value = entry.value if entry is not None and entry.tensor() is tensor else leaf(tensor)
        context.tape.bind_streams(tensor, value, Carry(head, streams, gates, tensor))
        following.settle(tensor, context)
