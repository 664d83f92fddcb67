"""The instance-level methods that make a model with a plan run as the mHC model.

In an eager call a wrapper turns the recorder on. Dynamo traces through it, and learns that the graph has mixers.
"""

import dis
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from mhc_compile.compat import frames, modules, patches
from mhc_compile.compat.dynamo import comptime, mark_module_call
from mhc_compile.compat.frames import set_eval_frame
from mhc_compile.discovery.growth import Grower
from mhc_compile.eager import calls, checkpoints
from mhc_compile.eager.runner import Runner
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import OUTSIDE, WRAPPED, Plan, Wrapped, plan_of
from mhc_compile.runtime.stack import Arguments

Function = Callable[..., Any]

_entries: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def wrapper(module: nn.Module, name: str, inner: Function | None, /, *args: Any, **kwargs: Any) -> Any:
    """``inner`` is the instance attribute that the wrapper replaced, if there was one."""
    if torch.compiler.is_dynamo_compiling():
        comptime(mark_module_call)
        return getattr(type(module), name)(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)
    callback = set_eval_frame(None)  # or Dynamo would compile our own code
    try:
        function = types.MethodType(getattr(type(module), name), module) if inner is None else inner
        if callback is not None and frames.is_skipped(function):
            if type(module) not in _entries:
                _entries[type(module)] = new_entry(type(module))
            function = functools.partial(_entries[type(module)], function)
        return calls.call(runner, module, function, Arguments(name, args, kwargs), callback)
    finally:
        set_eval_frame(callback)


def _through(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def new_entry(key: Any) -> Function:
    """A frame for Dynamo to start from, as it would not from one inside torch.nn. It keeps graphs per code object."""
    code = _through.__code__.replace(co_name=f"compiled_{getattr(key, '__name__', 'function')}_{next(_numbers)}")
    return types.FunctionType(code, globals())


def is_whole_call(code: types.CodeType, module: nn.Module) -> bool:
    """Whether a frame of this code is all of the module's forward: itself, a decorator around it, or an entry."""
    function: Any = vars(module).get("forward")
    function = (function.args[2] if _is_ours(function) else function) or type(module).forward
    while function is not None and getattr(function, "__code__", None) is not code:
        function = getattr(function, "__wrapped__", None)
    return function is not None or (code.co_filename, code.co_firstlineno) == (
        __file__,
        _through.__code__.co_firstlineno,
    )


def _is_ours(method: object) -> bool:
    return isinstance(method, functools.partial) and method.func is wrapper


def _bound(module: nn.Module, name: str, inner: Function | None, signature: inspect.Signature) -> Function:
    method: Any = functools.partial(wrapper, module, name, inner)  # a partial follows deepcopy and pickle
    method.__signature__, method.__name__ = signature, name
    return method


def wrap_method(module: nn.Module, name: str) -> None:
    wrapped = vars(module).get(WRAPPED) or Wrapped()
    if name not in wrapped.methods:
        signature = inspect.signature(getattr(module, name))  # transformers reads it; annotations might not pickle
        signature = inspect.Signature([item.replace(annotation=item.empty) for item in signature.parameters.values()])
        vars(module)[name] = _bound(module, name, vars(module).get(name), signature)
        vars(module)[WRAPPED] = Wrapped((*wrapped.methods, name), wrapped.around_sites, wrapped.is_branch)
        vars(module).update({"__reduce_ex__": functools.partial(_reduce, module), modules.REPLICATE: _refuse_replica})


def wrap(model: nn.Module) -> None:
    """Wrap the modules that hold sites, those above them, and the branches. Call it after the plans change."""
    Wrapped.generation = object()
    around: set[nn.Module] = set()
    _collect(model, around)
    plans = [(module, plan) for module in model.modules() if (plan := plan_of(module)) and plan.holds_adds]
    branches = {modules.child(owner, slot.branch) for owner, plan in plans for slot in plan.slots if slot.branch}
    for owner, plan in plans:
        for name in (*plan.methods, *_other_methods(owner, plan)):
            wrap_method(owner, name)
    for module in model.modules():
        needed = module in around or module in branches
        if needed and modules.unwrap(module) is module and type(module).forward is not nn.Module.forward:
            wrap_method(module, "forward")
        if (wrapped := vars(module).get(WRAPPED)) is not None:
            is_branch = module in branches or (module is model and wrapped.is_branch)
            vars(module)[WRAPPED] = Wrapped(wrapped.methods, module in around, is_branch)


def _collect(module: nn.Module, around: set[nn.Module]) -> bool:
    plan = plan_of(module)
    if any([_collect(child, around) for child in module.children()]) or (plan is not None and plan.holds_adds):
        around.add(module)
    return module in around


def _other_methods(owner: nn.Module, plan: Plan) -> Iterator[str]:
    """Methods that may spell the same sites again, as a ``decode`` beside ``forward``: they add, and name a branch."""
    children = {slot.branch.partition(".")[0] for slot in plan.slots if slot.branch and slot.branch != OUTSIDE}
    for name in dict.fromkeys(name for cls in type(owner).__mro__ for name in vars(cls)):
        method = inspect.getattr_static(type(owner), name)
        code = getattr(inspect.unwrap(method), "__code__", None) if inspect.isfunction(method) else None
        if code is not None and not name.startswith("__") and not children.isdisjoint(code.co_names):
            spelled = ((item.opname, item.argrepr) for item in dis.get_instructions(code))
            if any(opname.endswith("_ADD") or argument in ("+", "+=", "add", "add_") for opname, argument in spelled):
                yield name


def unwrap(model: nn.Module) -> None:
    """Remove the wrappers. One that something else has wrapped since stays, and passes calls through."""
    for module in model.modules():
        attributes = vars(module)
        for name in attributes.pop(WRAPPED, Wrapped()).methods:
            if _is_ours(attributes.get(name)) and (inner := attributes.pop(name).args[2]) is not None:
                attributes[name] = inner
        if attributes.get(modules.REPLICATE) is _refuse_replica:
            del attributes[modules.REPLICATE], attributes["__reduce_ex__"]


def _refuse_replica() -> NoReturn:
    raise MHCError(
        "nn.DataParallel's replicas would all call the original mHC model. Use DistributedDataParallel, "
        "after mhc_compile.prepare(model, args)."
    )


def _reduce(module: nn.Module, protocol: int) -> Any:
    """``copy.copy`` would give the copy wrappers that call the original, so have it rebind them."""
    build, args, *rest = type(module).__reduce_ex__(module, protocol)
    return _rebuild, (build, args), *rest


def _rebuild(build: Function, args: tuple[Any, ...]) -> nn.Module:
    module = build(*args)
    vars(module)["__setstate__"] = functools.partial(_set_state, module)
    return module


def _set_state(module: nn.Module, state: Any) -> None:
    attributes = vars(module)
    del attributes["__setstate__"]
    module.__setstate__(state)
    for name, method in list(attributes.items()):
        if _is_ours(method) and method.args[0] is not module and name == method.args[1]:
            attributes[name] = _bound(module, name, method.args[2], method.__signature__)
    attributes["__reduce_ex__"] = functools.partial(_reduce, module)


grower = Grower(wrap, wrap_method)
runner = Runner(grower)
frames.never_compile(wrapper)
patches.share_graphs_across(wrapper)
checkpoints.install(runner)
