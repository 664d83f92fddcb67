"""Whether mHC pays: one model trained with it and without, with everything else equal."""

from mhc_compile.tools.compare.result import Comparison
from mhc_compile.tools.compare.study import compare

__all__ = ["Comparison", "compare"]
