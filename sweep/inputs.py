"""Makes batches for a transformers model from the names of its arguments. Every tensor splits in two along axis 0.

A name does not tell the layout: `input_features` is [time, bins] in one model and [bins, time] in the next. So each
medium offers its usual layouts, and the caller takes the first batch that the model accepts.
"""

import inspect
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from sweep.outputs import run
from sweep.shrink import IMAGE, WIDTH

BATCH, LENGTH, FRAMES, SAMPLES, GRID = 2, 12, 40, 3840, 4
MEDIA = {"image": ("pixel_values",), "audio": ("input_features", "input_values")}

Inputs = dict[str, Any]


def randn(*shape: int) -> Tensor:
    return torch.randn(BATCH, *shape)


def ones(*shape: int) -> Tensor:
    return torch.ones(BATCH, *shape, dtype=torch.long)


def ids(*shape: int) -> Tensor:
    return torch.randint(10, 24, (BATCH, *shape))


def rows(*values: Any) -> Tensor:
    return torch.tensor([values] * BATCH)


def batches(model: nn.Module, changes: Inputs, media: bool = True) -> Iterator[Inputs]:
    """`changes` replaces arguments, and None removes one. Without `media`, a multimodal model gets only text."""
    config, names = model.config, set(inspect.signature(model.forward).parameters)
    makers = (_text, _images, _sounds, _series) if media else (_text,)
    for parts in itertools.product(*(list(make(config, names)) or [{}] for make in makers)):
        inputs = {name: value for part in parts for name, value in part.items() if name in names} | changes
        if inputs.get("input_ids") is not None and "attention_mask" in names and "attention_mask" not in changes:
            inputs["attention_mask"] = ones(inputs["input_ids"].shape[1])
            inputs["attention_mask"][0, -1] = 0
        inputs = {name: value for name, value in inputs.items() if value is not None}
        yield (
            inputs if "input_ids" in changes or "input_ids" not in inputs else _with_placeholders(model, inputs, names)
        )


def _setting(config: PreTrainedConfig, part: str, *names: str, default: Any = None) -> Any:
    """The first of `names` that is set, in the configs whose name matches `part` or else in `config` itself."""
    for name, value in vars(config).items():
        inner = isinstance(value, PreTrainedConfig) and re.search(part, name)
        if inner and (found := _setting(value, part, *names)) is not None:
            return found
    return next((vars(config)[name] for name in names if vars(config).get(name) is not None), default)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else tuple(size[-2:])


def _text(config: PreTrainedConfig, names: set[str]) -> Iterator[Inputs]:
    corner = torch.randint(0, 100, (BATCH, LENGTH, 2))
    inputs = {"input_ids": ids(LENGTH), "decoder_input_ids": ids(7), "bbox": torch.cat([corner, corner + 9], -1)}
    yield inputs | {"qformer_input_ids": ids(5), "protein_input_ids": ids(9), "protein_attention_mask": ones(9)}


def _images(config: PreTrainedConfig, names: set[str]) -> Iterator[Inputs]:
    if not names & {"pixel_values", "pixel_values_videos", "grid_thw", "flattened_patches"}:
        return

    def setting(*keys: str, default: Any = None) -> Any:
        return _setting(config, "vision|visual|image|backbone|vit|vlm|^encoder$", *keys, default=default)

    channels, patch = setting("num_channels", "in_channels", default=3), _pair(setting("patch_size", default=16))[0]
    channels = channels if isinstance(channels, int) else 3
    count, area = GRID**2, channels * patch**2
    places = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID)).expand(BATCH, -1, -1)
    if "flattened_patches" in names:
        width = setting("patch_embed_hidden_size")
        yield {"flattened_patches": torch.cat([places + 1, randn(count, width)], -1)}
    elif names & {"image_grid_thw", "grid_thw"}:
        frames, merge = setting("temporal_patch_size", "patch_temporal", default=1), 2 * ones()
        grids = dict.fromkeys(["image_grid_thw", "grid_thw"], rows(1, GRID, GRID))
        for shape in ([frames * area], [channels, patch, patch], [frames, patch, patch, channels]):
            pixels = randn(count, *shape).flatten(0, 1)
            yield grids | {
                "pixel_values": pixels,
                "hidden_states": pixels,
                "image_merge_sizes": merge,
                "merge_sizes": merge,
            }
        yield grids | {"pixel_values": randn(count, area)}
    elif "target_sizes" in names:
        pixels = torch.randn(1, channels, patch, BATCH * count * patch)
        yield {"pixel_values": pixels, "target_sizes": rows(GRID, GRID).int()}
    elif "spatial_shapes" in names:
        yield {
            "pixel_values": randn(count, area),
            "spatial_shapes": rows(GRID, GRID),
            "pixel_attention_mask": ones(count),
        }
    elif "pixel_position_ids" in names or {"image_position_ids", "video_position_ids"} <= names:
        yield {"pixel_values": randn(count, area), "pixel_position_ids": places, "image_position_ids": places}
    else:
        size = _pair(setting("image_size", "img_size", default=4 * patch if patch > 8 else IMAGE))
        frames = setting("num_frames")
        if "pixel_values" not in names:
            yield {"pixel_values_videos": randn(frames or 2, channels, *size)}
            return
        sizes, points = {"image_sizes": rows(*size)}, {"input_points": torch.rand(BATCH, 1, 2, 2) * size[0]}
        for tiles in ([frames], []) if frames else ([], [1], [2]):
            yield {"pixel_values": randn(*tiles, channels, *size)} | points
            if "image_sizes" in names:
                yield {"pixel_values": randn(*tiles, channels, *size)} | sizes
        yield {"pixel_values": randn(count, area)}


def _sounds(config: PreTrainedConfig, names: set[str]) -> Iterator[Inputs]:
    def setting(*keys: str, default: Any = None) -> Any:
        return _setting(config, "audio|encoder|speech", *keys, default=default)

    if "input_features" in names:
        keys = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "feature_size"
        bins, positions, window = setting(*keys, default=80), setting("max_source_positions"), setting("n_window")
        frames = 2 * (window or (positions if positions and positions <= FRAMES else FRAMES // 2))
        masks = dict.fromkeys(["input_features_mask", "feature_attention_mask"], ones(frames))
        stacked = bins * setting("num_stacked_frames", default=4)
        for shape in dict.fromkeys([(frames, bins), (bins, frames), (frames, stacked), (frames, 128)]):
            yield {"input_features": randn(*shape)} | masks
    if "input_values" in names:
        ratios = setting("upsampling_ratios", "downsampling_ratios")
        samples = 4 * math.prod(ratios) if ratios else SAMPLES
        for shape in ([1, samples], [samples]) if ratios else ([samples], [1, samples]):
            yield {"input_values": randn(*shape)}
            if "padding_mask" in names:
                yield {"input_values": randn(*shape), "padding_mask": ones(samples)}
    if "pixel_values" in names:
        yield {}  # the audio tower may be optional


def _series(config: PreTrainedConfig, names: set[str]) -> Iterator[Inputs]:
    if "past_time_features" in names:
        past, future = config.context_length + max(config.lags_sequence), config.prediction_length
        yield {
            "past_values": randn(past),
            "past_observed_mask": ones(past).float(),
            "past_time_features": randn(past, config.num_time_features),
            "future_values": randn(future),
            "future_time_features": randn(future, config.num_time_features),
        }
    elif "past_values_padding" in names:
        past = 4 * config.patch_length
        yield {"past_values": randn(past), "past_values_padding": 0 * ones(past), "freq": ones(1)}
    elif "past_values" in names:
        yield {"past_values": randn(config.context_length, getattr(config, "num_input_channels", 1))}


def _with_placeholders(model: nn.Module, inputs: Inputs, names: set[str]) -> Inputs:
    """The text needs one placeholder for each vector of a tower. Given too few, a model says how many it has."""
    tokens = {}
    for medium, sources in MEDIA.items():
        token = _setting(model.config, "vlm|^encoder$", f"{medium}_token_id", f"{medium}_token_index")
        if token is not None and any(source in inputs for source in sources):
            tokens[medium] = token
    counts, text = dict.fromkeys(tokens, 1), inputs["input_ids"]
    text = text.masked_fill(torch.isin(text, torch.tensor([*tokens.values()], dtype=torch.long)), 30)

    def filled() -> Inputs:
        batch, kinds = inputs | {"input_ids": text}, torch.zeros_like(text)
        for medium, token in tokens.items():
            batch["input_ids"] = _insert(batch["input_ids"], token, counts[medium])
            kinds = _insert(kinds, int(medium == "image"), counts[medium])
            if "attention_mask" in batch:
                batch["attention_mask"] = _insert(batch["attention_mask"], 1, counts[medium])
        return batch | dict.fromkeys(names & {"mm_token_type_ids", "token_type_ids"} if tokens else (), kinds)

    guesses: dict[str, list[int]] = {}
    while tokens:
        try:
            with torch.no_grad():
                run(model, filled())
            break
        except Exception as error:
            medium = "audio" if "image" not in tokens or ("audio" in tokens and "udio" in str(error)) else "image"
            stated = re.findall(r"features:? (\d+)", str(error))
            told = [int(number) // share for number in stated for share in (BATCH, BATCH * WIDTH, 1)]
            guesses.setdefault(medium, [*filter(None, told), GRID, GRID**2])
            if not guesses[medium]:
                break
            counts[medium] = guesses[medium].pop(0)
    return filled()


def _insert(tokens: Tensor, value: int, count: int) -> Tensor:
    return torch.cat([tokens[:, :2], value * ones(count), tokens[:, 2:]], 1)
