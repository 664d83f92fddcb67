import os

from tests.distributed.conftest import on_two_ranks, workers

__all__ = ["on_two_ranks", "workers"]

os.environ["DS_ACCELERATOR"] = "cpu"
