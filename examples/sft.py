"""Fine-tune SmolLM2-135M-Instruct with TRL, with mHC mixers that learn at a rate of their own.

python examples/sft.py FOLDER

At the rate that suits pretrained weights, mixers barely leave their initial values, and the model stays the plain one.
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import mhc_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations() -> Dataset:
    """Sums in a fixed wording, so that the example downloads no data."""
    return Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": f"What is {a} plus {b}?"}],
                "completion": [{"role": "assistant", "content": f"They add up to {a + b}."}],
            }
            for a in range(2, 20)
            for b in range(2, 20)
        ]
    )


def main(
    folder: Annotated[Path, typer.Argument(help="Where the fine-tuned model is saved.")],
    steps: Annotated[int, typer.Option(min=1)] = 20,
    rate: Annotated[float, typer.Option(min=0, help="The learning rate of the pretrained weights.")] = 2e-5,
    mixer_rate: Annotated[float, typer.Option(min=0, help="The mixers' learning rate.")] = 1e-2,
    compiled: Annotated[bool, typer.Option("--compile", help="Compile the model, which pays in a long run.")] = False,
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    mhc_compile.prepare(model, tokenizer("An example.", return_tensors="pt"))
    if compiled:
        model.compile(backend="mhc")

    on_gpu = torch.cuda.is_available()
    settings = SFTConfig(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=4,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
        use_cpu=not on_gpu,
        bf16=on_gpu,
    )
    optimizer = torch.optim.AdamW(mhc_compile.param_groups(model, mixer_lr=mixer_rate), lr=rate, weight_decay=0.0)
    trainer = SFTTrainer(
        model, settings, train_dataset=conversations(), processing_class=tokenizer, optimizers=(optimizer, None)
    )
    trainer.train()
    trainer.save_model()

    loaded = AutoModelForCausalLM.from_pretrained(folder)
    weights = [value for name, value in mhc_compile.named_parameters(loaded) if name.endswith("weight")]
    print(f"{sum(bool(weight.any()) for weight in weights)} of {len(weights)} saved mixers have trained weights.")
    question = [{"role": "user", "content": "What is 7 plus 5?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = loaded.generate(**prompt, max_new_tokens=12, use_cache=True)[0, prompt.input_ids.shape[1] :]
    print(tokenizer.decode(answer, skip_special_tokens=True))


if __name__ == "__main__":
    typer.run(main)
