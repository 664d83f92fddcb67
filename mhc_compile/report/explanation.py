"""Run a model once through the passes, note what they decide, and put everything back."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from mhc_compile.compat import frames, inspection, modules
from mhc_compile.compilation import Compilation
from mhc_compile.decisions import Recorder
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.model import mixers
from mhc_compile.options import Options
from mhc_compile.report import breaks
from mhc_compile.report.graphs import Graph
from mhc_compile.report.result import Report
from mhc_compile.runtime.session import Session


def explain(
    model: Callable[..., Any], args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """What ``torch.compile(model, backend="mhc", options=options)`` makes of the model. It changes nothing.

    The model runs once on the example inputs, in eval mode and without Inductor. It may be on the meta device.
    """
    if not frames.can_capture():
        raise MHCError(f"explain could not capture the model: {frames.why_not_captured()}.")
    trial = Session(Options.parse(inspection.compile_options(model, "mhc") | options))
    model = modules.unwrap(model)
    try:
        with warnings.catch_warnings(), inspection.graph_breaks() as heard:
            warnings.simplefilter("ignore", MHCWarning)  # the report lists those adds
            trial.run(model, args, kwargs)
    finally:
        trial.undo()

    models = _models(model)
    recorder, graphs = Recorder(models), dict[Compilation, Graph]()
    for compilation, binding in trial.graphs:
        if compilation not in graphs:
            paths = [recorder.path(module, binding.scene) for module in binding.scene.called]
            graphs[compilation] = Graph(len(graphs), compilation, paths, recorder.mixer_keys(binding))
        graphs[compilation].runs += 1
        recorder.add(compilation.found, binding, compilation.blocks, graphs[compilation].index)
    recorder.decisions.breaks += breaks.outside_graphs(model, [item.captured for item, _ in trial.graphs], heard)
    return Report(
        **vars(recorder.decisions),
        model=getattr(model, "__name__", type(model).__name__),
        model_parameters=_own_parameters(models),
        graphs=list(graphs.values()),
    )


def _models(model: Callable[..., Any]) -> dict[str, nn.Module]:
    """The modules that paths start from: the model, a method's module, or those that a function refers to by name."""
    function = inspect.unwrap(model) if modules.is_compiled(model) else model
    if isinstance(owner := getattr(function, "__self__", function), nn.Module):
        return {"": owner}
    if not inspect.isfunction(function):
        return {}
    variables = inspect.getclosurevars(function)
    named = {**variables.globals, **variables.nonlocals}
    lists = {name: value for name, value in named.items() if isinstance(value, list | tuple)}
    named |= {f"{name}.{index}": item for name, items in lists.items() for index, item in enumerate(items)}
    return {name: value for name, value in named.items() if isinstance(value, nn.Module)}


def _own_parameters(models: Mapping[str, nn.Module]) -> int:
    parameters = {item for model in models.values() for item in model.parameters()}
    parameters -= {item for model in models.values() for _, item in mixers.named_parameters(model)}
    return sum(item.numel() for item in parameters)
