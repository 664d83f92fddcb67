"""Attach a model's mixers before its first real call."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from mhc_compile import wrappers
from mhc_compile.compat import modules
from mhc_compile.discovery import state
from mhc_compile.discovery.growth import Change
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, scope
from mhc_compile.model.plan import PLAN_KEY, Plan, plan_of
from mhc_compile.options import Options, Tuning
from mhc_compile.runtime.stack import Arguments

Model = TypeVar("Model")


def prepare(model: Model, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any) -> Model:
    """Find the model's residuals by running it on example inputs, and attach their mixers in place.

    It runs in eval mode, and once more in train mode if that leaves weights unused. The model's mode and buffers and
    the random state stay as they were. Called again with other inputs, it adds the sites that only those reach.
    """
    parsed, inner = Options.parse(options), modules.unwrap(model)
    parts = list(inner.modules()) if isinstance(inner, nn.Module) else []
    planned = [plan for module in parts if (plan := plan_of(module))]
    for plan in planned:
        parsed.architecture_for(plan.architecture)
    if parsed.architecture.get("streams") == 1:
        if parts and not planned:
            attach.set_plan(
                inner, Plan(parsed.architecture_for(None), root=True, tuning=parsed.tuning_for(Tuning())), "cpu"
            )
        return model

    arguments = Arguments("__call__", *state.arguments(inner, args, kwargs))
    with Change() as change:
        found = wrappers.grower.rehearse(inner, arguments, parsed, change, preparing=True)
        if not found.sites and not (parts and inner in scope.spelled_out):
            causes = sorted({f"An add stays plain because {reason}. " for _, reason in found.declined})
            raise MHCError(
                f"The model has no residual add h + f(h) to rewrite. {''.join(causes)}"
                "mhc_compile.explain(model, args) lists the adds that were left alone, and why."
            )
    for module in [*(site.owner for site in found.sites), *parts]:
        if (plan := plan_of(module)) is not None:  # type: ignore[assignment]
            sealed = plan.sealed or module is inner
            vars(module)[PLAN_KEY] = replace(plan, tuning=parsed.tuning_for(plan.tuning), sealed=sealed)
    return model
