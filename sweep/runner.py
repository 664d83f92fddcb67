"""Runs each model in a forked child, which shares the imports and has limits of its own on time and memory."""

import gc
import multiprocessing
import resource
import signal
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch._inductor.config
import transformers

from sweep.models import Unbuildable, build_case
from sweep.results import Result, Settings, Verdict

COMPILE_PATIENCE = 10  # a compiled model gets this many timeouts


def sweep(names: list[str], settings: Settings, jobs: int) -> Iterator[Result]:
    """The models' results, as they finish."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    examine("llama", replace(settings, compiled=frozenset()))  # so that lazy imports and kernel builds happen once

    context, waiting, running = multiprocessing.get_context("fork"), names[::-1], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            name, (reader, writer) = waiting.pop(), context.Pipe(duplex=False)
            gc.freeze()
            child = context.Process(target=_child, args=(name, settings, writer))
            child.start()
            writer.close()
            running[reader] = child, time.monotonic(), Result(name, Verdict.LEFT_OUT)
        for reader in wait(running):
            child, start, result = running.pop(reader)
            try:
                running[reader] = child, start, reader.recv()
            except EOFError:
                reader.close()
                child.join()
                if child.exitcode:
                    cause = "timed out" if child.exitcode == -signal.SIGALRM else f"exit code {child.exitcode}"
                    result.add(Verdict.CRASHED if result.built else Verdict.LEFT_OUT, cause)
                yield replace(result, seconds=round(time.monotonic() - start, 2))


def examine(name: str, settings: Settings, on_built: Callable[[Result], None] = lambda _: None) -> Result:
    result = Result(name)
    try:
        case = build_case(name)
    except Unbuildable as error:
        for setback in error.setbacks:
            result.add(Verdict.LEFT_OUT, setback)
        result.tracebacks.append("".join(traceback.format_exception(error.__cause__)))
        return result
    result.built = {
        "class": type(case.model).__name__,
        "parameters": sum(parameter.numel() for parameter in case.model.parameters()),
        "inputs": list(case.inputs),
        "recipe": case.recipe,
        "setbacks": case.setbacks,
        "idle": case.idle,
    }
    on_built(result)
    if settings.plain:
        result.verdict = Verdict.RUNS
    else:
        from sweep.checks import judge  # the plain models do without mhc_compile

        judge(case, partial(build_case, name), result, settings)
    return result


def _child(name: str, settings: Settings, pipe: Connection) -> None:
    """Reports once the model is built and again at the end, so that the parent knows whom to blame for a death."""
    signal.alarm(settings.timeout * (COMPILE_PATIENCE if name in settings.compiled else 1))
    with suppress(OSError):  # only Linux has the file
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = mapped + settings.memory * 2**30
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    torch._inductor.config.compile_threads = 1
    pipe.send(examine(name, settings, pipe.send))
