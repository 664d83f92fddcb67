"""Run a model once, and watch its reads and writes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from mhc_compile import definition
from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.layer import HyperConnection
from mhc_compile.model import preserving, scope
from mhc_compile.model.mixers import has_mixers
from mhc_compile.options import Options
from mhc_compile.passes import nodes
from mhc_compile.runtime.matching import Mixer, Site, mixer_path
from mhc_compile.tools.diagnosis import own
from mhc_compile.tools.diagnosis.padding import Padding
from mhc_compile.tools.diagnosis.result import Diagnosis
from mhc_compile.tools.diagnosis.trace import Trace, plain_arithmetic
from mhc_compile.tools.trial import Trial

_NO_MIXERS = (
    "The model has no mixers to diagnose. Attach them with mhc_compile.prepare(model, args), by a first call under "
    'torch.compile(model, backend="mhc"), or with mhc_compile.load. A model with streams=1 never has any.'
)


def diagnose(
    model: Callable[..., Any], args: Any = (), kwargs: Mapping[str, Any] | None = None, *, mask: Tensor | None = None
) -> Diagnosis:
    """Measure the model's mixing on these inputs, in eval mode. The model and the random state stay as they were.

    Tokens count unless ``mask``, or else the model's own ``attention_mask`` argument, has a 0 for them.
    """
    inner = modules.unwrap(model)
    if isinstance(inner, nn.parallel.DistributedDataParallel):  # its forward would wait for the other ranks
        inner = modules.unwrap(inner.module)
    module, (args, kwargs) = inner if isinstance(inner, nn.Module) else None, preserving.arguments(inner, args, kwargs)
    padding = Padding(inner if module is None else module.forward, args, kwargs, mask)
    trial = _Trial(module, padding)
    is_bare = (
        module is not None
        and not has_mixers(module)
        and not any(isinstance(item, HyperConnection) for item in module.modules())
    )
    if not is_bare:
        with own.watching_layers(module, padding, trial.traces):
            trial.run(inner, args, kwargs, Options() if module is None or has_mixers(module) else None, compiled=False)
    attached = {id(item) for change in trial.changes for added in change.added.values() for _, item in added}
    only_for_the_trial = bool(attached) and all(id(bias) in attached for bias in trial.biases)
    traces = [trace for trace in trial.traces if len(trace) and not only_for_the_trial]
    if not traces and (is_bare or module is None):
        traces = own.of_spelled(inner, args, kwargs, padding)
    if not traces:
        ran_nothing = "No token of these inputs reaches an mHC site. Give diagnose a batch that does."
        raise MHCError(_NO_MIXERS if is_bare or module is None else ran_nothing)
    padding.require_used()
    return Diagnosis([trace.finish() for trace in traces])


class _Trial(Trial):
    """Hands the coefficients of each read and write to the trace of its chain."""

    def __init__(self, model: nn.Module | None, padding: Padding) -> None:
        super().__init__()
        self.model, self.padding = model, padding
        self.traces: list[Trace] = []
        self.biases: list[Tensor] = []  # of the mixers that ran
        self._opening: dict[tuple[int, int], Trace] = {}  # by forward pass and chain
        self._after: dict[int, tuple[Trace, Trace]] = {}  # by the age of a write: its trace, and that as it was then

    def _name(self, site: Site, mixer: Mixer) -> str:
        path = None if self.model is None else scope.path(self.model, mixer[0])
        return mixer_path(site.root, mixer) if path is None else f"{path}.{mixer[1]}".lstrip(".")

    def _pre(self, site: Site, mixer: Sequence[Tensor], statistics: Tensor, used: Tensor | None = None) -> Tensor:
        self.biases.append(getattr(site.owner, f"{site.mixer[1]}_bias"))
        if site.rule.static:
            return statistics
        pre = definition.coefficients(statistics[..., :-1], statistics[..., -1:], mixer[1], mixer[2], site.rule)[0]
        return definition.reading(pre, used, site.rule)

    def opened(self, site: Site, mixer: Sequence[Tensor], gates: Tensor, statistics: Tensor) -> None:
        if gates.numel() and site.opener is not None:
            with plain_arithmetic(gates):
                pre, mask = self._pre(site, mixer, statistics), self.padding.of_next_chain(gates.shape[:-1])
                trace = Trace(site.rule, self._name(site, site.opener), pre, gates, mask)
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
        with plain_arithmetic(gates):
            source, pre = str(nodes.line(site.add)), self._pre(site, mixer, statistics, used)
            trace.add_site(name, name.rpartition(".")[0], source, used, streams, pre, gates)
        self._after[site.leaving.age] = trace, copy.copy(trace)
