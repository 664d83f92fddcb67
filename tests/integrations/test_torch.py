"""load_state_dict and torch.distributed.checkpoint."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

import mhc_compile
from mhc_compile import MHCError
from tests.models import Net, compiled, inputs, mixed, untouched
from tests.oracles.by_hand import assert_same, randomise

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def trained():
    return mixed(Net(depth=2))


def assert_equal(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_the_mixers_join_the_optimizer(trained):
    net = Net(depth=2)
    optimizer = torch.optim.Adam(net.parameters())
    net.load_state_dict(state_dict=trained.state_dict())
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, net.parameters()))
    assert_equal(net, trained)


@pytest.mark.parametrize("options", [StateDictOptions(), StateDictOptions(full_state_dict=True)])
def test_behind_a_wrapper(options, trained):
    set_model_state_dict(compiled(net := Net(depth=2)), trained.state_dict(), options=options)
    assert_equal(net, trained)


def test_one_model_of_two(trained):
    pair = nn.ModuleDict({"student": Net(depth=2), "teacher": mixed(Net(depth=1), streams=2)})
    with untouched(pair.teacher):
        pair.load_state_dict(trained.state_dict(prefix="student."), strict=False)
    assert_same(pair.student(inputs()), trained(inputs()))


def test_fewer_blocks_take_their_part(trained):
    report = (net := Net(depth=1)).load_state_dict(trained.state_dict(), strict=False)
    assert not report.missing_keys
    assert all(key.startswith("blocks.1.") for key in report.unexpected_keys)
    assert_same(net(inputs()), trained(inputs(), skip="1"))


def test_a_model_with_more_sites_takes_the_checkpoints(trained):
    fewer = Net(depth=2)
    mixed(nn.Sequential(fewer.embed, fewer.blocks[0]))
    state = fewer.state_dict()
    (net := copy.deepcopy(trained)).load_state_dict(state)
    assert not list(mhc_compile.named_parameters(net.blocks[1]))
    assert_equal(net.blocks, fewer.blocks)


def test_shards_in_any_order_fill_a_prepared_model(trained):
    net = randomise(copy.deepcopy(trained), seed=9)
    for key, value in reversed(trained.state_dict().items()):
        net.load_state_dict({key: value}, strict=False)
    assert_equal(net, trained)


def test_plain_weights_into_a_shared_block():
    net = Net(depth=2)
    net.blocks[1] = net.blocks[0]
    plain = copy.deepcopy(net)
    mixed(net).load_state_dict(plain.state_dict())
    assert_same(net(inputs()), plain(inputs()))


FAULTS = {
    "shape": (lambda state: {**state, "head.bias": torch.zeros(9)}, "size mismatch"),
    "unexpected": (lambda state: {**state, "other": torch.zeros(9)}, "Unexpected"),
    "meta": (lambda state: {**state, "head.bias": torch.zeros(3, device="meta")}, "meta tensor"),
    "block": (lambda state: {key: value for key, value in state.items() if "1.mhc" not in key}, r"blocks\.1"),
    "mixer": (lambda state: {key: value for key, value in state.items() if "1.mhc0_b" not in key}, "mhc0_bias"),
}


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_load_changes_nothing(fault, prepared, trained):
    net, (spoil, message) = Net(depth=2), FAULTS[fault]
    if prepared and fault != "block":
        net.load_state_dict({key: value / 2 for key, value in trained.state_dict().items()})
    with untouched(net), pytest.raises(RuntimeError, match=message):
        net.load_state_dict(spoil(trained.state_dict()))


def test_a_failed_load_leaves_the_optimizers_as_they_were(trained):
    net = Net(depth=2)
    optimizer = torch.optim.Adam(net.parameters())
    with pytest.raises(RuntimeError, match="Unexpected"):
        net.load_state_dict({**trained.state_dict(), "other": torch.zeros(1)})
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, net.parameters()))
    net = Net(depth=2)
    optimizer = torch.optim.Muon(item for item in net.parameters() if item.ndim == 2)
    for load in (nn.Module.load_state_dict, mhc_compile.load):
        with untouched(net), pytest.raises(MHCError, match="fits no optimizer"):
            load(net, trained.state_dict())


def test_mixers_without_a_plan_are_not_dropped(trained):
    with untouched(net := Net(depth=2)), pytest.raises(MHCError, match="not their plan"):
        net.load_state_dict(dict(trained.named_parameters()), strict=False)


def test_distributed_checkpoint_refuses_a_plain_model_and_another_architecture(trained, tmp_path):
    dcp.save({"model": get_model_state_dict(trained), "step": torch.tensor(3)}, checkpoint_id=tmp_path)
    with untouched(net := Net(depth=2)), pytest.raises(dcp.CheckpointException, match=r"mhc_compile\.load"):
        dcp.load({"model": net.state_dict()}, checkpoint_id=tmp_path)
    with untouched(net := mixed(Net(depth=2), iterations=10)), pytest.raises(MHCError, match="iterations=10"):
        dcp.load({"model": net.state_dict()}, checkpoint_id=tmp_path)
    dcp.load(rest := {"step": torch.tensor(0)}, checkpoint_id=tmp_path)
    assert rest["step"] == 3


def test_distributed_checkpoint_may_load_plain_weights_as_a_part(trained, tmp_path):
    dcp.save((plain := Net(depth=2)).state_dict(), checkpoint_id=tmp_path)
    net = copy.deepcopy(trained)
    dcp.load(net.state_dict(), checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_equal(net.head, plain.head)


def test_load_refuses_bad_distributed_checkpoints(trained, tmp_path):
    def refused(message):
        with untouched(net := Net(depth=2)), pytest.raises(MHCError, match=message):
            mhc_compile.load(net, tmp_path)

    dcp.save({"model": trained.state_dict(), "average": trained.state_dict()}, checkpoint_id=tmp_path)
    refused("several such models")
    dcp.save(trained.state_dict(), checkpoint_id=tmp_path)
    assert_equal(mhc_compile.load(Net(depth=2), tmp_path), trained)
    data = next(tmp_path.glob("*.distcp"))
    data.write_bytes(data.read_bytes()[:-2000])
    refused("truncated")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(copy.deepcopy))
    refused("never unpickles")
