"""What transformers, diffusers and accelerate must refuse, and what must stay as it was."""

import json
from unittest import mock

import accelerate
import diffusers
import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers
from diffusers.training_utils import EMAModel

import mhc_compile
from mhc_compile import MHCError
from tests.integrations.toys import WithAdapters, llama, lora, output, stack, trained, unet
from tests.models import untouched
from tests.oracles.by_hand import assert_same, randomise

Auto = transformers.AutoModelForCausalLM


def drop(file, lost):
    state = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({key: value for key, value in state.items() if lost not in key}, file, {"format": "pt"})


def drop_from_folder(folder, lost):
    drop(folder / "model-00001-of-00001.safetensors", lost)
    index = json.loads((file := folder / "model.safetensors.index.json").read_text())
    index["weight_map"] = {key: name for key, name in index["weight_map"].items() if lost not in key}
    file.write_text(json.dumps(index))


@pytest.mark.parametrize(("lost", "message"), [("mhc", "declares mHC mixers"), ("1.mhc", "lacks the mixers")])
def test_absent_mixers(lost, message, tmp_path):
    trained(llama()).save_pretrained(tmp_path)
    drop_from_folder(tmp_path, lost)
    for load in (
        Auto.from_pretrained,
        transformers.AutoModel.from_pretrained,
        lambda folder: mhc_compile.load(llama(), folder),
    ):
        with pytest.raises(MHCError, match=message):
            load(tmp_path)


def test_an_absent_weight(tmp_path):
    trained(llama()).save_pretrained(tmp_path)
    drop_from_folder(tmp_path, "1.mlp.down_proj")
    with untouched(model := llama()), pytest.raises(MHCError, match=r"lacks model\.layers\.1\.mlp\.down_proj"):
        mhc_compile.load(model, tmp_path)


def test_a_plain_model_from_a_marked_config_is_saved_plain(tmp_path):
    trained(llama()).save_pretrained(tmp_path)
    plain = Auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    plain.save_pretrained(tmp_path)
    assert_same(output(Auto.from_pretrained(tmp_path, trust_remote_code=True)), output(plain))
    assert_same(output(mhc_compile.load(llama(), tmp_path)), output(plain))


def test_each_save_replaces_the_one_before(tmp_path):
    for seed, (mixed, size) in enumerate([(0, "1GB"), (1, 4000), (1, "1GB"), (0, 4000), (1, "1GB"), (0, "1GB")]):
        (model := trained(llama(seed)) if mixed else llama(seed)).save_pretrained(tmp_path, max_shard_size=size)
        assert_same(output(loaded := Auto.from_pretrained(tmp_path)), output(model))
        assert_same(output(mhc_compile.load(llama(), tmp_path)), output(model))
        assert "mhc" not in json.dumps([{**item.config.to_dict(), "_name_or_path": ""} for item in (model, loaded)])


def test_a_variant_is_sealed_before_it_is_uploaded(tmp_path, monkeypatch):
    uploaded, model = [], trained(llama())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("create_repo", "hf_api"):  # releases differ in which they call
        monkeypatch.setattr(transformers.modeling_utils, name, mock.Mock(), raising=False)
    monkeypatch.setattr(transformers.modeling_utils, "create_and_tag_model_card", lambda *args, **kwargs: mock.Mock())
    monkeypatch.setattr(
        type(model), "_upload_modified_files", lambda *args, **kwargs: uploaded.extend(tmp_path.iterdir())
    )
    model.save_pretrained(str(tmp_path), variant="fp32", push_to_hub=True)
    assert set(uploaded) == set(tmp_path.iterdir()) > {tmp_path / "model.fp32-99999-of-99999.safetensors"}
    assert_same(output(Auto.from_pretrained(tmp_path, variant="fp32")), output(model))


@pytest.mark.parametrize("adapted", [False, True])
def test_a_folder_saved_from_the_compiled_wrapper(adapted, tmp_path):
    model = trained(peft.get_peft_model(llama(), lora()) if adapted else llama())
    model.save_pretrained(tmp_path, state_dict=torch.compile(model, backend="mhc").state_dict())
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path) if adapted else Auto.from_pretrained(tmp_path)
    assert_same(output(loaded), output(model))


def test_a_folder_with_compiled_parts(tmp_path):
    expected = output(model := trained(llama()))
    model.model.layers[0], model.lm_head = torch.compile(model.model.layers[0]), torch.compile(model.lm_head)
    model.save_pretrained(tmp_path)
    assert_same(output(Auto.from_pretrained(tmp_path)), expected)


def test_a_state_dict_without_the_mixers_is_not_saved(tmp_path):
    with pytest.raises(MHCError, match="state_dict to save lacks"):
        trained(llama()).save_pretrained(tmp_path, state_dict=llama().state_dict())
    assert not list(tmp_path.iterdir())


def test_mixers_that_find_no_place_are_not_dropped(tmp_path):
    state = trained(llama()).state_dict()
    llama().config.save_pretrained(tmp_path)
    moved = {key.replace("layers", "blocks") if "mhc" in key else key: value for key, value in state.items()}
    safetensors.torch.save_file(moved, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(MHCError, match="mixers"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)


def test_diffusers_absent_mixers_and_adapters(tmp_path):
    model = unet(WithAdapters)
    base = output(model)
    model.add_adapter(lora(target_modules=["to_q"]))
    expected = output(trained(model))
    model.disable_adapters()
    assert_same(output(model), base)
    model.enable_adapters()
    model.fuse_lora()
    model.unload_lora()
    assert_same(output(model), expected)
    model.save_pretrained(tmp_path)
    drop(tmp_path / "diffusion_pytorch_model.safetensors", "mhc")
    with pytest.raises(MHCError, match="declares mHC mixers"):
        diffusers.UNet2DModel.from_pretrained(tmp_path)


def test_diffusers_single_file_loader_refuses_mixers(tmp_path):
    trained(unet()).save_pretrained(tmp_path)
    with pytest.raises(MHCError, match="from_single_file would drop"):
        diffusers.UNet2DConditionModel.from_single_file(str(tmp_path / "diffusion_pytorch_model.safetensors"))


def test_diffusers_moving_average(tmp_path):
    model = trained(unet())
    average = EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)
    expected = output(model)
    randomise(model, seed=9)
    average.save_pretrained(tmp_path)
    assert_same(output(type(model).from_pretrained(tmp_path)), expected)


def test_hooks_that_were_there_before_the_mixers():
    source, model = trained(stack()), stack()
    for module in (model, *model):
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    model.load_state_dict(source.state_dict())
    accelerate.hooks.add_hook_to_module(model[1], accelerate.hooks.ModelHook())
    assert_same(output(model), output(source))
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_same(output(model), output(source))


def test_dispatch_a_model_with_mixers(tmp_path):
    expected = output(model := trained(stack()))
    accelerate.dispatch_model(model, {"0": "cpu", "1": "disk", "2": "disk", "3": "cpu"}, offload_dir=tmp_path)
    assert model[1].gain.is_meta
    for _ in range(2):
        assert_same(output(model), expected)


def test_a_checkpoint_in_a_prepared_model_resets_the_mixers_only_if_it_is_whole(tmp_path):
    model, plain = trained(stack()), stack()
    torch.save({"0.bias": model[0].bias}, tmp_path / "part.bin")
    with untouched(model):
        accelerate.load_checkpoint_in_model(model, str(tmp_path / "part.bin"), {"": "cpu"})
    torch.save(plain.state_dict(), tmp_path / "whole.bin")
    accelerate.load_checkpoint_in_model(model, str(tmp_path / "whole.bin"), {"": "cpu"})
    assert_same(output(model), output(plain))


@pytest.mark.parametrize("mixers_first", [False, True])
def test_unwrap_model_after_mixed_precision(mixers_first, request):
    accelerate.state.AcceleratorState._reset_state(True)
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
    source, model = trained(stack()), stack()
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    if mixers_first:
        model.load_state_dict(source.state_dict())
    accelerator.prepare(model).load_state_dict(source.state_dict())
    assert_same(output(accelerator.unwrap_model(model, keep_fp32_wrapper=False)), output(source))
