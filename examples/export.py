"""Export a fine-tuned model with a KV cache, and generate from the program in a process without mhc_compile.

python examples/finetune.py FOLDER
python examples/export.py FOLDER
"""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

PROMPT, TOKENS = "def main(", 20


class Step(torch.nn.Module):
    """Maps tokens and a cache to the last logits and a longer cache, ``[layers, 2, batch, heads, past, d]``."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cache = DynamicCache()
        for index, (keys, values) in enumerate(past):
            cache.update(keys, values, index)
        logits = self.model(input_ids=tokens, past_key_values=cache, use_cache=True).logits
        return logits[:, -1], torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


def export(folder: Path) -> None:
    import mhc_compile  # noqa: F401  (from_pretrained then restores the mixers)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    config, auto = model.config, torch.export.Dim.DYNAMIC
    past = torch.zeros(config.n_layer, 2, 1, config.n_head, 5, config.n_embd // config.n_head)
    inputs = (torch.zeros(1, 3, dtype=torch.long), past)
    program = torch.export.export(Step(model), inputs, dynamic_shapes=({1: auto}, {4: auto}))
    torch.export.save(program, folder / "step.pt2")
    output = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=TOKENS, min_new_tokens=TOKENS)
    print(f"The model:   {tokenizer.decode(output[0])!r}", flush=True)


def generate(folder: Path) -> None:
    program, tokenizer = torch.export.load(folder / "step.pt2"), AutoTokenizer.from_pretrained(folder)
    step, past = program.module(), program.example_inputs[0][1][..., :0, :]
    output = tokens = tokenizer(PROMPT, return_tensors="pt").input_ids
    for _ in range(TOKENS):
        logits, past = step(tokens, past)
        tokens = logits[:, : tokenizer.eos_token_id].argmax(-1, keepdim=True)
        output = torch.cat([output, tokens], 1)
    assert "mhc_compile" not in sys.modules
    print(f"The program: {tokenizer.decode(output[0])!r}")


def main(
    folder: Annotated[Path, typer.Argument(help="A folder that examples/finetune.py has written.")],
    exported: Annotated[bool, typer.Option(help="Only generate, from the program in FOLDER.")] = False,
) -> None:
    if exported:
        with torch.no_grad():
            generate(folder)
    else:
        export(folder)
        subprocess.run([sys.executable, __file__, str(folder), "--exported"], check=True)


if __name__ == "__main__":
    typer.run(main)
