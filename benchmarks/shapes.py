"""Models for random weights: the newer architectures in their real proportions, and small enough for a CPU."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

END = 0  # the token that ends a text
_BODY = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
_BODY |= {"num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
_EXPERTS = {"num_local_experts": 8, "intermediate_size": 512, "head_dim": 64}


def _config(model_type: str, **settings: object) -> PreTrainedConfig:
    return AutoConfig.for_model(model_type, **_BODY | settings)


def _three_to_one(kind: str) -> list[str]:
    return [kind] * 3 + ["full_attention"]


def qwen3_5(**changes: object) -> PreTrainedConfig:
    """Return the config of Qwen3.5-0.8B at half its width, with heads of the same size."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256}
    heads |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
    return _config("qwen3_5_text", intermediate_size=1792, tie_word_embeddings=True, **heads | changes)


KINDS: dict[str, Callable[[], PreTrainedConfig]] = {
    "llama": partial(_config, "llama"),
    "qwen3_5_text": qwen3_5,
    "granitemoehybrid": partial(
        _config,
        "granitemoehybrid",
        layer_types=_three_to_one("linear_attention"),
        num_local_experts=0,
        shared_intermediate_size=1536,
        mamba_n_heads=16,
        mamba_d_state=128,
        mamba_chunk_size=64,
    ),
    "lfm2": partial(_config, "lfm2", layer_types=_three_to_one("conv")),
    "gpt_oss": partial(_config, "gpt_oss", num_experts_per_tok=2, **_EXPERTS),
    "llama4_text": partial(_config, "llama4_text", attention_chunk_size=256, intermediate_size_mlp=1536, **_EXPERTS),
}


def saved_qwen3_5(tokenizer: str, folder: Path) -> str:
    """Save random weights in 8 layers, with that model's tokenizer."""
    words = AutoTokenizer.from_pretrained(tokenizer)
    words.save_pretrained(folder)
    torch.manual_seed(0)
    config = qwen3_5(num_hidden_layers=8, vocab_size=len(words), eos_token_id=words.eos_token_id)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def save_with_tokenizer(config: PreTrainedConfig, folder: Path) -> None:
    """Save a config, and a tokenizer with a word for each id."""
    config.save_pretrained(folder)
    words = {"<end>": END} | {f"w{n}": n for n in range(1, config.vocab_size)}
    core = Tokenizer(models.WordLevel(words, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    special = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
