"""A model with fresh weights, in a Hugging Face architecture: Ernie4_5_Moe with experts, and Llama without.

python data_tools/init_model.py --preset moe --tokenizer tokenizer --out fresh
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from common import cli
from common.checkpoint import card
from common.console import say
from common.flags import Bounded, flag
from common.launching import tool
from common.models.source import Source
from common.paths import new_folder
from data_tools.chat.encoder import Encoder
from onepan.errors import require
from onepan.weights import model_files

SIZES = ("layers", "width", "heads", "kv_heads", "mlp", "experts", "expert_mlp", "context")
PRESETS = {
    "moe": (24, 768, 12, 4, 2048, 8, 1024, 512),
    "student": (4, 512, 8, 2, 1024, 0, 1024, 2048),
    "tiny-moe": (3, 96, 4, 2, 256, 8, 64, 64),
    "tiny-student": (3, 64, 4, 2, 192, 0, 64, 256),
}


@dataclass(kw_only=True)
class Config(Bounded):
    tokenizer: str
    """The tokenizer's hub name or folder."""
    out: str
    """A new folder."""
    preset: Literal["moe", "student", "tiny-moe", "tiny-student"] = "moe"
    """The sizes that the flags below leave open."""
    layers: int | None = flag(None, at_least=1)
    """Transformer blocks."""
    width: int | None = flag(None, at_least=1)
    """The hidden size."""
    heads: int | None = flag(None, at_least=1)
    """Attention heads."""
    kv_heads: int | None = flag(None, at_least=1)
    """Key and value heads."""
    mlp: int | None = flag(None, at_least=1)
    """Width of a dense layer's MLP."""
    experts: int | None = flag(None, at_least=0)
    """Routed experts in each layer but the first (0: a dense model)."""
    expert_mlp: int | None = flag(None, at_least=1)
    """Width of an expert's MLP."""
    context: int | None = flag(None, at_least=1)
    """The context length."""
    shared_experts: int = flag(1, at_least=0)
    """Experts that every token goes through."""
    experts_per_token: int = flag(2, at_least=1)
    """Routed experts that a token goes through."""
    rope_theta: float = flag(1e6, at_least=1)
    """RoPE's base."""
    seed: int = flag(0, at_least=0)
    """Seeds the weights."""

    def __post_init__(self) -> None:
        for name, value in zip(SIZES, PRESETS[self.preset]):
            if getattr(self, name) is None:
                setattr(self, name, value)
        super().__post_init__()


def model_config(cfg: Any, tokenizer: Any) -> Any:
    require(cfg.width % (2 * cfg.heads) == 0, "--width must be an even multiple of --heads")
    require(cfg.heads % cfg.kv_heads == 0, "--heads must be a multiple of --kv-heads")
    shared = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": cfg.layers,
        "hidden_size": cfg.width,
        "num_attention_heads": cfg.heads,
        "num_key_value_heads": cfg.kv_heads,
        "intermediate_size": cfg.mlp,
        "max_position_embeddings": cfg.context,
        "rope_parameters": {"rope_type": "default", "rope_theta": cfg.rope_theta},
        "tie_word_embeddings": False,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,  # its embedding would be frozen at zero, and it is often the end token too
    }
    if not cfg.experts:
        return AutoConfig.for_model("llama", **shared)
    require(cfg.experts_per_token <= cfg.experts, "--experts-per-token is more than --experts")
    require(cfg.layers > 1, "a mixture of experts needs --layers 2 or more: its first layer is dense")
    return AutoConfig.for_model(
        "ernie4_5_moe",
        moe_num_experts=cfg.experts,
        moe_k=cfg.experts_per_token,
        moe_intermediate_size=cfg.expert_mlp,
        moe_num_shared_experts=cfg.shared_experts,
        moe_layer_start_index=1,
        **shared,
    )


def main(cfg: Config) -> None:
    out, tokenizer = new_folder(cfg.out), Source(cfg.tokenizer, flag="--tokenizer").tokenizer
    torch.manual_seed(cfg.seed)
    lm = AutoModelForCausalLM.from_config(model_config(cfg, tokenizer))
    lm.generation_config.eos_token_id = Encoder(tokenizer).stop_ids()
    model_files.save_pretrained(lm, tokenizer, out)
    card.write(out, lm, cfg.command_line.quoted())
    say(f"{type(lm).__name__} with {lm.num_parameters():,} fresh weights, in {out}")


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
