"""The tutorial's own commands, in order, with a tiny model and rows like those that it shows."""

import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers.runs import ROOT, column, run

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)\n```", PAGE, re.DOTALL)


def write_data():
    for name, row in re.findall(r"`(\w+\.jsonl)` has.*\n\n```json\n(.*)", PAGE):
        x, y = map(int, re.search(r"(\d+) \+ (\d+)", row).groups())
        sums = [(a, b) for a in range(10, 20) for b in range(50, 58)]
        rows = [row.replace(f"{x} + {y}", f"{a} + {b}").replace(f'{x + y}"', f'{a + b}"') for a, b in sums]
        Path(name).write_text("\n".join(rows))


def wait_until_it_listens(server, port):
    while server.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    pytest.fail("the server has ended")


def served_answer(command, capsys):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, *words = shlex.split(command.replace("8000", str(port)))
    with subprocess.Popen([Path(sys.executable).with_name(program), *words]) as server:
        try:
            wait_until_it_listens(server, port)
            capsys.readouterr()
            exec(blocks("python")[0].replace("8000", str(port)), {})
            return capsys.readouterr().out
        finally:
            server.kill()


@pytest.mark.slow
def test_the_tutorial(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_data()
    *commands, serve = (block.replace("\\\n", " ").replace(MODEL, saved()) for block in blocks("bash"))
    printed = []
    for command in commands:
        _, script, *words = shlex.split(command)
        printed.append(run(script.removesuffix(".py").replace("/", "."), *words))
    dry_run, _, report, _, _, _, evaluation = printed

    assert "80 of 80 rows kept" in dry_run and "[[Answer: 60<|im_end|>]]" in dry_run
    sft, dpo = Path("runs/sft"), Path("runs/dpo")
    assert column(sft, "loss", "final_eval") < column(sft, "loss", "initial_eval")
    assert "best" in report and (sft / "best").resolve().name.startswith("checkpoint-")
    assert column(dpo, "accuracy", "initial_eval") == [0.5] and column(dpo, "accuracy", "final_eval") > [0.5]
    ids = torch.arange(20)[None]
    merged = AutoModelForCausalLM.from_pretrained("models/chat")
    torch.testing.assert_close(merged(ids).logits, AutoPeftModelForCausalLM.from_pretrained(dpo)(ids).logits)
    assert all(re.search(rf"\| {re.escape(name)} +\| chat +\| 80 ", evaluation) for name in (saved(), "models/chat"))
    tokenizer, question = AutoTokenizer.from_pretrained("models/chat"), [dict(role="user", content="What is 12 + 30?")]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = merged.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.shape[1] :]
    expected = tokenizer.decode(answer, skip_special_tokens=True)
    assert served_answer(serve, capsys).strip() == expected.strip() != ""
