"""transformers' Trainer and Accelerate train, evaluate, save and resume on two ranks."""

import contextlib
import copy
import functools
from importlib.util import find_spec

import pytest
import torch

import mhc_compile
from tests.distributed.common import RATE, assert_same_training, batch, own_share, prepared, train, values
from tests.models import by_hand
from tests.oracles.by_hand import assert_same, randomise

pytestmark = pytest.mark.skipif(
    not (find_spec("transformers") and find_spec("accelerate")), reason="needs both libraries"
)

TOKENS = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(3))


@functools.cache
def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3, use_cache=False))
    return randomise(mhc_compile.prepare(model, (TOKENS,)))


def llama(seed=1):
    model = randomise(copy.deepcopy(_llama()), seed)
    model.compile(backend="mhc")
    return model


@functools.cache
def one_process():
    """Three losses, and the updates of the two steps between them."""
    model = llama()

    def backward():
        (loss := model(TOKENS, labels=TOKENS).loss).backward()
        return loss.detach()

    return train(model, backward) | {"loss 2": backward()}


def assert_as_one_process(model, losses):
    start = values(_llama())
    actual = {name: value - start[name] for name, value in values(model).items()}
    assert_same_training(
        actual | {f"loss {step}": torch.tensor(loss) for step, loss in enumerate(losses)}, one_process()
    )


@contextlib.contextmanager
def accelerate_state():
    from accelerate.state import AcceleratorState

    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@accelerate_state()
def with_trainer(folder):
    from transformers import Trainer, TrainingArguments

    def trainer(model):
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            max_steps=2,
            optim="sgd",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_steps=1,
            logging_steps=1,
            disable_tqdm=True,
            report_to=[],
        )
        assert arguments.world_size == 2
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        return Trainer(model, arguments, train_dataset=data, eval_dataset=data)

    for seed, checkpoint in [(1, None), (2, str(folder / "checkpoint-1"))]:
        run = trainer(model := llama(seed))
        run.train(checkpoint)
        torch.distributed.barrier()
        losses = [entry["loss"] for entry in run.state.log_history if "loss" in entry]
        assert_as_one_process(model, [*losses, run.evaluate()["eval_loss"]])


def test_trainer(on_two_ranks, tmp_path):
    on_two_ranks(with_trainer, tmp_path)


@accelerate_state()
def with_accelerate(folder):
    from accelerate import Accelerator

    share, losses = own_share(TOKENS), []
    for seed in (1, 2):  # one step in each of two runs
        accelerator, model = Accelerator(cpu=True), llama(seed)
        wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE))
        assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
        if losses:
            accelerator.load_state(folder, map_location="cpu")
        accelerator.backward(loss := wrapped(share, labels=share).loss)
        optimizer.step()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
        accelerator.wait_for_everyone()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
    with torch.no_grad():
        losses.append(accelerator.reduce(wrapped.eval()(share, labels=share).loss, "mean").item())
    assert_as_one_process(model, losses)


def test_accelerate(on_two_ranks, tmp_path):
    on_two_ranks(with_accelerate, tmp_path)


@accelerate_state()
def with_mixed_precision():
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True, mixed_precision="bf16"), prepared()
    net.compile(backend="mhc")
    wrapped, expected = accelerator.prepare(net), by_hand(net, batch())
    assert_same(wrapped(batch()), expected, 3e-2)
    assert_same(accelerator.unwrap_model(wrapped, keep_fp32_wrapper=False)(batch()), expected)


def test_accelerate_wraps_and_unwraps_forward_for_autocast(on_two_ranks):
    on_two_ranks(with_mixed_precision)
