"""The ops outside a graph, and second derivatives."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mhc_compile.definition import MIXINGS, Rule
from tests.kernels.contract import (
    FRONTS,
    assert_near,
    check_chain,
    random_chain,
    results,
    run_definition,
    run_ops,
    with_blends,
)

RULE = Rule(iterations=3)


def eager(path, rule=RULE):
    return functools.partial(run_ops, rule=rule, path=path, front="eager")


@pytest.mark.parametrize("path", ["definition", "reference", "cpp"])
@pytest.mark.parametrize("tokens", [(2, 3), (), (0,)])
def test_values_and_gradients(path, tokens):
    check_chain(path, front="eager", tokens=tokens, sites=3, block=2)


@pytest.mark.parametrize("path", ["definition", "reference", "cpp"])
def test_neither_autocast_nor_grad_mode_changes_a_bit(path):
    chain = random_chain()
    expected = results(eager(path), *chain)[:3]
    with torch.autocast("cpu"), torch.inference_mode():
        assert_near(eager(path)(*chain), expected, 0)


def penalised(run):
    """A chain whose branches depend on the trunk, and whose results are first derivatives."""

    def first_derivatives(trunk, branches, mixers, blends=()):
        shifted = [blend and [blend[0], blend[1] * trunk] for blend in blends]
        reads = run(trunk, [branch * trunk.sin() for branch in branches], mixers, blends=shifted)
        loss = sum(read.sin().sum() for read in reads)
        inputs = [trunk, *branches, *mixers[1], *(tensor for blend in blends for tensor in blend)]
        return list(torch.autograd.grad(loss, inputs, create_graph=True))

    return first_derivatives


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("mixing", MIXINGS)
def test_second_derivatives(front, mixing):
    rule = Rule(3, mixing, 3)
    chain = with_blends(random_chain(rule, tokens=(2, 3), width=5, sites=4, dtype=torch.float64), "b-b-")
    actual = results(penalised(functools.partial(run_ops, rule=rule, path="reference", block=3, front=front)), *chain)
    assert_near(actual, results(penalised(functools.partial(run_definition, rule=rule)), *chain), 1e-10)


@pytest.mark.parametrize("derivative", [torch.autograd.functional.jacobian, torch.autograd.functional.hessian])
def test_vectorised_derivatives(derivative):
    trunk, branches, mixers = random_chain(tokens=(2,), width=3)

    def of(run):
        return derivative(lambda trunk: run(trunk, branches, mixers)[-1].sin().sum(), trunk, vectorize=True)

    assert_near([of(eager("cpp"))], [of(functools.partial(run_definition, rule=RULE))], 1e-4)


def test_second_derivatives_under_checkpoint_and_autocast():
    chain = random_chain(tokens=(3,), width=5, sites=3)

    def run(*inputs):
        with torch.autocast("cpu"):
            return penalised(functools.partial(checkpoint, eager("cpp"), use_reentrant=False))(*inputs)

    expected = results(penalised(functools.partial(run_definition, rule=RULE)), *chain, dtype=torch.float64)
    assert_near(results(run, *chain), expected, 1e-4)


@pytest.mark.parametrize("path", ["definition", "cpp"])
def test_the_meta_device(path):
    read = eager(path)(*random_chain(device="meta"))[-1]
    assert read.is_meta and read.shape == (17, 24)


class Chain(torch.nn.Module):
    def __init__(self, mixing):
        super().__init__()
        self.rule = Rule(2, mixing, 2)
        self.mixers = random_chain(self.rule, width=6, sites=1)[2]

    def forward(self, trunk):
        blend = [torch.tensor(0.7), trunk.cos()]
        return eager("definition", self.rule)(trunk, [trunk.sin()], self.mixers, blends=[blend])[-1]


@pytest.mark.parametrize("mixing", MIXINGS)
def test_the_definition_path_maps_and_exports(mixing):
    chain, trunk = Chain(mixing), torch.randn(3, 5, 6)
    torch.testing.assert_close(torch.vmap(chain)(trunk), chain(trunk))
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    program = torch.export.export(chain, (torch.randn(2, 4, 6),), dynamic_shapes=sizes)
    assert "autocast" not in program.graph_module.code and "mhc" not in program.graph_module.code
    torch.testing.assert_close(program.module()(trunk), chain(trunk))
