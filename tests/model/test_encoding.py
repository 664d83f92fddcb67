"""The stored plan: what it survives, and what is refused."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from mhc_compile import MHCError
from mhc_compile.model import encoding
from mhc_compile.model.plan import Plan, Slot
from mhc_compile.options import Architecture

SLOT = Slot(1, 0, 8, -3, "a.ü", None, 0, early=True, waits=None)
PLAN = Plan(
    Architecture(3, "identity", 7, exclude="x.*"), (SLOT, Slot(1, 1, 8, -1, None, ("norm",), 2, waits=1)), ("f",), True
)


def running_average(value):
    average = value.clone()
    for _ in range(300):
        average.mul_(0.997).add_(value, alpha=0.003)
    return average


CHANGES = {
    "nothing": lambda value: value,
    "running_average": running_average,
    "in_bfloat16": lambda value: running_average(value.bfloat16()),
    "from_zero": lambda value: 0.003 * value,
    "mean": lambda value: torch.stack([value / 7] * 7).sum(0),
    "sum": lambda value: value + value + value,
    "half": torch.Tensor.half,
    "float8": lambda value: value.to(torch.float8_e4m3fn),
    "noise": lambda value: value + 0.01 * torch.randn_like(value),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_field_survives(change):
    entries = {key: CHANGES[change](value) for key, value in encoding.encode(PLAN, ["b"]).items()}
    assert encoding.decode(entries["mhc_format"], entries["mhc_plan"], "") == (PLAN, ["b"])


def test_an_average_of_different_plans_is_refused():
    one, other = (encoding.encode(replace(PLAN, slots=(replace(SLOT, turn=turn),))) for turn in (1, 2))
    with pytest.raises(MHCError, match="checksum"):
        encoding.decode(one["mhc_format"], (one["mhc_plan"] + other["mhc_plan"]) / 2, "")


def format_1(text):
    return torch.tensor([1]), torch.tensor(list(text.encode()), dtype=torch.uint8)


def stored(slot=(), **changes):
    fields = {"architecture": asdict(Architecture()), "slots": [{**asdict(SLOT), **dict(slot)}], "methods": []}
    return format_1(json.dumps({**fields, "root": False, **changes}))


BAD = [
    *(stored({name: value}) for name in ("width", "axis", "chain", "turn") for value in (10**12, -(10**12), 1.0, "1")),
    *(stored({name: value}) for name in ("branch", "trunk", "other") for value in (1, [[]])),
    *(stored(architecture={**asdict(Architecture()), "streams": value}) for value in (1, 10**6, None)),
    *(stored(**{name: value}) for name in ("architecture", "slots", "methods", "root") for value in (None, "ab", [1])),
    stored(slots=[asdict(SLOT)] * 2),
    *map(format_1, ["", "[]", "null", "{", "[" * 100_000]),
    (torch.tensor([1]), torch.zeros(1).expand(10**12)),
    (torch.tensor([2.0]), torch.zeros(9, 8)),
    (torch.tensor([float("nan")]), stored()[1]),
    (torch.tensor([0]), stored()[1]),
    (torch.tensor([1, 1]), stored()[1]),
    (torch.tensor([1]), stored()[1].to("meta")),
    (1, "text"),
]


def test_damaged_and_absurd_plans():
    assert encoding.decode(*stored(), "")[0].slots == (SLOT,)
    for entries in BAD:
        with pytest.raises(MHCError, match=r"plan for 'blocks\.0' is damaged"):
            encoding.decode(*entries, "blocks.0")
