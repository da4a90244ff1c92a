"""Write the name index: the best names that fit, each symbol under its file and each file under its folder.

A path that the model has used appears whole, because it copies a path more reliably than it joins one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from foldline.codec import tokens
from foldline.context.memory import names
from foldline.context.memory.folders import relative
from foldline.context.memory.shell import resolve
from foldline.context.memory.state import State

_TITLE = "## Names seen earlier (file: names in it; folder/: its files)\n"
_JOINT = re.compile(r"[/.]")
_FILE = re.compile(r".*/[^/]*\.[A-Za-z]\w{0,5}")
_ID = re.compile(r"[\dA-Z#-]+|(?>.*\d{4}).*|[\da-f-]{7,}")
_KINDS = ("paths", "URLs", "ids", "other")
_FEW_FILES = 2  # too few to be worth a line for their folder
_WELL_KNOWN = 1.5  # a name reaches this weight only when it is seen twice
_COST_POWER = 0.7


def appended(before: str, state: State, budget: int, visible: str) -> str:
    """`before` and then the index, together within `budget`."""
    chosen = _choose(state, budget - tokens.count(before + _TITLE), f"{visible}\n{before}")
    while chosen and (excess := tokens.count(text := before + _layout(state, chosen)) - budget) > 0:
        del chosen[-max(excess // 8, 1) :]
    return text if chosen else before


def _choose(state: State, budget: int, visible: str) -> list[str]:
    """Best first, by worth for their tokens. A name that is part of one already shown needs no entry."""
    shown = {part for name in names.find(visible) for part in _parts(name)}
    wanted = {name: entry for name, entry in state.names.items() if name not in shown and not names.is_doubtful(entry)}
    places = {name: _place(state, name) for name in wanted}
    costs = {name: tokens.count(f" {spelling}") for name, (_, spelling) in places.items()}
    groups = {heading for heading, _ in places.values()}
    heading_costs = {heading: tokens.count(f"- {relative(state, heading)}:\n") for heading in groups}
    worth = {name: names.rank(entry, state.clock) / costs[name] ** _COST_POWER for name, entry in wanted.items()}
    chosen: dict[str, int] = {}
    headings: set[str] = set()
    for name in sorted(worth, key=worth.__getitem__, reverse=True):
        heading, spelling = places[name]
        cost = costs[name] + (0 if heading in headings else heading_costs[heading])
        if name in shown or cost > budget:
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


def _place(state: State, name: str) -> tuple[str, str]:
    """The heading that a name goes under, and how it is spelled there."""
    entry = state.names[name]
    if "://" in name:
        return "URLs", name
    if _FILE.fullmatch(name) and not entry.used and entry.weight < _WELL_KNOWN:
        folder, slash, file = name.rpartition("/")
        return folder + slash, file
    if "/" in name:
        return "paths", name
    return entry.home or ("ids" if _ID.fullmatch(name) else "other"), name


def _layout(state: State, chosen: list[str]) -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for name in sorted(chosen):
        heading, spelling = _place(state, name)
        groups[heading].append(spelling)
    for folder in [heading for heading, group in groups.items() if heading.endswith("/") and len(group) <= _FEW_FILES]:
        groups["paths"] += [folder + file for file in groups.pop(folder)]
    # A path that heads a line of symbols needs no second mention.
    spelled = {resolve(state.folder, path): path for path in sorted(groups["paths"], key=len)}
    titles = {heading: spelled.get(heading, heading) for heading in sorted(groups.keys() - _KINDS)}
    groups["paths"] = sorted(set(groups["paths"]) - set(titles.values()))
    lines = [
        (title if heading in spelled or heading.endswith("/") else relative(state, title), groups[heading])
        for heading, title in titles.items()
    ]
    lines += [(kind, groups[kind]) for kind in _KINDS]
    return _TITLE + "".join(f"- {title}: {' '.join(map(_quoted, group))}\n" for title, group in lines if group)


def _quoted(name: str) -> str:
    return f'"{name}"' if " " in name else name
