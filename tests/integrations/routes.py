"""Ways to save, each with its load. A route saves a model and returns it; its loads run in another process."""

import functools
import sys
import traceback
from pathlib import Path

import accelerate
import diffusers
import lightning
import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.integrations.toys import IDS, Custom, Lit, WithAdapters, X, llama, lora, output, stack, t5, trained, unet

Auto = transformers.AutoModelForCausalLM


def pretrained(model, folder, **options):
    model.save_pretrained(folder, **options)
    return model


def on_saved_base(folder):
    return Auto.from_pretrained(pretrained(llama(), folder / "base") and folder / "base")


def own_adapter(folder):
    (model := on_saved_base(folder)).add_adapter(lora())
    return pretrained(trained(model), folder / "adapter")


def load_own_adapter(folder):
    (model := llama()).load_adapter(str(folder / "adapter"))
    return model


def state_dict(folder):
    torch.save((model := trained(stack())).state_dict(), folder / "state.pt")
    return model


def load_state_dict(folder, meta=False, **options):
    with torch.device("meta" if meta else "cpu"):
        model = stack()
    assert not any(model.load_state_dict(torch.load(folder / "state.pt"), **options))
    return model


def distributed(folder):
    model = trained(stack())
    weights, moments = get_state_dict(model, torch.optim.Adam(model.parameters()))
    dcp.save({"app": {"model": weights, "optimizer": moments, "note": "text"}}, checkpoint_id=folder)
    return model


def load(build, folder):
    return sys.modules["mhc_compile"].load(build(), folder)


def accelerator_steps(model, act):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.05))
    for step in range(2):
        if step == 1:
            act(accelerator)
        accelerator.backward(model(X).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return accelerator.unwrap_model(model)


def accelerate_model(folder):
    accelerate.Accelerator(cpu=True).save_model(model := trained(stack()), folder / "model", max_shard_size=2000)
    return model


def dispatched(folder, device_map):
    with accelerate.init_empty_weights():
        model = stack()
    return accelerate.load_checkpoint_and_dispatch(model, folder / "model", device_map, offload_folder=folder / "disk")


def fit(model, folder, steps, resume=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=steps, enable_checkpointing=False, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(X, 2), ckpt_path=resume)
    trainer.save_checkpoint(folder / f"{steps}.ckpt")
    return model


def lightning_run(folder):
    fit(trained(Lit()), folder, 1)
    return fit(trained(Lit()), folder, 2, folder / "1.ckpt")


def train(model, folder, resume=None):
    settings = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.02, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    transformers.Trainer(model, arguments, train_dataset=data).train(resume and str(folder / resume))
    return model.eval()


def sharded_trainer(folder):
    model = trained(llama())
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=2000)
    return train(model, folder)


def adapted(**options):
    return peft.get_peft_model(llama(), lora(), **options)


def diffusers_lora(folder):
    (model := unet(WithAdapters)).add_adapter(lora(target_modules=["to_q"]))
    trained(model).save_lora_adapter(folder)
    return model


def load_diffusers_lora(folder):
    (model := unet(WithAdapters)).load_lora_adapter(folder, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    return model


def with_plain_config(folder):
    (model := pretrained(trained(llama()), folder)).config.save_pretrained(folder)
    return model


SPLIT = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu")
ROUTES = {  # name: how it saves, and its loads
    "state_dict": (
        state_dict,
        {
            "strict": load_state_dict,
            "loose": lambda folder: load_state_dict(folder, strict=False),
            "assign": lambda folder: load_state_dict(folder, meta=True, assign=True),
        },
    ),
    "distributed": (distributed, {"load": lambda folder: load(stack, folder)}),
    "transformers": (
        lambda folder: pretrained(trained(llama()), folder, max_shard_size=4000),
        {
            "whole": Auto.from_pretrained,
            "device_map": lambda folder: Auto.from_pretrained(
                folder, device_map={**SPLIT, "model.layers.1": "disk"}, offload_folder=folder / "disk"
            ),
            "load": lambda folder: load(lambda: llama(seed=5), folder),
        },
    ),
    "plain_config": (
        with_plain_config,
        {
            "whole": Auto.from_pretrained,
            "given": lambda folder: transformers.LlamaForCausalLM.from_pretrained(folder, config=llama().config),
            "accelerate": lambda folder: accelerate.load_checkpoint_and_dispatch(llama(seed=5), folder),
        },
    ),
    "diffusers_lora": (diffusers_lora, {"load": load_diffusers_lora}),
    "encoder": (
        lambda folder: pretrained(trained(t5()), folder).encoder,
        {"part": transformers.T5EncoderModel.from_pretrained},
    ),
    "custom": (
        lambda folder: pretrained(trained(Custom(Custom.config_class())), folder),
        {"whole": Custom.from_pretrained},
    ),
    "own_adapter": (
        own_adapter,
        {
            "load_adapter": load_own_adapter,
            "from_pretrained": lambda folder: Auto.from_pretrained(folder / "adapter"),
            "peft": lambda folder: peft.PeftModel.from_pretrained(llama(), folder / "adapter"),
        },
    ),
    "peft": (
        lambda folder: pretrained(trained(peft.get_peft_model(on_saved_base(folder), lora())), folder / "adapter"),
        {
            "peft": lambda folder: peft.PeftModel.from_pretrained(llama(), folder / "adapter"),
            "auto": lambda folder: peft.AutoPeftModel.from_pretrained(folder / "adapter"),
            "load_adapter": load_own_adapter,
        },
    ),
    "named": (
        lambda folder: pretrained(trained(adapted(adapter_name="chat")), folder, safe_serialization=False),
        {"peft": lambda folder: peft.PeftModel.from_pretrained(llama(), folder, subfolder="chat")},
    ),
    "trainer": (
        lambda folder: train(trained(llama()), folder),
        {"resume": lambda folder: train(llama(seed=5), folder, "checkpoint-1")},
    ),
    "trainer_shards": (sharded_trainer, {"resume": lambda folder: train(llama(seed=5), folder, "checkpoint-1")}),
    "trainer_peft": (
        lambda folder: train(trained(adapted()), folder),
        {"resume": lambda folder: train(adapted(), folder, "checkpoint-1")},
    ),
    "diffusers": (
        lambda folder: pretrained(trained(unet()), folder),
        {"whole": diffusers.UNet2DModel.from_pretrained, "load": lambda folder: load(unet, folder)},
    ),
    "diffusers_shards": (
        lambda folder: pretrained(trained(unet()), folder, max_shard_size="20KB"),
        {"whole": lambda folder: diffusers.AutoModel.from_pretrained(str(folder))},
    ),
    "accelerate_state": (
        lambda folder: accelerator_steps(trained(stack()), lambda accelerator: accelerator.save_state(folder)),
        {"resume": lambda folder: accelerator_steps(stack(), lambda accelerator: accelerator.load_state(folder))},
    ),
    "accelerate_model": (
        accelerate_model,
        {
            "whole": lambda folder: dispatched(folder, {"": "cpu"}),
            "disk": lambda folder: dispatched(folder, {"0": "cpu", "1": "disk", "2": "cpu", "3": "cpu"}),
            "no_map": lambda folder: accelerate.load_checkpoint_and_dispatch(stack(), folder / "model"),
        },
    ),
    "lightning": (
        lightning_run,
        {
            "whole": lambda folder: Lit.load_from_checkpoint(folder / "2.ckpt"),
            "resume": lambda folder: fit(Lit(), folder / "again", 2, folder / "1.ckpt"),
        },
    ),
}
NEED_THE_IMPORT = [
    *("transformers.whole", "own_adapter.load_adapter", "own_adapter.from_pretrained"),
    *("peft.peft", "peft.auto", "named.peft", "diffusers.whole", "diffusers_lora.load"),
    *("plain_config.whole", "plain_config.given", "plain_config.accelerate", "encoder.part"),
]


def attempt(name, folder):
    route, load = name.split(".")
    try:
        return output(ROUTES[route][1][load](folder / route))
    except Exception:
        return traceback.format_exc()


def load_all(folder):
    assert "mhc_compile" not in sys.modules
    results = {f"{name} alone": attempt(name, folder) for name in NEED_THE_IMPORT}
    results["remote code"] = output(Auto.from_pretrained(folder / "transformers", trust_remote_code=True))
    assert "mhc_compile" in sys.modules

    for route, (_, loads) in ROUTES.items():
        results.update({f"{route}.{load}": attempt(f"{route}.{load}", folder) for load in loads})
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    load_all(Path(sys.argv[1]))
