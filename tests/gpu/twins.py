"""Small models for a GPU. The oracle of each is its twin on the CPU, on the reference kernels.

They have one width, few tokens and two Sinkhorn rounds: each new variant costs seconds of compiling, and the simulator
interprets every launch.
"""

import copy

import pytest
import torch

import mhc_compile
import simulator
from mhc_compile.backend import backend
from tests.models import Net, inputs
from tests.oracles.by_hand import assert_same, outcome, randomise

X = inputs(1, 3)
IDS = torch.randint(1, 32, (1, 3), generator=torch.Generator().manual_seed(2))

two_devices = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
simulated = pytest.mark.skipif(
    torch.cuda.is_available() and not simulator.is_running(), reason="looks inside the simulator"
)


def pair(net=None, x=X, **options):
    """A model with random mixers, still on the CPU, and its oracle."""
    net, options = net or Net(depth=2), {"iterations": 2, **options}
    twin = mhc_compile.prepare(copy.deepcopy(net), (x,), **options | {"kernels": "reference"})
    return randomise(mhc_compile.prepare(net, (x,), **options)), randomise(twin)


def on_cpu(results):
    return {name: value.cpu() for name, value in results.items()}


def assert_trains_alike(net, run, twin, x=X, tolerance=1e-3):
    """The output and every gradient."""
    device = next(net.parameters()).device
    actual = outcome(net, lambda: run(x.to(device)).float().clone())
    assert_same(on_cpu(actual), outcome(twin, lambda: twin(x).float()), tolerance)


def assert_infers_alike(run, twin, mode=torch.no_grad):
    with mode():
        assert_same(run(X.cuda()).cpu(), twin(X), 1e-3)


def llamas():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.3, pad_token_id=0)
    return pair(transformers.LlamaForCausalLM(config), IDS)


def compiled(net, **keywords):
    return torch.compile(net, backend=backend, **keywords)
