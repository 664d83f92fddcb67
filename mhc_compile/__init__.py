"""Manifold-constrained hyper-connections for any residual model: ``torch.compile(model, backend="mhc")``."""

import importlib
from typing import TYPE_CHECKING, Any

from mhc_compile import integrations as _integrations
from mhc_compile import legacy as _legacy
from mhc_compile.checkpoint.loading import load
from mhc_compile.checkpoint.saving import save
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.mixings import register_mixing
from mhc_compile.model.mixers import named_parameters
from mhc_compile.optim.groups import param_groups

if TYPE_CHECKING:
    from mhc_compile.api import disabled, initialize, prepare, remove, streams_of
    from mhc_compile.distributed.stages import Stage
    from mhc_compile.layer import HyperConnection
    from mhc_compile.tools.compare import Comparison, compare
    from mhc_compile.tools.diagnosis import Diagnosis, diagnose
    from mhc_compile.tools.measure import Benchmark, benchmark
    from mhc_compile.tools.report import Report, explain

__version__ = "0.3.0"
__all__ = [
    "Benchmark",
    "Comparison",
    "Diagnosis",
    "HyperConnection",
    "MHCError",
    "MHCWarning",
    "Report",
    "Stage",
    "benchmark",
    "compare",
    "diagnose",
    "disabled",
    "explain",
    "initialize",
    "load",
    "named_parameters",
    "param_groups",
    "prepare",
    "register_mixing",
    "remove",
    "save",
    "streams_of",
]

# These import Dynamo, which takes over a second, and which a program without mixers may never need.
_AT_FIRST_USE = {
    **dict.fromkeys(("disabled", "initialize", "prepare", "remove", "streams_of"), "api"),
    **dict.fromkeys(("Benchmark", "benchmark"), "tools.measure"),
    **dict.fromkeys(("Comparison", "compare"), "tools.compare"),
    **dict.fromkeys(("Diagnosis", "diagnose"), "tools.diagnosis"),
    **dict.fromkeys(("Report", "explain"), "tools.report"),
    "HyperConnection": "layer",
    "Stage": "distributed.stages",
}


def __getattr__(name: str) -> Any:
    if name not in _AT_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_AT_FIRST_USE[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_integrations.install()
_legacy.install()
