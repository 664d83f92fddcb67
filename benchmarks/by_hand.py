"""mHC written by hand in PyTorch, in the spelling that Inductor makes the fastest code of.

It broadcasts and sums where others use batched products. Inductor takes many seconds over each site's Sinkhorn
rounds, so each write is compiled together with the next read, once, and reused. No fusion is lost by that, because
a branch lies between one such piece and the next.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.models import Stack
from benchmarks.setting import Setting
from mhc_compile.definition import EPS, Rule, sinkhorn
from mhc_compile.model import mixers

N = Rule().streams
Mixer = tuple[Tensor, ...]  # weight, bias and scale
State = tuple[Tensor, Tensor, Tensor]  # streams, post and res
Branches = list[Callable[[Tensor], Tensor]]


def _logits(streams: Tensor, weight: Tensor) -> Tensor:
    """The product is in the streams' dtype, so that 16-bit streams get tensor cores."""
    flat = streams.flatten(-2)
    inverse_rms = torch.rsqrt(flat.float().square().mean(-1, keepdim=True) + EPS)
    return (flat @ weight.to(flat.dtype).T).float() * inverse_rms


def _collapse(streams: Tensor, logits: Tensor) -> Tensor:
    return ((logits.sigmoid() + EPS)[..., None] * streams).sum(-2).to(streams.dtype)


def _read(streams: Tensor, mixer: Mixer, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias, scale = mixer
    z = _logits(streams, weight)
    post = 2 * torch.sigmoid(scale[1] * z[..., N : 2 * N] + bias[N : 2 * N])
    matrix = sinkhorn((scale[2] * z[..., 2 * N :] + bias[2 * N :]).unflatten(-1, (N, N)), Rule(iterations=iterations))
    return _collapse(streams, scale[0] * z[..., :N] + bias[:N]), post, matrix


def _write(state: State, branch: Tensor) -> Tensor:
    streams, post, matrix = state
    mixed = (matrix[..., None] * streams[..., None, :]).sum(-3)
    return (mixed + post[..., None] * branch[..., None, :]).to(streams.dtype)


def _open(hidden: Tensor, mixer: Mixer, iterations: int) -> tuple[Tensor, State]:
    streams = torch.stack([hidden] * N, -2)  # not a view, so that the first site fits the graph of the others
    _, post, matrix = _read(streams, mixer, iterations)
    return hidden, (streams, post, matrix)


def _advance(state: State, branch: Tensor, mixer: Mixer, iterations: int) -> tuple[Tensor, State]:
    streams = _write(state, branch)
    read, post, matrix = _read(streams, mixer, iterations)
    return read, (streams, post, matrix)


def _close(state: State, branch: Tensor, mixer: Mixer) -> Tensor:
    (weight, bias, scale), streams = mixer, _write(state, branch)
    return _collapse(streams, scale[0] * _logits(streams, weight[:N]) + bias[:N])


class ByHand(nn.Module):
    """The connections of a stack. ``forward`` takes the embedded input and the branches."""

    def __init__(self, stack: Stack, setting: Setting) -> None:
        super().__init__()
        places = range(len(stack.branches) + 1)
        values = (mixers.initial_values(Rule(), place, stack.width, setting.device) for place in places)
        self.mixers, self.iterations = nn.ModuleList(map(nn.ParameterList, values)), setting.iterations
        self.open, self.advance, self.close = map(setting.compile, (_open, _advance, _close))

    def forward(self, hidden: Tensor, branches: Branches) -> Tensor:
        first, *middle, last = (tuple(mixer.parameters()) for mixer in self.mixers)
        hidden, state = self.open(hidden, first, self.iterations)
        for branch, mixer in zip(branches, middle, strict=False):
            hidden, state = self.advance(state, branch(hidden), mixer, self.iterations)
        return self.close(state, branches[-1](hidden), last)
