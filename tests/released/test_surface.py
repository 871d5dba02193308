"""A program written against the released version keeps working. A name that moves gets a row in moved.py."""

import importlib
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest

from tests.released.surface import flags, parameters

HERE = Path(__file__).parent
FLAGS = json.loads((HERE / "flags.json").read_text())
SURFACE = defaultdict(list)
for line in (HERE / "surface.txt").read_text().splitlines():
    module, path, spelt = re.fullmatch(r"(.+):([\w.]+)(?:\((.*)\))?", line).groups()
    SURFACE[module].append((path, None if spelt is None else list(filter(None, spelt.split(", ")))))


def split(spelt):
    """The names that can be given by position, all names, and the required ones."""
    positional = spelt[: next((index for index, each in enumerate(spelt) if each[0] == "*"), None)]
    named = [each for each in spelt if each[0] != "*"]
    return (
        [each.rstrip("=") for each in positional],
        {each.rstrip("=") for each in named},
        {each for each in named if each[-1] != "="},
    )


def accepts_old_calls(old, new):
    (old_order, old_names, old_required), (order, names, required) = split(old), split(new)
    shared = min(len(old_order), len(order)) if "*args" in new else len(old_order)
    return (
        order[:shared] == old_order[:shared]
        and (old_names <= names or "**" in new)
        and required <= old_required
        and {"*args", "**"} & set(old) <= set(new)
    )


@pytest.mark.parametrize(
    ("new", "accepts"),
    [
        ("a, b=, *, c=", True),
        ("a=, b=, d=, c=", True),
        ("*args, **", True),
        ("a, d=, b=, *, c=", False),
        ("a, b, *, c=", False),
        ("a, b=, *, c=, d", False),
        ("a, b=", False),
        ("a, *, b=, c=", False),
    ],
)
def test_the_comparison_of_signatures(new, accepts):
    assert accepts_old_calls(["a", "b=", "*", "c="], new.split(", ")) == accepts


@pytest.mark.parametrize("module", SURFACE)
def test_public_functions_classes_and_methods_take_their_released_arguments(module):
    if ".triton_" in module or module.endswith((".fused", ".fused_remask", ".fused_sampling", ".fp8")):
        pytest.importorskip("triton")
    broken = []
    for path, old in SURFACE[module]:
        found = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name, broken)
        if found is broken:
            broken.append(f"{path} is gone")
        elif old is not None and not accepts_old_calls(old, new := parameters(found) or []):
            broken.append(f"{path} took ({', '.join(old)}), and now takes ({', '.join(new)})")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_take_their_released_flags(command):
    assert not set(FLAGS[command].split()) - set(flags(command))
