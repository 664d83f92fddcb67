"""Models that spell out mHC themselves: by hand in the usual ways, and those of transformers."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

N, C = 3, 8
EPS = 0.02  # large enough to show

BIAS = torch.linspace(-1, 1, C)

READS = {
    "broadcast": lambda pre, x: (pre.unsqueeze(-1) * x).sum(-2),
    "matmul": lambda pre, x: (pre[..., None, :] @ x).squeeze(-2),
    "einsum": lambda pre, x: torch.einsum("...i,...ic->...c", pre, x),
}
WRITES = {
    "broadcast": lambda x, y, post, res: post[..., None] * y[..., None, :] + (res[..., None] * x[..., None, :]).sum(-3),
    "matmul": lambda x, y, post, res: res @ x + post.unsqueeze(-1) @ y.unsqueeze(-2),
    "einsum": lambda x, y, post, res: torch.einsum("btji,btjc->btic", res, x) + torch.einsum("bti,btc->btic", post, y),
    "flat": lambda x, y, post, res: ((res @ x).flatten(-2) + (post[..., None] * y[..., None, :]).flatten(-2)).view(
        x.shape
    ),
    "addcmul": lambda x, y, post, res: torch.addcmul(res.mT @ x, post[..., None], y[..., None, :]),
    "baddbmm": lambda x, y, post, res: torch.baddbmm(
        (post[..., None] * y[..., None, :]).flatten(0, 1), res.flatten(0, 1), x.flatten(0, 1)
    ).view(x.shape),
    "bias_apart": lambda x, y, post, res: (
        res @ x + F.dropout(post[..., None] * y[..., None, :] + post[..., None] * BIAS, 0.0)
    ),
    "identity": lambda x, y, post, res: x + y.unsqueeze(-2) * post.unsqueeze(-1),
}


def rounds(matrix, dims):
    for dim in dims:
        matrix = matrix / (matrix.sum(dim, keepdim=True) + EPS)
    return matrix


MATRICES = {
    "softmax": lambda logits: rounds(logits.softmax(-1) + 2 * EPS, [-2, -1, -2]),
    "exp": lambda logits: rounds(torch.exp(logits), [-1, -2] * 3),
    "columns_first": lambda logits: rounds(logits.exp(), [-2, -1] * 2),
}


def in_logs(logits):
    for dim in [-1, -2] * 4:
        logits = logits - logits.logsumexp(dim, keepdim=True)
    return logits.exp()


def with_floors(logits):
    matrix = (logits - logits.max(-1, keepdim=True).values).exp()
    for dim in [-1, -2] * 4:
        matrix = matrix / matrix.sum(dim, keepdim=True).clamp(min=0.9)
    return matrix


class Doubling(torch.autograd.Function):
    """Its backward is not its forward's derivative."""

    @staticmethod
    def forward(ctx, logits):
        return logits.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Recomputed(torch.autograd.Function):
    """It has a constant on its class, and a backward that runs autograd, and may clip the result."""

    floor, limit = 0.3, float("inf")

    @staticmethod
    def normalised(matrix, rounds):
        for _ in range(rounds):
            matrix = matrix / matrix.sum(-1, keepdim=True).clamp(min=Recomputed.floor)
            matrix = matrix / matrix.sum(-2, keepdim=True).clamp(min=Recomputed.floor)
        return matrix

    @staticmethod
    def forward(ctx, logits, rounds):
        ctx.rounds = rounds
        ctx.save_for_backward(start := logits.exp())
        return Recomputed.normalised(start, rounds)

    @staticmethod
    def backward(ctx, gradient):
        (start,) = ctx.saved_tensors
        with torch.enable_grad():
            leaf = start.detach().requires_grad_()
            (found,) = torch.autograd.grad(Recomputed.normalised(leaf, ctx.rounds), leaf, gradient)
        return (start * found).clamp(-Recomputed.limit, Recomputed.limit), None


class Connection(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.sizes = how, [N, N] if how.write == "identity" else [N, N, N * N]
        self.norm = nn.RMSNorm(N * C, eps=0.3)
        self.parts = nn.ModuleList(nn.Linear(N * C, size, bias=how.projection == "biased") for size in self.sizes)
        self.phi = nn.Parameter(torch.randn(N * C, sum(self.sizes)) / 5)
        self.bias, self.alpha = nn.Parameter(torch.randn(sum(self.sizes))), nn.Parameter(torch.rand(3) + 0.5)
        nn.init.normal_(self.norm.weight, 1, 0.3)

    def logits(self, x):
        flat, projection = x.flatten(-2), self.how.projection
        if projection == "biased":
            return [part(F.rms_norm(flat, (N * C,))) for part in self.parts]
        if projection == "separate":
            raw = [part(self.norm(flat)) for part in self.parts]
        elif projection == "divided":
            raw = (0.5 * (flat / ((flat * flat).sum(-1, keepdim=True) / (N * C) + 0.1).sqrt()) @ self.phi).split(
                self.sizes, -1
            )
        elif projection == "by_norm":
            raw = (flat @ self.phi / (flat.norm(dim=-1, keepdim=True) / (N * C) ** 0.5 + 0.1)).split(self.sizes, -1)
        elif projection == "normalize":
            raw = torch.einsum("btk,kr->rbt", F.normalize(flat, dim=-1), self.phi).movedim(0, -1).split(self.sizes, -1)
        elif projection == "unnormed":
            raw = (flat @ self.phi).split(self.sizes, -1)
        elif projection == "layer_norm":
            raw = (F.layer_norm(flat, (N * C,)) @ self.phi).split(self.sizes, -1)
        else:
            z = flat @ self.phi * torch.rsqrt(flat.pow(2).mean(-1, keepdim=True) + 0.2)
            raw = z[..., :N], z[..., N : 2 * N], z[..., 2 * N :]
        return [self.alpha[k] * raw[k] + bias for k, bias in enumerate(self.bias.split(self.sizes))]

    def forward(self, x):
        pre, post, *matrix = self.logits(x)
        res = self.how.matrix(matrix[0].unflatten(-1, (N, N))) if matrix else None
        return READS[self.how.read](self.how.pre(pre), x), self.how.post(post), res


class Layer(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.connection, self.linear = how, Connection(how), nn.Linear(C, C)

    def forward(self, x):
        hidden, post, res = self.connection(x)
        y = self.linear(hidden.tanh())
        if self.how.breaks:
            torch._dynamo.graph_break()
        return WRITES[self.how.write](x, y, post, res)


class ByHand(nn.Module):
    def __init__(self, depth=3, **choices):
        super().__init__()
        defaults = {"read": "broadcast", "write": "matmul", "projection": "whole", "matrix": MATRICES["softmax"]}
        defaults |= {"pre": lambda z: z.sigmoid() + EPS, "post": lambda z: 1.5 * torch.sigmoid(z)}
        self.how = SimpleNamespace(**defaults | {"breaks": False, "checkpoints": False, "between": None} | choices)
        self.embed, self.layers = nn.Linear(5, C), nn.ModuleList(Layer(self.how) for _ in range(depth))

    def forward(self, x):
        x = self.embed(x).unsqueeze(-2).expand(-1, -1, N, -1)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.how.checkpoints else layer(x)
            x = self.how.between(x) if self.how.between else x
        return x.mean(-2)


class Arranged(nn.Module):
    """The streams lie where `axes` has an s. The other letters are the batch, the length and the channels."""

    def __init__(self, axes, single_pass=False, static=False):
        super().__init__()
        self.axes, self.single_pass, self.static, self.embed = axes, single_pass, static, nn.Linear(5, C)
        self.layers = nn.ModuleList(nn.Linear(C, C) for _ in range(3))
        self.weights = nn.ParameterList(torch.randn(2 * N + N * N, N, C) / 5 for _ in self.layers)
        self.biases = nn.ParameterList(torch.randn(2 * N + N * N) for _ in self.layers)

    def forward(self, x):
        x, axes = self.embed(x), self.axes
        x, earlier = torch.stack([x, x.cos(), x.sin()], axes.index("s")), x.new_ones(*x.shape[:2], N) / N
        for layer, weight, bias in zip(self.layers, self.weights, self.biases, strict=True):
            usual = torch.einsum(f"{axes}->btsc", x)
            z = F.linear(usual.flatten(-2), weight.flatten(1)) * usual.square().mean((-2, -1))[..., None].rsqrt()
            logits = bias.expand_as(z) if self.static else z + bias
            pre, post, res = logits[..., :N].sigmoid(), logits[..., N : 2 * N].sigmoid(), logits[..., 2 * N :]
            y = layer(torch.einsum(f"bts,{axes}->btc", earlier if self.single_pass else pre, x).tanh())
            mixed = torch.einsum(f"btsj,{axes.replace('s', 'j')}->{axes}", in_logs(res.unflatten(-1, (N, N))), x)
            x, earlier = mixed + torch.einsum(f"bts,btc->{axes}", post, y), pre
        return torch.einsum(f"bts,{axes}->btc", earlier, x)


def from_transformers(name):
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "q_lora_rank": 8}
    sizes |= {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "index_topk": 4}
    sizes |= {"index_n_heads": 2, "index_head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"hc_eps": 0.01, "rms_norm_eps": 0.03}
    latent = {"intermediate_size": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    latent |= {"num_key_value_heads": 2, "mlp_layer_types": ["dense", "sparse"]}
    if name == "deepseek_v4":
        own = {"head_dim": 16, "o_groups": 2, "o_lora_rank": 8, "hc_sinkhorn_iters": 3}
        model = transformers.DeepseekV4Model(transformers.DeepseekV4Config(**sizes, **own))
    elif name == "glm5_next":
        own = {"linear_head_dim": 8, "linear_num_heads": 2, "hc_sinkhorn_iters": 4, "index_kpool": 2}
        own |= {"layer_types": ["indexed_attention"] * 2}
        model = transformers.Glm5NextTextModel(transformers.Glm5NextTextConfig(**sizes, **latent, **own))
    else:
        own = {"qk_rope_head_dim": 4, "hc_magnitude": 1.7}
        model = transformers.HYV4Model(transformers.HYV4Config(**sizes, **latent, **own))
    for key, parameter in model.named_parameters():
        nn.init.normal_(parameter, std=0.2 if parameter.ndim > 1 else 0.8 if "hc" in key else 1)
    return model
