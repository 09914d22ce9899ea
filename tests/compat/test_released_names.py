"""Every public name of commit 8695a8e still imports, and takes the arguments that it took."""

import functools
import importlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

from compat.released_names import parameters

RELEASED = defaultdict(list)
for line in Path(__file__).with_name("names.txt").read_text().splitlines():
    module, name, signature = re.fullmatch(r"([\w.]+):([\w.]+)(.*)", line).groups()
    RELEASED[module].append((name, signature))


def split(signature):
    """The parameters that go by position, and the set of those that go by name only."""
    words = [word for word in re.split(r", (?![^()]*\))", signature[1:-1]) if word]
    end = next((n for n, word in enumerate(words) if word.startswith("*")), len(words))
    return words[:end], set(words[end:]) - {"*"}


def accepts(now, released):
    """Parameters may have been added, at the end and with defaults. A required one may have gained a default."""
    for required in re.findall(r"(?<=[( ])\w+(?=[,)])", released):
        now = re.sub(rf"\b{required}=None\b", required, now)
    (positional, named), (old_positional, old_named) = split(now), split(released)
    added = [*positional[len(old_positional) :], *(named - old_named)]
    kept = positional[: len(old_positional)] == old_positional and old_named <= named
    return kept and all("=" in word for word in added)


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_and_signatures(module):
    for name, signature in RELEASED[module]:
        value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        assert not signature or accepts(parameters(value), signature), (name, parameters(value))


@pytest.mark.parametrize("now", ["(a, c=1, *, d=2)", "(a, b=2, *, d=2)", "(a, b=1)", "(a, b=1, *, d=2, e)"])
def test_a_break_is_noticed(now):
    assert accepts("(a, b=1, c=(1, 2), *, e=0, d=2)", "(a, b=1, *, d=2)")
    assert not accepts(now, "(a, b=1, *, d=2)")
