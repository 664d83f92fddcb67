"""The overhead on one CPU thread, in the ways that people run models: autocast, checkpointing, conv nets and export."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks import models
from benchmarks.contestants import Build, Workload
from benchmarks.race import race
from benchmarks.records import Figure, Result, percent_over
from benchmarks.setting import Setting, on_threads
from mhc_compile.tools.measure.step import Step

PLAIN, OURS = "plain", "ours"


class _Checkpointed(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def _overhead(setting: Setting, where: str, most: float, plain: Build, ours: Build) -> Result:
    with on_threads(1):
        run = race(setting, {PLAIN: plain, OURS: ours}, 8, 9, with_memory=True)
    figures = [
        Figure.of("Time over the plain model", percent_over(run.total(OURS), run.total(PLAIN)), "%", at_most=most),
        Figure.of("The plain model", 1000 * run.total(PLAIN), " ms"),
        *run.peaks(),
    ]
    return Result(f"{where}, one thread", figures, rounds=len(run.times[OURS]))


def _of(workload: Workload, where: str, most: float, compiled: bool) -> Result:
    if compiled:
        return _overhead(workload.setting, f"{where}, compiled", most, workload.plain, workload.ours)
    plain = functools.partial(workload.step, workload.model, workload.model)
    return _overhead(workload.setting, f"{where}, eager", most, plain, workload.eager)


def llama(setting: Setting, most: float, compiled: bool = False, autocast: bool = True) -> Result:
    """Without autocast, its blocks are checkpointed."""
    layers, tokens, width = setting.size((3, 512, 768), (1, 8, 16))
    model = (nn.Sequential if autocast else _Checkpointed)(
        *(models.llama_blocks(1, width, tokens) for _ in range(layers))
    )
    workload = Workload(setting, model, (torch.randn(1, tokens, width, requires_grad=True),), autocast=autocast)
    how = "under bfloat16 autocast" if autocast else "with checkpointing"
    return _of(workload, f"{layers} Llama blocks {how}, C = {width}, {tokens} tokens", most, compiled)


def resnet(setting: Setting, most: float, depth: int, compiled: bool = False) -> Result:
    import torchvision

    batch, size = setting.size((8, 128), (2, 32))
    model = torchvision.models.get_model(f"resnet{depth}")
    model = nn.Sequential(*list(model.children())[:5]) if setting.toy else model
    workload = Workload(setting, model, (torch.randn(batch, 3, size, size),))
    return _of(workload, f"ResNet-{depth}, {batch} images of {size} pixels", most, compiled)


def _gpt2_blocks(setting: Setting, tokens: int) -> tuple[Workload, str]:
    layers, width = setting.size((3, 768), (1, 16))
    blocks: Any = models.gpt(layers, width, tokens).blocks
    workload = Workload(setting, nn.Sequential(*blocks).eval(), (torch.randn(1, tokens, width),), trains=False)
    return workload, f"{layers} GPT-2 blocks, {tokens} token{'s' * (tokens > 1)}"


def one_token(setting: Setting) -> Result:
    return _of(*_gpt2_blocks(setting, 1), 12, compiled=False)


def onnx(setting: Setting) -> Result:
    """Its memory is not torch's, so the peaks are 0."""
    import onnxruntime

    workload, where = _gpt2_blocks(setting, setting.size(128, 4))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    def exported(model: nn.Module) -> Step:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            torch.onnx.export(model, workload.args, path, input_names=["x"], external_data=False, verbose=False)
            session = onnxruntime.InferenceSession(path, options)
        return workload.step(model, lambda x: session.run(None, {"x": x.numpy()}))

    builds = (lambda: exported(workload.model)), (lambda: exported(workload.prepared()))
    return _overhead(setting, f"{where}, on onnxruntime", 15, *builds)


ROWS: dict[str, Callable[[Setting], Result]] = {
    "llama": functools.partial(llama, most=6, compiled=True),
    "llama-eager": functools.partial(llama, most=10),
    "llama-checkpointed": functools.partial(llama, most=8, autocast=False),
    "resnet18": functools.partial(resnet, most=12, depth=18, compiled=True),
    "resnet50-eager": functools.partial(resnet, most=22, depth=50),
    "one-token": one_token,
    "onnx": onnx,
}
