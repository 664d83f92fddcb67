import copy
import io
import json
import os
import pickle
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import mhc_compile
from mhc_compile import MHCError
from tests import ROOT
from tests.models import Net, assert_by_hand, attribute_names, by_hand, compiled, inputs, mixed, untouched
from tests.oracles.by_hand import assert_same, chains, randomise, stored_plan

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(7)
    return mixed()


def test_keys(trained):
    added = [key for key in trained.state_dict() if key not in Net().state_dict()]
    mixers = [f"{name}_{part}" for name in ("mhc_open", "mhc0", "mhc1") for part in ("weight", "bias", "scale")]
    assert [key for key in added if key.startswith("blocks.0.")] == [
        f"blocks.0.{name}" for name in (*mixers, "mhc_format", "mhc_plan")
    ]
    assert trained.state_dict()["mhc_format"].tolist() == [3]
    assert trained.blocks[0].mhc0_weight.shape == (24, 64)


SAVERS = {
    "save": mhc_compile.save,
    "save_compiled": lambda net, path: mhc_compile.save(compiled(net), path),
    "torch": lambda net, path: torch.save(net.state_dict(), path),
    "torch_orig_mod": lambda net, path: torch.save(compiled(net).state_dict(), path),
    "safetensors_orig_mod": lambda net, path: safetensors.torch.save_file(compiled(net).state_dict(), path),
    "ddp_prefix": lambda net, path: torch.save(
        {f"module.{key}": value for key, value in net.state_dict().items()}, path
    ),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_load_before_any_call(saver, trained, tmp_path):
    SAVERS[saver](trained, tmp_path / "weights.pt")
    net = mhc_compile.load(Net(), tmp_path / "weights.pt")
    assert stored_plan(net) == stored_plan(trained)
    assert list(net.state_dict()) == list(trained.state_dict())
    assert_same(net(inputs()), by_hand(trained, inputs()))


def test_load_into_compiled_blocks(trained):
    net = Net()
    net.blocks = nn.ModuleList(map(compiled, net.blocks))
    mhc_compile.load(net, trained.state_dict())
    assert_same(net(inputs()), by_hand(trained, inputs()))
    assert_same(mhc_compile.load(compiled(Net()), net.state_dict())(inputs()), by_hand(trained, inputs()))


def test_mixers_alone(trained, tmp_path):
    mhc_compile.save(trained, tmp_path / "mixers", mixers_only=True)
    assert all("mhc" in key for key in safetensors.torch.load_file(tmp_path / "mixers"))
    net = mhc_compile.load(mhc_compile.remove(copy.deepcopy(trained)), tmp_path / "mixers")
    assert_same(net(inputs()), by_hand(trained, inputs()))
    for other in (Net(width=8), Net(depth=4), Net(depth=2)):
        with untouched(other), pytest.raises(MHCError, match="another architecture"):
            mhc_compile.load(other, tmp_path / "mixers")


@pytest.mark.parametrize("load", [mhc_compile.load, nn.Module.load_state_dict])
def test_a_plain_checkpoint_gives_the_plain_function(load, trained):
    plain, net = Net(), copy.deepcopy(trained)
    load(net, plain.state_dict())
    assert chains(net) == (6,)
    assert_same(net(inputs()), plain(inputs()))


def test_a_partial_load_keeps_the_mixers(trained):
    net = copy.deepcopy(trained)
    net.load_state_dict({"head.bias": trained.head.bias}, strict=False)
    assert torch.equal(net.blocks[1].mhc0_weight, trained.blocks[1].mhc0_weight)


def test_load_state_dict_between_prepared_models(trained):
    net = mhc_compile.prepare(Net(), (inputs(),))
    net.load_state_dict(trained.state_dict())
    assert_same(net(inputs()), by_hand(trained, inputs()))
    other = mhc_compile.prepare(Net(), (inputs(),), iterations=5)
    for load in (mhc_compile.load, nn.Module.load_state_dict):
        with untouched(other), pytest.raises(MHCError, match="iterations=20 where the model has iterations=5"):
            load(other, trained.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_its_own_mixers(clone, trained):
    net = randomise(clone(trained), seed=9)
    assert_by_hand(net, net)
    assert_by_hand(net, compiled(net))
    assert not torch.allclose(net(inputs()), trained(inputs()), atol=1e-3)


def test_an_ema_copy(trained):
    net = copy.deepcopy(trained)
    ema = torch.optim.swa_utils.AveragedModel(net, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    ema.update_parameters(net)
    ema.update_parameters(randomise(net, seed=9))
    assert_same(ema.module.blocks[1].mhc0_bias, (net.blocks[1].mhc0_bias + trained.blocks[1].mhc0_bias) / 2)
    assert_same(ema(inputs()), by_hand(ema.module, inputs()))


def test_remove_restores_the_plain_model():
    net = Net()
    plain, attributes = net(inputs()), attribute_names(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    compiled(net)(inputs())
    mhc_compile.remove(randomise(net))
    assert torch.equal(net(inputs()), plain)
    assert attribute_names(net) == attributes
    assert list(net.state_dict()) == list(Net().state_dict())
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, net.parameters()))
    assert not re.search(rb"mhc[_\d]", pickle.dumps(net))  # once imported, Lightning notes backend="mhc" there
    assert chains(mhc_compile.prepare(net, (inputs(),), streams=2)) == (6,)


def test_a_loaded_plan_outranks_the_detector():
    """The head's residual is switched off when the plan is made, so it never becomes a site."""

    class Head(nn.Linear):
        residual = False

        def forward(self, x):
            return x + super().forward(x) if self.residual else super().forward(x)

    def build():
        net = Net(depth=1)
        net.head = Head(16, 16)
        return net

    first = mixed(build())
    for net in (first, mhc_compile.load(build(), first.state_dict())):
        net.head.residual = True
        assert_by_hand(net, compiled(net))
        assert chains(net) == (2,)


def test_format_1():
    net = mhc_compile.load(Net(depth=2), FIXTURES / "format1.safetensors")
    expected = safetensors.torch.load_file(FIXTURES / "format1_output.safetensors")
    assert_same(compiled(net)(expected["input"]), expected["output"])
    assert_same(by_hand(net, expected["input"]), expected["output"])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint was unpickled",)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


BAD_FILES = {
    "truncated_safetensors": (lambda state: safetensors.torch.save(state)[:-100], "truncated"),
    "truncated_torch": (lambda state: saved(state)[:-100], "truncated"),
    "half_a_torch_file": (lambda state: saved(state)[:5000], "truncated"),
    "empty": (lambda state: b"", "truncated"),
    "text": (lambda state: b"version https://git-lfs.github.com/spec/v1\n", "not a checkpoint|another format"),
    "object": (lambda state: saved({**state, "trap": Trap()}), "never unpickles"),
    "nested": (lambda state: saved({"model": state, "step": 3}), r"entries are \[model, step\]"),
    "newer": (lambda state: saved({**state, "blocks.1.mhc_format": torch.tensor([4])}), "newer"),
    "damaged_plan": (lambda state: saved({**state, "blocks.1.mhc_plan": state["blocks.1.mhc_plan"][:-5]}), "damaged"),
    "no_plan": (
        lambda state: saved({k: v for k, v in state.items() if not k.endswith(("_plan", "_format"))}),
        "not their plan",
    ),
    "lost_mixer": (
        lambda state: saved({k: v for k, v in state.items() if k != "blocks.2.mhc1_bias"}),
        "blocks.2.mhc1_bias",
    ),
    "lost_block": (lambda state: saved({k: v for k, v in state.items() if "2.mhc" not in k}), "mixers of blocks.2"),
    "lost_format": (lambda state: saved({k: v for k, v in state.items() if k != "mhc_format"}), "needs both"),
    "meta_weight": (lambda state: saved({**state, "head.bias": state["head.bias"].to("meta")}), "head.bias is not"),
    "sparse_weight": (lambda state: saved({**state, "head.bias": state["head.bias"].to_sparse()}), "head.bias"),
    "meta_mixer": (lambda state: saved({**state, "blocks.2.mhc1_scale": torch.ones(3, device="meta")}), "with data"),
    "lost_weight": (lambda state: saved({k: v for k, v in state.items() if k != "head.bias"}), "lacks head.bias"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_files(kind, trained, tmp_path):
    make, message = BAD_FILES[kind]
    (tmp_path / "file").write_bytes(make(dict(trained.state_dict())))
    with untouched(net := Net()), pytest.raises(MHCError, match=message):
        mhc_compile.load(net, tmp_path / "file")


def test_other_architectures_and_missing_files(trained, tmp_path):
    for net in (Net(depth=2), Net(depth=4), Net(width=8)):
        with untouched(net), pytest.raises(MHCError, match="another architecture"):
            mhc_compile.load(net, trained.state_dict())
    for path, message in ((tmp_path / "absent", "No such file"), (tmp_path, "has none of")):
        with pytest.raises(MHCError, match=message):
            mhc_compile.load(Net(), path)
    with pytest.raises(MHCError, match="cannot be written"):
        mhc_compile.save(trained, tmp_path)


def test_a_folder_whose_files_disagree(trained, tmp_path):
    mhc_compile.save(trained, tmp_path / "model.safetensors")
    torch.save(trained.state_dict(), tmp_path / "pytorch_model.bin")
    assert stored_plan(mhc_compile.load(Net(), tmp_path)) == stored_plan(trained)
    for other in (Net(), randomise(copy.deepcopy(trained), seed=9)):
        torch.save(other.state_dict(), tmp_path / "pytorch_model.bin")
        with untouched(net := Net()), pytest.raises(MHCError, match="hold different weights"):
            mhc_compile.load(net, tmp_path)


def test_a_damaged_index(trained, tmp_path):
    mhc_compile.save(trained, tmp_path / "shard")
    places, index = dict.fromkeys(trained.state_dict(), "shard"), tmp_path / "model.safetensors.index.json"
    for weight_map in (None, [], {}, {"a": 1}, {"a": "../shard"}, {"a": index.name}, {**places, "a": "shard"}):
        index.write_text(json.dumps({"weight_map": weight_map}))
        with untouched(net := Net()), pytest.raises(MHCError):
            mhc_compile.load(net, tmp_path)
    index.write_text(json.dumps({"weight_map": places}))
    assert stored_plan(mhc_compile.load(Net(), tmp_path)) == stored_plan(trained)


@pytest.mark.parametrize("text", ["", "[]", '{"blocks.0": 1}', '{"blocks.0": {"a": 1}}', "[" * 100_000], ids=len)
def test_damaged_metadata(text, trained, tmp_path):
    state = {key: value for key, value in trained.state_dict().items() if "mhc" in key}
    safetensors.torch.save_file(state, tmp_path / "mixers", {"mhc_base": text})
    with untouched(net := Net()), pytest.raises(MHCError, match="mhc_base is damaged"):
        mhc_compile.load(net, tmp_path / "mixers")


def test_save_keeps_the_file_mode_and_follows_a_link(trained, tmp_path):
    (tmp_path / "usual").touch()
    mhc_compile.save(Net(), target := tmp_path / "target")
    assert target.stat().st_mode == (tmp_path / "usual").stat().st_mode
    target.chmod(0o640)
    os.symlink(target, tmp_path / "link")
    mhc_compile.save(trained, tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert stored_plan(mhc_compile.load(Net(), target)) == stored_plan(trained)


def train(net, optimizer, steps):
    run = compiled(net)
    for _ in range(steps):
        run(inputs()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def resume(folder):
    """Runs in a new process."""
    from mhc_compile.compat import inductor

    inductor.compile_graph = lambda module, *rest: module.forward
    for early in (True, False):
        net = Net(depth=2)
        optimizer = torch.optim.AdamW(net.parameters()) if early else None
        mhc_compile.load(net, f"{folder}/model.pt")
        optimizer = optimizer or torch.optim.AdamW(net.parameters())
        optimizer.load_state_dict(torch.load(f"{folder}/optimizer.pt"))
        train(net, optimizer, 2)
        torch.save(net.state_dict(), f"{folder}/resumed_{early}.pt")


def test_a_run_resumed_in_a_new_process_continues_exactly(tmp_path):
    net = Net(depth=2)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    train(net, optimizer, 3)
    torch.save(compiled(net).state_dict(), tmp_path / "model.pt")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    train(net, optimizer, 2)
    code = "import sys; from tests.checkpoint.test_checkpoints import resume; resume(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=ROOT)
    for early in (True, False):
        torch.testing.assert_close(torch.load(tmp_path / f"resumed_{early}.pt"), net.state_dict(), rtol=0, atol=0)


def test_reset_parameters_gives_fresh_mixers(trained):
    """Frameworks call it on each owner of parameters, after building on the meta device."""
    net = copy.deepcopy(trained).to_empty(device="cpu")
    for module in net.modules():
        if list(module.parameters(recurse=False)):
            module.reset_parameters()
    torch.testing.assert_close(net.state_dict(), mhc_compile.initialize(copy.deepcopy(net)).state_dict())
