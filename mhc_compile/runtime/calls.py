"""One call of a module, and how far the forward pass has come in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from mhc_compile.options import Options


class Progress(NamedTuple):
    """The sites that have run in a call. It is replaced, never changed, so a copy costs nothing."""

    ran: tuple[int, ...] = ()  # the slots of the call's own module
    waited: tuple[int, ...] = ()  # a slot for each add that only looked like it
    used: Mapping[int, int] = {}  # in a forward pass: a bit mask of slots, by id of owner
    opened: frozenset[int] = frozenset()  # and the chains


class Call:
    """One call of a module, or with None, the code outside all modules. It holds no tensor."""

    is_pass = True  # False for a method such as training_step, which may run the model many times
    founding = False  # its module became a root during it
    unrecorded = False  # and was already running, so the recorder misses its own ops and a chain may open again

    def __init__(self, module: nn.Module | None, parent: "Call | None", options: Options | None) -> None:
        self.module, self.parent = module, parent
        self.options = options  # of the torch.compile(backend="mhc") or the prepare that it runs under
        self.ddp: nn.Module | None = parent and parent.ddp  # type: ignore[assignment]
        self.progress = Progress()
        self.active: set[nn.Module | None] = set()  # the children that have run a layer; None if its own code has
        self.notes: dict[str, Any] = {}  # what is worked out once in a call
        self.token = object()  # stands for the call without keeping its module alive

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
        return self if self.parent is None else self.parent.outside

    def note_layer(self, child: nn.Module | None = None) -> None:
        call: Call | None = self
        while call is not None and child not in call.active:
            call.active.add(child)
            call, child = call.parent, call.module

    def copy(self) -> "Call":
        """The call and those around it as they are now, for a checkpoint's recomputation."""
        twin = Call(None, None, None)
        vars(twin).update(vars(self), active=set(self.active), parent=self.parent and self.parent.copy())
        return twin
