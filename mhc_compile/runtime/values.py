"""What the tape keeps of each op: its form, its inputs and its result's shape, but no tensor."""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mhc_compile.compat import tensors
from mhc_compile.passes import facts, nodes, trunk
from mhc_compile.runtime.calls import Call, serials

Position = tuple[tuple[CodeType, int] | nodes.Line, ...]  # source lines, outermost first

_TENSOR_ATTRIBUTES = ("T", "mT", "H", "mH", "data", "real", "imag")
_QUERY = re.compile(r"size|dim|ndimension|numel|stride|len|item|tolist|hash|is_[a-z_]+|_?set_grad_enabled")


class Op(NamedTuple):
    """A function that the recorder meets, as an FX node would have it."""

    function: Callable[..., Any]
    kind: str
    target: Any
    name: str
    attribute: str | None  # where it reads one, as x.T does
    in_place: bool
    is_add: bool
    is_layer: bool
    is_dropout: bool
    may_be_step: bool
    sets_data: bool  # it is an assignment to a tensor's data attribute
    is_query: bool  # it only asks about a tensor


@functools.lru_cache(maxsize=4096)
def op_of(function: Any) -> Op:
    spelled = getattr(function, "__name__", "")
    attribute = getattr(function.__self__, "__name__", None) if spelled == "__get__" else None
    is_method = any(getattr(cls, spelled, None) is function for cls in Tensor.__mro__[:2])
    target = getattr if attribute else spelled if is_method else function
    name = nodes.target_name(target)
    is_layer = facts.LAYER.fullmatch(name) is not None
    is_opaque = not name or hasattr(function, "namespace") or hasattr(function, "overloads")
    kind = "call_method" if is_method else "call_function"
    may_be_step = function in (nodes.edited, nodes.same) or not (is_layer or is_opaque)
    in_place, is_add = nodes.is_in_place(target), name in ("add", "radd", "addcmul")
    is_query = attribute not in _TENSOR_ATTRIBUTES if attribute else _QUERY.fullmatch(name) is not None
    is_dropout = trunk.DROPOUT.fullmatch(name) is not None
    sets_data = spelled == "__set__" and function.__self__.__name__ == "data"
    flags = in_place, is_add, is_layer, is_dropout, may_be_step, sets_data, is_query
    return Op(function, kind, target, name, attribute, *flags)


def changes_something(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> bool:
    """Whether an op made or edited a tensor. A cast to the same dtype returns its input, and does neither."""
    if isinstance(result, Tensor):
        return not args or result is not args[0] or op.in_place or bool(kwargs.get("inplace")) or "out" in kwargs
    if isinstance(result, tuple | list):
        return any([isinstance(item, Tensor) for item in result])
    return op.name == "setitem"


UNSEEN = op_of(nodes.unseen)
_FLOOR = operator.attrgetter("floor")


class Value:
    """One tensor as one op left it. A leaf has no op: it came from outside, or is a site's result."""

    position: Position = ()  # of an add
    static = False  # a parameter or buffer
    is_layer: bool | None = None  # where the op does not tell
    is_branch = False  # it stands for a whole call that was not recorded
    is_open = False  # a sum that a further summand may yet make a site
    is_unknown = False  # a leaf that may have been made during the pass, where no op could be seen
    tensor: Callable[[], Tensor | None] | None = None  # a weak reference
    shape: Sequence[Any] | None = None  # None for several results, or none
    key: Any = None

    def __init__(
        self,
        op: Op | None,
        args: tuple[Any, ...],
        kwargs: tuple[Any, ...],
        inputs: Sequence["Value"],
        example: Tensor | None,
        call: Call | None,
    ) -> None:
        self.op, self.args, self.kwargs, self.inputs, self.call = op, args, kwargs, inputs, call
        self.serial = next(serials)
        # The oldest value that trunk ops could lead from. An add's verdict depends on nothing older.
        self.floor: float = min(map(_FLOOR, inputs), default=math.inf) if op and op.may_be_step else self.serial
        if example is not None:
            self.describe(example)

    def is_function_of(self, other: "Value") -> bool:
        """Whether it was made from the other by ops that are no layers."""
        earlier = [*self.inputs] if self.serial > other.serial and not self._is_layer else []
        for value in earlier:
            if value is other:
                return True
            if value.serial > other.serial and not value._is_layer:
                earlier += [item for item in value.inputs if item not in earlier]
        return False

    @property
    def _is_layer(self) -> bool:
        return bool(self.op and self.op.is_layer) if self.is_layer is None else self.is_layer

    def become_unseen(self, inputs: Sequence["Value"]) -> None:
        self.op, self.args, self.kwargs, self.inputs = UNSEEN, (), (), inputs

    def describe(self, example: Tensor) -> None:
        self.shape, self.dtype, self.device = example.shape, example.dtype, example.device
        self.requires_grad, self.key = example.requires_grad, None
        self.spread = None if type(example) is Tensor else tensors.placement(example)


class _List(tuple[Any, ...]):
    pass


class _Slice(tuple[Any, ...]):
    pass


class _Constant:
    """An argument that detection does not look into, or a symbolic number, which it takes by its present value."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = tensors.hint(value) if isinstance(value, torch.SymInt) else None

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self.key == other.key


INPUT = object()  # in frozen arguments: the next tensor
_PLAIN = frozenset({int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format})


def freeze(items: Any, found: list[Tensor]) -> tuple[Any, ...]:
    """Arguments in a form that can be hashed. Their tensors go to ``found``."""
    frozen = []
    for item in items:
        kind = type(item)
        if kind in _PLAIN:
            frozen.append(item)
        elif isinstance(item, Tensor):
            found.append(item)
            frozen.append(INPUT)
        elif isinstance(item, np.floating | np.integer):
            frozen.append(item.item())
        elif isinstance(item, list):  # FX has a subclass
            frozen.append(_List(freeze(item, found)))
        elif kind is slice:
            frozen.append(_Slice(freeze((item.start, item.stop, item.step), found)))
        else:
            frozen.append(freeze(item, found) if isinstance(item, tuple) else _Constant(item))
    return tuple(frozen)


def thaw(frozen: Any, inputs: Iterator[Any], exact: bool) -> Any:
    """The inverse of ``freeze``. Unless ``exact``, constants are as detection sees them."""
    if frozen is INPUT:
        return next(inputs)
    if isinstance(frozen, tuple):
        items = [thaw(item, inputs, exact) for item in frozen]
        return items if type(frozen) is _List else slice(*items) if type(frozen) is _Slice else tuple(items)
    if type(frozen) is _Constant:
        return frozen.value if exact else frozen.key
    return frozen
