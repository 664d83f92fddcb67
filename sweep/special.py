"""What the generic rules cannot guess. Each table's keys are model types, separated by spaces."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig

from sweep.inputs import BATCH, LENGTH, ids, ones, randn
from sweep.shrink import HEAD, IMAGE, VOCABULARY, WIDTH

_HIERA = {
    "embed_dim_per_stage": [8, 16, 32, 64],
    "hidden_size": 8,
    "window_size_per_stage": [8, 4, 4, 2],
    "global_attention_blocks": [4],
}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_SMALL_TOWER = {"depth": 2, "embed_dim": WIDTH, "num_heads": 2, "attn_pool_num_heads": 2, "img_size": 56}

# Fields of the config. A dotted name reaches into a part of it.
CONFIGS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "autoformer informer time_series_transformer": {
        "prediction_length": 6,
        "context_length": 12,
        "num_time_features": 2,
    },
    "bamba": {"attn_layer_indices": [1]},
    "blip-2 instructblip": {"image_token_index": VOCABULARY - 1},
    "instructblipvideo": {"video_token_index": VOCABULARY - 1},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY, "use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "conditional_detr dab-detr deformable_detr detr table-transformer": {"backbone_config.backbone": "test_resnet"},
    "chmv2": {"backbone_config.return_class_token": True},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"]},
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "ernie4_5_vl_moe": {
        "text_config.rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    },
    "esm": {"pad_token_id": 1, "mask_token_id": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "input_size": IMAGE},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 48},
    "llama4": {"vision_config.intermediate_size": 4 * WIDTH, "vision_config.projector_input_dim": WIDTH},
    "lw_detr": {"projector_scale_factors": [1.0], "backbone_config.image_size": 256},
    "mamba2": {"num_heads": 4},
    "mllama": {"vision_config.vision_output_dim": 2 * WIDTH},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"vision_start_token_id": 5},
    "qwen4_exp_text": _INDEXER,
    "qwen4_exp": {f"text_config.{name}": value for name, value in _INDEXER.items()},
    "reformer": {"axial_pos_embds_dim": [16, 16], "hash_seed": 0},
    "sam sam_hq": {"vision_config.num_pos_feats": WIDTH // 2, "mask_decoder_config.vit_dim": WIDTH},
    "step3p7": {"text_config.sliding_window": 8},
    "timm_backbone": {"backbone": "test_resnet"},
    "timm_wrapper": {"architecture": "test_resnet"},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "glmasr voxtral": {"audio_config.intermediate_size": 4 * WIDTH, "audio_token_id": VOCABULARY - 1},
    "fun_asr_nano": {"adaptor_config.intermediate_size": WIDTH // 4},
    "gemma4 embedding_gemma2": {"vision_config": AutoConfig.for_model("gemma4_vision")},
    "muse_glimmer muse_spark": {"out_hidden_size": 4 * WIDTH},
    "kosmos-2 kosmos-2.5": {"latent_query_num": 4},
    "fast_vlm": {"vision_config.architecture": "fastvit_t8", "vision_config.hidden_size": 768},
    "pe_video_encoder": {"vision_config.model_args": _SMALL_TOWER},
    "pe_video pe_audio_video_encoder": {"video_config.vision_config.model_args": _SMALL_TOWER},
    "pe_audio_video": {"audio_video_config.video_config.vision_config.model_args": _SMALL_TOWER},
    "sam2_hiera_det_model": _HIERA,
    "sam2_vision_model": {"backbone_channel_list": [64, 32, 16, 8]}
    | {f"backbone_config.{name}": value for name, value in _HIERA.items()},
    "vitmatte": {
        "backbone_config.num_channels": 4,
        "convstream_hidden_sizes": [8, 8, 8],
        "fusion_hidden_sizes": [8, 8, 8, 8],
    },
    "qwen2_5_omni_thinker": {"audio_config.n_window": 20},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "num_hidden_layers": 3,
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
    },
}

# Arguments of the call, given the config. None removes one.
INPUTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "audio-spectrogram-transformer": lambda c: {"input_values": randn(c.max_length, c.num_mel_bins)},
    "blip_2_qformer": lambda c: {"query_embeds": randn(6, WIDTH), "encoder_hidden_states": randn(9, WIDTH)},
    "clap": lambda c: {"input_features": randn(1, 64, c.audio_config.num_mel_bins)},
    "decision_transformer": lambda c: {
        "states": randn(5, c.state_dim),
        "actions": randn(5, c.act_dim),
        "returns_to_go": randn(5, 1),
        "timesteps": ids(5),
    },
    "dia": lambda c: {"decoder_input_ids": ids(7, c.decoder_config.num_channels)},
    "gemma3n_audio": lambda c: {"audio_mel": randn(40, c.input_feat_size), "audio_mel_mask": ones(40) == 0},
    "idefics": lambda c: {"image_attention_mask": ones(LENGTH, 1)},
    "kosmos-2 kosmos-2.5": lambda c: {"image_embeds_position_mask": _leading(c.latent_query_num)},
    "kyutai_speech_to_text": lambda c: {"input_ids": ids(LENGTH, c.num_codebooks + 1)},
    "lxmert": lambda c: {"visual_feats": randn(6, c.visual_feat_dim), "visual_pos": randn(6, c.visual_pos_dim)},
    "mimi_decoder pocket_tts_audio_tokenizer_decoder": lambda c: {"latents": randn(c.hidden_size, 4)},
    "mllama": lambda c: {
        "pixel_values": randn(1, 4, 3, c.vision_config.image_size, c.vision_config.image_size),
        "aspect_ratio_ids": ones(1),
        "aspect_ratio_mask": ones(1, 4),
    },
    "musicgen musicgen_melody": lambda c: {
        "decoder_input_ids": ids(c.decoder.num_codebooks, 7).flatten(0, 1),
        "input_values": None,
        "input_features": None,
    },
    "nemotron3_5_transcribe_word_timestamp": lambda c: {"inputs_embeds": randn(LENGTH, WIDTH)},
    "omdet-turbo": lambda c: {
        "pixel_values": randn(3, 224, 224),
        "classes_input_ids": ids(5),
        "classes_attention_mask": ones(5),
        "tasks_input_ids": ids(5),
        "tasks_attention_mask": ones(5),
        "classes_structure": ones(),
    },
    "deepseek_vl_hybrid": lambda c: {"high_res_pixel_values": randn(3, IMAGE, IMAGE)},
    "granite_speech granite_speech_plus": lambda c: {"input_features": randn(15, 160), "input_features_mask": None},
    "liquid_codec liquid_codec_encoder": lambda c: {"input_features": randn(1923, 8), "input_features_mask": None},
    "pp_ocrv5_mobile_rec": lambda c: {"pixel_values": randn(3, 96, 96)},
    "pe_video_encoder pe_video pe_audio_video pe_audio_video_encoder": lambda c: {
        "pixel_values_videos": randn(2, 3, 56, 56)
    },
    "voxtral_realtime": lambda c: {"input_features": randn(c.audio_config.num_mel_bins, 8 * LENGTH)},
    "oneformer": lambda c: {"task_inputs": ids(c.task_seq_len)},
    "rag": lambda c: {
        "context_input_ids": ids(9),
        "context_attention_mask": ones(9),
        "doc_scores": randn(1),
        "n_docs": 1,
    },
    "seggpt": lambda c: {
        name: randn(3, c.image_size[0] // 2, c.image_size[1])
        for name in ("pixel_values", "prompt_pixel_values", "prompt_masks")
    },
    "vibevoice_acoustic_tokenizer_decoder": lambda c: {"hidden_states": randn(c.hidden_size, 2)},
    "vibevoice_acoustic_tokenizer_encoder": lambda c: {"hidden_states": randn(1, 6400)},
    "vitmatte": lambda c: {"pixel_values": randn(4, IMAGE, IMAGE)},
}

# A family's model and its arguments, where the smallest by name is large, cannot be shrunk or has no residuals.
TIMM_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "deepseek_vit": ("deepseek_vit_412m", {"depth": 2, "embed_dim": WIDTH, "num_heads": 2}),
    "naflexvit": ("naflexvit_base_patch16_gap", {"depth": 2, "embed_dim": WIDTH, "num_heads": 2}),
    "nfnet": ("nf_regnet_b0", {}),
    "regnet": ("regnety_002", {}),
    "resnest": ("resnest26d", {}),
    "resnet": ("test_resnet", {}),
    "vgg": ("vgg11", {"mlp_ratio": 0.01}),
    "senet": ("legacy_seresnet18", {}),
}


def _leading(count: int) -> torch.Tensor:
    return (torch.arange(LENGTH) < count).long().expand(BATCH, -1)
