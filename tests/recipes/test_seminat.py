import itertools
import json
from random import Random

import numpy as np
import pytest
import torch

from helpers import tiny
from helpers.oracle import checked, hf_logp
from helpers.runs import assert_identical, assert_same_gradients, column, jsonl, log, run, weights
from launch.experiments import toy_tasks
from onepan.errors import UserError
from onepan.sampling.options import Options
from onepan.tree.batch import Batch
from onepan.tree.example import Branch, Example, branch
from onepan.tree.layout import as_tree
from recipes.seminat_fsdp import (
    Chunk,
    Chunker,
    ChunkWriter,
    Copy,
    SemiNAT,
    Shape,
    cut_at_random,
    revealed,
    rms_norm,
)

CPU = torch.device("cpu")
STOP = list(range(0, 400, 25))
MLP = dict(decoder="mlp", chunk_prompts=True)


def cut(chunker, ids):
    return [chunker.chunks[chunk_id].tokens for chunk_id in chunker.split(ids)]


def built(family="llama", limit=4, trained=True, **shape):
    model = SemiNAT(checked(tiny.model(family)), Shape(limit, **shape)).eval()
    for parameter in model.new.parameters() if trained else ():
        torch.nn.init.normal_(parameter, std=0.3)
    return model, model.shape.chunker(tiny.tokenizer(), STOP)


def test_chunking_loses_no_token_and_keeps_its_boundaries():
    random, tokenizer = np.random.RandomState(0), tiny.tokenizer()
    starts_word = Shape().chunker(tokenizer, STOP).starts_word
    for trial in range(300):
        at, limit = random.randint(10**4), 1 + trial % 11
        text = np.array(tokenizer.encode(tiny.TEXT[at : at + 1 + trial] + "日本"))
        ids = random.randint(0, 400, 1 + trial % 50) if trial % 2 else text
        is_target = np.cumsum(random.rand(len(ids)) < 0.1) % 2 == 1
        is_target[0] = False
        chunker = Chunker(limit, starts_word, STOP, chunk_prompts=trial % 3 == 0)
        ((chunk_ids, is_target_chunk),) = chunker.example(Example([Branch(ids, is_target)])).branches
        chunks = [chunk.tokens for chunk in chunker.look_up(chunk_ids)]
        assert [*itertools.chain(*chunks)] == ids.tolist()
        assert np.repeat(is_target_chunk, list(map(len, chunks))).tolist() == is_target.tolist()
        assert all(1 <= len(chunk) <= limit and not set(chunk[:-1]) & set(STOP) for chunk in chunks)
    chunks = cut(Chunker(5, starts_word, []), tokenizer.encode("~~ ~ ~~ ~~~~~~"))
    assert [tokenizer.decode(chunk) for chunk in chunks] == ["~~ ~", " ~~", " ~~~~", "~~"]


@pytest.mark.parametrize("family", ["llama", "olmo2", "qwen2", "qwen3"])
def test_with_chunks_of_one_a_new_model_is_the_original(family):
    (model, chunker), lm = built(family, limit=1, trained=False), tiny.model(family)
    examples = [Example([branch(np.arange(30, 30 + n), 4)]) for n in (9, 14)]
    length_nll, token_nll, _ = model(Batch([chunker.example(e) for e in examples], [0, 1], CPU), chunker)
    expected = -hf_logp(lm, [e.branches[0] for e in examples]).sum()
    token_nll.backward()
    expected.backward()
    assert length_nll == 0 and token_nll.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients({name: p.grad for name, p in model.backbone.lm.named_parameters()}, lm)


def teacher_forced(model, chunker, prompt, chunks):
    """Without a cache, compute each chunk's length logits and token logits. Each slot is told the tokens before it."""
    prompt_ids = chunker.split_prompt(prompt)
    chunk_ids = [chunker.id_of(revealed(tokens)) for tokens in chunks]
    history = model.history(as_tree([branch(prompt_ids + chunk_ids, len(prompt_ids))]), chunker)
    lengths = [len(tokens) for tokens in chunks]
    known = chunker.padded([tokens[:-1] for tokens in chunks])
    hidden = model.slot_states(history, np.array(lengths), known)
    return model.length_logits(history), model.backbone.base.lm_head(hidden).split(lengths)


def test_a_chunks_logits_depend_on_earlier_chunks_alone():
    model, chunker = built(**MLP)
    chunks = [(3,), (4, 5, 6), (7, 8)]
    lengths, logits = teacher_forced(model, chunker, [1, 2], chunks)
    for changed, same in (([(3,), (9, 9, 9), (9,)], True), ([(9,), (4, 5, 6), (7, 8)], False)):
        other_lengths, other = teacher_forced(model, chunker, [1, 2], changed)
        assert torch.allclose(other[1], logits[1], atol=1e-5) == same
        assert torch.allclose(other_lengths[1], lengths[1], atol=1e-5) == same


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_stored_mlp_decoders_cached_decoding_equals_teacher_forcing(family):
    model, chunker = built(family, **MLP)
    prompts = [list(range(30, 30 + n)) for n in (1, 9, 4, 17)]
    answers = ChunkWriter(model, chunker, Options(stop=STOP, max_new_tokens=30, sample_batch=3)).write(prompts)
    assert len(set(map(len, answers))) > 1
    for prompt, chunks in zip(prompts, answers):
        lengths, logits = teacher_forced(model, chunker, prompt, chunks)
        assert (lengths.argmax(-1) + 1).tolist()[:-1] == [len(chunk) for chunk in chunks[:-1]]
        assert [tuple(x.argmax(-1).tolist()) for x in logits][:-1] == chunks[:-1]
        assert chunks[-1][-1] in STOP or sum(map(len, chunks)) == 30


def test_confidence_shortens_chunks_and_samples_follow_the_seed():
    model, chunker = built()
    options = Options(stop=(), max_new_tokens=24)
    counts = [len(ChunkWriter(model, chunker, options, confidence).write([[30, 31]])[0]) for confidence in (0, 1)]
    assert counts[0] < counts[1]
    hot = Options(stop=(), max_new_tokens=8, temperature=5.0)
    a, b, c = (ChunkWriter(model, chunker, hot, seed=seed).write([[30, 31]] * 2) for seed in (0, 0, 1))
    assert a == b != c and a[0] != a[1]


@pytest.fixture
def flags(saved, tmp_path, evaluates_training_rows):
    rows = [{"prompt": "a", "completion": "the first answer"}, {"prompt": "b", "completion": "another one"}]
    data = jsonl(tmp_path / "a.jsonl", rows)
    return dict(model=saved(sharp=1.0), data=data, eval_data=data, out=tmp_path / "out", max_steps=1, engine="ddp")


@pytest.mark.parametrize("start", [{"fresh_weights": True}, {"use_lora": True}], ids=str)
def test_the_export_generates_and_continues(flags, start, tmp_path, monkeypatch):
    run("seminat_fsdp", **flags | start | dict(max_steps=70), lr=1e-2, chunk_size_limit=5)
    (final,) = log(flags["out"], "final_eval")
    assert final["exact_match"] == final["length_accuracy"] == 1 and final["mean_chunk_length"] > 2
    assert final["nll_bound"] == pytest.approx(final["nat_loss"] + final["length_loss"] / final["mean_chunk_length"])
    assert run("seminat_fsdp", model=flags["out"], prompt=["b", "a"]) == "another one\nthe first answer\n"
    printed = run("seminat_fsdp", model=flags["out"], data=flags["data"], generate=True)
    assert json.loads(printed.splitlines()[-1]) == {"prompt": "b", "completion": "another one"}
    said = tiny.tokenizer().encode("<|start_header_id|>a<|im_end|>")
    monkeypatch.setattr(ChunkWriter, "write", lambda *_: [[said]])
    assert run("seminat_fsdp", model=flags["out"], prompt="a") == "<|start_header_id|>a\n"
    flags |= dict(model=flags["out"], out=tmp_path / "next")
    run("seminat_fsdp", **flags)
    assert column(flags["out"], "loss", "initial_eval") == pytest.approx([final["loss"]], rel=1e-3)
    with pytest.raises(UserError, match=r"--chunk-size-limit is 3, but .* 5"):
        run("seminat_fsdp", **flags, chunk_size_limit=3)


def test_a_rate_of_zero_leaves_the_new_parts_as_they_start(flags, tmp_path):
    for steps in (1, 2):
        run("seminat_fsdp", **flags | dict(out=tmp_path / str(steps), max_steps=steps), new_parts_lr=0)
    first, second = weights(tmp_path / "1"), weights(tmp_path / "2")
    assert not first["encoder.down.weight"].any() and torch.equal(first["slot.weight"], second["slot.weight"])
    assert not torch.equal(first["model.norm.weight"], second["model.norm.weight"])


def test_the_flags_that_the_defaults_replace_give_the_same_run(flags, tmp_path):
    run("seminat_fsdp", **flags)
    line = "--decoder attention --no-chunk-prompts --cut-rate 0.15 --reveal-rate 0.5 --confidence 0.9 --passes 4"
    run("seminat_fsdp", *line.split(), **flags | dict(out=tmp_path / "typed"))
    assert_identical(flags["out"], tmp_path / "typed")


def test_the_published_command_line(flags, tmp_path):
    line = "--batch-size 2 --data_type MSMarco --save_name s --run_name r --max_length 64 --chunk_size_limit 4 --seed 1"
    line += " --save_steps 9 --data_processess_num 4 --epochs 2 --lr 1e-4 --weight_decay 0.01 --eps 1e-8 --engine ddp"
    line += " --warmup_ratio 0.1 --use_lora --use_wandb False --dtype bf16"
    run(
        "seminat_fsdp",
        *line.split(),
        betas="(0.9, 0.95)",
        model_path=flags["model"],
        data_path=flags["data"],
        save_path=tmp_path,
    )
    assert [line["loss"] - line["length_loss"] - line["nat_loss"] for line in log(tmp_path / "s")] == pytest.approx(
        [0, 0], abs=1e-6
    )
    assert json.loads((tmp_path / "s" / "train_config.json").read_text())["settings"]["betas"] == [0.9, 0.95]


def test_mistakes(flags, saved, tmp_path):
    mistakes = {
        "--chunk-size-limit must be at least 1 and at most": dict(chunk_size_limit=0),
        "is a gpt2 model; the backbone must be": dict(model=saved("gpt2")),
        "no usable row": dict(data=jsonl(tmp_path / "b.jsonl", [{"prompt": "a", "completion": ""}])),
        "a new model has no --decoder mlp": dict(decoder="mlp"),
        "has no seminat_config.json": dict(prompt="a"),
    }
    for message, change in mistakes.items():
        with pytest.raises(UserError, match=message):
            run("seminat_fsdp", **flags | change)


ATTENTION = dict(decoder_window=9)


def test_cut_chunks_keep_every_token_once_and_want_whole_words():
    tokenizer, random = tiny.tokenizer(), np.random.default_rng(0)
    ids = tokenizer.encode(tiny.TEXT[:200])
    chunker = Shape(6, chunk_prompts=False).chunker(tokenizer, [])
    cut_at_once, is_revealed = [], []
    for _ in range(150):
        example = cut_at_random(Example.of(ids, first_target=20), chunker, random, cut_rate=0.3, reveal_rate=0.6)
        chunks = chunker.look_up(example.branches[0].ids)
        assert [*itertools.chain(*(chunk.tokens[: chunk.n_kept] for chunk in chunks))] == ids
        assert [chunk.n_kept for chunk in chunks[:20]] == [1] * 20
        start = 20
        for chunk in chunks[20:]:
            assert chunk.tokens == cut(chunker, ids[start : start + 7])[0] and chunk.n_known < len(chunk.tokens)
            start += chunk.n_kept
        assert chunker.n_target_tokens([example]) == sum(len(chunk.tokens) for chunk in chunks[20:])
        long = [chunk for chunk in chunks if len(chunk.tokens) > 1]
        cut_at_once.append(np.mean([chunk.n_kept == 1 for chunk in long]))
        is_revealed += [chunk.n_known > 0 for chunk in long]
    assert np.mean(cut_at_once) == pytest.approx(0.3, abs=0.06)
    assert np.mean(is_revealed) == pytest.approx(0.6, abs=0.03)
    assert min(cut_at_once) == 0 and max(cut_at_once) > 0.95


@pytest.mark.parametrize("chunk_prompts", [True, False])
def test_with_a_pass_for_each_slot_cached_decoding_equals_teacher_forcing(chunk_prompts):
    model, chunker = built(**ATTENTION, chunk_prompts=chunk_prompts)
    prompts = [list(range(30, 30 + n)) for n in (1, 9, 4, 9, 47)]
    answers = ChunkWriter(model, chunker, Options(stop=(), max_new_tokens=40, sample_batch=4), 1, 4).write(prompts)
    assert max(len(chunk) for chunks in answers for chunk in chunks) > 2
    for prompt, chunks in zip(prompts, answers):
        lengths, logits = teacher_forced(model, chunker, prompt, chunks[:-1])
        assert (lengths.argmax(-1) + 1).tolist() == [len(chunk) for chunk in chunks[:-1]]
        assert [tuple(x.argmax(-1).tolist()) for x in logits] == chunks[:-1]


def test_no_slot_sees_its_own_token_or_a_later_one():
    model, chunker = built(**ATTENTION)
    _, (first, same) = teacher_forced(model, chunker, [30, 31, 32], [(1, 2, 3, 4), (5, 6)])
    _, (other, changed) = teacher_forced(model, chunker, [30, 31, 32], [(1, 9, 9, 9), (5, 6)])
    assert [torch.allclose(a, b, atol=1e-5) for a, b in zip(first, other)] == [True, True, False, False]
    assert not torch.allclose(same[0], changed[0], atol=1e-5)


def test_examples_that_share_a_tree_have_the_loss_that_they_have_alone():
    model, chunker = built(**ATTENTION, chunk_prompts=False)
    rows = [
        Example.of([*range(30, 30 + shared), *range(60 + n, 80)], first_target=12)
        for n, shared in enumerate((3, 11, 11))
    ]

    def cut_and_revealed(tokens):
        return Chunk(tokens, n_kept=max(1, len(tokens) - 1), n_known=len(tokens) // 2)

    examples = [chunker.example(row, cut_and_revealed) for row in rows]
    alone = sum(model(Batch([example], [0], CPU), chunker) for example in examples)
    torch.testing.assert_close(model(Batch(examples, range(3), CPU), chunker), alone)


def test_a_new_copy_head_goes_on_with_an_earlier_passage():
    torch.manual_seed(0)
    states, tokens = rms_norm(torch.randn(2, 1, 12, 64))
    states[0, -1] = states[0, 3]
    _, by_state = Copy(4)(states, tokens, torch.zeros(1, 4, 64))
    assert (by_state[0] @ tokens[0].T).argmax(-1).tolist() == [4, 5, 6, 7]
    states[0, -1] = 0
    _, by_token = Copy(4)(states, tokens, tokens[:, [8, 1, 5, 0]])
    assert (by_token[0] @ tokens[0].T).argmax(-1).tolist() == [9, 2, 6, 1]


def test_at_confidence_1_a_step_is_one_token_even_if_the_model_is_certain():
    model, chunker = built()
    model.backbone.base.lm_head.weight.data *= 1e4
    (chunks,) = ChunkWriter(model, chunker, Options(stop=(), max_new_tokens=12), confidence=1).write([[30, 31]])
    assert list(map(len, chunks)) == [1] * 12


def test_the_defaults_keep_two_right_answers_from_mixing(flags, tmp_path):
    answers = ["the first answer", "the other ending"]
    data = jsonl(tmp_path / "two.jsonl", [{"prompt": "a", "completion": answer} for answer in answers * 4])
    flags |= dict(data=data, eval_data=data, max_steps=250, lr=5e-3, fresh_weights=True, chunking="fixed")
    run("seminat_fsdp", **flags, chunk_size_limit=6)
    (final,) = log(flags["out"], "final_eval")
    assert final["nll_bound_in_order"] < 0.7 * final["nll_bound"]
    assert json.loads((flags["out"] / "seminat_config.json").read_text())["format"] == 2

    def right(**more):
        printed = run("seminat_fsdp", model=flags["out"], prompt=["a"] * 40, temperature=1, **more).splitlines()
        assert set(answers) <= set(printed) or more
        return sum(line in answers for line in printed)

    assert right() > 30 and right(passes=1) > 30 and right(confidence=0) < 20


def test_the_sentences_have_many_right_answers_and_a_checker_that_can_fail():
    sets = toy_tasks.sentences(Random(0))
    prompts = [{row["prompt"] for row in sets[name]} for name in ("train", "dev", "eval")]
    assert sum(map(len, prompts)) == len(set.union(*prompts))
    assert all(toy_tasks.is_valid(row["prompt"], row["completion"]) for row in sets["eval"])
    assert len({row["completion"] for row in sets["eval"]}) > 450
    good = "Today Anna found the old drum at home."
    assert toy_tasks.is_valid("Anna, drum", good) and not toy_tasks.is_valid("Hugo, drum", good)
    for wrong in (good[:-1] + "!", good + " ", good.replace("found", "fixnd"), good.replace("at", "in the")):
        assert not toy_tasks.is_valid("Anna, drum", wrong)
