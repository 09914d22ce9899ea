import itertools
import json
from collections import Counter

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import OPTConfig, OPTForCausalLM

from data_tools.chat.encoder import Encoder
from data_tools.rows.row import Row
from helpers import tiny
from helpers.cases import ENGINES, ROWS, reworded
from helpers.oracle import checked
from helpers.runs import assert_identical, assert_same_log, column, jsonl, run, run_until, weights
from onepan.errors import UserError
from onepan.sampling.options import Options
from recipes.drafter import NGRAMS, Config, Drafter, Lookup, Shortlist, Writer

CFG = Config(model="m", data=["d"], out="o")


@pytest.fixture
def flags(saved, pairs, tmp_path):
    shared = dict(data=pairs, eval_data=reworded(pairs, 3), out=tmp_path / "out")
    return shared | dict(model=saved(), max_steps=3, global_batch=6, max_new_tokens=12, draft_vocab=20)


def answers(program, **flags):
    return [json.loads(line) for line in run(program, **flags).splitlines()]


def test_hints_are_what_followed_the_latest_match():
    torch.manual_seed(0)
    ids, lookup = torch.randint(2, (200,)).tolist(), Lookup()
    for end in range(max(NGRAMS), len(ids)):
        lookup.read(ids, end)
        matches = [[ids[at] for at in range(n, end) if ids[at - n : at] == ids[end - n : end]] for n in NGRAMS]
        assert lookup.hints(ids, end) == [found[-1] if found else -1 for found in matches]


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "phi", "gpt2", "mixtral", "alibi"])
@torch.no_grad()
def test_greedy_output_equals_hugging_faces_whatever_is_drafted(family, monkeypatch):
    """Drafts are right for 0 to 4 tokens in turn, and the answer is longer than any sliding window."""
    lm, prompt = tiny.model(family), list(range(30, 39))
    whole = lm.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40, eos_token_id=None)[0].tolist()
    n_right = itertools.cycle(range(5))

    def draft(self, state, ids, count, *_):
        assert lm.get_output_embeddings()(state).argmax() == ids[-1]
        right = next(n_right)
        return [(token + (n == right)) % tiny.VOCAB for n, token in enumerate(whole[len(ids) : len(ids) + count])]

    monkeypatch.setattr(Writer, "draft", draft)
    writer = Writer(checked(lm), Drafter(tiny.VOCAB, 32), Options(stop=(), max_new_tokens=40), CFG)
    answer, passes = writer.write(prompt, (0,))
    assert prompt + answer.ids == whole and passes == 15 and not answer.finished
    stop = whole[len(prompt) + 12]
    writer.options = Options(stop=[stop], max_new_tokens=40)
    stopped, _ = writer.write(prompt, (0,))
    assert stopped.ids == answer.ids[: answer.ids.index(stop) + 1] and stopped.finished


@torch.no_grad()
def test_samples_have_the_models_distribution():
    """Four tokens are allowed, so that drafts are often right and often wrong. The second token is the drafted one."""
    lm, prompt, count = tiny.model(num_hidden_layers=1, sharp=1.0), [1, 2, 3, 0, 1], 600
    options = Options(stop=(), max_new_tokens=3, temperature=0.8, suppress=range(4, tiny.VOCAB))
    writer = Writer(checked(lm), Drafter(tiny.VOCAB, 32), options, CFG)
    written = [writer.write(prompt, (n,)) for n in range(count)]
    assert 0.1 < sum(passes == 2 for _, passes in written) / count < 0.9
    seen = Counter(tuple(answer.ids[1:]) for answer, _ in written)
    texts = torch.tensor([[*prompt, *answer] for answer in itertools.product(range(4), repeat=3)])
    logp = (lm(texts).logits[:, -4:-1, :4] / 0.8).log_softmax(-1).gather(2, texts[:, -3:, None]).sum((1, 2))
    expected = count * logp.exp().view(4, 16).sum(0)
    found = torch.tensor([seen[pair] for pair in itertools.product(range(4), repeat=2)])
    assert ((found - expected).square() / expected).sum() < 37.7  # chi-squared with 15 degrees of freedom, at 0.001


def test_a_trained_drafter_saves_passes_and_changes_no_answer(flags, saved):
    flags |= dict(max_steps=60, max_new_tokens=24, lr=1e-2, draft_vocab=400)
    run("drafter", **flags)
    torch.testing.assert_close(weights(flags["out"]), weights(saved()), rtol=0, atol=0)
    asked = dict(data=flags["data"], max_new_tokens=24)
    for sampling in ({}, dict(temperature=0.7, top_p=0.9, seed=3)):
        expected = answers("data_tools.generate", model=saved(), **asked, **sampling)
        found = answers("drafter", model=flags["out"], generate=True, **asked, **sampling)
        assert [x["completion"] for x in found] == [x["completion"] for x in expected]
        assert sum(x["tokens_per_pass"] for x in found) / len(found) > (1 if sampling else 2)
    run("drafter", **flags | dict(model=flags["out"], out=flags["out"].with_name("next"), max_steps=1))
    continued = column(flags["out"].with_name("next"), "loss", "initial_eval")
    assert continued == pytest.approx(column(flags["out"], "loss", "final_eval"))


@pytest.mark.parametrize("family", ["granite", "dropout"])
def test_the_loss_equals_drafting_from_each_position_in_turn(flags, saved, family):
    run("drafter", **flags | dict(model=saved(family), draft_vocab=400, draft_tokens=2, micro_tokens=60, lr=0.01))
    lm, drafter, encoder, kls = tiny.model(family), Drafter(tiny.VOCAB, 32), Encoder(tiny.tokenizer()), []
    drafter.load_state_dict(weights(flags["out"] / "extras"))
    shortlist = Shortlist(torch.arange(tiny.VOCAB), lm.lm_head.weight - lm.lm_head.weight.mean(0))
    for line in flags["eval_data"].read_text().splitlines():
        prompt = encoder.prompt(encoder.question(Row("", json.loads(line))))
        ids = lm.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, eos_token_id=[0, 3])
        out, ids = lm(ids, output_hidden_states=True), ids[0].tolist()
        for start in range(len(prompt), len(ids)):
            state = out.hidden_states[-1][:, start - 1]
            for at in range(start, min(start + 2, len(ids) - 1)):
                lookup = Lookup()
                lookup.read(ids, at + 1)
                hints = torch.tensor([lookup.hints(ids, at + 1)])
                state, logits = drafter(state, torch.tensor([ids[at]]), hints, shortlist)
                kls.append(kl_divergence(Categorical(logits=out.logits[:, at]), Categorical(logits=logits)))
    assert column(flags["out"], "loss", "final_eval") == pytest.approx([torch.cat(kls).mean().item()], rel=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_equal_one_process(ranks, flags, engine, tmp_path):
    flags |= dict(temperature=1, sample_batch=2)
    run("drafter", **flags)
    ranks.run("drafter", **flags | dict(out=tmp_path / "two"), engine=engine, micro_tokens=48)
    assert_same_log(tmp_path / "two", flags["out"], ("loss", "grad_norm", "accuracy"))
    torch.testing.assert_close(weights(tmp_path / "two"), weights(flags["out"]))


def test_a_resume_amid_the_sampled_steps_is_exact(flags, tmp_path):
    flags |= dict(temperature=1, sample_batch=3, max_steps=6)
    run("drafter", **flags | dict(out=tmp_path / "whole"))
    run_until(3, "drafter", **flags)
    with pytest.raises(UserError, match=r"own modules; .* --max-steps 3"):
        run("data_tools.export", flags["out"], out=tmp_path / "exported")
    assert "checkpoint-3" in run("drafter", **flags)
    assert_identical(tmp_path / "whole", flags["out"])
    torch.testing.assert_close(weights(tmp_path / "whole/extras"), weights(flags["out"] / "extras"), rtol=0, atol=0)


def test_an_adapter_as_the_model_in_bf16_with_nothing_held_out(flags, tmp_path):
    run("sft", model=flags["model"], data=flags["data"], out=tmp_path / "sft", lora_r=2, max_steps=2, lr=0.05)
    data = jsonl(tmp_path / "a.jsonl", ROWS[:2])
    run("drafter", **flags | dict(model=tmp_path / "sft", data=data, eval_data=None), dtype="bf16", eval_rows=0)
    assert max(column(flags["out"], "lr")) == CFG.lr
    asked = dict(model=flags["out"], data=data, max_new_tokens=12)
    found, expected = answers("drafter", generate=True, **asked), answers("data_tools.generate", **asked)
    assert [x["completion"] for x in found] == [x["completion"] for x in expected]


def test_a_dry_run_counts_the_model_as_frozen_and_advises_no_adapter(flags):
    printed = run("drafter", **flags, dry_run=True, gpu_memory=1e-6)
    assert "of which 0 are trained" in printed and "does not fit" in printed and "--lora-r" not in printed


def test_a_head_that_is_narrower_than_the_model(flags, tmp_path):
    sizes = dict(hidden_size=32, word_embed_proj_dim=16, ffn_dim=32, num_hidden_layers=1, num_attention_heads=2)
    OPTForCausalLM(OPTConfig(vocab_size=tiny.VOCAB, **sizes)).save_pretrained(tmp_path / "opt")
    tiny.tokenizer().save_pretrained(tmp_path / "opt")
    run("drafter", **flags | dict(model=tmp_path / "opt"))
    asked = dict(model=flags["out"], data=flags["data"], max_new_tokens=12)
    found, expected = answers("drafter", generate=True, **asked), answers("data_tools.generate", **asked)
    assert [x["completion"] for x in found] == [x["completion"] for x in expected]


def test_mistakes(flags, saved):
    mistakes = {
        "has no drafter": dict(generate=True),
        "has recurrent layers": dict(model=saved("hybrid")),
        "--generate has no": dict(generate=True, dry_run=True),
        "no --lora-r": dict(lora_r=2),
        "--out is needed": dict(out=None),
    }
    for message, change in mistakes.items():
        with pytest.raises(UserError, match=message):
            run("drafter", **flags | change)
