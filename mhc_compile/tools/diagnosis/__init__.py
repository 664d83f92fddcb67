"""What a model's mixers do to the signal: gains, mixing matrices and the spread of the streams."""

from mhc_compile.tools.diagnosis.result import Diagnosis
from mhc_compile.tools.diagnosis.trial import diagnose

__all__ = ["Diagnosis", "diagnose"]
