"""Search a model's call for sites, and attach what is found. Nothing else changes a model that is running."""

import collections
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, fx, nn

from mhc_compile.adapters import switches
from mhc_compile.eager import dry_run, following, methods
from mhc_compile.eager.dry_run import RecordedMatch, Recording
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.model import attach, scope, undo, wrappers
from mhc_compile.model.plan import ASKED, COVERED, WRAPPED, plan_of
from mhc_compile.optim import optimizers
from mhc_compile.options import Options
from mhc_compile.passes import nodes
from mhc_compile.runtime import contexts, search
from mhc_compile.runtime.adds import AddInCall
from mhc_compile.runtime.calls import Call
from mhc_compile.runtime.contexts import Arguments, Context
from mhc_compile.runtime.search import Search
from mhc_compile.runtime.states import ChainPosition

PositionOf = Callable[[Tensor], ChainPosition | None]


class Change:
    """What has been attached so far. As a context it is undone on any error, Ctrl-C included."""

    def __init__(self, observer: Any = None) -> None:
        self.observer = observer
        self.added: dict[nn.Module, list[tuple[nn.Module, nn.Parameter]]] = {}
        self._undos: list[Callable[[], None]] = []

    def protect(self, model: nn.Module) -> None:
        self._undos.append(undo.snapshot(model))

    def wrap_method(self, module: nn.Module, name: str) -> None:
        self.protect(module)
        wrappers.wrap_method(module, name)

    def attach(self, found: Search, ran: Iterable[nn.Module]) -> set[nn.Module]:
        """Carry out a draft. Returns those of the modules that ran for which the plan is now final."""
        if not any(plan.slots for plan in found.plans.values()):
            return set(ran) if found.sites else set()
        roots = dict.fromkeys(found.roots.values())
        for root in roots:
            self.protect(root)
        for module, plan in found.plans.items():
            added = attach.set_plan(module, plan, found.devices[module])
            self.added.setdefault(found.roots[module], []).extend((module, item) for item in added)
        for root in roots:
            wrappers.wrap(root)
        for call in found.new_roots:
            call.attached_during_call = True
        return {module for root in roots for module in root.modules()}.intersection(ran)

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
                switches.adopt(root, {item for _, item in added})
            done = kind is None
        finally:
            if not done:
                optimizers.leave([item for added in self.added.values() for _, item in added], live)
                self.undo()


def cover(searched: Iterable[nn.Module]) -> None:
    for module in searched:
        vars(module)[COVERED] = True


def discover_sites(
    model: Any,
    arguments: Arguments,
    options: Options | None,
    change: Change,
    preparing: bool,
    position_of: PositionOf = lambda tensor: None,
) -> Search:
    """Search dry runs: in eval mode, where LayerDrop hides nothing, and in train mode if that may show more."""
    searches, ran, is_module = [], set(), isinstance(model, nn.Module)
    unfused: Mapping[fx.Node, str] = {}
    if is_module and any(ASKED in vars(module) for module in model.modules()):
        change.protect(model)
        wrappers.stop_waiting(model)
    for training in (False, True):
        try:
            recording = _record(model, arguments, options, training, change, position_of)
        except Exception:
            if not training:
                raise
            break  # these inputs do not suit training
        if recording.found.spelled.is_present and is_module:
            scope.searched[model] = scope.OwnStreams(
                recording.gate_parameters(model)
            )  # a graph between two breaks may show too little of that
            unfused = unfused or recording.found.spelled.missed
        searches.append(search.draft(lambda match: RecordedMatch(recording, match), lambda _: True, preparing))  # noqa: B023
        ran |= change.attach(searches[-1], recording.modules)
        if not is_module or not (recording.skips_weights(model) or (model.training and not preparing)):
            break
    cover(ran)
    found = max(searches, key=lambda found: len(found.sites))
    if change.observer is None and is_module:
        _tell(model, found, unfused)
    return found


def _tell(model: nn.Module, found: Search, unfused: Mapping[fx.Node, str]) -> None:
    """Warn where the user will get less than they asked for."""
    name, lengths = type(model).__name__, collections.Counter(site.leaving.opening for site in found.sites)
    if unfused:
        add, reason = next(iter(unfused.items()))
        where = f"At {nodes.line(add)}" if nodes.lines(add) else "In one connection"
        text = f"{name} already widens its residual, so it gets no mixers. {where}, {reason}."
    elif found.new_roots and len(lengths) > 1 and max(lengths.values()) <= 2:
        text = f"{name} has only chains of one or two sites, in which the streams hardly mix."
    else:
        return
    warnings.warn(f"{text} mhc_compile.explain(model, args) shows each add.", MHCWarning, stacklevel=4)


def _record(
    model: Any, arguments: Arguments, options: Options | None, training: bool, change: Change, position_of: PositionOf
) -> Recording:
    while True:
        recording = dry_run.record(model, arguments, options, training, position_of)
        known = list(model.modules() if isinstance(model, nn.Module) else dry_run.modules_of(model, recording))
        missing = list(methods.unwrapped(recording.found, recording.around, known))
        if not missing:
            return recording
        for module, name in missing:
            change.wrap_method(module, name)


def during(root: Call, context: Context) -> bool:
    """Search a forward pass that is under way, by a dry run with its arguments. False if it has no site."""
    model, started = root.module, context.of_call(root)
    assert model is not None
    search.refuse_if_distributed(context.call, model, preparing=False)
    if started is None or started.arguments is None:
        raise unsearchable(model, "its inputs are not known")
    if context.tape.observer is None:
        scope.searched.setdefault(model, None)
    wrapped = WRAPPED in vars(model)
    with Change(context.tape.observer) as change:
        try:
            found = discover_sites(
                model, started.arguments, root.options, change, False, lambda item: following.position_of(item, context)
            )
        except MHCError:
            raise
        except Exception as error:
            raise unsearchable(model, f"running it once more for that raised {error!r}") from error
    root.attached_during_call = root.attached_during_call or bool(found.new_roots)
    if found.sites and not wrapped and root.options is None:
        root.unrecorded = True
        contexts.keep(started)
    return bool(found.sites)


def at_first_sight(context: Context) -> bool:
    """Search a compiled model before its call has changed its arguments, as it will a KV cache."""
    first = next((call for call in context.call.path if call.is_pass), None)
    if first is None or first.options is None or first.searched or plan_of(first.module):
        return False
    first.searched = True
    if first.module in scope.searched or first.options.architecture.get("streams") == 1:
        return False
    if any(map(plan_of, first.module.modules())) or search.is_distributed(context.call):  # type: ignore[union-attr]
        return False
    return during(first, context)


def before_call(context: Context, search: Callable[[Context], object]) -> None:
    """Search a new model as its call begins. If it cannot be run for that, the call itself may still show the sites."""
    if (module := context.call.module) is not None and ASKED in vars(module) and context.tape.observer is None:
        wrappers.stop_waiting(module)
    try:
        search(context)
    except MHCError as error:
        if error.__cause__ is None:
            raise


def when_asked(context: Context) -> None:
    """Search a model that was given to ``torch.compile``, or a part of it, in a call that bypasses that."""
    call = context.call
    if call.is_pass and not call.searched and not any(map(plan_of, call.module.modules())):  # type: ignore[union-attr]
        call.searched = True
        during(call, context)


def search_for(seen: AddInCall, root: Call, context: Context) -> None:
    """Give a slot to an add that the recorder has met. A plain function cannot be run again, so it alone counts."""
    if root.module is not None:
        during(root, context)
        return
    found = Search(lambda _: False, False, {})
    found.place(seen)
    calls = (history.call(source.node) for item in seen.readings for history, source in seen.history.sources(item))
    with Change(context.tape.observer) as change:
        cover(change.attach(found, [outer.module for call in calls for outer in call.path]))  # type: ignore[misc]


def unsearchable(model: nn.Module | None, cause: str) -> MHCError:
    return MHCError(
        f"{type(model).__name__} has residual adds that are not in its mHC plan yet, and it could not be searched for "
        f"them: {cause}. Call mhc_compile.prepare(model, args) first, with inputs that reach them."
    )
