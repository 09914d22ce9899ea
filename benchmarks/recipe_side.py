"""onepan's side of a comparison: a recipe's own `main`, one update a turn.

Another checkout of onepan may run this file with its own packages, so it imports only names of docs/api.md.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.harness import Record, Stopwatch, Turns, quietly
from common import Batch, Engine, Model, Run, launch


class Stop(BaseException):
    """Ends a recipe early. It is no Exception, so that `launch` does not report it as a failure."""


def launch_recipe(recipe: Any, words: list[str]) -> None:
    """Run a recipe's module as its script would, until a `Stop`."""
    with patch.object(sys, "argv", [recipe.__file__, *words]), quietly(), contextlib.suppress(Stop):
        launch(recipe.main, recipe.Config)


@contextlib.contextmanager
def in_turns(recipe: Any, turns: Turns, more_metrics: Callable[[Engine], Record]) -> Iterator[None]:
    """Make a recipe that runs inside end a turn once it is ready, and then after each update.

    It evaluates nothing, and stops before its last save. The first record has the seconds of DPO's reference pass.
    """
    resume, log, reference = Run.resume, Run.log, Stopwatch()
    started: list[tuple[Run, Engine]] = []

    def warm_reference_table(engine: Engine, data: Any, *args: Any, **options: Any) -> Any:
        for batch in engine.evaluate([data[0]]):  # so that compiling is not timed
            engine(batch)
        return timed_reference_table(engine, data, *args, **options)

    def ready(run: Run, engine: Engine) -> bool:
        started.append((run, engine))
        resume(run, engine)
        if tower := getattr(engine.inner, "tower", None):  # a real dataset outgrows what DPO's reference pass has left
            tower.kept.clear()
        turns.save = partial(run.export, engine)
        more_metrics(engine)  # which drops what they have counted so far
        turns.end(reference=reference.pop())
        return True  # as if it had resumed, so there is no first evaluation

    def logged(run: Run, **metrics: Any) -> None:
        tokens_before = run.tokens
        log(run, **metrics)
        found = {name: float(metrics[name]) for name in ("loss", "grad_norm")}
        turns.end(**found, tokens=run.tokens - tokens_before, **more_metrics(started[0][1]))
        if run.step == run.plan.steps:
            raise Stop

    if hasattr(recipe, "reference_table"):
        reference.watch(recipe, "reference_table")
        timed_reference_table, recipe.reference_table = recipe.reference_table, warm_reference_table
    try:
        with patch.multiple(Run, resume=ready, log=logged), contextlib.suppress(Stop):
            yield
    finally:
        for run, _ in started:  # it holds the signals, and the model's memory
            run.close()


def train(turns: Turns, name: str, words: list[str]) -> None:
    """Run a recipe in a process of its own. An update's record has its seconds `inside` the model and the optimizer."""
    recipe, model, layout = importlib.import_module(f"recipes.{name}"), Stopwatch(), Stopwatch()
    model.watch(Model, "forward")
    model.watch(Engine, "backward")
    model.watch(Engine, "step")
    layout.watch(Batch, "layout")  # which runs inside the forward
    with in_turns(recipe, turns, lambda _: {"inside": model.pop() - layout.pop()}):
        launch_recipe(recipe, words)
