"""Random functions of a token's logits, as programs and as generated code, against the functions themselves.

`python -m tests.gates.test_random_functions START STOP [PATH]` runs more. Without a GPU, set TRITON_INTERPRET=1.
"""

import random
import sys
import warnings

import pytest
import torch

from mhc_compile import register_mixing
from mhc_compile.gates import gradient
from mhc_compile.gates.builder import Builder
from mhc_compile.gates.program import evaluate
from mhc_compile.options import Architecture
from tests.kernels.contract import assert_near, check_chain

pytestmark = pytest.mark.filterwarnings("ignore:.*do not give the plain model")


def rounds(a, b):
    for _ in range(6):
        a = (a + b.sigmoid()).softmax(-1).mT
    return a


def assigned(a, b):
    a = a.clone()
    a[..., 0, :] = b[..., -1]
    return a


# Each takes two values [..., n, n] and a constant [n, n].
OPS = [
    lambda a, b, c: a * c,
    lambda a, b, c: a + c[0],
    lambda a, b, c: c - a,
    lambda a, b, c: a * b,
    lambda a, b, c: a + b,
    lambda a, b, c: a / (b.sigmoid() + 0.5),
    lambda a, b, c: a @ b / 2,
    lambda a, b, c: c @ a,
    lambda a, b, c: torch.where(c > 0, a, b),
    lambda a, b, c: torch.where(a > 0.123, c, b),
    lambda a, b, c: a.mT,
    lambda a, b, c: a.flip(-1),
    lambda a, b, c: a.flatten(-2).roll(1, -1).view(a.shape),
    lambda a, b, c: a.tril(),
    lambda a, b, c: a.cumsum(-2),
    lambda a, b, c: a.sin(),
    lambda a, b, c: a.tanh().exp(),
    lambda a, b, c: a.softmax(-1),
    lambda a, b, c: a.log_softmax(-2),
    lambda a, b, c: a - a.amax(-1, keepdim=True),
    lambda a, b, c: a - a.detach().amax(-1, keepdim=True),
    lambda a, b, c: a - b.mean((-2, -1), keepdim=True),
    lambda a, b, c: a.sum(-2, keepdim=True).expand(a.shape),
    lambda a, b, c: a[..., :1, :1].expand(a.shape),
    lambda a, b, c: a[..., :1] * b[..., -1:, :],
    lambda a, b, c: torch.cat([a[..., :1], b[..., 1:]], -1),
    lambda a, b, c: torch.diag_embed(a[..., 0]),
    lambda a, b, c: a.detach() * b,
    lambda a, b, c: rounds(a, b),
    lambda a, b, c: assigned(a, b),
]


def random_rule(seed):
    draw = random.Random(seed)
    n, steps = draw.choice([2, 3, 4]), []
    for made in range(1, draw.randint(2, 8)):
        constant = torch.tensor([[draw.choice([0.0, 0.0, 1.0, 1.0, -0.6]) for _ in range(n)] for _ in range(n)])
        steps.append((draw.choice(OPS), draw.randrange(made), constant))

    def function(logits):
        values = [logits]
        for op, other, constant in steps:
            values.append(op(values[-1], values[other], constant))
        return values[-1].tanh() / n

    register_mixing("random", function, lambda n: torch.zeros(n, n))
    return function, Architecture(n, "random", static=seed % 5 == 4).rule


def check(seed, path=None):
    torch.manual_seed(seed)
    function, rule = random_rule(seed)
    assert not rule.registered.lacks
    program, builder, n = rule.registered.program, Builder(), rule.streams
    logits, weights = torch.randn(9, n, n, requires_grad=True), torch.randn(9, n, n)
    matrix = function(logits)
    (expected,) = torch.autograd.grad((matrix * weights).sum() + 0 * logits.sum(), logits)
    assert_near([rule.registered.matrix(logits.flatten(1))], [matrix], 1e-5)
    if not any(step.op == "loop" for step in program.steps):  # only a kernel can undo one
        inputs = {"logits": builder.input("logits", (n * n,))}
        _, found = gradient.pull_back(builder, program, inputs, {"matrix": builder.input("weights", (n, n))})
        actual = evaluate(builder.finish(found), {"logits": logits.flatten(1), "weights": weights})["logits"]
        assert_near([actual.expand(9, -1)], [expected.flatten(1)], 1e-4)
    if path:
        device = "cuda" if path == "triton" and torch.cuda.is_available() else "cpu"
        check_chain(path, rule, tokens=(3,), sites=1, width=8, device=device)


def test_programs():
    for seed in range(100):
        check(seed)


@pytest.mark.parametrize("seed", range(5))
def test_triton(seed):
    check(seed, "triton")


def test_a_constant_keeps_its_entries_when_its_product_is_rearranged():
    def function(logits):
        return torch.einsum("...ij,kl->...ikjl", logits.sigmoid(), torch.eye(2)).flatten(-4, -3).flatten(-2)

    register_mixing("doubled", function, lambda n: torch.zeros(2, 2))
    mixing, logits = Architecture(4, "doubled").rule.registered, torch.randn(3, 2, 2)
    assert not mixing.lacks
    assert_near([mixing.matrix(logits.flatten(1))], [function(logits)], 1e-6)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            check(seed, *sys.argv[3:])
        except Exception as error:
            print(seed, f"{error!r:.200}")
