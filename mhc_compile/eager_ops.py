"""``mhc_compile.ops`` for calls that no graph holds, without the dispatcher's cost.

``path`` is a kernel path, which needs plain tensors with real memory, or ``"definition"``: ATen ops, which
exporters, function transforms and dispatch modes can follow. ``"constants"`` is that too, but under ``torch.export``
it computes a static mixer's coefficients ahead. The results are those of the op of the same name.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile import definition, ops
from mhc_compile.compat import exporting, modes
from mhc_compile.definition import Rule
from mhc_compile.kernels import reference

ATEN = ("definition", "constants")
_text = functools.cache(lambda rule: rule.text)


def _exported_coefficients(bias: Tensor, rule: Rule, dtype: torch.dtype) -> Sequence[Tensor] | None:
    if (real := exporting.original(bias)) is None:
        return None
    with modes.unobserved(), torch.no_grad():
        none = real.new_empty(0, dtype=definition.coefficient_dtype(dtype))
        return [item.clone() for item in definition.coefficients(none, none, real, none, rule)]


def _step(
    streams: Tensor, write: Sequence[Tensor], mixer: Sequence[Tensor], replay: Sequence[Tensor], rule: Rule, path: str
) -> Any:
    if len(mixer) == 1:
        mixer = definition.static_mixer(mixer[0], rule, streams.shape[-1])
    if path in ATEN or streams.is_meta:
        branch, gates, *blend = write or (None, None)
        known = _exported_coefficients(mixer[1], rule, streams.dtype) if path == "constants" else None
        return reference.forward(streams, branch, gates, *mixer, rule, tuple(blend) or None, known=known)  # type: ignore[call-arg, arg-type, misc]
    return ops.step(ops.DIRECT, (streams, *mixer, *write), replay, _text(rule), path)


def read(streams: Tensor, mixer: Sequence[Tensor], rule: Rule, path: str) -> ops.Three:
    """The read, the next write's gates, and statistics. ``mixer`` is weight, bias and scale, or a static one's bias."""
    return _step(streams, (), mixer, (), rule, path)[-3:]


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The written streams, then what ``read`` returns for them."""
    return _step(streams, ops.as_write(branch, gates, factor, shift), mixer, replay, rule, path)
