"""Instance-level methods on the modules around a chain, so that no way of calling them skips the mixers.

Under our backend a guard is transparent. In an eager call it captures the method with Dynamo and runs the
rewritten graph. Afterwards it checks that the planned sites ran, and raises if they did not.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mhc_compile.compat import dynamo, frames, modules
from mhc_compile.compat.dynamo import comptime, mark_module_call
from mhc_compile.compat.frames import set_eval_frame
from mhc_compile.compat.tensors import tree_leaves, tree_map_only, version
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import COVERED, OUTSIDE, plan_of
from mhc_compile.runtime import calls, carry

INNER = "_mhc_inner"  # on a guarded module: for each guarded method, the instance attribute that it replaced

backends: dict[str, Callable[..., Any]] = {}  # "inductor" and "eager", entered by mhc_compile.backend
_entries: weakref.WeakKeyDictionary[Any, dict[str, Callable[..., Any]]] = weakref.WeakKeyDictionary()

_OTHER_BACKEND = (
    'This model has mHC mixers, which only torch.compile(..., backend="mhc") and eager calls apply. Another '
    'backend, torch.export or a tracer would run the plain residual model instead. Use backend="mhc", or '
    "mhc_compile.remove(model) if the plain model is what you want."
)


@torch.library.custom_op("mhc::refuse", mutates_args=())
def _refuse(value: Tensor) -> Tensor:
    """Stands in a graph that another backend captured, where an exception could be swallowed, and fails it."""
    raise MHCError(_OTHER_BACKEND)


_refuse.register_fake(torch.empty_like)
_refuse.register_autograd(lambda context, gradient: gradient)


@torch.compiler.assume_constant_result
def _traced_for_us() -> bool:
    return dynamo.Frame().backend in backends.values()


def original(module: nn.Module, name: str) -> Callable[..., Any]:
    """The method as it was before its guard."""
    inner = getattr(module, INNER)[name]
    return types.MethodType(getattr(type(module), name), module) if inner is None else inner


def forward_codes(module: Any) -> list[types.CodeType]:
    """The code of the module's own forward, and of the decorators around it."""
    function = vars(module).get(INNER, {}).get("forward") or type(module).forward
    codes = []
    while function is not None:
        codes += [function.__code__] if hasattr(function, "__code__") else []
        function = getattr(function, "__wrapped__", None)
    return codes


def guard(module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        comptime(mark_module_call)
        if not _traced_for_us():
            args, kwargs = tree_map_only(Tensor, _refuse, (args, kwargs))
        inner: Any = module._mhc_inner[name]  # type: ignore[index]
        return getattr(type(module), name)(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)
    callback = set_eval_frame(None)  # or Dynamo would compile our own helpers
    try:
        *outer, call = calls.current().calls
        outermost, call.guarded = not call.guarded, True
        function = _route(module, name, compiling=callback is not None)
        given = {id(item): version(item) for item in (*args, *kwargs.values()) if isinstance(item, Tensor)}
        set_eval_frame(callback)
        result = function(*args, **kwargs)
        set_eval_frame(None)
        if outermost:
            _check(call, module, name, given, result)
            if not outer and (plan := plan_of(module)) is not None and plan.ends_chains:
                carry.end_pass(call.token)
        return result
    finally:
        set_eval_frame(callback)


frames.register(guard)
dynamo.share_graphs_across(guard)


def _through(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A frame for Dynamo to start from. It would not start from one inside torch.nn."""
    return function(*args, **kwargs)


def is_entry(code: types.CodeType) -> bool:
    return (code.co_filename, code.co_firstlineno) == (__file__, _through.__code__.co_firstlineno)


def _entry(key: Any, purpose: str) -> Callable[..., Any]:
    """A copy of ``_through`` for one class or function. Dynamo keeps its graphs and limits per code object."""
    known = _entries.setdefault(key, {})
    if purpose not in known:
        code = _through.__code__.replace(co_name=f"{purpose}_{getattr(key, '__name__', 'function')}_{id(key):x}")
        function = types.FunctionType(code, globals())
        known[purpose] = function if purpose == "compiled" else dynamo.capture(function, backends["eager"])
    return known[purpose]


def run_captured(key: Any, purpose: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function through the passes, without Inductor, however many shapes it has seen."""
    with dynamo.no_recompile_limit(), dynamo.guard_on_hooks():
        return _entry(key, purpose)(function, *args, **kwargs)


frames.never_compile(run_captured)


def _route(module: nn.Module, name: str, compiling: bool) -> Callable[..., Any]:
    function, plan = original(module, name), plan_of(module)
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or frames.is_symbolic_tracing():
        raise MHCError(_OTHER_BACKEND)
    if (obstacle := frames.lasting_obstacle()) is not None and any(map(plan_of, module.modules())):
        raise MHCError(f"{type(module).__name__} has mHC sites, which need Dynamo, but {obstacle}.")
    if compiling:
        return (
            functools.partial(_entry(type(module), "compiled"), function) if frames.is_skipped(function) else function
        )
    if modules.is_compiled(function):
        return function
    if plan is None or not plan.holds_adds:
        inner = [item for item in module.modules() if item is not module and INNER in vars(modules.unwrap(item))]
        if not inner or any(map(_enters_compile, inner)):
            return function  # capturing here would take blocks that the user compiled away from Inductor
    return functools.partial(run_captured, type(module), "eager", function)


def _enters_compile(module: nn.Module) -> bool:
    return modules.compiles_itself(module) or any(map(modules.is_compiled, vars(module).get(INNER, {}).values()))


def _check(call: calls.Call, module: nn.Module, name: str, given: dict[int, int | None], result: Any) -> None:
    plan, ran = plan_of(module), call.progress.ran
    if plan is None or not plan.holds_adds or call.vouched:
        return
    if ran:
        turn = plan.slots[ran[0]].turn
        expected = sum(slot.turn == turn and slot.branch != OUTSIDE for slot in plan.slots)
        complete = len(ran) >= expected or name != "forward"
    else:  # a block may skip itself, and hand back its input unchanged
        first = next((item for item in tree_leaves(result) if isinstance(item, Tensor)), None)
        complete = first is not None and given.get(id(first)) is not None and given[id(first)] == version(first)
    if not complete:
        raise MHCError(
            f"{type(module).__name__}.{name} has mHC sites, but ran as plain residual code because Dynamo did not "
            f"hand it to the mhc backend: {frames.why_not_captured()}."
        )
    vars(module).setdefault(COVERED, call.token)


def _refuse_replica() -> NoReturn:
    raise MHCError(
        "nn.DataParallel's replicas would all call the original mHC model. Use DistributedDataParallel, "
        "after mhc_compile.prepare(model, args)."
    )


def install(module: nn.Module, name: str) -> None:
    if name in vars(module).get(INNER, ()):
        return
    method = getattr(module, name)
    guarded: Any = functools.partial(guard, module, name)  # a partial follows deepcopy and pickle
    signature = inspect.signature(method)  # transformers reads it; annotations might not pickle
    parameters = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    guarded.__signature__, guarded.__name__ = inspect.Signature(parameters), name
    vars(module)[INNER] = {**vars(module).get(INNER, {}), name: vars(module).get(name)}
    vars(module).update({name: guarded, modules.REPLICATE: _refuse_replica})


def uninstall(module: nn.Module) -> None:
    """Remove the guards. One that something else has wrapped since stays, and passes calls through."""
    inner = dict(vars(module).get(INNER, {}))
    for name in list(inner):
        if getattr(vars(module).get(name), "func", None) is guard:
            del vars(module)[name]
            if (previous := inner.pop(name)) is not None:
                vars(module)[name] = previous
    vars(module).pop(modules.REPLICATE, None)
    if inner:
        vars(module)[INNER] = inner
    else:
        vars(module).pop(INNER, None)


def guard_tree(module: nn.Module) -> bool:
    """Guard each module that holds a site or lies above one. Returns whether this one does."""
    plan = plan_of(module)
    for name in plan.methods if plan is not None and plan.holds_adds else ():
        install(module, name)
    below = [guard_tree(child) for child in module.children()]
    needed = any(below) or (plan is not None and plan.holds_adds)
    if needed and modules.unwrap(module) is module and type(module).forward is not nn.Module.forward:
        install(module, "forward")
    return needed
