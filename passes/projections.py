"""What a model computes from a projection of its streams and from their norm, as a program's steps.

The walk goes forward from the streams. A product with a weight and a sum of squares are the program's inputs, wherever
the norm is applied. Each later op on those and on parameters is traced, until one comes that the generator lacks.
"""

import functools
import heapq
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from mhc_compile.compat import functions, modes, tensors
from mhc_compile.gates import builder as building
from mhc_compile.gates.builder import Builder
from mhc_compile.gates.functions import has_true_backward
from mhc_compile.gates.program import Unsupported
from mhc_compile.gates.tracing import Opaque, Small, Tracer
from mhc_compile.passes import nodes, wide
from mhc_compile.passes.elements import (
    SUMS,
    Elements,
    Miss,
    Ref,
    Values,
    has_bias,
    is_copy,
    is_euclidean_norm,
    is_permuting_einsum,
    is_reflected,
    op,
    same,
    sizes,
    summed_length,
)
from mhc_compile.passes.facts import Facts

FUNCTION = "an autograd.Function"  # its backward is its own, so it is meant to stay as it is
_KEEP_STREAMS = {*nodes.VIEWS, "expand", "broadcast_to", "mul", "div", "pow", "square", "rms_norm", "normalize"} - {
    "detach",
    "data",
}
_MOVES = {*nodes.VIEWS, "expand", "cat", "concat", "stack", "repeat"} - {"data"}
_TAKE_SIZES = {*nodes.RESHAPES, "expand", "broadcast_to", "new_zeros", "new_ones"}


class Row(NamedTuple):
    """A row of a parameter, seen as a matrix. With ``across`` it is a column."""

    node: fx.Node
    row: int
    across: bool = False


class Projection(NamedTuple):
    node: fx.Node
    rows: list[Row]
    gains: list[Row]  # each multiplies every row, as an RMSNorm's weight does


class _Factors(NamedTuple):
    """A product: ``number·Π small·Π static·streams^power``."""

    number: float = 1
    small: tuple[building.Elements, ...] = ()  # one value for each token
    static: tuple[Ref, ...] = ()
    power: int = 0

    def times(self, other: "_Factors") -> "_Factors":
        parts = self.small + other.small, self.static + other.static, self.power + other.power
        return _Factors(self.number * other.number, *parts)


def _rows(ref: Ref, count: int, length: int) -> list[Row]:
    index, total = np.broadcast_to(ref.places, (count, length)), math.prod(sizes(ref.node))
    starts, along = index[:, :1], np.arange(length)
    if not total % length and not (starts % length).any() and same(index, starts + along):
        return [Row(ref.node, int(start) // length) for start in starts.ravel()]
    if not total % length and same(index, starts + along * (total // length)):
        return [Row(ref.node, int(start), True) for start in starts.ravel()]
    raise Miss("a weight that is not used row by row")


class Traced:
    """The builder's inputs are ``mean_square``, and the keys of ``projections`` and ``parameters``."""

    def __init__(self, streams: Values, tokens: tuple[int, ...], facts: Facts) -> None:
        self.streams, self.facts, self.elements = streams, facts, Elements(facts, tokens)
        self.n, self.length = len(streams.index), streams.index.size
        self.builder = Builder()
        self.values: dict[fx.Node, Any] = {}  # a Small, or a sequence of them
        self.projections: dict[str, Projection] = {}
        self.parameters: dict[str, fx.Node] = {}
        self.blocked: dict[fx.Node, str] = {}  # where the walk stopped, and what it met there
        self.first: fx.Node | None = None
        self._tracer, self._static = Tracer(self.builder, "meta"), dict[fx.Node, Any]()
        self._mean_square = self.builder.input("mean_square", (1,))
        self._walk()

    def of(self, values: Values) -> building.Elements | None:
        small = self.values.get(values.node)
        return small.elements.ravel()[values.index] if small is not None and small.factors == values.factors else None

    def _walk(self) -> None:
        facts, like_streams = self.facts, {self.streams.node}
        waiting, met = [(facts.order[user], user) for user in self.streams.node.users], set[fx.Node]()
        heapq.heapify(waiting)
        while waiting:
            node = heapq.heappop(waiting)[1]
            inputs = [item for item in node.all_input_nodes if nodes.carries_tensors(item) and item not in facts.static]
            inputs = inputs[:1] if is_copy(node) else inputs
            if op(node) != "detach" and not facts.inputs[node] and not like_streams.isdisjoint(inputs):
                continue  # it takes only their dtype and device
            if node in met or not (inputs and nodes.carries_tensors(node)):
                continue
            met.add(node)
            if not all(item in like_streams or item in self.values for item in inputs):
                continue
            try:
                if like_streams.isdisjoint(inputs):
                    self._keep(node, self._small(node))
                elif op(node) in _KEEP_STREAMS or is_copy(node) or is_permuting_einsum(node):
                    like_streams.add(node)
                elif op(node) in SUMS or is_euclidean_norm(node):
                    self._keep(node, self._reduction(node))
                else:
                    raise Miss(f"{nodes.name(node) or 'an op'} on the streams")
            except (Miss, Unsupported) as error:
                self.blocked[node] = str(error)
                continue
            for user in node.users:
                heapq.heappush(waiting, (facts.order[user], user))

    def _keep(self, node: fx.Node, value: Any) -> None:
        self._require_free({node, self.first or node})
        self.values[node], self.first = value, self.first or node

    def _require_free(self, seen: set[fx.Node], *inputs: fx.Node) -> None:
        """The step runs as soon as the streams are written, with the parameters as they are then."""
        if cause := wide.obstacle(self.facts, seen, *inputs):
            raise Miss(f"ops that cannot be moved, as {cause}")
        for node in (static := [item for item in inputs if item in self.facts.static]):
            if nodes.is_tensor(node) and self.facts.edited(node, self.streams.node, None):
                raise Miss("a parameter that is edited in place")
            static += [item for item in node.all_input_nodes if item not in static]

    def _small(self, node: fx.Node) -> Any:
        """Run one op on traced values and parameters."""
        if node.target is nodes.unseen or any(
            "attribute" in item.meta and not nodes.is_tensor(item) for item in node.all_input_nodes
        ):
            raise Unsupported(FUNCTION)
        if is_copy(node):
            source = self._argument(node.all_input_nodes[0], node)
            return Small.of(source.elements, source.factors, sizes(node))
        is_function = functions.is_applied(node.target)
        if not (op(node) or is_function) or (
            nodes.is_tensor(node) and nodes.device(node) != nodes.device(self.streams.node)
        ):
            raise Unsupported(str(getattr(node.target, "__name__", node.target)))
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda item: self._argument(item, node))
        if op(node) == "getitem" and nodes.holds_tensors(node.all_input_nodes[0]):
            found = args[0][args[1]]
        else:
            function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
            function = _forward_of(function, args) if is_function else function
            try:
                with modes.without_others():
                    found = self._tracer.run(function, *args, **kwargs)
            except Unsupported as error:
                raise (error if " " in str(error) else Unsupported(op(node))) from None
            except Exception as error:  # it ran in the model, so only the tracing has failed
                raise Unsupported(op(node)) from error
        if isinstance(found, Opaque):
            raise Unsupported(found.cause)
        if nodes.is_tensor(node) and not (nodes.is_float(node) or nodes.example(node).dtype is torch.bool):
            raise Unsupported(f"{op(node)} on whole numbers")
        return found

    def _argument(self, item: fx.Node, user: fx.Node) -> Any:
        if item in self.values:
            return self.values[item]
        if nodes.carries_tensors(item):
            return self._parameter(item)

        def hinted(value: Any) -> Any:
            if not isinstance(value, torch.SymInt | torch.SymFloat):
                return value
            if tensors.hint(value) is None:
                raise Unsupported("a number that depends on the data")
            self.elements.numbers += [] if op(user) in _TAKE_SIZES else [value]
            return tensors.hint(value)

        if (example := nodes.example(item)) is None:
            raise Unsupported(op(user))
        return tensors.tree_map(hinted, tuple(example) if isinstance(example, torch.Size) else example)

    def _parameter(self, node: fx.Node) -> Any:
        """Views and joins of parameters are traced too, so that the kernel can take the parameters as they are."""
        if node not in self._static:
            self._require_free({node, self.first or node} if node.op.startswith("call") else set(), node)
            try:
                if not (op(node) in _MOVES or is_copy(node)):
                    raise Unsupported(op(node))
                self._static[node] = self._small(node)
            except (Miss, Unsupported):
                is_bool = nodes.is_tensor(node) and nodes.example(node).dtype is torch.bool
                if not (nodes.is_float(node) or is_bool) or node not in self.facts.static:
                    raise Unsupported("an index or a count that is not written out") from None
                self._static[node] = Small.shared(self.builder.input(node.name, sizes(node)), is_bool)
                self.parameters[node.name] = node
        return self._static[node]

    def _reduction(self, node: fx.Node) -> Small:
        """A projection or a sum of squares, in whichever arrangement its result has."""
        if summed_length(node) != self.length:
            raise Miss("a sum over only a part of a token's streams")
        own, misses = nodes.elements(node) // math.prod(self.elements.tokens), []
        if not 0 < own <= 2 * self.n + max(self.n**2, 32, math.factorial(self.n) * (self.n <= 5)):
            raise Miss(f"a projection with {own} rows")
        arrangements = [(1, None), *((own, axes) for axes in range(len(self.elements.tokens), 0, -1) if own > 1)]
        for arrangement in arrangements:
            elements = Elements(self.facts, self.elements.tokens)
            try:
                ref = elements.whole(node, *arrangement)
                found = self._sum(ref, elements)
            except Miss as miss:
                misses.append(miss)
                continue
            self.elements.seen |= elements.seen
            self.elements.numbers += elements.numbers
            return Small.of(found, elements.values(ref).factors, sizes(node))
        raise misses[0]

    def _sum(self, ref: Ref, elements: Elements) -> building.Elements:
        total, count, builder = elements.sum(ref), ref.places.size, self.builder
        product = _Factors(total.factor)
        for operand in total.operands * (1 + is_euclidean_norm(ref.node)):
            product = product.times(self._factors(operand, elements))
        bias = elements.operand(ref, nodes.argument(ref.node, "bias", None, 2)) if has_bias(ref.node) else None
        static = [item.node for item in (*product.static, *filter(None, [bias]))]
        self._require_free({*elements.seen, self.first or ref.node}, self.streams.node, *static)
        if (product.power, product.static) == (2, ()):
            found = builder.apply(
                "mul", np.broadcast_to(self._mean_square, count), round(product.number * self.length, 12)
            )
        elif product.power == 1 and product.static:
            weight, *gains = sorted(product.static, key=lambda item: same(item.places, item.places[:1]))
            if not all(same(item.places, item.places[:1]) for item in gains):
                raise Miss("a projection with two weights")
            rows = [_rows(item._replace(places=item.places[:1]), 1, self.length)[0] for item in gains]
            self.projections[ref.node.name] = Projection(ref.node, _rows(weight, count, self.length), rows)
            found = builder.apply("mul", builder.input(ref.node.name, (count,)), product.number)
        else:
            raise Miss("a sum of the streams that is neither a projection nor their squares")
        for factor in product.small:
            found = builder.apply("mul", found, factor)
        if bias is not None:
            found = builder.apply("add", found, self._parameter(bias.node).elements.ravel()[bias.places])
        return builder.apply("sqrt", found) if is_euclidean_norm(ref.node) else found

    def _factors(self, ref: Ref, elements: Elements) -> _Factors:
        """Of places ``[rows, n·C]``."""
        node, name, found = ref.node, op(ref.node), elements.values(ref)
        if node is self.streams.node:
            if found.factors != self.streams.factors or not same(found.index, self.streams.index.reshape(1, -1)):
                raise Miss("a projection that takes the streams in another order")
            return _Factors(power=1)
        if elements.is_static(ref):
            return (
                _Factors(static=(ref,))
                if np.ptp(ref.places)
                else _Factors(small=(self._one(found, self._parameter(node)),))
            )
        if node in self.values:
            return _Factors(small=(self._one(found, self.values[node]),))
        if both := elements.pair(ref, "mul"):
            return self._factors(both[0], elements).times(self._factors(both[1], elements))
        if (both := elements.pair(ref, "div")) and (below := self._factors(both[1], elements))[2:] == ((), 0):
            inverses = tuple(self.builder.apply("reciprocal", item) for item in below.small)
            return self._factors(both[0], elements).times(_Factors(1 / below.number, inverses))
        if scaled := elements.scaled(ref):
            return _Factors(scaled[0]).times(self._factors(scaled[1], elements))
        if name == "square" or (name == "pow" and not is_reflected(node) and node.args[1:] == (2,)):
            return (base := self._factors(elements.operand(ref, node.args[0]), elements)).times(base)
        if name in ("rms_norm", "normalize"):
            return self._normed(ref, elements)
        raise Miss(f"{name or 'an op'} on the streams")

    @staticmethod
    def _one(values: Values, small: Small) -> building.Elements:
        if np.ptp(values.index) or small.factors != values.factors:
            raise Miss("a norm or a gate for each stream before the projection")
        return small.elements.ravel()[values.index.flat[0]]

    def _normed(self, ref: Ref, elements: Elements) -> _Factors:
        node, builder = ref.node, self.builder
        source, is_rms = nodes.argument(node, "input", None, 0), op(node) == "rms_norm"
        axes = len(nodes.argument(node, "normalized_shape", (), 1)) if is_rms else 1
        is_last = is_rms or (
            nodes.argument(node, "p", 2) == 2 and nodes.argument(node, "dim", 1) in (-1, len(sizes(node)) - 1)
        )
        inner = self._factors(elements.operand(ref, source), elements)
        if (
            not is_last
            or inner != _Factors(power=1)
            or math.prod(sizes(node)[-axes:]) != self.length
            or np.ptp(ref.places) >= self.length
        ):
            raise Miss("a norm that is not over all the streams of a token")
        given = nodes.argument(node, "eps", None if is_rms else 1e-12, 3)
        if given is None and nodes.example(source).itemsize < 4:
            raise Miss("a norm that leaves the epsilon of 16-bit values to torch, whose releases differ")
        if (eps := torch.finfo(nodes.example(source).dtype).eps if given is None else elements.number(given)) is None:
            raise Miss("a number that depends on the data")
        if is_rms:
            inverse = builder.apply("rsqrt", builder.apply("add", self._mean_square, eps))
        else:
            norm = builder.apply("sqrt", builder.apply("mul", self._mean_square, self.length))
            inverse = builder.apply("reciprocal", builder.apply("maximum", norm, eps))
        weight = nodes.argument(node, "weight", None, 2) if is_rms else None
        gain = _Factors() if weight is None else self._factors(elements.operand(ref, weight), elements)
        return _Factors(small=(inverse,), power=1).times(gain)


def _forward_of(apply: Any, args: Any) -> Any:
    """A Function whose backward only recomputes its forward for autograd can be taken for that forward."""
    function = getattr(apply, "recomputing", None)
    if function is None or not has_true_backward(function, args):
        raise Unsupported(FUNCTION)
    return functools.partial(function.forward, torch.autograd.function.FunctionCtx())
