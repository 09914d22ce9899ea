"""What is evaluated on was not trained on, and no row is trained as something else than it says."""

import json
import random
import re
from functools import partial

import pytest

from data_tools import ChatData, ChatFlags, Encoder, PromptData, PromptFlags, PuzzleData
from data_tools.chat import targets
from helpers import tiny
from helpers.chats import INPUTS, messages
from helpers.episodes import DROPS_THOUGHTS
from helpers.runs import column, jsonl, run
from onepan.errors import UserError
from recipes import dpo, reward_model

ROWS = [{"prompt": f"Q{n}.", "completion": f"A{n}"} for n in range(100)]


def shared_prompts(count=60):
    """Nine pairs for each prompt, from three good and three bad answers that differ by chance alone."""
    shuffle = random.Random(0)
    for n in range(count):
        words = ["".join(shuffle.choices("bdfgklmstvz", k=6)) for _ in range(6)]
        for chosen in words[:3]:
            yield from ({"prompt": f"Q{n}.", "completion": chosen, "chosen": chosen, "rejected": x} for x in words[3:])


@pytest.fixture
def load(saved, tmp_path):
    """The texts to train and to evaluate on."""

    def load(data, encode=None, eval_data=(), reader=ChatData, model=None, **flags):
        files = [
            jsonl(tmp_path / f"{n}.jsonl", x) if isinstance(x, list) else x for n, x in enumerate([data, *eval_data])
        ]
        sources = dict(data=[str(files[0])], eval_data=list(map(str, files[1:])), out=str(tmp_path / "run"))
        cfg = (ChatFlags if reader is ChatData else PromptFlags)(model=model or saved(), **sources, **flags)
        encoder = Encoder.of(cfg)
        if reader is PromptData:
            found = PromptData(cfg, encoder)
            return [[problem.prompt for problem in some] for some in (found.train, found.held_out)]
        found = ChatData(cfg, encoder, encode and partial(encode, encoder=encoder))
        return [list(map(encoder.show, some)) for some in (map(found.__getitem__, range(len(found))), found.held_out)]

    return load


def numbers(texts):
    return [int(re.search(r"Q(\d+)", text)[1]) for text in texts]


@pytest.mark.parametrize("encode", [None, dpo.example_of, reward_model.example_of], ids=["sft", "dpo", "reward_model"])
def test_no_prompt_is_on_both_sides(load, encode):
    train, held = map(numbers, load(list(shared_prompts()), encode))
    assert len(set(held)) == 3 and not set(train) & set(held) and len(train) == 57 * 9


def test_no_copy_of_a_held_out_row_is_trained_on(load):
    train, held = map(numbers, load(ROWS * 3))
    assert len(held) == 5 and len(train) == 285 and not set(train) & set(held)
    assert load(ROWS[:39] * 3)[1] == []


def test_chats_that_open_alike_stay_together_and_a_common_opening_is_not_held_out(load):
    rows = [messages(f"Q{max(0, n // 2 - 30)}.", "A", f"And {n}?", "B") for n in range(200)]
    train, held = map(numbers, load(rows))
    assert len(held) == 10 and not set(train) & set(held) and 0 in train


def test_a_reward_model_learns_nothing_that_is_held_out_from_random_labels(saved, tmp_path):
    data = jsonl(tmp_path / "pairs.jsonl", list(shared_prompts(100)))
    flags = dict(model=saved(sharp=1.0), data=data, out=tmp_path / "out", global_batch=64, max_steps=250, lr=3e-3)
    run("reward_model", **flags)
    assert sum(column(tmp_path / "out", "accuracy")[-10:]) / 10 > 0.9
    assert 0.25 < column(tmp_path / "out", "accuracy", "final_eval")[0] < 0.75
    assert column(tmp_path / "out", "n", "final_eval") == [45]


@pytest.mark.parametrize("reader", [ChatData, PromptData])
def test_a_folder_trains_on_its_train_split_and_evaluates_on_its_test_split(load, reader, tmp_path):
    (folder := tmp_path / "set").mkdir()
    jsonl(folder / "train.jsonl", ROWS[:90]), jsonl(folder / "test.jsonl", ROWS[90:])
    (folder / "notes.txt").write_text("Q100. was left out")
    for eval_data in ((), [folder]):
        assert list(map(numbers, load(folder, None, eval_data, reader))) == [[*range(90)], [*range(90, 100)]]


@pytest.mark.parametrize("reader", [ChatData, PromptData])
def test_held_out_prompts_are_dropped_from_training_and_a_sample_of_them_is_evaluated(load, reader, capsys):
    others = [row | {"completion": "B"} for row in ROWS[50:]]
    train, held = map(numbers, load(ROWS, None, [others], reader, eval_rows=10))
    said = capsys.readouterr().out
    assert train == [*range(50)] and len(held) == 10 and min(held) >= 50 and max(held) > 75
    assert "50 rows of --data are dropped" in said and re.search(r"sample \(seed 0\) of 10, .* its 50 rows", said)
    assert numbers(load(ROWS, None, [others], reader, eval_rows=10, seed=5)[1]) == held
    with pytest.raises(UserError, match="none is left to train on"):
        load(ROWS, None, [ROWS], reader)


@pytest.mark.parametrize(("reader", "encode"), [(ChatData, None), (ChatData, dpo.example_of), (PromptData, None)])
def test_a_prompt_reaches_past_a_greeting_and_past_examples_and_ignores_white_space(load, reader, encode):
    def rows(count, end, answer):
        start = [{"role": "assistant", "content": "Hello!"}, *messages("1 + 1", "2")]
        asked = ([*start, *messages(f"Q{n}.{end}")] for n in range(count))
        return [{"prompt": prompt, "chosen": answer, "rejected": "No"} for prompt in asked]

    train, held = load(rows(20, "", "A"), encode, [rows(5, "\n", "B")], reader)
    assert numbers(map(str, train)) == [*range(5, 20)] and len(held) == 5


def test_rows_with_one_prompt_for_all_are_told_apart_by_their_answers(load):
    poems = [{"prompt": "A poem.", "completion": f"Q{n}"} for n in range(5)]
    assert list(map(numbers, load(poems, None, [poems[3:]]))) == [[0, 1, 2], [3, 4]]


def test_no_puzzle_of_the_evaluation_file_is_trained_on(tmp_path):
    grids = ["0" * n + "1234341221434321"[n:] for n in range(1, 9)]
    (tmp_path / "train.txt").write_text("\n".join(grids)), (tmp_path / "test.txt").write_text("\n".join(grids[3:]))
    data = PuzzleData([str(tmp_path)], [], 0, 2)
    assert [data[n].grid.count(0) for n in range(len(data))] == [1, 2, 3] and len(data.held_out) == 2


@pytest.mark.parametrize("reader", [ChatData, PromptData])
def test_a_stored_run_keeps_the_files_and_the_rows_that_it_began_with(load, reader, tmp_path):
    (folder := tmp_path / "set").mkdir(), (tmp_path / "run").mkdir(), (tmp_path / "run" / "DONE").touch()
    (tmp_path / "run" / "train_config.json").write_text(json.dumps({"format": 2, "fingerprints": {}, "settings": {}}))
    (
        jsonl(folder / "train.jsonl", [row | {"choices": "x"} for row in ROWS[:90]]),
        jsonl(folder / "test.jsonl", ROWS[90:]),
    )
    train, held = map(numbers, load(folder, None, [ROWS], reader, eval_rows=3))
    assert train == [*range(90, 100), *range(90)] and held == [0, 1, 2]


def test_evaluate_counts_a_prompt_that_is_too_long_as_wrong(saved, tmp_path):
    rows = [{"question": "a", "answer": "1"}, {"question": "~" * 10**5, "answer": "1"}]
    flags = dict(model=saved(), data=jsonl(tmp_path / "a.jsonl", rows), max_new_tokens=1, template="chat")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("data_tools.rewards.checking.is_right", lambda *_: True)
        header, _, line = run("data_tools.evaluate", **flags).splitlines()[-3:]
    row = {name.strip(): cell.strip() for name, cell in zip(header.split("|"), line.split("|"))}
    assert (row["questions"], row["too long"], row["accuracy"]) == ("2", "1", "0.5000")


@pytest.mark.parametrize("reader", [ChatData, PromptData])
@pytest.mark.parametrize("name", ["choices", "options", "passage", "body", "option_a", "B"])
def test_a_row_with_a_part_of_its_question_left_over_is_refused_until_the_columns_are_named(load, reader, name):
    rows = [{"question": "Which?", name: ["red", "blue"], "answer": "red"}]
    with pytest.raises(UserError, match=f"line 1: .*unused column '{name.lower()}'.*--prompt-column"):
        load(rows, reader=reader)
    assert "blue" not in load(rows, reader=reader, prompt_column="question")[0][0]
    assert "Which?\n\nred\nblue" in load(rows, reader=reader, prompt_column=f"question,{name}")[0][0]


def test_labelled_choices_are_joined_with_their_labels(load):
    rows = [{"question": "Which?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}]
    with pytest.raises(UserError, match="unused column 'choices'"):
        load(rows, completion_column="answerKey")
    assert "Which?\n\nA. x\nB. y" in load(rows, completion_column="answerKey", prompt_column="question,choices")[0][0]


def test_a_weight_between_0_and_1_is_refused_until_the_column_is_named(load):
    turns = messages("Q", "A", "R", "B")
    turns[1]["weight"] = 0.1
    with pytest.raises(UserError, match="weight must be 0 or 1"):
        load([{"messages": turns}])
    assert load([{"messages": turns}], prompt_column="messages")[0][0].count("[[") == 2


def test_a_false_label_is_the_business_of_a_recipe_that_reads_it(load, capsys):
    def both(row, encoder):
        return encoder.example(encoder.conversation(row)).with_values(is_good=row.value["label"])

    (only,), _ = load(INPUTS / "kto-false-labels.jsonl")
    assert "Santiago." in only and "1 of 2 rows kept; 1 dropped: labelled false\n" in capsys.readouterr().out
    assert len(load(INPUTS / "kto-false-labels.jsonl", both)[0]) == 2


def test_no_class_of_a_classification_set_is_dropped(load):
    rows = [{"instruction": f"Is {n} odd?", "output": ["No", "Yes"][n], "label": bool(n)} for n in range(2)]
    with pytest.raises(UserError, match="line 1: has a false label"):
        load(rows)
    assert len(load(rows, completion_column="output")[0]) == len(load(rows, completion_column="label")[0]) == 2
    with pytest.raises(UserError, match="line 1: has a false label"):
        load([{"prompt": "Is it?", "completion": "No.", "label": False}])
    assert len(load([{"question": "Is it?", "answer": "No.", "label": False}])[0]) == 1


@pytest.mark.parametrize("encode", [dpo.example_of, reward_model.example_of])
def test_a_pair_that_is_too_long_is_dropped_whole(load, encode, capsys):
    rows = [{"chosen": messages("Q1", "A", "R", "~" * n), "rejected": messages("Q1", "B")} for n in (1, 200)]
    assert len(load(rows, encode, max_length=100)[0]) == 1
    assert "1 dropped: longer than --max-length" in capsys.readouterr().out


def test_a_chat_whose_branches_outgrow_the_limit_is_refused(load, tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "MOST_TOKENS", 1000)
    model = tiny.save(tmp_path / "model", tok=tiny.tokenizer(template=DROPS_THOUGHTS), max_position_embeddings=4096)
    assert load([messages(*["Q", "<think>T</think>A"] * 3)], model=model)[0][0].count("---") == 2
    with pytest.raises(UserError, match="line 1: comes to over 1,000 tokens"):
        load([messages(*["Q", "<think>T</think>A"] * 30)], model=model)
