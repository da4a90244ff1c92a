"""Count and cut text in o200k tokens, with the vocabulary that ships in the package."""

import binascii
import functools
import threading
from importlib import resources

import tiktoken

# How o200k_base splits text before merging: part of the vocabulary's definition.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLIT = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SLICE = 8_000  # tiktoken panics on very long runs of one character
_LONGEST_USUAL_TOKEN = 16  # characters: bounds how much text a cut has to look at

_loading = threading.Lock()


@functools.cache
def _load() -> tiktoken.Encoding:
    with resources.files(__package__).joinpath("vocabulary/o200k_base.tiktoken").open("rb") as lines:
        ranks = {binascii.a2b_base64(line[: line.index(b" ")]): rank for rank, line in enumerate(lines)}
    loaded = tiktoken.Encoding("o200k_base", pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # tiktoken has made its own tables, and would keep these 23 MB only to be pickled
    return loaded


def encoding() -> tiktoken.Encoding:
    with _loading:
        return _load()


def count(text: str) -> int:
    encode = encoding().encode_ordinary
    if len(text) <= _SLICE:
        return len(encode(text))
    return sum(len(encode(text[at : at + _SLICE])) for at in range(0, len(text), _SLICE))


def head(text: str, tokens: int) -> str:
    """The start of `text`, within `tokens`."""
    text = text[: max(tokens, 0) * _LONGEST_USUAL_TOKEN]
    while (size := count(text)) > max(tokens, 0):
        text = text[: len(text) * tokens // size]
    return text


def tail(text: str, tokens: int) -> str:
    """The end of `text`, within `tokens`."""
    text = text[max(len(text) - max(tokens, 0) * _LONGEST_USUAL_TOKEN, 0) :]
    while (size := count(text)) > max(tokens, 0):
        text = text[len(text) - len(text) * tokens // size :]
    return text


def cut_middle(text: str, tokens: int, hint: str = "") -> str:
    """`text` within about `tokens`, its middle replaced by a marker that says so. The marker always stays."""
    if len(text) <= tokens * _LONGEST_USUAL_TOKEN and count(text) <= tokens:
        return text
    marker = "\n[… {} characters cut by Foldline{} …]\n"
    room = tokens - count(marker.format(len(text), hint))
    start = head(text, room * 2 // 3)
    end = tail(text[len(start) :], room // 3)
    cut = start + marker.format(len(text) - len(start) - len(end), hint) + end
    return cut if len(cut) < len(text) else text
