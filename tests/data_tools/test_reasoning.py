"""A thought is never graded as the answer, whatever its markers and whoever opened it."""

import io
import json
import shutil

import pytest

from common import Source
from data_tools.chat import reasoning
from data_tools.rewards.checking import is_exact, is_parsable, is_right
from helpers import tiny
from helpers.cases import reworded
from helpers.chats import INPUTS
from helpers.episodes import finish
from helpers.runs import column, jsonl, run, samples
from onepan.sampling.options import Sample

# What opens a thought, and what stands between it and the answer.
MARKERS = {
    "think": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    "seed": ("<seed:think>", "</seed:think>"),
    "muse": ("to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
}
SPECIAL = ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<filename>"]
SPECIAL += ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
every_channel = pytest.mark.parametrize(("opener", "closer"), MARKERS.values(), ids=MARKERS)


def tokenizer_that_opens(opener=""):
    tokenizer = tiny.tokenizer(template=tiny.CHATML.replace("assistant\n", "assistant\n" + opener))
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    return tokenizer


@every_channel
@pytest.mark.parametrize("thought", ["18", "So \\boxed{18}", "Answer: 18", "<answer>18</answer>"])
def test_only_what_follows_a_reasoning_is_graded(opener, closer, thought):
    for check in (is_right, is_exact):
        assert not check(opener + thought, "18")
        assert not check(opener + thought + closer, "18")
        assert not check(opener + "Hm" + closer + opener + thought, "18")
        assert not check(opener + thought + closer + "20", "18")
        assert check(opener + thought + closer + "20", "20")
    assert not is_parsable(opener + thought)


@pytest.mark.parametrize(
    "rest", ["", "<|start|>assistant", "<|start|>assistant<|channel|>commentary to=f<|message|>18"]
)
def test_gpt_oss_has_no_answer_without_a_final_message(rest):
    assert not is_right("<|channel|>analysis<|message|>18<|end|>" + rest, "18")


@every_channel
def test_which_prompts_leave_a_reasoning_open(opener, closer):
    tokenizer = tokenizer_that_opens()
    turn = "<|im_end|>\n<|im_start|>assistant\n"

    def opens(text):
        return bool(reasoning.opening(tokenizer, tokenizer.encode("<|im_start|>user\n" + text)))

    assert opens(f"Q{turn}{opener}\n")
    assert opens(f"Q{turn}{opener}Let me see, since this is a long start")
    assert not opens(f"Q{turn}{opener}{closer}")
    assert not opens(f"Start with\n{opener}{turn}")
    assert not opens(f"Start with {opener} and go on.\nAssistant:")


def test_a_sample_keeps_special_tokens_but_not_its_end():
    tokenizer = tokenizer_that_opens()
    ids = tokenizer.encode("<filename>a.py<|im_end|>")
    assert Sample(ids, [], finished=True).text(tokenizer) == "<filename>a.py"
    assert Sample(ids[:-1], [], finished=False).text(tokenizer) == "<filename>a.py"


def test_a_sample_keeps_its_first_space(tmp_path):
    shutil.unpack_archive(INPUTS / "leading-space.zip", tmp_path)
    case, tokenizer = json.loads((tmp_path / "case.json").read_text()), Source(str(tmp_path)).tokenizer
    prompt, whole = (tokenizer.encode(text) for text in (case["prompt"], case["prompt"] + case["completion"]))
    assert Sample(whole[len(prompt) :], [], finished=False).text(tokenizer) == case["completion"] == " Lima."


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Flags for a model whose template ends in `opened`, and that says the `texts` in turn."""

    def make(opened, texts):
        tokenizer = tokenizer_that_opens(opened)
        model = tiny.save(tmp_path / "model", tok=tokenizer, vocab_size=len(tokenizer))
        said = [tokenizer.encode(text) for text in texts]

        def work(engine, jobs, *_):
            chosen = [said[n % len(said)] for n in range(len(jobs))]
            return [finish(job, [Sample(list(ids), [0.0] * len(ids), False)]) for job, ids in zip(jobs, chosen)]

        monkeypatch.setattr("common.sampling.sampler.work_on_ranks", work)
        rows = [{"question": question, "answer": ["eighteen", "18"]} for question in "ab"]
        return dict(model=model, data=jsonl(tmp_path / "rows.jsonl", rows))

    return make


@every_channel
@pytest.mark.parametrize("in_prompt", [False, True])
def test_no_recipe_or_tool_rewards_an_unfinished_reasoning(scripted, tmp_path, opener, closer, in_prompt):
    start = "" if in_prompt else opener
    texts = [f"{start}It could be 18", f"{start}Hm{closer}18"]
    flags = scripted(opener if in_prompt else "", texts)

    run("data_tools.evaluate", **flags, template="chat", out=tmp_path / "graded.jsonl")
    records = [json.loads(line) for line in (tmp_path / "graded.jsonl").read_text().splitlines()]
    assert [(record["completion"], record["right"]) for record in records] == [(texts[0], False), (texts[1], True)]

    assert "1 of 2 right" in run("data_tools.select_prompts", **flags, k=2, out=tmp_path / "chosen.jsonl")

    flags |= dict(eval_data=reworded(flags["data"]), max_steps=1, global_batch=1)
    run("grpo", **flags, reward="math", group_size=2, out=tmp_path / "grpo")
    assert [sample["reward"] for sample in samples(tmp_path / "grpo")][:2] == [0, 1]

    run("one_shot_em", **flags, out=tmp_path / "em")
    assert column(tmp_path / "em", "accuracy", "final_eval") == [0.5]


def test_a_reward_of_ones_own_gets_special_tokens_and_the_cells_as_they_are(scripted, tmp_path):
    source = "def f(completions, answer): return [len(a) * (c == '<filename>x') for c, a in zip(completions, answer)]"
    (tmp_path / "own.py").write_text(source)
    flags = scripted("", ["<filename>x", "x"]) | dict(max_steps=1, global_batch=1, group_size=2)
    run("grpo", **flags, reward=f"{tmp_path}/own.py:f", out=tmp_path / "grpo")
    assert [sample["reward"] for sample in samples(tmp_path / "grpo")] == [2, 0]


@every_channel
def test_a_thinking_budget_closes_the_reasoning_in_its_own_channel(scripted, opener, closer):
    model = scripted(opener, ["Hm"])["model"]
    printed = run("data_tools.generate", model=model, prompt="Q", thinking_budget=2)
    assert printed.strip() == f"Hm{reasoning.unclosed(opener).closer}Hm"


def test_a_chat_keeps_only_the_final_message_of_gpt_oss(scripted, monkeypatch):
    opener, closer = MARKERS["gpt-oss"]
    model = scripted("", [f"{opener}Hm{closer}Hello"])["model"]
    tokenizer = tokenizer_that_opens()
    refusal = "{% for m in messages if '<|channel|>' in m.content %}{{ raise_exception('markers') }}{% endfor %}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    tokenizer.save_pretrained(model)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAgain\n"))
    assert run("data_tools.generate", model=model).count("Hello") == 2
