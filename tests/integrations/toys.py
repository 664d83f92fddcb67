"""Tiny models of the libraries. Nothing here imports mhc_compile until it is needed."""

import diffusers
import lightning
import peft
import torch
import transformers
from torch import nn

IDS = torch.randint(1, 16, (2, 5), generator=torch.Generator().manual_seed(2))
X = torch.randn(2, 4, 4, 4, generator=torch.Generator().manual_seed(3))
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}


def llama(seed=0):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.3)).eval()


def t5():
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()


def unet(build=diffusers.UNet2DModel):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    sizes = {"sample_size": 4, "in_channels": 4, "out_channels": 4, "layers_per_block": 1}
    return build(**sizes, norm_num_groups=2, attention_head_dim=4, **blocks).eval()


class WithAdapters(diffusers.UNet2DModel, diffusers.loaders.PeftAdapterMixin):
    pass


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False, **options})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.gain = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Parameter(torch.rand(4))

    def forward(self, x):
        return x + self.gain * self.branch(x)


def stack():
    return nn.Sequential(nn.Linear(4, 4), Block(), Block(), nn.Linear(4, 4))


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = stack()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Custom(transformers.PreTrainedModel):
    """Its blocks initialise all that lies below them, as Mask2Former's do."""

    class config_class(transformers.PreTrainedConfig):
        model_type = "toy"

    def __init__(self, config):
        super().__init__(config)
        self.net = stack()
        self.post_init()

    def _init_weights(self, module):
        for parameter in module.parameters() if isinstance(module, Block) else ():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.net(x)


def example(model):
    if isinstance(model, diffusers.ModelMixin):
        return {"sample": X, "timestep": torch.tensor(3), "return_dict": False}
    if isinstance(model, transformers.T5ForConditionalGeneration):
        return {"input_ids": IDS, "decoder_input_ids": IDS, "use_cache": False}
    return {"input_ids": IDS, "use_cache": False} if hasattr(model, "config") and not isinstance(model, Custom) else {}


@torch.no_grad()
def output(model):
    return model(**example(model))[0] if example(model) else model(X)


def trained(model, seed=1, **options):
    import mhc_compile
    from tests.oracles.by_hand import randomise

    inputs = ((), example(model)) if example(model) else ((X,),)
    return randomise(mhc_compile.prepare(model, *inputs, **{"streams": 2, **options}), seed=seed)
