"""Checks that every kernel path must pass: its ops against autograd on the float64 definition."""

import functools

import torch

from mhc_compile import definition, eager_ops, ops
from mhc_compile.definition import Rule
from mhc_compile.kernels.variants import Variant, errors, uses_tf32

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def random_chain(
    rule=None, tokens=(17,), width=24, sites=2, dtype=torch.float32, branch_dtype=None, device="cpu", mixer_dtype=None
):
    """Seeded inputs for a chain: the trunk, a branch output for each site, and one more mixer than sites."""
    rule, generator = rule or Rule(), torch.Generator().manual_seed(0)

    def draw(shape, std, dtype):
        return (torch.randn(shape, generator=generator) * std).to(device, dtype)

    fan_in, real = rule.streams * width, mixer_dtype or definition.coefficient_dtype(dtype)
    spread = 1 / rule.streams if rule.mixing == "unconstrained" else 1.0
    stds = fan_in**-0.5, spread, spread
    mixers = [[draw(*pair, real) for pair in zip(rule.shapes(width), stds, strict=True)] for _ in range(sites + 1)]
    branches = [draw((*tokens, width), 1, branch_dtype or dtype) for _ in range(sites)]
    return draw((*tokens, width), 1, dtype), branches, mixers


class Dispatched:
    """The custom ops behind the interface of `eager_ops`."""

    @staticmethod
    def read(streams, mixer, rule, path):
        return ops.read(streams, *mixer, rule.text, path)

    @staticmethod
    def write_read(streams, branch, gates, mixer, replay, rule, path, *blend):
        return ops.write_read(streams, branch, gates, *mixer, replay, rule.text, path, *blend)


FRONTS = {"ops": Dispatched, "eager": eager_ops}


def with_blends(chain, pattern):
    """The chain with a blend before each write whose letter is not "-". That of "0" has a factor of zero."""
    trunk, branches, mixers = chain
    generator = torch.Generator().manual_seed(2)
    factors = (torch.rand(len(pattern), generator=generator) + 0.4).to(mixers[0][0])  # views, of every alignment
    factors[1::3] *= -1
    factors[[letter == "0" for letter in pattern]] = 0
    shifts = torch.randn(len(pattern), *trunk.shape, generator=generator).to(trunk)
    blends = [[] if letter == "-" else [factors[at], shifts[at]] for at, letter in enumerate(pattern)]
    return trunk, branches, mixers, blends


def run_ops(trunk, branches, mixers, rule, path, block=None, front="ops", blends=None):
    """Every read of the chain, with the streams kept once per `block` sites."""
    streams = trunk.unsqueeze(-2).expand(*trunk.shape[:-1], rule.streams, -1)
    read, gates, _ = FRONTS[front].read(streams, mixers[0], rule, path)
    reads, replay = [read], []
    for index, (branch, mixer) in enumerate(zip(branches, mixers[1:], strict=True)):
        if index % (block or len(branches)) == 0:
            replay = []
        blend = blends[index] if blends else []
        following = [*(replay or [streams]), branch, gates, *blend]
        streams, read, gates, _ = FRONTS[front].write_read(streams, branch, gates, mixer, replay, rule, path, *blend)
        reads.append(read)
        replay = following
    return reads


def run_definition(trunk, branches, mixers, rule, blends=None):
    streams = trunk.unsqueeze(-2).expand(*trunk.shape[:-1], rule.streams, -1)
    read, gates = definition.read(streams, *mixers[0], rule)
    reads = [read]
    for index, (branch, mixer) in enumerate(zip(branches, mixers[1:], strict=True)):
        if blends and blends[index]:
            factor, shift = blends[index]
            streams = factor * streams + shift.unsqueeze(-2)
        streams = definition.write(streams, branch, gates)
        read, gates = definition.read(streams, *mixer, rule, gates)
        reads.append(read)
    return reads


def results(run, trunk, branches, mixers, blends=None, dtype=None):
    """The reads and the gradient of every input, under seeded output gradients."""

    def leaf(tensor):
        return tensor.detach().to(dtype or tensor.dtype).requires_grad_()

    trunk, branches, mixers = leaf(trunk), [leaf(y) for y in branches], [[leaf(p) for p in m] for m in mixers]
    blends = [[leaf(tensor) for tensor in blend] for blend in blends or []]
    reads = run(trunk, branches, mixers, **({"blends": blends} if blends else {}))
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(read.shape, generator=generator).bfloat16().to(read) for read in reads]
    inputs = [trunk, *branches, *(p for group in (*mixers, *blends) for p in group)]
    return [*reads, *torch.autograd.grad(reads, inputs, seeds, materialize_grads=True)]


def assert_near(actual, expected, tolerance):
    """Each tensor's largest error is within `tolerance` of its largest value, or of 1."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == e.shape
        if e.numel():
            error = (a.double() - e.double()).abs().max() / e.abs().max().clamp(min=1)
            assert error <= tolerance, f"result {index} is off by {error:.2g}"


def check_folded(path, width, writes, dtype=torch.float32, branch_dtype=None, blends=False, **rule):
    """One step of a rule with a norm or compact streams, on the kernels of a path's module."""
    rule = Rule(iterations=2, eps=1e-3, **rule)
    device = torch.device("cuda" if "triton" in path.__name__ and torch.cuda.is_available() else "cpu")
    variant = Variant(
        rule, width, device, dtype, (dtype,) * (3 + rule.affine), branch_dtype or dtype, (blends,) * writes
    )
    found = errors(variant._replace(tf32=uses_tf32(dtype, branch_dtype)), path)
    assert sum("norm" in error.name for error in found) == rule.affine
    assert [error for error in found if not error.size < error.tolerance / 2] == []


NORMS = [
    {"norm": "layer", "affine": 2, "read_dtype": "float32"},
    {"norm": "layer", "affine": 0, "read_dtype": "float16", "branch_dtype": torch.float16, "streams": 3},
    {"norm": "rms", "affine": 1, "read_dtype": "bfloat16", "dtype": torch.bfloat16, "blends": True},
]


def check_chain(path, rule=None, block=None, front="ops", blends=None, **shape):
    """`blends` is a pattern of `with_blends`, and sets the number of sites."""
    rule = rule or Rule()
    chain = (
        with_blends(random_chain(rule, sites=len(blends), **shape), blends) if blends else random_chain(rule, **shape)
    )
    actual = results(functools.partial(run_ops, rule=rule, path=path, block=block, front=front), *chain)
    expected = results(functools.partial(run_definition, rule=rule), *chain, dtype=torch.float64)
    assert_near(actual, expected, max(TOLERANCE[tensor.dtype] for tensor in actual))
