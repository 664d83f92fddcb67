"""Fold a branch's LayerNorm or RMSNorm, and autocast's cast after it, into the read that it normalises.

The read then never reaches memory, and the backward rebuilds it from the streams. Each op after a read is given its
part in a norm, so one that is written out is found as a fused one is:

    v = u.pow(2).mean(-1, keepdim=True)     SQUARE, VARIANCE
    h = u * torch.rsqrt(v + 1e-6)           VARIANCE, INVERSE, NORMED
    h = weight * h.to(dtype)                NORMED, NORMED with a gain
"""

import enum
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from mhc_compile import kernels, ops
from mhc_compile.compat import dynamo, tensors
from mhc_compile.passes import nodes, regions, trunk
from mhc_compile.passes.elements import CASTS, is_reflected
from mhc_compile.passes.recompute import PATH, STEP, set_rule

Kind = enum.Enum("Kind", "VALUE MEAN SQUARE VARIANCE ROOT INVERSE NORMED")

_CASTS = {*CASTS, "contiguous"} - {"double"}
_PRODUCTS = {"linear", "matmul", "addmm", "mm", "bmm"}  # autocast casts their operands
_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
_POWERS = {(Kind.VALUE, 2): Kind.SQUARE, (Kind.VARIANCE, 0.5): Kind.ROOT, (Kind.VARIANCE, -0.5): Kind.INVERSE}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Part(NamedTuple):
    """What a node is, as a function of the read."""

    kind: Kind = Kind.VALUE
    centred: bool = False
    eps: float = 0.0
    affine: tuple[fx.Node, ...] = ()


def fold_norms(graph: fx.Graph) -> None:
    order = {node: index for index, node in enumerate(graph.nodes)}
    for step in graph.find_nodes(op="call_function", target=ops.write_read):
        add, rule, _, _, width, _ = step.meta[STEP]
        read = next((user for user in step.users if user.args[1] == 1), None)
        if read and tensors.is_ordinary(nodes.example(add)) and kernels.folds_norm(step.args[PATH], rule, width):
            parts = _parts(read, order)
            normed = (node for node in reversed(parts) if parts[node].kind is Kind.NORMED)
            if (result := next((node for node in normed if _can_fold(step, parts, node)), None)) is not None:
                _fold(step, read, parts, result, order)


def _parts(read: fx.Node, order: dict[fx.Node, int]) -> dict[fx.Node, Part]:
    """In the graph's order."""
    parts, pending = {read: Part()}, sorted((order[user], user) for user in read.users)
    while pending:
        node = pending.pop(0)[1]
        if node not in parts and (part := _part(node, parts)) is not None:
            parts[node] = part
            pending = sorted({*pending, *((order[user], user) for user in node.users)})
    return parts


def _part(node: fx.Node, parts: dict[fx.Node, Part]) -> Part | None:
    if not nodes.is_float(node) or nodes.example(node).dtype not in _DTYPES or nodes.mutated(node) or not node.args:
        return None
    name, operands = (
        nodes.name(node),
        [parts.get(item, item) if isinstance(item, fx.Node) else item for item in node.args],
    )
    source: Any = node.args[0]
    first = operands[0]
    if isinstance(first, Part) and name in _CASTS:
        return first if not nodes.is_tensor(source) or nodes.device(source) == nodes.device(node) else None
    if isinstance(first, Part) and nodes.is_tensor(source) and trunk.reduced_axes(node) == [-1]:
        return _reduction(node, name, first) if len(nodes.shape(node)) == len(nodes.shape(source)) else None
    if node.kwargs or is_reflected(node):
        return None
    if name in _EXPONENTS or (name == "mul" and source is node.args[1]):
        name, operands = "pow", [first, _EXPONENTS.get(name, 2)]
    if len(operands) != 2:
        return None
    swapped = _arithmetic(node, name, *reversed(operands)) if name in ("add", "mul") else None
    return swapped or _arithmetic(node, name, *operands)


def _reduction(node: fx.Node, name: str, source: Part) -> Part | None:
    if name == "mean" and (source.kind is Kind.SQUARE or source == Part()):
        return source._replace(kind=Kind.VARIANCE if source.kind is Kind.SQUARE else Kind.MEAN)
    if source != Part():
        return None
    if name == "var":
        is_biased = node.kwargs.get("correction") == 0 or nodes.argument(node, "unbiased", True, 2) is False
        return Part(Kind.VARIANCE, True) if is_biased else None
    if name == "layer_norm":
        affine = [nodes.argument(node, "weight", None, 2), nodes.argument(node, "bias", None, 3)]
        eps = nodes.argument(node, "eps", 1e-5, 4)
    elif name == "rms_norm":
        affine, eps = [nodes.argument(node, "weight", None, 2)], nodes.argument(node, "eps", None, 3)
        eps = torch.finfo(torch.float32).eps if eps is None else eps
    else:
        return None
    while affine and affine[-1] is None:
        affine.pop()
    fits = _is_eps(eps) and all(_is_vector(item, node) for item in affine)
    return Part(Kind.NORMED, name == "layer_norm", eps, tuple(affine)) if fits else None


def _arithmetic(node: fx.Node, name: str, own: Any, other: Any) -> Part | None:
    if not isinstance(own, Part):
        return None
    if name == "pow":
        kind = _POWERS.get((own.kind, other)) if isinstance(other, int | float) else None
        return kind and own._replace(kind=kind)
    if name == "add" and own.kind is Kind.VARIANCE:
        return own._replace(eps=own.eps + other) if _is_eps(other) else None
    if own.kind is Kind.NORMED and (name, len(own.affine)) in (("mul", 0), ("add", 1)):
        return own._replace(affine=(*own.affine, other)) if _is_vector(other, node) else None
    if own.kind is not Kind.VALUE or not isinstance(other, Part) or own.centred != other.centred:
        return None
    if (name, other.kind) == ("sub", Kind.MEAN):
        return own._replace(centred=True)
    scales = (name, other.kind) in (("mul", Kind.INVERSE), ("div", Kind.ROOT))
    return other._replace(kind=Kind.NORMED) if scales else None


def _is_eps(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1


def _is_vector(item: Any, beside: fx.Node) -> bool:
    """Whether it has a value for each channel, and could be computed ahead of the read."""
    if not nodes.is_float(item) or not tensors.is_ordinary(nodes.example(item)):
        return False
    fits = nodes.shape(item) == nodes.shape(beside)[-1:] and nodes.device(item) == nodes.device(beside)
    return fits and nodes.example(item).dtype in _DTYPES and _ops_behind(item) is not None


def _ops_behind(node: fx.Node) -> list[fx.Node] | None:
    """In order, those that make a gain such as ``1 + weight.float()`` from a graph input."""
    if node.op == "placeholder":
        return []
    if nodes.name(node) not in {"add", "mul", *_CASTS} or len(node.all_input_nodes) != 1 or nodes.mutated(node):
        return None
    earlier = _ops_behind(node.all_input_nodes[0])
    return None if earlier is None else [*earlier, node]


def _body(parts: dict[fx.Node, Part], result: fx.Node) -> list[fx.Node]:
    """The read and the norm's nodes, last first."""
    needed = {result}
    for node in reversed(parts):
        needed.update(node.all_input_nodes if node in needed else ())
    return [node for node in reversed(parts) if node in needed]


def _value_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if nodes.name(user) not in ("size", "sym_size")]


def _can_fold(step: fx.Node, parts: dict[fx.Node, Part], result: fx.Node) -> bool:
    """Whether nothing else needs the read, and nothing on the way changes what the norm would do."""
    body = _body(parts, result)
    for node in body[1:]:
        has_its_shape = parts[node].kind in (Kind.VALUE, Kind.NORMED)
        if any(user not in body for user in (_value_users(node) if has_its_shape else node.users)):
            return False
    between = list(itertools.takewhile(lambda node: node is not result.next, _from(step)))
    gains = [node for item in parts[result].affine for node in _ops_behind(item) or ()]
    return all(regions.of(node) == regions.of(step) for node in (*body, *gains)) and not any(
        dynamo.sets_grad(node) is not None or nodes.mutated(node) for node in between
    )


def _from(node: fx.Node) -> Iterator[fx.Node]:
    while node.op != "root":
        yield node
        node = node.next


def _dtype_in_use(result: fx.Node) -> torch.dtype:
    """The one that autocast gives the norm's result for each of its uses, or else its own."""
    own, users, found = nodes.example(result).dtype, _value_users(result), set()
    for user in users:
        if nodes.name(user) in ("view", "reshape") and nodes.is_float(user) and nodes.example(user).dtype == own:
            users += _value_users(user)
        else:
            found.add(nodes.example(user).dtype if nodes.name(user) in _PRODUCTS and nodes.is_float(user) else own)
    return found.pop() if len(found) == 1 and own is torch.float32 else own


def _fold(step: fx.Node, read: fx.Node, parts: dict[fx.Node, Part], result: fx.Node, order: dict[fx.Node, int]) -> None:
    (_, centred, eps, affine), dtype = parts[result], _dtype_in_use(result)
    for node in (node for item in affine for node in _ops_behind(item) or () if order[node] > order[step]):
        step.prepend(node)
        order[node] = order[step]
    step.kwargs = dict(zip(("gain", "offset"), affine, strict=False))
    name = str(dtype).removeprefix("torch.")
    set_rule(step, norm="layer" if centred else "rms", eps=float(eps), affine=len(affine), read_dtype=name)
    read.meta["example_value"] = nodes.example(result).to(dtype)
    for node in _body(parts, result)[:-1]:
        node.replace_all_uses_with(read)
        step.graph.erase_node(node)
