"""TRL's trainers, with their default of gradient checkpointing, on a small model with SmolLM2's tokenizer."""

import math
import subprocess
import sys

import datasets
import peft
import pytest
import torch
import transformers
import trl

import mhc_compile
from tests import ROOT
from tests.oracles.by_hand import assert_same, randomise

IDS = torch.randint(1, 32, (2, 6), generator=torch.Generator().manual_seed(2))
ROWS = {
    "SFT": {"text": "Two and two are four."},
    "DPO": {"prompt": "2+2?", "chosen": " 4.", "rejected": " No idea."},
    "GRPO": {"prompt": "2+2?"},
}
Auto = transformers.AutoModelForCausalLM


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def base(tokenizer, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **options)


def run(kind, model, tokenizer, folder, **more):
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01, "gradient_checkpointing": True}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    if kind == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        more["reward_funcs"] = lambda completions, **_: [float(index) for index in range(len(completions))]
    data, args = datasets.Dataset.from_list([ROWS[kind]] * 2), getattr(trl, f"{kind}Config")(folder, **settings)
    trainer = getattr(trl, f"{kind}Trainer")(model, args=args, train_dataset=data, processing_class=tokenizer, **more)
    trainer.train()
    first, second = trainer.state.log_history[:2]
    if kind != "SFT":  # the reference starts as the model, and stays behind
        key, start = ("loss", math.log(2)) if kind == "DPO" else ("kl", 0)
        assert first[key] == pytest.approx(start, abs=1e-5)
        assert second[key] != pytest.approx(start, abs=1e-5)
    trainer.save_model(folder)
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False).eval()


def weights(model):
    return torch.cat(
        [item.detach().flatten() for name, item in mhc_compile.named_parameters(model) if "weight" in name]
    )


@torch.no_grad()
def assert_saved(model, folder):
    is_adapter = (folder / "adapter_config.json").is_file()
    loaded = Auto.from_pretrained(folder.with_name("base") if is_adapter else folder)
    loaded = peft.PeftModel.from_pretrained(loaded, folder) if is_adapter else loaded
    assert_same(loaded(input_ids=IDS).logits, model(input_ids=IDS).logits)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("kind", ROWS)
def test_from_trained_mixers(kind, adapted, base, tokenizer, tmp_path):
    model = Auto.from_pretrained(base)
    model = peft.get_peft_model(model, lora(init_lora_weights=False)) if adapted else model
    randomise(mhc_compile.prepare(model, (IDS,))).save_pretrained(start := tmp_path / "start")
    if adapted:
        model = peft.PeftModel.from_pretrained(Auto.from_pretrained(base), start, is_trainable=True)
    else:
        model = Auto.from_pretrained(start)
    before = weights(model)
    model = run(kind, model, tokenizer, tmp_path / "end")
    assert (weights(model) != before).float().mean() > 0.5
    assert_saved(model, tmp_path / "end")


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("kind", ROWS)
def test_the_one_line(kind, adapted, base, tokenizer, tmp_path):
    model = torch.compile(Auto.from_pretrained(base), backend="mhc")
    model = run(kind, model, tokenizer, tmp_path / "end", peft_config=lora() if adapted else None)
    assert weights(model).any()
    assert_saved(model, tmp_path / "end")


def test_dpo_in_the_process_that_prepared(base, tokenizer, tmp_path):
    model = peft.get_peft_model(Auto.from_pretrained(base), lora(init_lora_weights=False))
    assert weights(run("DPO", mhc_compile.prepare(model, (IDS,)), tokenizer, tmp_path)).any()


def test_an_adapter_after_prepare(base, tokenizer, tmp_path):
    with pytest.warns(mhc_compile.MHCWarning, match="frozen at their initial values"):
        run("SFT", mhc_compile.prepare(Auto.from_pretrained(base), (IDS,)), tokenizer, tmp_path, peft_config=lora())


def test_the_example(tmp_path):
    command = [sys.executable, ROOT / "examples" / "sft.py", tmp_path, "--steps", "2"]
    assert "61 of 61 saved mixers" in subprocess.check_output(command, text=True)
