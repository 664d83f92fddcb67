"""Models that have mHC in their own code: spelled out, as in transformers, or through our layer."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from benchmarks import contestants, models, peers
from benchmarks.by_hand import Branches
from benchmarks.contestants import OURS, PLAIN, STUBS, Workload
from benchmarks.race import race, started
from benchmarks.records import Figure, Result
from benchmarks.setting import Setting, on_threads
from mhc_compile import HyperConnection, register_mixing
from mhc_compile.tools.measure.memory import measure_memory

INDUCTOR = "under Inductor"


class _Layers(nn.Module):
    def __init__(self, stack: models.Stack, setting: Setting) -> None:
        super().__init__()
        places = range(len(stack.branches) + 1)
        self.mixers: Any = nn.ModuleList(
            HyperConnection(stack.width, at, iterations=setting.iterations) for at in places
        )

    def forward(self, hidden: Tensor, branches: Branches) -> Tensor:
        streams, hidden, gates = self.mixers[0](self.mixers[0].widen(hidden))
        for mixer, branch in zip(self.mixers[1:], branches, strict=True):
            streams, hidden, gates = mixer(streams, branch(hidden), gates)
        return hidden


class _Whole(nn.Module):
    def __init__(self, stack: Any, wiring: Callable[[models.Stack, Setting], nn.Module], setting: Setting) -> None:
        super().__init__()
        self.branches, self.connections = stack.branches, wiring(stack, setting).to(setting.device)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.connections(hidden, self.branches)


def _wired(plain: Workload, wiring: Callable[[models.Stack, Setting], nn.Module]) -> Workload:
    return Workload(plain.setting, _Whole(plain.model, wiring, plain.setting), plain.args)


def spelled(setting: Setting) -> Result:
    """Inductor takes long over Sinkhorn's rounds, so the race has few sites. Memory is that of a long chain."""
    sites, many, tokens, width = setting.size(
        (8, 24, *((8192, 4096) if setting.on_gpu else (2048, 512))), (2, 3, 16, 16)
    )
    plain = contestants.connection(setting, sites, tokens, width)
    wired = _wired(plain, peers.Transformers)
    run = race(setting, {INDUCTOR: wired.plain, OURS: wired.ours, STUBS: plain.stubs}, 10, 9, with_memory=True)
    speed = run.total(INDUCTOR, less=STUBS) / run.total(OURS, less=STUBS)

    long = contestants.connection(setting, many, tokens, width)
    builds = {PLAIN: long.plain, "spelled": _wired(long, peers.Transformers).ours, "rewritten": long.ours}
    saved = {name: measure_memory(started(build()), setting.device).saved for name, build in builds.items()}
    unit = many * tokens * width * setting.dtype.itemsize
    figures = [
        Figure.of("Speed against plain Inductor", speed, "×", at_least=3),
        *run.peaks(STUBS),
        Figure(f"Saved at {many} sites", (saved["spelled"] - saved[PLAIN]) / unit, "C", at_most=1.5),
        Figure("The same for a chain of ours", (saved["rewritten"] - saved[PLAIN]) / unit, "C"),
    ]
    where = f"transformers' DeepSeek-V4 connections, {setting.dtype}, {tokens} tokens, C = {width}, {sites} sites"
    return Result(where, figures, rounds=len(speed))


def mixings(setting: Setting) -> Result:
    """The connection with static mixers, and with a registered mixing, against the default."""
    sites, tokens, width = setting.size((24, *((8192, 4096) if setting.on_gpu else (2048, 512))), (2, 16, 16))
    register_mixing("benchmarked", _in_logs)
    plain = contestants.connection(setting, sites, tokens, width)
    ways = {"static": functools.partial(plain.ours, static=True)}
    ways["registered"] = functools.partial(plain.ours, mixing="benchmarked")
    with on_threads(1):
        run = race(setting, {OURS: plain.ours, STUBS: plain.stubs, **ways}, 10, 9, with_memory=True)
    ours, static, registered = (run.total(name, less=STUBS) for name in (OURS, *ways))
    figures = [
        Figure.of("Speed with static=True", ours / static, "×", at_least=1.6),
        Figure.of("Time with ten rounds of Sinkhorn in the log domain", registered / ours, "×", at_most=1.15),
    ]
    where = f"The connection, {setting.dtype}, {tokens} tokens, C = {width}, {sites} sites, one CPU thread"
    return Result(where, [*figures, *run.peaks(STUBS)], rounds=len(ours))


def _in_logs(logits: Tensor) -> Tensor:
    for axis in (-1, -2) * 10:
        logits = logits.log_softmax(axis)
    return logits.exp()


def layer(setting: Setting) -> Result:
    sites, tokens, width = setting.size((8, *((8192, 4096) if setting.on_gpu else (2048, 512))), (2, 16, 16))
    plain = contestants.connection(setting, sites, tokens, width)
    wired = _wired(plain, _Layers)
    ways = {"eager": functools.partial(wired.step, wired.model, wired.model), INDUCTOR: wired.plain}
    run = race(setting, {OURS: plain.ours, STUBS: plain.stubs, **ways}, 10, 9, with_memory=True)
    ours = run.total(OURS, less=STUBS)
    figures = [Figure.of(f"Time against the backend, {way}", run.total(way, less=STUBS) / ours, "×") for way in ways]
    where = f"HyperConnection, {setting.dtype}, {tokens} tokens, C = {width}, {sites} sites"
    return Result(where, [*figures, *run.peaks(STUBS)], rounds=len(ours))
