"""The condition by which conversations are searched: every word, in any letter case, on either database."""

from functools import cache

_COLUMNS = ("id", "account", "account_name", "label", "client", "model")
_FIELDS = "lower(" + " || ' ' || ".join(_COLUMNS) + ")"
_OF_CHECKPOINT = "id IN (SELECT conversation FROM checkpoints WHERE id >= ? AND id < ?)"
_SHORTEST_ID, _MOST_WORDS = 6, 12
_PIECE = 10  # letters: SQLite limits how deep calls nest, so a long word beyond ASCII is matched in pieces


def matching(text: str) -> tuple[str, list[object]]:
    """A word is part of a conversation's description, or the start of the id of one of its checkpoints."""
    conditions, values = ["TRUE"], list[object]()
    for word in text.casefold().split()[:_MOST_WORDS]:
        size = len(word) if word.isascii() else _PIECE
        pieces = [_holding(word[at : at + size]) for at in range(0, len(word), size)]
        condition = " AND ".join(sql for sql, _ in pieces)
        values += [value for _, bound in pieces for value in bound]
        if len(word) >= _SHORTEST_ID and not word.strip("0123456789abcdef"):
            condition = f"({condition} OR {_OF_CHECKPOINT})"
            values += [word, word + "g"]
        conditions.append(condition)
    return " AND ".join(conditions), values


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
