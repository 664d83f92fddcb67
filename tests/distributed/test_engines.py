"""Trainer, accelerate, transformers' own parallelism and Lightning train, save and resume as one process does."""

import pytest
import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import mhc_compile
from mhc_compile import MHCError
from tests.distributed import engines
from tests.distributed.common import mesh, own_share, values
from tests.distributed.engines import ADAM, TOKENS, assert_as_one_process, launched, llama, loss_of, reloaded
from tests.oracles.by_hand import assert_same


def shard(model):
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh())
    return model


def with_trainer(folder, version):
    """On the CPU, FSDP1 cannot synchronise modules, and does not resume AdamW from one file even for a plain model."""
    first = {"optim": "sgd", "fsdp_config": {"version": 1, "sync_module_states": False}}
    engines.with_trainer(folder, fsdp=True, **(first if version == 1 else {}))


def test_trainer_with_fsdp2(on_two_ranks, tmp_path):
    on_two_ranks(with_trainer, tmp_path, 2)


def with_accelerate(folder, version):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    defaults = {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}
    defaults |= {"FSDP_USE_ORIG_PARAMS": "true"} if version == 1 else {"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    for seed in (1, 2):
        with launched(FSDP_VERSION=str(version), **defaults):
            accelerator, model = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin()), llama(seed)
            model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAM))
            for step in range(seed):
                if step:  # under FSDP1, accelerate loads only the state that the optimizer already has
                    accelerator.load_state(folder / "1")
                accelerator.backward(loss_of(model, own_share(TOKENS)))
                optimizer.step()
                optimizer.zero_grad()
            accelerator.save_state(folder / str(seed))
            state = accelerator.get_state_dict(model)
            accelerator.unwrap_model(model).save_pretrained(folder / "end", state_dict=state)
    assert_as_one_process(reloaded(folder / "end"))


def test_accelerate_with_fsdp2(on_two_ranks, tmp_path):
    on_two_ranks(with_accelerate, tmp_path, 2)


def natively(folder, size):
    from transformers.distributed import DistributedConfig

    llama().save_pretrained(folder / "0")
    distributed.barrier()
    state = None
    for step in range(2):
        model = type(llama()).from_pretrained(folder / str(step), distributed_config=DistributedConfig(**{size: 2}))
        optimizer = torch.optim.AdamW(model.train().parameters(), **ADAM)
        if state is not None:
            optimizer.load_state_dict(state)
        with torch.no_grad():
            assert_same(model(TOKENS).logits, reloaded(folder / str(step))(TOKENS).logits)
        loss_of(model, own_share(TOKENS) if size == "fsdp_size" else TOKENS).backward()
        optimizer.step()
        model.save_pretrained(folder / str(step + 1))
        state = optimizer.state_dict()
    assert_as_one_process(reloaded(folder / "2"))


@pytest.mark.parametrize("size", ["tp_size", "fsdp_size"])
def test_transformers_own_parallelism(size, on_two_ranks, tmp_path):
    on_two_ranks(natively, tmp_path, size)


def with_lightning(folder, one_file):
    import lightning
    from lightning.fabric.strategies.model_parallel import _load_raw_module_state
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Lit(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net = llama(seed)

        def configure_model(self):
            shard(self.net)

        def training_step(self, batch):
            return loss_of(self.net, own_share(TOKENS))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), **ADAM)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    for steps in (1, 2):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=not one_file)
        trainer = lightning.Trainer(
            **{"accelerator": "cpu", "devices": 2, "strategy": strategy, "plugins": [TorchElasticEnvironment()]},
            **{"max_epochs": steps, "enable_checkpointing": False, **quiet},
        )
        trainer.fit(model := Lit(steps), [0], ckpt_path=folder / "1" if steps == 2 else None)
        trainer.save_checkpoint(folder / str(steps))
    assert_as_one_process(model.net)
    with pytest.raises(MHCError, match="before you shard"):
        _load_raw_module_state(llama().state_dict(), shard(mhc_compile.remove(llama())), 2)


def test_lightning_with_one_file(on_two_ranks, tmp_path):
    on_two_ranks(with_lightning, tmp_path, True)


def broadcast():
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, cpu_offload=True)
    for model in (shard(llama(2)), mhc_compile.remove(llama())):
        set_model_state_dict(model, {} if distributed.get_rank() else llama().state_dict(), options=options)
        torch.testing.assert_close(values(model), values(llama()), rtol=0, atol=0)


def test_a_state_dict_from_rank_0(on_two_ranks):
    on_two_ranks(broadcast)
