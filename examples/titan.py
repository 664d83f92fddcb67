"""Pre-train torchtitan's llama3 with mHC, under its selective checkpointing, per-block compile and FSDP2.

torchrun --standalone --nproc-per-node 2 examples/titan.py FOLDER

torchtitan 0.3 is not edited. ``with_mhc`` wraps a ModelSpec's ``parallelize_fn``, which is all that its Trainer would
need too. That Trainer wants GPUs, so this script drives the spec itself, and also runs on the CPU. Run it again, and it
resumes from FOLDER.
"""

import dataclasses
import os
import types
from pathlib import Path
from typing import Annotated, Any

import spmd_types as spmd
import torch
import torch.distributed.checkpoint as dcp
import typer
from torch import Tensor, distributed, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.checkpointer import ModelWrapper
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed import ParallelDims, parallel_dims
from torchtitan.distributed.activation_checkpoint import SelectiveAC
from torchtitan.distributed.utils import get_spmd_context, set_spmd_backend
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.common.decoder_sharding import dense_param_placement
from torchtitan.models.llama3 import model_registry
from torchtitan.protocols.model_spec import ModelSpec
from torchtitan.protocols.sharding import ShardingConfig

import mhc_compile
from mhc_compile.lab import text

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH = 128


def inputs(model: Any, tokens: Tensor) -> dict[str, Any]:
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    is_causal = isinstance(model.config.first_attention.inner_attention, ScaledDotProductAttention.Config)
    masks = None if is_causal else model.get_attention_masks(positions)
    return {"tokens": tokens, "positions": positions, "attention_masks": masks}


def with_mhc(spec: ModelSpec) -> ModelSpec:
    """The model arrives on the meta device, and gets its mixers before anything wraps or shards it."""

    def parallelize(model: Any, **settings: Any) -> nn.Module:
        with torch.compiler.set_stance("force_eager"):  # torchtitan compiles its masks, which fails on that device
            example = inputs(model, torch.zeros(1, LENGTH, dtype=torch.long, device="meta"))
        mhc_compile.prepare(model, example)
        for block in model.layers.values():  # every rank has the whole mixers, before FSDP2 shards them
            whole = {name: dense_param_placement(tp=spmd.I) for name, _ in block.named_parameters(recurse=False)}
            block._sharding_config = ShardingConfig(state_shardings=whole)
        return spec.parallelize_fn(model, **settings)

    return dataclasses.replace(spec, parallelize_fn=parallelize)


def llama3(flavor: str, layers: int | None) -> ModelSpec:
    spec = model_registry(flavor)
    spec.model.layers = spec.model.layers[:layers]
    for layer in spec.model.layers if DEVICE == "cpu" else ():  # FlexAttention has no backward there
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return spec


def build(spec: ModelSpec, folder: Path, dtype: str) -> tuple[nn.Module, Any]:
    """What torchtitan's Trainer does. Returns the model, and the context to run it in."""
    parallel_dims.device_type = DEVICE  # it assumes "cuda" where it finds no accelerator
    parallelism, ranks = ParallelismConfig(), distributed.get_world_size()
    set_spmd_backend(parallelism.spmd_backend)
    dimensions = ParallelDims(1, ranks, cp=1, tp=1, pp=1, ep=1, world_size=ranks, spmd_backend=parallelism.spmd_backend)
    spec.model.update_from_config(config=types.SimpleNamespace(parallelism=parallelism))
    with torch.device("meta"):
        model = spec.model.build()
    model = spec.parallelize_fn(
        model,
        parallel_dims=dimensions,
        training=TrainingConfig(seq_len=LENGTH, mixed_precision_param=dtype),
        parallelism=parallelism,
        compile_config=CompileConfig(enable=True, backend="mhc"),
        ac_config=SelectiveAC.Config(),
        dump_folder=str(folder),
    )
    model.to_empty(device=DEVICE)
    with torch.no_grad():
        model.init_weights()  # this reaches the mixers too
    for unit in model.modules() if DEVICE == "cpu" else ():
        if isinstance(unit, FSDPModule):
            unit.set_force_sum_reduction_for_comms(True)  # gloo has no other
    return model, get_spmd_context(parallel_dims=dimensions)


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(**inputs(model, tokens[:, :-1]))
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def train(model: nn.Module, folder: Path, steps: int) -> None:
    optimizer, done = torch.optim.AdamW(mhc_compile.param_groups(model), lr=8e-4), torch.tensor(0)
    rank, ranks, source = distributed.get_rank(), distributed.get_world_size(), text.python_text()
    if (folder / ".metadata").is_file():
        moments = get_optimizer_state_dict(model, optimizer)
        dcp.load({"model": ModelWrapper(model), "optimizer": moments, "steps": done}, checkpoint_id=folder)
        set_optimizer_state_dict(model, optimizer, moments)
    for step in range(int(done), int(done) + steps):
        tokens = text.batch(source, 2 * ranks, LENGTH + 1, torch.Generator().manual_seed(step))[0]
        loss = loss_of(model, tokens.chunk(ranks)[rank].to(DEVICE)) / ranks  # torchtitan sums the ranks' gradients
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        distributed.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step + 1}: loss {total:.4f}")
    moments = get_optimizer_state_dict(model, optimizer)
    dcp.save({"model": ModelWrapper(model), "optimizer": moments, "steps": done + steps}, checkpoint_id=folder)


def main(
    folder: Annotated[Path, typer.Argument(help="Where the checkpoint is saved, and resumed from.")],
    steps: Annotated[int, typer.Option(min=1)] = 10,
    flavor: Annotated[str, typer.Option(help="One of torchtitan's sizes of llama3, such as 8B.")] = "debugmodel",
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only this many of its layers.")] = None,
) -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    model, context = build(with_mhc(llama3(flavor, layers)), folder, "bfloat16" if DEVICE == "cuda" else "float32")
    with context():
        train(model, folder, steps)
    distributed.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
