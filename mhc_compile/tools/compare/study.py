"""``compare``: which runs are made, and in what order."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn

from mhc_compile.compat import isolation
from mhc_compile.errors import MHCError
from mhc_compile.tools.compare import batches, folder
from mhc_compile.tools.compare.learner import Learner
from mhc_compile.tools.compare.records import Run
from mhc_compile.tools.compare.rehearsal import rehearse
from mhc_compile.tools.compare.result import Comparison, as_json
from mhc_compile.tools.compare.settings import Settings, Variant, adamw, cosine, make_seeds, make_variants, require
from mhc_compile.tools.measure.comparison import same_randomness

SAVE_SECONDS = 30.0  # between saves of the weights
SAVE_SHARE = 0.05  # of the time, at most, where a model is so large that saving is slow


def compare(
    build: Callable[[], nn.Module],
    loss: Callable[[Any, Any], Tensor],
    training: Any,
    validation: Any,
    *,
    steps: int = 1000,
    seeds: int | Sequence[int] = 3,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] = adamw,
    learning_rate: float | None = None,
    mixer_learning_rate: float | None = None,
    mixer_scale: float | None = None,
    after_attach: Callable[[nn.Module], object] | None = None,
    schedule: Callable[[int, int], float] = cosine,
    clip: float | None = 1.0,
    evaluations: int = 10,
    equal_time: bool = True,
    device: torch.device | str | None = None,
    compile: bool = False,
    out: str | os.PathLike[str] | None = None,
    about: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Train the model of ``build()`` with mHC and without, from the same weights and on the same batches.

    ``loss(model, batch)`` returns a scalar, and the data are lists or loaders of batches. ``variants`` gives each
    name the options, ``build``, rates or ``after_attach(model)`` that set it apart. That is called once the mixers
    are attached, and before the optimizer is built. With ``out``, results are written to that folder as they
    come, and the same call resumes from it. The result prints as tables and a verdict.
    """
    shared = {"build": build, "learning_rate": learning_rate, **options}
    shared |= {"mixer_learning_rate": mixer_learning_rate, "mixer_scale": mixer_scale, "after_attach": after_attach}
    settings = Settings(
        loss=loss,
        training=training,
        validation=validation,
        variants=make_variants(variants, shared),
        steps=steps,
        seeds=make_seeds(seeds),
        optimizer=optimizer,
        schedule=schedule,
        clip=clip,
        evaluations=evaluations,
        equal_time=equal_time,
        device=device,
        compile=compile,
    )
    require("out", out, out is None or isinstance(out, str | os.PathLike), "the path of a folder")
    require("about", about, about is None or isinstance(about, Mapping), "a dict")
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not progress)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    where = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    with (
        same_randomness(where),
        isolation.scratch_graphs(),
        torch.inference_mode(False),
        torch.enable_grad(),
        Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not progress) as bars,
    ):
        checking = bars.add_task("Trying a step of each variant", total=None)
        result = Comparison(as_json({**(about or {}), **settings.describe()}), rehearse(settings, out is not None))
        bars.remove_task(checking)
        _Study(settings, result, None if out is None else Path(out).expanduser(), bars).complete()
    return result


class _Study:
    def __init__(self, settings: Settings, result: Comparison, out: Path | None, bars: Progress) -> None:
        self.settings, self.result, self.out, self.bars = settings, result, out, bars
        self.say = bars.console.print

    def complete(self) -> None:
        if self.out and (note := folder.take_over(self.out, self.result)):
            self.say(note)
        try:
            for seed in self.bars.track(self.settings.seeds, description="Seeds"):
                self._complete_seed(seed)
        except KeyboardInterrupt:
            self.say(f"Stopped. Run the same again to resume from {self.out}." if self.out else "Stopped.")
            raise
        self.result.finished = True
        if self.out:
            folder.write_results(self.out, self.result)
            (self.out / folder.STATE).unlink(missing_ok=True)
            try:
                self.result.plot(self.out / folder.LOSSES)
                self.result.plot_gains(self.out / folder.GAINS)
            except MHCError as error:
                self.say(f"No plots were drawn. {error}")
            self.say(f"The results are in {self.out}.")

    def _complete_seed(self, seed: int) -> None:
        """Every variant, then the plain model alone: for as long as each other variant took, and twice its steps."""
        settings, result = self.settings, self.result
        if not any(run.seed == seed for run in result.runs):
            self._keep(result.runs, self._train_variants(seed))
        lengths = {run.plain_length for run in result.runs if run.seed == seed and run.plain_length}
        done = {settings.steps, *(run.length for run in result.reruns if run.seed == seed)}
        for length in sorted({*lengths, 2 * settings.steps} - done) if lengths else ():
            self._keep(result.reruns, [learner.run for learner in self._train(settings.variants[:1], seed, length)])

    def _train_variants(self, seed: int) -> list[Run]:
        plain, *others = learners = self._train(self.settings.variants, seed, self.settings.steps)
        for learner in others:
            run, variant = learner.run, learner.variant
            if self.settings.equal_time and run.diverged is None and plain.run.diverged is None:
                same_model = not variant.mixed and variant.build is plain.variant.build
                same_work = same_model and variant.options == plain.variant.options
                ratio = 1 if same_work else run.step_seconds / plain.run.step_seconds
                run.plain_length = max(1, round(ratio * run.length))
            if self.out and learner.diagnosis and seed == self.settings.seeds[0]:
                with contextlib.suppress(MHCError):  # the lack of matplotlib is reported once, at the end
                    learner.diagnosis.plot(self.out / folder.MIXING.format(variant.name))
        return [learner.run for learner in learners]

    def _keep(self, kept: list[Run], runs: list[Run]) -> None:
        kept += runs
        self.result.training = []
        if self.out:
            folder.write_results(self.out, self.result)

    def _train(self, variants: Sequence[Variant], seed: int, length: int) -> list[Learner]:
        """The variants take each batch in turn, and a different one goes first each time.

        Whatever else loads the machine then slows them all alike.
        """
        settings, title = self.settings, f"Seed {seed}" if len(variants) > 1 else f"Seed {seed}, {length} steps"
        learners = [Learner(variant, seed, length, settings) for variant in variants]
        start = self._resume(learners, seed, length)
        self.result.training = [learner.run for learner in learners]
        marks = {math.ceil(length * part / settings.evaluations) for part in range(settings.evaluations + 1)}
        bar, due = self.bars.add_task(title, total=length, completed=start), time.monotonic() + SAVE_SECONDS
        stream = itertools.islice(batches.endless(settings.training, seed), start, None)
        for step in range(start + 1 if start else 0, length + 1):
            if step:
                batch, first = next(stream), step % len(learners)
                for learner in learners[first:] + learners[:first]:
                    if not learner.run.ended:
                        learner.step(batch)
            if step in marks:
                for learner in learners:
                    if not learner.run.ended:
                        learner.evaluate()
                self.say(f"{title}, step {step}: {', '.join(map(_latest, self.result.training))}")
            if all(learner.run.ended for learner in learners):
                break
            if self.out and step and (step in marks or time.monotonic() > due):
                due = self._save(self.out, learners, (seed, length), step)
            self.bars.update(bar, completed=step)
        self.bars.remove_task(bar)
        return learners

    def _save(self, out: Path, learners: list[Learner], key: tuple[int, int], step: int) -> float:
        """Return when the next save is due."""
        start = time.monotonic()
        folder.write_results(out, self.result)  # first, since weights without their results belong to no comparison
        folder.write_state(out, {"key": key, "step": step, "learners": [item.state_dict() for item in learners]})
        return start + max(SAVE_SECONDS, (time.monotonic() - start) / SAVE_SHARE)

    def _resume(self, learners: list[Learner], seed: int, length: int) -> int:
        """Return the steps that are already done."""
        state = folder.read_state(self.out) if self.out else None
        if state is None or state["key"] != (seed, length):
            return 0
        saved = {own["run"]["variant"]: own for own in state["learners"]}
        for learner in learners:
            learner.load_state_dict(saved[learner.run.variant])
        return int(state["step"])


def _latest(run: Run) -> str:
    return f"{run.variant} diverged" if run.diverged is not None else f"{run.variant} {run.losses[-1]:.4g}"
