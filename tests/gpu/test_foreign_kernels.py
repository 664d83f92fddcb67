"""Other libraries' kernels in a branch hide no site: in discovery or later, in any mode."""

import pytest
import torch
from torch import nn

import mhc_compile
from tests.gpu.twins import X, assert_infers_alike, assert_trains_alike, compiled, pair
from tests.models import WIDTH, Branch, Net
from tests.oracles.by_hand import chains, randomise

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _scale(x, weight, y, C: tl.constexpr):
    at = tl.program_id(0) * C + tl.arange(0, C)
    tl.store(y + at, tl.load(x + at) * tl.load(weight + tl.arange(0, C)))


def launched(x, weight):
    y = torch.empty_like(x)
    _scale[(x.numel() // WIDTH,)](x, weight, y, WIDTH)
    return y


def launched_on_rows(x, weight):
    """As Liger's kernels are: on a flat view, into a tensor that is made from sizes alone."""
    rows = x.view(-1, WIDTH)
    y = torch.empty(rows.shape, dtype=x.dtype, device=x.device)
    _scale[(len(rows),)](rows, weight, y, WIDTH)
    return y.view(x.shape)


@torch.compiler.disable
def extension(x, weight):
    """As a pybind function, such as apex's or TransformerEngine's: neither a mode nor Dynamo sees inside."""
    with torch._C.DisableTorchFunction():
        return x * weight


@torch.library.custom_op("gpu_tests::scale_into", mutates_args=("out",))
def _scale_into(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    _scale[(x.numel() // WIDTH,)](x, weight, out, WIDTH)


def into_an_argument(x, weight):
    """As flash-attention's and vLLM's custom ops are."""
    out = torch.zeros(x.shape, device=x.device)
    _scale_into(x, weight, out)
    return out


def with_out(x, weight):
    out = torch.empty(x.shape, device=x.device)
    torch.mul(x, weight, out=out)
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, kernel, x, weight):
        ctx.save_for_backward(x, weight)
        return kernel(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return None, gradient * weight, (gradient * x).flatten(0, -2).sum(0)


class Norm(nn.Module):
    """It takes its kernel on a GPU, and plain ops on the CPU. Without gradients it calls the kernel bare."""

    def __init__(self, kernel, bare):
        super().__init__()
        self.weight, self.kernel, self.bare = nn.Parameter(torch.linspace(0.5, 1.5, WIDTH)), kernel, bare

    def forward(self, x):
        if not x.is_cuda:
            return x * self.weight
        if self.bare and not torch.is_grad_enabled():
            return self.kernel(x, self.weight)
        return Scale.apply(self.kernel, x, self.weight)


def with_kernel(kernel, bare=True):
    """It is the first thing in one branch, and the last in the other."""
    net = Net(depth=1)
    block = net.blocks[0]
    block.attn.norm, block.mlp.dropout = Norm(kernel, bare), Norm(kernel, bare)
    return net


KERNELS = pytest.mark.parametrize("kernel", [launched, launched_on_rows, extension, into_an_argument, with_out])
MODES = {"training": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


@KERNELS
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("front", ["prepare", "compile"])
def test_discovery_finds_every_site(kernel, mode, front):
    """Lightning's sanity check and Trainer's eval_on_start make an evaluation the first call."""
    net, options = with_kernel(kernel).cuda(), {"iterations": 2, "kernels": "reference"}
    with MODES[mode]():
        if front == "prepare":
            mhc_compile.prepare(net, (X.cuda(),), **options)
        else:
            compiled(net, options=options)(X.cuda())
    assert chains(net) == (2,)


@KERNELS
@pytest.mark.parametrize("front", ["eager", "compiled"])
def test_a_trained_model_keeps_its_sites(kernel, front):
    net, twin = pair(with_kernel(kernel), kernels="reference")
    run = net.cuda() if front == "eager" else compiled(net.cuda())
    assert_infers_alike(run, twin)
    assert_trains_alike(net, run, twin)
    assert_infers_alike(run, twin, torch.inference_mode)


@pytest.mark.inductor
def test_a_first_call_that_evaluates_under_inductor():
    net, twin = with_kernel(launched, bare=False).cuda(), pair(with_kernel(launched))[1]
    run = compiled(net, options={"iterations": 2})
    with torch.no_grad():
        run(X.cuda())
    net.load_state_dict(twin.state_dict())
    assert_infers_alike(run, twin)


@pytest.mark.parametrize("found_on", ["cpu", "cuda"])
def test_ligers_norm(found_on):
    """Under no_grad Dynamo inlines its Function, and the kernel's output is a bare torch.empty."""
    liger = pytest.importorskip("liger_kernel.transformers.rms_norm")

    def with_norms(net, norm):
        for module in list(net.modules()):
            if isinstance(module, Branch):
                module.norm = norm(WIDTH, 1e-6)
        return net

    net, twin = pair(with_norms(Net(depth=1), nn.RMSNorm), kernels="reference")
    with_norms(net, liger.LigerRMSNorm).cuda()
    if found_on == "cuda":
        mhc_compile.remove(net)
    run = compiled(net, options={"iterations": 2, "kernels": "reference"})
    with torch.no_grad():
        run(X.cuda())
    randomise(net)
    for way in (run, net):
        assert_infers_alike(way, twin)
        assert_trains_alike(net, way, twin)
