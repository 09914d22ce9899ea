"""The answers that a row accepts, and the tools that grade with them."""

import datetime
import json
from decimal import Decimal

import pytest

from data_tools import evaluate
from data_tools.rewards import checking
from data_tools.rewards.functions import BUILT_IN
from data_tools.rows.row import row_of
from data_tools.sets import answers
from helpers.runs import jsonl, run
from onepan.errors import UserError


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"answer": "She has 2+2 = <<2+2=4>>4.\n#### 1,000"}, ["1,000"]),
        ({"answer": 0}, ["0"]),
        ({"answer": float("nan"), "target": 0.00001}, ["0.00001"]),
        ({"reward_model": {"ground_truth": "\\frac{1}{2}"}, "answer": "x"}, ["\\frac{1}{2}"]),
        ({"answer": ["4", "four"], "solution": "5"}, ["4", "four"]),
        ({"answer": [], "solution": "5"}, ["5"]),
        ({"answer": 50.0}, ["50", "50.0"]),
        ({"answer": Decimal("5.00")}, ["5", "5.00"]),
        ({"answer": "5.0"}, ["5", "5.0"]),
        ({"answer": "3.10"}, ["3.10"]),
        ({"answer": datetime.datetime(2024, 3, 5)}, ["2024-03-05"]),
        ({"answer": False}, ["False", "false"]),
        ({"answer": "a*"}, ["a*"]),
        ({"answer": "12,5"}, ["12,5"]),
        ({"prompt": "a"}, []),
        ("a line of text", []),
    ],
)
def test_references(row, expected):
    assert answers.accepted(row_of("here", row)) == expected


def test_only_the_column_of_the_answer_counts_as_used():
    row = row_of("here", {"ground_truth": {"text": "3"}, "answer": "4", "solution": "5"})
    answers.accepted(row)
    assert row.remarks() == {"with an unused column 'ground_truth'", "with an unused column 'solution'"}


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [("12,5", "12.5", "125"), ("12,5", "12,5", "5"), ("1.234,50", "1234.5", "1.234"), ("1,500", "1.5", "1500")],
)
def test_a_decimal_comma_in_a_semicolon_csv_matches_and_is_named(cell, right, wrong):
    row = row_of("here", {"answer": cell}, "semicolon csv")
    accepted = answers.accepted(row)
    for check in (checking.is_right, checking.is_exact):
        assert any(check(right, answer) for answer in accepted)
        assert not any(check(wrong, answer) for answer in accepted)
    assert "decimal comma" in "".join(row.remarks())


def test_parsable_and_format():
    assert checking.is_parsable("I get 5.") and not checking.is_parsable("I do not know")
    good = "<think></think><answer>1</answer>"
    assert [BUILT_IN["format"](text, None) for text in (good, good + good, good[7:], good + "!")] == [True] + [
        False
    ] * 3


def test_the_summary():
    records = [dict(right=right, parsable=True, cut_off=not right) for right in (True, False, False, False)]
    found = evaluate.summary(records, 2)
    assert [found[name] for name in ("avg@2", "pass@2", "parsable", "cut off")] == [0.25, 0.5, 1, 0.75]
    assert evaluate.wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)


@pytest.fixture(scope="module")
def quiz(saved, tmp_path_factory):
    """A model that knows a, is torn on b, and is wrong on c."""
    folder = tmp_path_factory.mktemp("quiz")
    taught = jsonl(folder / "taught.jsonl", [{"question": q, "answer": a} for q, a in ("a1", "b2", "b3", "c4")])
    run("sft", model=saved(sharp=1.0), data=taught, out=folder / "model", max_steps=80, lr=1e-2)
    asked = jsonl(folder / "asked.jsonl", [{"question": q, "answer": a} for q, a in ("a1", "b2", "c5")])
    return dict(model=folder / "model", data=asked, max_new_tokens=3, k=16, temperature=0.7)


def test_selection_keeps_the_prompt_whose_marks_vary(quiz, tmp_path):
    run("data_tools.select_prompts", **quiz, out=tmp_path / "one.jsonl")
    chosen = json.loads((tmp_path / "one.jsonl").read_text())
    assert chosen["question"] == "b" and chosen["variance"] == chosen["accuracy"] * (1 - chosen["accuracy"]) > 0
    with pytest.raises(UserError, match="already exists"):
        run("data_tools.select_prompts", **quiz, out=tmp_path / "one.jsonl")


@pytest.mark.parametrize("check", ["math", "exact"])
def test_evaluation_accepts_any_answer_of_a_list(quiz, tmp_path, check):
    rows = [{"question": "a", "answer": answer, "solution": "1"} for answer in (["one", "1"], ["2", "two"], 1.0)]
    flags = quiz | dict(data=jsonl(tmp_path / "rows.jsonl", rows), k=1, temperature=0, template="chat")
    run("data_tools.evaluate", **flags, check=check, out=tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["right"] for line in lines] == [True, False, True]


def test_evaluation_of_two_models_is_the_same_on_two_ranks(ranks, quiz, saved):
    flags = quiz | dict(model=[quiz["model"], saved()])
    printed = run("data_tools.evaluate", **flags)
    assert ranks.run("data_tools.evaluate", **flags) == printed
    header, _, *lines = ([cell.strip() for cell in line.split("|")] for line in printed.splitlines() if line[0] == "|")
    table = [dict(zip(header, line)) for line in lines]
    assert [line["template"] for line in table] == ["chat", "none"] * 2
    assert (
        table[0]["pass@16"] == "0.6667" and 0.35 < float(table[0]["avg@16"]) < 0.65 and table[0]["cut off"] == "0.0000"
    )
