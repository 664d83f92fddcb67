"""Models with mixers, called without ``torch.compile``."""

import gc
import time
from typing import Any

import numpy as np
import torch

from benchmarks import contestants
from benchmarks.contestants import EAGER
from benchmarks.race import race
from benchmarks.records import Figure, Result
from benchmarks.setting import Setting
from mhc_compile import prepare
from mhc_compile.tools.measure.copies import twin
from mhc_compile.tools.measure.timing import time_step

PLAIN = "plain, eager"


def step(setting: Setting) -> Result:
    layers, tokens, width = setting.size((6, 1024, 768), (1, 16, 16))
    workload = contestants.gpt(setting, layers, (1, tokens), width)
    builds = {PLAIN: lambda: workload.step(workload.model, workload.model), EAGER: workload.eager}
    run = race(setting, builds, 40, 13, with_memory=True)
    figures = [
        Figure.of("Time against the plain eager model", run.total(EAGER) / run.total(PLAIN), "×", at_most=1.1),
        Figure.of("The plain eager model", 1000 * run.total(PLAIN), " ms"),
        *run.peaks(),
    ]
    return Result(
        f"Eager GPT step, C = {width}, {tokens} tokens, {layers} layers", figures, rounds=len(run.times[EAGER])
    )


def _llama(setting: Setting) -> Any:
    """SmolLM2-135M's architecture, with random weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    layers, width, vocabulary = setting.size((30, 576, 49152), (1, 36, 256))
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_attention_heads": 9}
    config = LlamaConfig(
        vocab_size=vocabulary, **sizes, num_hidden_layers=layers, num_key_value_heads=3, tie_word_embeddings=True
    )
    with setting.device:
        return LlamaForCausalLM(config).eval()


def generation(setting: Setting) -> Result:
    """Each prompt has a new shape, and is generated from three times. The very first call is among the first ones."""
    plain, new = _llama(setting), setting.size(20, 2)
    shapes = setting.size([(1, 8), (1, 21), (2, 13), (1, 1), (3, 30), (1, 64), (1, 5)], [(1, 2), (2, 3)])
    prompts = [torch.randint(256, shape, device=setting.device) for shape in shapes]
    ours = prepare(twin(plain), prompts[0])

    def seconds(model: Any, prompt: torch.Tensor) -> float:
        start = time.perf_counter()
        model.generate(prompt, max_new_tokens=new, min_new_tokens=new, pad_token_id=0).tolist()
        return time.perf_counter() - start

    seconds(plain, prompts[0])
    turns = (plain, ours, ours, plain, plain, ours)
    times = np.array([[seconds(model, prompt) for model in turns] for prompt in prompts])
    first, later = times[:, 1] / times[:, 0], times[:, [2, 5]] / times[:, [3, 4]]
    figures = [
        Figure("The slowest first call of a shape, against the plain model", float(first.max()), "×", at_most=1.5),
        Figure.of("Later calls", later, "×", at_most=1.25),
        Figure.of("The plain eager model, per token", 1000 * times[:, 3] / new, " ms"),
    ]
    return Result(
        f"generate(), {new} tokens, Llama with {len(plain.model.layers)} layers", figures, rounds=len(prompts)
    )


def memory(setting: Setting) -> Result:
    import psutil

    steps, (layers, tokens, width) = setting.size((1000, (2, 64, 64)), (4, (1, 8, 16)))
    run, used = contestants.gpt(setting, layers, (2, tokens), width).eager(), []
    for count in (steps // 10 + 1, steps):
        for _ in range(count):
            time_step(run)
        held = torch.cuda.memory_allocated() if setting.on_gpu else 0
        used.append((psutil.Process().memory_info().rss + held, len(gc.get_objects())))
    (before, objects_before), (after, objects_after) = used
    figures = [
        Figure("Growth of the process", (after - before) / 2**20, " MiB", at_most=5),
        Figure("Growth in Python objects", objects_after - objects_before, ""),
    ]
    return Result(f"{steps} eager GPT steps, C = {width}, {layers} layers", figures)
