"""The wide parts of a model's own connections: a write ``Σⱼ resᵢⱼ·Xⱼ + postᵢ·y``, and a read ``Σᵢ preᵢ·Xᵢ``."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from mhc_compile.compat import tensors
from mhc_compile.gates import layouts
from mhc_compile.options import MAX_STREAMS
from mhc_compile.passes import nodes
from mhc_compile.passes.elements import (
    CASTS,
    SUMS,
    Elements,
    Miss,
    Ref,
    Sum,
    Values,
    is_copy,
    op,
    same,
    sizes,
    summed_length,
    users,
)
from mhc_compile.passes.facts import Facts

ADDS = ("add", "addcmul", "baddbmm")
_REACH = 24  # how many nodes of a sum are searched for an outer product


@dataclass(eq=False)
class Read:
    result: Values  # [C]
    streams: Values  # [n, C]
    pre: Values  # [n]
    elements: Elements


@dataclass(eq=False)
class Write:
    result: Values  # [n, C], with the dtype that the model keeps it in
    streams: Values
    branches: list[Values]  # y is their sum
    post: Values
    res: Values | None  # [n, n]
    elements: Elements

    @property
    def add(self) -> fx.Node:
        return self.result.node

    @property
    def gates(self) -> list[Values]:
        return [self.post] if self.res is None else [self.post, self.res]


def streams_of(ref: Ref, elements: Elements, n: int, width: int) -> Values | None:
    """For places ``[n, C]``: whether they are all of a token's values, or n copies of them."""
    found, index = elements.values(ref), np.arange(n * width)
    has_tokens = layouts.has_tokens(found.factors) or not elements.tokens
    for whole in (index.reshape(n, width), index.reshape(width, n).T, index[None, :width]):
        if has_tokens and not elements.is_static(ref) and found.size == whole.size and same(found.index, whole):
            return Values(ref.node, found.factors, np.broadcast_to(whole, (n, width)).copy(), ref.dtype)
    return None


def _along(ref: Ref, elements: Elements, axes: tuple[int, ...], shape: tuple[int, ...]) -> Values | None:
    """The values along these axes of ``shape``, if they are the same along the others."""
    first = ref.places[tuple(slice(None if axis in axes else 1) for axis in range(len(shape)))]
    if not same(first, ref.places):
        return None
    wanted = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return elements.values(ref._replace(places=np.broadcast_to(first, wanted).reshape([shape[axis] for axis in axes])))


def _either_way(total: Sum | None) -> list[list[Ref]]:
    return [total.operands, total.operands[::-1]] if total is not None and len(total.operands) == 2 else []


def find_read(node: fx.Node, facts: Facts) -> Read:
    shape, n = [size for size in sizes(node) if size != 1], summed_length(node)
    if not 2 <= n <= MAX_STREAMS or not shape or 0 in shape:
        raise Miss("it is no read")
    elements, width = Elements(facts, shape[:-1]), shape[-1]
    for weights, values in _either_way(elements.products(whole := elements.whole(node))):
        pre = _along(weights, elements, (1,), (width, n))
        if pre and (streams := streams_of(values._replace(places=values.places.T), elements, n, width)):
            return Read(elements.values(whole), streams, pre, elements)
    raise Miss("it is no read")


def summands(add: fx.Node) -> list[fx.Node]:
    """The add, and the adds, views and products that spell its sum."""
    found = [add]
    for node in found:
        if node is add or op(node) in (*ADDS, *nodes.VIEWS, "dropout") or is_copy(node):
            inputs = (item for item in node.all_input_nodes if nodes.is_float(item) and len(users(item)) == 1)
            found += [item for item in inputs if item not in found and len(found) < _REACH]
    return found


def outer_sizes(add: fx.Node) -> list[tuple[int, int]]:
    """The n and C of each outer product in a sum."""
    total, found = math.prod(sizes(add)), []
    for node in summands(add):
        operands = [_unexpanded(item) for item in tensors.tree_leaves(node.args) if nodes.is_float(item)][-2:]
        is_product = op(node) in ("mul", "addcmul", "baddbmm", *SUMS) and len(operands) == 2
        for gates, branch in (operands, operands[::-1]) if is_product and nodes.elements(node) == total > 0 else ():
            n, width = total // nodes.elements(branch), total // nodes.elements(gates)
            width = sizes(branch)[-1] if nodes.elements(gates) == n and sizes(branch) else width
            if 2 <= n <= MAX_STREAMS and width > 1 and n * nodes.elements(branch) == total and not total % (n * width):
                found.append((n, width))
    return list(dict.fromkeys(found))


def _unexpanded(node: fx.Node) -> fx.Node:
    while op(node) in ("expand", "expand_as", "broadcast_to"):
        node = node.all_input_nodes[0]
    return node


def _arrangements(add: fx.Node, n: int, width: int, facts: Facts) -> Iterator[tuple[Elements, Ref]]:
    """Each way in which n streams could lie in the sum, the usual one first. Its places are ``[n, C]``."""
    edges = [math.prod(sizes(add)[axis:]) for axis in range(len(sizes(add)) + 1)]
    for stride in dict.fromkeys([width, *(edge // n for edge in edges if not edge % n), *edges]):
        channel = n if stride == 1 else 1
        cuts = sorted({*edges, stride, stride * n, channel, channel * width}, reverse=True)
        spans = list(itertools.pairwise(cuts))
        if (stride == 1 or stride >= width) and cuts[0] == edges[0] and not any(high % low for high, low in spans):
            own = (stride, stride * n), (channel, channel * width)
            tokens = [(high // low, low) for high, low in spans if not any(a <= low < b for a, b in own)]
            places = np.arange(n)[:, None] * stride + np.arange(width) * channel
            ref = Ref(add, places, tuple(step for _, step in tokens), _kept_dtype(add))
            yield Elements(facts, [count for count, _ in tokens]), ref


def find_write(add: fx.Node, facts: Facts) -> Write:
    """Without a matrix, streams and channels could swap roles. The channels are then taken to be the inner axis."""
    misses: list[tuple[int, int, Miss]] = []
    ways = [way for n, width in outer_sizes(add) for way in _arrangements(add, n, width, facts)]
    for elements, ref in sorted(ways, key=lambda way: way[1].places[0, 1] != 1):
        try:
            return _write(ref, elements)
        except Miss as miss:
            misses.append((len(elements.seen), -len(misses), miss))
    raise max(misses)[2] if misses else Miss("it has no outer product")


def _terms(ref: Ref, elements: Elements) -> list[Sum]:
    """Each as a sum of products, or of one operand."""
    node, wider, name = ref.node, ref._replace(places=ref.places[..., None]), "" if ref.is_shared else op(ref.node)
    if name == "add" and (both := elements.pair(ref, "add")):
        return [term for item in both for term in _terms(item, elements)]
    if name in ("addcmul", "baddbmm") and len(node.args) == 3 and not node.kwargs:
        product = (
            Sum(1, 1, [elements.operand(wider, item) for item in node.args[1:]])
            if name == "addcmul"
            else elements.sum(ref)
        )
        return [*_terms(elements.operand(ref, node.args[0]), elements), product]
    before = set(elements.seen)
    if name and (total := elements.products(ref)) and _is_gated(total):
        return [total]
    elements.seen = before
    return [Sum(1, 1, [wider])]


def _is_gated(total: Sum) -> bool:
    """Whether one factor is the same for all channels, and the other for all new streams."""
    return any(
        same(gate.places, gate.places[:, :1]) and same(other.places, other.places[:1])
        for gate, other in _either_way(total)
    )


def _write(ref: Ref, elements: Elements) -> Write:
    n, width = ref.places.shape
    kept, posts, branches = list[tuple[Values, Values | None]](), list[Values](), list[Values]()
    for term in _terms(ref, elements):
        shape, first = (n, width, term.length), term.operands[0]
        if len(term.operands) == 1:
            if (streams := streams_of(first._replace(places=first.places[..., 0]), elements, n, width)) is None:
                raise Miss("a summand of its write is neither the streams nor a gated branch")
            kept.append((streams, None))
        for gate, wide in _either_way(term):
            weights, rows = _along(gate, elements, (0, 2), shape), wide._replace(places=wide.places[0].T)
            if weights is None or not same(wide.places, wide.places[:1]):
                continue
            if term.length == n and (streams := streams_of(rows, elements, n, width)):
                kept.append((streams, weights))
                break
            if term.length == 1 and (branch := _along(wide, elements, (1,), shape)) and branch.size == width:
                posts.append(Values(weights.node, weights.factors, weights.index[:, 0], weights.dtype))
                branches.append(branch)
                break
        else:
            if len(term.operands) > 1:
                raise Miss("a product in its write is neither a matrix times the streams nor a gate times a branch")
    if len(kept) != 1 or not posts:
        through = next((op(item.node) for item, _ in kept if len(users(item.node)) == 1), "")
        raise Miss(
            f"a summand of its write passes through {through}" if through else "its write adds several sets of streams"
        )
    if len({post.key for post in posts}) > 1:
        raise Miss("its write has several branches with gates of their own")
    return Write(elements.values(ref), kept[0][0], branches, posts[0], kept[0][1], elements)


def _kept_dtype(add: fx.Node) -> torch.dtype:
    """A sum that is only cast to 16 bits is kept in those."""
    node = add
    while len(following := users(node)) == 1 and is_copy(following[0]) and following[0].args[0] is node:
        if op(node := following[0]) in CASTS:
            return min(nodes.example(add).dtype, nodes.example(node).dtype, key=lambda dtype: dtype.itemsize)
    return nodes.example(add).dtype


def obstacle(facts: Facts, seen: set[fx.Node], *inputs: fx.Node) -> str:
    """Why a kernel cannot stand in for these ops on these inputs, if it cannot."""
    touched = [node for node in (*seen, *inputs) if nodes.is_tensor(node)]
    if any(facts.edited(node, node, None) for node in touched):
        return "one of its tensors is edited in place"
    if any(nodes.name(item) == "register_hook" for node in touched for item in (node, *node.users)):
        return "one of its tensors has a gradient hook"
    if len({node in facts.without_gradients for node in seen}) > 1:
        return "part of it runs without gradients"
    if not all(tensors.is_ordinary(nodes.example(node)) for node in touched):
        return "its tensors are sparse, sharded, or under a function transform"
    return ""
