"""What the agent is attending to: the words of the latest messages, searches and test runs.

Code that shares a rare word with them is likely to be edited next.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from foldline.context.memory.recent import Exchange, Recent

_MOST_ENTRIES, _MOST_MESSAGES, _MOST_EXCHANGES = 300, 6, 15
_LONGEST_TEXT, _LONGEST_CALL = 20_000, 600
_WORD = re.compile(r"[^\W\d]\w{3,80}")
_POWER = 0.6


class Focus:
    """`with_files` are the positions of the exchanges that show a file, whose words say nothing about the others."""

    def __init__(self, recent: Recent, with_files: set[int]) -> None:
        messages = islice(recent.messages(_MOST_ENTRIES), _MOST_MESSAGES)
        asked = islice((each for each in recent.messages(_MOST_ENTRIES) if each.is_users), 1)
        self.talk = "\n".join(each.text[:_LONGEST_TEXT] for each in [*messages, *asked])
        exchanges = islice(
            (each for each in islice(recent, _MOST_ENTRIES) if isinstance(each, Exchange)), _MOST_EXCHANGES
        )
        others = "\n".join(
            f"{each.call.text[:_LONGEST_CALL]}\n{each.outcome.text[:_LONGEST_TEXT]}"
            for each in exchanges
            if each.position not in with_files
        )
        self._said, self._found = set(_WORD.findall(self.talk)), set(_WORD.findall(others))

    def factors(self, texts: Sequence[str]) -> list[float]:
        """For each text, 1 or more. A word's credit is divided among the texts that have it."""
        wanted = self._said | self._found
        shared = [wanted.intersection(_WORD.findall(text) if wanted else ()) for text in texts]
        holders = Counter(word for words in shared for word in words)

        def credit(words: set[str]) -> float:
            return 1 + math.fsum(1 / holders[word] for word in words)

        return [(credit(words & self._said) * credit(words & self._found)) ** _POWER for words in shared]
