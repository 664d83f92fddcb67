"""Add mHC to pretrained distilgpt2, fine-tune it, save it, and generate from it in a new process.

python examples/finetune.py FOLDER
"""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import mhc_compile
from mhc_compile.lab import text

NAME = "distilbert/distilgpt2"
PROMPT = "def main("


def fine_tune(folder: Path, steps: int) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    source = bytes(text.python_text()[:100_000].tolist()).decode(errors="ignore")
    tokens, generator = torch.tensor(tokenizer(source, verbose=False).input_ids), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    compiled = torch.compile(model, backend="mhc")

    # from_pretrained leaves the model in eval mode, without dropout, so these two calls can be compared.
    batch = text.batch(tokens, 2, 64, generator)[0]
    with torch.no_grad():
        plain = model(input_ids=batch).logits
        first = mhc_compile.prepare(model, (batch,))(input_ids=batch).logits
    error = ((first - plain).abs().max() / plain.abs().max()).item()
    print(f"With fresh mixers the logits differ by {error:.1e} of the largest.")

    model.train()
    model.gradient_checkpointing_enable()
    losses = []
    for _ in track(range(steps), "Fine-tuning"):
        batch = text.batch(tokens, 2, 64, generator)[0]
        loss = compiled(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}. {describe(model)}")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def describe(model: torch.nn.Module) -> str:
    weights = [value for name, value in mhc_compile.named_parameters(model) if name.endswith("weight")]
    return f"{sum(bool(weight.any()) for weight in weights)} of {len(weights)} mixers have trained weights."


def generate(folder: Path) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    print(f"Loaded in a new process. {describe(model)}")
    output = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=20)
    print(tokenizer.decode(output[0]))


def main(
    folder: Annotated[Path, typer.Argument(help="Where the fine-tuned model is saved.")],
    steps: Annotated[int, typer.Option(min=1)] = 30,
    saved: Annotated[bool, typer.Option(help="Only generate, from the model in FOLDER.")] = False,
) -> None:
    if saved:
        generate(folder)
    else:
        fine_tune(folder, steps)
        subprocess.run([sys.executable, __file__, str(folder), "--saved"], check=True)


if __name__ == "__main__":
    typer.run(main)
