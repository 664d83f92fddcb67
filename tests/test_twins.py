"""A change that the plain model ignores leaves the mHC model as it is. Only an unusual one may be refused."""

import pytest

from tests import twins
from tests.twin_changes import CHANGES

NAMES = list(CHANGES)
SEEDS = [*range(len(NAMES))]


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{seed}-{NAMES[seed % len(NAMES)]}")
def test_twins(seed):
    result = twins.check(seed)
    if result.verdict in ("wrong", "crashed") or result.is_needless:
        raise AssertionError(str(result)) from result.error
