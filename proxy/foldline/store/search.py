"""How conversations are searched: every word, in any letter case, on either database.

The database can't read encrypted labels, so in a store with a key the same search is made here, a page at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from foldline.store.database import Row, RowSource
from foldline.store.tables import CONVERSATIONS

_COLUMNS = ("id", "account", "account_name", "label", "client", "model")
_PAGE = 2_000
_FIELDS = "lower(" + " || ' ' || ".join(_COLUMNS) + ")"
_OWNERS = "SELECT conversation FROM checkpoints WHERE id >= ? AND id < ?"
_SHORTEST_ID, _MOST_WORDS = 6, 12
_PIECE = 10  # letters: SQLite limits how deep calls nest, so a long word beyond ASCII is matched in pieces


def matching(text: str) -> tuple[str, list[object]]:
    """A word is part of a conversation's description, or the start of the id of one of its checkpoints."""
    conditions, values = ["TRUE"], list[object]()
    for word in _words(text):
        size = len(word) if word.isascii() else _PIECE
        pieces = [_holding(word[at : at + size]) for at in range(0, len(word), size)]
        condition = " AND ".join(sql for sql, _ in pieces)
        values += [value for _, bound in pieces for value in bound]
        if _may_be_id(word):
            condition = f"({condition} OR id IN ({_OWNERS}))"
            values += [word, word + "g"]
        conditions.append(condition)
    return " AND ".join(conditions), values


def decrypted_matches(reader: RowSource, text: str, where: str, values: Sequence[object]) -> Iterator[str]:
    """The ids that `matching` would find among those that meet `where`, latest first."""
    owners = {
        word: {id for (id,) in reader.rows(_OWNERS, word, word + "g")} if _may_be_id(word) else set()
        for word in _words(text)
    }
    for row in _described(reader, where, values):
        description = " ".join(row).casefold()
        if all(word in description or row[0] in ids for word, ids in owners.items()):
            yield row[0]


def decrypted_labelled(reader: RowSource, label: str) -> Iterator[str]:
    return (row[0] for row in _described(reader, "label <> ''", ()) if row[_COLUMNS.index("label")] == label)


def _described(reader: RowSource, where: str, values: Sequence[object]) -> Iterator[Row]:
    """Each conversation's `_COLUMNS`, latest first. A label that doesn't decrypt is empty."""
    select, cipher = f"SELECT updated_at, {', '.join(_COLUMNS)} FROM conversations WHERE {where}", reader.cipher
    rest, last = "", list[object]()
    while page := reader.rows(f"{select}{rest} ORDER BY updated_at DESC, id DESC LIMIT {_PAGE}", *values, *last):
        for _, id, account, name, stored, *others in page:
            label: str | bytes = ""
            with suppress(ValueError, TypeError):
                label = CONVERSATIONS.decrypted(cipher, "label", (id,), stored) if cipher else stored
            yield id, account, name, label, *others
        rest, last = " AND (updated_at, id) < (?, ?)", [*page[-1][:2]]


def _words(text: str) -> list[str]:
    return text.casefold().split()[:_MOST_WORDS]


def _may_be_id(word: str) -> bool:
    return len(word) >= _SHORTEST_ID and not word.strip("0123456789abcdef")


def _holding(word: str) -> tuple[str, list[str]]:
    """Both databases lower only ASCII here, so the other forms of the word's own letters are replaced one by one."""
    forms = {"ß": "ss"} if word.isascii() else _folded_letters()
    pairs = [(letter, folded) for letter, folded in forms.items() if folded in word][: 2 * _PIECE]
    fields = "replace(" * len(pairs) + _FIELDS + ", ?, ?)" * len(pairs)
    pattern = "%" + word.replace("!", "!!").replace("%", "!%").replace("_", "!_") + "%"
    return f"{fields} LIKE ? ESCAPE '!'", [*(text for pair in pairs for text in pair), pattern]


@cache
def _folded_letters() -> dict[str, str]:
    letters = map(chr, range(0x80, 0x1F000))
    return {letter: letter.casefold() for letter in letters if letter.casefold() != letter}
