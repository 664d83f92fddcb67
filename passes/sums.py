"""The spellings of an add, and the ways to read one as a skip plus a branch."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import fx

from mhc_compile.passes import nodes
from mhc_compile.passes.facts import Facts

MAX_TERMS = 16  # a longer sum is not searched for its skip


@dataclass(frozen=True)
class Term:
    """A summand: ``value`` times its factors, each a node or a number."""

    value: Any
    factors: tuple[Any, ...] = ()

    @property
    def tensors(self) -> list[fx.Node]:
        return [item for item in (self.value, *self.factors) if nodes.is_tensor(item)]


@dataclass(frozen=True)
class Split:
    """A sum read as ``skip + others``. ``adds`` are the nodes that spell it, the result last."""

    skip: Term
    others: tuple[Term, ...]
    adds: tuple[fx.Node, ...]

    @cached_property
    def nonzero_others(self) -> list[Term]:
        return [term for term in self.others if term.tensors or term.value != 0]

    @cached_property
    def other_tensors(self) -> list[fx.Node]:
        return [item for term in self.others for item in term.tensors]

    @cached_property
    def others_have_its_shape(self) -> bool:
        return any(nodes.shape(item) == nodes.shape(self.adds[-1]) for item in self.other_tensors)


def terms(node: fx.Node) -> list[Term]:
    """The two summands of a floating-point add. Empty for any other node: ``x - f(x)`` is usually an error term."""
    op = nodes.name(node)
    if op not in ("add", "radd", "addcmul") or not nodes.is_float(node) or "out" in node.kwargs:
        return []
    first = Term(nodes.argument(node, "input", None, 0))
    if op == "addcmul":
        factors = [nodes.argument(node, "tensor2", None, 2), node.kwargs.get("value", 1)]
        second = nodes.argument(node, "tensor1", None, 1)
    else:
        factors = [node.kwargs.get("alpha", 1)]
        second = nodes.argument(node, "other", None, 1)
    return [first, Term(second, tuple(factor for factor in factors if factor != 1))]


def is_part_of(inner: Term, add: fx.Node, facts: Facts) -> bool:
    """Whether a summand is itself an add that exists only to spell this longer sum."""
    node = inner.value
    if inner.factors or not isinstance(node, fx.Node) or len(node.users) != 1 or not terms(node):
        return False
    if facts.is_observed(node) and nodes.mutated(add) is not node:
        return False
    return nodes.shape(node) == nodes.shape(add) and nodes.scopes(node) == nodes.scopes(add)


def splits(add: fx.Node, facts: Facts, closed: Container[fx.Node], depth: int = MAX_TERMS) -> Iterator[Split]:
    """Each summand of the sum's full shape as the skip. Adds in ``closed`` count as one summand."""
    both = terms(add)
    for term, other in zip(both, reversed(both), strict=True):
        if not nodes.is_float(term.value) or nodes.shape(term.value) != nodes.shape(add):
            continue
        if not any(nodes.is_tensor(factor) and factor not in facts.static for factor in term.factors):
            yield Split(term, (other,), (add,))
        if depth and term.value not in closed and is_part_of(term, add, facts):
            for inner in splits(term.value, facts, closed, depth - 1):
                yield Split(inner.skip, (*inner.others, other), (*inner.adds, add))
