"""The diffs of docs/new-method.md and examples/, applied to copies of the recipes."""

import re

from helpers.runs import ROOT

COOKBOOK = ROOT / "docs" / "new-method.md"
EXAMPLES = sorted((ROOT / "examples").glob("*.md"))
_SECTION = r"(?ms)^#+ ([^\n]+)\n(?:(?!^#).)*?copy\sof\s`(\w+\.py)`(?:(?!^#).)*?^```diff\n(.*?)^```"
DIFFS = {title: rest for page in (COOKBOOK, *EXAMPLES) for title, *rest in re.findall(_SECTION, page.read_text())}


def changed_lines(title):
    return sum(line[0] in "+-" for line in DIFFS[title][1].splitlines())


def copy_with(title, folder):
    recipe, diff = DIFFS[title]
    code = (ROOT / "recipes" / recipe).read_text()
    for part in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in part.splitlines(True) if line[0] != skip) for skip in "+-")
        assert code.count(f"\n{old}") == 1, old
        code = code.replace(f"\n{old}", f"\n{new}")
    (folder / "mine.py").write_text(code)
    return folder / "mine.py"
