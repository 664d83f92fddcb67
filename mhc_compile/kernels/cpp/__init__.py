"""The fused step in vectorised, threaded C++. ``mhc_compile.kernels.reference`` states the contract.

A call crosses into C++ as one packed struct of addresses and sizes, which ctypes passes far faster than
separate arguments. ctypes releases the GIL meanwhile.
"""

import functools
import struct
from collections.abc import Sequence
from itertools import starmap

import torch
from torch import Tensor

from mhc_compile.compat.tensors import empty_on_cpu
from mhc_compile.definition import Blend, Rule
from mhc_compile.kernels.cpp import library
from mhc_compile.kernels.cpp.memory import Dense, dense, empty_streams

_NO_BLEND = None, None
_OUT_OF_MEMORY = "The mHC CPU kernels could not allocate their scratch memory."


def require(rule: Rule, dtype: torch.dtype) -> None:
    """Build the kernels for streams of this dtype now, or raise an ``MHCError``."""
    library.load(rule, dtype, dtype)


def _addresses(*items: Tensor | None) -> list[int]:
    return [0 if item is None else item.data_ptr() for item in items]


@functools.lru_cache(maxsize=1024)
def _results(rule: Rule, shape: torch.Size, dtype: torch.dtype) -> tuple[Dense, ...]:
    """The read, the gates and the statistics of streams."""
    *tokens, _, width = shape
    return dense(rule.read_as(dtype), *tokens, width), *(
        dense(torch.float32, *tokens, size) for size in (rule.next_gates, rule.statistics)
    )


@functools.lru_cache(maxsize=1024)
def _gradients(rule: Rule, shape: torch.Size, branch_dtype: torch.dtype) -> tuple[Dense, ...]:
    """Those of a branch output, its gates and a mixer."""
    floats = (*shape[:-2], rule.gates), *rule.shapes(shape[-1])
    return dense(branch_dtype, *shape[:-2], shape[-1]), *(dense(torch.float32, *sizes) for sizes in floats)


def forward(
    streams: Tensor,
    branch: Tensor | None,
    gates: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    rule: Rule,
    blend: Blend | None = None,
    affine: Sequence[Tensor] = (),
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    # Decoding calls this once per site and token, and Python is then most of the cost.
    shape, dtype = streams.shape, streams.dtype
    kernels = library.load(rule, dtype, dtype if branch is None else branch.dtype)
    mixer = weight.float(), bias.float(), scale.float()
    written = None if branch is None else empty_streams(streams)
    read, next_gates, statistics = starmap(empty_on_cpu, _results(rule, shape, dtype))
    affine = [item.float() for item in affine]
    call = struct.pack(
        "18q",
        *_addresses(*affine, None, None)[:2],
        streams.data_ptr(),
        shape[-1] if streams.stride()[-2] else 0,
        read.numel() // shape[-1],
        shape[-1],
        *_addresses(branch, gates, *(blend or _NO_BLEND), *mixer, written, read, next_gates, statistics),
        torch.get_num_threads(),
    )
    if not kernels.forward(kernels.header + call):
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
    affine: Sequence[Tensor] = (),
) -> tuple[Tensor | None, ...]:
    shape, branch_dtype = base.shape, (branches[-1] if branches else base).dtype
    kernels = library.load(rule, base.dtype, branch_dtype)
    mixer, forms = (weight.float(), bias.float(), scale.float()), _gradients(rule, shape, branch_dtype)
    d_own = starmap(empty_on_cpu, forms[:2]) if branches else (None, None)
    gradients = empty_streams(base), *d_own, *starmap(empty_on_cpu, forms[2:])
    d_blend = tuple(map(torch.empty_like, blends[-1] or ())) if blends else ()
    affine = [item.float() for item in affine]
    d_affine = list(map(torch.empty_like, affine))
    writes = [0] * (4 * len(branches))
    writes[::4], writes[1::4] = map(Tensor.data_ptr, branches), map(Tensor.data_ptr, gates)
    for index, blend in enumerate(blends):
        writes[4 * index + 2 : 4 * index + 4] = _addresses(*(blend or _NO_BLEND))
    call = struct.pack(
        f"{25 + len(writes)}q",
        *_addresses(*affine, None, None)[:2],
        base.data_ptr(),
        shape[-1] if base.stride()[-2] else 0,
        d_read.numel() // shape[-1],
        shape[-1],
        *_addresses(*mixer, statistics, d_written, d_read, d_gates, *gradients, *(d_blend or _NO_BLEND)),
        *_addresses(*d_affine, None, None)[:2],
        torch.get_num_threads(),
        len(branches),
        *writes,
    )
    if not kernels.backward(kernels.header + call):
        raise MemoryError(_OUT_OF_MEMORY)
    return *gradients, *d_blend, *d_affine
