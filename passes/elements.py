"""Read a graph backwards as arithmetic on one token's elements, whatever views and products spell it.

Tokens must lead every tensor and keep their order. A token's elements are numbered as they would lie in a contiguous
tensor, and so are all the elements of a parameter. Following such numbers through each op is exact.
"""

import math
import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from mhc_compile.compat import tensors
from mhc_compile.passes import nodes
from mhc_compile.passes.facts import Facts

CASTS = frozenset(["to", "type", "type_as", "float", "double", "half", "bfloat16"])
SUMS = frozenset(["sum", "mean", "matmul", "bmm", "mm", "linear", "einsum"])
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_RESHAPES = frozenset(
    ["view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"]
)
_STRIDED = frozenset(
    ["permute", "transpose", "t", "swapaxes", "movedim", "getitem", "select", "narrow", "expand", "broadcast_to"]
)
_SPLITS = frozenset(["split", "chunk", "unbind", "tensor_split", "split_with_sizes"])


class Miss(Exception):
    """The graph computes something else. The argument says what."""


class Ref(NamedTuple):
    """Some elements of a node that is no view. ``places`` holds their numbers, and may be broadcast."""

    node: fx.Node
    places: np.ndarray
    dtype: torch.dtype  # the narrowest that they had on their way

    def holds(self, node: fx.Node, index: np.ndarray) -> bool:
        return self.node is node and same(self.places, index)


class Sum(NamedTuple):
    """``factor·Σ`` of the product of the operands, over their last axis."""

    factor: float
    length: int
    operands: list[Ref]


def same(one: np.ndarray, other: np.ndarray) -> bool:
    fits = all(a == b or 1 in (a, b) for a, b in zip(one.shape[::-1], other.shape[::-1], strict=False))
    return fits and bool((one == other).all())


def op(node: fx.Node) -> str:
    """The name of one of torch's own pure ops. Another library's op may have any name."""
    target = str(getattr(node.target, "__module__", "")), getattr(node.target, "namespace", "aten")
    is_foreign = target[1] != "aten" or (target[0].startswith("torch._ops.") and target[0] != "torch._ops.aten")
    return "" if is_foreign or nodes.mutated(node) else nodes.name(node)


def is_reflected(node: fx.Node) -> bool:
    """As ``x.__rtruediv__(y)``, which has the name of ``x / y``."""
    return str(getattr(node.target, "__name__", node.target)).startswith("__r")


def sizes(node: fx.Node) -> tuple[int, ...]:
    shape: Any = nodes.shape(node)
    if not all(isinstance(size, int) for size in shape):
        raise Miss("a size depends on the data")
    return shape


def count(shape: Sequence[Any]) -> Any:
    return math.prod(map(tensors.expression, shape))


def number(value: Any) -> float | None:
    """The value of a scalar argument. A symbolic one is fixed by a guard."""
    value = nodes.example(value) if isinstance(value, fx.Node) else value
    is_number = isinstance(value, int | float | torch.SymFloat | torch.SymInt) and tensors.hint(value) is not None
    return float(value) if is_number else None


def _is_binary(node: fx.Node) -> bool:
    return len(node.args) == 2 and not node.kwargs and not (op(node) == "div" and is_reflected(node))


def _strides(shape: Sequence[int]) -> list[int]:
    return [0 if size == 1 else math.prod(shape[dim + 1 :]) for dim, size in enumerate(shape)]


def _hinted(value: Any) -> Any:
    def hint(node: fx.Node) -> int:
        if (
            not isinstance(nodes.example(node), int | torch.SymInt)
            or (size := tensors.hint(nodes.example(node))) is None
        ):
            raise Miss("a tensor is indexed by data")
        return size

    return fx.map_arg(value, hint)


def _call(node: fx.Node, first: Any) -> Any:
    rest, keywords = _hinted((node.args[1:], node.kwargs))
    function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    return function(first, *rest, **keywords)


def _labels(node: fx.Node) -> tuple[list[fx.Node], list[str], str]:
    """A sum or a matrix product as an einsum: its operands, their labels, and the result's."""
    name, letters = op(node), string.ascii_uppercase
    operands = [item for item in tensors.tree_leaves((node.args, node.kwargs)) if nodes.is_tensor(item)]
    ranks, rank = [len(sizes(item)) for item in operands], len(sizes(node))
    if name in ("sum", "mean") and len(ranks) == 1:
        dims = _hinted(nodes.argument(node, "dim", node.kwargs.get("axis"), 1))
        summed = {dim % max(ranks[0], 1) for dim in ([dims] if isinstance(dims, int) else dims or range(ranks[0]))}
        kept = ("_" * (rank == ranks[0]) if dim in summed else letters[dim] for dim in range(ranks[0]))
        return operands, [letters[: ranks[0]]], "".join(kept)
    if name == "einsum" and isinstance(node.args[0], str) and "->" in node.args[0]:
        terms = node.args[0].replace(" ", "").replace("->", ",").split(",")
        batch = string.digits
    elif name == "linear" and not node.kwargs.keys() - {"bias"} and ranks[1:2] == [2]:
        operands, ranks, terms, batch = operands[:2], ranks[:2], ["...k", "jk", "...j"], letters
    elif name in ("matmul", "bmm", "mm") and not node.kwargs and len(ranks) == 2 <= min(ranks):
        terms, batch = ["...ik", "...kj", "...ij"], letters
    else:
        raise Miss(f"this form of {name} is not known")
    spelled = [
        term.replace("...", batch[: size - len(term) + 3][::-1])
        for term, size in zip(terms, [*ranks, rank], strict=True)
    ]
    return operands, spelled[:-1], spelled[-1]


def summed_length(node: fx.Node) -> int:
    operands, labels, result = _labels(node)
    return math.prod(_summed(operands, labels, result).values())


def _summed(operands: Sequence[fx.Node], labels: Sequence[str], result: str) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for operand, own in zip(operands, labels, strict=True):
        for label, size in zip(own, sizes(operand), strict=True):
            if label not in result:
                lengths[label] = max(size, lengths.get(label, 1))
    return lengths


class Elements:
    """``seen`` gathers the ops that have been looked through."""

    def __init__(self, facts: Facts, tokens: Any) -> None:
        self.facts, self.tokens = facts, tokens
        self.seen: set[fx.Node] = set()

    def is_static(self, ref: Ref) -> bool:
        return ref.node in self.facts.static

    def _token_axes(self, node: fx.Node) -> int:
        if node in self.facts.static:
            return 0
        shape = nodes.example(node).shape
        found = next((end for end in range(len(shape) + 1) if count(shape[:end]) == self.tokens), None)
        if found is None:
            raise Miss("its tensors do not all start with the same token axes")
        return found

    def own_shape(self, node: fx.Node) -> tuple[int, ...]:
        return sizes(node)[self._token_axes(node) :]

    def size(self, node: fx.Node) -> int:
        return math.prod(self.own_shape(node))

    def whole(self, node: fx.Node, *shape: int) -> Ref:
        if self.size(node) != math.prod(shape):
            raise Miss("a tensor has another size")
        return Ref(node, np.arange(math.prod(shape)).reshape(shape), nodes.example(node).dtype)

    def _follow(self, result: Ref, source: fx.Node, strides: Sequence[int], offset: Any = 0) -> Ref:
        """The source's elements, where a step along each of the result's axes moves by these strides."""
        axes, shape = self._token_axes(result.node), sizes(result.node)
        step = 0 if source in self.facts.static else self.size(source)
        pairs = zip(shape[:axes], strides, _strides(shape[:axes]), strict=False)
        if any(size != 1 and stride != step * wanted for size, stride, wanted in pairs):
            raise Miss("it mixes or reorders tokens")
        index = np.zeros((1,) * result.places.ndim, np.int64) + offset
        for size, stride, own in zip(shape[axes:], strides[axes:], _strides(shape[axes:]), strict=True):
            if own and stride:
                index = index + result.places // own % size * stride
        return Ref(source, index, nodes.example(source).dtype)

    def _through_view(self, ref: Ref) -> Ref | None:
        node, name = ref.node, op(ref.node)
        source: Any = node.args[0] if node.args else None
        split = None
        if name == "getitem" and isinstance(source, fx.Node) and op(source) in _SPLITS and source.args:
            split, source = source, source.args[0]
        if not nodes.is_float(source):
            return None
        before, after = nodes.example(source), nodes.example(node)
        if name in CASTS or name in _RESHAPES:
            kept = before.dtype == after.dtype or (name in CASTS and before.dtype in _DTYPES and after.dtype in _DTYPES)
            if not kept or nodes.device(source) != nodes.device(node):
                return None
            self.size(source)
            return Ref(source, ref.places, before.dtype)
        if name not in _STRIDED and (name, node.args[1:]) not in (("getattr", ("T",)), ("getattr", ("mT",))):
            return None
        blank = torch.empty(sizes(source), device="meta")
        view = _call(node, blank if split is None else _call(split, blank))
        if tensors.storage_id(view) != tensors.storage_id(blank):
            return None
        found = self._follow(ref, source, view.stride(), view.storage_offset())
        self.seen.update([split] if split else [])
        return found

    def resolve(self, ref: Ref) -> Ref:
        """The same elements, where they were before any view or cast that keeps tokens apart."""
        while True:
            try:
                earlier = self._through_view(ref)
            except Miss:
                earlier = None
            if earlier is None:
                return ref
            self.seen.add(ref.node)
            ref = earlier._replace(dtype=min(ref.dtype, earlier.dtype, key=operator.attrgetter("itemsize")))

    def operand(self, ref: Ref, source: Any) -> Ref:
        """The elements of a broadcast operand that these elements of the result come from."""
        if not nodes.is_float(source):
            raise Miss(f"{op(ref.node)} has an operand that is no floating-point tensor")
        self.seen.add(ref.node)
        strides = _strides(sizes(source))
        return self.resolve(self._follow(ref, source, [0] * (len(sizes(ref.node)) - len(strides)) + strides))

    def pair(self, ref: Ref, name: str) -> list[Ref] | None:
        """The two tensors of an elementwise op of this name."""
        node = ref.node
        if op(node) != name or not _is_binary(node) or not all(map(nodes.is_tensor, node.args)):
            return None
        return [self.operand(ref, item) for item in node.args]

    def affine(self, ref: Ref, adds: bool = True) -> tuple[float, float, Ref]:
        """The elements as ``gain·inner + offset``, for Python numbers."""
        gain, offset = 1.0, 0.0
        while (name := op(ref.node)) in ("mul", "div", *["add", "radd"] * adds) and _is_binary(ref.node):
            first, second = ref.node.args
            if name != "div" and not nodes.is_tensor(first):
                first, second = second, first
            if not nodes.is_tensor(first) or (value := number(second)) is None or (name, value) == ("div", 0):
                break
            if name in ("mul", "div"):
                gain *= value if name == "mul" else 1 / value
            else:
                offset += gain * value
            ref = self.operand(ref, first)
        return gain, offset, ref

    def sum(self, ref: Ref) -> Sum | None:
        """A sum, a mean or a matrix product. A bias is left to the caller."""
        if op(ref.node) not in SUMS:
            return None
        operands, labels, result = _labels(ref.node)
        summed, found = _summed(operands, labels, result), []
        length = math.prod(summed.values())
        for operand, own in zip(operands, labels, strict=True):
            if len(set(own)) < len(own) or not nodes.is_float(operand):
                raise Miss("a product takes a diagonal, or whole numbers")
            strides = dict(zip(own, _strides(sizes(operand)), strict=True))
            along = np.zeros(1, np.int64)
            for label, size in summed.items():
                along = (along[:, None] + np.arange(size) * strides.get(label, 0)).ravel()
            wider = ref._replace(places=ref.places[..., None])
            found.append(self.resolve(self._follow(wider, operand, [strides.get(label, 0) for label in result], along)))
        self.seen.add(ref.node)
        return Sum(1 / length if op(ref.node) == "mean" else 1, length, found)

    def products(self, ref: Ref) -> Sum | None:
        """A sum of products of two tensors. A lone product is a sum of one."""
        if (both := self.pair(ref._replace(places=ref.places[..., None]), "mul")) is not None:
            return Sum(1, 1, both)
        total = self.sum(ref)
        if total is None or total.factor != 1 or has_bias(ref.node):
            return None
        both = total.operands if len(total.operands) > 1 else self.pair(total.operands[0], "mul")
        return total._replace(operands=both) if both is not None and len(both) == 2 else None


def has_bias(node: fx.Node) -> bool:
    return op(node) == "linear" and nodes.argument(node, "bias", None, 2) is not None
