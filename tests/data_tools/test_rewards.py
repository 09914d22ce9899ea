"""Reward functions as people write them: with bugs, neighbours, slow judges and state."""

import json
import textwrap

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from data_tools import Rewards, generate
from data_tools.rewards import checking, user_code
from data_tools.sets.prompts import Problem
from helpers import tiny
from helpers.cases import REWARDS, reworded
from helpers.chats import messages
from helpers.runs import assert_identical, column, jsonl, log, run, samples
from onepan.errors import UserError
from onepan.sampling.options import Sample


@pytest.fixture
def flags(saved, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(user_code, "PAUSE", 0)
    return dict(model=saved(), data=pairs, out=tmp_path / "out", max_steps=1, group_size=4, max_new_tokens=6)


@pytest.fixture
def written(tmp_path):
    def write(code, *names, file="mine.py"):
        (tmp_path / file).write_text(textwrap.dedent(code))
        return [f"{tmp_path / file}:{name}" for name in names]

    return write


EXITS = """
import asyncio, sys

def plain(prompts, **kwargs):
    return [sys.exit() if prompt == "Say 3:" else 0 for prompt in prompts]

async def in_a_task(prompts, **kwargs):
    async def judge(prompt):
        return plain([prompt])[0]
    return await asyncio.gather(*map(judge, prompts))
"""


@pytest.mark.parametrize("name", ["plain", "in_a_task"])
def test_exit_is_an_error_that_names_the_reward_on_all_ranks(ranks, flags, written, name):
    with pytest.raises(UserError, match=rf"the reward .*mine.py:{name} called exit\(\)"):
        ranks.run("grpo", **flags, reward=written(EXITS, name), reward_retries=0)


def test_exit_on_import_is_an_error_too(flags, written):
    with pytest.raises(UserError, match=r"the file called exit\(0\)"):
        run("grpo", **flags, reward=written("raise SystemExit(0)", "f"))


def test_a_bug_comes_with_its_traceback_and_its_sample(flags):
    with pytest.raises(UserError, match="raised ZeroDivisionError") as error:
        run("grpo", **flags, reward=f"{REWARDS}:raises")
    (note,) = error.value.__notes__
    assert 'example_rewards.py", line' in note and "calling.py" not in note
    assert "pairs.jsonl" in note.splitlines()[-1] and '{"prompt": "Say 3:", "completion": ' in note


JUDGES = """
import asyncio, pathlib, time
OUTAGE = pathlib.Path(__file__).with_name("outage")
calls = []

def flaky(completion_ids, **kwargs):
    calls.append(1)
    if len(calls) % 3:
        raise ConnectionError("the judge is busy")
    return [ids[0] % 3 for ids in completion_ids]

def slow(completion_ids, trainer_state, **kwargs):
    while trainer_state.global_step == 2 and OUTAGE.exists():
        try:
            time.sleep(30)
        except Exception:
            pass
    return [ids[0] % 3 for ids in completion_ids]

async def slow_async(completion_ids, trainer_state, **kwargs):
    await asyncio.sleep(30 * (trainer_state.global_step == 2 and OUTAGE.exists()))
    return [ids[0] % 3 for ids in completion_ids]
"""


def test_a_judge_that_fails_now_and_then_is_tried_again(flags, written, tmp_path):
    printed = run("grpo", **flags, reward=written(JUDGES, "flaky"))
    assert printed.count("flaky again: the judge is busy") == 2 and column(flags["out"], "grad_norm")[0] > 0
    with pytest.raises(UserError, match="raised ConnectionError"):
        run("grpo", **flags | dict(out=tmp_path / "again"), reward=written(JUDGES, "flaky"), reward_retries=1)


@pytest.mark.parametrize("name", ["slow", "slow_async"])
def test_a_judge_that_hangs_ends_the_run_with_the_last_update_saved(flags, written, tmp_path, name):
    flags |= dict(
        reward=written(JUDGES, name), max_steps=4, save_steps=0, reward_timeout=0.5, reward_retries=1, lr=1e-3
    )
    run("grpo", **flags | dict(out=tmp_path / "straight"))
    (tmp_path / "outage").touch()
    with pytest.raises(UserError, match=r"longer than --reward-timeout, 0.5 s. Step 2 is saved"):
        run("grpo", **flags)
    (tmp_path / "outage").unlink()
    assert "checkpoint-2" in run("grpo", **flags)
    assert_identical(flags["out"], tmp_path / "straight")


def test_the_file_is_an_ordinary_module(flags, written, tmp_path):
    written("SCALE = 5", file="neighbour_of_rewards.py")
    code = """
    import pathlib, pickle
    from neighbour_of_rewards import SCALE
    with pathlib.Path(__file__).with_name("loads").open("a") as file:
        file.write("x")

    def first(prompts, **kwargs):
        return [SCALE] * len(prompts)

    def second(prompts, **kwargs):
        return [pickle.dumps(first).count(b"first")] * len(prompts)  # as a process pool needs
    """
    run("grpo", **flags, reward=written(code, "first", "second", file="random.py"), max_idle_rollouts=0)
    assert (tmp_path / "loads").read_text() == "x" and column(flags["out"], "reward") == [6]


def test_async_rewards_run_together_and_are_timed_apart(flags, written):
    code = """
    import asyncio
    both = asyncio.Barrier(2)

    async def first(prompts, **kwargs):
        await both.wait()
        await asyncio.sleep(0.2)
        return [1] * len(prompts)

    second = first
    """
    run(
        "grpo",
        **flags,
        reward=written(code, "first", "second"),
        reward_timeout=20,
        reward_retries=0,
        max_idle_rollouts=0,
    )
    (line,) = log(flags["out"])
    assert line["reward"] == 2 and line["reward_sec"] >= 0.2


def test_resampling_scores_only_the_new_samples(flags, written, tmp_path):
    code = """
    import pathlib
    def counted(prompts, completion_ids, **kwargs):
        with pathlib.Path(__file__).with_name("counts").open("a") as file:
            print(len(prompts), file=file)
        return [0 if prompt == "Say 3:" else n % 4 for n, prompt in enumerate(prompts)]
    """
    run("grpo", **flags, reward=written(code, "counted"), resample_tied=2)
    assert (tmp_path / "counts").read_text().split() == ["28", "4", "4"]


def test_the_samples_say_where_they_are_from_and_evaluation_has_its_own(flags, tmp_path):
    rows = [{"prompt": f"Say {n}:", "answer": str(n)} for n in range(3)]
    files = [jsonl(tmp_path / "a.jsonl", rows), jsonl(tmp_path / "b.jsonl", rows[:1])]
    run("grpo", **flags | dict(data=reworded(files[0])), eval_data=files, reward=f"{REWARDS}:varied", eval_samples=5)
    for record in samples(flags["out"]):
        assert record["row"].endswith(f"line {int(record['answer']) + 1}") and record["prompt"][4] == record["answer"]
        assert record["version"] == 0 and isinstance(record["cut_off"], bool)
    (line,) = log(flags["out"])
    assert line["kl"] is None and line["cut_off"] == np.mean([one["cut_off"] for one in samples(flags["out"])])

    (final,) = log(flags["out"], "final_eval")
    records = [record for record in samples(flags["out"], "eval_samples.jsonl") if record["step"] == 1]
    sampled = [record for record in records if not record["greedy"]]
    assert len(records) == 24 and len({record["completion"] for record in sampled}) > 8
    assert final["avg@5"] == pytest.approx(np.mean([record["reward"] for record in sampled]))
    assert final["b/avg@5"] == pytest.approx(np.mean([one["reward"] for one in sampled if "b.jsonl" in one["row"]]))
    assert final["reward"] == pytest.approx(np.mean([record["reward"] for record in records if record["greedy"]]))


@pytest.fixture
def judge(saved, pairs, tmp_path):
    run("reward_model", model=saved("qwen3"), data=pairs, out=tmp_path / "judge", max_steps=2, lr=1e-2)
    return tmp_path / "judge"


def test_a_reward_models_folder_scores_as_the_hf_class_does(flags, judge, saved, tmp_path):
    run("grpo", **flags, reward=judge, suppress_tokens=list(range(9)))
    tokenizer, model = AutoTokenizer.from_pretrained(judge), AutoModelForSequenceClassification.from_pretrained(judge)
    run("data_tools.generate", model=saved(), data=flags["data"], reward=judge, max_new_tokens=2, out=tmp_path / "g")
    for record in samples(flags["out"]) + samples(tmp_path, "g"):
        ids = tokenizer.apply_chat_template(messages(record["prompt"], record["completion"]), return_tensors="pt")
        assert record["reward/judge"] == pytest.approx(model(**ids).logits.item(), abs=1e-4), json.dumps(record)
    with pytest.raises(UserError, match="is no reward model"):
        run("grpo", **flags, reward=saved())


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_a_reward_model_is_sharded_with_the_policy(ranks, flags, judge, engine, tmp_path):
    run("grpo", **flags | dict(max_steps=2), reward=judge)
    ranks.run("grpo", **flags | dict(out=tmp_path / "two", max_steps=2), reward=judge, engine=engine)
    assert column(tmp_path / "two", "reward") == pytest.approx(column(flags["out"], "reward"), abs=1e-4)


def test_a_logged_metric_is_that_of_its_own_source_and_of_the_greedy_samples(flags, written, tmp_path):
    code = """
    def share(prompts, log_metric, **kwargs):
        log_metric("share_a", sum(prompt == "a" for prompt in prompts) / len(prompts))
        log_metric("count", len(prompts))
        return [0] * len(prompts)
    """
    files = [jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}]) for name in "ab"]
    run("grpo", **flags, eval_data=files, reward=written(code, "share"), eval_samples=3, max_idle_rollouts=0)
    (line,) = log(flags["out"], "final_eval")
    assert [line[name] for name in ("share_a", "a/share_a", "b/share_a", "count")] == [0.5, 1, 0, 1]


def test_a_resume_refuses_another_reward_model_of_the_same_name(flags, judge, saved, pairs, tmp_path):
    run("grpo", **flags, reward=judge)
    run("reward_model", model=saved(), data=pairs, out=tmp_path / "other" / "judge", max_steps=1)
    with pytest.raises(UserError, match="--reward"):
        run("grpo", **flags | dict(max_steps=2), reward=tmp_path / "other" / "judge")


def test_a_reward_that_returns_a_dict_is_refused(flags, written):
    code = "def f(completions): return dict(enumerate(completions))"
    with pytest.raises(UserError, match="must return a list with a number for each completion, not a dict"):
        run("grpo", **flags, reward=written(code, "f"))


def test_no_logged_name_replaces_one_of_ours(flags, written, saved, tmp_path):
    flags |= dict(model=saved("mixtral"), eval_data=reworded(flags["data"]), eval_samples=2, max_idle_rollouts=0)
    flags |= dict(tools="calculator", chat_template="chatml")
    code = """
        def f(completions, log_metric, log_extra):
            for name in %r:
                log_metric(name, -7)
            for name in %r:
                log_extra(name, [-7] * len(completions))
            return [0] * len(completions)
    """
    run("grpo", **flags, reward=["math", *written(code % ([], []), "f")])
    lines, record = log(flags["out"], None), samples(flags["out"])[0]
    names = sorted({name for line in lines for name in line})
    run(
        "grpo",
        **flags | dict(out=tmp_path / "b"),
        reward=["math", *written(code % (names, [*record]), "f", file="b.py")],
    )
    for ours, line in zip(lines, log(tmp_path / "b", None), strict=True):
        assert {name for name, value in line.items() if value != -7} == ours.keys()
        assert {name for name, value in line.items() if value == -7} == {f"metric/{name}" for name in names}
    assert samples(tmp_path / "b")[0] == record | {f"extra/{name}": -7 for name in record}


def scored(specs, texts, cfg=None):
    tokenizer = tiny.tokenizer()
    problems = [Problem(np.array([5]), "Q", {}, ["5"], "row 1")] * len(texts)
    drawn = [Sample(tokenizer.encode(text), [], False) for text in texts]
    return Rewards(specs, [], [], tokenizer, cfg=cfg)(problems, drawn)


def test_a_sample_whose_grading_times_out_is_counted_and_left_out(monkeypatch):
    monkeypatch.setattr(checking, "SECONDS", 2)
    found = scored(["math", "format"], ["\\boxed{5}", "\\boxed{6}", "\\boxed{9^{9^{9^9}}}"])
    assert found.total[:2].tolist() == [1, 0] and np.isnan(found.total[2])
    assert (found.metrics["reward"], found.metrics["grading_timeouts"]) == (0.5, 1)


def test_a_reward_model_is_given_no_cut_conversation(judge):
    found = scored([str(judge), "format"], ["Hi", "~" * 10**4], generate.Config(model="unused"))
    assert np.isnan(found.total).tolist() == [False, True] and found.metrics["too_long_to_score"] == 1
