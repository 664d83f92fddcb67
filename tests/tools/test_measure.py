import copy
import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch._functorch._aot_autograd import autograd_cache

from mhc_compile import MHCError, named_parameters
from mhc_compile.compat import inductor, isolation
from mhc_compile.options import Options
from mhc_compile.tools.measure import benchmark, comparison, copies
from mhc_compile.tools.measure.memory import measure_memory
from mhc_compile.tools.measure.step import Step, differentiable
from mhc_compile.tools.measure.timing import interleave
from tests.models import Net, break_graph, compiled, inputs, mixed


def measure_quickly(monkeypatch):
    """The plain model skips Inductor too, and timings take two rounds."""
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *args, **kwargs: module.forward)
    monkeypatch.setattr(comparison, "SECONDS", 0)
    monkeypatch.setattr(comparison, "ROUNDS", 2)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    measure_quickly(monkeypatch)


def test_four_variants_and_an_untouched_model():
    net = Net(depth=1, dropout=0.1)
    net.head = nn.Sequential(net.head, nn.BatchNorm1d(7))
    net.embed.weight.grad = torch.ones_like(net.embed.weight)
    state, x = copy.deepcopy(net.state_dict()), inputs().requires_grad_()
    randomness = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]

    result = benchmark(net, x)

    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert net.training and x.grad is None and net.embed.bias.grad is None and net.embed.weight.grad.eq(1).all()
    assert torch.equal(torch.get_rng_state(), randomness[0]) and random.getstate() == randomness[1]
    assert (np.random.get_state()[1] == randomness[2]).all()
    names = [variant.name for variant in result.variants]
    assert names == ["plain eager", "plain compiled", "mHC eager", "mHC compiled"]
    assert (result.tokens, result.backward, result.rounds) == (14, True, 2)
    assert result.variants[3].peak_bytes > result.variants[1].peak_bytes
    assert all(word in str(result) for word in (*names, "tokens/s", "peak memory", "compile time"))
    assert json.loads(result.to_json())["variants"][1]["relative"]["median"] == 1


def test_a_compiled_model_keeps_its_mixers_and_its_graphs():
    net = mixed(Net(depth=1, between=break_graph), recompute=False)
    run, x = compiled(net), inputs()
    expected, eager = run(x), net(x)
    torch.testing.assert_close(eager, expected)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        assert benchmark(run, inputs(length=5)).tokens == 10
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(run(x), expected)
        assert torch.equal(net(x), eager)
    assert all(parameter.grad is None for parameter in net.parameters())


def test_forward_only_in_inference_mode():
    with torch.inference_mode():
        result = benchmark(Net(depth=1), kwargs={"x": inputs()})
    assert not result.backward and "forward only" in str(result)


def test_refusals():
    with pytest.raises(MHCError, match=r"nn\.Module"):
        benchmark(lambda x: x, inputs())
    with pytest.raises(MHCError, match="meta"):
        benchmark(Net().to("meta"), inputs().to("meta"))
    with pytest.raises(MHCError, match="nearest valid name is 'streams'"):
        benchmark(Net(), inputs(), stream=2)
    with pytest.raises(MHCError, match="no residual"):
        benchmark(nn.Linear(5, 5), inputs())
    net = Net()
    net.head.forward = torch.no_grad()(net.head.forward)
    with pytest.raises(MHCError, match="replaced by a function"):
        benchmark(net, inputs())


def test_the_models_own_options_hold():
    net = mixed(Net(depth=1), streams=2, kernels="reference")
    options = copies.mhc_options(net, Options.parse({"recompute": False}))
    assert (options["streams"], options["kernels"], options["recompute"]) == (2, "reference", False)
    with pytest.raises(MHCError, match="contradicts"):
        benchmark(net, inputs(), streams=3)


def test_a_plain_copy_has_no_compiled_parts_and_never_calls_the_original():
    net = mixed(kernels="reference")
    net.blocks[0] = compiled(net.blocks[0])
    net.blocks[1].compile(backend="mhc")
    net.blocks[2].forward = compiled(net.blocks[2].forward)
    net.head.forward = torch.compile(net.head.forward)
    plain, reference = copies.plain_copy(net), Net()
    reference.load_state_dict(plain.state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        output = plain(inputs())
    output.sum().backward()
    assert torch.equal(output, reference(inputs())) and not list(named_parameters(plain))
    assert all(parameter.grad is None for parameter in net.parameters())


def test_where_the_backward_starts():
    @dataclass
    class Output:
        logits: torch.Tensor
        labels: torch.Tensor

    logits, labels = torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.long)
    loss = logits.sum()
    cases = [({"logits": logits, "loss": loss}, [loss]), ((None, [Output(logits, labels)]), [logits]), (labels, [])]
    for output, expected in cases:
        assert list(map(id, differentiable(output))) == list(map(id, expected))


def test_tokens_are_ids_rows_or_images():
    examples = torch.ones(2, 7, dtype=torch.long), torch.ones(2, 7, 5), torch.ones(2, 3, 8, 8)
    assert [comparison.count_tokens([example]) for example in examples] == [14, 14, 2]


def test_memory_is_what_the_step_allocates():
    size = 1 << 20

    def run(x):
        scratch = torch.ones(2 * size)  # freed before the backward
        return x.exp().sum() + scratch[0]

    step = Step(nn.Module(), run, (torch.ones(size // 4, requires_grad=True),))
    memory = measure_memory(step, torch.device("cpu"))
    assert memory.saved == pytest.approx(size, rel=0.01)
    assert memory.peak == pytest.approx(9 * size, rel=0.01)


def test_steps_take_turns_on_fresh_inputs():
    seen = []
    steps = {
        name: Step(nn.Module(), lambda x, name=name: seen.append((name, x.add_(1).item())), (torch.zeros(()),))
        for name in "ab"
    }
    assert interleave(steps, 0, 3)["a"].shape == (3, 2)
    assert [sorted(seen[index : index + 2]) for index in (0, 2, 4)] == [[("a", 1), ("b", 1)]] * 3


def test_scratch_graphs_leave_no_graphs_and_no_dynamic_shapes():
    inputs_of_graphs = []

    def backend(module, examples):
        inputs_of_graphs.append(len(examples))  # a dynamic size is an input too
        return module.forward

    run = torch.compile(lambda x: x.sin(), backend=backend)
    with isolation.scratch_graphs():
        run(torch.ones(3))
    run(torch.ones(3))
    with isolation.scratch_graphs():
        run(torch.ones(3))
    assert inputs_of_graphs == [1, 1]
    for size in range(2, 12):
        with isolation.scratch_graphs():
            isolation.compile_apart(torch.sin, backend, {})(torch.ones(size))
    assert inputs_of_graphs == [1] * 12


@pytest.mark.inductor
def test_a_cache_folder_is_cold_and_then_warm(monkeypatch, tmp_path):
    monkeypatch.undo()
    states = []
    for _ in range(2):
        with isolation.scratch_graphs(), isolation.cache_folder(tmp_path):
            run = isolation.compile_apart(torch.mm, "inductor", {})
            states.append(comparison._compile(Step(nn.Module(), run, (torch.eye(16), torch.eye(16))))[1])
    assert states == ["cold", "warm"]


def test_a_rewritten_graph_can_enter_the_autograd_cache(monkeypatch):
    refusals = []

    def check(module, *rest):
        try:
            autograd_cache.check_cacheable(module)
            refusals.append(None)
        except autograd_cache.BypassAOTAutogradCache as refusal:
            refusals.append(refusal)
        return module.forward

    monkeypatch.setattr(inductor, "compile_graph", check)
    compiled(Net(depth=1))(inputs())
    assert refusals == [None]
