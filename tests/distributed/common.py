"""The model and batch of the distributed tests, and what one process makes of them, written out by hand."""

import copy
import functools

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from mhc_compile.compat.modules import plain_path
from tests.models import Net, by_hand, inputs, mixed
from tests.oracles.by_hand import assert_same

RATE = 0.5


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


@functools.cache
def _prepared(depth, options):
    torch.manual_seed(0)
    return mixed(Net(depth), **dict(options))


def prepared(depth=2, **options):
    """A net with random mixers, the same in every process. Copying one saves tracing it again."""
    return copy.deepcopy(_prepared(depth, tuple(options.items())))


def batch():
    return inputs(4, 6)


def own_share(tensor, dim=0):
    return tensor.chunk(2, dim)[distributed.get_rank()].contiguous()


def loss_of(output):
    return (whole(output).float() - 1).square().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def values(model):
    return {plain_path(name): whole(value.detach()).clone() for name, value in model.named_parameters()}


def train(model, backward, steps=2):
    """Each step's loss and each parameter's update. ``backward`` fills the gradients and returns the loss."""
    before, result = values(model), {}
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(steps):
        result[f"loss {step}"] = backward()
        optimizer.step()
        optimizer.zero_grad()
    return result | {name: value - before[name] for name, value in values(model).items()}


def full_batch(run, x=None):
    def backward():
        loss = loss_of(run(batch() if x is None else x))
        loss.backward()
        return loss.detach()

    return backward


def data_parallel(run):
    def backward():
        loss = full_batch(run, own_share(batch()))()
        distributed.all_reduce(loss)
        return loss / 2

    return backward


def one_process(net, forward=by_hand, x=None):
    net = copy.deepcopy(net)
    return train(net, full_batch(functools.partial(forward, net), x))


def assert_same_training(actual, expected, tolerance=2e-3):
    """Updates are small, so each is judged against its own size."""
    assert any("mhc" in name for name in expected)
    sizes = {name: max(value.abs().max().item(), 1e-3) for name, value in expected.items()}
    assert actual.keys() == expected.keys()
    assert_same(
        *({name: side[name].float() / size for name, size in sizes.items()} for side in (actual, expected)), tolerance
    )


def shard(net, **keywords):
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh(), **keywords)
    return net


def compile_whole(net):
    net.compile(backend="mhc")


def compile_blocks(net):
    for block in net.blocks:
        block.compile(backend="mhc")


def compile_nothing(net):
    pass
