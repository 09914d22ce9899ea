"""Tiny vision-language models with their real processors and templates, rows with pictures, and the oracle."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image

from benchmarks.tiny_configs import tiny_config
from helpers import runs, tiny

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
FAMILIES = ["idefics3", "qwen3_5", "gemma3"]  # SmolVLM's tiles; M-RoPE; both ways within a picture
WORDS = tiny.TEXT.split()


class WithoutVideo(hf.ProcessorMixin):
    """That part needs torchvision."""

    def __init__(self, *args, video_processor=None, feature_extractor=None, **others):
        super().__init__(*args, **others)

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


class QwenProcessor(hf.Qwen3VLProcessor, WithoutVideo):
    pass


class Gemma4Processor(hf.Gemma4Processor, WithoutVideo):
    def __init__(self, image_processor, tokenizer, chat_template=None):
        super().__init__(None, image_processor, tokenizer, None, chat_template)


def _idefics3(tokenizer):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles], True)
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 112}, max_image_size={"longest_edge": 56})
    config = tiny_config("idefics3", image_token_id=tokenizer.convert_tokens_to_ids("<image>"), pad_token_id=0)
    config.vision_config.image_size = 56
    return hf.Idefics3Processor(images, tokenizer, image_seq_len=4), config, "smolvlm"


def _qwen(tokenizer, family):
    names = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    names |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
    tokenizer.add_tokens(list(names.values()), True)
    images = hf.Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 112**2})
    config = tiny_config(family, **{name: tokenizer.convert_tokens_to_ids(text) for name, text in names.items()})
    config.text_config.rope_parameters |= {"partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}
    if family == "qwen3_vl":
        config.vision_config.deepstack_visual_indexes = [0]
    return QwenProcessor(images, tokenizer), config, "qwen3_vl" if family == "qwen3_vl" else "qwen3_5_nothink"


def _with_names(tokenizer, names):
    options = dict(eos_token="<|endoftext|>", pad_token="<|endoftext|>", bos_token="<s>", extra_special_tokens=names)
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **options)


def _gemma4(tokenizer):
    tokenizer.add_tokens(["<|turn>", "<turn|>"], True)
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokenizer = _with_names(tokenizer, names | {"boa_token": "<|audio>", "eoa_token": "<audio|>"})
    config = tiny_config("gemma4", image_token_id=tokenizer.image_token_id)
    config.text_config.vocab_size_per_layer_input, config.text_config.use_bidirectional_attention = 416, "vision"
    return Gemma4Processor(hf.Gemma4ImageProcessorPil(patch_size=14, max_soft_tokens=70), tokenizer), config, "gemma4"


def _gemma3(tokenizer):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _with_names(tokenizer, names)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(text) for name, text in names.items()}
    config = tiny_config("gemma3", mm_tokens_per_image=9, **ids)
    config.vision_config.image_size = 42
    images = hf.Gemma3ImageProcessorPil(size={"height": 42, "width": 42})
    return hf.Gemma3Processor(images, tokenizer, image_seq_length=9), config, "gemma3"


def save(folder, family, seed=0):
    tokenizer = tiny.tokenizer()
    makers = {"idefics3": _idefics3, "gemma3": _gemma3, "gemma4": _gemma4}
    processor, config, template = makers[family](tokenizer) if family in makers else _qwen(tokenizer, family)
    processor.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    config.text_config.vocab_size = 416
    setattr(config.vision_config, "depth" if "qwen" in family else "num_hidden_layers", 2)
    torch.manual_seed(seed)
    lm = hf.AutoModelForImageTextToText.from_config(config)
    for parameter in lm.parameters():
        if parameter.ndim > 1 and not parameter.any():  # Gemma's projection
            parameter.data.normal_(std=0.3)
    lm.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def processor_of(folder):
    name = json.loads(Path(folder, "processor_config.json").read_text())["processor_class"]
    return globals().get(name, hf.AutoProcessor).from_pretrained(folder)


def noise(seed, size=None):
    """Coloured blocks, in a size that follows from the seed."""
    blocks = np.random.RandomState(seed).randint(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size or [(90, 40), (60, 60), (50, 120)][seed % 3], Image.NEAREST)


def _message(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": x} if x else {"type": "image"} for x in parts]}


def rows(folder):
    """Seven rows for every recipe. Some share a picture, some their words; one has two pictures and two have none."""
    for seed in range(4):
        noise(seed).save(folder / f"{seed}.png")
    asked = [([0], [None, "What?"]), ([1], [None, "What?"]), ([0], [None, "Why?"]), ([], ["Say it:"])]
    asked += [([2, 0], ["First", None, "then", None, "and?"]), ([], ["What?"]), ([3], ["Look:", None])]
    return [
        {
            "images": [f"{seed}.png" for seed in seeds],
            "prompt": [_message("user", *parts)],
            "chosen": [_message("assistant", " ".join(WORDS[n : 2 * n + 2]))],
            "rejected": [_message("assistant", " ".join(WORDS[n + 50 : n + 53]))],
            "label": n % 3 != 1,
        }
        for n, (seeds, parts) in enumerate(asked)
    ]


def data(folder):
    return runs.jsonl(folder / "rows.jsonl", rows(folder))


def hf_inputs(processor, row, folder, answer=None):
    """The processor's own inputs for the row's prompt, or for the whole chat with that column's answer."""
    text = processor.apply_chat_template(row["prompt"] + row.get(answer, []), add_generation_prompt=not answer)
    images = [Image.open(folder / name) for name in row["images"]]
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def hf_output(lm, processor, row, folder, ids):
    """Hugging Face's output for the row's prompt, as its processor prepares that, and the rest of these ids."""
    inputs = hf_inputs(processor, row, folder)
    start = inputs["input_ids"].shape[1]
    rest = torch.as_tensor(ids)[None, start:]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], rest], 1)
    for name in {"attention_mask", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = torch.cat([inputs[name], torch.full_like(rest, name == "attention_mask")], 1)
    return lm(**inputs, use_cache=False), start


def hf_logp(lm, processor, row, folder, ids):
    """The log-probabilities of the ids after the prompt."""
    output, start = hf_output(lm, processor, row, folder, ids)
    return output.logits[0, start - 1 : -1].log_softmax(-1).gather(1, torch.as_tensor(ids)[start:, None])[:, 0]
