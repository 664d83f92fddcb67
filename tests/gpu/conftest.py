"""These tests run unchanged on a card, or on the simulator through `make test-gpu`."""

import warnings

import pytest
import torch

from mhc_compile import MHCWarning


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: more kernels to compile than CI has time for; see make test-gpu")


@pytest.fixture(autouse=True)
def on_the_kernels():
    """A test that quietly took the plain path would pass without launching a kernel."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; make test-gpu simulates two")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*take the plain path", MHCWarning)
        yield
