"""Checks that every kernel path must pass: its ops against autograd on the float64 definition."""

import torch

from mhc_compile import definition, eager_ops, ops
from mhc_compile.definition import Rule

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def random_chain(rule=None, tokens=(17,), width=24, sites=2, dtype=torch.float32, branch_dtype=None, device="cpu"):
    """Seeded inputs for a chain: the trunk, a branch output for each site, and one more mixer than sites."""
    rule, generator = rule or Rule(), torch.Generator().manual_seed(0)

    def draw(shape, std, dtype):
        return (torch.randn(shape, generator=generator) * std).to(device, dtype)

    fan_in, real = rule.streams * width, definition.coefficient_dtype(dtype)
    spread = 1 / rule.streams if rule.mixing == "unconstrained" else 1.0
    mixers = [
        [draw((rule.rows, fan_in), fan_in**-0.5, real), draw(rule.rows, spread, real), draw(3, spread, real)]
        for _ in range(sites + 1)
    ]
    branches = [draw((*tokens, width), 1, branch_dtype or dtype) for _ in range(sites)]
    return draw((*tokens, width), 1, dtype), branches, mixers


class Dispatched:
    """The custom ops behind the interface of `eager_ops`."""

    @staticmethod
    def read(streams, mixer, rule, path):
        return ops.read(streams, *mixer, rule.mixing, rule.iterations, path)

    @staticmethod
    def write_read(streams, branch, gates, mixer, replay, rule, path):
        return ops.write_read(streams, branch, gates, *mixer, replay, rule.mixing, rule.iterations, path)


FRONTS = {"ops": Dispatched, "eager": eager_ops}


def run_ops(trunk, branches, mixers, rule, path, block=None, front="ops"):
    """Every read of the chain, with the streams kept once per `block` sites."""
    streams = trunk.unsqueeze(-2).expand(*trunk.shape[:-1], rule.streams, -1)
    read, gates, _ = FRONTS[front].read(streams, mixers[0], rule, path)
    reads, replay = [read], []
    for index, (branch, mixer) in enumerate(zip(branches, mixers[1:], strict=True)):
        if index % (block or len(branches)) == 0:
            replay = []
        following = [*(replay or [streams]), branch, gates]
        streams, read, gates, _ = FRONTS[front].write_read(streams, branch, gates, mixer, replay, rule, path)
        reads.append(read)
        replay = following
    return reads


def run_definition(trunk, branches, mixers, rule):
    streams = trunk.unsqueeze(-2).expand(*trunk.shape[:-1], rule.streams, -1)
    read, gates = definition.read(streams, *mixers[0], rule)
    reads = [read]
    for branch, mixer in zip(branches, mixers[1:], strict=True):
        streams = definition.write(streams, branch, gates)
        read, gates = definition.read(streams, *mixer, rule)
        reads.append(read)
    return reads


def results(run, trunk, branches, mixers, dtype=None):
    """The reads and the gradient of every input, under seeded output gradients."""

    def leaf(tensor):
        return tensor.detach().to(dtype or tensor.dtype).requires_grad_()

    trunk, branches, mixers = leaf(trunk), [leaf(y) for y in branches], [[leaf(p) for p in m] for m in mixers]
    reads = run(trunk, branches, mixers)
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(read.shape, generator=generator).bfloat16().to(read) for read in reads]
    inputs = [trunk, *branches, *(p for mixer in mixers for p in mixer)]
    return [*reads, *torch.autograd.grad(reads, inputs, seeds, materialize_grads=True)]


def assert_near(actual, expected, tolerance):
    """Each tensor's largest error is within `tolerance` of its largest value, or of 1."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == e.shape
        if e.numel():
            error = (a.double() - e.double()).abs().max() / e.abs().max().clamp(min=1)
            assert error <= tolerance, f"result {index} is off by {error:.2g}"


def check_chain(path, rule=None, block=None, front="ops", **shape):
    rule = rule or Rule()
    chain = random_chain(rule, **shape)
    actual = results(lambda *inputs: run_ops(*inputs, rule, path, block, front), *chain)
    expected = results(lambda *inputs: run_definition(*inputs, rule), *chain, dtype=torch.float64)
    assert_near(actual, expected, max(TOLERANCE[tensor.dtype] for tensor in actual))
