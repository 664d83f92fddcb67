"""Looking at a model with mixers, and at the same model without them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from mhc_compile.compat import modes
from mhc_compile.eager import following
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import PLAN_KEY, plan_of
from mhc_compile.runtime import stack


@contextlib.contextmanager
def disabled(model: nn.Module) -> Iterator[nn.Module]:
    """Inside, the model is the plain residual model, eager and compiled. Its mixers stay, and get no gradient."""
    if not isinstance(model, nn.Module):
        raise MHCError(f"disabled takes an nn.Module, not {type(model).__name__}. Pass the module that has the mixers.")
    plans = {module: plan for module in model.modules() if (plan := plan_of(module)) is not None}
    if not plans:
        raise MHCError("The model has no mixers to disable. Attach them first, with mhc_compile.prepare(model, args).")
    try:
        for module, plan in plans.items():
            vars(module)[PLAN_KEY] = replace(plan, active=False)
        yield model
    finally:
        for module, plan in plans.items():
            if (now := plan_of(module)) is not None:
                vars(module)[PLAN_KEY] = replace(now, active=plan.active)


@torch.compiler.disable
def streams_of(hidden: Tensor) -> Tensor:
    """The streams behind a hidden state, as ``[*tokens, n, C]``. Call it during the forward pass, as in a hook."""
    if not isinstance(hidden, Tensor):
        raise MHCError(f"streams_of takes a hidden state, not a {type(hidden).__name__}. Pass the tensor in it.")
    with modes.only(None):
        streams = following.streams_behind(hidden, stack.current())
        if streams is None:
            raise MHCError(
                "This tensor has no streams. They exist from a chain's first add on, behind the hidden state that "
                "goes from block to block, while the model's forward pass runs."
            )
        return streams.streams
