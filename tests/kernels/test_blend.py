"""A write that starts with `factor * streams + shift`: on the CPU paths, and through the passes."""

import functools
import operator

import pytest
import torch
from torch import fx

from benchmarks.setting import on_threads
from mhc_compile import ops
from mhc_compile.definition import MIXINGS, Rule
from mhc_compile.passes.fuse import fuse
from mhc_compile.passes.recompute import STEP, Scheduled, schedule_recompute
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
from tests.kernels.test_cpp import OPTIONS, OTHER_MIXINGS, assert_same_bits, name

PATTERN = "b-bb0-b"


@pytest.mark.parametrize("mixing", MIXINGS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_reference(mixing, dtype):
    check_chain("reference", Rule(3, mixing, 3), blends="b-b0", dtype=dtype, tokens=(2, 5), block=3)


@pytest.mark.parametrize("block", [1, 2, None])
@pytest.mark.parametrize("width", [1, 63])
@pytest.mark.parametrize("rule", [Rule(), Rule(8), *OTHER_MIXINGS], ids=name)
def test_cpp(rule, width, block):
    check_chain("cpp", rule, block, blends=PATTERN, width=width)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("tokens", [(), (2, 0), (2, 3)])
def test_any_token_axes_and_a_narrow_branch(front, tokens):
    check_chain("cpp", front=front, blends="bb-", tokens=tokens, branch_dtype=torch.bfloat16)


@pytest.mark.parametrize("rule", [Rule(), Rule(3, "identity")], ids=name)
def test_threads_and_streams_too_large_for_the_caches(rule):
    with on_threads(3):
        check_chain("cpp", rule, blends="bb", tokens=(701,), width=512)


@pytest.mark.parametrize("rule", [Rule(), Rule(3, "identity")], ids=name)
def test_bfloat16_replays_round_as_the_forward_did(rule):
    check_chain("cpp", rule, blends="b-b", dtype=torch.bfloat16)
    chain = with_blends(random_chain(rule, tokens=(64,), width=523, sites=7, dtype=torch.bfloat16), "b-bbb-b")
    one, seven = (results(functools.partial(run_ops, rule=rule, path="cpp", block=k), *chain) for k in (1, 7))
    assert_same_bits(seven, one)


def step():
    _, (branch,), (mixer, _), (blend,) = with_blends(random_chain(tokens=(2, 3), width=8, sites=1), "b")
    return [torch.randn(2, 3, 4, 8), branch, torch.rand(2, 3, 20), *mixer], blend


def test_operands_of_other_dtypes_and_layouts():
    tensors, (factor, shift) = step()

    def run(*blend):
        read = ops.write_read(*tensors, [], *OPTIONS, *(tensor.requires_grad_() for tensor in blend))[1]
        return read, *torch.autograd.grad(read.square().sum(), blend)

    blend = factor.bfloat16(), shift[:1].bfloat16().expand_as(shift)
    actual, expected = run(*blend), run(*(tensor.detach().float().contiguous() for tensor in blend))
    assert_same_bits(actual, [expected[0], *(gradient.bfloat16() for gradient in expected[1:])])


@pytest.mark.parametrize("front", FRONTS)
def test_a_block_across_a_reshaped_trunk(front):
    def run(trunk, branches, mixers, blends):
        read, write_read = FRONTS[front].read, FRONTS[front].write_read
        streams = trunk.unsqueeze(-2).expand(2, 3, 4, -1)
        first = [streams, branches[0], read(streams, mixers[0], Rule(), "cpp")[1]]
        streams, _, gates, _ = write_read(*first, mixers[1], [], Rule(), "cpp", *blends[0])
        second = [tensor.flatten(0, 1) for tensor in (streams, branches[1], gates)]
        blend = blends[1][0], blends[1][1].flatten(0, 1)
        return [write_read(*second, mixers[2], first + blends[0], Rule(), "cpp", *blend)[1].view_as(trunk)]

    chain = with_blends(random_chain(tokens=(2, 3)), "bb")
    expected = results(lambda *inputs, blends: run_definition(*inputs, Rule(), blends)[-1:], *chain)
    assert_near(results(run, *chain), expected, 1e-4)


def test_a_malformed_blend_is_refused():
    tensors, (factor, shift) = step()
    for blend in ((factor, shift[0]), (factor[None], shift), (factor, None), (None, shift)):
        with pytest.raises(ValueError, match="A blend needs"):
            ops.write_read(*tensors, [], *OPTIONS, *blend)


def test_opcheck():
    tensors, blend = step()
    for tensor in (*tensors, *blend):
        tensor.requires_grad_()
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    outcome = torch.library.opcheck(ops.write_read, (*tensors, [], *OPTIONS, *blend), test_utils=checks)
    assert set(outcome.values()) == {"SUCCESS"}


def rewritten(pattern, example):
    """A chain as the rewriter leaves it, with lone writes. It takes the arguments of `run_definition`."""
    graph = fx.Graph()
    trunk, branches, mixers, blends = map(graph.placeholder, ("trunk", "branches", "mixers", "blends"))

    def item(node, *path):
        return functools.reduce(lambda node, index: graph.call_function(operator.getitem, (node, index)), path, node)

    def read(streams, site):
        mixer = [item(mixers, site, part) for part in range(3)]
        node = graph.call_function(torch.ops.mhc.read.default, (streams, *mixer, *OPTIONS))
        node.meta[STEP] = Scheduled(site, Rule(), 8, example.dtype, example.shape[-1], example.shape[:-1])
        return item(node, 0), item(node, 1)

    streams = graph.call_method("expand", (graph.call_method("unsqueeze", (trunk, -2)), -1, 4, -1))
    reads = [read(streams, 0)]
    for site, letter in enumerate(pattern):
        blend = [] if letter == "-" else [item(blends, site, 0), item(blends, site, 1)]
        streams = graph.call_function(
            torch.ops.mhc.write.default, (streams, item(branches, site), reads[-1][1], *blend)
        )
        reads.append(read(streams, site + 1))
    graph.output([value for value, _ in reads])
    return graph


@pytest.mark.parametrize("backend", [None, "inductor"])
@torch.compiler.config.patch(force_disable_caches=True)  # their key does not show the backward
def test_lone_writes_fuse_into_one_block(backend):
    chain = with_blends(random_chain(tokens=(5,), sites=3), "b-b")
    expected = results(functools.partial(run_definition, rule=Rule()), *chain, dtype=torch.float64)
    graph, plain = rewritten("b-b", chain[0]), rewritten("---", chain[0])

    def runnable():
        forward = fx.GraphModule(torch.nn.Module(), graph).forward
        return torch.compile(forward, backend=backend, fullgraph=True) if backend else forward

    assert_near(results(fx.GraphModule(torch.nn.Module(), graph), *chain), expected, 1e-4)
    fuse(graph)
    fuse(plain)
    assert not graph.find_nodes(op="call_function", target=torch.ops.mhc.write.default)
    (block,), (plain_block,) = schedule_recompute(graph), schedule_recompute(plain)
    assert block.adds == (1, 2, 3)
    assert block.saved_bytes == plain_block.saved_bytes + 2 * chain[0].nbytes
    assert_near(results(runnable(), *chain), expected, 1e-4)
    assert_near(runnable()(*chain), expected[:4], 1e-4)
