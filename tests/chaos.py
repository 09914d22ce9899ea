"""Kill runs at random moments, start them again, and require each to end bit for bit like its unbroken twin.

    python tests/chaos.py --kills 100 --seed 0

A kill is a SIGKILL at a random line of a save, a prune, an export, a rollout or a resume, or after a random delay,
which can fall inside a write or a collective. The recipes and engines take turns, on two ranks, with dropout on.
"""

import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from common import cli
from helpers import cases, runs, tiny
from helpers.ranks import Job, die

# The functions that make up each moment, by file and name.
MOMENTS = {
    "save": {("contents", "save"), ("store", "_write")},
    "prune": {("store", "remove")},
    "export": {("export", "export"), ("run", "finish")},
    "rollout": {("grpo", "roll_out"), ("sampler", "work_on_ranks"), ("dpo", "reference_table")},
    "resume": {("claim", "claim"), ("run", "resume")},
}
OURS = tuple(str(Path(cli.__file__).parents[1] / folder) + os.sep for folder in ("common", "recipes"))


@dataclass
class Tracer:
    """Counts the lines that one rank runs in each moment. With a `line`, dies the `visit`th time that it gets there."""

    rank: int
    notes: Path
    line: str = ""
    visit: int = 0
    delay: float = 0.0

    def __call__(self, main):
        visits, stacks = Counter(), defaultdict(list)  # of moments, for each thread

        def on_call(frame, *_):
            path = frame.f_code.co_filename
            if not path.startswith(OURS):
                return None
            name = os.path.basename(path)[:-3], frame.f_code.co_name
            moment = next((moment for moment, functions in MOMENTS.items() if name in functions), None)
            inside = stacks[threading.get_ident()]
            if moment:
                inside.append((moment, frame))
            return on_line if inside else None

        def on_line(frame, event, _):
            inside = stacks[threading.get_ident()]
            if event == "return" and inside and inside[-1][1] is frame:
                inside.pop()
            elif event == "line" and inside:
                line = f"{inside[-1][0]} {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
                visits[line] += 1
                if (line, visits[line]) == (self.line, self.visit):
                    die()
            return on_line

        def traced(cfg):
            started = time.monotonic()
            if self.delay:
                timer = threading.Timer(self.delay, die)
                timer.start()
                main(cfg)
                return timer.cancel()
            sys.settrace(on_call)
            threading.settrace(on_call)
            main(cfg)
            sys.settrace(None)
            self.notes.write_text(json.dumps([visits, time.monotonic() - started]))

        return traced if int(os.environ["RANK"]) == self.rank else main


def torment(recipe, flags, kills, draw, folder):
    """Kill one run up to `kills` times, and return the moments that were hit."""
    output, notes, hits = folder / "output", folder / "notes.json", []

    def attempt(name, around=None):
        argv = runs.words(**flags, out=folder / name)
        codes = Job.of(recipe, argv, output, size=2, around=around).finish(grace=draw.choice([0, 0.3]))
        assert codes == [0, 0] or (around and codes[around.rank] == -signal.SIGKILL), output.read_text()[-3000:]
        return codes != [0, 0]

    assert not attempt("twin", Tracer(0, notes))
    visits, seconds = json.loads(notes.read_text())
    by_moment = {moment: [line for line in visits if line.startswith(moment)] for moment in MOMENTS}
    moments = draw.choices([moment for moment, lines in by_moment.items() if lines] + ["any time"], k=kills)
    for moment in sorted(moments, key=["any time", "rollout", "save", "prune", "resume", "export"].index):
        if moment == "any time":
            tracer = Tracer(draw.randrange(2), notes, delay=draw.uniform(0.01, 0.6) * seconds)
        else:  # the first rank does the writing
            line = draw.choice(by_moment[moment])
            tracer = Tracer(0, notes, line, draw.randint(1, -(-visits[line] // 2)))
        if not attempt("killed", tracer):  # it had resumed past that point, and has finished
            break
        hits.append(moment)
    assert not attempt("killed")
    runs.assert_identical(folder / "twin", folder / "killed")
    names = [{path.relative_to(folder / name) for path in (folder / name).rglob("*")} for name in ("twin", "killed")]
    assert names[0] <= names[1]
    for name in names[0]:
        if name.suffix == ".safetensors" or name.name == "samples.jsonl":
            assert (folder / "twin" / name).read_bytes() == (folder / "killed" / name).read_bytes(), name
    return hits


@dataclass
class Config:
    kills: int = 100
    seed: int = 0
    per_run: int = 7
    """The most kills of one run."""


def main(cfg):
    draw, tally, count = random.Random(cfg.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, teacher = tiny.save(folder / "model", "dropout"), tiny.save(folder / "teacher", "qwen3")
        (folder / "text").mkdir()
        flags = cases.flags_by_recipe(folder, model, teacher, cases.packed(folder / "text", model), cases.pairs(folder))
        recipes, engines = (draw.sample(names, len(names)) for names in (cases.RECIPES, cases.ENGINES))
        while tally.total() < cfg.kills:
            recipe, engine = recipes[count % 9], engines[count % 5]  # 45 runs meet every pair
            changes = dict(engine=engine, max_steps=6, save_steps=1, keep=draw.choice([1, 2]), eval_steps=3)
            (place := folder / str(count)).mkdir()
            hits = torment(recipe, flags[recipe] | changes, min(cfg.per_run, cfg.kills - tally.total()), draw, place)
            print(
                f"{recipe} under {engine} equals an unbroken run after kills in: {', '.join(hits) or 'none'}",
                flush=True,
            )
            tally.update(hits)
            count += 1
    print(f"{tally.total()} kills of {count} runs: {dict(tally)}")
    return tally


if __name__ == "__main__":
    main(cli.parse(Config))
