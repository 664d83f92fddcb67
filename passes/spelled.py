"""Find the mHC that a model spells out in its own code: the reads with their coefficients, and the writes."""

import contextlib
import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import fx

from mhc_compile.compat import tensors
from mhc_compile.definition import Rule
from mhc_compile.options import MAX_STREAMS
from mhc_compile.passes import nodes, widened
from mhc_compile.passes.elements import CASTS, SUMS, Elements, Miss, Ref, count, op, same, sizes, summed_length
from mhc_compile.passes.facts import Facts
from mhc_compile.passes.spelled_gates import Gate, Gates, Logits, Matrix

Found = TypeVar("Found")


@dataclass(eq=False)
class Read:
    """``node`` is ``Σᵢ preᵢ·Xᵢ``. A readout has no ``post``, and identity mixing no ``matrix``."""

    node: fx.Node
    streams: Ref
    n: int
    width: int
    pre: Gate
    post: tuple[fx.Node, Gate] | None = None
    matrix: tuple[fx.Node, Matrix] | None = None

    @property
    def logits(self) -> list[Logits]:
        return [self.pre.logits, *(part[1].logits for part in (self.post, self.matrix) if part)]

    @property
    def results(self) -> list[fx.Node]:
        return [self.node, *(part[0] for part in (self.post, self.matrix) if part)]

    @property
    def rule(self) -> Rule:
        rule = Rule(self.n, "identity", 1, norm_eps=self.pre.logits.eps, pre_eps=self.pre.eps)
        if self.post:
            rule = rule._replace(post_gain=self.post[1].gain, post_eps=self.post[1].eps)
        if self.matrix:
            own = self.matrix[1]
            rule = rule._replace(
                mixing=own.mixing, iterations=own.iterations, start_eps=own.start_eps, sum_eps=own.sum_eps
            )
        return rule


@dataclass(eq=False)
class Write:
    """``add`` is ``Σⱼ resᵢⱼ·Xⱼ + postᵢ·y``. With ``res_transposed``, its node holds ``res`` column by column."""

    add: fx.Node
    streams: Ref
    n: int
    width: int
    branch: fx.Node
    post: fx.Node
    res: fx.Node | None
    res_transposed: bool
    dtype: torch.dtype  # that the model keeps the result in


@dataclass
class Spelled:
    reads: list[Read] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)  # those beside a read
    missed: dict[fx.Node, str] = field(default_factory=dict)  # writes that stay as they are, and why
    replaced: set[fx.Node] = field(default_factory=set)  # the ops that the kernels stand in for

    @property
    def is_present(self) -> bool:
        return bool(self.writes or self.missed or any(read.post for read in self.reads))


def find(graph: fx.Graph, facts: Facts) -> Spelled:
    found, misses = Spelled(), dict[fx.Node, str]()
    for node in graph.nodes:
        if op(node) in SUMS and node not in facts.static and nodes.is_float(node):
            with contextlib.suppress(Miss):
                _find_read(node, facts, found, misses)
    read_from = {read.streams.node for read in found.reads}
    for node in graph.nodes if found.reads or misses else ():
        if op(node) == "add" and node not in facts.static and nodes.is_float(node):
            with contextlib.suppress(Miss):
                elements = Elements(facts, count(nodes.example(node).shape[:-2]))
                write = _write(node, elements)
                if write.streams.node in misses and write.streams.node not in read_from:
                    if widened.is_fixed_by_a_parameter(write.post, write.n, facts):
                        found.missed[node] = misses[write.streams.node]
                elif write.streams.node in read_from or node in read_from:
                    found.missed[node] = _obstacle(elements, write.streams.node, write.branch)
                    if not found.missed[node]:
                        del found.missed[node]
                        found.writes.append(write)
                        found.replaced |= elements.seen
    found.missed = {node: f"it is mHC that stays unfused, because {why}" for node, why in found.missed.items()}
    return found


def _streams(ref: Ref, elements: Elements, n: int, width: int) -> Ref | None:
    """The ref with places ``[n, C]``, if it is all of a token's streams, or n copies of one row."""
    if elements.is_static(ref) or (size := elements.size(ref.node)) not in (width, n * width):
        return None
    whole = np.arange(size).reshape(-1, width)
    return ref._replace(places=np.broadcast_to(whole, (n, width))) if same(ref.places, whole) else None


def _find_read(node: fx.Node, facts: Facts, found: Spelled, misses: dict[fx.Node, str]) -> None:
    """``misses`` gets the streams of a weighted sum whose weights are not mHC's."""
    n = summed_length(node)
    if not 2 <= n <= MAX_STREAMS or not sizes(node) or not (width := sizes(node)[-1]):
        return
    elements = Elements(facts, count(nodes.example(node).shape[:-1]))
    total = elements.products(elements.whole(node, width))
    for pre, values in (total.operands, total.operands[::-1]) if total else ():
        streams = _streams(values._replace(places=values.places.T), elements, n, width)
        if streams is None or not same(pre.places, pre.places[:1]) or pre.places.shape[-1] != n:
            continue
        try:
            read = _read(node, streams, pre._replace(places=pre.places[0]), elements)
        except Miss as miss:
            misses.setdefault(streams.node, str(miss))
        else:
            found.reads.append(read)
            found.replaced |= elements.seen
        return


def _read(node: fx.Node, streams: Ref, pre: Ref, elements: Elements) -> Read:
    n, width = streams.places.shape
    gates, reasons = Gates(elements, streams, n, width), list[str]()
    read = Read(node, streams, n, width, gates.gate(pre, "pre"))
    if read.pre.gain != 1:
        raise Miss("pre is a multiple of a sigmoid")

    def last(candidates: Iterable[fx.Node], match: Callable[[fx.Node], Found]) -> tuple[fx.Node, Found] | None:
        for candidate in candidates:
            before = set(elements.seen)
            try:
                return candidate, match(candidate)
            except Miss as miss:
                elements.seen = before
                reasons.append(str(miss))
        return None

    derived = _derived(streams.node, node, elements.facts)

    def of_size(size: int, *names: str) -> list[fx.Node]:
        named = (item for item in reversed(derived) if op(item) in names and item not in elements.seen)
        return [item for item in named if count(nodes.example(item).shape) == elements.tokens * size]

    read.matrix = last(of_size(n * n, "div")[:2], lambda item: gates.matrix(elements.whole(item, n, n)))
    posts = of_size(n, "sigmoid", "mul", "add", "div")
    posts = [item for item in posts if _ends_in_sigmoid(item)]
    read.post = last(posts, lambda item: gates.gate(elements.whole(item, n), "post"))
    if len({(logits.eps, logits.gain) for logits in read.logits}) > 1:
        raise Miss("its coefficients have norms of their own")
    if (extra := _left_over(read, derived, elements)) is not None:
        raise Miss(next(iter(reasons), f"its projection also feeds {_next_op(extra) or 'later code'}"))
    parameters = [
        row.node for item in read.logits for row in (*item.weight, *(item.bias or ()), item.scale, item.gain) if row
    ]
    if obstacle := _obstacle(elements, streams.node, *set(parameters)):
        raise Miss(obstacle)
    return read


def _next_op(node: fx.Node) -> str:
    """The first op from here on that does more than view, scale or shift."""
    while op(node) in ("mul", "add", *CASTS, *nodes.VIEWS) and op(node) != "detach" and node.users:
        node = next(iter(node.users))
    return op(node)


def _ends_in_sigmoid(node: fx.Node) -> bool:
    while op(node) in ("mul", "add", "div", *CASTS, *nodes.VIEWS) and len(inputs := nodes.value_inputs(node)) == 1:
        node = inputs[0]
    return op(node) == "sigmoid"


def _derived(streams: fx.Node, read: fx.Node, facts: Facts) -> list[fx.Node]:
    """What is computed from the streams and parameters alone, short of their read, in order."""
    found, waiting = {streams: None}, [(facts.order[user], user) for user in streams.users]
    heapq.heapify(waiting)
    while waiting:
        node = heapq.heappop(waiting)[1]
        inputs = [item for item in facts.inputs[node] if item not in facts.static]
        is_value = nodes.is_float(node) or nodes.holds_tensors(node)
        if node is not read and node not in found and is_value and inputs and found.keys() >= {*inputs}:
            found[node] = None
            for user in node.users:
                heapq.heappush(waiting, (facts.order[user], user))
    return list(found)[1:]


def _left_over(read: Read, derived: list[fx.Node], elements: Elements) -> fx.Node | None:
    """An op that would keep a projection of the streams alive beside the kernel's."""
    facts, inner = elements.facts, {logits.product for logits in read.logits}
    for node in derived:
        is_projection = op(node) in SUMS and not facts.static.isdisjoint(facts.inputs[node])
        if is_projection and node not in inner and summed_length(node) == read.n * read.width:
            return node
        if node in elements.seen and node not in read.results and not inner.isdisjoint(facts.inputs[node]):
            inner.add(node)
    users = (user for node in inner for user in node.users if user not in elements.seen)
    used = (user for user in users if user.op == "output" or (nodes.is_tensor(user) and user.users))
    return min(used, key=facts.order.__getitem__, default=None)


def _obstacle(elements: Elements, *inputs: fx.Node) -> str:
    facts, touched = elements.facts, [node for node in (*elements.seen, *inputs) if nodes.is_tensor(node)]
    if any(facts.edited(node, node, None) for node in touched):
        return "one of its tensors is edited in place"
    if any(nodes.name(item) == "register_hook" for node in touched for item in (node, *node.users)):
        return "one of its tensors has a gradient hook"
    if len({node in facts.without_gradients for node in elements.seen}) > 1:
        return "part of it runs without gradients"
    if not all(tensors.is_ordinary(nodes.example(node)) for node in touched):
        return "its tensors are sparse, sharded, or under a function transform"
    return ""


def _write(add: fx.Node, elements: Elements) -> Write:
    if len(sizes(add)) < 3 or not 2 <= sizes(add)[-2] <= MAX_STREAMS:
        raise Miss("it has no streams")
    n, width = sizes(add)[-2:]
    stream, channel = np.arange(n), np.arange(width)
    both = elements.pair(elements.whole(add, n, width), "add") or []

    def either_way(pair: list[Ref]) -> list[Any]:
        return [pair, pair[::-1]] if pair else []

    def is_own(ref: Ref, index: np.ndarray) -> bool:
        return not elements.is_static(ref) and elements.size(ref.node) == index.size and same(ref.places, index)

    def mixed(ref: Ref) -> tuple[Ref | None, fx.Node | None, bool]:
        before = set(elements.seen)
        with contextlib.suppress(Miss):
            total, square = elements.products(ref), np.arange(n * n).reshape(n, n)
            for res, values in either_way(total.operands if total and total.length == n else []):
                rows = values._replace(places=values.places[0].T)
                streams = _streams(rows, elements, n, width) if same(values.places, values.places[:1]) else None
                for transposed in (False, True):
                    if streams is not None and is_own(res, (square.T if transposed else square)[:, None]):
                        return streams, res.node, transposed
        elements.seen = before
        return _streams(ref, elements, n, width), None, False

    for outer, rest in either_way(both):
        before = set(elements.seen)
        is_outer = op(outer.node) == "mul" or (op(outer.node) in SUMS and summed_length(outer.node) == 1)
        total = elements.products(outer) if is_outer else None
        for post, branch in either_way(total.operands if total else []):
            if is_own(post, stream[:, None, None]) and is_own(branch, channel[:, None]):
                streams, res, transposed = mixed(rest)
                if streams is not None:
                    return Write(add, streams, n, width, branch.node, post.node, res, transposed, _kept_dtype(add))
        elements.seen = before
    raise Miss("it is no write")


def _kept_dtype(add: fx.Node) -> torch.dtype:
    (user, *others), dtype = add.users or [add], nodes.example(add).dtype
    narrows = not others and op(user) in CASTS and nodes.is_float(user) and user.args[0] is add
    return nodes.example(user).dtype if narrows and 2 <= nodes.example(user).itemsize < dtype.itemsize else dtype
