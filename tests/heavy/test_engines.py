"""DeepSpeed, torchtitan and the slower routes of other engines train, save and resume as one process does."""

import sys

import pytest
import torch
from torch import distributed

import mhc_compile
from mhc_compile import MHCError
from tests import ROOT
from tests.distributed.common import assert_same_training, own_share, train, values
from tests.distributed.engines import ADAM, TOKENS, assert_as_one_process, llama, loss_of
from tests.distributed.test_engines import with_accelerate, with_lightning, with_trainer
from tests.oracles.by_hand import assert_same


@pytest.mark.parametrize("engine", [with_trainer, with_accelerate])
def test_fsdp1(engine, on_two_ranks, tmp_path):
    on_two_ranks(engine, tmp_path, 1)


def test_lightning_with_a_distributed_checkpoint(on_two_ranks, tmp_path):
    on_two_ranks(with_lightning, tmp_path, False)


def zero_config(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, with nothing to build
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    buckets = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}  # the defaults take gigabytes
    return {"train_batch_size": 4, "zero_optimization": {"stage": stage, **buckets}}


def zero(model, stage):
    import deepspeed

    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, config=zero_config(stage) | {"gradient_clipping": 1.0}
    )[0]


def with_deepspeed(folder, stage, compiled):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for seed in (1, 2):  # one step in each of two runs
        model = llama(seed)
        if compiled:
            model.compile(backend="mhc")
        engine = zero(model, stage)
        if seed == 2:
            engine.load_checkpoint(folder)
        engine.backward(loss_of(engine, own_share(TOKENS)))
        engine.step()
        engine.save_checkpoint(folder)
    assert_as_one_process(model, clip=1.0)
    loaded = mhc_compile.load(mhc_compile.remove(llama(3)), get_fp32_state_dict_from_zero_checkpoint(folder))
    assert_as_one_process(loaded, clip=1.0)


@pytest.mark.parametrize(("stage", "compiled"), [(1, False), (2, False), (2, True)])
def test_deepspeed(stage, compiled, on_two_ranks, tmp_path):
    on_two_ranks(with_deepspeed, tmp_path, stage, compiled)


def deepspeed_refusals():
    with pytest.raises(MHCError, match=r"ZeRO-3.*FSDP2"):
        zero(model := llama(), 3)
    torch.testing.assert_close(values(model), values(llama()))
    engine = zero(model := mhc_compile.remove(llama()), 2)
    for attach in (lambda: mhc_compile.prepare(model, (TOKENS,)), lambda: model.load_state_dict(llama().state_dict())):
        with pytest.raises(MHCError, match=r"before deepspeed\.initialize"):
            attach()
    assert not list(mhc_compile.named_parameters(engine))


def test_deepspeed_refusals(on_two_ranks):
    on_two_ranks(deepspeed_refusals)


def with_torchtitan(folder):
    sys.path.insert(0, str(ROOT / "examples"))
    import titan

    spec = titan.llama3("debugmodel", 2)
    model, context = titan.build(titan.with_mhc(spec), folder, "float32")
    with context():
        trains_as_one_process(titan, spec, model, folder)


def trains_as_one_process(titan, spec, model, folder):
    tokens = torch.randint(256, (4, 17), generator=torch.Generator().manual_seed(0))

    def twin():
        (plain := spec.model.build()).init_weights()
        return mhc_compile.load(
            plain, {key: getattr(item, "full_tensor", item.clone)() for key, item in model.state_dict().items()}
        )

    fresh = twin()
    assert_same(titan.loss_of(fresh, tokens), titan.loss_of(mhc_compile.remove(fresh), tokens))
    for _, parameter in mhc_compile.named_parameters(model):
        parameter.to_local().data.normal_(0, 0.1, generator=torch.Generator().manual_seed(distributed.get_rank()))

    def backward(net, rows, share):
        (loss := titan.loss_of(net, rows) * share).backward()
        if share != 1:
            distributed.all_reduce(loss := loss.detach())
        return loss.detach()

    alone = twin()
    expected = train(alone, lambda: backward(alone, tokens, 1))
    assert_same_training(train(model, lambda: backward(model, own_share(tokens), 0.5)), expected)

    titan.LENGTH = 16
    start = {key: item.clone() for key, item in model.state_dict().items()}
    titan.train(model, folder / "whole", 2)
    expected = values(model)
    for _ in range(2):  # the second run starts from the first one's checkpoint alone
        model.load_state_dict(start)
        titan.train(model, folder / "split", 1)
    torch.testing.assert_close(values(model), expected)
    torch.testing.assert_close(values(mhc_compile.load(spec.model.build(), folder / "split")), expected)


def test_torchtitan(on_two_ranks, tmp_path):
    on_two_ranks(with_torchtitan, tmp_path)


def test_torchtitan_is_prepared_past_flex_attention(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import titan

    monkeypatch.setattr(titan, "DEVICE", "cuda")
    spec = titan.llama3("8B", None)
    spec.parallelize_fn = lambda model: model
    with torch.device("meta"):
        model = spec.model.build()
    assert len(list(mhc_compile.named_parameters(titan.with_mhc(spec).parallelize_fn(model)))) == 3 * 65
