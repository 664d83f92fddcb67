"""The fused step in Triton. ``docs/kernels.md`` gives its traffic and precision."""

from mhc_compile.kernels.triton.runtime import require
from mhc_compile.kernels.triton.step import backward, forward

__all__ = ["backward", "forward", "require"]
