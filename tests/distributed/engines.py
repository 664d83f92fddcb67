"""A small Llama under other people's engines: two steps, in one run or resumed after the first, against one process."""

import contextlib
import copy
import functools
import os
from unittest import mock

import torch
from torch import distributed
from torch.distributed.fsdp._flat_param import FlatParamHandle

import mhc_compile
from tests.distributed.common import assert_same_training, values
from tests.oracles.by_hand import randomise

TOKENS = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(3))
ADAM = {"lr": 0.5, "eps": 0.1, "weight_decay": 0.0}  # with a large eps, rounding cannot flip an update


@functools.cache
def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.3, use_cache=False))
    return mhc_compile.prepare(model, (TOKENS,))


def llama(seed=1):
    return randomise(copy.deepcopy(_llama()), seed)


def loss_of(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


@functools.cache
def one_process(clip, sgd):
    parameters = (model := llama()).parameters()
    optimizer = torch.optim.SGD(parameters, ADAM["lr"]) if sgd else torch.optim.AdamW(parameters, **ADAM)
    for _ in range(2):
        loss_of(model, TOKENS).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return updates(model)


def updates(model):
    start = values(llama())
    return {name: value - start[name] for name, value in values(model).items()}


def assert_as_one_process(model, clip=float("inf"), sgd=False):
    assert_same_training(updates(model), one_process(clip, sgd))


def reloaded(folder):
    distributed.barrier()
    return type(_llama()).from_pretrained(folder)


@contextlib.contextmanager
def launched(**environment):
    """As under ``accelerate launch``. accelerate offers FSDP only on accelerators, so its state is told to use it."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    build = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        build(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            for state in (self, PartialState()):
                state.distributed_type, state.device = DistributedType.FSDP, torch.device("cpu")

    try:
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(AcceleratorState, "__init__", with_fsdp),
            # Offloading a state dict from the CPU to the CPU makes FSDP1 lose later updates, of any model.
            mock.patch.object(FlatParamHandle, "to_cpu", contextlib.nullcontext),
        ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def with_trainer(folder, **options):
    """Train, save and resume, from a model that ``from_pretrained`` gave."""
    from transformers import Trainer, TrainingArguments

    for seed, checkpoint in [(1, None), (2, str(folder / "checkpoint-1"))]:
        llama(seed).save_pretrained(folder / f"start{seed}")
        distributed.barrier()
        with launched():
            arguments = TrainingArguments(
                folder,
                **{"use_cpu": True, "disable_tqdm": True, "report_to": [], **copy.deepcopy(options)},
                **{"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2},
                **{"learning_rate": ADAM["lr"], "adam_epsilon": ADAM["eps"], "lr_scheduler_type": "constant"},
            )
            data = [{"input_ids": row, "labels": row} for row in TOKENS]
            trainer = Trainer(reloaded(folder / f"start{seed}"), arguments, train_dataset=data)
            trainer.train(checkpoint)
            assert trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
            if trainer.is_fsdp_enabled:
                trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
            trainer.save_model(folder / f"end{seed}")
        assert_as_one_process(reloaded(folder / f"end{seed}"), clip=1.0, sgd=options.get("optim") == "sgd")
