"""Tiny random-weight models with their residual structure, model-labelled from each source.

A site is one update h' = h + f(h) of the trunk by a branch that reads it. A parallel block
h + attn(h) + mlp(h) is one site; proj(h) + f(h) is none. `chains` lists the chains' lengths in
execution order.

    model, (args, kwargs) = case.build(), case.inputs()
    y = case.output(model(*args, **kwargs))
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

BATCH, SEQ, WIDTH, VOCAB = 2, 12, 32, 96


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]  # seeded, float32, in train mode
    inputs: Callable[[], tuple[tuple, dict]]  # seeded
    output: Callable[[Any], torch.Tensor]
    sites: int
    chains: tuple[int, ...]
    note: str


_LAYER_SCALE = re.compile(r"(^|\.)(gamma(_\d)?|lambda1|layer_scale|layer_scale_parameter)$")


def _wake(model: nn.Module) -> None:
    """Switch dropout off and give every branch a visible effect."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(module, nn.Embedding):
            module.weight.normal_(std=0.4)
        elif isinstance(module, nn.Linear):  # the usual std of 0.02 is far too small at this width
            module.weight.normal_(std=0.8 * module.in_features**-0.5)
        elif type(module).__name__ == "Conv1D":  # GPT-2's transposed linear
            module.weight.normal_(std=0.8 * module.weight.shape[0] ** -0.5)
    for name, p in model.named_parameters():
        if _LAYER_SCALE.search(name):
            p.uniform_(0.5, 1.0)
        elif ".experts." in name:
            p.normal_(std=WIDTH**-0.5)
        elif name.endswith("weight") and not p.any():
            if p.squeeze().ndim > 1:
                p.normal_(std=p[0].numel() ** -0.5)
            else:
                p.uniform_(0.5, 1.0)


def _calibrate(model: nn.Module, inputs: Callable) -> None:
    """Fill BatchNorm statistics so that eval mode has sane magnitudes."""
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
    if norms:
        for m in norms:
            m.momentum = 1.0
        args, kwargs = inputs()
        model(*args, **kwargs)
        for m, momentum in norms.items():
            m.momentum = momentum


def case(make: Callable, inputs: Callable, output: Callable, sites: int, chains: tuple, note: str) -> Case:
    assert sites == sum(chains)

    def build() -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = make().train()
            with torch.no_grad():
                _wake(model)
                _calibrate(model, inputs)
        return model

    return Case(build, inputs, output, sites, chains, note)


# Inputs


def randn(*shape: int, seed: int = 1) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ids(length: int = SEQ, seed: int = 1) -> torch.Tensor:
    return torch.randint(3, VOCAB, (BATCH, length), generator=torch.Generator().manual_seed(seed))


def tokens():
    return (), {"input_ids": ids()}


def causal_tokens():
    return (), {"input_ids": ids(), "use_cache": False}


def token_pair():
    return (), {"input_ids": ids(), "decoder_input_ids": ids(7, seed=2), "use_cache": False}


def floats(*shape: int) -> Callable:
    return lambda: ((randn(BATCH, *shape),), {})


def image(size: int = 32) -> Callable:
    return floats(3, size, size)


def target_and_memory():
    return (randn(BATCH, SEQ, WIDTH), randn(BATCH, 7, WIDTH, seed=2)), {}


# Outputs


def logits(out):
    return out.logits


def hidden(out):
    return out.last_hidden_state


def itself(out):
    return out


# Builders

LAYERS = dict(hidden_size=WIDTH, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
SPECIAL = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2)
TEXT = dict(LAYERS, **SPECIAL, max_position_embeddings=64)
GQA = dict(TEXT, num_key_value_heads=2)
GPT = dict(SPECIAL, n_embd=WIDTH, n_layer=2, n_head=4, n_positions=64, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
SEQ2SEQ = dict(
    SPECIAL,
    d_model=WIDTH,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=64,
    decoder_ffn_dim=64,
    dropout=0.0,
    decoder_start_token_id=1,
)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
SPEECH = dict(
    LAYERS,
    conv_dim=(16, 16),
    conv_stride=(4, 2),
    conv_kernel=(8, 3),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
    hidden_dropout=0.0,
    activation_dropout=0.0,
    attention_dropout=0.0,
    feat_proj_dropout=0.0,
    layerdrop=0.0,
    mask_time_prob=0.0,
)


def hf(name: str, base: dict, **config) -> Callable:
    def make():
        import transformers

        cls = getattr(transformers, name)
        return cls(cls.config_class(**{**base, **config}))

    return make


def timm_model(name: str, **kwargs) -> Callable:
    def make():
        import timm

        return timm.create_model(name, pretrained=False, num_classes=10, **kwargs)

    return make


def torch_stack(kind: str, norm_first: bool) -> Callable:
    def make():
        options = dict(dim_feedforward=64, dropout=0.0, batch_first=True, norm_first=norm_first)
        if kind == "encoder":
            stack = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(WIDTH, 4, **options), 2, enable_nested_tensor=False
            )
        else:
            stack = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 4, **options), 2)
        for p in stack.parameters():  # the layers start as copies of one another
            if p.ndim > 1:
                nn.init.xavier_uniform_(p)
        return stack

    return make


def _lora_llama():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj", "o_proj", "down_proj"])
    return get_peft_model(hf("LlamaForCausalLM", GQA)(), config)


def _mixer():
    from timm.models.mlp_mixer import MlpMixer

    return MlpMixer(num_classes=10, img_size=32, patch_size=8, num_blocks=2, embed_dim=WIDTH)


def _resnet18():
    from torchvision.models import resnet18

    return resnet18(num_classes=10)


def _padded_pair():
    mask = torch.ones(BATCH, SEQ, dtype=torch.long)
    mask[0, -3:] = 0
    return (), {**token_pair()[1], "attention_mask": mask}


def _whisper_inputs():
    return (), {"input_features": randn(BATCH, 8, 20), "decoder_input_ids": ids(7), "use_cache": False}


CASES: dict[str, Case] = {
    "gpt2": case(
        hf("GPT2LMHeadModel", GPT),
        causal_tokens,
        logits,
        4,
        (4,),
        "skip on either side of the add; position add; tanh GELU contains x + c*x**3",
    ),
    "llama": case(hf("LlamaForCausalLM", GQA), causal_tokens, logits, 4, (4,), "plain pre-norm; RoPE and eps adds"),
    "qwen3_moe": case(
        hf("Qwen3MoeForCausalLM", GQA, head_dim=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
        causal_tokens,
        logits,
        4,
        (4,),
        "routed experts inside the branch",
    ),
    "gemma2": case(
        hf("Gemma2ForCausalLM", GQA, head_dim=8, sliding_window=8),
        causal_tokens,
        logits,
        4,
        (4,),
        "norms before and after each branch; 1 + weight in the norm",
    ),
    "gptj": case(
        hf("GPTJForCausalLM", GPT, n_layer=3, rotary_dim=4),
        causal_tokens,
        logits,
        3,
        (3,),
        "parallel block (attn + mlp) + h with one shared norm",
    ),
    "falcon": case(
        hf("FalconForCausalLM", SPECIAL, hidden_size=WIDTH, num_hidden_layers=3, num_attention_heads=4),
        causal_tokens,
        logits,
        3,
        (3,),
        "parallel block: mlp += attn, then h + dropout(mlp)",
    ),
    "cohere": case(
        hf("CohereForCausalLM", GQA, num_hidden_layers=3, logit_scale=1.0),
        causal_tokens,
        logits,
        3,
        (3,),
        "parallel block (h + attn) + mlp: the inner add alone looks like a site",
    ),
    "opt": case(
        hf(
            "OPTForCausalLM",
            SPECIAL,
            hidden_size=WIDTH,
            ffn_dim=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            word_embed_proj_dim=WIDTH,
            max_position_embeddings=64,
            dropout=0.0,
        ),
        causal_tokens,
        logits,
        4,
        (4,),
        "the trunk is flattened to (B*T, C) around each MLP",
    ),
    "bloom": case(
        hf("BloomForCausalLM", SPECIAL, hidden_size=WIDTH, n_layer=2, n_head=4),
        causal_tokens,
        logits,
        4,
        (4,),
        "the add is inside the attention and MLP modules; GELU is an autograd.Function",
    ),
    "olmo2": case(
        hf("Olmo2ForCausalLM", GQA),
        causal_tokens,
        logits,
        4,
        (4,),
        "h + norm(f(h)): no pre-norm, so q, k and v each read the trunk",
    ),
    "granite": case(
        hf("GraniteForCausalLM", GQA, residual_multiplier=0.5, embedding_multiplier=2.0),
        causal_tokens,
        logits,
        4,
        (4,),
        "branch scaled by a constant",
    ),
    "mamba": case(
        hf(
            "MambaForCausalLM",
            SPECIAL,
            hidden_size=WIDTH,
            num_hidden_layers=3,
            state_size=4,
            use_associative_scan=False,
        ),
        causal_tokens,
        logits,
        3,
        (3,),
        "skip and branch read different casts of h; scan(u) + D*u in the mixer is no site",
    ),
    "lora_llama": case(
        _lora_llama, causal_tokens, logits, 4, (4,), "base(x) + B(A(x)) is no site; frozen base weights"
    ),
    "bert": case(hf("BertModel", TEXT, **NO_DROPOUT), tokens, hidden, 4, (4,), "post-norm; two embedding adds"),
    "albert": case(
        hf("AlbertModel", TEXT, num_hidden_layers=3, embedding_size=16),
        tokens,
        hidden,
        6,
        (6,),
        "post-norm; one layer instance called three times",
    ),
    "t5": case(
        hf(
            "T5ForConditionalGeneration",
            SPECIAL,
            d_model=WIDTH,
            d_kv=8,
            d_ff=64,
            num_layers=2,
            num_heads=4,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        ),
        token_pair,
        logits,
        10,
        (4, 6),
        "two trunks; cross-attention branches also read the encoder output",
    ),
    "t5_one_head": case(
        hf(
            "T5ForConditionalGeneration",
            SPECIAL,
            d_model=WIDTH,
            d_kv=16,
            d_ff=64,
            num_layers=2,
            num_heads=1,
            dropout_rate=0.0,
            decoder_start_token_id=0,
            attn_implementation="eager",
        ),
        _padded_pair,
        logits,
        10,
        (4, 6),
        "scores + mask is no site, though the mask has the scores' shape and fed them through earlier layers",
    ),
    "whisper": case(
        hf("WhisperModel", SEQ2SEQ, num_mel_bins=8, max_source_positions=10, max_target_positions=16),
        _whisper_inputs,
        hidden,
        10,
        (4, 6),
        "two pre-norm trunks; the encoder's starts out non-contiguous",
    ),
    "wav2vec2": case(
        hf("Wav2Vec2Model", SPEECH, do_stable_layer_norm=True, feat_extract_norm="layer"),
        floats(128),
        hidden,
        5,
        (5,),
        "the convolutional position embedding h + conv(h) reads the trunk, so it counts as the first site",
    ),
    "hf_vit": case(
        hf("ViTModel", LAYERS, image_size=32, patch_size=8), image(), hidden, 4, (4,), "skip is the right operand"
    ),
    "timm_vit": case(
        timm_model(
            "vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=WIDTH, depth=2, num_heads=4, init_values=1e-5
        ),
        image(),
        itself,
        4,
        (4,),
        "layer scale; both adds of a block belong to one module",
    ),
    "timm_swin": case(
        timm_model(
            "swin_tiny_patch4_window7_224",
            img_size=32,
            window_size=4,
            embed_dim=WIDTH,
            depths=(2, 1),
            num_heads=(2, 4),
            drop_path_rate=0.0,
        ),
        image(),
        itself,
        6,
        (4, 2),
        "trunk alternates (B,H,W,C) and (B,HW,C); patch merging ends a chain",
    ),
    "timm_convnextv2": case(
        timm_model("convnextv2_atto", depths=(2, 1, 3, 1), dims=(16, 24, 32, 48)),
        image(64),
        itself,
        7,
        (2, 1, 3, 1),
        "NCHW; GRN's x + addcmul(bias, weight, x*n) inside each branch is no site",
    ),
    "timm_mixer": case(
        _mixer, image(), itself, 4, (4,), "token mixing: the branch's linears act on axis 1, not on channels"
    ),
    "tv_resnet18": case(
        _resnet18,
        image(64),
        itself,
        5,
        (2, 1, 1, 1),
        "out += h, then in-place ReLU; 3 projection shortcuts are no sites",
    ),
    "torch_encoder_pre": case(
        torch_stack("encoder", True),
        floats(SEQ, WIDTH),
        itself,
        4,
        (4,),
        "the chain starts at the model input and ends at its output",
    ),
    "torch_decoder_post": case(
        torch_stack("decoder", False), target_and_memory, itself, 6, (6,), "post-norm with cross-attention"
    ),
}
