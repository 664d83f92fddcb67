"""The C++ kernels against the float64 definition. Each rule and dtype is a build, so the cases share a few."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.setting import on_threads
from mhc_compile import ops
from mhc_compile.definition import Rule
from mhc_compile.kernels import cpp, reference
from tests.kernels.contract import (
    NORMS,
    TOLERANCE,
    assert_near,
    check_chain,
    check_folded,
    random_chain,
    results,
    run_definition,
    run_ops,
    with_blends,
)

OPTIONS = (Rule().text, "cpp")
OTHER_MIXINGS = [Rule(3, "identity"), Rule(5, "permutations"), Rule(2, "unconstrained")]
RULES = [Rule(4), Rule(8), Rule(16), *OTHER_MIXINGS]


def name(value):
    return f"{value.mixing}{value.streams}" if isinstance(value, Rule) else None


def chain_results(chain, rule=None, block=None):
    return results(lambda *inputs: run_ops(*inputs, rule or Rule(), "cpp", block), *chain)


def assert_same_bits(actual, expected):
    assert all(torch.equal(a, e) for a, e in zip(actual, expected, strict=True))


@pytest.fixture(autouse=True)
def one_thread():
    """The definition's many small ops crawl on several threads when the cores are shared."""
    with on_threads(1):
        yield


@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize("width", [1, 63, 100, 1000])
@pytest.mark.parametrize("rule", RULES, ids=name)
def test_any_shape(rule, width, tokens):
    check_chain("cpp", rule, tokens=(tokens,), width=width)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", [Rule(single_pass=True), Rule(3, "identity", single_pass=True)], ids=name)
def test_single_pass(rule, dtype):
    check_chain("cpp", rule, blends="-b-b", width=63, dtype=dtype)


@pytest.mark.parametrize("rule", [Rule(static=True), Rule(3, "identity", single_pass=True, static=True)], ids=name)
def test_static(rule):
    check_chain("cpp", rule, blends="-b-", width=63)
    with on_threads(2):
        check_chain("cpp", rule, tokens=(700,), width=512)  # past the caches


@pytest.mark.parametrize("case", NORMS, ids=str)
@pytest.mark.parametrize(("width", "writes"), [(5, 1), (100, 3), (7001, 2)])
def test_norms(case, width, writes):
    check_folded(cpp, width, writes, **case)


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (Rule(), torch.float32),
        (Rule(), torch.bfloat16),
        (Rule(single_pass=True), torch.float32),
        (Rule(mixing="identity"), torch.float32),
        (Rule(streams=6), torch.float32),
    ],
    ids=str,
)
def test_a_width_that_the_backward_takes_in_slices(rule, dtype):
    width = 8100 if rule.mixing == "identity" else 21000 // rule.streams
    chain = with_blends(random_chain(rule, tokens=(150,), width=width, sites=3, dtype=dtype), "-b-")
    found, expected = (
        results(functools.partial(run_ops, rule=rule, path=path), *chain) for path in ("cpp", "reference")
    )
    assert_near(found, expected, 1e-4 if dtype is torch.float32 else 2e-2)


def test_bfloat16_mixers():
    check_chain("cpp", mixer_dtype=torch.bfloat16)


@pytest.mark.parametrize("tokens", [(), (17,), (2, 3, 7)])
@pytest.mark.parametrize(("width", "dtype"), [(7168, torch.float32), (7168, torch.bfloat16), (63, torch.bfloat16)])
def test_wide_streams_and_any_token_axes(width, dtype, tokens):
    check_chain("cpp", tokens=tokens, width=width, dtype=dtype)


@pytest.mark.parametrize("branch_dtype", [torch.bfloat16, torch.float16])
def test_narrow_branches_convert_as_torch_does(branch_dtype):
    check_chain("cpp", width=63, sites=3, branch_dtype=branch_dtype)

    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(branch_dtype).view(-1, 1)
    streams, gates = torch.zeros(len(every_value), 4, 1), torch.eye(20)[0].repeat(len(every_value), 1)
    mixer = torch.zeros(24, 4), torch.zeros(24), torch.zeros(3)
    written, *_ = cpp.forward(streams, every_value, gates, *mixer, Rule())
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(written[:, 0], every_value.float(), **exactly)

    zero = torch.zeros_like(every_value)
    statistics = cpp.forward(streams, zero, gates, *mixer, Rule())[3]
    for factor in (1.0, 1.5, 0.3, 1.0003):  # exact values, ties, subnormals, overflow
        d_written = torch.nn.functional.pad(every_value.float()[..., None] * factor, (0, 0, 0, 3))
        gradients = cpp.backward(streams, [zero], [gates], *mixer, statistics, d_written, zero.float(), None, Rule())
        torch.testing.assert_close(gradients[1], d_written[:, 0].to(branch_dtype), **exactly)


@pytest.mark.parametrize("iterations", [1, 2, 200])
def test_any_number_of_sinkhorn_rounds(iterations):
    check_chain("cpp", Rule(4, "sinkhorn", iterations))


@pytest.mark.parametrize(("tokens", "width"), [(203, 100), (515, 512), (515, 516)])  # the last two exceed 4 MiB
def test_any_thread_count(tokens, width):
    chain = random_chain(tokens=(tokens,), width=width)
    expected = results(lambda *inputs: run_definition(*inputs, Rule()), *chain, dtype=torch.float64)
    for count in (1, 2, 5):
        with on_threads(count):
            actual = chain_results(chain)
        assert_near(actual, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("rule", [Rule(), *OTHER_MIXINGS], ids=name)
def test_every_block_length_gives_the_same_gradients(rule):
    chain = random_chain(rule, width=40, sites=13)
    expected = chain_results(chain, rule, block=1)
    for block in range(2, 14):
        assert_near(chain_results(chain, rule, block), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("rule", [Rule(), Rule(3, "identity")], ids=name)
def test_bfloat16_replays_round_as_the_forward_did(rule):
    check_chain("cpp", rule, dtype=torch.bfloat16, sites=3)
    chain = random_chain(rule, width=43, sites=13, dtype=torch.bfloat16)
    expected = chain_results(chain, rule, block=1)
    for block in range(2, 14):
        assert_same_bits(chain_results(chain, rule, block), expected)


def test_a_very_long_block():
    chain = random_chain(sites=40)
    assert_near(chain_results(chain), chain_results(chain, block=1), TOLERANCE[torch.float32])


@pytest.mark.parametrize("missing", [(), ("d_written",), ("d_gates",), ("d_written", "d_gates")])
@pytest.mark.parametrize("writes", [0, 1])
@pytest.mark.parametrize("rule", [Rule(), *OTHER_MIXINGS], ids=name)
def test_one_step_equals_the_reference(rule, writes, missing):
    trunk, (branch,), (mixer, _) = random_chain(rule, width=37, sites=1)
    torch.manual_seed(0)
    streams, gates = torch.randn(17, rule.streams, 37), torch.rand(17, rule.gates)
    step = (streams, *((branch, gates) if writes else (None, None)), *mixer, rule)
    outputs = cpp.forward(*step)
    expected = reference.forward(*step)
    if size := {"sinkhorn": rule.streams, "permutations": rule.rows - 2 * rule.streams}.get(rule.mixing):
        softmaxes = expected[3][:, 2 * rule.streams : -1].unflatten(1, (-1, size))
        softmaxes -= softmaxes[..., -1:].clone()
    assert_near(outputs[1 - writes :], expected[1 - writes :], 1e-5)

    d_written = None if "d_written" in missing else torch.randn_like(streams)
    d_gates = None if "d_gates" in missing else torch.randn_like(gates)
    step = (streams, [branch] * writes, [gates] * writes, *mixer, outputs[3], d_written, trunk, d_gates, rule)
    actual, expected = ([g for g in path.backward(*step) if g is not None] for path in (cpp, reference))
    assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("logits", "expected"), [(torch.eye(4).roll(1, 1), [4, 1, 2, 3]), (torch.ones(4, 4), [2.5] * 4)]
)
def test_the_matrix_is_applied_the_right_way_round(logits, expected):
    streams = torch.arange(1.0, 5).view(1, 4, 1)
    mixer = torch.zeros(24, 4), torch.cat([torch.zeros(8), 50 * logits.flatten()]), torch.ones(3)
    _, gates, _ = ops.read(streams, *mixer, *OPTIONS)
    written, *_ = ops.write_read(streams, torch.zeros(1, 1), gates, *mixer, [], *OPTIONS)
    assert written.flatten().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("rule", [Rule(), *OTHER_MIXINGS], ids=name)
def test_extreme_logits_and_zero_tokens_stay_finite(rule):
    trunk, branches, mixers = random_chain(rule)
    for tensor in (trunk, *branches):
        tensor[3] = 0
    for _, bias, _ in mixers:
        bias.copy_(1e4 * bias.sign())
    assert all(tensor.isfinite().all() for tensor in chain_results((trunk, branches, mixers), rule))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_stays_in_its_token(dtype):
    trunk, branches, mixers = random_chain(tokens=(37,), width=21, dtype=dtype)
    trunk[3, 20] = torch.nan
    for tensor in chain_results((trunk, branches, mixers))[:6]:  # the reads; the trunk's and branches' gradients
        assert tensor.isnan().any(-1).nonzero().flatten().tolist() == [3]


def step_results(inputs, seeds):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = ops.write_read(*inputs, [], *OPTIONS)[:3]
    return [*outputs, *torch.autograd.grad(outputs, inputs, seeds)]


@pytest.mark.parametrize(
    "layout",
    [
        lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
        lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
        lambda tensor: tensor[:1].expand_as(tensor),
        lambda tensor: tensor[:, :1].expand_as(tensor) if tensor.ndim == 3 else tensor,
        lambda tensor: torch.cat([torch.zeros(1), tensor.flatten()])[1:].view_as(tensor),
    ],
    ids=["strided", "transposed", "equal tokens", "equal streams", "unaligned"],
)
def test_any_layout_gives_the_values_of_a_packed_copy(layout):
    torch.manual_seed(0)
    shapes = [(17, 4, 24), (17, 24), (17, 20), (24, 96), (24,), (3,)]
    tensors = [layout(torch.randn(shape)) for shape in shapes + shapes[:3]]
    packed = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    assert_same_bits(step_results(tensors[:6], tensors[6:]), step_results(packed[:6], packed[6:]))


def test_no_tokens():
    check_chain("cpp", tokens=(2, 0))


@pytest.mark.parametrize("width", [37, 600])
def test_a_token_has_the_same_bits_in_a_batch_of_any_size(width):
    _, (branch,), (mixer, _) = random_chain(tokens=(39,), width=width, sites=1)
    step = torch.randn(39, 4, width), branch, torch.rand(39, 20)
    whole = cpp.forward(*step, *mixer, Rule())
    for count in (1, 6, 17):
        part = cpp.forward(*(tensor[-count:] for tensor in step), *mixer, Rule())
        assert_same_bits(part, [tensor[-count:] for tensor in whole])


@pytest.mark.parametrize("width", [512, 528])  # 16-bit rows of the second are not whole cache lines
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_16_bit_results_that_pass_the_caches_by_have_the_same_bits(dtype, width):
    def run(streams, branch, gates):
        outputs = written, read, following, statistics = cpp.forward(streams, branch, gates, *mixer, Rule())
        gradients = cpp.backward(streams, [branch], [gates], *mixer, statistics, written, read, following, Rule())
        return [tensor[-23:] for tensor in (*outputs, *gradients[:3])]

    _, (branch,), (mixer, _) = random_chain(tokens=(1031,), width=width, sites=1, branch_dtype=torch.bfloat16)
    step = torch.randn(1031, 4, width).to(dtype), branch, torch.rand(1031, 20)
    assert_same_bits(run(*step), run(*(tensor[-23:] for tensor in step)))


def test_runs_give_identical_bits_from_any_python_thread():
    chain = random_chain(tokens=(300,), width=512, sites=3)

    def run(_):
        with on_threads(2):
            return chain_results(chain)

    with on_threads(2), ThreadPoolExecutor(2) as pool:
        expected = run(None)
        for actual in pool.map(run, range(10)):
            assert_same_bits(actual, expected)


def test_a_chain_reuses_dead_streams_and_keeps_none_afterwards():
    trunk, (branch,), (mixer, _) = random_chain(tokens=(256,), width=512, sites=1)
    gates = torch.rand(256, 20)

    def step(streams):
        return cpp.forward(streams, branch, gates, *mixer, Rule())[0]

    first = step(trunk[:, None].expand(-1, 4, -1))
    address, alias, values = first.data_ptr(), first[5], first[5].clone()
    second = step(first)
    del first
    third = step(second)
    assert third.data_ptr() != address
    assert torch.equal(alias, values)
    del alias
    assert step(third).data_ptr() == address
    assert cpp.memory._Loan.newest() is None


def last_of_many_tokens(tail):
    """131,080 tokens, which at n = 4 and C = 4096 pass 2³¹ values. The zero pages before the tail take no memory."""
    whole = torch.from_numpy(np.zeros((131_080, tail[0].nbytes), np.uint8)).view(tail.dtype)
    whole[-len(tail) :] = tail.flatten(1)
    return whole.view(-1, *tail.shape[1:])


def tails(outputs):
    return [tensor[-8:].clone() for tensor in outputs]


def wide_step():
    row, (branch,), (mixer, _) = random_chain(tokens=(8,), width=4096, sites=1, dtype=torch.bfloat16)
    return (torch.stack([row, -row, branch, 2 * row], 1), branch, torch.rand(8, 20)), mixer


def test_a_read_beyond_32_bit_offsets():
    (streams, _, _), mixer = wide_step()
    actual = tails(ops.read(last_of_many_tokens(streams), *mixer, *OPTIONS))
    assert_same_bits(actual, ops.read(streams, *mixer, *OPTIONS))


@pytest.mark.skipif(not os.environ.get("MHC_LARGE_TESTS"), reason="writes 11 GB; set MHC_LARGE_TESTS=1")
def test_a_write_and_its_backward_beyond_32_bit_offsets():
    def forward(*step):
        return tails(cpp.forward(*step, *mixer, Rule()))

    def backward(streams, branch, gates, statistics):
        return tails(cpp.backward(streams, [branch], [gates], *mixer, statistics, streams, branch, gates, Rule())[:3])

    step, mixer = wide_step()
    outputs = forward(*step)
    assert_same_bits(forward(*map(last_of_many_tokens, step)), outputs)
    assert_same_bits(backward(*map(last_of_many_tokens, (*step, outputs[3]))), backward(*step, outputs[3]))
