"""The Triton path as the ops see it: a variant runs only after it has built, fitted and matched the definition."""

import importlib
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mhc_compile.definition import Rule
from mhc_compile.errors import MHCWarning
from mhc_compile.kernels import reference
from mhc_compile.kernels.variants import KernelPath, Unusable, Variant, uses_tf32


def triton_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"mhc_compile.kernels.triton.{name}")
    except Exception as error:  # a release that is too old or broken raises anything
        cause = f"{type(error).__name__}: {error}"
        raise Unusable("Triton cannot be imported", cause, "Install triton 3.6 or newer") from error


def verified(variant: Variant) -> KernelPath:
    """The variant's kernels, or ``Unusable``.

    Modes, autocast, saved-tensor hooks, the stream and a CUDA graph's memory pool all belong to a thread. So on a new
    one, the check neither feels the caller's nor leaves a trace in them.
    """
    with ThreadPoolExecutor(1, "mhc-check") as thread:
        return thread.submit(lambda: triton_module("verify").verify(variant)).result()


class Checked:
    """For an unusable variant, it ``falls_back`` to the plain path with one warning for each cause, or raises."""

    def __init__(self, falls_back: bool) -> None:
        self._falls_back, self._paths, self._warned = falls_back, dict[Variant, KernelPath](), set[str]()

    def path(self, variant: Variant) -> KernelPath:
        if (path := self._paths.get(variant)) is not None:
            return path
        if _is_capturing(variant.device):  # the check waits for the device. A later call may still make it.
            cause = f"it is the first use of {variant}"
            summary = "The Triton kernels cannot be checked while a CUDA graph is captured"
            return self._without(Unusable(summary, cause, "Run one whole step before the capture"))
        try:
            path = verified(variant)
        except Unusable as unusable:
            path = self._without(unusable)
        self._paths[variant] = path
        return path

    def _without(self, unusable: Unusable) -> KernelPath:
        if not self._falls_back:
            raise unusable
        if unusable.summary not in self._warned:
            warnings.warn(unusable.as_warning(), MHCWarning, stacklevel=2)
            self._warned.add(unusable.summary)
        return reference

    def has_fallen_back(self, device: torch.device, dtype: torch.dtype) -> bool:
        known = self._paths.items()
        return any(path is reference and (item.device, item.dtype) == (device, dtype) for item, path in known)

    def forward(self, streams: Tensor, branch: Tensor | None, *rest: Any) -> tuple[Any, ...]:
        _, weight, bias, scale, rule, blend, affine = rest
        blends = () if branch is None else (blend is not None,)
        path = self.path(_variant(rule, streams, (weight, bias, scale, *affine), branch, blends, False))
        return path.forward(streams, branch, *rest)

    def backward(self, base: Tensor, branches: Sequence[Tensor], *rest: Any) -> tuple[Any, ...]:
        _, weight, bias, scale, _, d_written, _, _, rule, given, affine = rest
        blends = tuple(map(bool, given)) or (False,) * len(branches)
        branch, is_last = (branches[-1], d_written is None) if branches else (None, False)
        path = self.path(_variant(rule, base, (weight, bias, scale, *affine), branch, blends, is_last))
        return path.backward(base, branches, *rest)


def _variant(
    rule: Rule, streams: Tensor, mixer: Sequence[Tensor], branch: Tensor | None, blends: tuple[bool, ...], is_last: bool
) -> Variant:
    dtype, branch_dtype = rule.stream_dtype(streams.dtype), None if branch is None else branch.dtype
    dtypes, tf32 = tuple([item.dtype for item in mixer]), uses_tf32(dtype, branch_dtype)
    return Variant(rule, streams.shape[-1], streams.device, dtype, dtypes, branch_dtype, blends, is_last, tf32)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
