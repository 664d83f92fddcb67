"""Run a model once through the passes, note what they decide, and put everything back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from mhc_compile.backend.binding import Binding
from mhc_compile.backend.captured import Captured
from mhc_compile.backend.compilation import Compilation
from mhc_compile.compat import inspection, modules
from mhc_compile.decisions import Ledger
from mhc_compile.model import mixers, preserving
from mhc_compile.options import Options
from mhc_compile.runtime.adds import AddInCall
from mhc_compile.runtime.matching import Site
from mhc_compile.tools.report import breaks
from mhc_compile.tools.report.graphs import Graph
from mhc_compile.tools.report.result import Report
from mhc_compile.tools.trial import Trial


def explain(
    model: Callable[..., Any], args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """What ``torch.compile(model, backend="mhc", options=options)`` makes of the model. It changes nothing.

    The model runs on the example inputs, in eval mode and without Inductor. It may be on the meta device.
    """
    parsed = Options.parse(inspection.compile_options(model, "mhc") | options)
    model = modules.unwrap(model)
    models = preserving.named_models(model)
    trial = _Explanation(Ledger(models))
    with inspection.graph_breaks() as heard:
        trial.run(model, args, kwargs, parsed, compiled=True)
    decisions = trial.ledger.decisions
    decisions.breaks += breaks.outside_graphs(model, trial.ran, heard)
    return Report(
        **vars(decisions),
        model=getattr(model, "__name__", type(model).__name__),
        model_parameters=_own_parameters(models),
        graphs=list(trial.graphs.values()),
    )


class _Explanation(Trial):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self.graphs: dict[Compilation, Graph] = {}
        self.ran: list[Captured] = []

    def graph(self, compilation: Compilation, binding: Binding, args: Sequence[Any]) -> None:
        if compilation not in self.graphs:
            call = binding.context.call
            paths = [self.ledger.path(module, call) for module in binding.called]
            keys = [self.ledger.key(mixer, call) for mixer in binding.mixers]
            self.graphs[compilation] = Graph(len(self.graphs), compilation, paths, keys)
        self.graphs[compilation].runs += 1
        self.ran.append(compilation.captured)
        self.ledger.add_run(compilation.describe(binding, args), self.graphs[compilation].index)

    def written(self, site: Site, *tensors: Any) -> None:
        self.ledger.add_site(site, None, None)

    def declined(self, seen: AddInCall, reason: str) -> None:
        self.ledger.add_skipped(seen.add, seen.call, None, reason)


def _own_parameters(models: Mapping[str, nn.Module]) -> int:
    parameters = {item for model in models.values() for item in model.parameters()}
    parameters -= {item for model in models.values() for _, item in mixers.named_parameters(model)}
    return sum(item.numel() for item in parameters)
