"""``mhc_compile.ops`` for calls that no graph holds, without the dispatcher's cost.

``path`` is a kernel path, which needs plain tensors with real memory, or ``"definition"``: ATen ops, which
exporters, function transforms and dispatch modes can follow. The results are those of the op of the same name.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile import ops
from mhc_compile.compat import tensors
from mhc_compile.definition import Rule
from mhc_compile.kernels import reference


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, path: str, replay: Sequence[Tensor], streams: Tensor, *rest: Tensor) -> ops.Four:
        mixer, write = rest[:3], rest[3:]
        results = ops.run_forward(streams, write, mixer, rule, path)
        ops.keep(ctx, mixer, results[-1], [*(replay or [streams]), *write], (rule.mixing, rule.iterations, path))
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        # A vectorised Jacobian sends batches of gradients, which have no memory that a kernel could read.
        given = [seed if seed is None else tensors.arrived(seed) for seed in seeds[:3]]
        plain = all(seed is None or (tensors.is_concrete(seed) and tensors.storage_id(seed)) for seed in given)
        return None, None, None, *ops.gradients(ctx, ops.run_backward if plain else None, *given)


def _step(
    streams: Tensor, write: Sequence[Tensor], mixer: Sequence[Tensor], replay: Sequence[Tensor], rule: Rule, path: str
) -> Any:
    if path == "definition" or streams.is_meta:
        branch, gates, *blend = write or (None, None)
        return reference.forward(streams, branch, gates, *mixer, rule, tuple(blend) or None)  # type: ignore[call-arg, arg-type]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*mixer, streams, *write)):
        return _Step.apply(rule, path, replay, streams, *mixer, *write)
    return ops.run_forward(streams, write, mixer, rule, path)


def read(streams: Tensor, mixer: Sequence[Tensor], rule: Rule, path: str) -> ops.Three:
    """The read, the next write's gates, and statistics. ``mixer`` is weight, bias and scale."""
    return _step(streams, (), mixer, (), rule, path)[1:]


def write_read(
    streams: Tensor,
    branch: Tensor,
    gates: Tensor,
    mixer: Sequence[Tensor],
    replay: Sequence[Tensor],
    rule: Rule,
    path: str,
    factor: Tensor | None = None,
    shift: Tensor | None = None,
) -> ops.Four:
    """The written streams, then what ``read`` returns for them."""
    return _step(streams, ops.as_write(branch, gates, factor, shift), mixer, replay, rule, path)
