"""FullyShardedDataParallel trains the model that one process trains."""

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from mhc_compile import MHCError
from tests.distributed.common import (
    RATE,
    assert_same_training,
    compile_blocks,
    compile_nothing,
    data_parallel,
    one_process,
    prepared,
    values,
)
from tests.models import Net


def wrap(net, original=True):
    policy = ModuleWrapPolicy({type(net.blocks[0])})
    return FullyShardedDataParallel(
        net, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=original
    )


def trains(original, change):
    expected, before = one_process(net := prepared()), values(net)
    change(net)
    optimizer, result = torch.optim.SGD((model := wrap(net, original)).parameters(), RATE), {}
    for step in range(2):
        result[f"loss {step}"] = data_parallel(model)()
        optimizer.step()
        optimizer.zero_grad()
    state = model.state_dict()
    assert_same_training(result | {name: state[name] - value for name, value in before.items()}, expected)
    (again := wrap(prepared(), original)).load_state_dict(state)
    torch.testing.assert_close(again.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(MHCError, match="before you shard"):
        wrap(Net(2), original).load_state_dict(state, strict=False)


@pytest.mark.parametrize(
    ("original", "change"), [(True, compile_nothing), (False, compile_nothing), (True, compile_blocks)]
)
def test_trains_and_loads(on_two_ranks, original, change):
    on_two_ranks(trains, original, change)
