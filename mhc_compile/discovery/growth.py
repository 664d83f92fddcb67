"""Search a model's call for sites, and attach what is found."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from mhc_compile.discovery import dry_run, methods, search, state
from mhc_compile.discovery.dry_run import RecordedMatch, Recording
from mhc_compile.discovery.search import Search
from mhc_compile.errors import MHCError
from mhc_compile.model import attach, optimizers, scope
from mhc_compile.model.plan import COVERED, WRAPPED, plan_of
from mhc_compile.options import Options
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.carry import Head
from mhc_compile.runtime.stack import Arguments, Context

_tried: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # compiled models that may have no site at all
unrecorded: weakref.WeakSet[Call] = weakref.WeakSet()  # first calls that began before their wrappers existed


class Change:
    """What has been attached so far. As a context it is undone on any error, Ctrl-C included."""

    def __init__(self, observer: Any = None) -> None:
        self.observer = observer
        self.added: dict[nn.Module, list[tuple[nn.Module, nn.Parameter]]] = {}
        self._undos: list[Callable[[], None]] = []

    def protect(self, model: nn.Module) -> None:
        self._undos.append(state.snapshot(model.modules()))

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()

    def __enter__(self) -> "Change":
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        if kind is None and self.observer is not None:
            self.observer.changes.append(self)  # a trial run, which undoes it later
            return
        done, live = False, optimizers.live() if any(self.added.values()) else []
        try:
            for root, added in self.added.items() if kind is None else ():
                optimizers.join(root, added, live)
            done = kind is None
        finally:
            if not done:
                optimizers.leave([item for added in self.added.values() for _, item in added], live)
                self.undo()


class Grower(NamedTuple):
    """``wrap`` wraps the modules that a model's plans need, and ``wrap_method`` one method."""

    wrap: Callable[[nn.Module], None]
    wrap_method: Callable[[nn.Module, str], None]

    def attach(self, found: Search, ran: Iterable[nn.Module], change: Change) -> bool:
        """Carry out a draft. The plan is then final for the modules that ran. False if it has nothing."""
        if not any(plan.slots for plan in found.plans.values()):
            return False
        roots = dict.fromkeys(found.roots.values())
        for root in roots:
            change.protect(root)
        for module, plan in found.plans.items():
            added = attach.set_plan(module, plan, found.devices[module])
            change.added.setdefault(found.roots[module], []).extend((module, item) for item in added)
        inside = {module for root in roots for module in root.modules()}
        cover(inside.intersection(ran))
        for root in roots:
            self.wrap(root)
        for call in found.founded:
            call.founding = True
        return True

    def rehearse(
        self,
        model: Any,
        arguments: Arguments,
        options: Options | None,
        change: Change,
        preparing: bool,
        head_of: Callable[[Tensor], Head | None] = lambda tensor: None,
    ) -> Search:
        """Search dry runs: in eval mode, where LayerDrop hides nothing, and in train mode if that skips weights."""
        searches = []
        for training in (False, True):
            try:
                recording = self._record(model, arguments, options, training, change, head_of)
            except Exception:
                if not training:
                    raise
                break  # these inputs do not suit training
            if recording.found.spelled.is_present and isinstance(model, nn.Module):
                scope.spelled_out.add(model)  # a graph between two breaks may show too little of that
            searches.append(search.draft(lambda match: RecordedMatch(recording, match), lambda _: True, preparing))  # noqa: B023
            if not self.attach(searches[-1], recording.modules, change) and searches[-1].sites:
                cover(recording.modules)
            if not isinstance(model, nn.Module) or not recording.skips_weights(model):
                break
        return max(searches, key=lambda found: len(found.sites))

    def _record(
        self, model: Any, arguments: Arguments, options: Options | None, training: bool, change: Change, head_of: Any
    ) -> Recording:
        while True:
            recording = dry_run.record(model, arguments, options, training, head_of)
            known = model.modules() if isinstance(model, nn.Module) else dry_run.modules_of(model, recording)
            missing = list(methods.unwrapped(recording.found, dry_run.around, list(known)))
            if not missing:
                return recording
            for module, name in missing:
                change.protect(module)
                self.wrap_method(module, name)

    def grow(self, holder: Call, context: Context, head_of: Callable[[Tensor], Head | None]) -> bool:
        """Search a forward pass that is under way, by a dry run with its arguments. False if it has no site."""
        model, arguments = holder.module, context.arguments_of(holder)
        assert model is not None
        search.refuse_if_distributed(context.call, model, preparing=False)
        if arguments is None:
            raise MHCError(unsearchable(model, "its inputs are not known"))
        if context.tape.observer is None:
            _tried.add(model)
        wrapped = WRAPPED in vars(model)
        with Change(context.tape.observer) as change:
            try:
                found = self.rehearse(model, arguments, holder.options, change, False, head_of)
            except MHCError:
                raise
            except Exception as error:
                raise MHCError(unsearchable(model, f"running it once more for that raised {error!r}")) from error
        holder.founding = holder.founding or bool(found.founded)
        if found.sites and not wrapped and holder.options is None:
            holder.unrecorded = True
            unrecorded.add(holder)
        return bool(found.sites)

    def grow_at_first_sight(self, context: Context, head_of: Callable[[Tensor], Head | None]) -> bool:
        """Search a compiled model before its call has changed its arguments, as it will a KV cache."""
        first = next((call for call in context.call.path if call.is_pass), None)
        if (
            first is None
            or first.options is None
            or plan_of(first.module)
            or first.module in _tried
            or "tried" in first.notes
        ):
            return False
        first.notes["tried"] = True
        if any(map(plan_of, first.module.modules())) or first.options.architecture.get("streams") == 1:  # type: ignore[union-attr]
            return False
        return not search.is_distributed(context.call) and self.grow(first, context, head_of)


def cover(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        vars(module)[COVERED] = True


def unsearchable(model: nn.Module, cause: str) -> str:
    return (
        f"{type(model).__name__} has residual adds that are not in its mHC plan yet, and it could not be searched for "
        f"them: {cause}. Call mhc_compile.prepare(model, args) first, with inputs that reach them."
    )
