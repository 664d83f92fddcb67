"""What one node of a traced or recorded graph is: its op, its example value, and where in the model it comes from."""

import functools
import math
import operator
import os
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from mhc_compile.compat import dynamo, tensors

_OPERATOR_NAMES = {
    **dict.fromkeys(("truediv", "true_divide", "divide", "rdiv", "rtruediv"), "div"),
    **dict.fromkeys(("multiply", "rmul"), "mul"),
    **dict.fromkeys(("subtract", "rsub"), "sub"),
    "rpow": "pow",
    "_get_data_attr": "data",
}
_IN_PLACE_OPERATORS = {
    operator.iadd: "add",
    operator.isub: "sub",
    operator.imul: "mul",
    operator.itruediv: "div",
    operator.ipow: "pow",
    operator.setitem: "setitem",
}
_IN_PLACE_DUNDERS = {
    "__iadd__": "add",
    "__isub__": "sub",
    "__imul__": "mul",
    "__idiv__": "div",
    "__itruediv__": "div",
    "__ipow__": "pow",
    "__setitem__": "setitem",
}
# Ops whose result may share the memory of their first argument.
PARTS = {"getitem", "select", "narrow", "chunk", "split", "unbind"}  # these take some of its elements
RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
TRANSPOSITIONS = {"permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis"}
VIEWS = {*PARTS, *RESHAPES, *TRANSPOSITIONS, "getattr", "detach", "data"}
# Ops that take only a size, dtype or device from these tensor arguments.
FIRST_ARGUMENT_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_NO_VALUES = re.compile(r"new_(zeros|ones|empty|full|tensor)|\w+_like|detach")
# Our own frames around a module's forward.
_WRAPPERS = (os.path.join("mhc_compile", "entry.py"), os.path.join("mhc_compile", "compat", "frames.py"))
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n(?: {4}(.*))?')


def edited(tensor: torch.Tensor, edit: object) -> torch.Tensor:
    """Stands for a tensor after an in-place op that does not return it: an assignment, or an edit of a view."""
    return tensor


def same(tensor: torch.Tensor) -> torch.Tensor:
    """Stands for a view or copy that the recorder did not see being made."""
    return tensor


def unseen(*inputs: torch.Tensor) -> None:
    """Stands for ops that the recorder did not see. It is a layer if it takes a matrix, or its metadata says so."""


def name(node: fx.Node) -> str:
    """One name for every spelling of an op: ``x + y``, ``x.add_(y)`` and ``torch.add`` are all ``add``."""
    return target_name(node.target) if node.op in ("call_function", "call_method") else ""


@functools.lru_cache(maxsize=4096)
def target_name(target: Any) -> str:
    if known := _IN_PLACE_OPERATORS.get(target) or _IN_PLACE_DUNDERS.get(target):
        return known
    if isinstance(target, str):
        spelled = target
    elif str(getattr(target, "__module__", None) or "torch").startswith(("torch", "_operator", "builtins")):
        spelled = getattr(target, "__name__", "").partition(".")[0]
    else:
        return ""
    spelled = spelled.strip("_") if spelled.endswith("_") else spelled
    return _OPERATOR_NAMES.get(spelled, spelled)


def mutated(node: fx.Node) -> fx.Node | None:
    """The tensor that the node changes in place."""
    if node.op not in ("call_function", "call_method"):
        return None
    if (written := tensors.written_argument(node.target)) is not None:
        result = argument(node, written[1], None, written[0])
        return result if is_tensor(result) else None
    target = node.kwargs.get("out") or (node.args[0] if node.args else None)
    if not isinstance(target, fx.Node) or not is_tensor(target):
        return None
    return target if is_in_place(node.target) or node.kwargs.get("out") or argument(node, "inplace", False) else None


def is_in_place(target: Any) -> bool:
    spelled = target if isinstance(target, str) else getattr(target, "__name__", "").partition(".")[0]
    by_name = spelled.endswith("_") and not spelled.endswith("__") and spelled != "requires_grad_"
    return by_name or target in _IN_PLACE_OPERATORS or target in _IN_PLACE_DUNDERS


def argument(node: fx.Node, keyword: str, default: Any, position: int | None = None) -> Any:
    """An argument of the call, however it was passed. Python functions know their own positions."""
    code = getattr(node.target, "__code__", None)
    if code is not None and keyword in code.co_varnames[: code.co_argcount]:
        position = code.co_varnames.index(keyword)
    if position is not None and position < len(node.args):
        return node.args[position]
    return node.kwargs.get(keyword, default)


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def device(node: fx.Node) -> torch.device:
    """A recorded node's example is on the meta device, whatever its tensor's was."""
    return node.meta.get("device") or example(node).device


def requires_grad(node: fx.Node) -> bool:
    return node.meta.get("requires_grad") or example(node).requires_grad


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(example(node), torch.Tensor)


def holds_tensors(node: fx.Node) -> bool:
    """Whether the node is a sequence of results, and not, say, a shape."""
    value = example(node)
    return isinstance(value, tuple | list) and any(isinstance(item, torch.Tensor | tuple | list) for item in value)


def is_float(node: object) -> bool:
    return isinstance(node, fx.Node) and is_tensor(node) and example(node).is_floating_point()


def carries_tensors(node: fx.Node) -> bool:
    """Whether values flow through the node: it is a tensor, several, or an assignment to one."""
    return is_tensor(node) or holds_tensors(node) or mutated(node) is not None or name(node) == "setitem"


def _is_integer(node: fx.Node) -> bool:
    return is_tensor(node) and not (example(node).is_floating_point() or example(node).is_complex())


def elements(node: fx.Node) -> int:
    """The tensor's size, leaving out axes that depend on data."""
    return math.prod(size for size in shape(node) if isinstance(size, int))


def shape(node: fx.Node) -> tuple[int | str, ...]:
    """The sizes in the call being compiled. One that depends on data is given by its symbol."""
    if "hinted_shape" not in node.meta:
        hints = [(size, tensors.hint(size)) for size in example(node).shape]
        node.meta["hinted_shape"] = tuple(str(size) if hint is None else hint for size, hint in hints)
    return node.meta["hinted_shape"]


def value_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose floating-point values flow into the node."""
    op = name(node)
    if _NO_VALUES.fullmatch(op):
        return []
    inputs = node.all_input_nodes[:1] if op in FIRST_ARGUMENT_ONLY else node.all_input_nodes
    return [item for item in inputs if carries_tensors(item) and not _is_integer(item)]


def is_uninitialised(node: fx.Node) -> bool:
    return "empty" in name(node)


def scopes(node: fx.Node) -> tuple[Any, ...]:
    """The module calls around the node, outermost first. Dynamo's are keys: the module's id, "@", and the call's."""
    if "scopes" not in node.meta:
        node.meta["scopes"] = dynamo.module_calls(node)
    return node.meta["scopes"]


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    function: str
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.code}"


def lines(node: fx.Node) -> list[Line]:
    """The source lines that led to the node, outermost first."""
    if "lines" not in node.meta:
        node.meta["lines"] = [
            Line(file, int(number), dynamo.plain_name(function), code.strip())
            for file, number, function, code in _FRAME.findall(node.meta.get("stack_trace") or "")
            if not file.endswith(_WRAPPERS)
        ]
    return node.meta["lines"]


def line(node: fx.Node) -> Line:
    return (lines(node) or [Line("<unknown>", 0, "", "")])[-1]
