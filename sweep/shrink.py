"""Shrinks a model's settings by their names. All widths become one, so sizes that had to be equal still are."""

import dataclasses
import re
from typing import Any

from transformers import PreTrainedConfig

WIDTH, HEADS, HEAD, FEED_FORWARD, VOCABULARY, IMAGE = 32, 2, 16, 48, 256, 64


@dataclasses.dataclass(frozen=True)
class Size:
    name: str
    narrow: bool
    layers: int | None  # None keeps them all


NARROW, SHALLOW = Size("narrow", True, 2), Size("wide", False, 2)
DEEPER = Size("six layers", True, 6)  # for layers whose kind follows from their number
DEEP, FULL = Size("all layers", True, None), Size("full size", False, None)

_DEPTH = re.compile(
    r"(?!.*(shared|first|last|dense|window|nextn|extract|mtp|conv))"
    r"((.*_)?(layers|n_layer)|depth|num_blocks|resampler_depth|num_layers_per_stack|num_self_attends_per_block)"
)
_LAYER_INDICES = re.compile(
    r".*(_indexes|_idxs|layers?_(indices|ids))|(cross_attention|moe|mlp_only|extract|spatial_target|index)_layers"
)
_TOKEN = re.compile(r".*(_token_ids?|_token_index|_token|(start|end|pad|eos|bos|image|audio|video)_id)")

# The first pattern that matches a name gives its largest value. None keeps the value.
_COUNTS = {
    r"(type|additional)_vocab_sizes?": None,
    r".*vocab(_size.*)?": VOCABULARY,
    r"depths|.*num_block(s|_repeats)|block_(sizes|repeats)|blocks_per_stage|stage_numb_of_layers|layers|depth": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers": 0,
    r"mm_tokens_per_image|num_filters": 4,
    r"num_quantizers": 8,
    r"pooling_kernel_size": 2,
    r"num_(queries|query_tokens|detection_tokens|latents|denoising)|.*_latents|two_stage_num_proposals": 6,
    r"max_source_positions": 20,
    r"(mamba_)?chunk_size|sliding_window|attention_window|local_attention|(.*_)?(d_state|state_size)": 8,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|feedforward|mlp_dim|linear_units).*": FEED_FORWARD,
    r"d_ff|dff|d_inner|dim_ff|feed_forward_size": FEED_FORWARD,
}
_WIDTHS = {
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r".*(head_dim|d_head|dim_head|headdim|attention_head_size)|d_kv|kv_channels": HEAD,
    r".*heads(_per_(layer|stage))?|n_head": HEADS,
    r"(num|in|input)_channels|.*input_dim|patch_dim|.*mel.*|.*feature_dim|.*time.*|.*position.*": None,
    r"input_feat_per_channel|patch_embed_hidden_size": None,
    r"upsample_groups|mamba_d_ssm": WIDTH,
    r".*(hidden_size|embedding_size|projection_size|output_size|proj_size|hidden_dim).*": WIDTH,
    r"(.*_)?(dims?|channels?|rank|lowrank|width)|d_model|n_embd|d_latents|embed_dim_per_stage|.*channel_list": WIDTH,
}
# Some configs leave these at None, with which their model cannot be built.
_UNSET = {
    "head_dim": HEAD,
    "num_key_value_heads": HEADS,
    "moe_intermediate_size": FEED_FORWARD,
    "n_routed_experts": 4,
    "num_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "vocab_size": VOCABULARY,
    "prediction_length": 6,
}


def shrink_config(config: PreTrainedConfig, size: Size, changes: dict[str, Any]) -> PreTrainedConfig:
    """A toy version of `config`, narrow or with its own widths. `changes` sets fields, as in "text_config.depth"."""
    return _shrink_config(config, size, changes, {})


def shrink_value(name: str, value: Any, size: Size) -> Any:
    if size is FULL:
        return value
    if type(value) in (list, tuple):
        return type(value)(shrink_value(name, item, size) for item in value)
    if type(value) is int:
        for pattern, limit in (_COUNTS | _WIDTHS if size.narrow else _COUNTS).items():
            if re.fullmatch(pattern, name):
                return value if limit is None else min(value, limit)
    return value


def _shrink_config(config: PreTrainedConfig, size: Size, changes: dict, tokens: dict) -> PreTrainedConfig:
    old = {field.name: vars(config)[field.name] for field in dataclasses.fields(config) if field.name in vars(config)}
    if "backbone" in vars(config) or hasattr(config, "_out_indices"):
        old["out_indices"] = getattr(config, "out_indices", None)
        old.pop("_out_indices", None), old.pop("_out_features", None)
    new = {}
    for name, value in old.items():
        value = changes.get(name, value)
        if isinstance(value, PreTrainedConfig):
            below = {key.removeprefix(f"{name}."): v for key, v in changes.items() if key.startswith(f"{name}.")}
            new[name] = _shrink_config(value, size, below, tokens)
        elif value is None and size.narrow:
            new[name] = _UNSET.get(name)
        elif _TOKEN.fullmatch(name):
            new[name] = _token(value, tokens)
        elif type(value) is int and _DEPTH.fullmatch(name):
            new[name] = min(value, size.layers or value)
        else:
            new[name] = shrink_value(name, value, size)
    if size.layers:
        _thin_layers(config, old, new, size.layers)
    _shrink_image(new)
    if size.narrow:
        _fit_heads(config, old, new)
    new |= {key: v for key, v in changes.items() if "." not in key and not isinstance(v, PreTrainedConfig)}
    return type(config)(**new)


def _token(value: Any, tokens: dict[int, int]) -> Any:
    """Special tokens move to the top of the small vocabulary, and stay distinct."""
    if type(value) in (list, tuple):
        return type(value)(_token(item, tokens) for item in value)
    if type(value) is int and value >= VOCABULARY // 2:
        return tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
    return value


def _thin_layers(config: PreTrainedConfig, old: dict, new: dict, layers: int) -> None:
    """Keep one layer of each kind, and fit the lists that describe or name layers."""
    names = config.attribute_map.get("num_hidden_layers"), "num_hidden_layers", "num_layers", "depth"
    key = next((name for name in names if type(old.get(name)) is int), None)
    if key is None or "depths" in old or not (depth := old[key]):
        return
    lists = {name: value for name, value in new.items() if type(value) in (list, tuple)}
    indices = {name for name, value in lists.items() if _LAYER_INDICES.fullmatch(name)}
    each = {name: value for name, value in lists.items() if len(value) == depth > 4 and name not in indices}
    each |= {name: value for name, value in lists.items() if len(value) == depth and name.endswith("_types")}
    labels = [value for name, value in each.items() if isinstance(value[0], str) or name == "no_rope_layers"]
    kinds = [[value[layer] for value in labels] for layer in range(depth)]
    firsts = [layer for layer, kind in enumerate(kinds) if kinds.index(kind) == layer][:4]
    taps = [name for name in lists if name.endswith("out_indices")]
    count = min(depth, max(layers, len(firsts), *(len(lists[name]) for name in taps)))
    kept = sorted([*firsts, *(layer for layer in range(depth) if layer not in firsts)][:count])
    new[key] = count
    for name, value in each.items():
        new[name] = [value[layer] for layer in kept]
    if "kv_source_layers" in each:  # each layer keeps its own keys
        new["kv_source_layers"] = list(range(count))
    for name in indices:
        new[name] = [count - 1] if lists[name] else []
    for name in taps:
        first = int(name == "out_indices")  # a backbone's stage 0 is its stem
        new[name] = list(range(first, count + first))[-len(lists[name]) :]


def _shrink_image(new: dict) -> None:
    size, patch = new.get("image_size"), new.get("patch_size")
    if type(size) is int:
        flat = type(patch) is int and patch >= 8 and "depths" not in new
        new["image_size"] = min(size, 4 * patch if flat else IMAGE)
        if "depths" in new and type(new.get("window_size")) is int:
            new["window_size"] = 2  # the last stage has 2 x 2 patches
    if "image_grid_pinpoints" in new and type(side := getattr(new.get("vision_config"), "image_size", None)) is int:
        new["image_grid_pinpoints"] = [[side, side]]
    if type(new.get("vision_feature_layer")) is list:
        new["vision_feature_layer"] = [min(layer, 1) for layer in new["vision_feature_layer"]]


def _fit_heads(config: PreTrainedConfig, old: dict, new: dict) -> None:
    """Grouped queries stay grouped, and the rotary sections fill the smaller head."""
    if 0 < _count(old, "num_key_value_heads") < _count(old, "num_attention_heads"):
        new["num_key_value_heads"] = 1
    if "mamba_n_heads" in new and "mamba_d_head" in new:
        new["mamba_d_head"] = (new.get("mamba_d_ssm") or new["mamba_expand"] * WIDTH) // new["mamba_n_heads"]
    if "qk_rope_head_dim" in new and _count(old, "head_dim") == old["qk_rope_head_dim"]:
        new["head_dim"] = new["qk_rope_head_dim"]
    rope = new.get("rope_parameters")
    if isinstance(rope, dict) and rope and "mrope_section" in {*rope, *(config.ignore_keys_at_rope_validation or ())}:
        pairs = int(new.get("qk_rope_head_dim", HEAD) * rope.get("partial_rotary_factor", 1)) // 2
        new["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}


def _count(fields: dict, name: str) -> int:
    return fields[name] if type(fields.get(name)) is int else 0
