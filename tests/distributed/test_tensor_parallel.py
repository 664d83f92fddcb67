"""Tensor and sequence parallelism train the model that one process trains."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import mhc_compile
from tests.distributed.common import (
    assert_same_training,
    batch,
    compile_blocks,
    compile_nothing,
    compile_whole,
    full_batch,
    mesh,
    one_process,
    prepared,
    train,
)
from tests.models import Net, compiled, inputs


def parallelise(net, trunk, local, on=None, blocks="*"):
    """Megatron's plan. ``trunk`` is the trunk's placement, and with ``local`` the trunk is a plain tensor."""
    plan = {
        "embed": ColwiseParallel(output_layouts=trunk, use_local_output=local),
        f"blocks.{blocks}.*.up": ColwiseParallel(input_layouts=trunk),
        f"blocks.{blocks}.*.down": RowwiseParallel(output_layouts=trunk, use_local_output=local),
        "head": ColwiseParallel(input_layouts=trunk, output_layouts=Replicate(), use_local_output=False),
    }
    if trunk.is_shard():
        plan[f"blocks.{blocks}.*.norm"] = SequenceParallel(sequence_dim=trunk.dim, use_local_output=local)
    for block in net.blocks if not (local or trunk.is_shard()) else ():
        for branch in (block.attn, block.mlp):
            distribute_module(branch.norm, mesh())
    return parallelize_module(net, on or mesh(), plan)


def replicate_mixers(net):
    for block in net.blocks:
        distribute_module(block, mesh())


def break_branches(net):
    for block in net.blocks:
        block.mlp.breaks = True


def checkpoint_blocks(net):
    net.reentrant = False


def trains(trunk, local, *changes):
    net = prepared()
    expected = one_process(net)
    parallelise(net, trunk, local)
    for change in changes:
        change(net)
    assert_same_training(train(net, full_batch(net)), expected)


CASES = {
    "replicated_plain": (Replicate(), True, compile_whole),
    "replicated_dtensor": (Replicate(), False, compile_nothing),
    "sequence_plain": (Shard(1), True, checkpoint_blocks, compile_whole),
    "sequence_plain_with_breaks": (Shard(1), True, break_branches, compile_blocks),
    "sequence_plain_eager": (Shard(1), True, checkpoint_blocks, compile_nothing),
    "sequence_dtensor_eager": (Shard(1), False, compile_nothing),
    "sequence_dtensor": (Shard(1), False, compile_whole),
    "batch_dtensor_mixers": (Shard(0), False, replicate_mixers, checkpoint_blocks, compile_blocks),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_one_process(on_two_ranks, case):
    on_two_ranks(trains, *CASES[case])


@pytest.mark.inductor
def test_a_dtensor_trunk_between_inductor_graphs(on_two_ranks):
    on_two_ranks(trains, Shard(1), False, compile_blocks)


def trains_unevenly():
    net, x = prepared(1), inputs(3, 5)
    expected = one_process(net, x=x)
    assert_same_training(train(net, full_batch(parallelise(net, Shard(0), False), x)), expected)


def test_tokens_that_do_not_divide(on_two_ranks):
    on_two_ranks(trains_unevenly)


def trains_under_fsdp():
    net, grid = prepared(), init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    expected = one_process(net)
    compile_blocks(parallelise(net, Shard(1), True, grid["tensor"]))
    for module in (*net.blocks, net):
        fully_shard(module, mesh=grid["data"])
    assert_same_training(train(net, full_batch(net)), expected)


def test_with_fsdp_on_a_second_mesh_axis(on_two_ranks):
    on_two_ranks(trains_under_fsdp)


def channels(local):
    net = parallelise(prepared(1), Shard(2), local)
    for branch in (net.blocks[0].attn, net.blocks[0].mlp):
        branch.norm = torch.nn.Identity()
    net(batch())


def partial_sums(local):
    net = prepared(1)
    parallelize_module(net.blocks[0].attn.up, mesh(), ColwiseParallel())
    parallelize_module(net.blocks[0].attn.down, mesh(), RowwiseParallel(output_layouts=Partial()))
    net(batch())


def first_block_left_out(local):
    net = parallelise(prepared(), Shard(1), local, blocks="1")
    compile_blocks(net)
    net(batch())


def bare(local):
    compiled(parallelise(Net(1), Replicate(), local))(batch())


def prepared_late(local):
    mhc_compile.prepare(parallelise(Net(1), Shard(1), local), (batch(),))


def refuses(misuse, local, message):
    with pytest.raises(mhc_compile.MHCError, match=message):
        misuse(local)


@pytest.mark.parametrize(
    ("misuse", "local", "message"),
    [
        (channels, False, "sharded over channels"),
        (channels, True, "mixers are for 16 channels"),
        (partial_sums, True, "Partial"),
        (first_block_left_out, True, "disagree"),
        (bare, True, r"mhc_compile\.prepare"),
        (prepared_late, False, r"mhc_compile\.prepare"),
    ],
)
def test_refusals(on_two_ranks, misuse, local, message):
    on_two_ranks(refuses, misuse, local, message)
