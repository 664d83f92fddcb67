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
