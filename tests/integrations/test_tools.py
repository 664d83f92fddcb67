"""A model with mixers under PyTorch's other tools, other backends and other libraries."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

import mhc_compile
from tests.integrations.test_transformers import IDS, decoder_by_hand
from tests.models import Net, assert_by_hand, by_hand, compiled, inputs, mixed
from tests.oracles import zoo
from tests.oracles.by_hand import assert_same, outcome, randomise

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def net():
    return mixed(Net(depth=2))


@pytest.fixture
def llama():
    return randomise(mhc_compile.prepare(zoo.CASES["llama"].build(), *zoo.causal_tokens())).eval()


def watching(graphs):
    return lambda module, examples: graphs.append(module) or module.forward


def fused(graphs):
    return sum(str(node.target) == "mhc.write_read.default" for item in graphs for node in item.graph.nodes)


@pytest.mark.parametrize("way", ["whole", "fullgraph", "function", "breaks", "block", "compiled_before"])
def test_another_backend_gets_the_rewritten_graph(way):
    net, graphs = Net(depth=2), []
    backend = watching(graphs)
    run = torch.compile((lambda x: net(x)) if way == "function" else net, backend=backend, fullgraph=way == "fullgraph")
    if way == "compiled_before":
        run(inputs())
    if way == "block":
        run, net.blocks[1] = net, torch.compile(net.blocks[1], backend=backend)
    net.blocks[0].attn.breaks = way == "breaks"
    assert_by_hand(mixed(net), run)
    assert fused(graphs) == (2 if way == "block" else 4)


def test_another_backend_sees_a_plain_model_as_before(net):
    graphs = []
    run = torch.compile(Net(depth=1), backend=watching(graphs))
    run(inputs()), net(inputs()), run(inputs())
    assert len(graphs) == 1 and not fused(graphs)


@pytest.mark.inductor
def test_plain_torch_compile(net):
    assert_by_hand(net, torch.compile(net, fullgraph=True))


@pytest.mark.inductor
def test_the_trainer_compiles_by_itself(llama, tmp_path):
    def train(model, **options):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, use_cpu=True, save_strategy="no", **options
        )
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
        return dict(model.named_parameters())

    expected = train(copy.deepcopy(llama))
    counters.clear()
    assert_same(train(llama, torch_compile=True), expected)
    assert counters["stats"]["unique_graphs"]


def test_generate_with_a_static_cache_that_compiles_by_itself(llama):
    graphs = []
    config = transformers.CompileConfig(backend=watching(graphs), mode=None, fullgraph=True)
    config._compile_all_devices = True  # as on CUDA
    keywords = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = llama.generate(IDS[:, :5], cache_implementation="static", compile_config=config, **keywords)
    assert_same(torch.stack(result.logits, 1), decoder_by_hand(llama, result.sequences)[:, 4:-1])
    assert fused(graphs) == 4


def exported(net):
    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=64)}
    return torch.export.export(net.eval(), (inputs(),), dynamic_shapes=(sizes,))


def test_an_exported_program_runs_without_the_package(net, tmp_path):
    program = exported(net)
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    torch.export.save(program, tmp_path / "net.pt2")
    torch.save((inputs(3, 11), by_hand(net, inputs(3, 11))), tmp_path / "case.pt")
    code = """
import sys, torch
sys.modules["mhc_compile"] = None
x, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("net.pt2").module()(x), expected, atol=1e-4, rtol=0)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_onnx(net):
    import onnxruntime

    program = torch.onnx.export(net.eval(), (inputs(),), dynamic_shapes=({0: "batch", 1: "length"},), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (output,) = session.run(None, {"x": inputs(3, 11).numpy()})
    assert_same(torch.from_numpy(output), by_hand(net, inputs(3, 11)))


@pytest.mark.inductor
def test_aot_inductor(tmp_path):
    net = mixed(Net(depth=1), iterations=2)
    path = torch._inductor.aoti_compile_and_package(exported(net), package_path=str(tmp_path / "net.pt2"))
    assert_same(torch._inductor.aoti_load_package(path)(inputs(3, 11)), net(inputs(3, 11)))


def test_function_transforms(net):
    weights, x = dict(net.named_parameters()), inputs(3)

    def loss(weights, x):
        return torch.func.functional_call(net, weights, (x,)).square().sum()

    assert_same(torch.func.vmap(net)(x), by_hand(net, x))
    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, x)
    for index, row in enumerate(x):
        expected = torch.autograd.grad(by_hand(net, row).square().sum(), list(weights.values()))
        assert_same({name: value[index] for name, value in each.items()}, dict(zip(weights, expected, strict=True)))
    assert_same(
        torch.func.jvp(net, (x,), (x.sin(),))[1], torch.func.jvp(lambda x: by_hand(net, x), (x,), (x.sin(),))[1]
    )
    assert_by_hand(net, net)


def test_a_gradient_penalty(net):
    def slope(run):
        x = inputs().requires_grad_()
        return torch.autograd.grad(run(x).square().sum(), x, create_graph=True)[0]

    assert_same(outcome(net, lambda: slope(net)), outcome(net, lambda: slope(lambda x: by_hand(net, x))), 1e-3)


@pytest.mark.parametrize("way", [lambda net: net, compiled])
def test_the_flop_counter(net, way):
    run, counts = way(net), []
    run(inputs())
    for model in (Net(depth=2), run):
        with FlopCounterMode(display=False) as counter:
            output = model(inputs())
        counts.append(counter.get_total_flops())
    assert_same(output, by_hand(net, inputs()))
    assert counts[1] - counts[0] >= 14 * 2 * 24 * (4 * 64 + 16)  # four projections, and the opening's on one copy
    assert_by_hand(net, run)


def test_cpu_offload(llama):
    import accelerate

    expected = decoder_by_hand(llama)
    accelerate.cpu_offload(llama, torch.device("cpu"))
    with torch.no_grad():
        for _ in range(2):
            assert_same(llama(IDS).logits, expected)


@pytest.mark.skipif(not hasattr(torch.ao, "quantization"), reason="this torch has no torch.ao.quantization")
def test_int8_branches(net):
    quantised = torch.ao.quantization.quantize_dynamic(net.eval(), {nn.Linear})
    with torch.no_grad():
        for _ in range(2):
            assert_same(quantised(inputs()), by_hand(quantised, inputs()), 0.02)
        assert (quantised(inputs()) - mhc_compile.remove(quantised)(inputs())).abs().max() > 0.2


def test_summaries(net):
    import lightning
    import torchinfo
    from lightning.pytorch.utilities.model_summary import ModelSummary

    class Task(lightning.LightningModule):
        def forward(self, x):
            return self.net(x)

    task, count = Task(), sum(parameter.numel() for parameter in net.parameters())
    task.net, task.example_input_array = net, inputs()
    summary = ModelSummary(task, max_depth=-1)
    assert summary.total_parameters == count and summary.out_sizes[0] == [2, 7, 3]
    assert torchinfo.summary(net, input_data=inputs(), verbose=0).total_params == count
    assert_by_hand(net, net)
