"""FSDP2 trains the model that one process trains."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mhc_compile
from mhc_compile import MHCError, initialize
from tests.distributed.common import (
    assert_same_training,
    batch,
    compile_blocks,
    compile_nothing,
    compile_whole,
    data_parallel,
    loss_of,
    mesh,
    one_process,
    own_share,
    prepared,
    shard,
    train,
    values,
    whole,
)
from tests.models import WIDTH, Block, Net, compiled, mixed
from tests.oracles.by_hand import Chain, assert_same


def checkpoint_around(net):
    net.reentrant = False


def checkpoint_within(net):
    net.blocks = nn.ModuleList(map(checkpoint_wrapper, net.blocks))


def trains(*changes):
    net = prepared()
    expected = one_process(net)
    for change in changes:
        change(net)
    assert_same_training(train(net, data_parallel(net)), expected)


@pytest.mark.parametrize(
    "changes",
    [
        (shard, compile_whole),
        (checkpoint_around, shard, compile_whole),
        (checkpoint_around, compile_blocks, shard),
        (shard, compile_nothing),
        pytest.param((checkpoint_within, compile_blocks, shard), marks=pytest.mark.inductor),
    ],
    ids=lambda changes: "-".join(change.__name__ for change in changes),
)
def test_equals_one_process(on_two_ranks, changes):
    on_two_ranks(trains, *changes)


class PostNorm(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(super().forward(x))


def post_norm_by_hand(net, x):
    chain = Chain(net.embed(x), net.blocks[0])
    for block in net.blocks:
        chain.site(block.attn(chain.hidden), block, "mhc0")
        chain.site(block.mlp(chain.hidden), block, "mhc1")
        chain.apply(block.norm)
    return net.head(chain.hidden)


def trains_post_norm():
    net = Net(0)
    net.blocks.extend([PostNorm(), PostNorm()])
    expected = one_process(mixed(net), post_norm_by_hand)
    assert_same_training(train(net, data_parallel(shard(net))), expected)


def test_a_norm_on_the_trunk_has_its_weights_for_the_streams_backward(on_two_ranks):
    on_two_ranks(trains_post_norm)


def matches_bfloat16(pure, compile_net):
    """The reference is one process with everything in bfloat16, run on each rank's half of the batch."""
    net = prepared()
    reference, expected = copy.deepcopy(net).bfloat16(), {}
    for half in batch().bfloat16().chunk(2):
        reference.zero_grad()
        loss = loss_of(reference(half))
        loss.backward()
        expected.setdefault("losses", []).append(loss.detach())
        for name, parameter in reference.named_parameters():
            expected[name] = expected.get(name, 0) + parameter.grad.float() / 2
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    checkpoint_around(net)
    compile_net(shard(net.bfloat16() if pure else net, mp_policy=policy))
    loss = loss_of(net(own_share(batch())))
    loss.backward()
    assert loss == own_share(torch.stack(expected.pop("losses")))
    gradients = {name: whole(parameter.grad) for name, parameter in net.named_parameters()}
    assert {gradient.dtype for gradient in gradients.values()} == {torch.bfloat16 if pure else torch.float32}
    assert_same_training(gradients, expected, 2e-2)


@pytest.mark.parametrize(
    ("pure", "compile_net"), [(False, compile_blocks), (True, compile_whole)], ids=["mixed", "pure"]
)
def test_bfloat16(on_two_ranks, pure, compile_net):
    on_two_ranks(matches_bfloat16, pure, compile_net)


def starts_from_meta():
    plain = Net(2)
    with torch.device("meta"):
        net = mhc_compile.prepare(Net(2), (torch.empty(2, 6, 5),))
    compile_blocks(shard(net))
    with pytest.raises(MHCError, match="to_empty"):
        initialize(net)
    net.to_empty(device="cpu")
    with torch.no_grad():
        for name, parameter in net.named_parameters():
            parameter.fill_(torch.nan)
            if "mhc" not in name:
                parameter.to_local().copy_(own_share(plain.get_parameter(name)))
    assert initialize(net) is net
    output = plain(batch())
    mhc_compile.prepare(plain, (batch(),))
    assert_same(values(net), values(plain), 0)
    with torch.no_grad():
        assert_same(net(batch()), output)
    initialize(net)  # the root is gathered now
    assert_same_training(train(net, data_parallel(net)), one_process(plain))


def test_meta_prepare_shard_to_empty_initialize(on_two_ranks):
    on_two_ranks(starts_from_meta)


def test_initialize_without_sharding():
    net = prepared()
    fresh = mhc_compile.prepare(mhc_compile.remove(copy.deepcopy(net)), (batch(),))
    assert_same(values(initialize(net)), values(fresh), 0)
    for wrong, message in [(Net(), r"mhc_compile\.prepare"), (print, r"nn\.Module")]:
        with pytest.raises(MHCError, match=message):
            initialize(wrong)


def bare():
    compiled(shard(Net(1)))(batch())


def prepared_late():
    mhc_compile.prepare(shard(Net(1)), (batch(),))


def loaded_late():
    net = shard(Net(2))
    mhc_compile.load(net, {key: value for key, value in prepared().state_dict().items() if "mhc" in key})
    net(batch())


def ignored():
    net = prepared()
    shard(net, ignored_params={parameter for _, parameter in mhc_compile.named_parameters(net)})(batch())


def shard_branches():
    net = prepared()
    for module in (net.embed, net.head):
        fully_shard(module, mesh=mesh())
    return net


def not_the_root():
    shard_branches()(batch())


def opener_skipped():
    shard(prepared())(batch(), skip="0")


def refuses(misuse, message):
    with pytest.raises(MHCError, match=message):
        misuse()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (bare, r"mhc_compile\.prepare"),
        (prepared_late, r"mhc_compile\.prepare"),
        (loaded_late, r"mhc_compile\.prepare"),
        (ignored, "ignored_params"),
        (not_the_root, "on the whole model"),
        (opener_skipped, "while it is sharded"),
    ],
)
def test_mixers_that_would_drift_are_refused(on_two_ranks, misuse, message):
    on_two_ranks(refuses, misuse, message)


def trains_replicated():
    expected, net = one_process(prepared()), replicate(shard_branches())
    assert_same_training(train(net, data_parallel(net)), expected)


def test_replicate_may_keep_the_mixers_equal_instead(on_two_ranks):
    on_two_ranks(trains_replicated)
