"""Answer checking, and the tools built on it."""

import json
import subprocess
import sys

import pytest

from common.errors import UserError
from data_tools import evaluate
from data_tools.reading import answers
from data_tools.rewards import checking
from data_tools.rewards.functions import BUILT_IN
from helpers.runs import ROOT, jsonl, run


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"answer": "She has 2+2 = <<2+2=4>>4.\n#### 1,000"}, "1,000"),
        ({"answer": 0}, "0"),
        ({"answer": float("nan"), "target": 0.00001}, "0.00001"),
        ({"reward_model": {"ground_truth": "\\frac{1}{2}"}, "answer": "x"}, "\\frac{1}{2}"),
        ({"prompt": "a"}, None),
    ],
)
def test_references(row, expected):
    assert answers.reference(row) == expected


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("1,000", "1000", True),
        ("So she pays $1000.", "1,000", True),
        ("It is 3 + 4, so \\boxed{0.5}", "\\frac{1}{2}", True),
        ("<think>12</think><answer>13</answer>", "13", True),
        ("<think>12</think><answer>13</answer>", "12", False),
        ("2 + 2 = 4\n#### 72\n", "72", True),
        ("#### Step 1\nAdd them, and the answer is 9", "9", True),
        ("The answer is 71", "72", False),
        ("\\boxed{2\\sqrt{2}}", "\\sqrt{8}", True),
        ("\\boxed{2}", "2\\sqrt{2}", False),
        ("", "0", False),
        ("\\boxed{2}", "2xy+1", False),
        ("So \\boxed{1 + 2xy}", "2xy+1", True),
        ("It was \\boxed{Evelyn}.", "Evelyn", True),
        ("It is \\boxed{5}.\n\n#### Verification\nfine", "5", True),
        ("#### **18**", "18", True),
        ("<think>maybe it is 18 or", "18", False),
    ],
)
def test_maths(completion, answer, right):
    assert checking.is_right(completion, answer) == right


@pytest.mark.slow
def test_monstrous_answers_are_graded_and_do_not_hang():
    texts = "['9^9^9^9', r'\\boxed{9^{9^{9^9}}}', '1+' * 50000 + '1', '$' + '(' * 10**5, 'word ' * 20000 + 'is 5']"
    script = f"from data_tools.rewards.checking import is_right; print([is_right(text, '5') for text in {texts}])"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120, cwd=ROOT)
    assert printed == "[False, False, False, False, True]\n"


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
