"""Record one whole call of a model as plain residual code, whatever breaks Dynamo would make in it."""

import functools
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from mhc_compile.compat import checkpointing, frames, modes, modules, tensors
from mhc_compile.eager import hidden, slices
from mhc_compile.eager.recorder import Recorder
from mhc_compile.model import preserving
from mhc_compile.options import Options
from mhc_compile.passes import detect
from mhc_compile.passes.detect import Detection
from mhc_compile.runtime import contexts
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.contexts import Arguments, Context
from mhc_compile.runtime.graphs import GraphMatch
from mhc_compile.runtime.matching import Match
from mhc_compile.runtime.states import ChainPosition
from mhc_compile.runtime.tape import Tape
from mhc_compile.runtime.values import Op, Value


class Recording(NamedTuple):
    found: Detection
    values: list[Value]  # in the order of the graph's nodes
    top: Call
    positions: dict[Value, ChainPosition]  # of the inputs that bring streams
    kept: list[Any]  # every result, if that was asked for

    @property
    def modules(self) -> list[nn.Module]:
        """Those that ran."""
        calls = dict.fromkeys(value.call for value in self.values if value.call is not None)
        return list(dict.fromkeys(item.module for call in calls for item in call.path if item.module is not None))

    def around(self, node: fx.Node) -> list[Any]:
        """The modules whose calls lie around a node."""
        return [call.module for call in (self.values[node.meta["index"]].call or self.top).path]

    def tensor(self, node: fx.Node) -> Tensor | None:
        """A parameter, or what an op made in a run that keeps its tensors."""
        return (reference := self.values[node.meta["index"]].tensor) and reference()

    def gate_parameters(self, model: nn.Module) -> frozenset[str]:
        """The names of the parameters that the model's own mHC computes its gates with."""
        used = {id(self.tensor(node)) for node in self.found.spelled.parameters(self.found.facts)}
        return frozenset(modules.plain_path(name) for name, item in model.named_parameters() if id(item) in used)

    def skips_weights(self, model: nn.Module) -> bool:
        used = {id(value.tensor()) for value in self.values if value.static and value.tensor}
        return any(id(parameter) not in used for name, parameter in model.named_parameters() if "mhc" not in name)


class RecordedMatch(GraphMatch):
    def __init__(self, recording: Recording, match: Match) -> None:
        super().__init__(recording.found, match)
        self.recording = recording

    def value(self, node: fx.Node) -> Value:
        return self.recording.values[node.meta["index"]]

    def call(self, node: fx.Node) -> Call:
        return self.value(node).call or self.recording.top

    def weight(self, node: fx.Node) -> object:
        return self.recording.tensor(node)

    def incoming(self, node: fx.Node) -> ChainPosition | None:
        return self.recording.positions.get(self.value(node))


class _DryRecorder(Recorder):
    """It keeps nothing for a backward if it is ``frugal``, and can undo in-place edits of parameters."""

    def __init__(self, model: object, frugal: bool, unseen: hidden.HiddenWork, keeps: bool) -> None:
        super().__init__()
        self.frugal, self.unseen, self.keeps, self.kept = frugal, unseen, keeps, list[Any]()
        own = model.parameters() if isinstance(model, nn.Module) else ()
        self.unedited = {tensors.storage_id(item): item.data for item in own if not nn.parameter.is_lazy(item)}
        self.edited: list[tuple[Tensor, Tensor]] = []

    def run(self, op: Op, context: Context, args: Sequence[Any], kwargs: dict[str, Any], frame: FrameType) -> Any:
        if op.in_place and args and isinstance(args[0], Tensor):
            data = self.unedited.pop(tensors.storage_id(args[0]), None)
            self.edited += [] if data is None else [(data, data.clone())]
        self.unseen.before(op, args, kwargs, context, frame)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frugal):
            result = super().run(op, context, args, kwargs, frame)
        self.unseen.after(op, result, context, frame)
        self.kept += [(args, result)] * self.keeps
        return result

    def undo(self) -> None:
        for data, value in self.edited:
            data.copy_(value)


def record(
    model: Callable[..., Any],
    arguments: Arguments,
    options: Options | None,
    training: bool,
    position_of: Callable[[Tensor], ChainPosition | None] = lambda tensor: None,
    keeps: bool = False,
) -> Recording:
    """Run a function, or a method of a module. The model, the arguments and the random state stay as they were."""
    run, frugal = functools.partial(_record, model, arguments, options, training, position_of, keeps), True
    with frames.uncompiled(), modes.only(None), checkpointing.shielded(), checkpointing.unselected():
        try:
            recording = run(frugal, first := hidden.HiddenWork(()))
        except RuntimeError as error:
            if "grad" not in str(error):
                raise
            recording = run(frugal := False, first := hidden.HiddenWork(()))  # its forward takes gradients
        return run(frugal, hidden.HiddenWork(set(map(id, first.outsiders)))) if first.outsiders else recording


def _record(
    model: Any,
    arguments: Arguments,
    options: Options | None,
    training: bool,
    position_of: Callable[[Tensor], ChainPosition | None],
    keeps: bool,
    frugal: bool,
    unseen: hidden.HiddenWork,
) -> Recording:
    context, positions = contexts.outside(Tape(), options), dict[Value, ChainPosition]()
    tape, top = context.tape, context.call
    tape.log = log = list[Value]()

    def copied(old: Tensor, new: Tensor) -> None:
        if not frugal and old.requires_grad:
            new.requires_grad_()
        value = tape.entry(new, top).value
        value.is_unknown = False
        if (position := position_of(old)) is not None:
            positions[value] = position

    function, recorder = model, _DryRecorder(model, frugal, unseen, keeps)
    if arguments.method != "__call__":
        function, context = getattr(model, arguments.method), context.enter(model, arguments)
    with preserving.preserved(model, arguments, training):
        args, kwargs = preserving.private_copy(arguments.args, arguments.kwargs, copied)
        try:
            with modes.only(recorder), unseen.watching_calls(tape):
                result = contexts.within(context, function, *args, **kwargs)
        finally:
            recorder.undo()
    outputs = [tape.entry(item, top).value for item in tensors.tree_leaves(result) if isinstance(item, Tensor)]
    unseen.finish()
    history = _with_inputs([*log, *outputs])
    with modes.unobserved():
        graph = slices.build(history, {value: value.inputs for value in history})
        made = dict(zip(history, graph.nodes, strict=True))
        graph.output(tuple(made[value] for value in outputs))
        return Recording(detect.detect(graph), history, top, positions, recorder.kept)


def _with_inputs(values: list[Value]) -> list[Value]:
    seen = set(values)
    for value in values:
        for item in value.inputs:
            if item not in seen:
                seen.add(item)
                values.append(item)
    return sorted(seen, key=lambda value: value.serial)


def modules_of(function: Any, recording: Recording) -> list[nn.Module]:
    """The modules that a function may call directly: those that ran, and those that it names."""
    return [
        *recording.modules,
        *(item for model in preserving.named_models(function).values() for item in model.modules()),
    ]
