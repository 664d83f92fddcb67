"""A mixer's parameters: their names, their initial values, and finding them in a model."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat import modules
from mhc_compile.compat.distributed import is_dtensor
from mhc_compile.definition import EPS, Rule
from mhc_compile.mixings import DIAGONAL
from mhc_compile.model.plan import Plan, plan_of

PARTS = ("weight", "bias", "scale")
_KEY = re.compile(r"mhc(\d+|_open\d*)_(weight|bias|scale)|mhc_plan|mhc_format")
FAVOURED = 0.7  # the read's weight on one stream; equal weights would keep the streams equal for ever
SCALE = 0.01
# Sinkhorn's epsilon shrinks the streams by EPS at each write. This many writes stay within 1e-4, and later mixers make
# up for the rest. Starting sooner would overweight what a model adds to its trunk outside the sites.
TOLERATED_WRITES = 96
MOST_WRITES = 2**18  # beyond about this many, no gate below 1 could make up for it


def is_key(key: str) -> bool:
    """Whether a state-dict key is a mixer's or a plan's."""
    return _KEY.fullmatch(key.rpartition(".")[2]) is not None


def parts(rule: Rule, width: int = 1) -> dict[str, tuple[int, ...]]:
    """The name and shape of each of a mixer's parameters. A static one has only a bias."""
    return {part: shape for part, shape in zip(PARTS, rule.shapes(width), strict=True) if shape[0]}


def shapes(rule: Rule, width: int) -> tuple[tuple[int, ...], ...]:
    return tuple(parts(rule, width).values())


def initial_values(
    rule: Rule, place: int, width: int, device: torch.device | str, normed: bool = False
) -> tuple[Tensor, ...]:
    """The ``parts`` of a chain's mixer number ``place``. With them the model is the plain one.

    Where the streams have shrunk to ``size``, a read divides by it and a write multiplies by it. On a ``normed``
    trunk they keep their size.
    """
    n, read = rule.streams, place + rule.single_pass
    registered = rule.registered
    kept = 1.0 if normed else registered.kept if registered else 1 - EPS * (rule.mixing == "sinkhorn")
    size, size_at_read = (kept ** max(min(writes, MOST_WRITES) - TOLERATED_WRITES, 0) for writes in (place, read))
    pre = [(FAVOURED if stream == read % n else (1 - FAVOURED) / (n - 1)) / size_at_read for stream in range(n)]
    identity = [float(row == column) for row in range(n) for column in range(n)]
    if rule.mixing == "unconstrained":
        bias = [*pre, *[1.0] * n, *identity]
    else:
        bias = [math.log(share / (1 - share)) for share in (*pre, *[size / 2] * n)]
        if registered is not None:
            bias += registered.start.flatten().tolist()
        elif rule.mixing == "sinkhorn":
            bias += [DIAGONAL * entry for entry in identity]
        elif rule.mixing == "permutations":
            others = math.factorial(n) - 1
            bias += [DIAGONAL - 1 + math.log(others), *[0.0] * others]
    values = {
        "weight": torch.zeros(rule.shapes(width)[0], dtype=torch.float32, device=device),
        "bias": torch.tensor(bias, dtype=torch.float32, device=device),
        "scale": torch.full((3,), SCALE, dtype=torch.float32, device=device),
    }
    return tuple(values[part] for part in parts(rule))


def fresh_state(module: nn.Module, device: torch.device | str) -> dict[str, Tensor]:
    """The initial values of the module's own mixers, by parameter name."""
    if (plan := plan_of(module)) is None:
        return {}
    rule, normed = plan.architecture.rule, any("norm" in (slot.trunk or ()) for slot in plan.slots)
    return {
        f"{name}_{part}": value
        for name, place, width in plan.mixers
        for part, value in zip(parts(rule), initial_values(rule, place, width, device, normed), strict=True)
    }


def have_moved(module: nn.Module) -> bool:
    """Whether the module's own mixers differ from their initial values."""
    pairs = ((getattr(module, name), start) for name, start in fresh_state(module, "cpu").items())
    return not all(value.is_meta or torch.equal(value, start.to(value)) for value, start in pairs)


def plans(model: nn.Module) -> dict[nn.Module, Plan]:
    return {module: plan for module in model.modules() if (plan := plan_of(module)) is not None}


def has_mixers(model: nn.Module) -> bool:
    return any(plan.slots for plan in plans(model).values())


def names(plan: Plan | None) -> list[str]:
    return [f"{name}_{part}" for name, _, _ in plan.mixers for part in parts(plan.architecture.rule)] if plan else []


def own_names(module: nn.Module) -> list[str]:
    return names(plan_of(module))


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """The mixers' parameters, under the names that the uncompiled model gives them."""
    for path, module in modules.unwrap(model).named_modules():
        for name in own_names(module):
            yield modules.plain_path(f"{path}.{name}" if path else name), getattr(module, name)


@torch.no_grad()
def assign(parameter: Any, value: Any) -> None:
    """Copy a value into a parameter, where either may be sharded."""
    if is_dtensor(parameter) and not is_dtensor(value):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    elif is_dtensor(value) and not is_dtensor(parameter):
        value = value.full_tensor()
    parameter.copy_(value)
