"""One call of a module, and how far its forward pass has come."""

import bisect
import itertools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import nn

from mhc_compile.compat import frames
from mhc_compile.model import branches
from mhc_compile.model.plan import Plan
from mhc_compile.options import Options

serials = itertools.count()  # orders calls, ops and writes, across passes and threads
_TIME = operator.itemgetter(0)


class Opening(NamedTuple):
    """One start of a chain. A Siamese encoder's has two in a pass."""

    serial: int
    calls: frozenset[int]  # the serials of the calls around the add, and of its branch's


class ForwardPass:
    """The sites that have run in one call of a root.

    Every fact is kept with its time, so a fork costs nothing: it sees its base as that was, and its own additions.
    A graph's guard matches on a fork, and a checkpoint's recomputation runs on one.
    """

    def __init__(self, base: "ForwardPass | None" = None) -> None:
        self._base, self._forked = base, next(serials)
        self._facts: dict[Hashable, list[tuple[int, Any]]] = {}
        self.chain_lengths: dict[int, int] = base.chain_lengths if base else {}
        self.token_groups: dict[int, Any] = base.token_groups if base else {}  # by opening: the ranks that share tokens

    def _get(self, key: Hashable, default: Any, before: int | None = None) -> Any:
        if (known := self._facts.get(key)) and before is None:
            return known[-1][1]
        if known and before is not None and (count := bisect.bisect(known, before, key=_TIME)):
            return known[count - 1][1]
        return default if self._base is None else self._base._get(key, default, self._forked)

    def _set(self, key: Hashable, value: Any) -> None:
        self._facts.setdefault(key, []).append((next(serials), value))

    def merge(self, fork: "ForwardPass") -> None:
        for key, known in fork._facts.items():
            self._set(key, known[-1][1])

    def opening(self, chain: int) -> Opening | None:
        """The chain's latest."""
        return self._get(("opening", chain), None)

    def position(self, chain: int) -> int | None:
        """That of the chain's latest site."""
        return self._get(("position", chain), None)

    def used(self, opening: int, owner: nn.Module) -> int:
        """A bit for each of the owner's slots that the streams from this opening have passed."""
        return self._get((opening, id(owner)), 0)

    def ran(self, call: "Call") -> int:
        """A bit for each slot that has run in a call of its owner."""
        return self._get(call.serial, 0)

    def waited(self, call: "Call", branch: str | None) -> int:
        """How many adds have only looked like the branch's next site."""
        return self._get(("waited", call.serial, branch), 0)

    def displaced(self, call: "Call") -> tuple[int, str] | None:
        """The slot that was due when an unplanned add came instead, and that add's source line."""
        return self._get(("displaced", call.serial), None)

    def note_opening(self, chain: int, opening: Opening) -> None:
        self._set(("opening", chain), opening)

    def note_site(self, call: "Call", owner: nn.Module, number: int, opening: int, chain: int, position: int) -> None:
        self._set((opening, id(owner)), self.used(opening, owner) | 1 << number)
        self._set(("position", chain), position)
        self.note_ran(call, self.ran(call) | 1 << number)

    def note_ran(self, call: "Call", slots: int) -> None:
        self._set(call.serial, slots)

    def note_waited(self, call: "Call", branch: str | None, count: int) -> None:
        self._set(("waited", call.serial, branch), count)

    def note_displaced(self, call: "Call", displaced: tuple[int, str] | None) -> None:
        self._set(("displaced", call.serial), displaced)


class Call:
    """One call of a module, or with None, the code outside all modules. It holds no tensor."""

    attached_during_call = False  # its module became a root during it
    unrecorded = False  # and was already running, so the recorder misses its own ops and a chain may open again
    ran_branch = False  # a planned branch has run somewhere in it
    begun = False  # a wrapper has begun its forward pass
    owns_tape = False  # it is a compiled call, and nothing that is recorded comes after it
    is_audited = False  # a wrapper will check it for skipped sites
    searched = False  # discovery has had its turn
    found_sites = warns = False  # for the code outside all modules: whether a site has run; whether to warn if none
    synchronised: set[int] | None = None  # for a forward pass: the ids of the parameters that DDP keeps equal
    sharded: Any = None  # and the parameters that FSDP2 manages
    _forward_pass: ForwardPass | None = None
    _branches: tuple[Plan, branches.Branches] | None = None

    def __init__(
        self, module: nn.Module | None, parent: "Call | None", options: Options | None, method: str = "forward"
    ) -> None:
        self.module, self.parent, self.method = module, parent, method
        self.options = options  # of the torch.compile(backend="mhc") or the prepare that it runs under
        self.ddp: nn.Module | None = None if parent is None else parent.ddp
        self.active: set[nn.Module | None] = set()  # the children that have run a layer; None if its own code has
        self.ran_at: dict[nn.Module | None, int] = {}  # the serial of the latest call of each child that is a branch
        self.serial = next(serials)  # it stands for the call without keeping its module alive

    @property
    def is_pass(self) -> bool:
        """False for a method such as training_step, which may run the model many times."""
        return self.method in frames.WHOLE_CALLS

    @property
    def path(self) -> list["Call"]:
        """The module calls from the outermost to this one."""
        path, call = [], self
        while call.parent is not None:
            path.append(call)
            call = call.parent
        return path[::-1]

    @property
    def outside(self) -> "Call":
        call = self
        while call.parent is not None:
            call = call.parent
        return call

    @property
    def forward_pass(self) -> ForwardPass:
        """For a call that counts as one."""
        if self._forward_pass is None:
            self._forward_pass = ForwardPass()
        return self._forward_pass

    @property
    def has_begun_sites(self) -> bool:
        return self._forward_pass is not None

    def branches(self, plan: Plan) -> branches.Branches:
        if self._branches is None or self._branches[0] is not plan:
            self._branches = plan, branches.of(self.module, plan)  # type: ignore[arg-type]
        return self._branches[1]

    def below(self, inner: "Call | None") -> list["Call"]:
        """The calls from this one's child down to an inner one. Empty if that lies elsewhere."""
        calls = []
        while inner is not None and inner.serial != self.serial:
            calls.append(inner)
            inner = inner.parent
        return calls[::-1] if inner is not None else []

    def note_layer(self, child: nn.Module | None = None) -> None:
        call: Call | None = self
        while call is not None and child not in call.active:
            call.active.add(child)
            child, call = call.module, call.parent

    def note_branch(self) -> None:
        if self.parent is not None:
            self.parent.ran_at[self.module] = self.serial
            self.parent.note_inner_branch()

    def note_inner_branch(self) -> None:
        call: Call | None = self
        while call is not None and not call.ran_branch:
            call.ran_branch, call = True, call.parent

    def fork(self) -> "Call":
        """The call and those around it as they are now, for a checkpoint's recomputation."""
        twin, forward_pass = Call(None, None, None), ForwardPass(self._forward_pass)
        vars(twin).update(vars(self), parent=self.parent and self.parent.fork(), _forward_pass=forward_pass)
        return twin
