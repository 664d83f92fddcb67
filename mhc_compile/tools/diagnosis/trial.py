"""Run a model once, and watch its reads and writes."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile import definition
from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.model import scope
from mhc_compile.model.mixers import named_parameters
from mhc_compile.options import Options
from mhc_compile.passes import nodes
from mhc_compile.runtime.matching import Mixer, Site, mixer_path
from mhc_compile.tools.diagnosis.result import Diagnosis
from mhc_compile.tools.diagnosis.trace import Trace
from mhc_compile.tools.trial import Trial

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
    trial.run(inner, args, kwargs, Options(), compiled=False)
    attached = {id(item) for change in trial.changes for added in change.added.values() for _, item in added}
    if all(id(weight) in attached for weight in trial.weights):
        ran_nothing = "No token of these inputs reaches an mHC site. Give diagnose a batch that does."
        raise MHCError(_NO_MIXERS if attached or trial.model is None else ran_nothing)
    with _plain_arithmetic(trial.weights[0]):
        return Diagnosis([trace.finish() for trace in trial.traces])


@contextlib.contextmanager
def _plain_arithmetic(like: Tensor) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        yield


class _Trial(Trial):
    """Hands the coefficients of each read and write to the trace of its chain."""

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self.model = model
        self.traces: list[Trace] = []
        self.weights: list[Tensor] = []  # of the mixers that ran
        self._opening: dict[tuple[int, int], Trace] = {}  # by forward pass and chain
        self._after: dict[int, tuple[Trace, Trace]] = {}  # by the age of a write: its trace, and that as it was then

    def _name(self, site: Site, mixer: Mixer) -> str:
        path = None if self.model is None else scope.path(self.model, mixer[0])
        return mixer_path(site.root, mixer) if path is None else f"{path}.{mixer[1]}".lstrip(".")

    def _pre(self, site: Site, mixer: Sequence[Tensor], statistics: Tensor, used: Tensor | None = None) -> Tensor:
        self.weights.append(getattr(site.owner, f"{site.mixer[1]}_bias"))
        if site.rule.static:
            return statistics
        pre = definition.coefficients(statistics[..., :-1], statistics[..., -1:], mixer[1], mixer[2], site.rule)[0]
        return definition.reading(pre, used, site.rule)

    def opened(self, site: Site, mixer: Sequence[Tensor], gates: Tensor, statistics: Tensor) -> None:
        if gates.numel() and site.opener is not None:
            with _plain_arithmetic(gates):
                trace = Trace(site.rule, self._name(site, site.opener), self._pre(site, mixer, statistics), gates)
            self.traces.append(trace)
            self._opening[site.root.serial, site.slot.chain] = trace

    def written(
        self, site: Site, mixer: Sequence[Tensor], used: Tensor, streams: Tensor, gates: Tensor, statistics: Tensor
    ) -> None:
        if not gates.numel():
            return
        name = self._name(site, site.mixer)
        if site.arriving is None:
            trace = self._opening[site.root.serial, site.slot.chain]
        elif site.arriving.age not in self._after:
            raise MHCError(
                f"The chain through {name} opens outside this call. Diagnose the model that holds all of it."
            )
        else:
            trace, then = self._after[site.arriving.age]
            if len(trace) != len(then):  # a second head, which shows as a chain with the same start
                self.traces.append(trace := copy.copy(then))
        with _plain_arithmetic(gates):
            source, pre = str(nodes.line(site.add)), self._pre(site, mixer, statistics, used)
            trace.add_site(name, name.rpartition(".")[0], source, used, streams, pre, gates)
        self._after[site.leaving.age] = trace, copy.copy(trace)
