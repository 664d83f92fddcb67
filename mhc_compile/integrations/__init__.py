"""One file for each library whose saving and loading would lose mixers. docs/integrations.md lists every patch."""

from mhc_compile.integrations import accelerate, diffusers, patching, peft, torch, transformers


def install() -> None:
    patching.after_import(
        {
            "torch.nn": torch.adapt_modules,
            "torch.distributed.checkpoint": torch.adapt_checkpoints,
            "torch.distributed.checkpoint.state_dict": torch.adapt_state_dicts,
            "transformers.modeling_utils": transformers.adapt_models,
            "transformers.trainer_utils": transformers.adapt_trainer,
            "peft": peft.adapt,
            "accelerate": accelerate.adapt,
            "diffusers.models.modeling_utils": diffusers.adapt_models,
            "diffusers.training_utils": diffusers.adapt_averages,
            "diffusers.loaders.peft": diffusers.adapt_adapters,
        }
    )
