import dataclasses
import importlib
import io
import re

import pytest
from harness import ROOT
from torch.distributed.run import get_args_parser

from common import cli
from common.messages import UserError, printable, say
from recipes.cpt_packed import Config

PROGRAMS = [
    f"{p.parent.name}.{p.stem}" for d in ("recipes", "data_tools") for p in sorted((ROOT / d).glob("[a-z]*.py"))
]
BASE = ["--model", "m", "--data", "d", "--out", "o"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_torchrun_passes_every_flag_on_and_help_works(program, capsys):
    module, torchrun = importlib.import_module(program), get_args_parser()
    configs = [c for c in vars(module).values() if dataclasses.is_dataclass(c) and c.__module__ == program]
    aliases = getattr(module, "ALIASES", {})
    for name in [field.name for config in configs for field in dataclasses.fields(config)] + list(aliases):
        for spelling in (f"--{name}", cli.flag(name)):
            assert torchrun.parse_args(["script.py", spelling, "1"]).training_script_args == [spelling, "1"]
    if hasattr(module, "Config"):
        assert set(aliases.values()) <= {field.name for field in dataclasses.fields(module.Config)}
        with pytest.raises(SystemExit, match="0"):
            cli.parse(module.Config, ["--help"], aliases)
        assert "options" in capsys.readouterr().out


def test_spellings_and_switches():
    cfg = cli.parse(Config, [*BASE, "--max_steps=3", "--use_wandb", "False", "--compile", "--plain-blocks=true"])
    assert (cfg.max_steps, cfg.use_wandb, cfg.compile, cfg.plain_blocks) == (3, False, True, True)
    with pytest.raises(UserError, match="--compile takes no value"):
        cli.parse(Config, [*BASE, "--compile", "maybe"])


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"


def test_an_ascii_terminal_is_no_obstacle(monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    say("café")
    assert stream.buffer.getvalue() == b"caf\\xe9\n"


def test_recipes_stand_alone():
    for folder, banned in (("recipes", "recipes"), ("common", "recipes|data_tools")):
        for path in (ROOT / folder).glob("*.py"):
            assert not re.search(rf"^\s*(from|import) ({banned})\b|sys\.path", path.read_text(), re.MULTILINE), path
