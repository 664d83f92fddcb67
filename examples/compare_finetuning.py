"""Does mHC help when pretrained distilgpt2 is fine-tuned on Python code?

mhc-compile compare examples/compare_finetuning.py:make --steps 100 --no-equal-time
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_compile.lab import text

NAME = "distilbert/distilgpt2"


def loss(model: Any, batch: Tensor) -> Tensor:
    return model(input_ids=batch, labels=batch, use_cache=False).loss


def make(batch: int = 2, context: int = 64) -> dict[str, Any]:
    source = bytes(text.python_text()[:1_000_000].tolist()).decode(errors="ignore")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(source, verbose=False).input_ids)
    windows, held = tokens.unfold(0, context, context), len(tokens) // context // 10
    training = windows[:-held][torch.randperm(len(windows) - held, generator=torch.Generator().manual_seed(0))]
    pretrained = AutoModelForCausalLM.from_pretrained(NAME)
    return {
        "build": lambda: pretrained,
        "loss": loss,
        "training": list(training.split(batch)),
        "validation": list(windows[-held:][:: held // 32][:32].split(8)),
        "learning_rate": 1e-4,
        "variants": {"mhc": {}, "fast mixers": {"mixer_learning_rate": 1e-2}},
        "evaluations": 2,
    }
