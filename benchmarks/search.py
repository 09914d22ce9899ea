"""Finds the fastest setting of TRL and of onepan for each case, which versus_trl.py then times side by side.

    python -m benchmarks.search --text input.txt --gsm8k train.jsonl --sudoku puzzles.txt --llmbar natural.json

Each side tries its micro-batches first. The fastest so far then tries each further switch, and keeps it if it helps.
onepan may only choose among the settings that need less memory than TRL's choice.
"""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import ProcessDied, Record
from benchmarks.race import SETTINGS, Race, RaceFlags, Setting
from common import flag, launch, require, say

MICRO_TOKENS = (512, 1024, 2048)
BEHIND = 1.1  # a setting is given up once it is so many times slower than the best
USUAL_RATE = 3e11  # any number would do; this one keeps the seconds near those of 2 cores


@dataclass(kw_only=True)
class Config(RaceFlags):
    updates: int = flag(2, at_least=1)
    """Timed for each setting, after one that is not timed."""
    out: str = str(SETTINGS)
    """The cases that run are replaced in this file, and the others stay."""


class Trials:
    """One side's settings. Each runs alone, since several would not fit the memory.

    A shared machine's speed drifts, so seconds are scaled by the rate of a large product before and after the update.
    """

    def __init__(self, race: Race, cfg: Config, most_megabytes: float = math.inf) -> None:
        self.race, self.cfg, self.most_megabytes = race, cfg, most_megabytes
        self.tried: list[Record] = []

    def finished(self) -> list[Record]:
        return [trial for trial in self.tried if len(trial["seconds"]) == self.cfg.updates]

    def _fitting(self) -> list[Record]:
        return [trial for trial in self.finished() if trial["megabytes"] < self.most_megabytes]

    @property
    def best(self) -> Record:
        """The fastest trial within the memory, or else the one that needs the least."""
        require(self.finished(), f"{self.race.name}: no setting has run")
        smallest = min(self.finished(), key=lambda trial: trial["megabytes"])
        return min(self._fitting(), key=lambda trial: sum(trial["seconds"]), default=smallest)

    def _is_behind(self, seconds: list[float]) -> bool:
        return bool(self._fitting()) and sum(seconds) > BEHIND * sum(self.best["seconds"][: len(seconds)])

    def run(self, setting: Setting) -> None:
        trial: Record = {"setting": setting, "seconds": []}
        try:
            with self.race.side(setting) as update:
                update()
                while len(trial["seconds"]) < self.cfg.updates and not self._is_behind(trial["seconds"]):
                    before, record, after = self.race.matmul_rate(), update(), self.race.matmul_rate()
                    trial["seconds"].append(round(record["seconds"] * (before + after) / 2 / USUAL_RATE, 2))
                    trial["megabytes"] = round(record["megabytes"])
        except ProcessDied:  # such as for lack of memory
            trial["has_died"] = True
        self.tried.append(trial)
        say(f"{self.race.name}: {json.dumps(trial)}")


def search_trl(race: Race, cfg: Config) -> Trials:
    """Try TRL's settings. Packing is left out: it moves rows to other updates, and is otherwise padding-free."""
    trials, recipe = Trials(race, cfg), race.case.recipe
    plain = [{"per_device_train_batch_size": size * cfg.scale} for size in race.case.trl_sizes]
    settings: list[Record] = [{"gradient_checkpointing": False, **setting} for setting in plain]
    if recipe == "sft":  # blocks and cells are of one length, and the other trainers do not have it
        settings += [setting | {"padding_free": True} for setting in settings[1:]]
    for setting in settings:
        trials.run(setting)
    for switch in ["precompute_ref_log_probs"] * (recipe == "dpo" and not race.case.pictures) + ["torch_compile"]:
        trials.run(trials.best["setting"] | {switch: True})
    return trials


def search_onepan(race: Race, cfg: Config, most_megabytes: float) -> Trials:
    trials = Trials(race, cfg, most_megabytes)
    for tokens in MICRO_TOKENS:
        trials.run(["--micro-tokens", str(tokens * cfg.scale)])
    first = [trial["setting"] for trial in trials.tried].index(trials.best["setting"])
    for trial in trials.tried[first : min(first + 2, len(MICRO_TOKENS))]:  # compiled, the next size may fit the memory
        trials.run([*trial["setting"], "--compile"])
    fastest = min(trials.finished(), key=lambda trial: sum(trial["seconds"]))
    low, high = (int(trial["setting"][1]) for trial in (trials.best, fastest))
    if low < high:  # the faster size needs too much memory
        trials.run(["--micro-tokens", str(3 * low // 2), *trials.best["setting"][2:]])
    return trials


def main(cfg: Config) -> None:
    path = Path(cfg.out)
    found = json.loads(path.read_text()) if path.exists() else {}
    for name in cfg.chosen():
        with tempfile.TemporaryDirectory() as folder:
            race = Race(name, cfg, cfg.updates, Path(folder))
            trl = search_trl(race, cfg)
            ours = search_onepan(race, cfg, trl.best["megabytes"])
        found[name] = {"trl": trl.best["setting"], "onepan": ours.best["setting"]}
        path.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    launch(main, Config)
