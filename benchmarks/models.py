"""The plain residual models that are measured. None of them knows of mHC."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mhc_compile.lab.gpt import GPT


class Stack(nn.Module):
    """A residual model in the form that a peer can wire up by hand."""

    def __init__(
        self, width: int, branches: Iterable[nn.Module], embed: nn.Module | None = None, head: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.width, self.embed, self.branches, self.head = width, embed, nn.ModuleList(branches), head

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.embed is None else self.embed(x)
        for branch in self.branches:
            x = x + branch(x)
        return x if self.head is None else self.head(x)


@torch.library.custom_op("benchmarks::scale", mutates_args=())
def _scale(x: Tensor, matrix: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    """One pass over ``x``. The unused matrix is what makes an opaque op count as a layer."""
    return torch.mul(x, factor, out=x.new_empty(x.shape, dtype=dtype))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rest = inputs[2], inputs[0].dtype


def _scale_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _scale(gradient, *ctx.saved_tensors, *ctx.rest), None, None, None


_scale.register_fake(lambda x, matrix, factor, dtype: x.new_empty(x.shape, dtype=dtype))
_scale.register_autograd(_scale_gradient, setup_context=_keep)


class Stub(nn.Module):
    """The cheapest branch that a compiler cannot fuse with the connection, as it cannot a real one."""

    def __init__(self, factor: float = 0.01) -> None:
        super().__init__()
        self.factor, self.matrix = factor, nn.Parameter(torch.eye(2), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        return _scale(x, self.matrix, self.factor, dtype)


def chain(sites: int, width: int) -> Stack:
    return Stack(width, (Stub() for _ in range(sites)))


def stubs(sites: int) -> nn.Module:
    """A chain's branches with no connection. Their time is taken off the chain's."""
    return nn.Sequential(*(Stub(factor=-1.0) for _ in range(sites)))


class _Embedding(nn.Module):
    def __init__(self, gpt: GPT) -> None:
        super().__init__()
        self.tokens, self.positions = gpt.tokens, gpt.positions

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]


def gpt(layers: int, width: int, context: int) -> GPT:
    return GPT(layers, width, heads=max(1, width // 64), context=context)


class GPTWithLoss(GPT):
    def forward(self, tokens: Tensor) -> Tensor:
        return functional.cross_entropy(super().forward(tokens).flatten(0, 1), tokens.flatten())


def as_stack(model: GPT) -> Stack:
    blocks: Any = model.blocks
    pairs = [
        pair for block in blocks for pair in ((block.attention_norm, block.attention), (block.mlp_norm, block.mlp))
    ]
    branches = (nn.Sequential(*pair) for pair in pairs)
    return Stack(model.tokens.embedding_dim, branches, _Embedding(model), nn.Sequential(model.norm, model.head))


class _LlamaAttention(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.size = math.gcd(128, width // 4)
        self.widths = [width, width // 4, width // 4]  # four query heads to a key
        self.norm, self.qkv = nn.RMSNorm(width), nn.Linear(width, sum(self.widths), bias=False)
        self.out = nn.Linear(width, width, bias=False)
        angles = torch.arange(length)[:, None] * 500_000 ** (-torch.arange(0, self.size, 2) / self.size)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).split(self.widths, -1)
        query, key, value = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(
            self.rotate(query), self.rotate(key), value, is_causal=True, enable_gqa=True
        )
        return self.out(attended.transpose(1, 2).flatten(2))


class _LlamaMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, 7 * width, bias=False), nn.Linear(7 * width // 2, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return self.down(functional.silu(gate) * value)


def llama_blocks(layers: int, width: int, length: int) -> Stack:
    """Blocks in Llama 3's proportions, with no embedding and no head."""
    return Stack(width, (part for _ in range(layers) for part in (_LlamaAttention(width, length), _LlamaMLP(width))))


class BlendedGPT(GPT):
    """A GPT that blends its embedding into every block's input, by two learned scalars."""

    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__(layers, width, heads=max(1, width // 64), context=context)
        self.keep, self.blend = nn.Parameter(torch.ones(layers)), nn.Parameter(torch.full((layers,), 0.1))

    def forward(self, tokens: Tensor) -> Tensor:
        x = start = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for index, block in enumerate(self.blocks):
            x = block(self.keep[index] * x + self.blend[index] * start)
        return self.head(self.norm(x))
