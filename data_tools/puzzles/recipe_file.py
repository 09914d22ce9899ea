"""The recipe whose task a command follows: the shipped sft_lora_sudoku.py, or the copy that --recipe names."""

import shlex
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from common.fingerprint import digest
from common.flags import Bounded
from data_tools.rewards import user_code
from onepan.errors import require

SHIPPED = "recipes/sft_lora_sudoku.py"


@dataclass(kw_only=True)
class RecipeFlags(Bounded):
    recipe: str | None = None
    """A copy of recipes/sft_lora_sudoku.py, whose rule, prompt and answer format to use. By default that file."""


class RecipeFile:
    """The file is run when a function is first asked for, which imports torch."""

    def __init__(self, named: str | None = None) -> None:
        self.is_named = named is not None
        self.path = Path(__file__).parents[2] / SHIPPED if named is None else Path(named)

    def function(self, name: str) -> Any:
        return user_code.load(f"{self.path}:{name}", "--recipe", f"a copy of {SHIPPED}")

    def task(self, settings: dict[str, Any]) -> Any:
        """Make the recipe's TaskFlags from those of the settings that it has."""
        flags = self.function("TaskFlags")
        return flags(**{field.name: settings[field.name] for field in fields(flags) if field.name in settings})

    def check_trained(self, model: str, record: dict[str, Any]) -> None:
        """Refuse a model that another file trained, unless --recipe is given. `record` is its train_config.json."""
        if record.get("recipe_file") == digest(self.path.read_bytes().hex()):
            return
        program = next((word for word in shlex.split(record["command"]) if word.endswith(".py")), "another program")
        is_shipped = program == SHIPPED and record.get("onepan", True)  # which is null outside onepan's own folder
        require(
            is_shipped or self.is_named,
            f"{model} was trained by a copy of the recipe ({program}), whose prompt, format or rule may differ. "
            "Name the file with --recipe; the Sudoku run keeps a copy in its source/ folder",
        )
        if "onepan" in record:  # an older run has no source/
            advice = "if its task was another, give --recipe the file in the Sudoku run's source/ folder"
            print(f"note: the file that trained {model} differs from {self.path}; {advice}", file=sys.stderr)
