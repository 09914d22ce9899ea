"""Tiny random models and a tiny tokenizer."""

import json
from functools import cache
from pydoc_data.topics import topics

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from benchmarks.tiny_configs import tiny_model

TEXT = "\n".join(topics[name] for name in sorted(topics))
VOCAB = 400
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>"]
SPECIAL += ["<|end_header_id|>", "<start_of_turn>", "<end_of_turn>"]

BODY = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
BODY |= dict(max_position_embeddings=512, pad_token_id=None, bos_token_id=0, eos_token_id=0, initializer_range=0.1)
FAMILIES = {
    "llama": ("llama", BODY),
    "tied": ("llama", BODY | dict(tie_word_embeddings=True)),
    "dropout": ("llama", BODY | dict(attention_dropout=0.2)),
    "qwen2": ("qwen2", BODY | dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3": ("qwen3", BODY | dict(head_dim=16)),
    "olmo2": ("olmo2", BODY),
    "mistral": ("mistral", BODY | dict(sliding_window=5)),
    "gemma2": (
        "gemma2",
        BODY | dict(head_dim=8, sliding_window=5, attn_logit_softcapping=0.5, final_logit_softcapping=8.0),
    ),
    "granite": ("granite", BODY | dict(logits_scaling=4.0, attention_multiplier=0.3, embedding_multiplier=2.0)),
    "cohere": ("cohere", BODY | dict(logit_scale=0.25)),
    "phi": ("phi", BODY),  # its head has a bias
    "gpt2": ("gpt2", dict(n_embd=32, n_layer=2, n_head=4, n_positions=512, bos_token_id=0, eos_token_id=0)),
    "mixtral": ("mixtral", BODY | dict(num_local_experts=4, num_experts_per_tok=2)),
    "moe": (
        "ernie4_5_moe",
        BODY
        | dict(moe_num_experts=8, moe_k=2, moe_intermediate_size=16, moe_num_shared_experts=1, num_hidden_layers=3),
    ),
    "hybrid": ("lfm2", BODY | dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)),
    "alibi": ("bloom", dict(hidden_size=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)),
    "mamba": ("mamba", dict(hidden_size=32, num_hidden_layers=2, state_size=4, bos_token_id=0, eos_token_id=0)),
}


@cache
def _trained(size, sentencepiece):
    if sentencepiece:
        fallback = [f"<0x{n:02X}>" for n in range(256)]
        core = Tokenizer(models.BPE(byte_fallback=True))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
        core.train_from_iterator(
            [TEXT[:50000]], trainers.BpeTrainer(vocab_size=size, special_tokens=SPECIAL + fallback)
        )
        spec = json.loads(core.to_str())
        spec["added_tokens"] = spec["added_tokens"][: len(SPECIAL)]
        return json.dumps(spec)
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        [TEXT[:50000]], trainers.BpeTrainer(vocab_size=size, special_tokens=SPECIAL, initial_alphabet=alphabet)
    )
    return core.to_str()


def tokenizer(size=VOCAB, template=CHATML, bos=False, sentencepiece=False):
    core = Tokenizer.from_str(_trained(size, sentencepiece))
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = dict(eos_token="<|endoftext|>", pad_token="<|endoftext|>", bos_token="<s>" if bos else None)
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def model(family="llama", seed=0, sharp=5.0, **changes):
    """`sharp` enlarges the head, to 25 to 50 times the usual scale, so that a small fault moves the loss."""
    if family not in FAMILIES:  # any other architecture, by its model_type
        return tiny_model(family, **changes)
    kind, options = FAMILIES[family]
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(kind, **{"vocab_size": VOCAB, **options, **changes})
    lm = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager" if kind == "gemma2" else None)
    with torch.no_grad():
        lm.get_output_embeddings().weight.mul_(sharp * 0.1 / getattr(config, "initializer_range", 0.1))
        if lm.get_output_embeddings().bias is not None:
            lm.get_output_embeddings().bias.normal_()
    return lm.eval()


def save(folder, family="llama", tok=None, **changes):
    model(family, **changes).save_pretrained(folder)
    (tok or tokenizer()).save_pretrained(folder)
    return str(folder)
