"""What the generic rules cannot guess. Each table's keys are model types, separated by spaces."""

from collections.abc import Callable
from typing import Any

CLASSES: dict[str, str] = {}
CONFIGS: dict[str, dict[str, Any]] = {}
INPUTS: dict[str, Callable] = {}
TIMM_MODELS: dict[str, str] = {}
