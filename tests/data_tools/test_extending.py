import random

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from helpers import tiny
from helpers.runs import run
from onepan.errors import UserError

WORDS = ["привет", "мир", "пакет", "пакеты", "система", "системы", "файл", "日本語", "12", "the", "<|endoftext|>"]


def corpus(seed, count=2000):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


@pytest.fixture(params=["bytes", "sentencepiece", "added tokens last"])
def extension(request, tmp_path):
    old = tiny.tokenizer(sentencepiece=request.param == "sentencepiece", bos=True)
    if request.param == "added tokens last":
        old.add_tokens(["<tool>", "<more>"], special_tokens=True)
    old.save_pretrained(tmp_path / "old")
    (tmp_path / "a.txt").write_text(corpus(0) + tiny.TEXT[:3000])
    flags = dict(data=tmp_path / "a.txt", extend=tmp_path / "old", vocab_size=len(old) + 60, out=tmp_path / "new")
    run("data_tools.train_tokenizer", **flags)
    return request.param, *(AutoTokenizer.from_pretrained(tmp_path / name) for name in ("old", "new"))


def test_ids_stay_and_only_text_with_a_new_token_encodes_differently(extension):
    kind, old, new = extension
    assert len(new) == len(old) + 60 and old.get_vocab().items() <= new.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(len(new)))
    assert (new.chat_template, new.special_tokens_map) == (old.chat_template, old.special_tokens_map)
    texts = [*tiny.TEXT[3000:9000].split(" "), *corpus(1, 30).split(), "<tool>", "naïve 🙂\n\n  x"]
    is_changed = [new.encode(text) != old.encode(text) for text in texts]
    assert is_changed == [max(new.encode(text)) >= len(old) for text in texts] and 0 < sum(is_changed) < len(texts)
    assert [new.decode(new.encode(text)) for text in texts] == [old.decode(old.encode(text)) for text in texts]
    if kind != "sentencepiece":  # which has these letters only as fallback bytes
        assert len(old.encode(corpus(2))) > 2 * len(new.encode(corpus(2)))


def test_the_swapped_model_keeps_its_logits_on_old_tokens(saved, tmp_path):
    (tmp_path / "a.txt").write_text(corpus(0))
    run("data_tools.train_tokenizer", data=tmp_path / "a.txt", extend=saved(), vocab_size=420, out=tmp_path / "new")
    run("data_tools.swap_tokenizer", model=saved(), tokenizer=tmp_path / "new", out=tmp_path / "swapped")
    ids = torch.arange(30, 50)[None]
    old, new = (AutoModelForCausalLM.from_pretrained(path)(ids).logits for path in (saved(), tmp_path / "swapped"))
    assert new.shape[-1] == 420
    torch.testing.assert_close(new[..., :400], old)


def test_mistakes(saved, tmp_path):
    (tmp_path / "a.txt").write_text("one text")
    flags = dict(data=tmp_path / "a.txt", out=tmp_path / "new")
    with pytest.raises(UserError, match="--vocab-size counts the 400 tokens"):
        run("data_tools.train_tokenizer", **flags, extend=saved(), vocab_size=300)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["</s>", *map(chr, range(33, 333))])}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(tmp_path / "words")
    with pytest.raises(UserError, match="--extend needs a BPE tokenizer"):
        run("data_tools.train_tokenizer", **flags, extend=tmp_path / "words")
    assert "400 tokens (the text has no more merges" in run("data_tools.train_tokenizer", **flags, extend=saved())
