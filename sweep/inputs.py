"""Makes a batch for a transformers model from the names of its arguments. Every tensor splits in two along axis 0."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from sweep.outputs import floats
from sweep.shrink import IMAGE

BATCH, LENGTH, FRAMES, GRID = 2, 12, 40, 4
MEDIA = {"image": ("pixel_values",), "audio": ("input_features", "input_values")}


def randn(*shape: int) -> Tensor:
    return torch.randn(BATCH, *shape)


def ones(*shape: int) -> Tensor:
    return torch.ones(BATCH, *shape, dtype=torch.long)


def ids(*shape: int) -> Tensor:
    return torch.randint(5, 24, (BATCH, *shape))


def rows(*values: Any) -> Tensor:
    return torch.tensor([values] * BATCH)


def make_inputs(model: nn.Module, changes: dict[str, Any], media: bool = True) -> dict[str, Any]:
    """`changes` replaces arguments, and None removes one. Without `media`, a multimodal model gets only text."""
    config, names = model.config, _arguments(model.forward)
    inputs = {}
    for make in (_text, _image, _audio, _series) if media else (_text,):
        inputs |= make(config, names)
    inputs = {name: value for name, value in inputs.items() if name in names} | changes
    if "attention_mask" in names and "input_ids" in inputs and "attention_mask" not in changes:
        inputs["attention_mask"] = ones(LENGTH)
        inputs["attention_mask"][0, -1] = 0
    inputs = {name: value for name, value in inputs.items() if value is not None}
    if "input_ids" in inputs and "input_ids" not in changes:
        _add_placeholders(model, inputs, names)
    return inputs


def _arguments(function: Callable) -> set[str]:
    return set(inspect.signature(function).parameters)


def _setting(config: PreTrainedConfig, part: str, *names: str, default: Any = None) -> Any:
    """The first of `names` that is set, in the configs whose name matches `part` or else in `config` itself."""
    for name, value in vars(config).items():
        inner = isinstance(value, PreTrainedConfig) and any(word in name for word in part.split("|"))
        if inner and (found := _setting(value, part, *names)) is not None:
            return found
    return next((vars(config)[name] for name in names if vars(config).get(name) is not None), default)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else tuple(size[-2:])


def _text(config: PreTrainedConfig, names: set[str]) -> dict[str, Any]:
    corner = torch.randint(0, 100, (BATCH, LENGTH, 2))
    return {"input_ids": ids(LENGTH), "decoder_input_ids": ids(7), "bbox": torch.cat([corner, corner + 9], -1)}


def _image(config: PreTrainedConfig, names: set[str]) -> dict[str, Any]:
    if not names & {"pixel_values", "pixel_values_videos", "grid_thw"}:
        return {}

    def setting(*keys: str, default: Any = None) -> Any:
        return _setting(config, "vision|visual|image|backbone|vit|vlm", *keys, default=default)

    channels, patch = setting("num_channels", "in_channels", default=3), _pair(setting("patch_size", default=16))[0]
    channels = channels if isinstance(channels, int) else 3
    if names & {"image_grid_thw", "grid_thw"}:
        flat = torch.randn(BATCH * GRID**2, channels * setting("temporal_patch_size", default=1) * patch**2)
        grid = rows(1, GRID, GRID)
        return {"pixel_values": flat, "hidden_states": flat, "image_grid_thw": grid, "grid_thw": grid}
    if "spatial_shapes" in names:
        patches = randn(GRID**2, channels * patch**2)
        return {"pixel_values": patches, "spatial_shapes": rows(GRID, GRID), "pixel_attention_mask": ones(GRID**2)}
    size = _pair(setting("image_size", "img_size", default=4 * patch if patch > 8 else IMAGE))
    if "pixel_values" not in names:
        return {"pixel_values_videos": randn(setting("num_frames", default=2), channels, *size)}
    frames = setting("num_frames")
    pixels = randn(frames, channels, *size) if frames else randn(channels, *size)
    return {"pixel_values": pixels, "image_sizes": rows(*size), "input_points": torch.rand(BATCH, 1, 2, 2) * size[0]}


def _audio(config: PreTrainedConfig, names: set[str]) -> dict[str, Any]:
    def setting(*keys: str, default: Any = None) -> Any:
        return _setting(config, "audio|encoder|speech", *keys, default=default)

    if "input_features" in names:
        bins = setting("num_mel_bins", "feature_projection_input_dim", "input_dim", "feature_size", default=80)
        positions = setting("max_source_positions")
        frames = 2 * positions if positions and positions <= FRAMES else FRAMES
        features = randn(bins, frames) if positions and setting("num_mel_bins") else randn(frames, bins)
        return {"input_features": features, "input_features_mask": ones(frames), "feature_attention_mask": ones(frames)}
    if "input_values" in names:
        ratios = setting("upsampling_ratios", "downsampling_ratios")
        return {"input_values": randn(1, 4 * math.prod(ratios)) if ratios else randn(4000)}
    return {}


def _series(config: PreTrainedConfig, names: set[str]) -> dict[str, Any]:
    if "past_values" not in names:
        return {}
    if "past_time_features" not in names:
        return {"past_values": randn(config.context_length, getattr(config, "num_input_channels", 1))}
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    return {
        "past_values": randn(past),
        "past_observed_mask": ones(past).float(),
        "past_time_features": randn(past, config.num_time_features),
        "future_values": randn(future),
        "future_time_features": randn(future, config.num_time_features),
    }


def _add_placeholders(model: nn.Module, inputs: dict[str, Any], names: set[str]) -> None:
    """Put one placeholder into the text for each vector that a tower gives."""
    kinds = torch.zeros_like(inputs["input_ids"])
    for medium, sources in MEDIA.items():
        token = getattr(model.config, f"{medium}_token_id", getattr(model.config, f"{medium}_token_index", None))
        if token is None or not any(source in inputs for source in sources):
            continue
        count = _count_vectors(model, medium, inputs)
        inputs["input_ids"] = _insert(inputs["input_ids"], token, count)
        kinds = _insert(kinds, int(medium == "image"), count)
        if "attention_mask" in inputs:
            inputs["attention_mask"] = _insert(inputs["attention_mask"], 1, count)
        for name in names & {"mm_token_type_ids", "token_type_ids"}:
            inputs[name] = kinds


def _insert(tokens: Tensor, value: int, count: int) -> Tensor:
    return torch.cat([tokens[:, :2], value * ones(count), tokens[:, 2:]], 1)


def _count_vectors(model: nn.Module, medium: str, inputs: dict[str, Any]) -> int:
    method = f"get_{medium}_features"
    tower = next(getattr(module, method) for module in model.modules() if hasattr(module, method))
    wanted = _arguments(tower) - {"input_ids", "attention_mask"}
    with torch.no_grad():
        output = tower(**{name: value for name, value in inputs.items() if name in wanted})
    pooled = getattr(output, "pooler_output", None)
    features = floats(getattr(output, "last_hidden_state", output) if pooled is None else pooled)
    return sum(part.shape[:-1].numel() for part in features.values()) // BATCH
