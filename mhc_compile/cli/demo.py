"""``mhc-compile demo``."""

import statistics
from collections.abc import Callable
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn import functional

from mhc_compile.backend import backend
from mhc_compile.lab.gpt import GPT
from mhc_compile.lab.text import batch, python_text
from mhc_compile.model.mixers import named_parameters
from mhc_compile.tools.measure import benchmark
from mhc_compile.tools.report import explain

LAYERS, WIDTH, BATCH, CONTEXT = 3, 256, 8, 128
LEARNING_RATE = 2e-3
SMOOTHING = 20  # steps that the loss shown is a mean over


def demo(steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 250) -> None:
    """Rewrite a small GPT, train it on real text and benchmark it. It downloads nothing."""
    console, device = Console(), "cuda" if torch.cuda.is_available() else "cpu"
    text, generator = python_text(), torch.manual_seed(0)
    model = GPT(LAYERS, WIDTH, context=CONTEXT).to(device)

    def next_batch() -> list[Tensor]:
        return [part.to(device) for part in batch(text, BATCH, CONTEXT, generator)]

    console.rule("1. An ordinary GPT, and what the backend rewrites in it")
    with console.status("Tracing the model"):
        report = explain(model, next_batch()[0])
    console.print(report)

    console.rule('2. torch.compile(model, backend="mhc"), trained on Python\'s own source')
    losses = _train(model, next_batch, steps, console)
    weights = [parameter for name, parameter in named_parameters(model) if name.endswith("weight")]
    console.print(
        f"The loss went from {losses[0]:.2f} to {statistics.fmean(losses[-SMOOTHING:]):.2f} nats per byte. "
        f"{sum(bool(weight.any()) for weight in weights)} of {len(weights)} mixers' weights moved from zero.",
        highlight=False,
    )

    console.rule("3. What mHC costs")
    with console.status("Compiling and timing four variants"):
        result = benchmark(model, next_batch()[0])
    console.print(result)


def _train(model: nn.Module, next_batch: Callable[[], list[Tensor]], steps: int, console: Console) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.05, total_iters=20)
    compiled = torch.compile(model, backend=backend)  # the mixers join the optimizer at the first call

    def step() -> float:
        inputs, following = next_batch()
        loss = functional.cross_entropy(compiled(inputs).flatten(0, 1), following.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.item()

    with console.status("Compiling, which takes about a minute the first time"):
        losses = [step()]
    with Progress(console=console) as progress:
        task = progress.add_task("training")
        for _ in progress.track(range(1, steps), task_id=task):
            losses.append(step())
            progress.update(task, description=f"loss {statistics.fmean(losses[-SMOOTHING:]):.2f}")
    return losses
