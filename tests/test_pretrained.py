"""The fine-tuning and export examples, on real weights."""

import re
from pathlib import Path

import huggingface_hub
import pytest

from examples import export, finetune


def test_distilgpt2_keeps_its_logits_then_trains_saves_generates_and_exports(tmp_path, capfd):
    try:
        huggingface_hub.hf_hub_download(finetune.NAME, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{finetune.NAME} cannot be downloaded: {error}")
    finetune.main(Path(tmp_path), steps=2)
    output = capfd.readouterr().out
    assert float(re.search(r"differ by (\S+)", output)[1]) < 1e-4
    assert output.count("13 of 13 mixers have trained weights") == 2
    assert len(output.partition(finetune.PROMPT)[2].strip()) > 5
    export.main(Path(tmp_path))
    from_model, from_program = re.findall(r"The (?:model|program): +(.*)", capfd.readouterr().out)
    assert from_model == from_program
