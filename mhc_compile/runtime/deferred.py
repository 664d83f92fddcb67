"""Ops on the trunk that wait to be recorded. Without gradients, most never are.

    y = self.attn(self.norm(h))     the norm's ops wait, and so does the branch's call
    h = h + y                       the norm's result has died, so all that is recorded is that y came from h

They are recorded before any other op is, and as soon as the tape is asked about one of their results.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.values import PLAIN, Op, Value

DeferredOp = tuple[Op, Sequence[Any], Mapping[str, Any], Call, int | None]  # the last is its result's version

_CONSTANT = PLAIN | {nn.Parameter}


class DeferredCall(NamedTuple):
    call: Call
    inputs: list[Value]
    deferred_inputs: set[int]  # by id
    outputs: list[weakref.ref[Tensor]]


class Deferred:
    """The ops that come from one hidden state and from parameters alone, and the calls of branches since."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden
        self.tensors = {id(hidden): hidden}  # and then each op's result
        self.ops: list[DeferredOp] = []
        self.calls: list[DeferredCall] = []

    def admits(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if op.is_add and type(args[-1]) not in PLAIN:  # it may be part of a site
            return False
        if kwargs:
            if kwargs.get("inplace") or "out" in kwargs:
                return False
            args = (*args, *kwargs.values())
        for item in args:
            if id(item) not in self.tensors and type(item) not in _CONSTANT and not _is_shape(item):
                return False
        return True

    def take_ops(self) -> list[tuple[Tensor, DeferredOp]]:
        """Those whose results live, in order. A call takes the operands of a dead result for its inputs.

        An op keeps its operands alive, so the newest are dropped first.
        """
        keys, results, live = list(self.tensors), list(map(weakref.ref, self.tensors.values())), []
        self.tensors.clear()
        while self.ops:
            op, key = self.ops.pop(), keys.pop()
            if (result := results.pop()()) is not None:
                live.append((result, op))
                continue
            for call in self.calls:
                if key in call.deferred_inputs:
                    call.deferred_inputs.update(map(id, op[1]), map(id, op[2].values()))
        return live[::-1]


def _is_shape(item: object) -> bool:
    return isinstance(item, tuple) and {*map(type, item)} == {int}
