"""The ops that a chain continues through, and how each moves the channel axis.

Axes are counted from the end, so the last is -1.
"""

import enum
import functools
import heapq
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from mhc_compile.passes import nodes
from mhc_compile.passes.facts import Facts

MAX_SPELLING = 40  # the most nodes that one hand-written norm or activation may take


class Kind(enum.Enum):
    SAME = "same"  # a copy, a cast, or dropout that is switched off
    RESHAPE = "reshape"
    PERMUTE = "permute"
    DROPOUT = "dropout"
    SCALE = "scale"
    CLAMP = "clamp"
    ACTIVATION = "activation"
    NORM = "norm"
    DETACH = "detach"
    EDIT = "edit"  # an elementwise op, mask or indexed assignment, whose other operands all streams share


KEEPS_VALUES = (Kind.SAME, Kind.RESHAPE, Kind.PERMUTE)
ON_THE_SKIP = (*KEEPS_VALUES, Kind.SCALE, Kind.DROPOUT)  # what may lie between a branch's input and its add

_SAME = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone", "cpu", "cuda", "pos"}
_SAME |= {"requires_grad"}
_PERMUTE = {*nodes.TRANSPOSITIONS, "mT", "numpy_T"}
DROPOUT = re.compile(r"dropout([123]d)?|feature_dropout")
_CLAMP = {"clamp", "clip", "clamp_min", "clamp_max", "nan_to_num"}
_INDEXED = re.compile(r"masked_(fill|scatter)|index_(put|add|copy|fill)|(\w+_)?scatter(_add)?|copy|fill|zero|setitem")
_NORM = {"layer_norm", "rms_norm", "normalize"}
REDUCTIONS = {"mean", "var", "std", "var_mean", "std_mean", "sum", "norm", "linalg_norm", "linalg_vector_norm"}
_ACTIVATION = re.compile(
    r".*[ers]lu6?|gelu|silu|mish|hard\w+|soft(plus|sign|shrink)|log_?sigmoid|tanhshrink|_?threshold"
)


@dataclass(frozen=True)
class Step:
    """One op on the trunk: the nodes, in order, that turn ``source`` into the last of them."""

    kind: Kind
    source: fx.Node
    body: tuple[fx.Node, ...]

    @property
    def result(self) -> fx.Node:
        return self.body[-1]


class Route(NamedTuple):
    """How the trunk gets to a node: a tensor that has streams, and the ops since."""

    origin: fx.Node
    steps: tuple[Step, ...] = ()


@functools.cache
def is_pointwise(op: str) -> bool:
    if op in _SAME or op in _CLAMP or op in ("square", "where") or (_ACTIVATION.fullmatch(op) and op != "rrelu"):
        return True
    packet = getattr(torch.ops.aten, op, None) if op else None
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def reduced_axes(node: fx.Node) -> list[int] | None:
    """The axes that a reduction or a fused norm works across. None for any other op."""
    op = nodes.name(node)
    if op not in _NORM and op not in REDUCTIONS and op != "group_norm":
        return None
    rank = len(nodes.shape(node.all_input_nodes[0]))
    if op == "group_norm":
        return list(range(1 - rank, 0))
    if op in ("layer_norm", "rms_norm"):
        sizes = nodes.argument(node, "normalized_shape", (), 1)
        return list(range(-len(sizes) if isinstance(sizes, Sequence) else -1, 0))
    position = 2 if "norm" in op else 1
    axes = nodes.argument(node, "dim", node.kwargs.get("axis", 1 if op == "normalize" else None), position)
    axes = [axes] if type(axes) is int else axes
    if not isinstance(axes, Sequence) or not all(type(axis) is int for axis in axes):
        return list(range(-rank, 0))
    return [axis % rank - rank for axis in axes]


def permutation(node: fx.Node) -> list[int] | None:
    """For each axis of a transposition's result, the input's axis, counted from the front."""
    source = node.all_input_nodes[0]
    if len(node.all_input_nodes) > 1:
        return None
    rank = len(nodes.shape(source))
    with torch.device("meta"):
        probe = torch.empty(tuple(range(2, rank + 2)))  # its sizes tell the axes apart
    args, kwargs = fx.map_arg(node.args, lambda _: probe), fx.map_arg(node.kwargs, lambda _: probe)
    function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    return [size - 2 for size in function(*args, **kwargs).shape]


def _reshaped_axis(before: Sequence[int | str], after: Sequence[int | str], axis: int) -> int | None:
    """A reshape keeps an axis whole if one of its axes has the same size, and as many elements behind it."""

    def behind(sizes: Sequence[int | str], index: int) -> tuple[int, list[str]]:
        rest = sizes[len(sizes) + index + 1 :]
        return math.prod(s for s in rest if isinstance(s, int)), sorted(s for s in rest if isinstance(s, str))

    wanted = before[axis], behind(before, axis)
    return next(
        (index for index in range(-1, -len(after) - 1, -1) if (after[index], behind(after, index)) == wanted), None
    )


def moved_axis(step: Step, axis: int) -> int | None:
    if step.kind is Kind.RESHAPE:
        return _reshaped_axis(nodes.shape(step.source), nodes.shape(step.result), axis)
    if step.kind is Kind.PERMUTE:
        order = permutation(step.result) or []
        return order.index(len(order) + axis) - len(order)
    return axis


def joined(steps: Iterable[Step]) -> list[Step]:
    """The same steps with each run of reshapes as one, since a run may split the channels and join them again."""
    result: list[Step] = []
    for step in steps:
        if result and result[-1].kind is Kind.RESHAPE and step.kind in (Kind.RESHAPE, Kind.SAME):
            result[-1] = Step(Kind.RESHAPE, result[-1].source, result[-1].body + step.body)
        else:
            result.append(step)
    return result


def axis_map(origin: fx.Node, steps: Sequence[Step]) -> dict[int, int]:
    """Where each axis of ``origin`` ends up after the steps. An axis that they split or merge is left out."""
    moved: dict[int, int | None] = {axis: axis for axis in range(-len(nodes.shape(origin)), 0)}
    for step in joined(steps):
        moved = {start: None if axis is None else moved_axis(step, axis) for start, axis in moved.items()}
    return {start: axis for start, axis in moved.items() if axis is not None}


def kinds(steps: Iterable[Step]) -> frozenset[str]:
    """The kinds of step that change the streams whatever the mode and the dtype."""
    changing = (Kind.NORM, Kind.ACTIVATION, Kind.SCALE, Kind.EDIT)
    return frozenset(step.kind.value for step in steps if step.kind in changing)


def is_relu(step: Step) -> bool:
    return len(step.body) == 1 and nodes.name(step.result) == "relu"


def reworked(start: fx.Node) -> list[fx.Node]:
    """The users of a node, and of what views and pointwise ops make of it."""
    users = list(start.users)
    for node in users:
        if (op := nodes.name(node)) in nodes.VIEWS or is_pointwise(op):
            users += [user for user in node.users if user not in users]
    return users


def assigns(node: fx.Node) -> bool:
    return _INDEXED.fullmatch(nodes.name(node)) is not None or nodes.mutated(node) is not None


def gathers(node: fx.Node) -> bool:
    """Whether the op puts values at some indices of a tensor."""
    return _INDEXED.fullmatch(op := nodes.name(node)) is not None and op not in ("masked_fill", "copy", "fill", "zero")


def _only_slices(index: object) -> bool:
    return all(item is ... or isinstance(item, slice) for item in (index if isinstance(index, tuple) else [index]))


def _made_from(source: fx.Node, ordered: Iterable[fx.Node]) -> tuple[fx.Node, ...]:
    """The others, such as a mask's cast, are operands that all streams share."""
    body = [source]
    for node in ordered:
        if any(item in body for item in node.all_input_nodes):
            body.append(node)
    return tuple(body[1:])


class Trunk:
    """Finds, for any node, the trunk op that ends in it."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._steps: dict[fx.Node, Step | None] = {}
        self._edits: dict[fx.Node, list[Step]] = {}

    def step(self, node: fx.Node) -> Step | None:
        if node not in self._steps:
            usable = nodes.is_float(node) and node not in self._facts.static and node.op != "placeholder"
            self._steps[node] = self._find(node) if usable and nodes.shape(node) else None
        return self._steps[node]

    def path(self, node: fx.Node, kinds: Sequence[Kind] = tuple(Kind)) -> tuple[fx.Node, list[Step]]:
        """The earliest node that steps of these kinds lead from, and those steps in order."""
        steps = []
        while (step := self.step(node)) is not None and step.kind in kinds:
            steps.append(step)
            node = step.source
        return node, steps[::-1]

    def route(
        self, node: fx.Node, age: Callable[[fx.Node], int | None], known: dict[fx.Node, Route | None]
    ) -> Route | None:
        """The route from the streams that were written last, among those that reach the node.

        ``age`` grows with each write, and is None for a node without streams. ``known`` keeps the answers.
        """
        pending = [node]  # a trunk may have more ops than Python has stack
        while pending:
            last = pending.pop()
            if age(last) is not None:
                known[last] = Route(last)
            elif last in known:
                continue
            elif open_ends := [step.source for step in self._choices(last) if step.source not in known]:
                pending += [last, *open_ends]
            else:
                earlier = ((known[step.source], step) for step in self._choices(last))
                routes = [Route(route.origin, (*route.steps, step)) for route, step in earlier if route is not None]
                known[last] = max(routes, key=lambda route: (age(route.origin), -len(route.steps)), default=None)
        return known[node]

    def _choices(self, node: fx.Node) -> Sequence[Step]:
        """The steps that end in a node: one for each operand that could be the trunk."""
        if (step := self.step(node)) is not None:
            return (step,)
        if node not in self._edits:
            usable = nodes.is_float(node) and node not in self._facts.static and nodes.shape(node)
            self._edits[node] = self._find_edits(node) if usable else []
        return self._edits[node]

    def _find_edits(self, node: fx.Node) -> list[Step]:
        op, edit = nodes.name(node), node.args[1] if node.target is nodes.edited else node
        assert isinstance(edit, fx.Node)
        if node.target is nodes.edited or _INDEXED.fullmatch(op):
            source = node.all_input_nodes[0]
            if source.target is nodes.edited and nodes.name(edit) == "setitem" and edit.args[2] is source.args[1]:
                return [Step(Kind.SAME, source, (edit, node))]  # x[i] += y ends by assigning the view to itself
            known = is_pointwise(nodes.name(edit)) or _INDEXED.fullmatch(nodes.name(edit))
            body = tuple(dict.fromkeys([*self._between(source, edit), edit, node]))
            reaches = edit.all_input_nodes[0] in (source, *body)
            return [Step(Kind.EDIT, source, body)] if known and reaches else []
        whole = (item for item in self._facts.inputs[node] if nodes.is_float(item) and item not in self._facts.static)
        sources = [item for item in whole if nodes.shape(item) == nodes.shape(node)] if is_pointwise(op) else []
        return [Step(Kind.EDIT, source, (node,)) for source in sources if nodes.mutated(node) in (None, source)]

    def _between(self, source: fx.Node, edit: fx.Node) -> tuple[fx.Node, ...]:
        """The ops that make an edit's operands from parts of the trunk, as in ``x[i] = x[i] + y``, in order."""
        order, found, pending = self._facts.order, set[fx.Node](), list(self._facts.inputs[edit])
        while pending and len(found) < MAX_SPELLING:
            node = pending.pop()
            op = nodes.name(node)
            if order[node] > order[source] and node not in found and (op in nodes.VIEWS or is_pointwise(op)):
                found.add(node)
                pending += node.all_input_nodes[:1] if op in nodes.VIEWS else self._facts.inputs[node]
        return _made_from(source, sorted(found, key=order.__getitem__))

    def _operands(self, node: fx.Node) -> list[fx.Node]:
        """The inputs that differ from stream to stream. A clamp's limits are shared by all streams."""
        op = nodes.name(node)
        inputs = self._facts.inputs[node] if op in _SAME | nodes.RESHAPES | {"expand_as"} else node.all_input_nodes
        inputs = [item for item in inputs if nodes.is_tensor(item) or nodes.holds_tensors(item)]
        inputs = [item for item in inputs if item not in self._facts.static]
        return [item for item in inputs if op not in _CLAMP or nodes.shape(item)]

    def _find(self, node: fx.Node) -> Step | None:
        if node.target is nodes.same:
            return Step(Kind.SAME, node.all_input_nodes[0], (node,))
        op, operands = nodes.name(node), self._operands(node)
        if len(operands) != 1 or not nodes.is_float(operands[0]) or not nodes.shape(operands[0]):
            return self._spelled_out(node)
        kind = self._kind(node, op, operands[0])
        return None if kind is None else Step(kind, operands[0], (node,))

    def _kind(self, node: fx.Node, op: str, source: fx.Node) -> Kind | None:
        if op in nodes.RESHAPES:
            return Kind.RESHAPE if nodes.example(node).dtype == nodes.example(source).dtype else None
        if op in _PERMUTE or (op == "getattr" and node.args[1] in ("T", "mT")):
            return Kind.PERMUTE if permutation(node) else None
        if nodes.shape(node) != nodes.shape(source):
            return None
        if op in _SAME or op in ("expand", "expand_as") or (op == "getitem" and _only_slices(node.args[1])):
            return Kind.SAME
        if op in ("detach", "data") or (op == "getattr" and node.args[1] == "data"):
            return Kind.DETACH
        if DROPOUT.fullmatch(op):
            training = nodes.argument(node, "training", node.kwargs.get("train", True), 2)
            return Kind.DROPOUT if training and nodes.argument(node, "p", 0.5, 1) != 0 else Kind.SAME
        if op in _NORM or (op == "group_norm" and nodes.argument(node, "num_groups", None, 1) == 1):
            return Kind.NORM
        if op in _CLAMP:
            return Kind.CLAMP
        uses = sum(item is source for item in (*node.args, *node.kwargs.values()))
        divided = op == "div" and node.args[0] is source and not str(node.target).startswith("__r")
        if uses == 1 and (op in ("mul", "neg") or divided):
            return Kind.SCALE
        if op in ("add", "sub", "addcmul") and any(map(nodes.is_tensor, set(node.all_input_nodes) - {source})):
            # A parameter added to the trunk is an edit, unless it is a norm's bias.
            before = self.step(self.path(source, (*KEEPS_VALUES, Kind.SCALE))[0])
            return Kind.NORM if before is not None and before.kind is Kind.NORM else None
        return Kind.ACTIVATION if is_pointwise(op) else None

    def _spelled_out(self, node: fx.Node) -> Step | None:
        """A norm or activation written out: every path into the node leads through one tensor of its shape."""
        order = self._facts.order
        body: list[fx.Node] = []
        pending, seen, kind = [(-order[node], node)], {node}, Kind.ACTIVATION
        while pending and len(body) < MAX_SPELLING:
            current = heapq.heappop(pending)[1]
            if body and not pending and nodes.is_float(current) and nodes.shape(current) == nodes.shape(node):
                return Step(kind, current, _made_from(current, reversed(body)))
            op, axes = nodes.name(current), reduced_axes(current)
            if axes is not None:
                rank = len(nodes.shape(current.all_input_nodes[0]))
                if rank > 1 and -rank in axes:  # statistics across the batch
                    return None
                kind = Kind.NORM
            elif not is_pointwise(op) and not self._restores_axis(current, op, node):
                return None
            body.append(current)
            for operand in set(self._operands(current)) - seen:
                seen.add(operand)
                heapq.heappush(pending, (-order[operand], operand))
        return None

    def _restores_axis(self, current: fx.Node, op: str, node: fx.Node) -> bool:
        """Whether ``current`` only picks or reshapes a statistic, as in ``x.mean(-1)[..., None]``."""
        if op not in ("getitem", "unsqueeze"):
            return False
        source = current.all_input_nodes[0]
        return not nodes.is_tensor(source) or len(nodes.shape(source)) < len(nodes.shape(current)) <= len(
            nodes.shape(node)
        )
