import json

import pytest
import torch
from typer.testing import CliRunner

from mhc_compile.cli import app, targets

FACTORIES = """
import torch
from tests.models import Net, inputs

def with_inputs(depth=1):
    print("building")
    return Net(depth), (inputs(),)

def alone():
    return Net(1)

def broken():
    raise ValueError("no such [size]")

def number():
    return 3
"""
TINY = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(FACTORIES)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_help_lists_the_commands(run):
    assert all(command in run("--help").stdout for command in ("explain", "bench", "demo", "compare"))


def test_a_factory_with_settings_and_options_gives_clean_json(run):
    result = run("explain nets.py:with_inputs --set depth=2 --streams 2 --recompute false --json")
    report = json.loads(result.stdout)
    assert [site["streams"] for site in report["sites"]] == [2] * 4 and len(report["blocks"]) == 4


def test_tables_diff_and_files(run, tmp_path):
    result = run("explain nets.py:alone --input 2x7x5 --diff --save out")
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("2 sites in 1 chain", "blocks.0.mhc1_*", "mhc.write_read"))
    assert (tmp_path / "out" / "report.html").is_file()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.py:net", "There is no file missing.py"),
        ("nets.py", "nets.py:make_model"),
        ("nets.py:absent", "no function or class 'absent'"),
        ("nets.py:broken", "ValueError: no such [size]"),
        ("nets.py:number", "must return a model"),
        ("nets.py:alone", "--input"),
        ("nets.py:alone --input 2xq", "[NAME=]SHAPE[:DTYPE]"),
        ("nets.py:alone --input 2x7x6", "failed on its example inputs"),
        ("nets.py:alone --set depth", "KEY=VALUE"),
        ("nets.py:alone --streams 99", "from 1 to 16"),
        ("nets.py:alone --recompute often", "recompute must be"),
        ("nets.py:alone --dtype int4", "--dtype"),
        ("nets.py:alone --device abacus", "'abacus' cannot be used"),
        ("nets.py:with_inputs --save nets.py", "nets.py"),
        ("empty", "no config.json"),
        ("./absent", "no file or folder"),
        ("llama --set layers=2", "no field 'layers'"),
    ],
)
def test_bad_input_is_a_message(run, line, message):
    result = run(f"explain {line}")
    assert result.exit_code == 1 and message in result.stderr and "Traceback" not in result.output


def test_a_folder_of_70b_width_needs_no_weights(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, num_hidden_layers=80, dtype="bfloat16").save_pretrained(tmp_path / "big")
    report = json.loads(run("explain big --set num_hidden_layers=2 --json").stdout)
    assert report["model_parameters"] > 2e9 and report["chains"] == [[0, 1, 2, 3]]
    last = report["sites"][-1]
    assert (last["mixer"], last["width"], last["dtype"]) == ("model.layers.1.mhc1", 8192, "bfloat16")
    assert last["kernels"] == "triton on cuda, cpp on cpu"
    assert {add["module"] for add in report["skipped"]} == {"model.layers.0.self_attn", "model.layers.1.self_attn"}


def test_a_timm_name(run):
    pytest.importorskip("timm")
    report = json.loads(run("explain vit_tiny_patch16_224 --set depth=1 --set img_size=32 --json").stdout)
    assert [site["module"] for site in report["sites"]] == ["blocks.0", "blocks.0"]


@pytest.mark.parametrize(
    ("name", "settings", "keywords"),
    [
        ("bert", TINY, {"input_ids"}),
        ("vit", TINY | {"image_size": 32}, {"pixel_values"}),
        ("t5", {"d_model": 16, "d_ff": 16, "num_layers": 1}, {"input_ids", "decoder_input_ids"}),
    ],
)
def test_targets_for_bench_have_weights_and_inputs_that_run(name, settings, keywords):
    pytest.importorskip("transformers")
    target = targets.load(name, batch=3, length=4, settings=[f"{key}={value}" for key, value in settings.items()])
    output = target.model(**target.kwargs).last_hidden_state
    assert set(target.kwargs) == keywords
    assert (len(output), output.dtype) == (3, torch.float32) and output.isfinite().all()


@pytest.mark.parametrize("depth", [2, 5])
def test_lists_of_layer_types_follow_the_number_of_layers(depth, tmp_path):
    transformers = pytest.importorskip("transformers")
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    sizes = TINY | {"num_hidden_layers": 3, "num_key_value_heads": 2, "vocab_size": 8, "eos_token_id": [1, 2, 3]}
    transformers.Qwen2Config(**sizes, layer_types=kinds, use_sliding_window=True).save_pretrained(tmp_path)
    model = targets.load(str(tmp_path), settings=[f"num_hidden_layers={depth}"]).model
    assert len(model.model.layers) == depth
    assert (model.config.layer_types, model.config.eos_token_id) == ((kinds * 2)[:depth], [1, 2, 3])


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_setting_reaches_the_language_model_inside_a_config(name):
    pytest.importorskip("transformers")
    config = targets.load(name, weights=False, settings=["num_hidden_layers=2"]).model.config.text_config
    assert config.num_hidden_layers == len(config.layer_types) == 2


@pytest.mark.parametrize("task", [None, "CAUSAL_LM", "SEQ_CLS"])
def test_an_adapter_folder(task, run, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**TINY, vocab_size=8, pad_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    kind = transformers.LlamaForSequenceClassification if task == "SEQ_CLS" else transformers.LlamaForCausalLM
    model = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), peft.LoraConfig(r=2, task_type=task))
    model.save_pretrained(tmp_path / "adapter")
    built = targets.load("adapter").model
    assert [(name, p.requires_grad) for name, p in built.named_parameters()] == [
        (name, p.requires_grad) for name, p in model.named_parameters()
    ]
    if task == "CAUSAL_LM":
        report = json.loads(run("explain adapter --set num_hidden_layers=2 --length 4 --json").stdout)
        assert report["chains"] == [[0, 1, 2, 3]]
        assert report["sites"][0]["mixer"] == "base_model.model.model.layers.0.mhc0"
        (tmp_path / "base").rename(tmp_path / "moved")
        assert "Set base_model_name_or_path" in run("explain adapter").stderr
