"""Format 1 in a graph: the opening read goes to the ops of the first branch that read the trunk."""

from typing import NamedTuple

from torch import fx

from mhc_compile.passes import nodes, streams, trunk
from mhc_compile.passes.detect import Candidate
from mhc_compile.passes.layout import Connection
from mhc_compile.passes.rewrite import Rewriter
from mhc_compile.passes.streams import Operand
from mhc_compile.passes.trunk import KEEPS_VALUES


class EarlyRead(NamedTuple):
    candidate: Candidate

    def _axis(self, connection: Connection) -> int:
        """The channel axis where the branch leaves the trunk."""
        moved = trunk.axis_map(self.candidate.forked, self.candidate.steps[self.candidate.fork :])
        return next(start for start, end in moved.items() if end == connection.axis)

    def emit(self, rewriter: Rewriter, connection: Connection) -> None:
        """Called before the first reader is copied."""
        site, fork, axis = self.candidate, self.candidate.forked, self._axis(connection)
        assert connection.opening is not None
        example, device = nodes.example(site.add), nodes.device(fork)
        start = rewriter.opening(fork, rewriter.value(fork), axis, connection, example)
        values = streams.copies(start, len(nodes.shape(fork)), connection.rule.streams)
        read, rewriter.early_gates[site.add] = rewriter.read(values, connection.opening, connection)
        read = read if device == example.device else read.to(device)
        seen = {fork: streams.like(read, connection.stream_dtype(example), axis, nodes.example(fork)).node}
        used = {item for reader in site.readers for item in reader.all_input_nodes}
        views = [step for step in site.steps[site.fork :] if step.kind in KEEPS_VALUES]
        while views and views[-1].result not in used:
            views.pop()
        for step in views:
            if step.source in seen:
                seen[step.result] = rewriter.run(step, fx.Proxy(seen[step.source], rewriter.tracer), True).node
        for reader in site.readers:
            rewriter.overrides[reader].update(seen)

    def gates(self, rewriter: Rewriter, connection: Connection) -> Operand:
        site = self.candidate
        return rewriter.move_gates(rewriter.early_gates[site.add], site.steps[site.fork :], self._axis(connection))
