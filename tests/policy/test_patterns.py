"""A policy's pattern finds what `re` would, and doesn't backtrack where RE2 can run it."""

import random
import re

import pytest

from foldline.policy.translation import Translation
from foldline.policy.values import Pattern

PARTS = [*"abks_ é鍵.", r"\n", r"\?", r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", "[a-c]", "[^a]", r"[^\W\d]", r"\ud800"]
ANCHORS = ["^", "$", r"\b", r"\b", r"\B", r"\A", r"\Z", "(?<=a)", r"(?<!\w)"]
GROUPS = ["(", "(?:", "(?:", "(?i:", "(?s:", "(?a:", "(?-m:", "(?=", "(?!", "(?>"]
REPEATS = ["", "", "", "", "+", "*", "?", "+?", "*?", "??", "{2}", "{1,3}", "{,2}"]
LETTERS = "aaabbkKs_1 ?\n\n\r\x1c\0éÉ鍵٣ſ\u212a\u3000\u0301😀\ud800\udc00"
PADDING = "~" * 1_001


def random_pattern(chance, depth=2):
    def piece():
        if (roll := chance.random()) < 0.2:
            return chance.choice(ANCHORS)
        if roll < 0.4 and depth:
            options = "|".join(random_pattern(chance, depth - 1) for _ in range(chance.randint(1, 2)))
            return f"{chance.choice(GROUPS)}{options}){chance.choice(REPEATS)}"
        return chance.choice(PARTS) + chance.choice(REPEATS)

    return "".join(piece() for _ in range(chance.randint(1, 3)))


@pytest.mark.parametrize("seed", range(3))
def test_re2_finds_what_re_finds(seed):
    chance, with_matches = random.Random(seed), 0
    for _ in range(200):
        written = chance.choice(["", "", "", "(?i)", "(?a)", "(?s)"]) + random_pattern(chance)
        python, translation = re.compile(written, re.M), Translation(written, re.M)
        for text in ("".join(chance.choices(LETTERS, k=chance.randint(1, 12))) for _ in range(8)):
            # Place by place, because `re`'s search skips places by the outer flags alone, and so misses matches.
            expected, at = [], 0
            while at <= len(text):
                expected += [match.span()] if (match := python.match(text, at)) else []
                at = max(at + 1, match.end() if match else 0)
            for anchored, wanted in (False, expected), (True, [span for span in expected if span[0] == 0]):
                if (spans := translation.spans(text, anchored=anchored)) is not None:
                    assert list(spans) == wanted, (written, text)
                    with_matches += bool(wanted)
    assert with_matches > 200


@pytest.mark.parametrize("padding", ["", PADDING], ids=["short", "long"])
@pytest.mark.parametrize(
    ("written", "text", "expected"),
    [
        (r"\bkey\b", "key 鍵key keyé", "# 鍵key keyé"),
        (r"pin \d+", "pin ١٢３ ok", "# ok"),
        (r"^名前=\w+$", "名前=山田\n 名前=x", "#\n 名前=x"),
        (r"a.b", "a\ud800b \udc00", "# \udc00"),
        (r"(?<=pw=)\w+(?!\w)", "pw=abc d", "pw=# d"),
        (r"(['\"])\w+\1", "'a' 'b\"", "# 'b\""),
        (r"a++a|b", "aaab", "aaa#"),
        (r"(?x) a \  b  # a comment", "a b", "#"),
        (r"a{1001}", "a" * 1002, "#a"),
        ("|".join(map(chr, range(0x4E00, 0x4E50))) + "|zz", "".join(map(chr, range(0x4E00, 0x4E50))), "#" * 80),
        (r"(a)?(?(1)b|c)", "ab c b", "# # b"),
    ],
    ids=range(11),
)
def test_python_s_syntax_keeps_its_meaning(written, text, expected, padding):
    pattern = Pattern(written)
    assert pattern.pattern == written
    assert pattern.sub("#", f"{text}\n{padding}") == f"{expected}\n{padding}"
    assert bool(pattern.match(f"{text}\n{padding}")) == expected.startswith("#")


@pytest.mark.parametrize("written", [r"\b(a+)+b", r".*secret=\w+", r"(?i)\w+@\w+\.com", r"(?:a|aa)+\d"])
@pytest.mark.parametrize("filler", ["a" * 5_000, "鍵 \ud800" + "a" * 5_000], ids=["ascii", "other"])
def test_a_pattern_that_would_backtrack_never_reaches_re(written, filler):
    pattern, found = Pattern(written), "ab secret=x a@b.com a1"
    pattern._python = None
    assert pattern.sub("#", filler) == filler
    assert pattern.sub("#", f"{filler}\n{found}") == f"{filler}\n{re.sub(written, '#', found)}"


def test_nor_does_a_short_text_where_repeats_are_nested():
    pattern = Pattern("(a+)+b")
    pattern._python = None
    assert pattern.sub(r"\1", "a" * 60 + " ab") == "a" * 60 + r" \1"
