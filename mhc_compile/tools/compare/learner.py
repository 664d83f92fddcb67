"""One variant in training: its model, its optimizer and its record."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.api import prepare
from mhc_compile.backend import backend
from mhc_compile.compat.tensors import tree_leaves
from mhc_compile.errors import MHCError
from mhc_compile.model.mixers import named_parameters
from mhc_compile.optim.averages import copied_on_purpose
from mhc_compile.options import Options
from mhc_compile.tools.compare import batches
from mhc_compile.tools.compare.records import Run
from mhc_compile.tools.compare.settings import Settings, Variant, blame, require
from mhc_compile.tools.diagnosis import Diagnosis, diagnose
from mhc_compile.tools.measure import copies

BLOWN_UP = 10  # a run that ends at this many times its first loss has diverged, though the loss is finite


class _Called(Exception):
    """Ends a loss at its call of the model."""


class Learner:
    def __init__(self, variant: Variant, seed: int, length: int, settings: Settings) -> None:
        self.variant, self.settings = variant, settings
        self.model = _build(variant, seed, settings)
        self.device = next(self.model.parameters()).device
        with blame("The validation data failed"):
            example = next(batches.one_pass("validation", settings.validation, seed))
        with blame("loss(model, batch) failed on the first validation batch"):
            self._example_call = self._watch_call(example)
        if variant.mixed:
            with copied_on_purpose():
                self._example_call(prepare, **variant.options)
            for name, parameter in named_parameters(self.model):
                if variant.mixer_scale is not None and name.endswith("_scale"):
                    nn.init.constant_(parameter, variant.mixer_scale)
            if variant.after_attach is not None:
                with blame("after_attach(model) failed"), torch.no_grad():
                    variant.after_attach(self.model)
        self.forward: Any = self.model
        if settings.compile:
            options = dict(variant.options if variant.mixed else Options.parse(variant.options).inductor)
            compiler: Any = backend if variant.mixed else "inductor"
            self.forward = torch.compile(self.model, backend=compiler, options=options or None)
            self._check_compiled(example)
        self.trained = [item for item in self.model.parameters() if item.requires_grad]
        self.optimizer = self._make_optimizer()
        self.peaks = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.run = Run(variant.name, seed, length, sum(item.numel() for item in self.model.parameters()))
        self.times: list[float] = []
        self.diagnosis: Diagnosis | None = None

    def _watch_call(self, batch: Any) -> Callable[..., Any]:
        """See how the loss calls the model. The result hands that call to ``prepare`` or ``diagnose``.

        Given the loss itself, they would take an add in it, such as ``x + model(x)``, for a site.
        """
        calls, kind = [], self.device.type

        def note(_: nn.Module, args: Any, kwargs: Any) -> None:
            calls.append((args, dict(kwargs), torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)))

        self.model.eval()
        with self.model.register_forward_pre_hook(note, with_kwargs=True, prepend=True), torch.no_grad():
            self.loss(self.model, batch)
        if not calls:
            raise MHCError(
                "loss(model, batch) never calls model(...) itself, and mHC is attached to that call. In place of "
                "model.forward, another method or a part of the model, build a module whose forward does that work."
            )
        args, kwargs, dtype, enabled = calls[0]
        return torch.autocast(kind, dtype, enabled)(lambda tool, **options: tool(self.model, args, kwargs, **options))

    def _check_compiled(self, batch: Any) -> None:
        """A compiled model hands out the methods of the original, and ``self(...)`` in those is not compiled."""

        def stop(*_: Any) -> None:
            raise _Called

        with contextlib.suppress(_Called), self.forward.register_forward_pre_hook(stop), torch.no_grad():
            self.loss(self.forward, batch)
            raise MHCError("With compile=True, the loss must call model(...) itself, not through another method.")

    def _make_optimizer(self) -> torch.optim.Optimizer:
        with blame("optimizer(parameters) failed"):
            optimizer = self.settings.optimizer(list(self.trained))
        require("optimizer(parameters)", optimizer, isinstance(optimizer, torch.optim.Optimizer), "an optimizer")
        groups = list(optimizer.param_groups)
        if {id(item) for group in groups for item in group["params"]} != set(map(id, self.trained)):
            raise MHCError("optimizer(parameters) must return a new optimizer of just the parameters that it is given.")
        if self.variant.learning_rate is not None:
            highest = max(float(group["lr"]) for group in groups)
            for group in groups:
                group["lr"] = self.variant.learning_rate * (float(group["lr"]) / highest if highest else 1.0)
        if self.variant.mixer_learning_rate is not None:
            mixers = {id(item) for _, item in named_parameters(self.model)}
            for group in groups:
                if own := [item for item in group["params"] if id(item) in mixers]:
                    group["params"] = [item for item in group["params"] if id(item) not in mixers]
                    optimizer.add_param_group(group | {"params": own, "lr": self.variant.mixer_learning_rate})
        return optimizer

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return _scalar(self.settings.loss(model, batches.private(batch, self.device)))

    def step(self, batch: Any) -> float:
        """Train on one batch, and return its loss."""
        run, step = self.run, len(self.times)
        batches.seed_all(run.seed, "step", step)
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * self.settings.schedule(step, run.length)
        own, value = batches.private(batch, self.device), math.nan
        with self._unless_overflowed(batch):
            start = time.perf_counter()
            loss = _scalar(self.settings.loss(self.forward, own))
            loss.backward()
            if self.settings.clip is not None:
                nn.utils.clip_grad_norm_(self.trained, self.settings.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
            value = loss.item()  # waits for an accelerator
            self.times.append(time.perf_counter() - start)
        if not math.isfinite(value):
            run.diverged = step + 1
        return value

    def evaluate(self) -> None:
        run, step, losses = self.run, len(self.times), []
        self.model.eval()
        with torch.no_grad():
            for index, batch in enumerate(batches.one_pass("validation", self.settings.validation, 0)):
                batches.seed_all(0, "evaluation", index)
                losses.append(math.nan)
                with self._unless_overflowed(batch):
                    losses[-1] = self.loss(self.model, batch).item()
        self.model.train()
        loss = sum(losses) / len(losses)
        if not math.isfinite(loss) or (step == run.length and loss > BLOWN_UP * abs(run.losses[0])):
            run.diverged = step
            return
        run.steps.append(step)
        run.losses.append(loss)
        run.step_seconds = statistics.median(self.times or [0.0])
        run.seconds = [done * run.step_seconds for done in run.steps]
        if self.variant.mixed:
            self.diagnosis = diagnosis = self._example_call(diagnose)
            run.figures.append(diagnosis.scalars(prefix="", sites=False))
            run.depth = _by_depth(diagnosis)

    @contextlib.contextmanager
    def _unless_overflowed(self, batch: Any) -> Iterator[None]:
        """Some losses raise on a NaN, as ``binary_cross_entropy`` does. That is divergence, and no error."""
        try:
            yield
        except (RuntimeError, ValueError, AssertionError):
            outputs: list[Any] = []
            hook = self.model.register_forward_hook(lambda _, __, output: outputs.extend(tree_leaves(output)))
            with hook, contextlib.suppress(RuntimeError, ValueError, AssertionError):
                self.loss(self.model, batch)
            if not any(item.isnan().any() for item in (*outputs, *self.trained) if isinstance(item, Tensor)):
                raise

    def state_dict(self) -> dict[str, Any]:
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        return state | {"run": asdict(self.run), "times": self.times}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.run, self.times = Run(**state["run"]), state["times"]
        self.model.train()


def _build(variant: Variant, seed: int, settings: Settings) -> nn.Module:
    """A copy, since ``build`` may return the same model each time, or share a part of it."""
    batches.seed_all(seed)
    with blame("build() failed"):
        built = variant.build()
    require("What build() returns", type(built).__name__, isinstance(built, nn.Module), "an nn.Module")
    if next(named_parameters(built), None) is not None:
        raise MHCError("build() must return a plain model, but this one has mixers. mhc_compile.remove takes them off.")
    if not any(item.requires_grad for item in built.parameters()):
        raise MHCError("build() returns a model with no parameter to train. Unfreeze some with requires_grad_().")
    if any(item.is_meta for item in built.parameters()):
        raise MHCError("build() returns a model on the meta device, which has no weights. Build it on a real one.")
    return copies.plain_copy(built).to(settings.device)


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise MHCError(f"loss(model, batch) must return a scalar tensor, not {found}.")
    return loss


def _by_depth(diagnosis: Diagnosis) -> dict[str, list[float]]:
    chain = max(diagnosis.chains, key=lambda chain: len(chain.sites))
    sites = range(len(chain.sites))
    return {
        "forward_gain": [chain.spans[0, site].forward_gain for site in sites],
        "backward_gain": [chain.spans[site, sites[-1]].backward_gain for site in sites],
        "contrast": [chain.spans[0, site].contrast for site in sites],
        "spread": [site.spread for site in chain.sites],
    }
