"""Run a model once, and watch its reads and writes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mhc_compile import definition
from mhc_compile.compat import dynamo, frames, modules, tensors
from mhc_compile.diagnosis.records import Diagnosis
from mhc_compile.diagnosis.trace import Trace, fingerprints
from mhc_compile.errors import MHCError
from mhc_compile.model.mixers import named_parameters
from mhc_compile.options import Options
from mhc_compile.runtime.binding import Binding
from mhc_compile.runtime.resolve import Placed
from mhc_compile.runtime.session import Session

_NO_MIXERS = (
    "The model has no mixers to diagnose. Attach them with mhc_compile.prepare(model, args), by a first call under "
    'torch.compile(model, backend="mhc"), or with mhc_compile.load. A model with streams=1 never has any.'
)


def diagnose(model: Callable[..., Any], args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Diagnosis:
    """Measure the model's mixing on these inputs, in eval mode. The model and the random state stay as they were."""
    inner = modules.unwrap(model)
    if isinstance(inner, nn.parallel.DistributedDataParallel):  # its forward would wait for the other ranks
        inner = modules.unwrap(inner.module)
    if isinstance(inner, nn.Module) and next(named_parameters(inner), None) is None:
        raise MHCError(_NO_MIXERS)
    trial = _Trial(inner if isinstance(inner, nn.Module) else None)
    try:
        trial.run(inner, args, kwargs)
    finally:
        trial.undo()
    if not frames.can_capture():
        raise MHCError(f"diagnose could not capture the model: {frames.why_not_captured()}.")
    attached = {id(parameter) for added in trial.added.values() for _, parameter in added}
    if all(id(weight) in attached for weight in trial.weights):
        ran_nothing = "No token of these inputs reaches an mHC site. Give diagnose a batch that does."
        raise MHCError(_NO_MIXERS if attached or trial.model is None else ran_nothing)
    with _plain_arithmetic(trial.weights[0]):
        return Diagnosis([trace.finish() for trace in trial.traces])


@contextlib.contextmanager
def _plain_arithmetic(like: Tensor) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        yield


class _Trial(Session):
    def __init__(self, model: nn.Module | None) -> None:
        super().__init__(Options())
        self.model = model
        self.traces: list[Trace] = []
        self.weights: list[Tensor] = []  # of the mixers that ran

    def around_graph(self, binding: Binding) -> contextlib.AbstractContextManager[Any]:
        return _Watcher(self, binding) if binding.resolved.placed else contextlib.nullcontext()


class _Watcher(TorchFunctionMode):
    """Hands the operands and results of one graph's mHC ops to the traces of their chains."""

    def __init__(self, trial: _Trial, binding: Binding) -> None:
        super().__init__()
        self.trial, self.binding, self.names = trial, binding, binding.mixer_paths(trial.model)
        self.mixers, placed = list(binding.resolved.mixers), binding.resolved.placed.values()
        self.openings = [(item.connection.opening, item) for item in placed if item.connection.opening is not None]
        self.sites = [(item.connection.mixer, item) for item in placed]

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is dynamo.CHECKPOINT:  # its body would run unwatched, and no backward follows
            with self:
                return args[0](*args[1:])
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.mhc.read.default, torch.ops.mhc.write_read.default) and args[0].numel():
            with _plain_arithmetic(args[0]):
                note = self._note_opening if func is torch.ops.mhc.read.default else self._note_site
                note(_local(args), _local(result))
        return result

    def _claim(self, waiting: list[tuple[int, Placed]], weight: Tensor) -> tuple[str, Placed]:
        """The mixer's name and the site of the first waiting read with this weight, or else of the next in order."""
        position = next((at for at, (mixer, _) in enumerate(waiting) if self._weight(mixer) is weight), 0)
        mixer, placed = waiting.pop(position)
        self.trial.weights.append(self._weight(mixer))
        return self.names[mixer], placed

    def _weight(self, mixer: int) -> Tensor:
        owner, name = self.mixers[mixer]
        return getattr(owner, f"{name}_weight")

    def _note_opening(self, args: list[Any], results: list[Tensor]) -> None:
        (_, weight, bias, scale, *_), (_, gates, statistics) = args, results
        name, placed = self._claim(self.openings, weight)
        rule = placed.connection.rule
        pre = definition.coefficients(statistics[..., :-1], bias, scale, rule)[0]
        self.trial.traces.append(Trace(placed.slot.chain, rule, name, pre, gates))

    def _note_site(self, args: list[Any], results: list[Tensor]) -> None:
        (_, _, used, weight, bias, scale, *_), (written, _, gates, statistics) = args, results
        name, placed = self._claim(self.sites, weight)
        pre = definition.coefficients(statistics[..., :-1], bias, scale, placed.connection.rule)[0]
        source = str(self.binding.scene.outline.candidates[placed.connection.candidate].lines[-1])
        trace = self._trace(placed, used, name)
        trace.add_site(name, name.rpartition(".")[0], source, used, written, pre, gates)

    def _trace(self, placed: Placed, used: Tensor, name: str) -> Trace:
        """The chain whose last read made these gates. Each model within a model numbers its chains from 0."""
        prints = fingerprints(used)[0]
        for trace in reversed(self.trial.traces):
            if trace.number == placed.slot.chain and torch.equal(trace.awaited, prints):
                return trace
        raise MHCError(f"The chain through {name} opens outside this call. Diagnose the model that holds all of it.")


def _local(values: Sequence[Any]) -> list[Any]:
    """Under tensor parallelism, this rank's tokens."""
    return [tensors.local(value) if isinstance(value, Tensor) else value for value in values]
