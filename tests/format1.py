"""The models of tests/fixtures/format1. They must never change, since their checkpoints cannot be made again.

Commit 9bbd8a1 wrote the fixtures: PYTHONPATH=<its checkout> python -P tests/format1.py
"""

import functools
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
from torch import nn

import mhc_compile

FOLDER = Path(__file__).parent / "fixtures" / "format1"
WIDTH = 8


def branch(norm=False):
    return nn.Sequential(*[nn.LayerNorm(WIDTH)] * norm, nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


class Serial(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        self.a, self.m = branch(norm), branch(norm)

    def forward(self, x):
        x = x + self.a(x)
        return x + self.m(x)


class Parallel(Serial):
    def forward(self, x):
        a, m = self.a(x), self.m(x)
        return (x + a) + m


class LazyParallel(Serial):
    """Its second branch runs after the first add."""

    def forward(self, x):
        return (x + self.a(x)) + self.m(x)


class PostNorm(Serial):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = self.first(x + self.a(x))
        return self.second(x + self.m(x))


class Edited(Serial):
    """Format 1 takes the position for a further summand of the last branch."""

    def forward(self, x):
        x = super().forward(x)
        return x + torch.linspace(-1, 1, x.shape[1])[:, None]


class Masked(Serial):
    """The mask ends a chain in format 1."""

    def forward(self, x):
        x = super().forward(x)
        return x * (x[..., :1] > -0.5)


class Scaled(Serial):
    def forward(self, x):
        return super().forward(x) * torch.linspace(0.5, 1.5, x.shape[1])[:, None]


def residual(function, x):
    return x + function(x)


class InFunction(Serial):
    def forward(self, x):
        return residual(self.m, residual(self.a, x))


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(2, WIDTH)

    def forward(self, x):
        return torch.relu(x + self.norm(self.conv(x)))


def stack(block, shared=False):
    blocks = [block()] * 2 if shared else [block(), block()]
    return nn.Sequential(nn.Linear(5, WIDTH), *blocks, nn.Linear(WIDTH, 3))


def conv_net():
    return nn.Sequential(nn.Conv2d(3, WIDTH, 1), Conv(), Conv(), nn.Conv2d(WIDTH, 3, 1))


TOKENS, PIXELS = (2, 4, 5), (2, 3, 4, 5)
TOYS = {  # name: the model, its input's shape, the options
    "pre_norm": (lambda: stack(functools.partial(Serial, norm=True)), TOKENS, {"streams": 2}),
    "post_norm": (lambda: stack(PostNorm), TOKENS, {"streams": 2}),
    "parallel": (lambda: stack(Parallel), TOKENS, {"streams": 2}),
    "lazy_parallel": (lambda: stack(LazyParallel), TOKENS, {"streams": 2}),
    "shared": (lambda: stack(Serial, shared=True), TOKENS, {"streams": 2}),
    "edited": (lambda: stack(Edited), TOKENS, {"streams": 2}),
    "scaled": (lambda: stack(Scaled), TOKENS, {"streams": 2}),
    "masked": (lambda: stack(Masked), TOKENS, {"streams": 2}),
    "in_function": (lambda: stack(InFunction), TOKENS, {"streams": 2}),
    "conv": (conv_net, PIXELS, {"streams": 2}),
    "no_norm": (lambda: stack(Serial), TOKENS, {}),
    "identity": (lambda: stack(Serial), TOKENS, {"streams": 3, "mixing": "identity"}),
    "permutations": (lambda: stack(Serial), TOKENS, {"streams": 3, "mixing": "permutations"}),
    "unconstrained": (lambda: stack(Serial), TOKENS, {"streams": 2, "mixing": "unconstrained"}),
}


def bert():
    return transformers.BertModel.from_pretrained(FOLDER / "bert")


def llama():
    return transformers.LlamaForCausalLM.from_pretrained(FOLDER / "llama")


def adapted():
    return peft.PeftModel.from_pretrained(llama(), FOLDER / "adapter")


def outcome(name, run, x):
    """The output, and a gradient at the input."""
    x = x.clone().requires_grad_()
    y = run(x) if name in TOYS else run(inputs_embeds=x, use_cache=False)[0]
    weights = torch.linspace(-1, 2, y.numel()).view_as(y)
    return {"output": y.detach(), "gradient": torch.autograd.grad((y * weights).sum(), x)[0]}


def store():
    def trained(model, args, kwargs=None, **options):
        for _, parameter in mhc_compile.named_parameters(mhc_compile.prepare(model.eval(), args, kwargs, **options)):
            parameter.data.normal_(0, 0.5)
        return model

    def record(name, model, x):
        results.update({f"{name}.{key}": value for key, value in {"input": x, **outcome(name, model, x)}.items()})

    torch.manual_seed(0)
    results = {}
    for name, (build, shape, options) in TOYS.items():
        x = torch.randn(shape)
        mhc_compile.save(model := trained(build(), (x,), **options), FOLDER / f"{name}.safetensors")
        record(name, model, x)

    sizes = {"vocab_size": 8, "hidden_size": WIDTH, "intermediate_size": WIDTH, "max_position_embeddings": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
    example = {"inputs_embeds": torch.randn(2, 4, WIDTH), "use_cache": False}
    model = trained(transformers.BertModel(transformers.BertConfig(**sizes)), (), example, streams=2)
    model.save_pretrained(FOLDER / "bert")
    record("bert", model, example["inputs_embeds"].clone())

    (base := transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))).save_pretrained(FOLDER / "llama")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (model := trained(peft.get_peft_model(base, lora), (), example, streams=2)).save_pretrained(FOLDER / "adapter")
    (FOLDER / "adapter" / "README.md").unlink()
    record("adapter", model, example["inputs_embeds"].clone())
    safetensors.torch.save_file(
        {key: value.contiguous() for key, value in results.items()}, FOLDER / "results.safetensors"
    )


if __name__ == "__main__":
    store()
