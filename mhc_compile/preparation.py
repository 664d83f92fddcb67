"""Attach a model's mixers before its first real call."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from mhc_compile.compat import frames, modules
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, optimizers
from mhc_compile.model.plan import PLAN_KEY, Plan, plan_of
from mhc_compile.options import Options, Tuning
from mhc_compile.runtime.session import Session

Model = TypeVar("Model")


def prepare(model: Model, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any) -> Model:
    """Find the model's residuals by running it once on example inputs, and attach their mixers in place.

    The run is in eval mode with gradients on. The model's mode and buffers and the random state stay as they were.
    """
    parsed, inner = Options.parse(options), modules.unwrap(model)
    planned = [module for module in inner.modules() if plan_of(module)] if isinstance(inner, nn.Module) else []
    for module in planned:
        parsed.architecture_for(plan_of(module).architecture)  # type: ignore[union-attr]
    if parsed.architecture.get("streams") == 1:
        if isinstance(inner, nn.Module) and not planned:
            attach.set_plan(
                inner, Plan(parsed.architecture_for(None), root=True, tuning=parsed.tuning_for(Tuning())), "cpu"
            )
        return model

    trial = Session(parsed)
    trial.run(inner, args, kwargs)
    if not any(binding.layout.connections for _, binding in trial.graphs):
        trial.undo()
        raise MHCError(_nothing_found(trial))
    for module in [*trial.added, *(inner.modules() if isinstance(inner, nn.Module) else ())]:
        if (plan := plan_of(module)) is not None:
            vars(module)[PLAN_KEY] = replace(
                plan, tuning=parsed.tuning_for(plan.tuning), sealed=plan.sealed or module is inner
            )
    live = optimizers.live()
    for root, added in trial.added.items():
        optimizers.join(root, added, live)
    return model


def _nothing_found(trial: Session) -> str:
    if not frames.can_capture():
        return f"prepare could not capture the model: {frames.why_not_captured()}."
    reasons = {reason for _, binding in trial.graphs for reason in binding.resolved.declined.values()}
    breaks = [compilation.captured.graph_break for compilation, _ in trial.graphs if compilation.captured.graph_break]
    causes = [
        *(f"An add stays plain because {reason}." for reason in sorted(reasons)),
        *(f"A graph ends at {at}." for at in breaks[:1]),
    ]
    return " ".join(
        [
            "The model has no residual add h + f(h) to rewrite.",
            *causes,
            "mhc_compile.explain(model, args) lists the adds that were left alone, and why.",
        ]
    )
