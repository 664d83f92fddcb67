"""Measuring a model's speed, memory and compile time, with mHC and without."""

from mhc_compile.tools.measure.comparison import benchmark
from mhc_compile.tools.measure.result import Benchmark, Variant

__all__ = ["Benchmark", "Variant", "benchmark"]
