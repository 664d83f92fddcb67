"""The tape: for each live tensor of a forward pass, the ops that made it and the streams behind it.

A ``Value`` is the history, and holds no tensor. A ``PendingOp`` has what it takes to repeat an op on the streams, and
exists only from a site's result to the next layer. Both go when their tensor and all that was made from it have gone.
"""

import functools
import math
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_compile.compat import modules, tensors
from mhc_compile.errors import MHCError
from mhc_compile.passes import nodes
from mhc_compile.runtime import states, values
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.states import StreamState
from mhc_compile.runtime.values import INPUT, UNSEEN, Op, Value

_EDITED, _SAME, _ITEM = map(values.op_of, (nodes.edited, nodes.same, operator.getitem))


class PendingOp:
    state: StreamState | None = None  # where the streams have been brought up to here
    mask: Tensor | None = None  # of a dropout
    lost: str | None = None  # what has parted the tensor from its streams

    def __init__(
        self, value: Value, operands: Sequence[Tensor | None] = (), parents: Sequence["PendingOp"] = ()
    ) -> None:
        self.value, self.operands, self.parents = value, operands, parents
        self.versions = [None if item is None else tensors.version(item) for item in operands] if operands else []
        self.reached = bool(parents)  # streams may reach it; otherwise it is a sum that may yet open a chain
        self.grad = torch.is_grad_enabled()

    def operand(self, index: int) -> Tensor | None:
        tensor = self.operands[index]
        if tensor is not None and tensors.version(tensor) != self.versions[index]:
            raise MHCError(
                "A tensor that an op on the trunk used was changed in place before the next residual add, where that "
                "op is repeated on the streams. Change a copy of it, or change it after that add."
            )
        return tensor


class Entry(NamedTuple):
    tensor: weakref.ref[Tensor]
    value: Value
    pending: PendingOp | None
    version: int | None


class Tape:
    watched: bool | None = None  # whether the model has hooks, once that is known
    transformed: bool | None = None  # in a recomputation: whether the forward ran on ATen ops, which it must repeat
    selective = False  # and whether that lay inside a selective checkpoint
    log: list[Value] | None = None  # every value, in a dry run
    format1: Any = None  # the format1.recorded.Early of a pass that has such chains

    def __init__(self, observer: Any = None) -> None:
        self.entries: dict[int, Entry] = {}
        self.observer = observer  # told of each site and graph, for explain and diagnose
        # For each checkpoint that may be running: when it began, and the older entries that have been used since.
        self.checkpoints: list[tuple[int, dict[int, Entry]]] = []

    # The entries' callbacks refer to their table. This runs no Python code, in which a Ctrl-C would be swallowed.
    __del__ = property(operator.attrgetter("entries.clear"))

    def _live(self) -> list[tuple[int, Entry, Tensor]]:
        entries = self.entries.copy().items()
        return [(key, entry, tensor) for key, entry in entries if (tensor := entry.tensor()) is not None]

    def may_hold_streams(self) -> bool:
        """Whether any tensor may have some, or be a sum that could yet open a chain."""
        return bool(states.filed) or any([entry.pending for entry in self.entries.copy().values()])

    def bind(self, tensor: Tensor, value: Value, pending: PendingOp | None = None) -> Entry:
        key, entries = id(tensor), self.entries
        value.tensor, reference = weakref.ref(tensor), weakref.ref(tensor, functools.partial(entries.pop, key))
        entry = entries[key] = Entry(reference, value, pending, None if pending is None else tensors.version(tensor))
        return entry

    def bind_streams(self, tensor: Tensor, value: Value, streams: StreamState) -> Entry:
        pending = PendingOp(value)
        pending.state, pending.reached = streams, True
        return self.bind(tensor, value, pending)

    def bind_site(self, read: Tensor, streams: StreamState, call: Call) -> None:
        call.outside.found_sites = True
        self.bind_streams(read, leaf(read), streams)

    def entry(self, tensor: Tensor, call: Call) -> Entry:
        found = self.entries.get(id(tensor))
        if found is None or found.tensor() is not tensor:
            found = self._meet(tensor, call)
        for began, used in self.checkpoints:
            if found.value.serial < began and not found.value.static:
                used.setdefault(id(tensor), found)
        if (pending := found.pending) is not None:
            if found.version != tensors.version(tensor):
                return self._lose(tensor, states.EDITED, summary([found.value], tensor, call, is_layer=False))
            if pending.state is not None and pending.state.edge is None and tensor.grad_fn is not None:
                return self._lose(tensor, states.REENTRANT)
        return found

    def _lose(self, tensor: Tensor, cause: str, value: Value | None = None) -> Entry:
        pending = PendingOp(value or leaf(tensor))
        pending.lost, pending.reached = cause, True
        return self.bind(tensor, pending.value, pending)

    def _meet(self, tensor: Tensor, call: Call) -> Entry:
        """A tensor that no recorded op made: an input, a weight, or an alias that autograd or FSDP2 made."""
        if nn.parameter.is_lazy(tensor):
            return Entry(weakref.ref(tensor), Value(None, (), (), (), None, None), None, None)
        if isinstance(tensor, nn.Parameter) or self._is_weight(tensor, call):
            value = leaf(tensor)
            value.static, value.floor = True, math.inf
            return self.bind(tensor, value)
        if not tensor.is_floating_point():
            return self.bind(tensor, leaf(tensor))
        streams, original = states.receive(tensor), self._original(tensor)
        if isinstance(streams, str):
            return self._lose(tensor, streams)
        value = leaf(tensor) if original is None else alias(original.value, tensor, call)
        if streams is not None:
            return self.bind_streams(tensor, value, streams)
        value.is_unknown = original is None and not any([modules.keeps(item.module, tensor) for item in call.path])  # type: ignore[arg-type]
        return self.bind(
            tensor, value, PendingOp(value, (), [original.pending]) if original and original.pending else None
        )

    def _original(self, tensor: Tensor) -> Entry | None:
        local = tensors.local(tensor)
        if local is tensor and tensors.base(tensor) is tensor:
            return None
        base = tensors.base(local)
        for _, entry, other in reversed(self._live()):
            other = tensors.local(other)
            if tensors.base(other) is base and tensors.same_view(other, local):
                return entry
        return None

    def _is_weight(self, tensor: Tensor, call: Call) -> bool:
        """Buffers are plain tensors, and so are parameters under ``functional_call`` and export."""
        path: list[Any] = [outer.module for outer in call.path]
        if not path or any([modules.owns(module, tensor) for module in path]):
            return bool(path)
        if not (tensor.is_floating_point() or tensor.dtype is torch.bool):  # token ids are not worth a search
            return False
        if path[0] not in self._weights:
            self._weights[path[0]] = modules.plain_weights(path[0])
        return id(tensor) in self._weights[path[0]]

    @functools.cached_property
    def _weights(self) -> dict[nn.Module, set[int]]:
        return {}

    def describe(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call
    ) -> tuple[Value, list[Tensor], list[PendingOp]]:
        """The value of an op, its tensor operands, and what is held of those that streams may reach."""
        operands: list[Tensor] = []
        frozen = values.freeze(args, operands), values.freeze(kwargs.items(), operands) if kwargs else ()
        entries = [self.entry(operand, call) for operand in operands]
        value = Value(op, *frozen, [entry.value for entry in entries], None, call)
        return value, operands, [entry.pending for entry in entries if entry.pending is not None]

    def record(
        self, value: Value, operands: list[Any], parents: list[PendingOp], result: Any, keep: bool = False
    ) -> Any:
        """File an op's result. ``keep`` holds its operands even where no streams reach it. Returns what is kept."""
        op, pending = value.op, None
        assert op is not None and value.call is not None
        if self.log is not None:
            self.log.append(value)
        if op.is_layer:
            value.call.note_layer()
        target = operands[0] if operands and (result is operands[0] or op.name == "setitem") else None
        reached = op.may_be_step and any([parent.reached for parent in parents])
        is_scalar_add = op.is_add and len(operands) == 1 and target is None  # as sum([x, f(x)]) starts
        if reached or keep or (is_scalar_add and operands[0].is_floating_point()):
            # An entry must not keep its own tensor alive.
            pending = PendingOp(value, [None if item is target else item for item in operands], parents)
            pending.reached = reached
        if isinstance(result, Tensor):
            value.describe(result)
            self.bind(result, value, pending)
        elif result is not None:
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    part = self._derive(_ITEM, (INPUT, index), [value], item, value.call)
                    self.bind(item, part, pending and PendingOp(part, (None,), [pending]))
        if target is not None:
            self._spread_edit(value, pending, target, result is None)
        return pending

    def _derive(self, op: Op, args: tuple[Any, ...], inputs: list[Value], example: Tensor | None, call: Call) -> Value:
        value = Value(op, args, (), inputs, example, call)
        if self.log is not None:
            self.log.append(value)
        return value

    def _viewed(self, edit: Value, target: Tensor) -> list[Tensor]:
        """The tensors that an in-place op's target is a view of, and so changes too."""
        changed: list[Tensor] = []
        view = edit.inputs[0]
        while view.op is not None and (view.op.name in nodes.VIEWS or view.op.in_place or view.op is _EDITED):
            view = view.inputs[0]
            tensor = view.tensor and view.tensor()
            if (
                tensor is not None
                and id(tensor) in self.entries
                and not any(tensor is item for item in (target, *changed))
            ):
                if tensors.storage_id(tensor) != tensors.storage_id(target):
                    break
                changed.append(tensor)
        return changed

    def spread_site(self, add: Value, streams: StreamState, target: Tensor) -> None:
        """After an in-place site, the tensors that its target is a view of are new to the tape."""
        for tensor in self._viewed(add, target):
            self.entries.pop(id(tensor), None)
            states.send(target, streams)

    def _spread_edit(self, edit: Value, pending: PendingOp | None, target: Tensor, assigned: bool) -> None:
        for tensor in [*([target] if assigned else []), *self._viewed(edit, target)]:
            before = self.entries[id(tensor)]
            value = self._derive(_EDITED, (INPUT, INPUT), [before.value, edit], tensor, edit.call)  # type: ignore[arg-type]
            parents = [item for item in (before.pending, pending) if item is not None and item.reached]
            self.bind(tensor, value, PendingOp(value, (None, None), parents) if parents else None)

    def unseen(self, inputs: Iterable[Tensor], call: Call) -> Value:
        """Stands for an ``autograd.Function``, whose kernels may be invisible."""
        found = [self.entry(tensor, call).value for tensor in inputs]
        return self._derive(UNSEEN, (), found, None, call)

    def record_inside(self, function: Value, result: Any) -> None:
        for item in result if isinstance(result, tuple | list) else [result]:
            if isinstance(item, Tensor):
                self.record_unseen(item, [function], function.call)  # type: ignore[arg-type]

    def record_unseen(self, tensor: Tensor, inputs: list[Value], call: Call) -> Value:
        return self.bind(tensor, self._derive(UNSEEN, (), inputs, tensor, call)).value

    def record_inputs(self, given: Any, call: Call) -> None:
        """A call's arguments are older than all that it runs. The outermost's are not its weights."""
        is_outermost = call.parent is None or call.parent.parent is None
        for tensor in tensors.floats_among(given):
            self.entry(tensor, call.outside if is_outermost else call).value.is_unknown = False

    def record_call(self, call: Call, given: Any, result: Any, recorded: bool) -> None:
        """What a call has made where no op was seen depends on all that it was given."""
        inputs, history = tensors.floats_among(given), None
        for tensor in tensors.floats_among(result):
            known = self.entries.get(id(tensor))
            if recorded:
                is_new = known is None and self.entry(tensor, call).value.is_unknown
            else:  # a graph inside the call may have put its result on the tape
                is_new = known is None or (known.value.serial > call.serial and known.pending is None)
            if is_new and id(tensor) not in map(id, inputs):
                history = history or [self.entry(item, call).value for item in inputs]
                is_layer = self.log is None or any(weight.ndim > 1 for weight in call.module.parameters())  # type: ignore[union-attr]
                value = self.record_unseen(tensor, history, call)
                value.is_layer = value.is_branch = is_layer
                call.note_layer()

    def replace(self, tensor: Tensor, call: Call) -> None:
        """After an assignment to its ``data``, a tensor has other values, and no streams."""
        if isinstance(tensor, nn.Parameter):
            return
        value = self.record_unseen(tensor, [(before := self.entry(tensor, call)).value], call)
        if before.pending is not None:
            self._lose(tensor, states.REPLACED, value)


def leaf(tensor: Tensor) -> Value:
    return Value(None, (), (), (), tensor, None)


def alias(original: Value, tensor: Tensor, call: Call) -> Value:
    return Value(_SAME, (INPUT,), (), [original], tensor, call)


def summary(inputs: Sequence[Value], example: Tensor, call: Call, is_layer: bool) -> Value:
    """Stands for ops that ran in a graph."""
    value = Value(UNSEEN, (), (), inputs, example, call)
    value.is_layer = is_layer
    return value
