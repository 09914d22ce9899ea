"""Train a byte-level BPE tokenizer with role, think and answer tokens and a chat template.

python data_tools/train_tokenizer.py --data corpus/ --vocab-size 8192 --out tokenizer
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from common import cli, files
from common.console import say
from common.errors import require
from common.flags import Bounded, flag
from common.run import model_files
from data_tools.reading import documents, rows
from data_tools.reading.templates import template_of

SPECIAL = ["<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
TAGS = ["<think>", "</think>", "<answer>", "</answer>"]  # one token each, but not special: rewards must see them
TEMPLATE = template_of("<|{{ m.role }}|>", "<|end|>", "<|assistant|>")
SMALLEST = 256 + len(SPECIAL) + len(TAGS)


@dataclass(kw_only=True)
class Config(Bounded):
    data: list[str]
    """Text, in any form that pack.py reads."""
    out: str
    vocab_size: int = flag(8192, at_least=SMALLEST)
    """With the special tokens. 266 is bytes alone."""
    text_column: str | None = None
    max_characters: int = flag(10**9, at_least=1)
    """Read no more than this much text."""


def main(cfg: Config) -> None:
    rows.items(cfg.data)
    out, size = files.new_folder(cfg.out), 0

    def texts() -> Iterator[str]:
        nonlocal size
        for piece in documents.read(cfg.data, cfg.text_column):
            yield piece.text[: cfg.max_characters - size]
            size += len(piece.text)
            if size >= cfg.max_characters:
                return

    core = Tokenizer(models.BPE())
    # Digits stay apart, so that arithmetic does not depend on which numbers were frequent.
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=cfg.vocab_size - len(TAGS), special_tokens=SPECIAL, initial_alphabet=alphabet
    )
    core.train_from_iterator(texts(), trainer)
    require(size, "--data holds no text")
    core.add_tokens(TAGS)
    roles = {"eos_token": SPECIAL[0], "pad_token": SPECIAL[0]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **roles)
    model_files.save_pretrained(None, tokenizer, out)
    short = f" (the text has no more merges for {cfg.vocab_size:,})" * (len(tokenizer) < cfg.vocab_size)
    say(f"{len(tokenizer):,} tokens{short} from {min(size, cfg.max_characters):,} characters, in {out}")


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
