"""The run's log, in JSON lines and with --use-wandb on a dashboard too. Only the first rank keeps one."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common.console import say
from common.credentials import redacted
from common.flags import RunFlags
from common.stored_run import LOG, Record
from onepan import files
from onepan.errors import UserError, first_line, require

SAMPLES, EVAL_SAMPLES, ROWS = "samples.jsonl", "eval_samples.jsonl", "step_rows.jsonl"


class Dashboard:
    def __init__(self, cfg: RunFlags, settings: dict[str, Any], run_id: str, resumed: bool) -> None:
        require(find_spec("wandb"), "--use-wandb needs wandb: pip install wandb")
        import wandb

        out = Path(cfg.out)
        self._run: Any = None
        names: dict[str, Any] = {
            "project": cfg.wandb_project,
            "entity": cfg.wandb_entity,
            "name": cfg.wandb_run_name or out.name,
            "reinit": "finish_previous",  # that of a run which has failed in this process
            "settings": wandb.Settings(x_disable_meta=True),  # which has the command line, with any credentials
        }
        try:
            self._run = wandb.init(**names, mode=cfg.wandb_mode, id=run_id, resume="allow", dir=out, config=settings)
        except Exception as error:  # its own errors, and those of the network and of its service process
            require(resumed, f"--use-wandb: {first_line(error)} (--wandb-mode offline needs no account)")
            self._give_up(error)
        # wandb's own counter cannot go back after a resume.
        self._send(lambda run: run.define_metric("*", step_metric="step"))

    def _give_up(self, error: Exception) -> None:
        self._run = None
        say(f"warning: wandb has failed ({first_line(error)}); training goes on, and {LOG} has every metric")

    def _send(self, send: Callable[[Any], Any]) -> None:
        try:
            if self._run:
                send(self._run)
        except Exception as error:  # no dashboard is worth a run
            self._give_up(error)

    def metrics(self, section: str, step: int, metrics: dict[str, Any]) -> None:
        numbers = {f"{section}/{name}": value for name, value in metrics.items() if isinstance(value, int | float)}
        self._send(lambda run: run.log({"step": step, **numbers}))

    def table(self, name: str, step: int, records: Sequence[dict[str, Any]]) -> None:
        import wandb

        columns = list(records[0])
        rows = [[redacted(str(record.get(column))) for column in columns] for record in records]
        self._send(lambda run: run.log({"step": step, name: wandb.Table(columns=columns, data=rows)}))

    def close(self) -> None:
        self._send(lambda run: run.finish())


def _parsed(line: bytes, path: Path) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise UserError(f"{path} has a line that is not JSON") from None


def lines_of(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the complete lines of a log, one at a time. A kill can leave half a line at the end."""
    if path.exists():
        with path.open("rb") as stream:
            yield from (_parsed(line, path) for line in stream if line.endswith(b"\n") and line.strip())


def read(path: Path) -> list[dict[str, Any]]:
    return list(lines_of(path))


def plain(value: Any) -> Any:
    """Convert to JSON values: numpy's and torch's become Python's, and a number that is not finite becomes None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: dict[str, Any]) -> str:
    return redacted(json.dumps(plain(record))) + "\n"


def _cut_after(path: Path, step: int) -> None:
    """Drop the lines after `step`. They are read one at a time, since a long run's samples outgrow the memory."""
    with path.open("r+b") as stream:
        size = 0
        for line in stream if step else ():
            if not line.endswith(b"\n") or (line.strip() and _parsed(line, path)["step"] > step):
                break
            size += len(line)
        stream.truncate(size)


class RunLog:
    def __init__(self, cfg: RunFlags, record: Record, resumed: bool) -> None:
        self.out, self._has_named_sources = Path(cfg.out), False
        self._dashboard = Dashboard(cfg, record["settings"], record["id"], resumed) if cfg.use_wandb else None

    def rewind(self, step: int, is_last: bool) -> None:
        """Forget what came after the checkpoint at `step`, because it is about to happen again.

        If the run is being extended, its final evaluation stays as an ordinary one.
        """
        is_evaluated_again = is_last or not step
        for name, last in ((ROWS, step), (SAMPLES, step), (EVAL_SAMPLES, step - is_evaluated_again)):
            if (self.out / name).exists():
                _cut_after(self.out / name, last)
        if (self.out / LOG).exists():
            kept = [record for record in read(self.out / LOG) if step and record["step"] <= step]
            evaluated = {record["step"] for record in kept if record.get("event") == "eval"}
            evaluated |= {step} if is_last else set()
            kept = [r for r in kept if r.get("event") != "final_eval" or r["step"] not in evaluated]
            kept = [{**r, "event": "eval"} if r.get("event") == "final_eval" else r for r in kept]
            files.write_text(self.out / LOG, "".join(map(_line, kept)))

    def _append(self, name: str, records: Sequence[dict[str, Any]]) -> None:
        with (self.out / name).open("a", encoding="utf-8") as stream:
            stream.writelines(map(_line, records))

    def write(self, event: str, step: int, metrics: dict[str, Any]) -> None:
        self._append(LOG, [{"event": event, "step": step, **metrics}])
        if self._dashboard:
            self._dashboard.metrics("train" if event == "train" else "eval", step, plain(metrics))

    def evaluation(self, event: str, step: int, metrics: Mapping[str, float]) -> None:
        self.write(event, step, dict(metrics))
        numbers = {name: value for name, value in plain(dict(metrics)).items() if isinstance(value, int | float)}
        shown = [f"{name} {x:.4f}" if isinstance(x, float) else f"{name} {x:,}" for name, x in numbers.items()]
        say(f"{event} at step {step}: {', '.join(shown)}")

    def rows(self, step: int, places: Iterable[str], sources: Mapping[str, str]) -> None:
        """Record where an update's rows stand. A start's first line also says which files the names then meant."""
        numbers: dict[str, list[int]] = {}
        for place in places:
            file_and_unit, _, number = place.rpartition(" ")
            numbers.setdefault(file_and_unit, []).append(int(number))
        origin = {} if self._has_named_sources else {"cwd": str(Path.cwd()), "sources": dict(sources)}
        self._append(ROWS, [{"step": step, "rows": numbers, **origin}])
        self._has_named_sources = True

    def samples(self, step: int, records: Sequence[dict[str, Any]], held_out: bool = False) -> None:
        name = EVAL_SAMPLES if held_out else SAMPLES
        self._append(name, [{"step": step, **record} for record in records])
        if self._dashboard and records:
            self._dashboard.table(name.removesuffix(".jsonl"), step, records)

    def close(self) -> None:
        if self._dashboard:
            self._dashboard.close()
