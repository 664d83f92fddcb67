"""Seeded random models agree with hand-written mHC in outputs and gradients, however they run."""

import pytest

from tests.oracles import random_models


@pytest.mark.parametrize("seed", range(2 * len(random_models.WAYS)))
def test_model(seed):
    with random_models.harness():
        random_models.check(seed)
