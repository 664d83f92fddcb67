"""The ways to run a model. Each is a function that builds a new step."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import models, peers
from benchmarks.setting import Setting
from mhc_compile import prepare
from mhc_compile.tools.measure.copies import twin
from mhc_compile.tools.measure.step import Step

PLAIN, OURS, EAGER, STUBS = "plain, Inductor", "ours", "ours, eager", "stubs"
Build = Callable[[], Step]


@dataclass(frozen=True)
class Workload:
    """A plain model and its inputs. All contestants share its weights."""

    setting: Setting
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    trains: bool = True
    autocast: bool = False

    def step(self, model: nn.Module, run: Callable[..., Any]) -> Step:
        if self.autocast:
            run = torch.autocast(self.setting.device.type, torch.bfloat16)(run)
        return Step(model, run, self.args, self.kwargs, self.trains)

    def plain(self) -> Step:
        return self.step(self.model, self.setting.compile(self.model))

    def ours(self, **options: Any) -> Step:
        """The bare call, so its compile time includes finding the sites and attaching the mixers."""
        model = twin(self.model)
        return self.step(model, self.setting.compile(model, mhc=True, **options))

    def prepared(self) -> nn.Module:
        return prepare(twin(self.model), self.args, self.kwargs, iterations=self.setting.iterations)

    def eager(self) -> Step:
        model = self.prepared()
        return self.step(model, model)

    def block_by_block(self, mhc: bool) -> Step:
        model: Any = self.prepared() if mhc else twin(self.model)
        model.blocks = nn.ModuleList(self.setting.compile(block, mhc) for block in model.blocks)
        return self.step(model, model)

    def peer(self, name: str) -> Step:
        assert isinstance(self.model, models.Stack)
        wired = peers.Wired(self.model, name, self.setting)
        return self.step(wired, wired)

    def stubs(self) -> Step:
        assert isinstance(self.model, models.Stack)
        alone = models.stubs(len(self.model.branches)).to(self.setting.device)
        return self.step(alone, self.setting.compile(alone))


def _hidden(setting: Setting, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor]:
    return (torch.randn(shape, dtype=dtype, device=setting.device, requires_grad=True),)


def connection(setting: Setting, sites: int, tokens: int, width: int, autocast: bool = False) -> Workload:
    model, dtype = models.chain(sites, width).to(setting.device), torch.float32 if autocast else setting.dtype
    return Workload(setting, model, _hidden(setting, (1, tokens, width), dtype), autocast=autocast)


def gpt(
    setting: Setting, layers: int, shape: tuple[int, int], width: int, as_stack: bool = False, autocast: bool = False
) -> Workload:
    with setting.device:
        model, tokens = models.gpt(layers, width, shape[1]), torch.randint(256, shape)
    model.to(torch.float32 if autocast else setting.dtype)
    return Workload(setting, models.as_stack(model) if as_stack else model, (tokens,), autocast=autocast)


def gpt2(setting: Setting) -> tuple[Workload, str, int]:
    """GPT-2's training step in float32 under autocast, its description, and its tokens times channels times sites."""
    layers, width, shape, vocabulary = setting.size((12, 768, (8, 1024), 50304), (1, 16, (1, 8), 32))
    with setting.device:
        model = models.GPTWithLoss(layers, width, max(1, width // 64), shape[1], vocabulary)
        workload = Workload(setting, model, (torch.randint(vocabulary, shape),), autocast=True)
    tokens = shape[0] * shape[1]
    return workload, f"GPT-2 with its loss under autocast, {tokens} tokens, C = {width}", tokens * width * 2 * layers


def llama(setting: Setting, layers: int, shape: tuple[int, int], width: int) -> Workload:
    with setting.device:
        model = models.llama_blocks(layers, width, shape[1]).bfloat16()
    return Workload(setting, model, _hidden(setting, (*shape, width), torch.bfloat16))


def gpt2_decoding(setting: Setting, context: int) -> Workload:
    """GPT-2 with random weights, and a KV cache that holds ``context`` tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    toy = GPT2Config(n_layer=1, n_embd=24, vocab_size=256, bos_token_id=0, eos_token_id=0)
    config = setting.size(GPT2Config(), toy)
    with setting.device, torch.no_grad():
        model, tokens = GPT2LMHeadModel(config).eval(), torch.randint(256, (1, context + 1))
        cache = model(tokens[:, :-1], use_cache=True).past_key_values
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return Workload(setting, model, (tokens[:, -1:].clone(),), {keyword: cache, "use_cache": True}, trains=False)
