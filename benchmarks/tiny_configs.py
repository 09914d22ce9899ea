"""A tiny model of any architecture in transformers, with every kind of layer that its default config has."""

import copy
from dataclasses import fields
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from onepan.weights.loading import auto_class_of

MOST_WEIGHTS = 40 * 10**6

# A size, and what configs call it.
_SIZES = {
    400: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab",
    512: "max_position_embeddings n_positions max_seq_len",
    64: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim lru_width",
    48: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner d_ff dff decoder_ffn_dim "
    "encoder_ffn_dim dense_intermediate_size",
    32: "mamba_d_head mamba_head_dim",
    16: "head_dim global_head_dim kv_channels moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank "
    "linear_key_head_dim linear_value_head_dim linear_head_dim v_head_dim hidden_size_per_layer_input "
    "mamba_chunk_size chunk_size index_head_dim swa_head_dim shared_experts_intermediate_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads "
    "swa_num_attention_heads index_n_heads zero_expert_num mamba_n_heads mamba_num_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk n_groups "
    "mamba_n_groups",
    1: "n_group topk_group first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = ("head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok")  # may default to None
_SHORT = ("sliding_window", "attention_chunk_size", "floor_scale")  # so that a short example reaches them
_TOWER = {"depth": 1, "num_hidden_layers": 1, "out_hidden_size": 64, "image_size": 28, "patch_size": 14}

# What does not follow from those.
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "falcon": {"num_kv_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * 4, "intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 5},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 32},
    "moshi": {"sliding_window": 512},  # which its cache heeds, and its forward does not
    "qwen4_exp_text": {  # with few heads its indexer has ties, which padding breaks another way
        **{"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 16, "indexer_compress_ratio": 4},
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 16},
    "rembert": {"input_embedding_size": 64, "output_embedding_size": 64},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1, "layers_block_type": None},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "n_mamba_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(default: PreTrainedConfig, is_tower: bool = False) -> dict[str, Any]:
    names = {field.name for field in fields(default)}
    values = {name: vars(default).get(default.attribute_map.get(name, name), vars(default).get(name)) for name in names}
    settings: dict[str, Any] = {n: _SIZE_OF[n] for n in names & _SIZE_OF.keys() if isinstance(values[n], int)}
    settings |= {name: 5 for name in _SHORT if values.get(name)}
    settings |= {name: 0 for name in names if name.endswith("_token_id") and values[name] and name[1:3] in ("os", "ad")}
    settings |= {name: 0.1 for name in names & {"initializer_range"}}
    settings |= {name: _SIZE_OF[name] for name in names.intersection(_NEEDED) if values[name] is None}
    settings |= {name: True for name in names & {"is_decoder", "causal"}}
    if "qk_rope_head_dim" in names:  # latent attention has a key head for each query head
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    if "layer_types" in names and (kinds := list(dict.fromkeys(default.layer_types or ()))):
        settings["layer_types"] = (kinds * 4)[:4]
    if is_tower:
        settings |= {name: size for name, size in _TOWER.items() if name in names}
        settings.pop("layer_types", None)
    for name, kind in default.sub_configs.items():
        inner = getattr(default, name, None)
        if inner is None and name == "vision_config" and kind is not AutoConfig:
            inner = kind()
        if isinstance(inner, PreTrainedConfig):
            settings[name] = type(inner)(**_settings(inner, is_tower="vision" in name or "audio" in name))
    return settings | copy.deepcopy(_OWN.get(default.model_type, {}))


def tiny_config(model_type: str, **changes: Any) -> PreTrainedConfig:
    kind = CONFIG_MAPPING[model_type]
    return kind(**_settings(kind()) | changes)


def tiny_model(model_type: str, **changes: Any) -> PreTrainedModel:
    """Build a tiny random model, with its vision tower if it ships with one."""
    config = tiny_config(model_type, **changes)
    auto_class = auto_class_of(config)
    with torch.device("meta"):
        count = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    if count > MOST_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    return auto_class.from_config(config).eval()
