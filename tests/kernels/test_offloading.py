"""Saved-tensor hooks see each tensor of a recompute block once."""

import gc
import weakref

import pytest
import torch

from mhc_compile.definition import Rule
from tests.kernels.contract import assert_near, random_chain, results, run_ops, with_blends

RULE, SITES, TOKENS, WIDTH = Rule(iterations=2), 6, 5, 40


class Offloading(torch.autograd.graph.saved_tensors_hooks):
    """As torchtune's, it hands a tensor back once."""

    def __init__(self, once=True):
        self.values, self.stored, self.unpacked = 0, [], []

        def pack(tensor):
            self.values += tensor.numel() * (tensor.shape[-1:] == (WIDTH,))
            self.stored.append(tensor.detach().clone())
            return len(self.stored) - 1

        def unpack(index):
            tensor = self.stored[index].clone()
            self.stored[index] = None if once else self.stored[index]
            self.unpacked.append(weakref.ref(tensor))
            return tensor

        super().__init__(pack, unpack)


def run(trunk, branches, mixers, blends=None, block=3):
    return run_ops(trunk, branches, mixers, RULE, "reference", block, "eager", blends)


def chain():
    return with_blends(random_chain(RULE, (TOKENS,), WIDTH, SITES), "b-----")


@pytest.mark.parametrize(("block", "rows"), [(1, 1 + 5 * 4), (3, 1 + 4), (6, 1)])
def test_each_tensor_is_packed_and_unpacked_once(block, rows):
    hooks = Offloading()

    def offloaded(*inputs, blends):
        with hooks:
            return run(*inputs, blends, block)

    assert_near(results(offloaded, *chain()), results(lambda *inputs, blends: run(*inputs, blends, block), *chain()), 0)
    assert hooks.values == (rows + SITES + 1) * TOKENS * WIDTH  # the streams, the branch outputs and the shift
    assert len(hooks.unpacked) == len(hooks.stored)


def test_a_retained_graph_holds_nothing_unpacked():
    trunk, branches, mixers, blends = chain()
    hooks = Offloading(once=False)
    with hooks:
        loss = run(trunk.requires_grad_(), branches, mixers, blends)[-1].sum()
    first, second = (torch.autograd.grad(loss, trunk, retain_graph=True) for _ in range(2))
    gc.collect()
    assert_near(first, second, 0)
    assert hooks.unpacked and not any(reference() is not None for reference in hooks.unpacked)


def test_second_derivatives():
    def second():
        trunk, branches, mixers, blends = chain()
        loss = run(trunk.requires_grad_(), [branch * trunk for branch in branches], mixers, blends)[-1].sin().sum()
        return torch.autograd.grad(torch.autograd.grad(loss, trunk, create_graph=True)[0].square().sum(), trunk)

    with Offloading(once=False):
        actual = second()
    assert_near(actual, second(), 1e-5)
