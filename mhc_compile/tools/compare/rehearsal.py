"""One throwaway step of every variant. It finds bad input before any training, and tells comparisons apart."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from mhc_compile.errors import MHCError
from mhc_compile.tools.compare import batches
from mhc_compile.tools.compare.learner import Learner
from mhc_compile.tools.compare.settings import Settings, Variant, blame

SAMPLED = 8  # batches of a loader that are tried before anything else


def rehearse(settings: Settings, is_stored: bool) -> dict[str, Any]:
    """Return a fingerprint of the code and the data, which is taken from what they do.

    That of a stored comparison has all the batches of one run, since it decides whether results are used again.
    """
    seed, data = settings.seeds[0], settings.training
    batches.check("training", data)
    batches.check("validation", settings.validation)
    with blame("The training data failed"):
        first = list(itertools.islice(batches.endless(data, seed), SAMPLED))
    size = None
    with contextlib.suppress(TypeError):  # a stream has no length, nor has a DataLoader over one
        size = len(data)
    traits = [_try_variant(variant, settings, first[0]) for variant in settings.variants]
    if _weights(Learner(settings.variants[0], seed, settings.steps, settings)) != traits[0]["initial weights"]:
        raise MHCError(
            "build() gives other weights each time under the same seed, so the variants would not start alike. "
            "Draw them from the global generator of torch, NumPy or Python, which compare seeds."
        )
    fingerprint: dict[str, Any] = {trait: [own[trait] for own in traits] for trait in traits[0]}
    if is_stored and not isinstance(data, Sequence):
        with blame("The training data failed"):
            fingerprint["training batches"] = batches.checksum(
                itertools.islice(batches.endless(data, seed), settings.steps)
            )
    return fingerprint | {
        "training data": [size, batches.checksum(data if isinstance(data, Sequence) else first)],
        "schedule": [float(settings.schedule(settings.steps * part // 50, settings.steps)) for part in range(50)],
    }


def _weights(learner: Learner) -> int:
    return batches.checksum(learner.model.parameters())


def _try_variant(variant: Variant, settings: Settings, batch: Any) -> dict[str, Any]:
    learner = Learner(variant, settings.seeds[0], settings.steps, settings)
    weights = _weights(learner)
    groups = [
        {key: value for key, value in group.items() if isinstance(value, int | float | str | tuple)}
        | {"type": type(learner.optimizer).__name__, "size": len(group["params"])}
        for group in learner.optimizer.param_groups
    ]
    with blame(f"The validation of {variant.name} failed"):
        learner.evaluate()
    with blame(f"A training step of {variant.name} failed"):
        loss = learner.step(batch)
    if learner.run.diverged is not None:
        data = "the first training batch" if learner.run.losses else "the validation data"
        raise MHCError(f"The loss of {variant.name} on {data} is not finite before any training.")
    return {"initial weights": weights, "optimizer": groups, "loss or validation data": [*learner.run.losses, loss]}
