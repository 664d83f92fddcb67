"""The plan: which adds of a module are sites and how they link. Once made, it outranks the detector.

Each module holds its own part, so copies, pipeline stages and wrapped models keep what they need.
"""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from mhc_compile.options import Architecture, Tuning
from mhc_compile.pickling import stable

PLAN_KEY, FORMAT_KEY = "mhc_plan", "mhc_format"  # both the module's attributes and its state-dict keys
COVERED = "_mhc_covered"  # an attribute of a module that has been searched for sites, so that its plan is final
WRAPPED = "_mhc_wrapped"  # an attribute of a module whose methods have wrappers
HANDLE = "_mhc_handle"  # and the wrappers' way to that module
ASKED = "_mhc_asked"  # an attribute of a module that awaits its first call: the options that torch.compile was given
PLANNED_AS = "_mhc_planned_as"  # an attribute of a branch in a list: the paths of all such branches, and its own
REMOVED = ".."  # the branch of a site whose layer had been deleted when the plan was stored
OUTSIDE = "."  # the branch of a site whose add lies in a plain function: the owner is the branch itself


@dataclass(frozen=True)
class Slot:
    """One site. Its mixer is ``mhc{index}_*`` on the module that holds it."""

    chain: int  # numbered within the root
    position: int  # in the chain; the site at 0 has the opening mixer beside it
    width: int
    axis: int  # the channel axis, counted from the end
    branch: (
        str | None
    )  # the child, or container of children, that is the branch; "" for none, None if it was never seen
    trunk: tuple[str, ...] | None  # has "norm" if one lies between the site before and this one; None at an opening
    turn: int  # which of the module's calls in one pass runs it
    early: bool = False  # format 1: where it opens its chain, its branch takes the opening read, not the trunk
    waits: int | None = 0  # how many earlier adds look like it until it is seen; None in format 1
    recorded: bool | None = None  # the trunk passes through the branch, as with an in-place ReLU; None if not known
    routed: bool = False  # the branch's results are gathered into zeros, which are its result if no token goes to it
    parallel: bool = False  # the branch's result is summed with another before the add, as in ``(a + m) + x``
    adds: int | None = None  # how many spell its sum; None if not known
    norms: tuple[str, ...] = field(default=(), compare=False)  # children beside the branch that need no recording


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    slots: tuple[Slot, ...] = ()
    methods: tuple[str, ...] = ()  # those besides forward that hold the adds
    root: bool = False  # one call of this module is one forward pass
    tuning: Tuning = field(default=Tuning(), compare=False)  # for calls that give no options
    sealed: bool = field(default=False, compare=False)  # a root whose chains never continue outside it
    active: bool = field(default=True, compare=False)  # False while its adapter is switched off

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

    @cached_property
    def has_simple_sums(self) -> bool:
        """Whether each site is the first add that looks like it."""
        return all(slot.waits == 0 for slot in self.slots)

    @cached_property
    def numbers(self) -> dict[str | None, list[int]]:
        """The indices of the slots, by branch."""
        found: dict[str | None, list[int]] = {}
        for index, slot in enumerate(self.slots):
            found.setdefault(slot.branch, []).append(index)
        return found

    @cached_property
    def branches(self) -> tuple[str, ...]:
        """The paths of the children that are branches."""
        return tuple(path for path in self.numbers if path and path not in (OUTSIDE, REMOVED))

    @cached_property
    def numbered_branches(self) -> tuple[str, ...]:
        return tuple(path for path in self.branches if any(map(str.isdigit, path.split("."))))

    @cached_property
    def recorded_branches(self) -> frozenset[str | None]:
        return frozenset(slot.branch for slot in self.slots if slot.recorded is not False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (asdict(self) | {"architecture": self.architecture.stored()},)

    def __deepcopy__(self, memo: object) -> "Plan":
        return self


@stable("plan")
def _unpickle(fields: dict[str, Any]) -> Plan:
    parts: dict[str, Any] = {
        "architecture": Architecture.from_stored(fields["architecture"]),
        "slots": tuple(Slot(**slot) for slot in fields["slots"]),
        "tuning": Tuning(**fields["tuning"]),
    }
    return Plan(**fields | parts)


def plan_of(module: nn.Module | None) -> Plan | None:
    return None if module is None else module.__dict__.get(PLAN_KEY)
