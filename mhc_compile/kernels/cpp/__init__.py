"""The fused step in vectorised, threaded C++. ``mhc_compile.kernels.reference`` states the contract.

A call crosses into C++ as one packed struct of addresses and sizes, which ctypes passes far faster than
separate arguments. ctypes releases the GIL meanwhile.
"""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from mhc_compile.definition import Blend, Rule
from mhc_compile.kernels.cpp import library
from mhc_compile.kernels.cpp.memory import empty_streams

_OUT_OF_MEMORY = "The mHC CPU kernels could not allocate their scratch memory."


def require(rule: Rule, dtype: torch.dtype) -> None:
    """Build the kernels for streams of this dtype now, or raise an ``MHCError``."""
    library.load(rule, dtype, dtype)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _addresses(blend: Blend | None) -> tuple[int, int]:
    return (0, 0) if blend is None else (blend[0].data_ptr(), blend[1].data_ptr())


def forward(
    streams: Tensor,
    branch: Tensor | None,
    gates: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    rule: Rule,
    blend: Blend | None = None,
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    # Decoding calls this once per site and token, and Python is then most of the cost.
    kernels = library.load(rule, streams.dtype, (streams if branch is None else branch).dtype)
    *tokens, _, width = streams.shape
    weight, bias, scale = weight.float(), bias.float(), scale.float()
    written = None if branch is None else empty_streams(streams)
    read = streams.new_empty(*tokens, width)
    next_gates, statistics = weight.new_empty(*tokens, kernels.gates), weight.new_empty(*tokens, kernels.statistics)
    call = struct.pack(
        "16q",
        streams.data_ptr(),
        width if streams.stride(-2) else 0,
        math.prod(tokens),
        width,
        _address(branch),
        _address(gates),
        *_addresses(blend),
        weight.data_ptr(),
        bias.data_ptr(),
        scale.data_ptr(),
        _address(written),
        read.data_ptr(),
        next_gates.data_ptr(),
        statistics.data_ptr(),
        torch.get_num_threads(),
    )
    if not kernels.forward(kernels.constants + call):
        raise MemoryError(_OUT_OF_MEMORY)
    return written, read, next_gates, statistics


def backward(
    base: Tensor,
    branches: Sequence[Tensor],
    gates: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    statistics: Tensor,
    d_written: Tensor | None,
    d_read: Tensor,
    d_gates: Tensor | None,
    rule: Rule,
    blends: Sequence[Blend | None] = (),
) -> tuple[Tensor | None, ...]:
    kernels = library.load(rule, base.dtype, (branches[-1] if branches else base).dtype)
    *tokens, _, width = base.shape
    weight, bias, scale = weight.float(), bias.float(), scale.float()
    d_own = (torch.empty_like(branches[-1]), torch.empty_like(gates[-1])) if branches else (None, None)
    gradients = empty_streams(base), *d_own, torch.empty_like(weight), torch.empty_like(bias), torch.empty_like(scale)
    d_blend = tuple(map(torch.empty_like, blends[-1] or ())) if blends else ()
    given = weight, bias, scale, statistics, d_written, d_read, d_gates
    fields = [base.data_ptr(), width if base.stride(-2) else 0, math.prod(tokens), width]
    fields += [0 if item is None else item.data_ptr() for item in (*given, *gradients, *(d_blend or (None, None)))]
    fields += torch.get_num_threads(), len(branches)
    writes = [0] * (4 * len(branches))
    writes[::4], writes[1::4] = map(Tensor.data_ptr, branches), map(Tensor.data_ptr, gates)
    for index, blend in enumerate(blends):
        writes[4 * index + 2 : 4 * index + 4] = _addresses(blend)
    fields += writes
    if not kernels.backward(kernels.constants + struct.pack(f"{len(fields)}q", *fields)):
        raise MemoryError(_OUT_OF_MEMORY)
    return *gradients, *d_blend
