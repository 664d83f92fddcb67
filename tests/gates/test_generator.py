"""A function of a token's logits, as a program and as generated code, against autograd on the function itself."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from mhc_compile import definition, register_mixing
from mhc_compile.definition import Rule
from mhc_compile.gates import functions
from mhc_compile.gates.program import Unsupported
from mhc_compile.kernels import programs
from mhc_compile.options import Architecture
from tests.kernels.contract import assert_near, check_chain
from tests.passes.spelled_models import in_logs, with_floors

pytestmark = pytest.mark.filterwarnings("ignore:.*do not give the plain model")

N = 3
PERMUTATIONS = torch.eye(N)[torch.tensor(list(itertools.permutations(range(N))))].flatten(1)
UPPER = torch.triu_indices(N, N, 1)


def potentials(logits):
    """Its rounds share the logits, which so get a gradient from each."""
    rows = logits.logsumexp(-1, keepdim=True)
    for _ in range(12):
        rows = (logits - (logits - rows).logsumexp(-2, keepdim=True)).logsumexp(-1, keepdim=True)
    return (logits - rows).exp()


def newton_schulz(logits):
    matrix = logits / (torch.linalg.vector_norm(logits, dim=(-2, -1), keepdim=True) + 1e-3)
    for _ in range(4):
        matrix = 1.5 * matrix - 0.5 * matrix @ matrix.mT @ matrix
    return matrix


def assigned(logits):
    skew = logits.new_zeros(logits.shape)
    skew[..., UPPER[0], UPPER[1]] = logits[..., 0, :].sin()
    skew[..., 2, 0] = logits[..., 1, 1].cos()
    skew[..., 1, :2] += 1
    return torch.eye(N) + skew - skew.mT


def kinks(logits):
    rounded = logits.clamp(-0.3, 0.3)  # so there are ties
    ties = rounded.amax(-1, keepdim=True) + rounded.max(-2, keepdim=True).values * rounded.amin(-2, keepdim=True)
    chosen = torch.where((logits > 0) & ~(logits >= 1), logits.relu(), logits.abs().sqrt()).masked_fill(
        logits < -1, 0.2
    )
    return ties + chosen + torch.maximum(logits, logits.mT) + torch.minimum(logits, rounded).detach()


def curves(logits):
    smooth = F.softplus(logits) + F.silu(logits) * F.gelu(logits) + F.elu(logits) - logits.tanh().expm1()
    return (
        smooth + (logits.square() + 0.1).pow(0.3) + 2 ** logits.sigmoid() + logits**3 / 50 - F.logsigmoid(logits)
    ) / 5


def moves(logits):
    rolled, flat = logits.roll(1, -1).flip(-2).tril(), logits.flatten(-2)
    weighted = (flat[..., :6].softmax(-1) @ PERMUTATIONS.to(logits)).unflatten(-1, (N, N))
    padded = F.pad(torch.stack(logits.unbind(-1)[:2], -2), (0, 0, 1, 0), value=0.5).cumsum(-1)
    outer = torch.einsum("...i,...j->...ij", logits.diagonal(0, -2, -1), flat[..., [8, 0, 0]])
    return (rolled + weighted + padded + outer + logits.mean(-1, keepdim=True).repeat_interleave(N, -1)) / 5


FUNCTIONS = [in_logs, with_floors, potentials, newton_schulz, assigned, kinks, curves, moves]


def rule_of(function, **options):
    register_mixing(function.__name__, function)
    return Architecture(N, function.__name__, **options).rule


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_program_is_the_function(function):
    mixing, logits = rule_of(function).registered, torch.randn(40, N, N, requires_grad=True)
    assert not mixing.lacks
    seed, both = torch.randn(40, N, N), (mixing.matrix(logits.flatten(1)), function(logits))
    assert_near(*([matrix, *torch.autograd.grad(matrix, logits, seed)] for matrix in both), 1e-5)


@pytest.mark.parametrize("path", ["cpp", "triton"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_generated_code_is_the_program(function, path):
    device = "cuda" if path == "triton" and torch.cuda.is_available() else "cpu"
    check_chain(path, rule_of(function), tokens=(19 if path == "cpp" else 3,), sites=1, width=8, device=device)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda logits: logits.sort(-1).values, "sort"),
        (torch.linalg.matrix_exp, "linalg_matrix_exp"),
        (lambda logits: logits.gather(-1, logits.max(-1, keepdim=True).indices), "gather|index"),
        (lambda logits: logits * logits.sum().item(), "tokens"),
        (lambda logits: logits.flip(0), "tokens"),
        (lambda logits: logits.roll(2, 0), "tokens"),
        (lambda logits: logits * torch.arange(len(logits))[:, None, None], "from token to token"),
        (lambda logits: F.dropout(logits), "random"),
    ],
)
def test_what_it_lacks_is_named(function, cause):
    with pytest.raises(Unsupported, match=cause):
        functions.trace(lambda logits: {"matrix": function(logits)}, {"logits": (N, N)}, {})


def test_rounds_become_a_loop_of_any_length():
    sizes = [len(programs.of(Rule(iterations=rounds)).backward.steps) for rounds in (5, 200)]
    assert sizes[0] == sizes[1] < 120
    assert [step.data.rounds for step in rule_of(potentials).registered.program.steps if step.op == "loop"] in (
        [11],
        [12],
    )


def test_rows_are_left_out_only_where_a_shift_provably_changes_nothing():
    def clamped(logits):
        return logits.clamp(-30, 30).softmax(-1)

    def columns(logits):
        return logits.softmax(-2)

    def detached(logits):
        return (logits - logits.detach().amax(-1, keepdim=True)).exp()

    own = map(rule_of, (with_floors, clamped, columns, detached))
    rules = [Rule(), Rule(3, "permutations"), Rule(2, "unconstrained"), *own]
    assert [programs.of(rule).softmax_size for rule in rules] == [4, 6, 0, 3, 0, 9, 0]
    assert [programs.of(rule).pre_rows for rule in rules[:2]] == [4, 3]


def test_the_built_in_mixings_are_written_once(monkeypatch):
    """An edit to the definition reaches the kernels."""
    monkeypatch.setattr(definition, "EPS", 0.05)
    check_chain("cpp", Rule(4, "sinkhorn", 37))
