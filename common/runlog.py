"""The run's record: JSON lines, the plot and wandb. Only the first rank keeps one."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import files
from common.flags import Flags
from common.messages import UserError, first_line

LOG, SAMPLES = "train_log.jsonl", "samples.jsonl"


def read(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a log. A kill can leave half a line at the end."""
    try:
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError:
        raise UserError(f"{path} has a line that is not JSON") from None


def _line(record: dict[str, Any]) -> str:
    """JSON has no NaN, so a figure that is not finite is null."""
    clean = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps(clean) + "\n"


class RunLog:
    def __init__(self, cfg: Flags, settings: dict[str, Any], run_id: str) -> None:
        self.out = Path(cfg.out)
        self.wandb = None
        if cfg.use_wandb:
            import wandb

            try:
                self.wandb = wandb.init(
                    project=cfg.wandb_project,
                    entity=cfg.wandb_entity,
                    name=cfg.wandb_run_name or self.out.name,
                    mode=cfg.wandb_mode,
                    id=run_id,
                    resume="allow",
                    dir=self.out,
                    config=settings,
                )
            except wandb.Error as error:
                raise UserError(f"--use-wandb: {first_line(error)} (--wandb-mode offline needs no account)") from None
            self.wandb.define_metric("*", step_metric="step")  # wandb's own counter cannot go back after a resume

    def rewind(self, step: int) -> None:
        """Forget what came after the checkpoint at `step`, because it is about to happen again."""
        for path in (self.out / LOG, self.out / SAMPLES):
            if path.exists():
                kept = [record for record in read(path) if step and record["step"] <= step]
                evaluated = {record["step"] for record in kept if record.get("event") == "eval"}
                kept = [r for r in kept if r.get("event") != "final_eval" or r["step"] not in evaluated]
                kept = [{**r, "event": "eval"} if r.get("event") == "final_eval" else r for r in kept]
                files.write_text(path, "".join(map(_line, kept)))

    def _append(self, name: str, records: Sequence[dict[str, Any]]) -> None:
        with (self.out / name).open("a", encoding="utf-8") as stream:
            stream.writelines(map(_line, records))

    def write(self, event: str, step: int, figures: dict[str, Any]) -> None:
        self._append(LOG, [{"event": event, "step": step, **figures}])
        if self.wandb:
            section = "train" if event == "train" else "eval"
            numbers = {f"{section}/{k}": v for k, v in figures.items() if isinstance(v, int | float)}
            self.wandb.log({"step": step, **numbers})

    def samples(self, step: int, records: Sequence[dict[str, Any]]) -> None:
        self._append(SAMPLES, [{"step": step, **record} for record in records])
        if self.wandb and records:
            import wandb

            names = list(records[0])
            table = wandb.Table(columns=names, data=[[str(record.get(name)) for name in names] for record in records])
            self.wandb.log({"step": step, "samples": table})

    def plot(self) -> None:
        from matplotlib.figure import Figure

        curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
        for record in read(self.out / LOG):
            for name, value in record.items():
                if isinstance(value, int | float) and name not in ("step", "tokens", "elapsed_sec"):
                    split = "train" if record["event"] == "train" else "held out"
                    curves.setdefault(name, {}).setdefault(split, []).append((record["step"], value))
        rows = max(1, math.ceil(len(curves) / 3))
        figure = Figure(figsize=(12, 2.8 * rows))
        figure.subplots_adjust(left=0.06, right=0.98, top=1 - 0.15 / rows, bottom=0.2 / rows, hspace=0.5, wspace=0.25)
        for place, (name, splits) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, 3, place, xlabel="step")
            axes.set_title(name, parse_math=False)
            for split, points in splits.items():
                style = "C0-" if split == "train" else "C1o-"
                axes.plot(*zip(*points), style, label=split, linewidth=1, markersize=3)
            axes.legend(loc="best", fontsize="small")
        figure.savefig(self.out / "curves.png", dpi=80)

    def close(self) -> None:
        if self.wandb:
            self.wandb.finish()
