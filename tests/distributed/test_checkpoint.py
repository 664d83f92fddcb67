"""torch.distributed.checkpoint moves a run between one process and two."""

from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import mhc_compile
from mhc_compile.model.plan import PLAN_KEY, plan_of
from tests.distributed.common import data_parallel, full_batch, prepared, shard
from tests.models import by_hand, compiled
from tests.oracles.by_hand import assert_same, stored_plan

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def steps(optimizer, backward, count):
    losses = []
    for _ in range(count):
        losses.append(backward())
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.02, eps=1e-4)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, folder):
    optimizer = adam(model)
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return optimizer


def another():
    """The same architecture, with other values in every parameter."""
    net = prepared()
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    return net


def sharded(net):
    net.blocks = nn.ModuleList(map(compiled, net.blocks))
    return shard(net)


def replicated(net):
    return compiled(DDP(net))


def middle_leg(wrap, source, target, expected):
    model = wrap(another())
    optimizer = resume(model, source)
    assert_same(steps(optimizer, data_parallel(model), 2), torch.tensor(expected))
    dcp.save(state_of(model, optimizer), checkpoint_id=target)


@pytest.mark.parametrize("wrap", [sharded, replicated])
def test_from_one_process_to_two_and_back(on_two_ranks, wrap, tmp_path):
    reference = prepared()
    expected = steps(adam(reference), full_batch(lambda x: by_hand(reference, x)), 6)
    net = prepared()
    steps(optimizer := adam(net), full_batch(net), 2)
    dcp.save(state_of(net, optimizer), checkpoint_id=tmp_path / "one")
    on_two_ranks(middle_leg, wrap, tmp_path / "one", tmp_path / "two", expected[2:4].tolist())
    net = another()
    assert_same(steps(resume(net, tmp_path / "two"), full_batch(net), 2), expected[4:])
    assert_same(dict(net.named_parameters()), dict(reference.named_parameters()), 1e-3)


def refuses_another_plan(wrap):
    with pytest.raises(mhc_compile.MHCError, match="iterations=10"):
        set_model_state_dict(wrap(prepared()), prepared(iterations=10).state_dict())


@pytest.mark.parametrize("wrap", [compiled, replicated])
def test_another_architecture_is_refused_behind_a_wrapper(on_two_ranks, wrap):
    on_two_ranks(refuses_another_plan, wrap)


def takes_a_broadcast(wrap):
    source, first = prepared(), torch.distributed.get_rank() == 0
    for module in source.blocks:
        plan = plan_of(module)
        vars(module)[PLAN_KEY] = replace(plan, slots=tuple(replace(slot, early=True) for slot in plan.slots))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for net in (mhc_compile.remove(another()), another()):
        set_model_state_dict(wrap(net), source.state_dict() if first else {}, options=options)
        assert stored_plan(net) == stored_plan(source)
        assert_same(get_model_state_dict(net, options=StateDictOptions(full_state_dict=True)), source.state_dict())


@pytest.mark.parametrize("wrap", [shard, DDP])
def test_rank_0_sends_plans_and_new_mixers(on_two_ranks, wrap):
    on_two_ranks(takes_a_broadcast, wrap)
