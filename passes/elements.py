"""Read a graph backwards as arithmetic on one token's elements, whatever views and products spell it.

Elements are numbered as they would lie in a contiguous tensor. Following those of the first token through each op, with
the distance from one token to the next, is exact. Tokens may lie on any axes, but must keep their order.
"""

import math
import operator
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from mhc_compile.compat import tensors
from mhc_compile.gates import layouts
from mhc_compile.gates.layouts import Factor, Factors
from mhc_compile.passes import nodes
from mhc_compile.passes.facts import Facts

CASTS = frozenset(["to", "type", "type_as", "float", "double", "half", "bfloat16"])
SUMS = frozenset(["sum", "mean", "matmul", "bmm", "mm", "linear", "einsum"])
_NORMS = frozenset(["norm", "linalg_norm", "linalg_vector_norm"])
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
RESHAPES = frozenset(
    ["view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"]
)
_STRIDED = frozenset([*nodes.TRANSPOSITIONS, "getitem", "select", "narrow", "expand", "expand_as", "broadcast_to"])
_SPLITS = frozenset(["split", "chunk", "unbind", "tensor_split", "split_with_sizes"])
_REORDERS = "it mixes or reorders tokens"


class Miss(Exception):
    """The graph computes something else. The argument says what."""


class Ref(NamedTuple):
    """Some elements of a node. ``places`` holds their numbers in the first token, and may be broadcast."""

    node: fx.Node
    places: np.ndarray
    steps: tuple[int, ...]  # from one token to the next, along each token axis. All 0 if tokens share the elements.
    dtype: torch.dtype  # the narrowest that they had on their way
    is_shared: bool = False  # something else uses the node, or a view on the way


@dataclass(frozen=True, eq=False)
class Values:
    """Elements of a node that each token has, numbered without regard to the other tokens."""

    node: fx.Node
    factors: Factors
    index: np.ndarray
    dtype: torch.dtype

    @property
    def key(self) -> tuple[Any, ...]:
        return self.node, self.factors, self.index.shape, self.index.tobytes()

    @property
    def size(self) -> int:
        """Of all the node's elements that one token has."""
        return layouts.own_size(self.factors)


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
    return str(getattr(node.target, "__name__", node.target)).startswith(("__r", "rsub"))


def sizes(node: fx.Node) -> tuple[int, ...]:
    shape: Any = nodes.shape(node)
    if not all(isinstance(size, int) for size in shape):
        raise Miss("a size depends on the data")
    return shape


def users(node: fx.Node) -> list[fx.Node]:
    """Those that take more than its shape."""
    return [user for user in node.users if user.op == "output" or nodes.carries_tensors(user)]


def is_copy(node: fx.Node) -> bool:
    """Whether the node has the elements of its first argument, in their order, and at most rounds them."""
    source, name = node.args[0] if node.args else None, op(node)
    if not isinstance(source, fx.Node) or not nodes.is_float(source) or not nodes.is_float(node):
        return False
    if nodes.device(source) != nodes.device(node):
        return False
    before, after = nodes.example(source).dtype, nodes.example(node).dtype
    if name == "dropout":
        return (
            nodes.argument(node, "p", None, 1) == 0
            or nodes.argument(node, "training", node.kwargs.get("train"), 2) is False
        )
    return before in _DTYPES and after in _DTYPES if name in CASTS else name in RESHAPES and before == after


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
    if op(node) == "expand_as":
        return first.expand(sizes(node))
    rest, keywords = _hinted((node.args[1:], node.kwargs))
    function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    return function(first, *rest, **keywords)


def _labels(node: fx.Node) -> tuple[list[fx.Node], list[str], str]:
    """A sum or a matrix product as an einsum: its operands, their labels, and the result's."""
    name, letters = op(node), string.ascii_uppercase
    operands = [item for item in tensors.tree_leaves((node.args, node.kwargs)) if nodes.is_tensor(item)]
    ranks, rank = [len(sizes(item)) for item in operands], len(sizes(node))
    if name in ("sum", "mean", *_NORMS) and len(ranks) == 1:
        dims = _hinted(nodes.argument(node, "dim", node.kwargs.get("axis"), 1 + (name in _NORMS)))
        summed = {dim % max(ranks[0], 1) for dim in ([dims] if isinstance(dims, int) else dims or range(ranks[0]))}
        kept = ("_" * (rank == ranks[0]) if dim in summed else letters[dim] for dim in range(ranks[0]))
        return operands, [letters[: ranks[0]]], "".join(kept)
    if name == "einsum" and isinstance(node.args[0], str) and "->" in node.args[0]:
        terms = node.args[0].replace(" ", "").replace("->", ",").split(",")
        batch = string.digits
    elif name == "linear" and not node.kwargs.keys() - {"bias"} and ranks[1:2] == [2]:
        operands, ranks, terms, batch = operands[:2], ranks[:2], ["...k", "jk", "...j"], letters
    elif name in ("matmul", "bmm", "mm", "baddbmm") and not node.kwargs and min(ranks[-2:]) >= 2:
        operands, ranks, terms, batch = operands[-2:], ranks[-2:], ["...ik", "...kj", "...ij"], letters
    else:
        raise Miss(f"this form of {name} is not known")
    spelled = [
        term.replace("...", batch[: size - len(term) + 3][::-1])
        for term, size in zip(terms, [*ranks, rank], strict=True)
    ]
    return operands, spelled[:-1], spelled[-1]


def is_permuting_einsum(node: fx.Node) -> bool:
    if op(node) != "einsum" or not isinstance(node.args[0], str) or not nodes.is_float(node):
        return False
    before, _, after = node.args[0].replace(" ", "").partition("->")
    return sorted(before) == sorted(after)


def is_euclidean_norm(node: fx.Node) -> bool:
    if (name := op(node)) not in _NORMS:
        return False
    order = nodes.argument(node, "p" if name == "norm" else "ord", None, 1)
    dims = nodes.argument(node, "dim", None, 2)
    return order in (None, "fro") or (order == 2 and (name != "linalg_norm" or isinstance(dims, int)))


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
    """``tokens`` are the sizes of the token axes, none of them 1. ``seen`` gathers the ops that were looked through."""

    def __init__(self, facts: Facts, tokens: Sequence[int]) -> None:
        self.facts, self.tokens = facts, tuple(tokens)
        self.seen: set[fx.Node] = set()
        self.numbers: list[Any] = []  # the symbolic ones that were taken at their present values

    def is_static(self, ref: Ref) -> bool:
        return ref.node in self.facts.static and not any(ref.steps)

    def number(self, value: Any) -> float | None:
        """The value of a scalar argument."""
        value = nodes.example(value) if isinstance(value, fx.Node) else value
        if not isinstance(value, int | float | torch.SymFloat | torch.SymInt) or (hint := tensors.hint(value)) is None:
            return None
        self.numbers += [] if hint is value else [value]
        return float(hint)

    def whole(self, node: fx.Node, before: int = 1, axes: int | None = None) -> Ref:
        """All of each token's elements. ``before`` of them lie outside the last ``axes`` token axes, by default all."""
        total, tokens = math.prod(sizes(node)), math.prod(self.tokens)
        if total % (tokens * before):
            raise Miss("a tensor has another size")
        split, after = len(self.tokens) - (len(self.tokens) if axes is None else axes), total // (tokens * before)
        strides = _strides([*self.tokens[:split], before, *self.tokens[split:], after])
        places = (np.arange(before)[:, None] * strides[split] + np.arange(after)).ravel()
        return Ref(node, places, (*strides[:split], *strides[split + 1 : -1]), nodes.example(node).dtype)

    def values(self, ref: Ref) -> Values:
        outer, factors, index = math.prod(sizes(ref.node)), [], ref.places
        for step, count in zip(ref.steps, self.tokens, strict=True) if any(ref.steps) else ():
            if not step or outer % (step * count) or (index // step % count).any():
                raise Miss(_REORDERS)
            factors += [Factor(outer // (step * count), False), Factor(count, True)]
            outer, index = step, index // (step * count) * step + index % step
        return Values(ref.node, layouts.merged([*factors, Factor(outer, False)]), index, ref.dtype)

    def _follow(self, result: Ref, source: fx.Node, strides: Sequence[int], offset: Any = 0) -> Ref:
        """The source's elements, where a step along each of the result's axes moves by these strides."""
        shape = sizes(result.node)
        axes = [axis for axis in zip(shape, _strides(shape), strides, strict=True) if axis[1]]
        places = np.zeros((1,) * result.places.ndim, np.int64) + offset
        for size, own, stride in axes:
            places = places + result.places // own % size * stride if stride else places
        steps = tuple(step and _moved(step, count, axes) for step, count in zip(result.steps, self.tokens, strict=True))
        found = Ref(source, places, steps, nodes.example(source).dtype, len(users(source)) > 1)
        self.values(found)
        return found

    def _through_view(self, ref: Ref) -> Ref | None:
        node, name = ref.node, op(ref.node)
        source: Any = node.args[0] if node.args else None
        if is_copy(node):
            return Ref(source, ref.places, ref.steps, nodes.example(source).dtype, len(users(source)) > 1)
        if is_permuting_einsum(node):
            source = tensors.tree_leaves(node.args[1:])[0]
            return self._follow(
                ref, source, torch.einsum(node.args[0], torch.empty(sizes(source), device="meta")).stride()
            )
        split = None
        if name == "getitem" and isinstance(source, fx.Node) and op(source) in _SPLITS and source.args:
            split, source = source, source.args[0]
        if not nodes.is_float(source) or (any(ref.steps) and nodes.elements(source) > nodes.elements(node)):
            return None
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
            dtype = min(ref.dtype, earlier.dtype, key=operator.attrgetter("itemsize"))
            ref = earlier._replace(dtype=dtype, is_shared=ref.is_shared or earlier.is_shared)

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

    def scaled(self, ref: Ref) -> tuple[float, Ref] | None:
        """The elements as a Python number times others."""
        if (name := op(ref.node)) not in ("mul", "div") or not _is_binary(ref.node):
            return None
        first, second = ref.node.args if name == "div" or nodes.is_tensor(ref.node.args[0]) else ref.node.args[::-1]
        if not nodes.is_tensor(first) or not (value := self.number(second)):
            return None
        return value if name == "mul" else 1 / value, self.operand(ref, first)

    def sum(self, ref: Ref) -> Sum:
        """What a sum, a mean, a norm or a matrix product adds up. A bias is left to the caller."""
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
        if op(ref.node) not in SUMS or (total := self.sum(ref)).factor != 1 or has_bias(ref.node):
            return None
        both = total.operands if len(total.operands) > 1 else self.pair(total.operands[0], "mul")
        return total._replace(operands=both) if both is not None and len(both) == 2 else None


def _moved(step: int, count: int, axes: Sequence[tuple[int, int, int]]) -> int:
    """A token axis's step in the source. Each of the result's ``axes`` has a size, a stride, and one in the source."""
    first = expected = None
    for size, own, stride in reversed(axes):
        low, high = max(step, own), min(step * count, own * size)
        if low < high:
            moved = stride * (low // own)
            if low % own or low % step or high % low or own * size % high or expected not in (None, moved):
                raise Miss(_REORDERS)
            first, expected = moved if first is None else first, moved * (high // low)
    return first or 0


def has_bias(node: fx.Node) -> bool:
    return op(node) == "linear" and nodes.argument(node, "bias", None, 2) is not None
