"""Mixers follow the adapter that they belong to."""

import copy
import json
import pickle
import shutil
import weakref

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
from peft.utils.hotswap import hotswap_adapter

import mhc_compile
from mhc_compile import MHCError
from tests.integrations.toys import IDS, llama, lora, output, trained
from tests.models import untouched
from tests.oracles.by_hand import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Three adapters: their folder, and each one's output."""
    folder, outputs = tmp_path_factory.mktemp("adapters"), {"base": output(llama())}
    for seed, (name, streams) in enumerate({"a": 2, "b": 3, "plain": None}.items()):
        base = llama()
        torch.manual_seed(seed)
        model = peft.get_peft_model(base, lora())
        (trained(model, seed, streams=streams) if streams else model).save_pretrained(folder / name)
        outputs[name] = output(model)
    return folder, outputs


def with_all(folder, **options):
    model = peft.PeftModel.from_pretrained(llama(), folder / "a", "a", **options)
    for name in ("b", "plain"):
        model.load_adapter(folder / name, name)
    return model


def mixers(model):
    return [parameter for name, parameter in model.named_parameters() if "mhc" in name]


def test_set_adapter_and_disable_adapter(saved):
    model, outputs = with_all(saved[0]), saved[1]
    assert_same(output(model), outputs["a"])
    for name in ("b", "plain", "a"):
        model.set_adapter(name)
        with model.disable_adapter():
            assert_same(output(model), outputs["base"])
        assert_same(output(model), outputs[name])
        assert_same(output(copy.deepcopy(model)), outputs[name])
    assert sum(item.requires_grad for item in mixers(model)) == len(mixers(model)) // 2
    assert not mixers(mhc_compile.remove(model))


def test_a_compiled_model_follows(saved):
    model, outputs = with_all(saved[0]), saved[1]
    run = torch.compile(model, backend="mhc")
    for name in ("a", "b"):
        model.set_adapter(name)
        assert_same(output(run), outputs[name])
    with model.disable_adapter():
        assert_same(output(run), outputs["base"])
    assert_same(output(run), outputs["b"])


def test_transformers_own_switches(saved):
    (folder, outputs), model = saved, llama()
    for name in ("a", "b", "plain"):
        model.load_adapter(str(folder / name), name)
    for name in ("plain", "b", "a"):
        model.set_adapter(name)
        assert_same(output(model), outputs[name])
    with untouched(model), pytest.raises(MHCError, match="each have their own"):
        model.set_adapter(["a", "b"])
    assert model.active_adapters() == ["a"]
    model.disable_adapters()
    assert_same(output(model), outputs["base"])
    model.enable_adapters()
    model.load_adapter(str(folder / "b"), "a", hotswap=True)
    assert_same(output(model), outputs["b"])
    model.delete_adapter(["a", "b"])
    assert not mixers(model)
    assert_same(output(model), outputs["plain"])


def test_each_adapter_is_saved_with_its_own(saved, tmp_path):
    with_all(saved[0]).save_pretrained(tmp_path)
    for name in ("a", "b", "plain"):
        assert_same(output(peft.PeftModel.from_pretrained(llama(), tmp_path / name)), saved[1][name])
    assert json.loads((tmp_path / "plain" / "adapter_config.json").read_text())["peft_type"] == "LORA"


def test_a_new_adapter_gets_its_own_and_leaves_the_first_training():
    model = trained(peft.get_peft_model(llama(), lora()))
    first = output(model)
    model.add_adapter("second", lora())
    assert all(item.requires_grad for item in mixers(model))
    model.set_adapter("second")
    second = output(trained(model, seed=2, streams=3))
    for name, expected in (("default", first), ("second", second)):
        model.set_adapter(name)
        assert_same(output(model), expected)


def test_an_eager_call_gives_a_plain_adapter_no_mixers():
    model = trained(peft.get_peft_model(llama(), lora()))
    model.add_adapter("plain", lora())
    model.base_model.set_adapter(["plain"])
    output(model)
    assert not list(mhc_compile.named_parameters(model))


def test_mixers_train_when_their_adapter_does(saved):
    for trainable in (False, True):
        model = peft.PeftModel.from_pretrained(llama(), saved[0] / "a", is_trainable=trainable)
        assert {item.requires_grad for item in mixers(model)} == {trainable}
    mixers(model)[0].requires_grad_(False)
    with model.disable_adapter():
        pass
    assert [item.requires_grad for item in mixers(model)[:2]] == [False, True]


def test_unload_and_merge(saved, tmp_path):
    folder, outputs = saved
    plain = with_all(folder).unload()
    assert list(plain.state_dict()) == list(llama().state_dict())
    assert_same(output(plain), outputs["base"])
    assert_same(output(with_all(folder).merge_and_unload(adapter_names=["b"])), outputs["b"])
    model = trained(peft.get_peft_model(llama(), lora()))
    expected, merged = output(model), model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert_same(output(type(merged).from_pretrained(tmp_path)), expected)
    with (again := peft.get_peft_model(merged, lora())).disable_adapter():
        assert_same(output(again), expected)


def test_hotswap(saved):
    folder, outputs = saved
    model = peft.PeftModel.from_pretrained(llama(), folder / "plain")
    for name in ("a", "b", "plain"):
        hotswap_adapter(model, str(folder / name), "default")
        assert_same(output(model), outputs[name])


@pytest.mark.parametrize("config", [lora(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)])
def test_the_base_models_mixers_stay_on(config, tmp_path):
    base = trained(llama())
    expected, model = output(base), peft.get_peft_model(copy.deepcopy(base), config)
    with model.disable_adapter():
        assert_same(output(model), expected)
    model.save_pretrained(tmp_path)
    for target in (llama(), base):
        assert_same(output(loaded := peft.PeftModel.from_pretrained(target, tmp_path)), output(model))
    assert len(mixers(loaded)) == len(mixers(model))
    with loaded.disable_adapter():
        assert_same(output(loaded), expected)


def test_an_adapters_mixers_stand_in_for_the_base_models(saved):
    expected = output(base := trained(llama(), seed=7))
    model = peft.PeftModel.from_pretrained(base, saved[0] / "b")
    with model.disable_adapter():
        assert_same(output(model), expected)
    assert_same(output(model), saved[1]["b"])
    assert_same(output(model.unload()), expected)


def test_a_converted_pissa_adapter(tmp_path):
    model = peft.get_peft_model(llama(), lora(init_lora_weights="pissa"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    trained(model).save_pretrained(
        tmp_path / "lora", path_initial_model_for_weight_conversion=str(tmp_path / "initial")
    )
    assert_same(output(peft.PeftModel.from_pretrained(llama(), tmp_path / "lora")), output(model))


def test_what_cannot_work_is_refused(saved):
    model = with_all(saved[0])
    state = model.state_dict()
    model.set_adapter("b")
    for call in (
        lambda: model.merge_and_unload(adapter_names=["a", "b"]),
        lambda: model.add_weighted_adapter(["a", "plain"], [0.5, 0.5], "sum"),
        lambda: model.eval()(input_ids=IDS, adapter_names=["b", "__base__"]),
        lambda: model.load_state_dict(state, strict=False),
    ):
        with untouched(model), pytest.raises(MHCError, match="adapter"):
            call()


@pytest.mark.parametrize(("lost", "message"), [("mhc", "declares mHC mixers"), ("1.mhc", "lacks the mixers")])
def test_an_incomplete_adapter_changes_nothing(lost, message, saved, tmp_path):
    file = shutil.copytree(saved[0] / "a", tmp_path / "a") / "adapter_model.safetensors"
    safetensors.torch.save_file(
        {k: v for k, v in safetensors.torch.load(file.read_bytes()).items() if lost not in k}, file
    )
    for load in (peft.PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder)):
        with untouched(model := llama()), pytest.raises(MHCError, match=message):
            load(model, str(file.parent))


def test_from_the_hubs_cache(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    from tests import format1

    sources = {"a": saved[0] / "a", "plain": saved[0] / "plain", "old": format1.FOLDER / "adapter"}
    for name, source in sources.items():
        shutil.copytree(source, tmp_path / f"models--me--{name}" / "snapshots" / ("0" * 40))
        build = format1.llama if name == "old" else llama
        model = peft.PeftModel.from_pretrained(build(), f"me/{name}", revision="0" * 40, cache_dir=tmp_path)
        local = peft.PeftModel.from_pretrained(build(), source)
        torch.testing.assert_close(model.state_dict(), local.state_dict(), rtol=0, atol=0)
        assert bool(mixers(model)) == (name != "plain")


@pytest.mark.parametrize("part", ["base_model.model", "base_model.model.model"])
def test_mixers_attached_to_a_part_belong_to_the_adapter(part):
    model = peft.get_peft_model(llama(), lora())
    trained(model.get_submodule(part))
    expected = output(model)
    with model.disable_adapter():
        assert_same(output(model), output(llama()))
    assert_same(output(model), expected)


def test_only_models_with_mixers_get_switches_and_they_die_at_once():
    plain, model = (peft.get_peft_model(llama(), lora()) for _ in range(2))
    assert_same(output(torch.compile(trained(model), backend="mhc", fullgraph=True)), output(model))
    assert "set_adapter" in vars(model).keys() - vars(plain).keys()
    assert b"mhc_compile" not in pickle.dumps(mhc_compile.remove(model))
    weight = weakref.ref((model := trained(plain)).lm_head.weight)
    del model, plain
    assert weight() is None


def test_a_copy_of_an_adapter_has_its_mixers(saved):
    """TRL makes its reference so."""
    model = peft.PeftModel.from_pretrained(llama(), saved[0] / "a", is_trainable=True)
    for name in ("copy", "other"):
        model.add_adapter(name, lora())
    for name, parameter in model.named_parameters():
        if ".default." in name:
            model.get_parameter(name.replace(".default.", ".copy.")).data.copy_(parameter)
    model.set_adapter("copy")
    assert_same(output(model), saved[1]["a"])
    model.set_adapter("default")
    assert not torch.allclose(output(trained(model, seed=9)), saved[1]["a"], atol=1e-3)
    model.set_adapter("copy")
    assert_same(output(model), saved[1]["a"])
    model.set_adapter("other")
    assert not list(mhc_compile.named_parameters(model))


def test_a_loaded_adapter_is_no_copy(saved, tmp_path):
    model = peft.PeftModel.from_pretrained(llama(), saved[0] / "a")
    (plain := mhc_compile.remove(copy.deepcopy(model))).save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "plain")
    model.set_adapter("plain")
    assert_same(output(model), output(plain))


def test_an_emptied_wrapper_claims_no_mixers():
    base = (emptied := peft.get_peft_model(llama(), lora())).merge_and_unload()
    expected = output(trained(base))
    with (model := peft.get_peft_model(base, lora())).disable_adapter():
        assert_same(output(model), expected)
    assert emptied.get_base_model() is base


def test_a_switch_between_the_forward_and_a_recomputing_backward():
    """DPO runs its reference there."""
    gradients = []
    for switches in (False, True):
        model = trained(peft.get_peft_model(llama(), lora())).train()
        model.add_adapter("other", lora())
        model.gradient_checkpointing_enable()
        loss = model(input_ids=IDS, labels=IDS).loss
        for name in ("other", "default") if switches else ():
            model.set_adapter(name)
            output(model)
        loss.backward()
        gradients.append(torch.cat([item.grad.flatten() for item in mixers(model)]))
    assert_same(*gradients)


def test_a_copy_of_the_base_model_alone_switches_back():
    model = trained(peft.get_peft_model(llama(), lora()))
    expected = output(model)
    model.add_adapter("other", lora())
    model.set_adapter("other")
    (base := copy.deepcopy(model.base_model)).set_adapter("default")
    assert_same(output(base.model), expected)


@pytest.mark.parametrize("compiled_first", [False, True])
def test_an_adapter_saved_around_or_inside_the_compiled_wrapper(compiled_first, tmp_path):
    def build():
        if compiled_first:  # as a trainer's peft_config does
            return peft.get_peft_model(torch.compile(llama(), backend="mhc"), lora())
        return torch.compile(peft.get_peft_model(llama(), lora()), backend="mhc")

    for parameter in (model := trained(build())).parameters():
        parameter.data.add_(0.3 * parameter.requires_grad)
    expected = output(model)
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_same(output(peft.PeftModel.from_pretrained(llama(), tmp_path)), expected)
    (own := llama()).load_adapter(str(tmp_path))
    assert_same(output(own), expected)
    (resumed := build()).load_adapter(tmp_path, "default")
    assert_same(output(resumed), expected)
