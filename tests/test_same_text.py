"""The scripts repeat themselves on purpose. This keeps the repeats identical."""

import ast
import difflib
import re
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import ALL, ROOT, each

import plot_compare

OWN = {"Args", "Actor", "Critic", "Agent", "Rollout", "Batch", "make_batch", "train", "ALGORITHM", "ACTIONS"}
OWN |= {"update", "update_critics", "update_actor"}


def definitions(script):
    source = Path(script.__file__).read_text(encoding="utf-8")
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name, first = node.name, min(part.lineno for part in [node, *node.decorator_list])
        elif isinstance(node, ast.Assign):
            name, first = ast.unparse(node.targets[0]), node.lineno
        elif isinstance(node, ast.AugAssign):
            name, first = f"{ast.unparse(node.target)} extended", node.lineno
        else:
            continue
        yield name, source.splitlines()[first - 1 : node.end_lineno]


def test_same_name_same_text():
    copies = defaultdict(list)
    for script in ALL:
        for name, lines in definitions(script):
            copies[name].append((f"{script.ALGORITHM}.{name}", lines))
    assert len(copies["Run"]) == len(ALL)
    diff = []
    for name in copies.keys() - OWN:
        (first_name, first), *others = copies[name]
        for other_name, other in others:
            diff += difflib.unified_diff(first, other, first_name, other_name, lineterm="")
    if diff:
        pytest.fail("\n".join(diff), pytrace=False)


def test_every_script_is_under_test():
    files = {*ROOT.glob("*.py"), *ROOT.glob("variants/*.py")}
    assert files == {Path(script.__file__) for script in [*ALL, plot_compare]}


def declared(script):
    header = re.search(r"# /// script\n(.*?)# ///", Path(script.__file__).read_text(encoding="utf-8"), re.S)[1]
    return set(tomllib.loads(re.sub(r"(?m)^# ", "", header))["dependencies"])


@each(ALL)
def test_headers_agree_with_the_requirements(script):
    required = {line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")}
    assert declared(script) == {line for line in required if not line.startswith("matplotlib")}
    assert declared(script) | declared(plot_compare) == required
