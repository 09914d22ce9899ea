"""A tokenizer's vocabulary as bytes, which is how two tokenizers can be compared."""

import hashlib
import json
import re

from transformers import PreTrainedTokenizerBase

from onepan.internals import bytes_to_unicode

# Byte-level BPE shows each byte as a character: a printable one as itself, the others from U+0100 on.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def special_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    return {n for n, token in tokenizer.added_tokens_decoder.items() if token.special} | set(tokenizer.all_special_ids)


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> list[bytes]:
    """List the bytes of each id, which may be part of a character. A special token has none."""
    vocabulary = tokenizer.get_vocab()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    byte_level = backend is not None and "ByteLevel" in json.dumps(json.loads(backend.to_str())["decoder"])
    added, special = tokenizer.added_tokens_decoder, special_ids(tokenizer)
    table = [b""] * (max(vocabulary.values()) + 1)
    for token, n in vocabulary.items():
        if n in special:
            continue
        if byte_level:
            shown = n not in added and all(character in _BYTE_OF for character in token)
            table[n] = bytes(_BYTE_OF[character] for character in token) if shown else token.encode()
        elif re.fullmatch("<0x[0-9A-F]{2}>", token):  # SentencePiece's byte fallback
            table[n] = bytes([int(token[3:5], 16)])
        else:
            table[n] = token.replace("\u2581", " ").encode()
    return table


def fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash what the ordinary ids mean. A chat template, or tokens added later, do not change the hash."""
    added = tokenizer.added_tokens_decoder
    entries = sorted((n, token) for token, n in tokenizer.get_vocab().items() if n not in added)
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16]


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """List the BOS token if this tokenizer starts a text with one, or else nothing."""
    return [n for n in tokenizer.encode("a")[:1] if n == tokenizer.bos_token_id]
