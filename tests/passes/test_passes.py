"""The ops' arithmetic, the shape of the rewritten graph, and what the backward keeps."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sympy
import torch
from torch import nn

import mhc_compile
from mhc_compile import ops
from mhc_compile.compat import tensors
from mhc_compile.definition import Rule
from mhc_compile.passes import cost, detect, fuse, regions
from tests.kernels.contract import random_chain
from tests.models import Block, Net, compiled, inputs


def count(module, op):
    return len(module.graph.find_nodes(op="call_function", target=op.default))


@pytest.mark.parametrize("path", ["reference", "cpp", "triton"])
@pytest.mark.parametrize(
    ("logits", "expected"),
    [(50 * torch.eye(4).roll(1, 1), [4.0, 1.0, 2.0, 3.0]), (torch.zeros(4, 4), [2.5] * 4)],
    ids=["shift", "even"],
)
def test_the_matrix_is_applied_the_right_way_round(path, logits, expected):
    with torch.device("cuda" if path == "triton" and torch.cuda.is_available() else "cpu"):
        streams = torch.arange(1.0, 5.0).view(1, 4, 1)
        mixer = (torch.zeros(24, 4), torch.tensor([0.0] * 8 + logits.flatten().tolist()), torch.ones(3))
        _, gates, _ = ops.read(streams, *mixer, Rule().text, path)
        written = ops.write_read(streams, torch.zeros(1, 1), gates, *mixer, [], Rule().text, path)[0]
    assert written.flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_opcheck():
    trunk, (branch, _), (mixer, *_) = random_chain(tokens=(2, 3), width=8)
    streams, options = trunk.unsqueeze(-2).repeat(1, 1, 4, 1), (Rule().text, "cpp")
    gates = ops.read(streams, *mixer, *options)[1]
    for tensor in (streams, branch, gates, *mixer):
        tensor.requires_grad_()
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(ops.read, (streams, *mixer, *options), test_utils=checks).values()) == {"SUCCESS"}
    arguments = (streams, branch, gates, *mixer, [], *options)
    assert set(torch.library.opcheck(ops.write_read, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_one_op_a_site_whatever_the_rounds():
    few, many = (mhc_compile.explain(Net(), (inputs(),), iterations=rounds).graphs[0].after for rounds in (2, 20))
    assert [count(many, op) for op in (torch.ops.mhc.read, torch.ops.mhc.write_read, torch.ops.mhc.write)] == [1, 6, 0]
    assert len(few.graph.nodes) == len(many.graph.nodes)
    code = many.code
    fuse.fuse(many.graph)
    assert many.recompile().src == code


def test_blocks_of_the_cost_model():
    run = cost.Run(24, Rule(), 4096, 2)
    assert cost.block_lengths(run, "auto") == (8, 8, 8)
    assert cost.block_lengths(cost.Run(24, Rule(), 256, 4), "auto") == (12, 12)
    assert cost.block_lengths(cost.Run(2, Rule(), 4096, 2, opens=False), "auto") == (2,)
    assert cost.block_lengths(run, 10) == (10, 10, 4)
    assert cost.block_lengths(run, False) == (1,) * 24
    assert sympy.simplify(run.saved_bytes.subs(cost.BLOCKS, 3) / run.budget) < 1  # for any number of tokens


@pytest.mark.parametrize(("one_by_one", "most"), [(False, 1.5), (True, 3.2)])
def test_what_the_backward_keeps_at_24_sites(one_by_one, most):
    model, x = nn.Sequential(*(Block(512) for _ in range(12))), torch.randn(8, 512)

    def saved(run):
        storages = {}

        def pack(tensor):
            storages[tensors.storage_id(tensor)] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            run(x)
        for parameter in model.parameters():
            storages.pop(tensors.storage_id(parameter), None)
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    plain = saved(model)
    run = nn.Sequential(*map(compiled, model)) if one_by_one else compiled(model)
    assert 1 < (saved(run) - plain) / (24 * x.nbytes) <= most


def test_detection_looks_at_each_node_a_bounded_number_of_times(monkeypatch):
    """The mask feeds every layer, which tempts a search back through all earlier ones."""

    class Masked(nn.Linear):
        def forward(self, x, mask):
            for _ in range(self.depth):
                x = x + ((x @ self.weight) + mask).softmax(-1) @ self.weight
            return x

    def visits(depth):
        model, graphs, seen = Masked(4, 4), [], []
        model.depth = depth
        torch.compile(model, backend=lambda module, _: graphs.append(module) or module)(
            torch.randn(4, 4), torch.randn(4, 4)
        )
        inputs = graphs[0].graph.find_nodes(op="placeholder")
        graph = regions.flatten(graphs[0], [node.name for node in inputs])

        class Counted(dict):
            def __getitem__(self, node):
                seen.append(node)
                return super().__getitem__(node)

        class Facts(facts):
            def __init__(self, graph):
                super().__init__(graph)
                self.order = Counted(self.order)

        monkeypatch.setattr(detect, "Facts", Facts)
        assert len(detect.detect(graph).candidates) == depth
        return len(seen)

    facts = detect.Facts
    assert visits(80) < 4.4 * visits(20)


@pytest.mark.inductor
def test_a_warm_cache_never_serves_another_option_or_backward(tmp_path):
    shutil.copytree(
        Path(mhc_compile.__file__).parent, tmp_path / "mhc_compile", ignore=shutil.ignore_patterns("__pycache__")
    )
    code = """
import torch, mhc_compile
for rounds in (1, 20):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 8, bias=False), torch.randn(3, 8)
    function = lambda x: x + layer(x)
    mhc_compile.prepare(function, (x,), iterations=rounds)
    for _, parameter in mhc_compile.named_parameters(layer):
        parameter.data.normal_()
    torch.compile(function, backend="mhc")(x).backward(x)
    print(layer.mhc0_bias.grad.sum().item())
mixer = mhc_compile.HyperConnection(8, 0)
torch.compile(mixer)(torch.randn(3, 4, 8))[1].backward(x)
print(mixer.bias.grad.sum().item())
"""

    def gradients():
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True, text=True)
        return [float(line) for line in done.stdout.split()]

    first = gradients()
    assert first[0] != pytest.approx(first[1])
    source = tmp_path / "mhc_compile" / "ops.py"
    doubled = "seeds[0], 2 * seeds[1], seeds[2], ctx.rule, ctx.path"
    source.write_text(source.read_text().replace("*seeds, ctx.rule, ctx.path", doubled))
    assert gradients() == pytest.approx([2 * value for value in first])
