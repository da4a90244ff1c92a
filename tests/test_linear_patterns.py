"""No regular expression in the package does more than linear work, wherever it is written."""

import ast
import builtins
import dataclasses
import importlib
import importlib.util
import random
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

import foldline
from tests.support.backtracking import Model, hard_texts, worst_text

PACKAGE = Path(foldline.__file__).parent
ANCHORED = {"match", "fullmatch"}
FLAGS_AT = {"compile": 1, "split": 3, "sub": 4, "subn": 4} | dict.fromkeys(
    [*ANCHORED, "search", "findall", "finditer"], 2
)


class Word(str):
    """Stands for a value that is known only at run time."""

    def __getattr__(self, name):
        return self


def unknown(node, names):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - {*names, *vars(builtins)}


def evaluated(node, names):
    return eval(ast.unparse(node), dict.fromkeys(unknown(node, names), Word("word")) | names)


def held(value, depth=4):
    """The compiled patterns in a constant, such as a table."""
    if isinstance(value, re.Pattern):
        yield value
    elif depth and dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from held([getattr(value, field.name) for field in dataclasses.fields(value)], depth - 1)
    elif depth and isinstance(value, dict | list | tuple | set | frozenset):
        for part in value.items() if isinstance(value, dict) else value:
            yield from held(part, depth - 1)


def patterns_in(modules):
    """Each pattern and each way that it is run. One that is passed around is taken to be searched for."""
    found = defaultdict(set)
    for source, names in modules:
        tree = ast.parse(source)
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        for node, parent in parents.items():
            if isinstance(node, ast.ImportFrom) and node.module == "re":
                assert not {alias.name for alias in node.names} & set(FLAGS_AT), "write re.NAME, so that it is found"
            if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
                continue
            if isinstance(node, ast.Name):
                value = names.get(node.id)
            elif not isinstance(node.value, ast.Name):
                continue
            elif node.value.id == "re" and node.attr in FLAGS_AT and getattr(parent, "func", None) is node:
                flags = parent.args[FLAGS_AT[node.attr] :] + [
                    each.value for each in parent.keywords if each.arg == "flags"
                ]
                known = [evaluated(each, names) for each in flags if not unknown(each, names)]
                pattern = re.compile(evaluated(parent.args[0], names), *known)
                found[pattern] |= set() if node.attr == "compile" else {node.attr}
                continue
            else:
                value = getattr(names.get(node.value.id), "__dict__", {}).get(node.attr)
            for pattern in held(value):
                found[pattern].add(getattr(parent, "attr", "search"))
    return {
        (pattern, use if use in ANCHORED else "finditer")
        for pattern, uses in found.items()
        for use in uses or ["search"]
    }


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        if path.stem != "__main__" and (
            "mitmproxy" not in source or "import re\n" in source or importlib.util.find_spec("mitmproxy")
        ):
            yield source, vars(importlib.import_module(name))


def slow(patterns):
    return [(pattern.pattern, use, text) for pattern, use in patterns if (text := worst_text(pattern, use))]


@pytest.fixture(autouse=True)
def deep_stack():
    """The model recurses at each character."""
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(100_000)
    yield
    sys.setrecursionlimit(usual)


@pytest.fixture(scope="module")
def ours():
    return sorted(patterns_in(modules()), key=repr)


def test_every_pattern_in_the_package_is_linear(ours):
    assert len(ours) > 80
    assert not (found := slow(ours)), "\n".join(map(repr, found))


def test_every_pattern_in_the_example_policies_is_linear():
    examples = (Path(__file__).parents[1] / "policies").glob("*.toml")
    tables = [tomllib.loads(path.read_text()).get("defaults", {}) for path in examples]
    written = [each for table in tables for key in ("redact", "pins", "injected") for each in table.get(key, [])]
    assert written and not slow((re.compile(each, re.MULTILINE), "finditer") for each in written)


@pytest.mark.parametrize(
    ("source", "is_slow"),
    [
        (r"P = re.compile(r'^(?:\.(?=\.*[A-Z])|\.{3})+')" "\ndef f(t): return P.sub('', t)", True),
        (r"def f(t): return re.search(r'\s+$', t)", True),
        (r"def f(t): return re.match(r'\s+$', t)", False),
        (r"def f(t): return re.match(r'(a+)+b', t)", True),
        (r"def f(t): return re.match(r'(?:a++)+b', t)", False),
        (r"def f(t): return re.fullmatch(r'\d+,?\d*p', t)", True),
        (r"def f(t, x): return re.findall(rf'{re.escape(x.name)}.*?>', t)", True),
        (r"def f(t): return re.sub(r'<\n.*>', '', t, flags=re.S)", True),
        (r"def f(t): return re.sub(r'<\n.*>', '', t)", False),
        (r"def f(t): return re.search(rb'\w+@', t)", True),
        (r"def f(t): return re.search(r'\w{1,200}@', t)", False),
        ("T = {'a': [re.compile(p) for p in ['x.*y']]}\ndef f(t): return T['a'][0].search(t)", True),
    ],
)
def test_a_slow_pattern_is_found_however_it_is_written(source, is_slow):
    exec(source, names := {"re": re})
    assert (patterns := patterns_in([(source, names)]))
    assert bool(slow(patterns)) == is_slow


def test_the_model_finds_what_re_finds(ours):
    chance = random.Random(0)
    for pattern, use in ours:
        if isinstance(pattern.pattern, str) and (pieces := [piece for pair in hard_texts(pattern) for piece in pair]):
            model = Model(pattern)
            for text in ("".join(chance.choices(pieces, k=4)) for _ in range(10)):
                matches = pattern.finditer(text) if use == "finditer" else [getattr(pattern, use)(text)]
                assert model.run(use, text) == [match.span() for match in matches if match], (pattern, text)
