import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from helpers import tiny
from helpers.chats import messages
from helpers.runs import assert_same_gradients, column, gradients, jsonl, run, weights
from onepan.errors import UserError
from recipes.self_distill import hinted

CHATS = [messages("one", "a longer answer"), messages("x", "y", "two {answer}", "b {question}")]


@pytest.fixture
def flags(saved, tmp_path):
    data = jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    return dict(model=saved(), data=data, out=tmp_path / "out", max_steps=1, max_new_tokens=6, sample_temp=0)


@pytest.mark.parametrize("micro_tokens", [20, 999])
def test_loss_and_gradients_equal_the_reverse_kl_of_full_logits(flags, micro_tokens):
    run("self_distill", **flags, hint="{answer}! {question}", max_grad_norm=0, micro_tokens=micro_tokens)
    lm, tokenizer, kls = tiny.model(), tiny.tokenizer(), []
    for *history, question, answer in CHATS:
        shown = question | {"content": f"{answer['content']}! {question['content']}"}
        students, teachers = (
            tokenizer.apply_chat_template([*history, turn], add_generation_prompt=True, return_tensors="pt").input_ids
            for turn in (question, shown)
        )
        sample = lm.generate(students, do_sample=False, max_new_tokens=6, eos_token_id=[0, 3])[:, students.shape[1] :]
        ours, theirs = (lm(torch.cat([x, sample], 1)).logits[0, x.shape[1] - 1 : -1] for x in (students, teachers))
        kls.append(kl_divergence(Categorical(logits=ours), Categorical(logits=theirs.detach())))
    loss = torch.cat(kls).mean()
    loss.backward()
    assert column(flags["out"], "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_gradients(gradients(flags["out"]), lm)


@pytest.mark.parametrize("rate", [0, 0.25])
def test_the_teacher_follows_the_student(flags, rate):
    run("self_distill", **flags, teacher_rate=rate, lr=0.01)
    start, student = weights(flags["model"]), weights(flags["out"])
    expected = {name: (1 - rate) * start[name] + rate * student[name] for name in start}
    torch.testing.assert_close(weights(flags["out"] / "extras/teacher"), expected)
    assert not torch.equal(start["lm_head.weight"], student["lm_head.weight"])


def test_braces_in_a_row_or_the_hint_stay_text():
    assert hinted("{x} {question} {answer}", "{answer}", "{question}") == "{x} {answer} {question}"


def test_rows_that_cannot_be_shown_are_dropped_and_a_sample_is_cut_to_fit(flags, tmp_path):
    rows = [{"text": "no question"}, {"prompt": "a", "completion": "long " * 40}, {"prompt": "a", "completion": "b"}]
    flags |= dict(data=jsonl(tmp_path / "b.jsonl", rows), max_new_tokens=99, max_length=30, hint="{question}{answer}")
    printed = run("self_distill", **flags)
    assert "1 of 3 rows kept" in printed and "1 dropped: longer than --max-length" in printed
    assert column(flags["out"], "tokens") == [29 + 30]


def test_an_answer_of_weight_0_is_not_shown_and_a_templated_prompt_is_refused(flags, tmp_path):
    unwanted = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0}]
    data = jsonl(tmp_path / "b.jsonl", [{"messages": [*CHATS[0], *unwanted]}, {"messages": CHATS[1]}])
    assert "1 of 2 rows kept" in run("self_distill", **flags | dict(data=data))
    data = jsonl(tmp_path / "c.jsonl", [{"prompt": "<|im_start|>user\na<|im_end|>", "completion": "b"}])
    with pytest.raises(UserError, match=r"line 1.* has been through a chat template"):
        run("self_distill", **flags | dict(data=data, out=tmp_path / "other"))


def test_a_hint_without_the_answer_is_refused(flags):
    with pytest.raises(UserError, match="--hint needs"):
        run("self_distill", **flags, hint="{question}")
