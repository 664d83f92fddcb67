"""The fused step in vectorised, threaded C++. ``mhc_compile.kernels.reference`` states the contract.

A call crosses into C++ as one packed struct of addresses and sizes, which ctypes passes far faster than
separate arguments. ctypes releases the GIL meanwhile.
"""

import functools
import math
import operator
import struct
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor

from mhc_compile.compat.tensors import empty_on_cpu
from mhc_compile.definition import Blend, Rule
from mhc_compile.kernels.cpp import library
from mhc_compile.kernels.cpp.memory import Dense, dense, empty_streams

_OUT_OF_MEMORY = "The mHC CPU kernels could not allocate their scratch memory."
_NO_PAIR, _address, _dtype = (0, 0), Tensor.data_ptr, operator.attrgetter("dtype")


def require(rule: Rule, dtype: torch.dtype) -> None:
    """Build the kernels for streams of this dtype now, or raise an ``MHCError``."""
    library.load(rule, dtype, dtype)


class _Form(NamedTuple):
    """What the calls with one rule, shape and set of dtypes share. Python is most of a small call's time."""

    kernels: library.Library
    header: bytes
    casts_mixer: bool
    tokens: int
    results: tuple[Dense, ...]  # the read, the gates and the statistics
    d_write: tuple[Dense, ...]  # the gradients of a branch output and its gates
    d_mixer: tuple[Dense, ...]  # and those of a mixer, a gain and an offset
    no_affine: tuple[int, ...]  # null addresses for those two, where they are missing


@functools.lru_cache(maxsize=1024)
def _form(rule: Rule, shape: torch.Size, dtype: torch.dtype, branch_dtype: torch.dtype, *mixer: torch.dtype) -> _Form:
    *tokens, _, width = shape
    gates, next_gates, statistics = (
        dense(torch.float32, *tokens, size) for size in (rule.gates, rule.next_gates, rule.statistics)
    )
    return _Form(
        kernels := library.load(rule.unfolded._replace(rectifies=rule.rectifies), dtype, branch_dtype),
        kernels.gate_code + library.norm_of(rule, dtype),
        set(mixer) != {torch.float32},
        math.prod(tokens),
        (dense(rule.read_as(dtype), *tokens, width), next_gates, statistics),
        (dense(branch_dtype, *tokens, width), gates),
        tuple(dense(torch.float32, *sizes) for sizes in (*rule.shapes(width), *[(width,)] * rule.affine)),
        _NO_PAIR[rule.affine :],
    )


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
) -> tuple[Tensor | None, ...]:
    shape, mixer = streams.shape, (weight, bias, scale, *affine)
    form = _form(rule, shape, streams.dtype, (streams if branch is None else branch).dtype, *map(_dtype, mixer))
    mixer = tuple(map(Tensor.float, mixer)) if form.casts_mixer else mixer
    written = None if branch is None else empty_streams(streams)
    results = (*starmap(empty_on_cpu, form.results),)
    call = struct.pack(
        "18q",
        *(streams.data_ptr(), shape[-1] if streams.stride()[-2] else 0, form.tokens, shape[-1]),
        *(_NO_PAIR if branch is None or gates is None else (branch.data_ptr(), gates.data_ptr())),
        *(_NO_PAIR if blend is None else map(_address, blend)),
        *map(_address, mixer),
        *form.no_affine,
        0 if written is None else written.data_ptr(),
        *map(_address, results),
        torch.get_num_threads(),
    )
    if not form.kernels.forward(form.header + call):
        raise MemoryError(_OUT_OF_MEMORY)
    return written, *results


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
    shape, mixer = base.shape, (weight, bias, scale, *affine)
    form = _form(rule, shape, base.dtype, (branches[-1] if branches else base).dtype, *map(_dtype, mixer))
    mixer = tuple(map(Tensor.float, mixer)) if form.casts_mixer else mixer
    d_streams = empty_streams(base[..., :1, :] if rule.copies else base)
    d_mixer = (*starmap(empty_on_cpu, form.d_mixer),)
    d_write = (*starmap(empty_on_cpu, form.d_write),) if branches else ()
    d_blend = tuple(map(torch.empty_like, blends[-1] or ())) if blends else ()
    writes = [0] * (4 * len(branches))
    writes[::4], writes[1::4] = map(_address, branches), map(_address, gates)
    for index, blend in enumerate(blends):
        writes[4 * index + 2 : 4 * index + 4] = _NO_PAIR if blend is None else map(_address, blend)
    call = struct.pack(
        f"{26 + len(writes)}q",
        *(base.data_ptr(), shape[-1] if base.stride()[-2] else 0, form.tokens, shape[-1]),
        *map(_address, mixer),
        *form.no_affine,
        statistics.data_ptr(),
        0 if d_written is None else d_written.data_ptr(),
        d_read.data_ptr(),
        0 if d_gates is None else d_gates.data_ptr(),
        d_streams.data_ptr(),
        *(map(_address, d_write) if d_write else _NO_PAIR),
        *(map(_address, d_blend) if d_blend else _NO_PAIR),
        *map(_address, d_mixer),
        *form.no_affine,
        rule.copies,
        torch.get_num_threads(),
        len(branches),
        *writes,
    )
    if not form.kernels.backward(form.header + call):
        raise MemoryError(_OUT_OF_MEMORY)
    return d_streams, *(d_write or (None, None)), *d_mixer[:3], *d_blend, *d_mixer[3:]
