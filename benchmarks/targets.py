"""The figures that the project has targets for. All are at n = 4, with default options."""

import functools
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import contestants, models
from benchmarks.comparisons import FLOOR, start_inductor
from benchmarks.contestants import OURS, PLAIN, STUBS, Build, Workload
from benchmarks.peers import BY_HAND, LIGER
from benchmarks.race import COPY, compile_in, copy_bytes, copying, race
from benchmarks.records import Figure, Result, percent_over
from benchmarks.setting import Setting, on_threads
from mhc_compile import kernels
from mhc_compile.definition import Rule
from mhc_compile.kernels.variants import Sample, Variant
from mhc_compile.tools.measure.memory import measure_memory
from mhc_compile.tools.measure.step import Step
from mhc_compile.tools.measure.timing import time_step

SITES = 24
TRITON_TRAFFIC = 14 + 22  # values per token, site and channel, forward and backward; replays earn no credit


def _against(workload: Workload, *peers: str) -> dict[str, Build]:
    builds = {name: functools.partial(workload.peer, name) for name in peers}
    return {OURS: workload.ours, STUBS: workload.stubs, **builds}


def cpu_connection(setting: Setting, threads: int, wide: bool = False) -> Result:
    sites, tokens, width = setting.size((8, 256, 7168) if wide else (SITES, 2048, 512), (2, 16, 16))
    with on_threads(threads):
        run = race(
            setting, _against(contestants.connection(setting, sites, tokens, width), BY_HAND), 15, 9, with_memory=True
        )
    ours, theirs = run.total(OURS, less=STUBS), run.total(BY_HAND, less=STUBS)
    figures = [
        Figure.of(
            "Connection, speed against Inductor's best",
            theirs / ours,
            "×",
            at_least=(4 if wide else 4.5) if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2.8,
        ),
        Figure.of("Ours, per site", 1000 * ours / sites, " ms"),
        Figure.of("Inductor's best, per site", 1000 * theirs / sites, " ms"),
        *run.peaks(STUBS),
    ]
    where = f"float32, {tokens} tokens, C = {width}, {sites} sites, {threads} thread{'s' * (threads > 1)}"
    return Result(where, figures, rounds=len(ours))


def cpu_floor(setting: Setting) -> Result:
    """One site's two kernels with nothing around them, and no writes to redo."""
    sizes = setting.size([(2048, 512, 1.1), (256, 7168, 1.3)], [(16, 16, 1.1)])
    builds: dict[str, Build] = {str(width): functools.partial(_kernels, tokens, width) for tokens, width, _ in sizes}
    with on_threads(2):
        run = race(setting, builds | {COPY: lambda: copying(setting)}, 5, 30)
    rate, figures = copy_bytes(setting) / run.total(COPY), []
    for tokens, width, most in sizes:
        ratio = run.total(str(width)) / (FLOOR * tokens * width * 4 / rate)
        figures.append(Figure.of(f"Time over the floor, C = {width}, {tokens} tokens", ratio, "×", at_most=most))
    return Result("The C++ kernels alone, float32, two threads", figures, rounds=len(rate))


def _kernels(tokens: int, width: int) -> Step:
    cpu, float32, path = torch.device("cpu"), torch.float32, kernels.load("cpp")
    sample = Sample.of(Variant(Rule(), width, cpu, float32, branch_dtype=float32, blends=(False,))).to(cpu, tokens)
    kept = [sample.forward(path)]  # as in a chain, earlier streams are alive, and pass their memory on

    def both() -> None:
        kept[:] = [sample.forward(path)]
        sample.backward(path, kept[0][3])

    return Step(nn.Module(), both, (), trains=False)


def _overhead(
    workload: Workload, where: str, most: float | None, seconds: float, rounds: int, **options: Any
) -> Result:
    builds = {PLAIN: workload.plain, OURS: lambda: workload.ours(**options)}
    run = race(workload.setting, builds, seconds, rounds, with_memory=True)
    figures = [
        Figure.of("Time over the plain model", percent_over(run.total(OURS), run.total(PLAIN)), "%", at_most=most),
        Figure.of("The plain model under Inductor", 1000 * run.total(PLAIN), " ms"),
        *run.peaks(),
    ]
    return Result(where, figures, rounds=len(run.times[OURS]))


def cpu_step(setting: Setting) -> Result:
    layers, tokens, width = setting.size((6, 1024, 768), (1, 16, 16))
    where = f"GPT step, C = {width}, {tokens} tokens, {layers} layers"
    return _overhead(contestants.gpt(setting, layers, (1, tokens), width), where, 6.7, 60, 13)


def cpu_blended_step(setting: Setting) -> Result:
    layers, tokens, width = setting.size((6, 1024, 768), (2, 16, 16))
    ordinary = contestants.gpt(setting, layers, (1, tokens), width)
    blended = Workload(setting, models.BlendedGPT(layers, width, tokens), ordinary.args)
    builds = {PLAIN: ordinary.plain, OURS: ordinary.ours, "blended": blended.plain, "blended, ours": blended.ours}
    run = race(setting, builds, 120, 21, with_memory=True)
    usual, own = (
        percent_over(run.total(ours), run.total(plain)) for plain, ours in ((PLAIN, OURS), ("blended", "blended, ours"))
    )
    figures = [
        Figure(
            "Overhead against the ordinary GPT's", statistics.median(own) / statistics.median(usual), "×", at_most=1.5
        ),
        Figure.of("Time over the plain model, with blends", own, "%"),
        Figure.of("Time over the plain model, without", usual, "%"),
        *run.peaks(PLAIN, OURS),
    ]
    return Result(f"GPT step with blends, C = {width}, {tokens} tokens, {layers} layers", figures, rounds=len(own))


def cpu_decode(setting: Setting) -> Result:
    context = setting.size(128, 4)
    where = f"GPT-2 decoding one token after {context}"
    return _overhead(contestants.gpt2_decoding(setting, context), where, 8, 15, 50)


def cpu_host(setting: Setting) -> Result:
    """A model so small that Python is all its time."""
    layers = setting.size(12, 1)
    workload = contestants.gpt(setting, layers, (1, 4), 16)
    builds: dict[str, Build] = {PLAIN: workload.plain, OURS: workload.ours}
    builds |= {f"{name}, by block": functools.partial(workload.block_by_block, name == OURS) for name in (PLAIN, OURS)}
    run = race(setting, builds, 5, 200, with_memory=True)
    figures = [
        Figure.of(
            f"Step against the plain model{way}", run.total(OURS + way) / run.total(PLAIN + way), "×", at_most=most
        )
        for way, most in (("", 1.7), (", by block", 2))
    ]
    figures += [Figure.of("The plain model under Inductor", 1000 * run.total(PLAIN), " ms"), *run.peaks()]
    return Result(f"GPT step, C = 16, 4 tokens, {layers} layers", figures, rounds=len(run.times[OURS]))


def cpu_variants(setting: Setting) -> Result:
    """Under autocast, since 16-bit streams are meant for it."""
    sites, tokens, width = setting.size((SITES, 2048, 512), (2, 16, 16))
    workload = contestants.connection(setting, sites, tokens, width, autocast=True)
    variants = {"single_pass=True": {"single_pass": True}, "bfloat16 streams": {"stream_dtype": torch.bfloat16}}
    builds = {name: functools.partial(workload.ours, **options) for name, options in variants.items()}
    run = race(setting, _against(workload) | builds, 15, 9, with_memory=True)
    ours = run.total(OURS, less=STUBS)
    figures = [Figure.of(f"Time with {name}", run.total(name, less=STUBS) / ours, "×", at_most=1) for name in variants]
    where = f"Connection under autocast, {tokens} tokens, C = {width}, {sites} sites"
    return Result(where, [*figures, *run.peaks(STUBS)], rounds=len(ours))


def cpu_scaling(setting: Setting) -> Result:
    sites, tokens, width = setting.size((12, 2048, 512), (2, 16, 16))
    factor = setting.size(10, 2)
    sizes = {"base": (sites, tokens), "tokens": (sites, factor * tokens), "sites": (factor * sites, tokens)}
    builds: dict[str, Build] = {}
    for name, size in sizes.items():
        workload = contestants.connection(setting, *size, width)
        builds |= {name: workload.ours, name + STUBS: workload.stubs}
    run = race(setting, builds, 20, 7)
    each = {name: run.total(name, less=name + STUBS) / (size[0] * size[1]) for name, size in sizes.items()}
    figures = [
        Figure.of(f"Time per token and site, at {factor}× the {name}", each[name] / each["base"], "×", at_most=1.2)
        for name in ("tokens", "sites")
    ]
    return Result(f"Connection, from {tokens} tokens and {sites} sites, C = {width}", figures, rounds=len(each["base"]))


def _memory_model(setting: Setting) -> tuple[Workload, str, int]:
    """A GPT, its description, and the bytes of 1C for every token and site."""
    sites, tokens, width = setting.size((SITES, 1024, 512), (4, 16, 16))
    workload = contestants.gpt(setting, sites // 2, (4, tokens // 4), width)
    return (
        workload,
        f"GPT, {sites} sites, {tokens} tokens, C = {width}",
        sites * tokens * width * setting.dtype.itemsize,
    )


def _beyond_plain(setting: Setting, builds: Mapping[str, Build], unit: int) -> dict[str, tuple[float, float]]:
    """Saved and peak memory, in C per token and site."""
    used = {}
    for name, build in builds.items():
        time_step(step := build())
        used[name] = measure_memory(step, setting.device)
    plain = used.pop(PLAIN)
    return {name: ((item.saved - plain.saved) / unit, (item.peak - plain.peak) / unit) for name, item in used.items()}


def _memory_figures(saved: float, peak: float, most: float | None, suffix: str = "") -> list[Figure]:
    return [
        Figure(f"Saved beyond the plain model{suffix}", saved, "C", at_most=most),
        Figure(f"Peak beyond the plain model{suffix}", peak, "C"),
    ]


def memory(setting: Setting) -> Result:
    workload, where, unit = _memory_model(setting)
    builds = {PLAIN: workload.plain, OURS: workload.ours, "all": lambda: workload.ours(recompute=False)}
    extra = _beyond_plain(setting, builds, unit)
    figures = [*_memory_figures(*extra[OURS], 1.5), *_memory_figures(*extra["all"], None, ", recompute=False")]
    return Result(where, figures)


def memory_blocks(setting: Setting) -> Result:
    workload, where, unit = _memory_model(setting)
    builds = {name: functools.partial(workload.block_by_block, name == OURS) for name in (PLAIN, OURS)}
    return Result(f"{where}, block by block", _memory_figures(*_beyond_plain(setting, builds, unit)[OURS], 3.2))


def compile_time(setting: Setting, most: float, **options: Any) -> Result:
    """The order plain, ours, ours, plain cancels a steady drift, and whatever else the first compile leaves warm."""
    sites, width = setting.size((SITES, 256), (2, 16))
    workload = contestants.gpt(setting, sites // 2, setting.size((2, 128), (2, 8)), width)
    builds = {PLAIN: workload.plain, OURS: functools.partial(workload.ours, **options)}
    seconds = {PLAIN: list[float](), OURS: list[float]()}
    start_inductor(setting)
    with tempfile.TemporaryDirectory() as folder:
        for name, cache in ((PLAIN, "a"), (OURS, "b"), (OURS, "c"), (PLAIN, "d"), (PLAIN, "a"), (OURS, "b")):
            torch.compiler.reset()
            seconds[name].append(compile_in(Path(folder, cache), builds[name])[1])
    cold = {name: statistics.fmean(times[:2]) for name, times in seconds.items()}
    figures = [Figure("Cold compile against the plain model", cold[OURS] / cold[PLAIN], "×", at_most=most)]
    for name, times in seconds.items():
        figures += [Figure(f"Cold: {name}", cold[name], " s"), Figure(f"Warm: {name}", times[2], " s")]
    return Result(f"GPT, {sites} sites, C = {width}" + (f", {options}" if options else ""), figures)


def gpu_gpt2(setting: Setting, **options: Any) -> Result:
    """The step whose overhead ``computed-gpt2`` predicts."""
    workload, where, _ = contestants.gpt2(setting)
    return _overhead(workload, where + (f", {options}" if options else ""), None, 3, 9, **options)


def gpu_connection(setting: Setting) -> Result:
    sites, tokens, width = setting.size((SITES, 8192, 4096), (2, 16, 16))
    builds = _against(contestants.connection(setting, sites, tokens, width), BY_HAND, LIGER)
    run = race(setting, builds | {COPY: lambda: copying(setting)}, 3, 9, optional=[LIGER])
    ours = run.total(OURS, less=STUBS)
    figures = [
        Figure.of(f"Connection, speed against {title}", run.total(name, less=STUBS) / ours, "×", at_least=2.5)
        for name, title in ((LIGER, LIGER), (BY_HAND, "Inductor's best"))
        if name in run.times
    ]
    rate = TRITON_TRAFFIC * sites * tokens * width * setting.dtype.itemsize / ours
    share = 100 * rate / (copy_bytes(setting) / run.total(COPY))
    figures += [
        Figure.of("Share of copy bandwidth", share, "%", at_least=80),
        Figure.of("Ours, per site", 1000 * ours / sites, " ms"),
    ]
    where = f"{setting.dtype}, {tokens} tokens, C = {width}, {sites} sites"
    return Result(where, figures, rounds=len(ours), notes=run.notes)


def gpu_llama(setting: Setting, width: int, most: float, **options: Any) -> Result:
    layers, shape, width = setting.size((12, (2, 4096), width), (1, (2, 8), width // 128))
    where = f"{layers} Llama blocks, bfloat16, {shape[0] * shape[1]} tokens, C = {width}"
    return _overhead(
        contestants.llama(setting, layers, shape, width),
        where + (f", {options}" if options else ""),
        most,
        5,
        9,
        **options,
    )
