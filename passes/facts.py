"""Facts about a whole flat graph, gathered once: order, constants, layers and in-place edits."""

import bisect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator

from torch import fx

from mhc_compile.compat import dynamo, tensors
from mhc_compile.passes import nodes

# Ops that mix channels or tokens: a branch is learned, or like PoolFormer's takes its place, if it has one.
LAYER = re.compile(
    r"(bi)?linear(_dynamic.*|_relu.*)?|.*(matmul|einsum|tensordot|attention|attn|lstm|gru|rnn|fft|pool).*|.*conv([123]d|_transpose.d|olution).*"
    r"|(b|add|badd|addb|_?grouped_|_?scaled_|_int_)?mm|(add)?mv"
)
RANDOM = re.compile(r"rand.*|bernoulli|normal|uniform|multinomial|.*dropout.*|empty.*|new_empty")


def follow_mutations(graph: fx.Graph) -> None:
    """After ``x.add_(y)`` or ``x[0] = y`` later nodes still name ``x``. Make them name its new value."""
    latest: dict[fx.Node, fx.Node] = {}
    first: dict[fx.Node, fx.Node] = {}

    def current(node: fx.Node) -> fx.Node:
        return latest.get(first.get(node, node), node)

    def replace(old: fx.Node, new: fx.Node) -> None:
        first[new] = first.get(old, old)
        latest[first[new]] = new

    for node in list(graph.nodes):
        if any(current(item) is not item for item in node.all_input_nodes):
            node.args, node.kwargs = fx.map_arg(node.args, current), fx.map_arg(node.kwargs, current)
        if (target := nodes.mutated(node)) is None:
            continue
        if nodes.is_tensor(node):
            replace(target, node)
        for tensor in [*([] if nodes.is_tensor(node) else [target]), *_viewed(first.get(target, target))]:
            with graph.inserting_after(node):
                after = graph.call_function(nodes.edited, (current(tensor), node))
            after.meta = {**node.meta, "example_value": nodes.example(tensor)}
            after.meta.pop("hinted_shape", None)
            replace(current(tensor), after)


def _viewed(view: fx.Node) -> Iterator[fx.Node]:
    """The tensors that a node is a view of."""
    storage = tensors.storage_id(nodes.example(view))
    while nodes.name(view) in nodes.VIEWS:
        view = view.all_input_nodes[0]
        if nodes.is_tensor(view):
            if tensors.storage_id(nodes.example(view)) != storage:
                return
            yield view


class Facts:
    def __init__(self, graph: fx.Graph) -> None:
        self.order: dict[fx.Node, int] = {node: index for index, node in enumerate(graph.nodes)}
        self.inputs = {node: nodes.value_inputs(node) for node in graph.nodes}
        self.static: set[fx.Node] = set()  # parameters, buffers and what is computed from them alone
        self.layers: set[fx.Node] = set()
        self._storage: dict[fx.Node, object] = {}
        self._edits: dict[object, list[fx.Node]] = defaultdict(list)
        self.without_gradients: set[fx.Node] = set()  # under a no_grad block of the graph's own
        aliases: dict[object, list[fx.Node]] = defaultdict(list)
        switched_off = False
        for node in graph.nodes:
            if (enabled := dynamo.sets_grad(node)) is not None:
                switched_off = not enabled
            elif switched_off:
                self.without_gradients.add(node)
            if self._is_static(node) and not LAYER.fullmatch(nodes.name(node)):  # a trunk may start from constants
                self.static.add(node)
            elif self._is_layer(node):
                self.layers.add(node)
            if nodes.is_tensor(node):
                self._storage[node] = tensors.storage_id(nodes.example(node)) or node
                aliases[self._storage[node]].append(node)
            if (target := nodes.mutated(node)) is not None:
                self._edits[self._storage[target]].append(node)
        self._needed_until: dict[fx.Node, int] = {}
        for storage in self._edits:
            last_uses = itertools.accumulate(map(self._last_use, aliases[storage]), max, initial=0)
            self._needed_until.update(zip(aliases[storage], last_uses, strict=False))

    def _is_static(self, node: fx.Node) -> bool:
        if "static" in node.meta:
            return node.meta["static"]
        if node.op == "placeholder":
            return not nodes.is_tensor(node) or dynamo.is_static_input(node)
        operands = [item for item in node.all_input_nodes if nodes.is_tensor(item) or item in self.inputs[node]]
        if nodes.name(node) in nodes.FIRST_ARGUMENT_ONLY:
            operands = operands[:1]
        return self.static.issuperset(operands) and not RANDOM.fullmatch(nodes.name(node))

    def _is_layer(self, node: fx.Node) -> bool:
        if LAYER.fullmatch(nodes.name(node)) or "layer" in node.meta:
            return node.meta.get("layer", True)
        # An op that we cannot see into, such as a quantised or fused layer, counts if it takes a matrix.
        opaque = any("attribute" in item.meta for item in node.all_input_nodes) or not nodes.name(node)
        opaque = opaque or getattr(node.target, "namespace", "aten") != "aten" or hasattr(node.target, "overloads")
        weights = (item for item in node.all_input_nodes if item in self.static and nodes.is_tensor(item))
        return opaque and any(self._is_matrix(weight, node) for weight in weights)

    def _is_matrix(self, weight: fx.Node, user: fx.Node) -> bool:
        """A quantised one may be packed into one column, which is far longer than a norm's weight."""
        if sum(size != 1 for size in nodes.shape(weight)) >= 2:
            return True
        inputs = (item for item in user.all_input_nodes if item not in self.static and nodes.is_float(item))
        widths = [size for item in inputs for size in nodes.shape(item)[1:] if isinstance(size, int)]
        return len(nodes.shape(weight)) == 2 and nodes.elements(weight) > 2 * max(widths, default=math.inf)

    def weights(self, layer: fx.Node) -> list[fx.Node]:
        """The graph inputs that a layer's constant operands are made from."""
        found = [item for item in layer.all_input_nodes if item in self.static]
        for node in found:
            found += [item for item in node.all_input_nodes if item not in found]
        return [node for node in found if node.op == "placeholder" and nodes.is_float(node)]

    def _last_use(self, node: fx.Node) -> int:
        if node.op == "placeholder":
            return len(self.order)
        return max((self.order[user] for user in node.users), default=0)

    def edited(
        self, node: fx.Node, after: fx.Node, before: fx.Node | None, by_other_than: Container[fx.Node] = ()
    ) -> bool:
        """Whether the node's memory changes in place between two nodes, or with None, before the graph ends."""
        edits = self._edits.get(self._storage[node], [])
        start = bisect.bisect_right(edits, self.order[after], key=self.order.__getitem__)
        for edit in itertools.islice(edits, start, None):
            if before is not None and self.order[edit] >= self.order[before]:
                break
            if edit not in by_other_than:
                return True
        return False

    def is_observed(self, edit: fx.Node) -> bool:
        """Whether an in-place op's effect is seen through another alias, or by the graph's caller."""
        return nodes.mutated(edit) is not None and self._needed_until.get(edit, 0) > self.order[edit]
