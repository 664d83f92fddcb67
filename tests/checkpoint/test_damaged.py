"""Checkpoints that have lost entries, or claim more than they hold. Each is refused, and changes nothing."""

import copy
import json
from dataclasses import replace

import accelerate
import pytest
import safetensors.torch
import torch
from torch import nn

import mhc_compile
from mhc_compile import MHCError
from mhc_compile.model import encoding, mixers
from tests import format2
from tests.models import Net, inputs, mixed, untouched
from tests.oracles.by_hand import assert_same


def by_accelerate(model, state, folder, shards):
    keys = list(state)
    places = {key: f"{number * shards // len(keys)}.bin" for number, key in enumerate(keys)}
    for name in set(places.values()):
        torch.save({key: state[key] for key in keys if places[key] == name}, folder / name)
    (folder / "model.index.json").write_text(json.dumps({"weight_map": places}))
    accelerate.load_checkpoint_in_model(model, str(folder if shards > 1 else folder / "0.bin"), {"": "cpu"})


LOADS = {
    "load": lambda model, state, folder: mhc_compile.load(model, state),
    "load_state_dict": lambda model, state, folder: model.load_state_dict(state),
    "accelerate": lambda *args: by_accelerate(*args, shards=1),
    "accelerate_shards": lambda *args: by_accelerate(*args, shards=3),
}


@pytest.fixture(scope="module")
def trained():
    return mixed()


def with_slots(state, **changes):
    """The checkpoint with other slots, and mixers of their shapes that take four bytes each."""
    state = dict(state)
    for prefix in [key.removesuffix("mhc_plan") for key in state if key.endswith(".mhc_plan")]:
        plan, _ = encoding.decode(state[f"{prefix}mhc_format"], state[f"{prefix}mhc_plan"], "")
        plan = replace(plan, slots=tuple(replace(slot, **changes) for slot in plan.slots))
        state |= {prefix + key: value for key, value in encoding.encode(plan).items()}
        for name, _, width in plan.mixers:
            state[f"{prefix}{name}_weight"] = torch.zeros(1).expand(mixers.shapes(plan.architecture.rule, width)[0])
    return state


def without(state, *starts):
    return {key: value for key, value in state.items() if not key.startswith(starts)}


DAMAGE = {
    "a_mixer": (lambda state: without(state, "blocks.2.mhc1_bias"), "mhc1_bias"),
    "root_and_last": (lambda state: without(state, "mhc_", "blocks.2.mhc"), r"mixers of blocks\.2"),
    "root_and_first": (lambda state: without(state, "mhc_", "blocks.0.mhc"), r"mixers of blocks\.0"),
    "wide_views": (lambda state: with_slots(state, width=2**20), "far more than it stores"),
    "long_view": (
        lambda state: {**without(state, "mhc_format"), "mhc_plan": torch.ones(1).expand(10**12, 8)},
        "damaged",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("load", LOADS)
def test_refused(load, damage, trained, tmp_path):
    spoil, message = DAMAGE[damage]
    with untouched(net := Net()), pytest.raises(MHCError, match=message):
        LOADS[load](net, spoil(trained.state_dict()), tmp_path)


@pytest.mark.parametrize("load", LOADS)
def test_whole_blocks_need_no_root(load, trained, tmp_path):
    LOADS[load](net := Net(), without(trained.state_dict(), "mhc_"), tmp_path)
    assert_same(net(inputs()), trained(inputs()))


def test_a_prepared_model_vouches_for_a_block_without_mixers():
    def build():
        return nn.ModuleDict({"net": Net()})

    mixed(nn.Sequential((source := build()).net.embed, *source.net.blocks[:2]))
    with pytest.raises(MHCError, match="prepare the model first"):
        mhc_compile.load(build(), source.state_dict())
    target = copy.deepcopy(source)
    target.net.blocks[0].mhc0_bias.data.zero_()
    torch.testing.assert_close(mhc_compile.load(target, source.state_dict()).state_dict(), source.state_dict())


def test_the_largest_position(trained):
    state = trained.state_dict()
    plan, _ = encoding.decode(state["blocks.2.mhc_format"], state["blocks.2.mhc_plan"], "")
    plan = replace(plan, slots=(plan.slots[0], replace(plan.slots[1], position=encoding.MAX_NUMBER)))
    net = mhc_compile.load(Net(), state | {f"blocks.2.{key}": value for key, value in encoding.encode(plan).items()})
    assert torch.equal(net.blocks[2].mhc1_bias, trained.blocks[2].mhc1_bias)
    assert mhc_compile.initialize(net).blocks[2].mhc1_bias.isfinite().all()


def test_a_plan_of_format_2_whose_format_entry_lies_in_another_shard():
    entries = safetensors.torch.load_file(format2.FOLDER / "gpt2" / "model.safetensors")
    plans = [key for key in entries if key.endswith(".mhc_plan")]
    assert {encoding.format_of(entries[key]).item() for key in plans} == {2}
