"""``mhc_compile.ops`` for calls that no graph holds, without the dispatcher's cost.

``path`` is a kernel path, which needs plain tensors with real memory, or ``"definition"``: ATen ops, which
exporters, function transforms and dispatch modes can follow. The results are those of the op of the same name.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mhc_compile import ops
from mhc_compile.definition import Rule
from mhc_compile.kernels import reference

_text = functools.cache(lambda rule: rule.text)


def _step(
    streams: Tensor, write: Sequence[Tensor], mixer: Sequence[Tensor], replay: Sequence[Tensor], rule: Rule, path: str
) -> Any:
    if path == "definition" or streams.is_meta:
        branch, gates, *blend = write or (None, None)
        return reference.forward(streams, branch, gates, *mixer, rule, tuple(blend) or None)  # type: ignore[call-arg, arg-type]
    return ops.step(ops.DIRECT, (streams, *mixer, *write), replay, _text(rule), path)


def read(streams: Tensor, mixer: Sequence[Tensor], rule: Rule, path: str) -> ops.Three:
    """The read, the next write's gates, and statistics. ``mixer`` is weight, bias and scale."""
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
) -> ops.Four:
    """The written streams, then what ``read`` returns for them."""
    return _step(streams, ops.as_write(branch, gates, factor, shift), mixer, replay, rule, path)
