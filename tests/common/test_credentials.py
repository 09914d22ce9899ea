"""No password or key reaches a file, wandb or a message."""

import json
import os
import subprocess
import sys

import pytest

from common import credentials
from helpers.runs import ROOT, run, run_until, words
from onepan.errors import UserError

KEY, PASSWORD = "key-0123456789", "p%40ssword77"
OWN_FLAGS = '    judge_api_key: str = ""\n    judge_url: str = ""\n    answer_key: str = "answer"\n'
SECRETS = dict(judge_api_key=KEY, judge_url=f"https://me:{PASSWORD}@judge.example/v1")


@pytest.fixture
def mine(tmp_path):
    code = (ROOT / "recipes" / "sft.py").read_text().replace('    """A copy\'s own flags go here."""\n', OWN_FLAGS)
    (tmp_path / "mine.py").write_text(code + '# as in "postgres://me:in-the-source@db"\n')
    return tmp_path / "mine.py"


def leaks(out, printed=""):
    contents = {str(path): path.read_bytes() for path in out.rglob("*") if path.is_file()} | {"": printed.encode()}
    secrets = (KEY, PASSWORD, "in-the-source")
    return [(name, secret) for name, content in contents.items() for secret in secrets if secret.encode() in content]


@pytest.mark.parametrize(
    ("flag", "value", "shown"),
    [
        ("sampler_url", "http://me:pw@host:8000", "http://***@host:8000"),
        ("data", "https://token-as-user@host/a.jsonl", "https://***@host/a.jsonl"),
        ("data", "https://host/a?x=1&X-Amz-Signature=0a1b2c3d4e", "https://host/a?x=1&X-Amz-Signature=***"),
        ("headers", '{"Authorization": "Bearer abcdefgh123"}', '{"Authorization": "Bearer ***"}'),
        ("hf_token", "x", "***"),
        ("eos_token", "<|im_end|>", "<|im_end|>"),
        ("system_prompt", "The password is on the key ring.", "The password is on the key ring."),
    ],
)
def test_what_counts_as_a_credential(flag, value, shown):
    assert credentials.hidden([value], flag) == [shown]


@pytest.mark.slow
def test_no_file_has_one_nor_does_wandb_or_a_traceback(mine, flags_of, tmp_path):
    flags = flags_of("sft", **SECRETS, use_wandb=True, wandb_mode="offline", out=tmp_path / "run")
    mine.write_text(mine.read_text().replace("    run.finish()\n", "    run.finish()\n    raise KeyError(cfg)\n"))
    ended = subprocess.run([sys.executable, mine, *words(**flags)], capture_output=True, text=True, env=os.environ)
    assert "KeyError: Config(" in ended.stderr and list(flags["out"].rglob("*.wandb"))
    assert leaks(flags["out"], ended.stdout + ended.stderr) == []


def test_a_resume_asks_for_them_again_and_takes_new_ones(mine, flags_of, tmp_path):
    flags = flags_of("sft", out=tmp_path / "run")
    run_until(1, mine, **flags | SECRETS)
    with pytest.raises(UserError, match="--judge-api-key held a credential"):
        run(mine, **flags)
    with pytest.raises(UserError, match="does not store the credential in --judge-api-key"):
        run(mine, config=flags["out"] / "train_config.json", out=tmp_path / "other")
    with pytest.raises(UserError, match=r"--judge-url was https://\*\*\*@judge.example/v1, now https://\*\*\*@other"):
        run(mine, **flags | SECRETS | dict(judge_url=f"https://me:{PASSWORD}@other"))
    assert "checkpoint-1" in run(mine, **flags | SECRETS | dict(judge_api_key="rotated"))


def test_an_older_record_loses_its_credentials_at_a_resume(mine, flags_of, tmp_path):
    flags = flags_of("sft", out=tmp_path / "run")
    run_until(1, mine, **flags | SECRETS)
    record = json.loads((flags["out"] / "train_config.json").read_text())
    record["settings"] |= SECRETS
    (flags["out"] / "train_config.json").write_text(json.dumps(record))
    assert leaks(flags["out"], run(mine, **flags)) == []
