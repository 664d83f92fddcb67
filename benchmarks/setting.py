"""Where the benchmarks run, and at what size."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from mhc_compile.backend import backend
from mhc_compile.tools.measure.comparison import describe

Size = TypeVar("Size")
PACKAGES = ("torch", "triton", "transformers", "hyper-connections", "liger-kernel")


@dataclass(frozen=True)
class Setting:
    device: torch.device
    toy: bool = False
    patience: float = 1.0  # a factor on the time and the rounds that each timing takes

    def size(self, real: Size, toy: Size) -> Size:
        return toy if self.toy else real

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float32

    @property
    def iterations(self) -> int:
        return self.size(20, 1)

    def compile(self, function: Any, mhc: bool = False, **options: Any) -> Any:
        """``torch.compile`` with static shapes. At toy size Inductor generates no kernels, which is quick."""
        lite = torch._inductor.list_mode_options("lite") if self.toy else {}
        if not mhc:
            return torch.compile(function, dynamic=False, options=lite or None)
        ours = "mhc" if "mhc" in torch.compiler.list_backends() else backend  # a checkout has no entry point
        options = {"iterations": self.iterations, **lite, **options}
        return torch.compile(function, backend=ours, dynamic=False, options=options)

    def machine(self) -> dict[str, Any]:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), None)
        return {
            "device": describe(self.device),
            "processor": f"{processor or platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
            "cores": os.cpu_count(),
            "toy": self.toy,
            "versions": {name: version for name in PACKAGES if (version := _version(name))},
        }


@contextlib.contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
