"""A Python function of one token's tensors as a program."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from mhc_compile.gates import layouts
from mhc_compile.gates.builder import Builder
from mhc_compile.gates.layouts import Factor
from mhc_compile.gates.program import Program, Shape, Unsupported
from mhc_compile.gates.tracing import Opaque, Small, Tracer

Result = TypeVar("Result")
TOKENS = 7


def in_isolation(function: Callable[..., Result], *args: Any) -> Result:
    """Modes, autocast, transforms and Dynamo's callback all belong to a thread, so a new one has none."""
    with ThreadPoolExecutor(1, "mhc-gates") as thread:
        return thread.submit(function, *args).result()


def trace(
    function: Callable[..., Mapping[str, Tensor]], per_token: Mapping[str, Shape], shared: Mapping[str, Shape]
) -> Program:
    """The function takes its tensors by name, and those ``per_token`` have a token axis first. So have its results."""
    builder, tokens = Builder(), Factor(TOKENS, True)
    inputs = {name: Small.shared(builder.input(name, shape)) for name, shape in {**per_token, **shared}.items()}
    for name in per_token:
        inputs[name] = Small(inputs[name].elements[None], [(tokens,), *inputs[name].axes])
    outputs = {}
    for name, result in Tracer(builder, "cpu").run(torch.func.functionalize(function), **inputs).items():
        if isinstance(result, Opaque):
            raise Unsupported(result.cause)
        is_shared = not layouts.has_tokens(result.factors)
        if not is_shared and result.axes[0] != (tokens,):
            raise Unsupported(layouts.MIXES_TOKENS)
        outputs[name] = (layouts.for_one_token(result.elements, 0, (tokens,)) if is_shared else result.elements)[0]
    return builder.finish(outputs)
