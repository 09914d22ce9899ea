"""Train a byte-level BPE tokenizer with role, think and answer tokens and a chat template, or extend a model's.

python data_tools/train_tokenizer.py --data corpus/ --vocab-size 8192 --out tokenizer
python data_tools/train_tokenizer.py --data persian/ --extend HuggingFaceTB/SmolLM2-135M --vocab-size 50176 --out more
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from common import cli
from common.console import say
from common.flags import Bounded, flag
from common.launching import tool
from common.models.source import Source
from common.paths import new_folder
from data_tools.chat.templates import template_of
from data_tools.rows import documents, rows
from onepan.errors import require
from onepan.weights import model_files

SPECIAL = ["<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
TAGS = ["<think>", "</think>", "<answer>", "</answer>"]  # one token each, but not special: rewards must see them
TEMPLATE = template_of("<|{{ m.role }}|>", "<|end|>", "<|assistant|>")
SMALLEST = 256 + len(SPECIAL) + len(TAGS)
FIRST_LETTER = 0x10000  # old token n is the character FIRST_LETTER + n, so Hugging Face's trainer can merge tokens


@dataclass(kw_only=True)
class Config(Bounded):
    data: list[str]
    """Text, in any form that pack.py reads."""
    out: str
    """A new folder."""
    vocab_size: int = flag(8192, at_least=SMALLEST)
    """With the special tokens. 266 is bytes alone."""
    extend: str | None = None
    """Keep this model's tokenizer, and add tokens until it has --vocab-size."""
    trust_remote_code: bool = False
    """Let the repository run its own Python code."""
    text_column: str | None = None
    """By default text, content, document or body."""
    max_characters: int = flag(10**9, at_least=1)
    """Read no more than this much text."""


def trained(texts: Iterator[str], cfg: Config) -> PreTrainedTokenizerBase:
    core = Tokenizer(models.BPE())
    # Digits stay apart, so that arithmetic does not depend on which numbers were frequent.
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    size, alphabet = cfg.vocab_size - len(TAGS), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=SPECIAL, initial_alphabet=alphabet)
    core.train_from_iterator(texts, trainer)
    core.add_tokens(TAGS)
    roles = {"eos_token": SPECIAL[0], "pad_token": SPECIAL[0]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **roles)


def _spelled(core: Tokenizer, texts: Iterable[str]) -> Iterator[str]:
    """Rewrite each text with one character per token, and a space wherever no merge may cross."""
    alone = set(core.get_added_tokens_decoder())
    alone |= {n for token, n in core.get_vocab().items() if re.fullmatch("<0x[0-9A-F]{2}>", token)}
    for text in texts:
        encoding = core.encode(text, add_special_tokens=False)
        letters, last_word = [], None
        for n, token, word in zip(encoding.ids, encoding.tokens, encoding.word_ids):
            if word != last_word or token.startswith("▁"):  # SentencePiece marks words so, and may not split at them
                letters.append(" ")
            letters.append(" " if n in alone else chr(FIRST_LETTER + n))
            last_word = word
        yield "".join(letters)


def _learned_merges(core: Tokenizer, texts: Iterable[str], count: int) -> Iterator[tuple[str, ...]]:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(vocab_size=core.get_vocab_size() + 2 * count, min_frequency=2, show_progress=False)
    learner.train_from_iterator(_spelled(core, texts), trainer)
    old_tokens = {chr(FIRST_LETTER + n): token for token, n in core.get_vocab().items()}
    for pair in json.loads(learner.to_str())["model"]["merges"]:
        yield tuple("".join(old_tokens[letter] for letter in side) for side in pair)


def _extended_bpe(core: Tokenizer, texts: Iterable[str], count: int) -> models.Model:
    """Return the BPE model of `core` with `count` more tokens, or as many as the text has recurring pairs.

    New merges rank below all old ones, and each makes a new token. So every id stays, and text in which no new token
    appears encodes as before.
    """
    core = Tokenizer.from_str(core.to_str())
    core.no_truncation()
    core.no_padding()
    old = core.get_vocab()  # with the added tokens, which would otherwise be numbered anew after ours
    state = json.loads(core.to_str())
    vocabulary = state["model"]["vocab"] = dict(old)
    ids = itertools.count(max(old.values()) + 1)
    for left, right in _learned_merges(core, texts, count):
        if len(vocabulary) == len(old) + count:
            break
        if left + right in old or left not in vocabulary or right not in vocabulary:
            continue
        state["model"]["merges"].append([left, right])
        if left + right not in vocabulary:
            vocabulary[left + right] = next(ids)
    return Tokenizer.from_str(json.dumps(state)).model


def extended(model: str, texts: Iterator[str], cfg: Config) -> PreTrainedTokenizerBase:
    tokenizer = Source(model, cfg.trust_remote_code, flag="--extend").tokenizer
    core = getattr(tokenizer, "backend_tokenizer", None)
    is_plain_bpe = core and isinstance(core.model, models.BPE) and not core.model.continuing_subword_prefix
    require(is_plain_bpe, f"--extend needs a BPE tokenizer, and that of {model} is of another kind")
    assert core
    count = cfg.vocab_size - len(tokenizer)
    require(count > 0, f"--vocab-size counts the {len(tokenizer):,} tokens that {model} has, so it must be larger")
    core.model = _extended_bpe(core, texts, count)
    return tokenizer


def main(cfg: Config) -> None:
    rows.items(cfg.data)
    out, size = new_folder(cfg.out), 0

    def texts() -> Iterator[str]:
        nonlocal size
        for piece in documents.read(cfg.data, cfg.text_column):
            yield piece.text[: cfg.max_characters - size]
            size += len(piece.text)
            if size >= cfg.max_characters:
                return

    tokenizer = extended(cfg.extend, texts(), cfg) if cfg.extend else trained(texts(), cfg)
    require(size, "--data holds no text")
    model_files.save_pretrained(None, tokenizer, out)
    short = f" (the text has no more merges for {cfg.vocab_size:,})" * (len(tokenizer) < cfg.vocab_size)
    say(f"{len(tokenizer):,} tokens{short} from {min(size, cfg.max_characters):,} characters, in {out}")


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
