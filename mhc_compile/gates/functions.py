"""A Python function of one token's tensors as a program."""

import itertools
from collections.abc import Callable, Mapping, Sequence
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


def has_true_backward(function: Any, args: Sequence[Any]) -> bool:
    """Whether an ``autograd.Function`` gives its forward's derivative, on random values and gradients of many sizes."""
    return "no_grad" not in function.forward.__code__.co_names and in_isolation(_agrees, function, args)


def _sample_shape(small: Small) -> list[int]:
    return [layouts.own_size(axis) * (TOKENS if layouts.has_tokens(axis) else 1) for axis in small.axes]


def _agrees(function: Any, args: Sequence[Any]) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int], size: float) -> torch.Tensor:
        return size * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    for spread, size in itertools.product((0.1, 1.0, 10.0), (1e-8, 1.0, 1e8)):
        given = [
            draw(_sample_shape(item), spread).requires_grad_() if isinstance(item, Small) else item for item in args
        ]
        leaves = [item for item in given if isinstance(item, torch.Tensor)]
        try:
            results = function.apply(*given), function.forward(torch.autograd.function.FunctionCtx(), *given)
            seed = draw(results[0].shape, size)
            own, true = (torch.autograd.grad(result, leaves, seed) for result in results)
            torch.testing.assert_close(own, true, rtol=1e-6, atol=1e-7 * size)
        except Exception:  # it is not even of the usual form
            return False
    return True
