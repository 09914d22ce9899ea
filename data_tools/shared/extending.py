"""Continuing a tokenizer's BPE training on new text.

New merges rank below all old ones, and each makes a new token. So every id stays, and text in which no new token
appears encodes as before.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

FIRST_LETTER = 0x10000  # old token n is the character FIRST_LETTER + n, so Hugging Face's trainer can merge tokens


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


def extended(core: Tokenizer, texts: Iterable[str], count: int) -> models.Model:
    """Return the BPE model of `core` with `count` more tokens, or as many as the text has recurring pairs."""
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
