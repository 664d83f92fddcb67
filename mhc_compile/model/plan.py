"""The plan: which adds of a module are sites and how they link. Once made, it outranks the detector.

Each module holds its own part, so copies, pipeline stages and wrapped models keep what they need.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from mhc_compile.options import Architecture, Tuning

PLAN_KEY, FORMAT_KEY = "mhc_plan", "mhc_format"  # both the module's attributes and its state-dict keys
COVERED = "_mhc_covered"  # an attribute of a module that has been searched for sites, so that its plan is final
WRAPPED = "_mhc_wrapped"  # an attribute of a module whose methods have wrappers
OUTSIDE = "."  # the branch of a site whose add lies in a plain function: the owner is the branch itself


@dataclass(frozen=True)
class Slot:
    """One site. Its mixer is ``mhc{index}_*`` on the module that holds it."""

    chain: int  # numbered within the root
    position: int  # in the chain; the site at 0 has the opening mixer beside it
    width: int
    axis: int  # the channel axis, counted from the end
    branch: str | None  # the child that runs the branch's last layer; "" for none, None if it was never seen
    trunk: tuple[str, ...] | None  # has "norm" if one lies between the site before and this one; None at an opening
    turn: int  # which of the module's calls in one pass runs it
    early: bool = False  # format 1: where it opens its chain, its branch takes the opening read, not the trunk
    waits: int | None = 0  # how many earlier adds look like it until it is seen; None in format 1


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    slots: tuple[Slot, ...] = ()
    methods: tuple[str, ...] = ()  # those besides forward that hold the adds
    root: bool = False  # one call of this module is one forward pass
    tuning: Tuning = field(default=Tuning(), compare=False)  # for calls that give no options
    sealed: bool = field(default=False, compare=False)  # a root whose chains never continue outside it
    active: bool = field(default=True, compare=False)  # False while the module runs as plain residual code

    @cached_property
    def openings(self) -> dict[int, str]:
        """The name of each opening mixer, by the index of the site beside it."""
        first = [index for index, slot in enumerate(self.slots) if slot.position == 0]
        return {index: f"mhc_open{count or ''}" for count, index in enumerate(first)}

    @property
    def mixers(self) -> list[tuple[str, int, int]]:
        """Each mixer's name, its place in its chain and its width, in the order of the parameters."""
        result = []
        for index, slot in enumerate(self.slots):
            if index in self.openings:
                result.append((self.openings[index], 0, slot.width))
            result.append((f"mhc{index}", slot.position + 1, slot.width))
        return result

    @cached_property
    def ends_chains(self) -> bool:
        """Whether this root is a whole model, whose last streams nobody needs.

        One that holds sites itself may be a block in a plain Python loop, unless its branches are a list of layers.
        """
        stacked = any(part.isdigit() for slot in self.slots for part in (slot.branch or "").split(".")[1:])
        return self.root and (self.sealed or stacked or not self.slots)

    @cached_property
    def holds_adds(self) -> bool:
        return any(slot.branch != OUTSIDE for slot in self.slots)


@dataclass
class Wrapped:
    """Why a module's methods are wrapped, and what its eager calls have shown."""

    generation: ClassVar[object] = object()  # replaced whenever any model's plans change

    methods: tuple[str, ...] = ()
    around_sites: bool = False  # it holds a site, or lies above one
    is_branch: bool = False
    opaque: dict[Any, bool] = field(default_factory=dict)  # by form of arguments: whether it is layers alone
    seen_sites: dict[int, Any] = field(default_factory=dict)  # by number: the branch, and the slot of an h + f(h)
    scanned: object = None  # the generation in which ``early`` was worked out
    early: set[int] = field(default_factory=set)  # the chains of format 1 in and below it
    surveys: dict[Any, Any] = field(default_factory=dict)  # by form of arguments: how its format-1 chains open


def plan_of(module: nn.Module | None) -> Plan | None:
    return None if module is None else module.__dict__.get(PLAN_KEY)
