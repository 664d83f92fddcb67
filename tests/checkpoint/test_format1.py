"""Checkpoints of the first release stay the same function."""

import shutil

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers

import mhc_compile
from mhc_compile.model.plan import plan_of
from tests import format1
from tests.format1 import FOLDER, TOYS
from tests.oracles.by_hand import assert_same

NAMES = [*TOYS, "bert", "adapter"]
RESULTS = safetensors.torch.load_file(FOLDER / "results.safetensors")
pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected", "ignore:torch.distributed is")


def loaded(name):
    if name in TOYS:
        return mhc_compile.load(TOYS[name][0](), FOLDER / f"{name}.safetensors").eval()
    return format1.bert() if name == "bert" else format1.adapted()


def saved_again(name, folder):
    if name in TOYS:
        mhc_compile.save(loaded(name), folder / "again")
        return mhc_compile.load(TOYS[name][0](), folder / "again").eval()
    loaded(name).save_pretrained(folder)
    if name == "bert":
        return transformers.BertModel.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(format1.llama(), folder)


def assert_as_stored(name, run):
    expected = {key: RESULTS[f"{name}.{key}"] for key in ("output", "gradient")}
    assert_same(format1.outcome(name, run, RESULTS[f"{name}.input"]), expected)


@pytest.mark.parametrize("name", NAMES)
def test_eager(name):
    assert_as_stored(name, loaded(name))


@pytest.mark.parametrize("name", NAMES)
def test_compiled(name):
    assert_as_stored(name, torch.compile(loaded(name), backend="mhc"))


@pytest.mark.parametrize("name", NAMES)
def test_saved_again(name, tmp_path):
    assert_as_stored(name, saved_again(name, tmp_path))


def test_every_slot_opens_early_for_ever(tmp_path):
    for model in (loaded("parallel"), saved_again("parallel", tmp_path)):
        assert [(slot.early, slot.waits) for block in model[1:3] for slot in plan_of(block).slots] == [(True, None)] * 2


def in_place(model, state, folder):
    dcp.save({"model": state}, checkpoint_id=folder)
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder)


ROUTES = {
    "load": lambda model, state, folder: mhc_compile.load(model, state),
    "load_state_dict": lambda model, state, folder: model.load_state_dict(state),
    "distributed": in_place,
}


def prepared(name):
    build, _, options = TOYS[name]
    return mhc_compile.prepare(build().eval(), (RESULTS[f"{name}.input"],), **options)


@pytest.mark.parametrize("name", ["no_norm", "post_norm", "lazy_parallel", "shared", "scaled"])
@pytest.mark.parametrize("route", ROUTES)
def test_into_a_prepared_model(route, name, tmp_path):
    model = prepared(name)
    parameters = list(model.parameters())
    ROUTES[route](model, safetensors.torch.load_file(FOLDER / f"{name}.safetensors"), tmp_path)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_as_stored(name, model)


@pytest.mark.parametrize("route", ["load", "load_state_dict"])
def test_into_a_model_whose_chain_is_longer(route):
    model = prepared("masked")
    optimizer = torch.optim.SGD(model.parameters())
    ROUTES[route](model, safetensors.torch.load_file(FOLDER / "masked.safetensors"), None)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert list(model.state_dict()) == list(loaded("masked").state_dict())
    assert_as_stored("masked", model)


def test_a_gap_in_a_chain_is_refused():
    state = safetensors.torch.load_file(FOLDER / "no_norm.safetensors")
    with pytest.raises(mhc_compile.MHCError, match="lacks the mixers of 1"):
        mhc_compile.load(TOYS["no_norm"][0](), {key: value for key, value in state.items() if "1.mhc" not in key})


def test_an_adapter_by_the_other_routes(tmp_path):
    (model := format1.llama()).load_adapter(str(FOLDER / "adapter"))
    assert_as_stored("adapter", model)
    lora = peft.PeftConfig.from_pretrained(FOLDER / "adapter")
    assert_as_stored("adapter", mhc_compile.load(peft.get_peft_model(format1.llama(), lora), FOLDER / "adapter"))
    shutil.copytree(FOLDER / "adapter", tmp_path / "chat")  # a named adapter lay one folder below its mixers
    shutil.move(tmp_path / "chat" / "mhc_mixers.safetensors", tmp_path)
    assert_as_stored("adapter", peft.PeftModel.from_pretrained(format1.llama(), tmp_path / "chat"))

    peft.get_peft_model(format1.llama(), lora, "plain").save_pretrained(tmp_path)
    assert_as_stored("adapter", peft.PeftModel.from_pretrained(format1.llama(), tmp_path / "chat"))
    assert not list(mhc_compile.named_parameters(peft.PeftModel.from_pretrained(format1.llama(), tmp_path / "plain")))
    peft.get_peft_model(format1.llama(), lora).save_pretrained(tmp_path / "chat")
    assert not list(mhc_compile.named_parameters(peft.PeftModel.from_pretrained(format1.llama(), tmp_path / "chat")))
