"""Notice a model that already widens its residual, in any layout, so that it gets no streams on top of its own.

Its mark is one branch output that is written into n streams, each with a gate: ``X + gates[n, 1] * y[1, C]``.
A mask over n tokens has that form too. So n and C must be fixed by parameters, and not by the input.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from torch import fx

from mhc_compile.options import MAX_STREAMS
from mhc_compile.passes import nodes, sums
from mhc_compile.passes.elements import CASTS
from mhc_compile.passes.facts import Facts
from mhc_compile.passes.sums import Split

_REACH = 64  # how many nodes are looked at
_KEEPS_ELEMENTS = {*CASTS, *nodes.RESHAPES, *nodes.TRANSPOSITIONS, "contiguous", "clone", "dropout"}


def stream_count(summands: Iterable[fx.Node], facts: Facts) -> int | None:
    """How many streams the summands of a residual add write one branch output into, if they do."""
    pending = list(summands)
    for node in pending:
        op, operands = nodes.name(node), facts.inputs[node]
        if op in _KEEPS_ELEMENTS or sums.terms(node) or (op == "mul" and len(operands) == 1):
            pending += [item for item in operands if item not in pending and len(pending) < _REACH]
        elif op in ("mul", "einsum", "matmul", "bmm") and len(operands) == 2 and all(map(nodes.is_float, operands)):
            for gates, output in itertools.permutations(sorted(operands, key=nodes.elements)):
                if output not in facts.static and (count := _outer(node, gates, output, facts)):
                    return count
    return None


def listed_streams(sites: Mapping[fx.Node, Split], facts: Facts) -> Iterator[list[fx.Node]]:
    """The adds that write one branch output into several tensors, each with its own part of one tensor of gates."""
    groups: dict[tuple[fx.Node, fx.Node], dict[fx.Node, fx.Node]] = {}  # by output and gates: each gate's add
    for add, split in sites.items():
        for term in split.other_tensors:
            if nodes.name(term) != "mul" or len(operands := term.all_input_nodes) != 2:
                continue
            gate, output = sorted(operands, key=lambda item: nodes.elements(item) if nodes.is_float(item) else 0)
            source = gate
            while nodes.name(source) in nodes.VIEWS:
                source = source.all_input_nodes[0]
            is_gated = nodes.is_float(gate) and nodes.is_float(source) and output not in facts.static
            if is_gated and nodes.elements(gate) < min(nodes.elements(source), nodes.elements(output)):
                groups.setdefault((output, source), {})[gate] = add
    return (list(adds.values()) for adds in groups.values() if len(set(adds.values())) > 1)


def mixed_lists(graph: Iterable[fx.Node], facts: Facts) -> Iterator[list[fx.Node]]:
    """The n sums that each weigh the same n + 1 tensors, of which one is a layer's: ``Σⱼ resᵢⱼ·Xⱼ + postᵢ·y``."""
    weighed: dict[fx.Node, frozenset[fx.Node]] = {}  # by each sum that has only such terms

    def of(item: object) -> frozenset[fx.Node] | None:
        if not nodes.is_float(item):
            return frozenset() if item == 0 else None  # as sum() starts
        assert isinstance(item, fx.Node)
        if nodes.name(item) != "mul" or len(operands := [*filter(nodes.is_float, item.all_input_nodes)]) != 2:
            return weighed.get(item)
        gate, tensor = sorted(operands, key=nodes.elements)
        return frozenset([tensor]) if nodes.shape(gate)[-1:] in ((), (1,)) and tensor not in facts.static else None

    groups: dict[frozenset[fx.Node], list[fx.Node]] = {}
    for add in graph:
        parts = [of(term.value) for term in sums.terms(add)]
        if (
            parts
            and None not in parts
            and len(found := frozenset[fx.Node]().union(*filter(None, parts))) <= MAX_STREAMS + 1
        ):
            weighed[add] = found
            groups.setdefault(found, []).append(add)
    for found, group in groups.items():
        if len(group) == len(found) - 1 >= 2 and _is_branch_of(max(found, key=facts.order.__getitem__), found, facts):
            yield group


def _is_branch_of(output: fx.Node, tensors: frozenset[fx.Node], facts: Facts) -> bool:
    """Whether the newest of the tensors comes from all the others, through a layer."""
    oldest, pending = min(map(facts.order.__getitem__, tensors)), [output]
    seen = {output}
    for node in pending:
        earlier = [] if node in tensors and node is not output else facts.inputs[node]
        pending += (new := [item for item in earlier if item not in seen and facts.order[item] >= oldest])
        seen.update(new)
    return tensors <= seen and any(node in facts.layers for node in seen - (tensors - {output}))


def _outer(product: fx.Node, gates: fx.Node, output: fx.Node, facts: Facts) -> int | None:
    total, size = nodes.elements(product), nodes.elements(output)
    count, channels = total // (size or 1), total // (nodes.elements(gates) or 1)
    fits = 2 <= count <= MAX_STREAMS and count * size == total and channels > 1 and count in nodes.shape(gates)
    fixed = fits and is_fixed_by_a_parameter(gates, count, facts) and is_fixed_by_a_parameter(output, channels, facts)
    return count if fixed else None


def is_fixed_by_a_parameter(values: fx.Node, count: int, facts: Facts) -> bool:
    """Whether so many values have a parameter with an entry for each, or come from a layer with an output for each."""
    pending = [values]
    for node in pending:
        if node in facts.static:
            is_stored = node.op == "placeholder" or facts.weights(node)  # and not made to the input's size
            if is_stored and nodes.is_float(node) and count in nodes.shape(node):
                return True
        elif node in facts.layers and nodes.is_tensor(node):
            widths = nodes.shape(node)[1:2] if "conv" in nodes.name(node) else nodes.shape(node)[-1:]
            if facts.weights(node) and any(isinstance(width, int) and width % count == 0 for width in widths):
                return True
        elif len(pending) < _REACH:
            inputs = node.all_input_nodes if nodes.name(node) == "detach" else facts.inputs[node]
            pending += [item for item in inputs if item not in pending]
    return False
