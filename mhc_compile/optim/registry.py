"""Finding the models that have mixers, and their optimizers. Nothing here keeps either alive."""

import gc
import weakref
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from mhc_compile.model import mixers
from mhc_compile.optim.groups import held

models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# Those that have been joined, stepped or loaded. Each has its step under trial, or True once its mixers have trained.
optimizers: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()


def note(*known: Optimizer, with_mixers: Iterable[nn.Module] = ()) -> None:
    optimizers.update(dict.fromkeys(known))
    models.update(with_mixers)


def live() -> list[Optimizer]:
    """Torch keeps no list of optimizers, so ask the collector. It does not report objects after ``gc.freeze()``."""
    found = [item for item in gc.get_objects() if issubclass(type(item), Optimizer)]
    return [item for item in dict.fromkeys([*found, *optimizers]) if "param_groups" in vars(item)]


def mixers_beside(optimizer: Optimizer) -> dict[Tensor, str]:
    """The mixers of the models that the optimizer trains, with their names in the outermost one."""
    own, names = held(optimizer), dict[Tensor, str]()
    found = [list(mixers.named_parameters(model)) for model in models if not own.isdisjoint(model.parameters())]
    for named in sorted(found, key=len):
        names.update({item: name for name, item in named})
    return names
