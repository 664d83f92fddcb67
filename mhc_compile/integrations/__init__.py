"""One file for each library whose saving and loading would lose mixers, and the table of what we patch in them."""

from mhc_compile.compat import checkpoints
from mhc_compile.integrations import accelerate, deepspeed, diffusers, lightning, patching, peft, torch, transformers
from mhc_compile.integrations.patching import Library

LIBRARIES = [
    Library("torch", "2.11", "3", {"torch.nn.modules.module:Module.load_state_dict": torch.load_state_dict}),
    Library(
        "torch.distributed.checkpoint",
        "2.11",
        "3",
        {checkpoints.LOAD: torch.load_in_place, checkpoints.SET_MODEL: torch.set_model_state},
    ),
    Library(
        "transformers",
        "5.6",
        "6",
        {
            "transformers.modeling_utils:PreTrainedModel.save_pretrained": transformers.save_pretrained,
            "transformers.modeling_utils:PreTrainedModel.from_pretrained": transformers.from_pretrained,
            "transformers.modeling_utils:PreTrainedModel._load_pretrained_model": transformers.load_weights,
            "transformers.integrations.peft:PeftAdapterMixin.load_adapter": transformers.load_adapter,
            "transformers.trainer_utils:load_sharded_checkpoint": transformers.load_shards,
        },
        {"transformers.fusion_mapping": transformers.accept_mark},
        {"transformers.distributed.mixin:DistributedMixin.maybe_distribute_model": transformers.distribute},
    ),
    Library(
        "peft",
        "0.15",
        "1",
        {
            "peft.utils.save_and_load:get_peft_model_state_dict": peft.get_state,
            "peft.utils.save_and_load:set_peft_model_state_dict": peft.set_state,
            "peft.utils.save_and_load:load_peft_weights": peft.load_weights,
            "peft.utils.hotswap:hotswap_adapter_from_state_dict": peft.hotswap,
            "peft.config:PeftConfigMixin.from_json_file": peft.read_config,
            "peft.peft_model:PeftModel.save_pretrained": peft.save_pretrained,
            "peft.peft_model:PeftModel.from_pretrained": peft.from_pretrained,
            "peft.peft_model:PeftModel.load_adapter": peft.load_adapter,
            "peft.tuners.tuners_utils:BaseTuner.inject_adapter": peft.inject_adapter,
        },
    ),
    Library(
        "diffusers",
        "0.35",
        "1",
        {
            "diffusers.configuration_utils:ConfigMixin.to_json_string": diffusers.write_config,
            "diffusers.configuration_utils:ConfigMixin._dict_from_json_file": diffusers.read_config,
            "diffusers.models.modeling_utils:ModelMixin._load_pretrained_model": diffusers.load_weights,
            "diffusers.training_utils:EMAModel.save_pretrained": diffusers.save_average,
            "diffusers.loaders.peft:PeftAdapterMixin.save_lora_adapter": diffusers.save_adapter,
            "diffusers.loaders.single_file_utils:load_single_file_checkpoint": diffusers.read_single_file,
        },
    ),
    Library(
        "accelerate",
        "1.0",
        "2",
        {
            "accelerate.utils.modeling:load_checkpoint_in_model": accelerate.load_checkpoint,
            "accelerate.utils.modeling:load_state_dict": accelerate.read_shard,
            "accelerate.utils.modeling:check_device_map": accelerate.check_device_map,
            "accelerate.utils.modeling:named_module_tensors": accelerate.offloaded_tensors,
            "accelerate.hooks:AlignDevicesHook.init_hook": accelerate.init_hook,
            "accelerate.utils.other:extract_model_from_parallel": accelerate.unwrap_model,
        },
        newer={"accelerate.utils.fsdp_utils:fsdp2_load_full_state_dict": accelerate.load_into_shards},
    ),
    Library("deepspeed", "0.20", "1", {"deepspeed.runtime.engine:DeepSpeedEngine.__init__": deepspeed.build_engine}),
    *(
        Library(
            name, "2.3", "3", {f"{name}.strategies.model_parallel:_load_raw_module_state": lightning.load_module_state}
        )
        for name in ("lightning.fabric", "lightning_fabric")
    ),
]


def install() -> None:
    patching.install(LIBRARIES)
