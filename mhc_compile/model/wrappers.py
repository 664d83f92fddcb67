"""The instance-level methods that make a model with a plan run as the mHC model: putting them on and taking them off.

    block.forward = partial(entry.call, Handle(block), "forward", None)

They go on the modules that hold sites, on those above them, on the branches and on their norms.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NoReturn

from torch import nn

from mhc_compile.compat import modules
from mhc_compile.errors import MHCError
from mhc_compile.model import bound, branches, methods, scope
from mhc_compile.model.plan import ASKED, HANDLE, OUTSIDE, WRAPPED, Plan, plan_of
from mhc_compile.options import Options
from mhc_compile.pickling import stable

Function = Callable[..., Any]

_HOOKED = "_old_forward"  # where accelerate keeps the forward that its hook calls, and will put back
_TAKEN_OFF = "_mhc_taken_off"  # in a module's state without its wrappers: their names


@dataclass(frozen=True)
class Wrapped:
    """Which of a module's methods are wrapped, and why."""

    methods: tuple[str, ...] = ()
    around_sites: bool = False  # it holds a site, or lies above one
    is_branch: bool = False
    recorded: bool = False  # it is a branch that the trunk may pass through
    opens_early: bool = False  # a chain of format 1 lies in it
    ends: tuple[tuple[int, int], ...] | None = None  # each chain in it and its last position, if none goes on outside
    is_norm: bool = False  # beside a branch

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_wrapped, (asdict(self),)


UNWRAPPED = Wrapped()


@stable("wrapped")
def _unpickle_wrapped(fields: dict[str, Any]) -> Wrapped:
    return Wrapped(**fields)


class Handle:
    """A wrapper's way to its module. The reference is weak, so that ``del model`` frees the weights at once.

    A wrapper must still work after that, as the bound method in ``load().forward`` would. So the handle keeps the
    module's attributes, and the wrappers leave those as the module dies, which ends the cycle.
    """

    ran_at = -1  # when the module last ran as a branch outside any recorded call, as in another thread
    every: ClassVar[weakref.WeakValueDictionary[int, "Handle"]] = weakref.WeakValueDictionary()

    def __init__(self, module: nn.Module) -> None:
        from mhc_compile import backend  # the first wrapper brings in all that runs a model, and adapts Dynamo

        self.module, self.call = weakref.ref(module), backend.entry.call
        self._type, self._attributes = type(module), vars(module)
        self._on_death = weakref.ref(module, functools.partial(_take_off, vars(module)))
        self._revived: nn.Module | None = None
        self.running: dict[int, Any] = {}  # by thread: the context of a call that did not pass through the wrapper
        self.surveys: dict[Any, Any] = {}  # by form of arguments: how its chains of format 1 open
        self.calls: list[None] = []  # an item for each call that is inside a wrapper around sites, in any thread
        Handle.every[id(self)] = self

    def revived(self) -> nn.Module:
        if self._revived is None:
            self._revived = object.__new__(self._type)
            vars(self._revived).update(self._attributes)
            _put_back(self._revived)
        return self._revived

    def __reduce__(self) -> tuple[Any, ...]:
        module = self.module()
        return _new_handle, (self.revived() if module is None else module,)

    def reduce_module(self, protocol: int) -> Any:
        """A copy or a pickle holds no wrappers. The new module gets its own."""
        cls: Any = type(module := self.module())
        build, args, *rest = cls.__reduce_ex__(module, protocol)
        if rest and isinstance(rest[0], dict):
            state = rest[0] = dict(rest[0])
            if ASKED in state:
                _unwrap_one(state)
                return build, args, *rest
            _take_off(state)
        return rebuild, (build, args), *rest

    def scriptable_module(self) -> nn.Module:
        """What ``torch.jit.script`` compiles in place of a branch."""
        module: Any = self.module()
        if wrapped_of(module).around_sites:
            raise MHCError(f"torch.jit.script {CANNOT_FOLLOW}")
        plain = object.__new__(type(module))
        vars(plain).update(vars(module))
        _unwrap_one(vars(plain))
        return plain

    def refuse_replica(self) -> NoReturn:
        raise MHCError(
            "nn.DataParallel's replicas would all call the original mHC model. Use DistributedDataParallel, "
            "after mhc_compile.prepare(model, args)."
        )


CANNOT_FOLLOW = (
    "cannot follow a model with mHC mixers. Use torch.export, or mhc_compile.remove(model) if the plain model is what "
    "you want."
)
REPLACED = (
    "{}.forward has mHC sites, but was replaced on the instance, and so would run as plain residual code. Replace it "
    "before the mixers are attached, or on the class."
)
_new_handle = stable("handle")(Handle)
_PROTOCOLS = {
    "__reduce_ex__": "reduce_module",
    modules.SCRIPTABLE: "scriptable_module",
    modules.REPLICATE: "refuse_replica",
}


def wrapped_of(module: nn.Module | None) -> Wrapped:
    return UNWRAPPED if module is None else module.__dict__.get(WRAPPED, UNWRAPPED)


def is_wrapper(method: object) -> bool:
    return type(method) is functools.partial and len(method.args) == 3 and type(method.args[0]) is Handle


def has_lost_wrapper(module: nn.Module | None) -> bool:
    return "forward" in wrapped_of(module).methods and not is_wrapper(vars(module).get("forward"))


def bypassed() -> list[nn.Module]:
    """The modules that have lost their wrapper, unless what has replaced it is calling it now."""
    handles = [reference() for reference in Handle.every.valuerefs()]
    idle = [handle.module() for handle in handles if handle is not None and not handle.calls]
    return [module for module in idle if module is not None and has_lost_wrapper(module)]


def is_added_outside(module: nn.Module) -> bool:
    """Whether the module is the branch of a site in a plain function."""
    return (plan := plan_of(module)) is not None and OUTSIDE in plan.numbers


def wrap(model: nn.Module) -> None:
    """Wrap what the model's plans need. Call it after they change."""
    stop_waiting(model)
    below: dict[nn.Module, list[Plan]] = {}
    _collect(model, below)
    recorded: dict[nn.Module, bool] = {}
    norms: set[nn.Module | None] = set()
    for owner in model.modules():
        if (plan := plan_of(owner)) is not None and plan.holds_adds:
            branches.remember_paths(owner, plan)
            norms.update(modules.child(owner, path) for slot in plan.slots for path in slot.norms)
            for branch, paths in branches.of(owner, plan).items():
                recorded[branch] = recorded.get(branch, False) or not plan.recorded_branches.isdisjoint(paths)
                for name in methods.named_by(owner, branch):
                    wrap_method(branch, name)
    ends = _chain_ends(model, below)
    for module in model.modules():
        own = wrapped_of(module)
        if module is model and own.is_branch:  # of a module outside this model
            recorded[module] = own.recorded
        if below[module] or module in recorded or module in norms or own is not UNWRAPPED:
            early = any(slot.early for plan in below[module] for slot in plan.slots)
            role = bool(below[module]), module in recorded, recorded.get(module, False), early, ends.get(module)
            vars(module)[WRAPPED] = Wrapped(own.methods, *role, module in norms and not (role[0] or role[1]))
    for module in model.modules():
        if below[module] or module in recorded or module in norms or is_added_outside(module):
            _wrap_forward(module)
        if below[module] and modules.unwrap(module) is module:
            inner = [name for name, child in module.named_children() if _needs_caller(child, below, ends)]
            for name in methods.running_sites(module, inner):
                wrap_method(module, name)


def await_first_call(model: nn.Module, options: Options) -> None:
    """Have a model that was given to ``torch.compile`` searched at its first call, also one that bypasses that.

    A trainer may unwrap the model, or call only its backbone. So the parts that hold a list of blocks wait too.
    """
    if not any(plan_of(module) or wrapped_of(module).is_branch for module in model.modules()):
        _await(model, options, is_model=True)


def _await(module: nn.Module, options: Options, is_model: bool = False) -> bool:
    """Whether the module is a list of blocks, or holds one."""
    is_list = isinstance(module, branches.CONTAINERS)
    inner = [] if is_list else [name for name, child in module.named_children() if _await(child, options)]
    is_shell = modules.unwrap(module) is not module or isinstance(module, nn.parallel.DistributedDataParallel)
    if (is_model or is_list or inner) and not is_shell and not modules.is_scripted(module):
        for name in (*["forward"] * modules.has_forward(module), *methods.running_sites(module, inner)):
            wrap_method(module, name)
            vars(module)[ASKED] = options
    return is_list or bool(inner)


def stop_waiting(model: nn.Module) -> None:
    for module in model.modules():
        if ASKED in vars(module):
            _unwrap_one(vars(module))


def wrap_new_branches(found: branches.Branches, plan: Plan) -> None:
    """Wrap the modules that have taken a branch's place since."""
    for branch, paths in found.items():
        if not (own := wrapped_of(branch)).is_branch:
            recorded = not plan.recorded_branches.isdisjoint(paths)
            vars(branch)[WRAPPED] = replace(own, is_branch=True, recorded=recorded)
            _wrap_forward(branch)


def _wrap_forward(module: nn.Module) -> None:
    if modules.unwrap(module) is module and modules.has_forward(module):
        wrap_method(module, "forward")


def wrap_method(module: nn.Module, name: str) -> None:
    attributes, wrapped = vars(module), wrapped_of(module)
    if name in wrapped.methods:
        return
    _add_handle(module)
    key = _HOOKED if name == "forward" and _HOOKED in attributes else name
    inner = attributes.get(key) if key in attributes or not modules.is_scripted(module) else getattr(module, name)
    wrapper: Any = functools.partial(attributes[HANDLE].call, attributes[HANDLE], name, inner)
    wrapper.__name__ = name
    if not modules.is_scripted(module):  # transformers reads the signature; annotations might not pickle
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        wrapper.__signature__ = inspect.Signature([item.replace(annotation=item.empty) for item in parameters])
    attributes.update({key: wrapper, WRAPPED: replace(wrapped, methods=(*wrapped.methods, name))})


def _add_handle(module: nn.Module) -> None:
    if HANDLE not in vars(module):
        handle = vars(module)[HANDLE] = Handle(module)
        vars(module).update({protocol: getattr(handle, method) for protocol, method in _PROTOCOLS.items()})


def rewrap(module: nn.Module, names: Iterable[str]) -> None:
    """Wrap methods whose wrappers have been dropped."""
    wrapped, names = wrapped_of(module), list(names)
    vars(module)[WRAPPED] = replace(wrapped, methods=tuple(name for name in wrapped.methods if name not in names))
    for name in names:
        wrap_method(module, name)


def unwrap(model: nn.Module) -> None:
    """Remove the wrappers. One that something else has wrapped since stays, and passes calls through."""
    for module in model.modules():
        _unwrap_one(vars(module))


def _unwrap_one(attributes: dict[str, Any]) -> None:
    _take_off(attributes)
    for name in (WRAPPED, _TAKEN_OFF, ASKED):
        attributes.pop(name, None)


def _take_off(attributes: dict[str, Any], *dead_reference: object) -> None:
    if attributes.pop(HANDLE, None) is None:
        return
    names = [name for name in attributes.get(WRAPPED, UNWRAPPED).methods if is_wrapper(attributes.get(name))]
    for name in names:
        if (inner := attributes.pop(name).args[2]) is not None:
            attributes[name] = inner
    for protocol in _PROTOCOLS:
        attributes.pop(protocol, None)
    attributes[_TAKEN_OFF] = names


def _put_back(module: nn.Module) -> None:
    if (names := vars(module).pop(_TAKEN_OFF, None)) is not None:
        _add_handle(module)
        rewrap(module, names)
    bound.adopt(module)


@stable("module")
def rebuild(build: Function, args: tuple[Any, ...], finish: Callable[[nn.Module], None] = _put_back) -> nn.Module:
    """A new module that is given to ``finish`` once it has its state."""
    module: nn.Module = build(*args)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        finish(module)

    vars(module)["__setstate__"] = set_state
    return module


def _collect(module: nn.Module, below: dict[nn.Module, list[Plan]]) -> list[Plan]:
    """For each module, the plans with adds in and below it."""
    if module not in below:
        plan = plan_of(module)
        own = [plan] if plan is not None and plan.holds_adds else []
        below[module] = [*own, *(item for child in module.children() for item in _collect(child, below))]
    return below[module]


def _chain_ends(model: nn.Module, below: dict[nn.Module, list[Plan]]) -> dict[nn.Module, tuple[tuple[int, int], ...]]:
    """The modules of a whole model in which each of their chains ends, with the last position of each."""
    ends = {}
    for root in (item for item in model.modules() if (plan := plan_of(item)) is not None and plan.ends_chains):
        last = _last_positions(plan for _, plan in scope.members(root))
        for module in root.modules():
            if (own := _last_positions(below[module])) and own.items() <= last.items():
                ends[module] = tuple(own.items())
    return ends


def _last_positions(plans: Iterable[Plan]) -> dict[int, int]:
    return dict(sorted((slot.chain, slot.position) for plan in plans for slot in plan.slots))


def _needs_caller(child: nn.Module, below: dict[nn.Module, list[Plan]], ends: dict[nn.Module, Any]) -> bool:
    """Whether a method that names this child is part of the forward pass. It is not if the child is a whole model."""
    slots = [slot for plan in below[child] for slot in plan.slots]
    opened = {slot.chain for slot in slots if not slot.position}
    is_whole = child in ends and all(slot.chain in opened and not slot.turn for slot in slots)
    holds_adds = (plan := plan_of(modules.unwrap(child))) is not None and plan.holds_adds
    return bool(slots) and (not is_whole or holds_adds or isinstance(child, branches.CONTAINERS))
