"""Verdicts on the text of an answer."""

import json
import subprocess
import sys
import time

import pytest

from data_tools.rewards import checking
from data_tools.rewards.checking import is_exact, is_parsable, is_right
from helpers.runs import ROOT

GRADED = [
    json.loads(line)
    for path in sorted((ROOT / "tests" / "inputs").glob("grade-*.jsonl"))
    for line in path.read_text().splitlines()
]
FRAMES = [
    "Try 7.\n\nAnswer: %s",
    "Try 7.\n\n**Final Answer:** $%s$.",
    "Try 7. **Answer: %s**",
    "Try 7.\n### Answer\n\\[\n%s\n\\]",
    "Try 7.\nAnswer: %s\nConfidence: 97%%",
    "Try 7.\n#### %s",
    "Try 7, but the answer is %s.",
    "Try \\boxed{7}. No, it is $\\boxed{%s}$.",
]
# The row's answer, an equal one, and a wrong one.
ANSWERS = [
    (r"2\sqrt{5}", "√20", "2"),
    (r"\frac{14}{3}", r"\dfrac{14}3", r"\frac{3}{14}"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)", r"(\pi/2, 3)"),
    (r"p - q", "-q + p", "q - p"),
    (r"a-b", "-b+a", "b-a"),
    (r"6 - 5i", "-5i + 6", "6"),
    (r"x^3 + 3xy - 6", "3yx + x^3 - 6", "6"),
    ("12 + 10t", "10t + 12", "22"),
    (r"\cot x", r"\cot(x)", r"\tan x"),
    (r"90^\circ", "90 degrees", r"9^\circ"),
    (r"(2,\infty)", r"\left(2, \infty\right)", r"[2,\infty)"),
    (r"(3,4]", "(3, 4]", "[3,4]"),
    (r"(0,9) \cup (9,36)", r"(9,36) \cup (0,9)", "(0,36)"),
    (r"x \in [-2,7]", "[-2, 7]", "[-2, 8]"),
    (r"1 \pm \sqrt{19}", r"1 + \sqrt{19}, 1 - \sqrt{19}", r"1 + \sqrt{19}"),
    ("1,-2", "-2, 1", "1"),
    ("y = 2x + 3", "y = 3 + 2x", "y = 2x"),
    (r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}", r"\begin{pmatrix} -\frac{1}{3} \\ 2 \end{pmatrix}", "2"),
    (r"\$32,\!348", "32348", "348"),
    (r"10\%", "10", "100"),
    (r"\text{Evelyn}", "Evelyn", "Evenly"),
    (r"\text{(C)}", "C", "B"),
    ("B", "(B) 12", "(C) 12"),
    ("New York", r"\text{new york}", "York New"),
    ("ABC", r"\text{ABC}", "BCA"),
    ("listen", "Listen", "silent"),
    ("no", "No", "on"),
    ("xy", "yx", "xz"),
    ("1A2B", r"\text{1A2B}", "2A1B"),
    ("52_8", "52_{8}", "52_6"),
    ("110_2", "110", "110_3"),
    ("2:10", "02:10", "4:20"),
    (r"4:30 \text{ p.m.}", "4:30 PM", "4:30 AM"),
    ("5:12", r"\frac{5}{12}", "12:5"),
    ("2024-03-05", "2024-3-5", "2024-05-03"),
    ("March 5, 2024", r"\text{March 5, 2024}", "April 5, 2024"),
    ("2 hours 30 minutes", "2 Hours 30 Minutes", "3 hours 30 minutes"),
    (r"15\mbox{ cm}^2", "15 square centimeters", "15 m^2"),
    ("5 km", "5", "5 m"),
    (r"\frac{270}7\text{ degrees}", "270/7", "270"),
    ("3.2e8", r"3.2 \times 10^{8}", "3.2"),
    ("320000000", "3.2E+8", "3.2e7"),
    ("2000000", "2 million", "2 billion"),
    ("2 million", "2,000,000", "2"),
    ("2e-1", "2e - 1", "0.02"),
    ("(e-1)^2", "e^2-2e+1", "e^2-20"),
    ("1.6e-19", r"1.6\times10^{-19}\text{ C}", "1.6e-18"),
    (r"(30^\circ, 60^\circ)", "(30, 60)", "(60, 30)"),
    ("3.2e8", "320 million", "320"),
    ("0.0000004", "4e-7", "0.0000002"),
    ("5 km", "5 kilometres", "5000 m"),
    ("1e-9", "0.000000001", "2e-9"),
    ("6.6e-34", r"6.6 \cdot 10^{-34}", "0"),
    ("2^{-99}", r"\frac{1}{2^{99}}", "2^{-100}"),
    ("3.1415926", "3.14159260", "3.1415927"),
    (r"\frac{1}{3}", "0.333333", "0.33"),
]


@pytest.mark.parametrize("row", GRADED)
def test_graded_rows(row):
    assert is_right(row["completion"], row["answer"]) == row["right"]


@pytest.mark.parametrize(("answer", "equal", "wrong"), ANSWERS)
def test_each_kind_of_answer_in_each_frame(answer, equal, wrong):
    right = [frame % given for frame in FRAMES for given in (answer, equal)]
    assert [text for text in right if not is_right(text, answer)] == []
    assert [frame % wrong for frame in FRAMES if is_right(frame % wrong, answer)] == []


@pytest.mark.parametrize(
    ("completion", "answer", "wrong"),
    [
        ("1,000", "1000", "1"),
        ("So she pays $1000.", "1,000", "100"),
        ("It is 3 + 4, so \\boxed{0.5}", "\\frac{1}{2}", "7"),
        ("<think>12</think><answer>13</answer>", "13", "12"),
        ("2 + 2 = 4\n#### 72\n", "72", "4"),
        ("#### Step 1\nAdd them, and the answer is 9", "9", "1"),
        ("It is \\boxed{5}.\n\n#### Verification\nfine", "5", "6"),
        ("It is \\boxed{5}.\n\n#### Done", "5", "6"),
        ("#### **18**", "18", "1"),
        ("So \\boxed{1 + 2xy}", "2xy+1", "2"),
        ("Answer: First add 3 and 4.\nThat doubled gives $14$.", "14", "4"),
        ("Answer: 3\nNo, that misses one: \\boxed{4}", "4", "3"),
        ("Perhaps \\boxed{3}.\nFinal answer: 4", "4", "3"),
        ("It is \\boxed{3}.\nFinal answer: see above", "3", "4"),
        ("Answer: 18 eggs, from 3 hens", "18", "3"),
        ("Answer: She has 18 eggs.", "18", "8"),
        ("The final answer is $6$. I hope it is correct.", "6", "7"),
        ("The roots are \\boxed{1} and \\boxed{-2}.", "-2, 1", "1"),
        ("So the side is 2\\sqrt{5}.", "\\sqrt{20}", "2"),
        ("Light covers 3e8 metres.", "300000000", "3"),
        ("\\boxed{\\textbf{(B)}\\ 12}", "12", "C"),
        ("\\boxed{7}", "Add 3 and 4 to get $\\boxed{7}$.", "Add 7 and 1 to get $\\boxed{8}$."),
        ("He has 5", "She has 2 and 3. The answer is: 5", "She has 5 apples."),
        ("We get $\\boxed{18}$. The answer is correct.", "18", "8"),
        ("She sells 9 eggs.\nShe makes 9 * 2 = $<<9*2=18>>18 every day.\n#### 18", "18", "9"),
        ("Therefore, she makes 9 * 2 = $18 every day at the market.", "18", "9"),
        ("Therefore, Janet makes **$18** every day.", "18", "1"),
        ("3 and 4 are 7, so he has 14 in all.", "14", "7"),
        ("The answer is 18 because 9 * 2 is not 20.", "18", "20"),
        ("The answer is B, not A.", "B", "A"),
        ("The answer is **B**", "B", "A"),
        ("The best choice is (C) 12.", "C", "A"),
        ("I pick D.", "D", "I"),
        ("The answer is 5!", "120", "5"),
        ("The answer to the problem is $\\frac{1}{2}$.", "0.5", "2"),
        ("Since $x$ is not 3, the sum is $\\boxed{4}$. No other value works.", "4", "3"),
        ("It is $\\frac12$, or $\\boxed{0.5}$.", "1/2", "2"),
        ("So\n\\[\nx = 3 + 4 = 7\n\\]", "7", "4"),
        ("Final Answer: The final answer is $x = 1$ or $x = -2$. I hope it is correct.", "1, -2", "1"),
        ("Answer: cannot be determined", "cannot be determined", "0"),
        ("So she makes $18 per day.\n\nI hope this helps!", "18", "1"),
        ("9 * 2\n#### 18\n\nLet me know if you need help with 3 more!", "18", "3"),
        ("\\boxed{18}\n\nLet me know if anything could be clearer!", "18", "1"),
        ("The answer is \\boxed{18}.\n\nWait, let me check: 9*2=18. Yes, that's right.", "18", "9"),
        ("\\boxed{18}\n\nAlternatively, 9 * 2 = 18 gives the same result.", "18", "9"),
        ("**Answer:** Janet makes $18 per day.\n\nThis matches 9 eggs at $2.", "18", "2"),
        ("Answer: B\n\nOption A might be tempting, but it is wrong.", "B", "A"),
        ("Therefore, 18 students did not pass.", "18", "1"),
        ("Thus, the number of students who play neither sport is 18.", "18", "1"),
        ("B. Paris", "B", "A"),
        ("B. 12", "B", "A"),
        ("The answer is (B) Cannot be determined", "B", "C"),
        ("Answer: B) More than 50%", "B", "C"),
        ("So it is an 18-mile trip.", "18", "1"),
        ("答案是18。", "18", "8"),
        ("Answer: more than 5", "more than 5", "5"),
        ("Paris.", "Paris", "Pairs"),
        ("The town has $4.5 million.", "4500000", "4.5"),
        ("So we get $0^\\circ \\text{ and } 360^\\circ$ in all.", "0^\\circ \\text{ and } 360^\\circ", "0"),
        ("\\boxed{x = 5}", "5", "-5"),
    ],
)
def test_worked_solutions(completion, answer, wrong):
    assert is_right(completion, answer)
    assert not is_right(completion, wrong)


@pytest.mark.parametrize(
    "completion",
    [
        "It is 12 or 13.",
        "It is 13, or 12",
        "\\boxed{13} or \\boxed{12}",
        "\\boxed{11}\n\\boxed{13}\n\\boxed{12}",
        "\\boxed{12} or 13",
        "It is not \\boxed{12}.",
        "Maybe \\boxed{12}",
        "\\boxed{12}. No, that is wrong.",
        "\\boxed{12}. Final answer: 12 or perhaps 13",
        "Answer: 12\nOr maybe 13.",
        "Answer: 12, 13",
        "Answer: 11 13 12",
        "The answer is not 12.",
        "The answer is 12, but it could also be 13.",
        "The answer is 12. It might be 13.",
        "The answer is more than 12.",
        "The answer is between 12 and 13.",
        "The answer isn't 12",
        "Is it 12?",
        "I tried 11, 13 and 12.",
        "Answer: (B) 12 or 13",
        "Answer: (B), 12",
        "Answer: (B) C",
        "Answer: (B) and (C)",
        "Answer: B or C",
        "Answer: B/C",
        "The answer is B or maybe C.",
        "Answer: 12 thousand",
        "\\boxed{12} million",
        "The answer is either 11 or \\boxed{12}.",
        "A, C, D or \\boxed{B}",
        "\\boxed{12}, 13, 14",
        "The answer is 11. Or the answer is 12.",
        "The answer is B. C is also correct.",
        "\\boxed{12}. That is wrong.",
        "\\boxed{12} is wrong. The correct value is 20.",
        "I don't think the answer is 12.",
        "The answer is negative 12.",
        "B is incorrect.",
        "We can eliminate B.",
        "All except B.",
        "The answer is minus 12.",
        "The answer is 12 squared.",
        "The answer is 12. Correction: 20.",
    ],
)
def test_hedging_is_wrong(completion):
    assert [
        (check, answer) for check in (is_right, is_exact) for answer in ("12", "B") if check(completion, answer)
    ] == []


def test_a_long_reference_is_not_read_as_prose():
    polynomial = " + ".join(f"{n + 2} x^{{{n}}} y z" for n in range(30, 0, -1)) + " + 1"
    assert is_right(f"\\boxed{{{polynomial}}}", polynomial) and not is_right("\\boxed{1}", polynomial)
    assert not is_right("\\boxed{1}", "for all n with n > 1")


@pytest.mark.parametrize(
    "completion",
    ["", "Answer:", "\\boxed{}", "It is \\boxed{0", "I do not know", "The.", "It", "I am.", "ok", "Answer: The"],
)
def test_no_answer_is_wrong_and_not_parsable(completion):
    assert not is_right(completion, "0")
    assert not is_parsable(completion)


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("a*", "a*", True),
        ("a", "a*", False),
        ("a*", "a", False),
        ("**a***", "a*", True),
        ("2**3**4", "2**3**4", True),
        ("*Paris*", "Paris", True),
        ("Think.\nAnswer:  New  York", "New York", True),
        ("0.5", "1/2", False),
    ],
)
def test_exact(completion, answer, right):
    assert is_exact(completion, answer) == right


@pytest.mark.slow
def test_monstrous_answers_are_graded_and_do_not_hang():
    texts = "['9^9^9^9', r'\\boxed{9^{9^{9^9}}}', '1+' * 50000 + '1', '$' + '(' * 10**5, 'word ' * 20000 + 'is 5']"
    script = (
        f"from data_tools.rewards.checking import *; print([bool(grade(is_right, text, ['5'])) for text in {texts}])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120, cwd=ROOT)
    assert printed == "[False, False, False, False, True]\n"


def test_a_pause_is_a_time_out_and_is_not_remembered(monkeypatch):
    monkeypatch.setattr(checking, "SECONDS", 1)
    with monkeypatch.context() as paused:
        paused.setattr("math_verify.parser.extract_target_from_pred", lambda *_, **__: time.sleep(5))
        assert checking.grade(is_right, "So \\boxed{(q + 7)^2}", ["q^2 + 14q + 49"]) is None
    monkeypatch.undo()
    assert checking.grade(is_right, "So \\boxed{(q + 7)^2}", ["q^2 + 14q + 49"]) is True
