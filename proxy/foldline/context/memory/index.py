"""Write the name index: the best names that fit, each symbol under its file and each file under its folder.

A path that the model has used appears whole, because it copies a path more reliably than it joins one.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator, Set
from functools import cache

from foldline.codec import tokens
from foldline.context.memory import names
from foldline.context.memory.shell import resolve

_TITLE = "## Names seen earlier (file: names in it; folder/: its files)\n"
_JOINT = re.compile(r"[/.]")
_FILE = re.compile(r".*/[^/]*\.[A-Za-z]\w{0,5}")
_ID = re.compile(r"[\dA-Z#-]+|(?>.*\d{4}).*|[\da-f-]{7,}")
_KINDS = ("paths", "URLs", "ids", "other")
_FEW_FILES = 2  # too few to be worth a line for their folder
_WELL_KNOWN = 1.5  # a name reaches this weight only when it is seen twice
_COST_POWER = 0.7


def render(known: names.Names, budget: int, visible: str, listed: Set[str]) -> str:
    """Within `budget`. It skips the names in `visible`, and the files in `listed`."""
    chosen = _choose(known, budget - tokens.count(_TITLE), visible, listed)
    while chosen and (excess := tokens.count(text := _layout(known, chosen, listed)) - budget) > 0:
        del chosen[-max(excess // 8, 1) :]
    return text if chosen else ""


def _choose(known: names.Names, budget: int, visible: str, listed: Set[str]) -> list[str]:
    """Best first, by worth for their tokens. A name that is part of one already shown needs no entry."""
    shown = {part for name in known.find(visible) for part in _parts(name)}
    ranks = {name: rank for name, rank in known.ranks().items() if name not in shown}
    best = heapq.nlargest(max(budget, 0), ranks, key=ranks.__getitem__)  # each costs a token or more
    places = {
        name: _place(known, name) for name in best if "." not in name or resolve(known.folder, name) not in listed
    }
    costs = {name: tokens.count(f" {spelling}") for name, (_, spelling) in places.items()}
    heading_cost = cache(lambda heading: tokens.count(f"- {_short(known, heading, listed)}:\n"))
    worth = {name: ranks[name] / costs[name] ** _COST_POWER for name in places}
    chosen: dict[str, int] = {}
    headings: set[str] = set()
    for name in sorted(worth, key=worth.__getitem__, reverse=True):
        heading, spelling = places[name]
        if name in shown or costs[name] > budget:
            continue
        if (cost := costs[name] + (0 if heading in headings else heading_cost(heading))) > budget:
            continue
        budget -= cost
        headings.add(heading)
        for part in _parts(name) if spelling == name else ():
            shown.add(part)
            budget += chosen.pop(part, 0)
        chosen[name] = costs[name]
    return list(chosen)


def _parts(name: str) -> Iterator[str]:
    yield name
    for joint in _JOINT.finditer(name):
        yield name[: joint.start()]
        yield name[joint.end() :]


def _place(known: names.Names, name: str) -> tuple[str, str]:
    """The heading that a name goes under, and how it is spelled there."""
    entry = known.scores[name]
    if "://" in name:
        return "URLs", name
    if _FILE.fullmatch(name) and not entry.used and entry.weight < _WELL_KNOWN:
        folder, slash, file = name.rpartition("/")
        return folder + slash, file
    if "/" in name:
        return "paths", name
    return entry.home or ("ids" if _ID.fullmatch(name) else "other"), name


def _layout(known: names.Names, chosen: list[str], listed: Set[str]) -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for name in sorted(chosen):
        heading, spelling = _place(known, name)
        groups[heading].append(spelling)
    for folder in [heading for heading, group in groups.items() if heading.endswith("/") and len(group) <= _FEW_FILES]:
        groups["paths"] += [folder + file for file in groups.pop(folder)]
    # A path that heads a line of symbols needs no second mention.
    spelled = {resolve(known.folder, path): path for path in sorted(groups["paths"], key=len)}
    titles = {heading: spelled.get(heading, heading) for heading in sorted(groups.keys() - _KINDS)}
    groups["paths"] = sorted(set(groups["paths"]) - set(titles.values()))
    lines = [
        (title if heading in spelled or heading.endswith("/") else _short(known, title, listed), groups[heading])
        for heading, title in titles.items()
    ]
    lines += [(kind, groups[kind]) for kind in _KINDS]
    return _TITLE + "".join(f"- {title}: {' '.join(map(_quoted, group))}\n" for title, group in lines if group)


def _short(known: names.Names, path: str, listed: Set[str]) -> str:
    """A file that is listed elsewhere needs only its name here, if no other has the same."""
    ending = "/" + path.rpartition("/")[2]
    if path in listed and sum(f"/{other}".endswith(ending) for other in listed) == 1:
        return ending[1:]
    return path.removeprefix(f"{known.folder}/") if known.folder else path


def _quoted(name: str) -> str:
    return f'"{name}"' if " " in name else name
