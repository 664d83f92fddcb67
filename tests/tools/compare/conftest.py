import pytest

from mhc_compile import Comparison, Diagnosis


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than the training."""
    for owner, name in ((Comparison, "plot"), (Comparison, "plot_gains"), (Diagnosis, "plot")):
        monkeypatch.setattr(owner, name, lambda self, path: None)
