"""What is printed when a program ends badly: a traceback for the user's own code, and one line for onepan's errors."""

import pytest

from helpers.cases import REWARDS
from helpers.ranks import Job
from helpers.runs import ROOT, words

pytestmark = pytest.mark.slow
LAST_LINE_OF_A_STEP = "        if run.eval_due():\n"


@pytest.fixture
def copy_that(flags_of, tmp_path):
    """Runs a copy of sft.py with one more line in its loop."""

    def run(line, size=1, around=None, **changes):
        code = (
            (ROOT / "recipes" / "sft.py")
            .read_text()
            .replace("import math\n", "import math\nimport sys\nfrom common import join\n")
        )
        (tmp_path / "mine.py").write_text(code.replace(LAST_LINE_OF_A_STEP, f"        {line}\n{LAST_LINE_OF_A_STEP}"))
        argv = words(**flags_of("sft", **changes), out=tmp_path / "out")
        job = Job.of(tmp_path / "mine.py", argv, tmp_path / "said", size, around=around)
        return job.finish(), job.printed

    return run


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("open('no such file')", "FileNotFoundError"),
        ("run.out.joinpath('no', 'folder').write_text('')", "FileNotFoundError"),
        ("raise RuntimeError('Connection reset by the judge')", "RuntimeError"),
        ("batch['typo']", "KeyError"),
    ],
)
def test_an_error_in_a_copy_keeps_its_traceback(copy_that, line, error):
    codes, printed = copy_that(line)
    assert codes == [1] and 'mine.py", line' in printed and line in printed and error in printed
    assert "onepan: error" not in printed


def test_an_error_on_one_rank_is_not_hidden_by_the_other(copy_that):
    codes, printed = copy_that("1 / (1 - join().rank)", size=2)
    assert codes == [1, 1] and printed.count("ZeroDivisionError") == 1 and "onepan: error" not in printed


@pytest.mark.parametrize("line", ["sys.exit('the judge is down')", "join().rank and sys.exit('the judge is down')"])
def test_sys_exit_prints_its_reason_once(copy_that, line):
    codes, printed = copy_that(line, size=2)
    assert codes == [1, 1] and printed.count("the judge is down") == 1 and "Traceback" not in printed


def test_sys_exit_keeps_its_code(copy_that):
    assert copy_that("sys.exit(7)", size=2)[0] == [7, 7]


def with_tracebacks(main):
    import os

    os.environ["ONEPAN_TRACEBACK"] = "1"
    return main


@pytest.mark.parametrize("switch", [None, with_tracebacks])
def test_the_switch_shows_where_onepans_own_error_arose_even_on_another_rank(copy_that, switch, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"nonsense": 1}\n{"text": "fine"}\n')  # the second rank reads line 1
    codes, printed = copy_that("pass", size=2, around=switch, data=tmp_path / "a.jsonl")
    assert codes == [2, 2] and printed.count("onepan: error: ") == 1
    assert ("Traceback" in printed) == ('shapes.py", line' in printed) == bool(switch)


def test_a_reward_that_raises_shows_its_own_line_once(flags_of, tmp_path):
    argv = words(**flags_of("grpo", reward=f"{REWARDS}:raises", eval_rows=7), out=tmp_path / "out")
    job = Job.of("grpo", argv, tmp_path / "said", size=2)
    assert job.finish() == [2, 2]
    assert job.printed.count('1 / (prompt != "Say 3:")') >= 1 and job.printed.count("Traceback") == 1
    assert "onepan: error: the reward" in job.printed
