"""--use-wandb. Once a run has begun, a failure of wandb never ends it."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common.console import say
from common.credentials import redacted
from common.errors import first_line, require
from common.flags import RunFlags


class Dashboard:
    """`log` is the name of the file that has every metric anyway."""

    def __init__(self, cfg: RunFlags, settings: dict[str, Any], run_id: str, resumed: bool, log: str) -> None:
        require(find_spec("wandb"), "--use-wandb needs wandb: pip install wandb")
        import wandb

        out = Path(cfg.out)
        self._log = log
        self._run: Any = None
        names: dict[str, Any] = {
            "project": cfg.wandb_project,
            "entity": cfg.wandb_entity,
            "name": cfg.wandb_run_name or out.name,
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
        say(f"warning: wandb has failed ({first_line(error)}); training goes on, and {self._log} has every metric")

    def _send(self, send: Callable[[Any], Any]) -> None:
        try:
            if self._run:
                send(self._run)
        except Exception as error:  # no dashboard is worth a run
            self._give_up(error)

    def figures(self, section: str, step: int, figures: dict[str, Any]) -> None:
        numbers = {f"{section}/{name}": value for name, value in figures.items() if isinstance(value, int | float)}
        self._send(lambda run: run.log({"step": step, **numbers}))

    def table(self, name: str, step: int, records: Sequence[dict[str, Any]]) -> None:
        import wandb

        columns = list(records[0])
        rows = [[redacted(str(record.get(column))) for column in columns] for record in records]
        self._send(lambda run: run.log({"step": step, name: wandb.Table(columns=columns, data=rows)}))

    def close(self) -> None:
        self._send(lambda run: run.finish())
