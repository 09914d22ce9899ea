"""The manual: its links, files and flags exist, and its commands parse."""

import dataclasses
import importlib
import re
import shlex
import textwrap

from common import cli
from helpers.runs import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = MANUAL + [path for top in ("benchmarks", "launch", "examples") for path in sorted((ROOT / top).rglob("*.md"))]
OTHER_PROGRAMS = {  # the flags that the manual gives to torchrun, SLURM, accelerate and the servers
    *("nproc-per-node", "nnodes", "rdzv-backend", "rdzv-endpoint", "max-restarts", "standalone"),
    *("private", "model_args", "tasks", "apply_chat_template", "device"),  # the hub's CLI, and lm-eval
    *("nodes", "signal", "config-file", "num-processes"),
    *(
        "host",
        "port",
        "logprobs-mode",
        "enable-lora",
        "max-loras",
        "max-lora-rank",
        "max-model-len",
        "served-model-name",
    ),
}
USERS_FILES = {"mine.py", "FILE.py"}


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", page.read_text())]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), (page.name, link)
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
            page.name,
            link,
        )


def test_commands_parse():
    pattern = r"(?:torchrun|python) [^`\n|]*?\b(recipes|data_tools|benchmarks)[/.](\w+)(?:\.py)?([^`\n|]*)"
    commands = [found for page in PAGES for found in re.findall(pattern, page.read_text().replace("\\\n", " "))]
    assert len(commands) > 30
    for (folder, name, rest), before in zip(commands, [None, *commands]):
        module = importlib.import_module(f"{folder}.{name}")
        if rest.startswith(" --out ") and before[1] == name:  # it takes the other flags from that run
            rest = before[2] + rest
        if rest and "..." not in rest and hasattr(module, "Config"):
            cli.parse(module.Config, shlex.split(rest, comments=True), getattr(module, "ALIASES", None))


def every_flag():
    """Of the dataclasses in every command, with their other spellings."""
    names = {"help", "config", "kills"}  # the last is of tests/chaos.py
    for folder in ("recipes", "data_tools", "data_tools/puzzles", "data_tools/shared", "benchmarks"):
        for path in (ROOT / folder).glob("[a-z]*.py"):
            module = importlib.import_module(f"{folder}.{path.stem}".replace("/", "."))
            names |= set(getattr(module, "ALIASES", ()))
            for config in filter(dataclasses.is_dataclass, vars(module).values()):
                for field in dataclasses.fields(config):
                    names |= {field.name, f"no_{field.name}"} if "bool" in str(field.type) else {field.name}
    return {name.replace("_", "-") for name in names}


def test_flags_exist():
    known = every_flag() | OTHER_PROGRAMS
    missing = []
    for page in PAGES:
        added = re.findall(r"(?m)^\+    (\w+): ", page.read_text())  # by the cookbook's diffs
        for flag in re.findall(r"(?<![\w-])--([a-z][\w*-]*)", page.read_text()):
            pattern = flag.replace("_", "-").replace("*", ".+")
            if not any(re.fullmatch(pattern, name.replace("_", "-")) for name in [*known, *added]):
                missing.append((page.name, flag))
    assert missing == []


def test_files_and_folders_exist():
    """A file may be named by the end of its path."""
    tops = ("onepan", "common", "data_tools", "recipes", "launch", "benchmarks", "tests", "docs")
    paths = [f"/{path.relative_to(ROOT)}" for top in tops for path in (ROOT / top).rglob("*")]
    pattern = rf"(?<![\w/])(?:(?:{'|'.join(tops)})/[\w/.-]*\w|\w[\w/]*\.(?:py|sh|sbatch)\b)"
    named = {(page.name, name) for page in PAGES for name in re.findall(pattern, page.read_text())}
    assert len(named) > 100
    ours = [(page, name) for page, name in named if name not in USERS_FILES]
    assert [(page, name) for page, name in ours if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_every_page_can_be_reached_from_the_readme():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in MANUAL[1:]}


def test_the_readme_shows_the_real_loop():
    (loop,) = re.findall(r"(?s)```python\n(.*?)```", MANUAL[0].read_text())
    assert textwrap.indent(loop, "    ") in (ROOT / "recipes/sft.py").read_text()


def test_the_arguments_that_we_ascribe_to_trl_are_its_own():
    import trl

    tables = re.findall(r"\| in (any TRL config|`\w+`) .*\n.*\n((?:\|.*\n)+)", (ROOT / "docs/from-trl.md").read_text())
    assert len(tables) == 4
    for title, rows in tables:
        fields = {field.name for field in dataclasses.fields(getattr(trl, title.strip("`"), trl.SFTConfig))}
        named = {name for row in rows.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])}
        assert named - fields == set()
