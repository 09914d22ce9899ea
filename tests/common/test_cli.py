import dataclasses
import importlib
import io
import re
from itertools import chain

import pytest
from torch.distributed.run import get_args_parser

from common import Flags, cli, flag, help
from common.console import printable, say
from common.flags import flag_fields, spelled
from data_tools import report
from helpers.runs import ROOT
from onepan.errors import UserError
from recipes import grpo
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
        for spelling in (f"--{name}", spelled(name)):
            assert torchrun.parse_args(["script.py", spelling, "1"]).training_script_args == [spelling, "1"]
    if hasattr(module, "Config"):
        assert set(aliases.values()) <= {field.name for field in dataclasses.fields(module.Config)}
        with pytest.raises(SystemExit, match="0"):
            cli.parse(module.Config, ["--help"], aliases)
        printed = capsys.readouterr().out
        assert all(f"  {spelled(f.name)}" in printed or f.name.upper() in printed for f in flag_fields(module.Config))
    for config in filter(lambda config: config.__name__ in ("Config", "Make", "Cells"), configs):
        documented = {name for one in config.__mro__ for name in help.texts_of(one)}
        assert [field.name for field in flag_fields(config) if field.name not in documented] == []


def test_help_opens_with_the_required_flags_and_the_recipes_own(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.parse(grpo.Config, ["--lr", "1", "-h"])
    sections = re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out)
    flags = {title: re.findall(r"(?m)^  (--[\w-]+)", text) for title, text in sections}
    required, own, *shared = flags.values()
    assert required == ["--model", "--out", "--data"] and own[:2] == ["--group-size", "--ratio"]
    assert "--lr" in flags["Batch size, length and learning rate"] and max(map(len, shared)) < 20
    assert sorted(chain(*flags.values())) == sorted(spelled(field.name) for field in flag_fields(grpo.Config))
    assert re.search(r"--lr FLOAT[^(]*\(default:\s+1e-06\)", dict(sections)["Batch size, length and learning rate"])


def test_spellings_and_switches():
    cfg = cli.parse(Config, [*BASE, "--max_steps=3", "--use_wandb", "False", "--compile", "--plain-blocks=true"])
    assert (cfg.max_steps, cfg.use_wandb, cfg.compile, cfg.plain_blocks) == (3, False, True, True)
    with pytest.raises(UserError, match="--compile takes no value"):
        cli.parse(Config, [*BASE, "--compile", "maybe"])


def test_only_a_switch_is_negated_and_a_positional_may_follow_one():
    with pytest.raises(SystemExit, match="2"):
        cli.parse(report.Config, ["run", "--no-plot"])
    with pytest.raises(UserError, match="--compile takes no value"):
        cli.parse(Config, [*BASE, "--compile", ""])
    for switch, is_on in [(["--samples"], True), (["--no-samples"], False), (["--samples", "off"], False)]:
        cfg = cli.parse(report.Config, [*switch, "run"])
        assert (cfg.runs, cfg.samples) == (["run"], is_on)


@pytest.mark.parametrize("value", [[], ["1"], ["yes"]])
def test_overwrite_inherits_nothing_however_it_is_spelled(alone, value):
    with pytest.raises(SystemExit, match="2"):
        cli.parse(Config, ["--out", str(alone("cpt_packed")), "--overwrite", *value])


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"


def test_an_ascii_terminal_is_no_obstacle(monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    say("café")
    assert stream.buffer.getvalue() == b"caf\\xe9\n"


def test_a_flag_keeps_its_rule_under_another_default():
    @dataclasses.dataclass(kw_only=True)
    class Mine(Flags):
        micro_tokens: int = 8
        share: float = flag(0.5, above=0, at_most=1, may_change=True)

    assert Mine.rules()["micro_tokens"].may_change and Mine.rules()["share"].may_change
    for name, value, message in [
        ("micro_tokens", 0, "--micro-tokens must be at least 1, not 0"),
        ("share", 0, "--share must be above 0 and at most 1, not 0"),
        ("lr", float("nan"), "--lr must be at least 0, not nan"),
    ]:
        with pytest.raises(UserError, match=message):
            Mine(model="m", data=["d"], out="o", **{name: value})


@pytest.mark.parametrize("words", [["--no-x"], ["--x", "False"], ["--x=false"]])
def test_a_switch_that_may_be_left_open(words):
    config = dataclasses.make_dataclass("Config", [("x", bool | None, None)], namespace={"__module__": __name__})
    assert cli.parse(config, words).x is False and cli.parse(config, []).x is None
