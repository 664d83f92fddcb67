"""Recognise how a model computes its own mHC coefficients from the streams."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import fx

from mhc_compile import definition
from mhc_compile.passes import nodes
from mhc_compile.passes.elements import SUMS, Elements, Miss, Ref, has_bias, is_reflected, number, op, same, sizes

_NO_LOGITS = "is not scale·(weight·streams)/rms + bias"


class Row(NamedTuple):
    """A row of a parameter, seen as a matrix. With ``across`` it is a column."""

    node: fx.Node
    row: int
    across: bool = False


class Logits(NamedTuple):
    """``factor·scale·(weight∘gain · vec(X))/rms + bias``."""

    weight: list[Row]
    bias: list[Row] | None
    scale: Row | None
    factor: float
    gain: Row | None
    eps: float
    product: fx.Node


class Gate(NamedTuple):
    """``gain·sigmoid(logits) + eps``."""

    logits: Logits
    gain: float
    eps: float


class Matrix(NamedTuple):
    """Sinkhorn's result, or with ``swapped`` its transpose."""

    logits: Logits
    swapped: bool
    mixing: str
    iterations: int
    start_eps: float
    sum_eps: float


def _rows(ref: Ref, count: int, length: int) -> list[Row]:
    index, total = np.broadcast_to(ref.places.reshape(-1, length), (count, length)), math.prod(sizes(ref.node))
    starts, along = index[:, :1], np.arange(length)
    if not total % length and not (starts % length).any() and same(index, starts + along):
        return [Row(ref.node, int(start) // length) for start in starts.ravel()]
    if not total % length and same(index, starts + along * (total // length)):
        return [Row(ref.node, int(start), True) for start in starts.ravel()]
    raise Miss("a parameter is not used row by row")


class Gates:
    """Matches coefficients of these ``streams``, whose places have shape ``[n, C]``."""

    def __init__(self, elements: Elements, streams: Ref, n: int, width: int) -> None:
        self.elements, self.n, self.root = elements, n, streams.node
        self.flat = np.broadcast_to(streams.places, (n, width)).ravel()

    def _factors(self, ref: Ref) -> tuple[float, list[Ref], list[float]]:
        """A product's number, its tensors, and the epsilon of each of the streams' inverse RMS in it."""
        elements, node = self.elements, ref.node
        if node is self.root or elements.is_static(ref):
            return 1, [ref], []
        if op(node) == "rms_norm":
            return 1, *self._rms_norm(ref)
        if (eps := self._rms(ref, -0.5)) is not None:
            return 1, [], [eps]
        if (both := elements.pair(ref, "div")) is not None and (eps := self._rms(both[1], 0.5)) is not None:
            factor, rest, norms = self._factors(both[0])
            return factor, rest, [*norms, eps]
        if (both := elements.pair(ref, "mul")) is not None:
            return self._product(both)
        gain, _, inner = elements.affine(ref, adds=False)
        return (1, [ref], []) if inner.node is node else self._product([inner], gain)

    def _product(self, refs: list[Ref], factor: float = 1) -> tuple[float, list[Ref], list[float]]:
        parts = [self._factors(ref) for ref in refs]
        rest, norms = [item for part in parts for item in part[1]], [eps for part in parts for eps in part[2]]
        return factor * math.prod(part[0] for part in parts), rest, norms

    def _rms_norm(self, ref: Ref) -> tuple[list[Ref], list[float]]:
        node, elements = ref.node, self.elements
        source, weight = nodes.argument(node, "input", None, 0), nodes.argument(node, "weight", None, 2)
        axes, eps = len(nodes.argument(node, "normalized_shape", (), 1)), nodes.argument(node, "eps", None, 3)
        covered = elements.operand(elements.whole(node, len(self.flat)), source)
        if math.prod(sizes(node)[-axes:]) != len(self.flat) or not covered.holds(self.root, self.flat):
            raise Miss("its norm is not over all the streams of a token")
        if eps is None and nodes.example(source).itemsize < 4:
            raise Miss("its norm leaves the epsilon of 16-bit values to torch, whose releases differ")
        eps = torch.finfo(nodes.example(source).dtype).eps if eps is None else number(eps)
        return [elements.operand(ref, item) for item in (source, weight) if item is not None], [eps]  # type: ignore[list-item]

    def _power(self, ref: Ref, exponent: float) -> Ref | None:
        """The base, if the elements are this power of something."""
        node, named = ref.node, {"rsqrt": -0.5, "sqrt": 0.5, "square": 2}
        is_power = op(node) == "pow" and len(node.args) == 2 and not is_reflected(node)
        own = number(node.args[1]) if is_power else named.get(op(node))
        return self.elements.operand(ref, node.args[0]) if own == exponent and node.args else None

    def _rms(self, ref: Ref, exponent: float) -> float | None:
        """The epsilon, if the elements are ``(mean(X²) + eps)`` to this power."""
        elements = self.elements
        if (base := self._power(ref, exponent)) is None:
            return None
        gain, eps, inner = elements.affine(base)
        total = elements.sum(elements.whole(inner.node, 1)) if elements.size(inner.node) == 1 else None
        if total is not None and len(total.operands) == 1 and math.isclose(gain * total.factor * len(self.flat), 1):
            squared = self._power(total.operands[0], 2)
            both = [squared] if squared is not None else elements.pair(total.operands[0], "mul")
            if both and total.length == len(self.flat) and all(item.holds(self.root, self.flat) for item in both):
                return eps
        raise Miss("its norm is not the RMS of all the streams of a token")

    def _split(self, refs: list[Ref]) -> tuple[list[Ref], list[Ref]]:
        static = self.elements.is_static
        return [ref for ref in refs if static(ref)], [ref for ref in refs if not static(ref)]

    def logits(self, ref: Ref, what: str) -> Logits:
        elements, count, length = self.elements, ref.places.size, len(self.flat)
        ref, biases = ref._replace(places=ref.places.ravel()), list[Ref]()
        if (both := elements.pair(ref, "add")) is not None:
            biases, rest = self._split(both)
            if len(rest) != 1:
                raise Miss(f"{what} {_NO_LOGITS}")
            ref = rest[0]
        factor, rest, outer = self._factors(ref)
        scales, rest = self._split(rest)
        if len(rest) != 1 or op(rest[0].node) not in SUMS:
            found = next((op(item.node) for item in rest if op(item.node) not in SUMS), "")
            raise Miss(f"{what} {_NO_LOGITS}" + (f", as it passes through {found}" if found else ""))
        if has_bias(product := rest[0].node):
            if biases or scales or outer or factor != 1:
                raise Miss(f"{what} has a bias inside its projection")
            biases = [elements.operand(rest[0], nodes.argument(product, "bias", None, 2))]
        total = elements.sum(rest[0])
        assert total is not None
        factor, rest, inner = self._product(total.operands, factor * total.factor)
        static, rest = self._split(rest)
        gains = [item for item in static if same(item.places, item.places[:1])]
        weights = [item for item in static if not same(item.places, item.places[:1])]
        fits = len(rest) == len(weights) == 1 and total.length == length and rest[0].holds(self.root, self.flat)
        if not fits or len(gains) > 1 or len(outer + inner) != 1:
            raise Miss(f"{what} {_NO_LOGITS}")
        if len(scales) > 1 or any(np.ptp(item.places) for item in scales):
            raise Miss(f"{what} has more than one scale")
        if any(item.places.shape[-1] != length for item in static):
            raise Miss("a parameter is not used row by row")
        return Logits(
            _rows(weights[0], count, length),
            _rows(biases[0], count, 1) if biases else None,
            Row(scales[0].node, int(scales[0].places.flat[0])) if scales else None,
            factor,
            _rows(gains[0]._replace(places=gains[0].places[:1]), 1, length)[0] if gains else None,
            (outer + inner)[0],
            product,
        )

    def gate(self, ref: Ref, what: str) -> Gate:
        gain, eps, inner = self.elements.affine(ref)
        if op(inner.node) != "sigmoid":
            raise Miss(f"{what} comes from {op(inner.node) or 'elsewhere'}, not from a sigmoid")
        source = self.elements.operand(inner, inner.node.all_input_nodes[0])
        return Gate(self.logits(source._replace(places=np.broadcast_to(source.places, self.n)), what), gain, eps)

    def _normalised(self, ref: Ref) -> tuple[Ref, int, float] | None:
        """For a matrix that was divided by the sums of its lines: that matrix, the lines' axis, and the epsilon."""
        if (both := self.elements.pair(ref, "div")) is None:
            return None
        gain, eps, inner = self.elements.affine(both[1])
        total, (node, index, _) = self.elements.sum(inner), both[0]
        if total and gain == total.factor == len(total.operands) == 1 and total.length == self.n:
            for axis, lines in ((1, index[:, None]), (0, index.T[None])):
                if index.shape == (self.n, self.n) and total.operands[0].holds(node, lines):
                    return both[0], axis, eps
        raise Miss("a Sinkhorn step does not divide by its lines' sums plus a constant")

    def _softmax_axis(self, ref: Ref) -> int:
        shape, dim = sizes(ref.node), number(nodes.argument(ref.node, "dim", None, 1))
        if dim is not None and shape[int(dim)] == self.n and self.elements.size(ref.node) == self.n**2:
            stride = math.prod(shape[int(dim) % len(shape) + 1 :])
            for axis in (0, 1):
                if stride < self.n**2 and same(np.diff(ref.places, axis=axis), np.array(stride)):
                    return axis
        raise Miss("its softmax is not over the matrix's rows or columns")

    def matrix(self, ref: Ref) -> Matrix:
        axes, epsilons = list[int](), set()
        while (step := self._normalised(ref)) is not None:
            ref = step[0]
            axes.insert(0, step[1])
            epsilons.add(step[2])
        gain, start_eps, ref = self.elements.affine(ref)
        if gain != 1 or op(ref.node) not in ("softmax", "exp") or not axes:
            raise Miss("its matrix is not Sinkhorn's rounds on a softmax or an exponential")
        mixing = "sinkhorn" if op(ref.node) == "softmax" else definition.EXPONENTIAL
        axes = [self._softmax_axis(ref), *axes] if mixing == "sinkhorn" else axes
        if axes != [axes[0], 1 - axes[0]] * (len(axes) // 2) or len(epsilons) > 1:
            raise Miss("its Sinkhorn steps are not whole rounds of rows and columns with one epsilon")
        source = self.elements.operand(ref, ref.node.all_input_nodes[0])
        index = np.broadcast_to(source.places, (self.n, self.n))
        logits = self.logits(source._replace(places=index if axes[0] else index.T), "the matrix's input")
        return Matrix(logits, not axes[0], mixing, len(axes) // 2, start_eps, epsilons.pop())
