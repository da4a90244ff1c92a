"""A class's name is enough to find it."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def classes():
    paths = [path for folder in ("proxy", "addons") for path in (ROOT / folder).rglob("*.py")]
    found = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes())) if type(node) is ast.ClassDef]
    assert "Engine" in [each.name for each in found]
    return found


def test_no_class_name_is_used_twice(classes):
    assert [name for name, uses in Counter(each.name for each in classes).items() if uses > 1] == []
