"""Turn PyTorch code into a program's steps, by watching its ATen ops.

Each tensor that the code makes has element numbers for one token, and torch itself moves those as it does the values.
An op that would mix tokens is refused.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mhc_compile.compat import dispatch
from mhc_compile.compat.tensors import tree_leaves, tree_map, tree_map_only
from mhc_compile.gates import layouts
from mhc_compile.gates.builder import Builder, Elements
from mhc_compile.gates.decompositions import DECOMPOSITIONS
from mhc_compile.gates.layouts import MIXES_TOKENS, Factor, Factors
from mhc_compile.gates.program import POINTWISE, Unsupported

_VIEWS = {"view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "clone", "lift_fresh", "lift_fresh_copy"}
_CASTS = {"_to_copy", "convert_element_type"}
_ALONG_AXES = {"select", "slice", "slice_scatter", "cat", "split", "split_with_sizes", "unbind", "flip", "diagonal"}
_ALONG_AXES |= {"index", "index_select"}
_REDUCTIONS = {"sum", "amax"}
_PRIMITIVES = {*_VIEWS, *_ALONG_AXES, *_REDUCTIONS, "permute", "expand"}


class Small:
    """A tensor of a few values a token. Its ``elements`` have size 1 where it has only tokens."""

    def __init__(self, elements: Elements, axes: Sequence[Factors], is_bool: bool = False) -> None:
        self.elements, self.axes, self.is_bool = np.asarray(elements), tuple(axes), is_bool

    @classmethod
    def of(cls, elements: Elements, factors: Iterable[Factor], shape: Sequence[int], is_bool: bool = False) -> "Small":
        axes = layouts.by_axis(factors, shape)
        return cls(elements.reshape([layouts.own_size(axis) for axis in axes]), axes, is_bool)

    @classmethod
    def shared(cls, elements: Elements, is_bool: bool = False) -> "Small":
        """One without tokens."""
        return cls(elements, [layouts.merged([Factor(size, False)]) for size in elements.shape], is_bool)

    @property
    def factors(self) -> Factors:
        return layouts.merged(itertools.chain(*self.axes))

    @property
    def shape(self) -> list[int]:
        return [math.prod(size for size, _ in axis) for axis in self.axes]


class Opaque:
    """A result that the program cannot compute, and need not unless it is used."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


class Tracer(dispatch.Mode):
    """On the meta device the code computes nothing, so its tensors may have any number of tokens."""

    def __init__(self, builder: Builder, device: str) -> None:
        super().__init__()
        self.builder, self.device = builder, device
        self._known: dict[int, tuple[Tensor, Small | Opaque]] = {}

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call it with a tensor for each ``Small`` among the arguments. Each tensor of the result comes back as one."""

        def example(small: Small) -> Tensor:
            tensor = torch.ones(small.shape, dtype=torch.bool if small.is_bool else torch.float32, device=self.device)
            self._known[id(tensor)] = tensor, small
            return tensor

        try:
            args, kwargs = tree_map(lambda item: example(item) if isinstance(item, Small) else item, (args, kwargs))
            with self:
                result = function(*args, **kwargs)
            return tree_map_only(
                Tensor, lambda item: self._known.get(id(item), (0, None))[1] or self._small(item), result
            )
        finally:
            self._known.clear()

    def _small(self, item: Any) -> Small:
        if isinstance(item, bool | int | float):
            return Small.shared(self.builder.constant(item))
        if isinstance(item, Tensor) and id(item) in self._known:
            if isinstance(known := self._known[id(item)][1], Opaque):
                raise Unsupported(known.cause)
            return known
        if not isinstance(item, Tensor) or item.is_meta or item.is_complex():
            raise Unsupported("a tensor whose values are not known")
        if item.requires_grad:
            raise Unsupported("a parameter of its own")
        return Small.shared(self.builder.constant(item.cpu().double().numpy()), item.dtype is torch.bool)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, dict(kwargs or {})
        name = "item" if name == "_local_scalar_dense" else name
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if op.namespace not in ("aten", "prims"):
            raise Unsupported(f"{op.namespace}::{name}")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported("random numbers")
        if not any(id(item) in self._known for item in tree_leaves((args, kwargs))):
            return op(*args, **kwargs).zero_() if "empty" in name else op(*args, **kwargs)
        if dispatch.is_mutable(op):
            raise Unsupported(name)
        is_own = op.namespace == "aten" and (name in _PRIMITIVES or op is torch.ops.aten.max.dim)
        is_own = is_own or name in (*POINTWISE, *_CASTS)
        decomposition = DECOMPOSITIONS.get(name) if op.namespace == "aten" or name in ("neg", "div", "abs") else None
        decomposition = decomposition or (None if is_own else dispatch.decomposition(op))
        try:
            with self:
                result = NotImplemented if decomposition is None else decomposition(*args, **kwargs)
        except Unsupported as error:  # another op's name would mean nothing to the user
            raise (error if " " in str(error) else Unsupported(name)) from None
        if result is not NotImplemented:
            return result
        if not is_own:
            raise Unsupported(name)
        return self._primitive(op, name, args, kwargs)

    def _primitive(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        here = {**kwargs, "device": self.device} if "device" in kwargs else kwargs
        result = op(*tree_map_only(Tensor, lambda item: item.to(self.device), args), **here)
        results = tree_leaves(result)
        if not (results[0].is_floating_point() or results[0].dtype is torch.bool or name in _REDUCTIONS):
            raise Unsupported(f"{name} on whole numbers")
        named = dispatch.named_arguments(op, args, kwargs)
        if name in _ALONG_AXES:
            found: Sequence[Any] = self._move(op, name, args, kwargs, named, results)
        elif name == "max":
            found = [self._reduce("max", args[0], named["dim"], results[0]), Opaque("the index of a maximum")]
        else:
            found = [self._single(name, args, named, result)]
        for tensor, small in zip(results, found, strict=True):
            if isinstance(small, Small):
                small = Small(small.elements, small.axes, tensor.dtype is torch.bool)
            self._known[id(tensor)] = tensor, small
        return result

    def _single(self, name: str, args: Any, named: dict[str, Any], result: Tensor) -> Small:
        if name in POINTWISE or name == "expand":
            elements, axes = _aligned([self._small(item) for item in args[: 1 if name == "expand" else None]], result)
            made = elements[0] if name == "expand" else self.builder.apply(name, *elements)
            return Small(np.broadcast_to(made, [layouts.own_size(axis) for axis in axes]), axes)
        if name in _REDUCTIONS:
            return self._reduce(name, args[0], named.get("dim"), result)
        source = self._small(args[0])
        if name == "permute":
            order = [axis % result.ndim for axis in args[1]]
            if (moved := [axis for axis in order if layouts.has_tokens(source.axes[axis])]) != sorted(moved):
                raise Unsupported(MIXES_TOKENS)
            return Small(source.elements.transpose(order), [source.axes[axis] for axis in order])
        if name in _CASTS and result.dtype is torch.bool and not source.is_bool:
            return Small(self.builder.apply("sub", 1, self.builder.apply("eq", source.elements, 0)), source.axes)
        if name in _VIEWS and result.dtype != args[0].dtype:
            raise Unsupported("a view of another dtype")
        return Small.of(source.elements, source.factors, result.shape)

    def _reduce(self, op: str, tensor: Tensor, dims: Any, result: Tensor) -> Small:
        source = self._small(tensor)
        gone = _own_axes(source, [dims] if isinstance(dims, int) else dims or range(tensor.ndim))
        kept = (item for axis, factors in enumerate(source.axes) if axis not in gone for item in factors)
        return Small.of(self.builder.reduce(op, source.elements, gone), kept, result.shape)

    def _move(self, op: Any, name: str, args: Any, kwargs: Any, named: Any, results: list[Tensor]) -> list[Small]:
        """An op that takes or joins elements along axes without tokens."""
        tensors = [item for item in args[0] if item.numel()] if name == "cat" else args[: 1 + ("scatter" in name)]
        sources = [self._small(item) for item in tensors]
        if name == "slice" and results[0].shape == args[0].shape:
            return sources
        rest = args[1 + ("scatter" in name) :]
        if any(id(item) in self._known for item in tree_leaves(rest)):
            raise Unsupported("an index that depends on the data")
        dims = [named[key] for key in ("dim", "dim1", "dim2") if key in named] + named.get("dims", [])
        for at, index in enumerate(named.get("indices", ())):
            dims += [] if index is None else range(at, at + (index.ndim if index.dtype is torch.bool else 1))
        typed = max(sources, key=lambda item: layouts.has_tokens(item.factors))
        _own_axes(typed, dims)
        with_tokens = {at: axis for at, axis in enumerate(typed.axes) if layouts.has_tokens(axis)}
        given = [torch.from_numpy(np.array(_for_axes(item, with_tokens))) for item in sources]
        moved = []
        for elements, result in zip(
            tree_leaves(op(*([given] if name == "cat" else given), *rest, **kwargs)), results, strict=True
        ):
            waiting, own = iter(with_tokens.values()), Small.shared(elements.numpy())
            sizes = zip(own.axes, elements.shape, result.shape, strict=True)
            moved.append(Small(own.elements, [axis if size == real else next(waiting) for axis, size, real in sizes]))
        return moved


def _own_axes(source: Small, dims: Iterable[int]) -> list[int]:
    axes = [dim % len(source.axes) for dim in dims] if source.axes else []
    if any(layouts.has_tokens(source.axes[axis]) for axis in axes):
        raise Unsupported(MIXES_TOKENS)
    return axes


def _for_axes(source: Small, with_tokens: dict[int, Factors]) -> Elements:
    """The elements of an operand, where the result has tokens along these axes."""
    elements = source.elements
    for at, axis in enumerate(source.axes):
        if layouts.has_tokens(axis) and axis != with_tokens.get(at):
            raise Unsupported(MIXES_TOKENS)
        if axis and at in with_tokens and not layouts.has_tokens(axis):
            elements = layouts.for_one_token(elements, at, with_tokens[at])
    return elements


def _aligned(operands: Sequence[Small], result: Tensor) -> tuple[list[Elements], list[Factors]]:
    """The elements of broadcast operands, and the result's axes."""
    lacking = [result.ndim - len(item.axes) for item in operands]
    padded = [
        Small(item.elements[(None,) * count + (...,)], ((),) * count + item.axes)
        for item, count in zip(operands, lacking, strict=True)
    ]
    typed = max(padded, key=lambda item: layouts.has_tokens(item.factors))
    with_tokens = {at: axis for at, axis in enumerate(typed.axes) if layouts.has_tokens(axis)}
    axes = [with_tokens.get(at, layouts.merged([Factor(size, False)])) for at, size in enumerate(result.shape)]
    return [_for_axes(item, with_tokens) for item in padded], axes
