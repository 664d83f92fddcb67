"""Finding the models that have mixers, and their optimizers. Nothing here keeps either alive."""

import sys
import weakref
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from mhc_compile.compat import heap
from mhc_compile.model import mixers
from mhc_compile.optim.groups import held

_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# Those that have been joined, stepped or loaded, each with what its steps have shown so far.
optimizers: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()


def note(*known: Optimizer, with_mixers: Iterable[nn.Module] = ()) -> None:
    optimizers.update(dict.fromkeys(known))
    _models.update(with_mixers)


def models() -> list[nn.Module]:
    return [model for model in _models if "training" in vars(model)]  # a copy is noted before it has its state


def live() -> list[Optimizer]:
    """Torch keeps no list of optimizers, so ask the collector. It does not report objects after ``gc.freeze()``."""
    found = heap.instances(Optimizer)
    return [item for item in dict.fromkeys([*found, *optimizers]) if "param_groups" in vars(item)]


def is_in_deepspeed(parameters: set[nn.Parameter]) -> bool:
    """An engine steps flat copies of the parameters that it was built with."""
    if (deepspeed := sys.modules.get("deepspeed.runtime.engine")) is None:
        return False
    engines = heap.instances(deepspeed.DeepSpeedEngine)
    return any(vars(item).get("optimizer") and not parameters.isdisjoint(item.parameters()) for item in engines)


def mixers_beside(optimizer: Optimizer) -> dict[Tensor, str]:
    """The mixers of the models that the optimizer trains, with their names in the outermost one."""
    own, names = held(optimizer), dict[Tensor, str]()
    found = [list(mixers.named_parameters(model)) for model in models() if not own.isdisjoint(model.parameters())]
    for named in sorted(found, key=len):
        names.update({item: name for name, item in named})
    return names
