"""Private copies of a model, with mixers and without, so that measuring never touches the original."""

import copy
import types
from dataclasses import asdict
from typing import Any, TypeVar

from torch import Tensor, nn

from mhc_compile.api import remove
from mhc_compile.compat import isolation, modules
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import plan_of
from mhc_compile.options import Options

Model = TypeVar("Model", bound=nn.Module)


def plain_copy(model: nn.Module) -> nn.Module:
    """A copy with no mixers and no compiled parts."""
    attributes = [item for module in model.modules() for item in (*vars(module).values(), *module.buffers(False))]
    memo = {id(item): item.detach().clone() for item in attributes if isinstance(item, Tensor) and not item.is_leaf}
    try:
        plain = remove(copy.deepcopy(model, memo))
    except (RuntimeError, TypeError) as error:
        raise MHCError(f"This works on a copy of the model, but copy.deepcopy fails on it: {error}") from error
    _uncompile(plain)
    return plain


def _uncompile(module: nn.Module) -> None:
    own = vars(module).get("forward")
    if modules.is_compiled(own):
        del vars(module)["forward"]
    elif isinstance(own, types.FunctionType):  # deepcopy shares functions, so this would run the original
        raise MHCError(
            f"This works on a copy of the model, but the forward of its {type(module).__name__} has been replaced "
            "by a function, which cannot be copied. Give the model as it was before that, or use functools.partial."
        )
    if modules.is_compiled(type(module).forward):
        vars(module).setdefault("forward", types.MethodType(isolation.unwrap_compiled(type(module).forward), module))
    for name, child in list(module.named_children()):
        setattr(module, name, modules.unwrap(child))
        _uncompile(modules.unwrap(child))


def twin(model: Model) -> Model:
    """A copy that shares the model's weights, and can get mixers of its own."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def mhc_options(model: nn.Module, given: Options) -> dict[str, Any]:
    """The given options of mHC itself, and the model's own for the rest."""
    plan = next(filter(None, map(plan_of, model.modules())), None)
    if plan is None:
        return {**given.architecture, **given.tuning}
    return asdict(given.architecture_for(plan.architecture)) | asdict(given.tuning_for(plan.tuning))
