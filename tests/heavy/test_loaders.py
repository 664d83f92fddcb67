"""Other people's programs load a saved folder as the saved function."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import mhc_compile
from tests.oracles.by_hand import randomise

TEXT = "Two and two are four."


def test_lm_eval_scores_a_folder(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(TEXT).input_ids]])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    )
    plain = model(ids, labels=ids).loss.item()
    randomise(mhc_compile.prepare(model, (ids,))).save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)
    (tmp_path / "rows.json").write_text(json.dumps({"text": TEXT}))
    task = {
        "task": "toy",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "byte_perplexity"}],
    }
    (tmp_path / "toy.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "lm_eval", "--model", "hf", "--device", "cpu", "--tasks", tmp_path / "toy.yaml"]
    command += ["--model_args", f"pretrained={folder},trust_remote_code=True", "--output_path", tmp_path / "out"]
    subprocess.run(command, check=True)
    score = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())["results"]["toy"]["byte_perplexity,none"]
    loss = torch.tensor(score).log().item() * len(TEXT) / (ids.shape[1] - 1)
    assert loss == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-4)
    assert loss != pytest.approx(plain, rel=1e-3)
