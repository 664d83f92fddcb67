"""The Triton kernels against float64: on a GPU if there is one, else interpreted, with every access checked."""

import pytest
import torch

from mhc_compile import definition, ops
from mhc_compile.definition import MIXINGS, Rule
from mhc_compile.errors import MHCError
from mhc_compile.kernels import variants
from tests.kernels.contract import (
    NORMS,
    assert_near,
    check_chain,
    check_folded,
    random_chain,
    results,
    run_definition,
    run_ops,
    with_blends,
)

pytest.importorskip("triton")

from mhc_compile.kernels import triton as path
from mhc_compile.kernels.triton import launches, runtime, step, tiles
from tests.kernels.triton_tools.cases import CHIPS
from tests.kernels.triton_tools.watch import watching

DEVICE = "cpu" if runtime.INTERPRETED else "cuda"
QUICK = Rule(iterations=2)  # Sinkhorn's rounds are most of the interpreter's time


@pytest.fixture(autouse=True)
def checked_accesses(monkeypatch):
    launches.cached.cache_clear()  # some tests change the tiles
    if not runtime.INTERPRETED:
        yield
        return
    # A result or partial sum that no program stored shows up as NaN.
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(torch.nan))
    with watching():
        yield


def check(rule=QUICK, tokens=(3,), sites=1, **shape):
    check_chain("triton", rule, tokens=tokens, sites=sites, device=DEVICE, **shape)


def run(chain, rule=QUICK, block=None):
    return results(lambda *inputs: run_ops(*inputs, rule, "triton", block), *chain)


@pytest.mark.parametrize("single_pass", [False, True])
def test_default_rule(single_pass):
    check(Rule(single_pass=single_pass), tokens=(2, 5), sites=3)


@pytest.mark.parametrize(
    ("n", "mixing"), [(n, mixing) for n in (2, 3, 4, 5) for mixing in MIXINGS] + [(8, "sinkhorn"), (16, "sinkhorn")]
)
def test_streams_and_mixings(n, mixing):
    check(Rule(n, mixing, 2), tokens=(2,), sites=2 if n in (3, 8) else 1)


@pytest.mark.parametrize(("n", "mixing"), [(4, mixing) for mixing in MIXINGS] + [(2, "identity"), (5, "sinkhorn")])
def test_single_pass(n, mixing):
    blends = "-b-b" if mixing == "sinkhorn" else "--"
    check_chain("triton", Rule(n, mixing, 2, single_pass=True), blends=blends, tokens=(2,), device=DEVICE)


@pytest.mark.parametrize(("n", "single_pass"), [(4, False), (3, True), (5, False), (5, True)])
def test_static(n, single_pass):
    check_chain("triton", Rule(n, "sinkhorn", 2, single_pass, static=True), blends="-b-", tokens=(3,), device=DEVICE)


@pytest.mark.parametrize("n", [4, 5])
def test_bfloat16_mixers(n):
    check(Rule(n, iterations=2), tokens=(2,), mixer_dtype=torch.bfloat16)


@pytest.mark.parametrize("n", [4, 6])
@pytest.mark.parametrize(
    ("dtype", "branch_dtype"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16), (torch.float32, torch.float16)],
)
def test_dtypes(n, dtype, branch_dtype):
    check(Rule(n, iterations=2), dtype=dtype, branch_dtype=branch_dtype, tokens=(2,))


@pytest.mark.parametrize(
    ("n", "width", "tokens"),
    [(4, 1, 17), (4, 63, 1), (4, 100, 17), (4, 1000, 1), (3, 70, 65), (8, 1, 17), (5, 130, 1)],
)
def test_sizes(n, width, tokens):
    check(Rule(n, iterations=1), width=width, tokens=(tokens,))


@pytest.mark.parametrize(("case", "writes"), zip(NORMS, (1, 2, 3), strict=True), ids=str)
def test_norms(case, writes):
    check_folded(path, 40, writes, **case)


@pytest.mark.parametrize(("norm", "writes"), [({}, 3), (NORMS[0] | {"read_dtype": "bfloat16"}, 2)], ids=str)
def test_compact_streams(monkeypatch, norm, writes):
    monkeypatch.setattr(runtime, "chip", lambda device: runtime.H100._replace(processors=1))  # so that programs loop
    check_folded(path, 300 if norm else 24, writes, branch_dtype=torch.bfloat16, compact=True, **norm)


def test_widest_model():
    check(Rule(2, "identity"), width=7168, tokens=(1,), dtype=torch.bfloat16)


@pytest.mark.parametrize(("n", "tokens", "sites"), [(4, 40, 1), (5, 65, 0)])
def test_programs_that_loop(monkeypatch, n, tokens, sites):
    """A full chip gives each program many tiles, where these small cases would give it one."""
    monkeypatch.setattr(tiles, "split", lambda steps, *_: (tiles.ceil_div(steps, 2), 2))
    check(Rule(n, "identity"), width=70, tokens=(tokens,), sites=sites)


@pytest.mark.skipif(not runtime.INTERPRETED, reason="a GPU runs its own tiles")
@pytest.mark.parametrize("chip", ["sm_75", "sm_80", "sm_89", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiles_of_other_chips(monkeypatch, chip, dtype):
    monkeypatch.setattr(runtime, "chip", lambda _: CHIPS[chip])
    check(width=70, dtype=dtype)


@pytest.mark.parametrize("iterations", [1, 11, 12, 35])
def test_iterations(iterations):
    check(Rule(3, iterations=iterations), tokens=(1,))


@pytest.mark.parametrize(("n", "dtype"), [(3, torch.float32), (4, torch.bfloat16), (5, torch.float16)])
def test_block_length_changes_no_gradient(monkeypatch, n, dtype):
    monkeypatch.setattr(step, "MOST_WRITES", 3)  # so that five sites take more than one launch to replay
    rule = Rule(n, iterations=1)
    chain = random_chain(rule, tokens=(1,), sites=5, dtype=dtype, device=DEVICE)
    # A GPU compiles a kernel for each number of writes, and may order its sums differently in each.
    assert_near(run(chain, rule, 5), run(chain, rule, 1), 0 if runtime.INTERPRETED else 8 * torch.finfo(dtype).eps)


def test_a_block_longer_than_one_launch():
    check(Rule(2, "identity"), tokens=(1,), sites=step.MOST_WRITES + 1)


@pytest.mark.parametrize(
    ("n", "mixing", "dtype", "blends"),
    [
        (4, "sinkhorn", torch.bfloat16, "b-b"),
        (3, "unconstrained", torch.float32, "bb0-"),
        (2, "identity", torch.float32, "b0b"),
        (5, "unconstrained", torch.float32, "bb-"),
        (6, "identity", torch.float16, "b0"),
    ],
)
def test_blends(monkeypatch, n, mixing, dtype, blends):
    monkeypatch.setattr(step, "MOST_WRITES", 3)
    check_chain("triton", Rule(n, mixing, 2), blends=blends, tokens=(2,), width=70, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("n", [4, 6])
def test_a_blend_is_rounded_with_its_write(n):
    rule = Rule(n, iterations=1)
    chain = random_chain(rule, tokens=(17,), width=130, sites=1, dtype=torch.bfloat16, device=DEVICE)
    _, (branch,), (mixer, _), (blend,) = with_blends(chain, "b")
    streams, gates = torch.randn(17, n, 130, device=DEVICE).bfloat16(), torch.rand(17, rule.gates, device=DEVICE)
    written = path.forward(streams, branch, gates, *mixer, rule, blend)[0]
    exact = definition.write(streams.double(), branch.double(), gates.double(), *blend).bfloat16()
    assert (written != exact).float().mean() < 0.005


def test_no_tokens():
    check(tokens=(2, 0))


def test_strided_inputs_and_gradients():
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    def gradients(layout):
        trunk, (branch,), mixers = random_chain(QUICK, tokens=(3,), sites=1, device=DEVICE)
        leaves = [layout(tensor).requires_grad_() for tensor in (trunk, branch, *mixers[1])]
        read = run_ops(leaves[0], leaves[1:2], [mixers[0], leaves[2:]], QUICK, "triton")[-1]
        return read, *torch.autograd.grad(read, leaves, layout(read.new_ones(())).expand_as(read))

    assert_near(gradients(spread), gradients(torch.clone), 0)


def test_identical_bits():
    chain = random_chain(QUICK, tokens=(2 if runtime.INTERPRETED else 4099,), width=200, sites=1, device=DEVICE)
    first = run(chain)
    for _ in range(1 if runtime.INTERPRETED else 10):
        assert_near(run(chain), first, 0)


@pytest.mark.parametrize("rule", [Rule(3), Rule(3, "permutations"), Rule(3, "unconstrained"), Rule(5, iterations=5)])
def test_extreme_logits_and_an_all_zero_token(rule):
    trunk, branches, mixers = random_chain(rule, tokens=(2,), sites=1, device=DEVICE)
    trunk[0] = branches[0][0] = 0
    for _, bias, scale in mixers:
        bias.copy_(1e4 * bias.sign())
        scale.fill_(1e4 if rule.mixing != "unconstrained" else 1)
    assert all(result.isfinite().all() for result in run((trunk, branches, mixers), rule))


@pytest.mark.parametrize("n", [4, 6])
def test_the_matrix_is_not_transposed(n):
    rule = Rule(n, iterations=2)
    streams = torch.arange(1.0, n + 1, device=DEVICE).view(1, n, 1)
    logits = 50 * torch.eye(n, device=DEVICE).roll(1, 1)
    mixer = streams.new_zeros(rule.rows, n), torch.cat([logits.new_zeros(2 * n), logits.flatten()]), streams.new_ones(3)
    options = (rule.text, "triton")
    gates = ops.read(streams, *mixer, *options)[1]
    written = ops.write_read(streams, streams.new_zeros(1, 1), gates, *mixer, [], *options)[0]
    assert_near([written], [streams.roll(1, 1)], 1e-4)


@pytest.mark.parametrize("n", [4, 6])
def test_bfloat16_streams_are_rounded_once_to_nearest(n):
    rule = Rule(n, iterations=1)
    _, (branch,), (mixer, _) = random_chain(rule, tokens=(2,), width=128, sites=1, dtype=torch.bfloat16, device=DEVICE)
    streams, gates = torch.randn(2, n, 128, device=DEVICE).bfloat16(), torch.rand(2, rule.gates, device=DEVICE)
    written = path.forward(streams, branch, gates, *mixer, rule)[0]
    exact = definition.write(streams.double(), branch.double(), gates.double()).bfloat16()
    assert (written != exact).float().mean() < 0.005


def test_float32_follows_the_matmul_precision():
    chain = random_chain(QUICK, tokens=(3,), sites=0, device=DEVICE)
    (expected,) = run_definition(chain[0].double(), [], chain[2], QUICK)
    errors = {}
    try:
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            errors[precision] = (run_ops(*chain, QUICK, "triton")[0] - expected).abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert errors["highest"] < 1e-5 < errors["high"] < 1e-2


@pytest.mark.parametrize("branch_dtype", [torch.float32, torch.bfloat16])
def test_one_product_serves_beside_a_branch_under_autocast(branch_dtype):
    variant = variants.Variant(
        QUICK, 16, torch.device(DEVICE), torch.float32, branch_dtype=branch_dtype, blends=(False,)
    )
    errors = {error.name: error.size for error in variants.errors(variant, path)}
    assert errors["written streams"] < 1e-6 and errors["gradient of the weight"] < 2**-8
    assert (errors["gradient of the weight"] > 1e-5) == (branch_dtype is torch.bfloat16)


def test_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime, "LIBRARY_INTERPRETED", False)
    with pytest.raises(MHCError, match="TRITON_INTERPRET=1"):
        path.require(torch.device("cpu"))
    with pytest.raises(MHCError, match="TRITON_INTERPRET=1"):
        check_chain("triton")


def test_the_interpreter_switched_on_too_late(monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", True)
    monkeypatch.setattr(runtime, "LIBRARY_INTERPRETED", False)
    with pytest.raises(MHCError, match="before Python starts"):
        path.require(torch.device("cpu"))
