"""What a run saw at a step: the rows of its update, and its samples. All of it is shown as plain text."""

import itertools
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import numpy as np

from common.console import printable, say
from common.run import log
from common.stored_run import CONFIG, LOG, checkpoints, read
from data_tools.rows import rows
from onepan.errors import UserError, require


def _as_text(value: Any, most: int) -> str:
    """Write a row or a cell for reading, with a line for each column and for each message."""
    if isinstance(value, dict) and {"role", "content"} == value.keys():
        return f"{value['role']}: {_as_text(value['content'], most)}"
    if isinstance(value, dict):
        cells = {name: _as_text(cell, most) for name, cell in value.items() if cell is not None}
        return "\n".join(f"{name}: " + cell.replace("\n", "\n    ") for name, cell in cells.items())
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "".join(f"\n{_as_text(item, most)}" for item in value)
    text = f"({len(value):,} bytes)" if isinstance(value, bytes) else str(value)
    if 0 < most < len(text) - 30:  # about the length of the remark
        return f"{text[: most // 2]} [... {len(text) - most:,} characters ...] {text[len(text) - (most + 1) // 2 :]}"
    return text


def _blocks(run: Path, shard: str, numbers: Sequence[int]) -> dict[int, Any]:
    """Decode blocks of packed data with the run's tokenizer. Before its first checkpoint, give their ids."""
    from tokenizers import Tokenizer

    blocks = np.load(shard, mmap_mode="r")
    for folder in (run, *(path for _, path in checkpoints(run))):
        if (folder / "tokenizer.json").is_file():
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            return {n: tokenizer.decode(blocks[n].tolist(), skip_special_tokens=False) for n in numbers}
    return {n: blocks[n].tolist() for n in numbers}


def _contents(run: Path, file_and_unit: str, numbers: Sequence[int]) -> dict[int, Any]:
    """Read the rows with these numbers, such as 3 and 17 of "chats.jsonl, line"."""
    file, _, unit = file_and_unit.rpartition(", ")
    if unit == "block":
        return _blocks(run, file, numbers)
    from data_tools.chat.shapes import columns_with

    settings, found = read(run / CONFIG)["settings"], {}
    columns = columns_with(settings.get("prompt_column"), settings.get("completion_column"))
    wanted = {f"{unit} {number}": number for number in numbers}
    for row in rows.read_one(Path(file) if Path(file).is_file() else file, columns, download=True):
        if (number := wanted.get(row.where.rpartition(", ")[2])) is not None:
            found[number] = row.original
        if len(found) == len(wanted):
            break
    return found


def _is_unchanged(spec: str, digest: str) -> bool:
    with suppress(UserError, OSError):
        return rows.signature(spec) == digest
    return False


def show_update(run: Path, step: int, most: int) -> None:
    """Print the update's rows. They are read from --data again, if that is still what the run read."""
    require((run / log.ROWS).is_file(), f"{run} has no {log.ROWS}: it is older, or its recipe gives Run no data")
    update: dict[str, Any] = {}
    for line in itertools.takewhile(lambda line: line["step"] <= step, log.lines_of(run / log.ROWS)):
        update |= line  # "cwd" and "sources" stay from the latest start
    require(update.get("step") == step, f"{run} has recorded no rows for step {step}")
    logged = next((one for one in log.lines_of(run / LOG) if (one["event"], one["step"]) == ("train", step)), {})
    metrics = {name: logged[name] for name in ("loss", "grad_norm", "reward") if name in logged}
    listed = "".join(f", {name} {math.nan if value is None else value:.4f}" for name, value in metrics.items())
    say(f"step {step}: {sum(map(len, update['rows'].values())):,} rows{listed}")
    run = run.resolve()
    with chdir(update["cwd"] if Path(update["cwd"]).is_dir() else "."):  # where the run's relative paths start
        changed = [spec for spec, digest in update["sources"].items() if not _is_unchanged(spec, digest)]
        if changed:
            say(f"{', '.join(changed)} has changed or moved since. This is where the rows stood then:")
        for file_and_unit, numbers in update["rows"].items():
            contents = {} if changed else _contents(run, file_and_unit, numbers)
            for number in sorted(numbers):
                text = f"\n{_as_text(contents[number], most).lstrip()}\n" if number in contents else ""
                say(f"== {file_and_unit} {number}{text}")


def _groups(samples: Sequence[dict[str, Any]], size: int) -> Iterator[list[dict[str, Any]]]:
    """Split a step's samples into the groups that were compared. Without a `size`, a prompt's samples are a group."""
    by_prompt = itertools.groupby(enumerate(samples), lambda pair: pair[0] // size if size else pair[1]["prompt"])
    return ([sample for _, sample in pairs] for _, pairs in by_prompt)


def _ranked(group: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort the samples that have a reward, the best first. If none has one, keep them all."""
    scored = [sample for sample in group if sample.get("reward") is not None]
    return sorted(scored, key=lambda sample: -sample["reward"]) or list(group)


def _spread(ranked: Sequence[dict[str, Any]]) -> float:
    return ranked[0]["reward"] - ranked[-1]["reward"] if ranked[0].get("reward") is not None else -math.inf


def _heading(title: str, sample: dict[str, Any]) -> str:
    rewards = {name: value for name, value in sample.items() if name.partition("/")[0] == "reward"}
    parts = [f"{name} {'none' if value is None else format(value, '.4g')}" for name, value in rewards.items()]
    return "\n".join([title + " (cut off)" * bool(sample.get("cut_off")), *parts])


def _side_by_side(columns: dict[str, str]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headers = [Column(Text(printable(title)), ratio=1, overflow="fold") for title in columns]
    table = Table(*headers, box=box.ASCII, expand=True)
    table.add_row(*(Text(printable(text)) for text in columns.values()))  # a Text is never read as markup
    console = Console(width=shutil.get_terminal_size((120, 24)).columns, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return captured.get()


def show_samples(run: Path, step: int | None, most: int) -> None:
    """Print the group whose rewards differ most, at `step`, or else at the first and the last step with samples."""
    require((run / log.SAMPLES).is_file(), f"{run} has no {log.SAMPLES}: its recipe logs no samples")
    chosen: list[list[dict[str, Any]]] = []
    for at, lines in itertools.groupby(log.lines_of(run / log.SAMPLES), lambda sample: sample["step"]):
        if step is None:
            chosen[1:] = [list(lines)]
        elif at <= step:  # a rollout may serve several steps
            chosen = [list(lines)]
    require(chosen, f"{run} has no samples yet")
    reached = max([chosen[-1][0]["step"], *(line["step"] for line in log.lines_of(run / LOG))])
    require((step or 0) <= reached, f"{run} has not reached step {step}")
    size = read(run / CONFIG)["settings"].get("group_size", 0)
    for samples in chosen:
        group = max(map(_ranked, _groups(samples, size)), key=_spread)
        titles = ("best", "worst") if _spread(group) > 0 else ("first", "last")
        tie = ", and no group's rewards differ" * (_spread(group) == 0)
        say(f"== step {group[0]['step']}: {len(group)} samples of {group[0].get('row', 'one prompt')}{tie}")
        say(_as_text({name: group[0].get(name) for name in ("prompt", "answer")}, most))
        ends = zip(titles, (group[0], group[-1]))
        texts = {_heading(title, one): _as_text(one.get("messages") or one["completion"], most) for title, one in ends}
        say(_side_by_side({heading: text.lstrip("\n") for heading, text in texts.items()}))
