"""The dashboard's pages. Each reads the store and returns HTML, so each runs in a thread. Each has a bounded size."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar
from urllib.parse import urlencode

from foldline.console import chart, fates, lookup, usage
from foldline.console.comparison import Entry, compare, is_shadow
from foldline.console.overview import Overview
from foldline.console.reading import ROLES, Search, readable
from foldline.console.rendering import render
from foldline.console.transcript import NumberedHistory
from foldline.errors import ConfigError
from foldline.store import Store, queries

T = TypeVar("T")
Query = Mapping[str, str]

_PERIODS, _USUAL_PERIOD = ("1", "7", "30", "90"), "30"  # in days
_ROWS, _ITEMS, _CALLS, _LARGEST, _CHARACTERS = 50, 100, 12, 5, 100_000
_LISTING = ("q", "account", "days", "before")


class Page(Generic[T]):
    """One page of a long list or text. `number` runs from 1 to `last`, and `start` is the index of its first row."""

    def __init__(self, rows: Sequence[T], wanted: str | None, size: int) -> None:
        self.total = len(rows)
        self.last = max(1, math.ceil(self.total / size))
        self.number = min(max(_number(wanted, 1), 1), self.last)
        self.start = (self.number - 1) * size
        self.rows = rows[self.start : self.start + size]


def conversations(store: Store, id: str, query: Query) -> str:
    database, search, account = store.database, query.get("q", "").strip()[:200], query.get("account", "")
    among, days = lookup.accounts(store, account) if account else None, _one_of(_PERIODS, query.get("days"))
    before, since = store.conversation(query.get("before", "")), lookup.days_back(int(days or _USUAL_PERIOD))
    found = queries.recent(database, _ROWS + 1, search=search, among=among, before=before)
    spent = queries.grouped_usage(database, ["account", "model"], since, among)
    accounts, models = (_totals_by(spent, dimension) for dimension in (0, 1))
    quotas = usage.quotas(store, since, among) if among else []
    return render(
        "conversations",
        {"from": urlencode({name: query[name] for name in _LISTING if query.get(name)})},
        conversations=found[:_ROWS],
        more=len(found) > _ROWS,
        paged=bool(before),
        search=search,
        account=account,
        shadow=queries.in_shadow(database, found),
        count=queries.count_conversations(database, among),
        checkpoints=queries.ids_starting(database, "checkpoints", search.lower(), _LARGEST) if search[5:] else [],
        days=days,
        period=days or _USUAL_PERIOD,
        periods=_PERIODS,
        total=queries.total(accounts),
        accounts=accounts,
        models=models,
        quotas=[(left["period"], usage.quota_left(left)) for left in quotas],
        shown=_ROWS if query.get("all") else _LARGEST,
    )


def conversation(store: Store, id: str, query: Query) -> str:
    found = Overview(store, lookup.conversation(store, id), _CALLS)
    steps = queries.steps(store.database, found.conversation.id)
    return render(
        "conversation",
        query,
        it=found.conversation,
        overview=found,
        chart=chart.Chart(steps, found.events, _number(query.get("turn"), len(steps))) if steps else None,
        events=Page(found.events[::-1], query.get("page"), _ROWS),
        lineage=Page(found.lineage, query.get("forks"), _ROWS),
    )


def history(store: Store, id: str, query: Query) -> str:
    found, filters = lookup.conversation(store, id), _filters(query)
    transcript, search = NumberedHistory(store, found), Search.of(filters["q"])
    numbers, at = transcript.find(search, filters["role"], filters["fate"]), _number(query.get("at"), 0)
    page = Page(numbers, str(numbers.index(at) // _ITEMS + 1) if at and at in numbers else query.get("page"), _ITEMS)
    checkpoint = transcript.archive.checkpoint
    return render(
        "history",
        query,
        it=found,
        notes=transcript.archive.notes,
        checkpoint=checkpoint,
        shadow=checkpoint and is_shadow(checkpoint),
        count=len(transcript.numbers),
        page=page,
        entries=transcript.entries(page.rows),
        filters=filters,
        search=search,
    )


def item(store: Store, id: str, query: Query) -> str:
    found, number = lookup.conversation(store, id), _number(query["number"], 10**9)
    transcript, filters = NumberedHistory(store, found), _filters(query)
    if number not in transcript.numbers:
        raise ConfigError("the archive of that conversation has no such item")
    [entry], checkpoint = transcript.entries([number]), transcript.archive.checkpoint
    return render(
        "item",
        query,
        it=found,
        numbers=transcript.numbers,
        story=transcript.story(number),
        shadow=checkpoint and is_shadow(checkpoint),
        filters=filters,
        **_whole(entry, query),
    )


def checkpoint(store: Store, id: str, query: Query) -> str:
    found, filters = lookup.checkpoint(store, id), _filters(query)
    comparison, search = compare(store, found), Search.of(filters["q"])

    def side(name: str, entries: list[Entry]) -> Page[tuple[int, Entry]]:
        wanted = [
            (place, entry)
            for place, entry in enumerate(entries, 1)
            if filters["fate"] in ("", entry.fate) and search.finds(entry.item, filters["role"])
        ]
        return Page(wanted, query.get(name), _ITEMS)

    siblings = queries.checkpoints(store.database, found.conversation)
    return render(
        "checkpoint",
        query,
        comparison=comparison,
        checkpoint=comparison.checkpoint,
        shadow=is_shadow(found),
        following=[each.id for each in siblings if each.previous == found.id],
        before=side("before", comparison.before),
        after=side("after", comparison.after),
        filters=filters,
        search=search,
    )


def checkpoint_item(store: Store, id: str, query: Query) -> str:
    comparison, place = compare(store, lookup.checkpoint(store, id)), _number(query["number"], 0)
    entries = comparison.before if query["side"] == "before" else comparison.after
    if not 1 <= place <= len(entries):
        raise ConfigError("that checkpoint has no such item")
    described = {"checkpoint": comparison.checkpoint, "side": query["side"], "place": place}
    return render("checkpoint_item", query, filters=_filters(query), **described | _whole(entries[place - 1], query))


def _whole(entry: Entry, query: Query) -> dict[str, object]:
    """An item's text comes in pages, and opens at the one with what was searched for."""
    text, search = readable(entry.item), Search.of(_filters(query)["q"])
    page = Page(text, query.get("page") or str(search.position(text) // _CHARACTERS + 1), _CHARACTERS)
    return {"entry": entry, "page": page, "search": search}


def _totals_by(
    spent: list[tuple[list[queries.Group], queries.UsageTotals]], dimension: int
) -> list[queries.UsageTotals]:
    """The costliest first."""
    parts, names = dict[str, list[queries.UsageTotals]](), dict[str, str]()
    for groups, part in spent:
        key, name = groups[dimension]
        parts.setdefault(key, []).append(part)
        names[key] = max(name, names.get(key, ""))
    totals = [replace(queries.total(each), key=key, name=names[key]) for key, each in parts.items()]
    return sorted(totals, key=lambda each: (queries.cost(each) or 0, each.input_tokens), reverse=True)


def _filters(query: Query) -> dict[str, str]:
    role, fate = _one_of(ROLES, query.get("role")), _one_of(fates.MEANINGS, query.get("fate"))
    return {"q": query.get("q", "").strip()[:200], "role": role, "fate": fate}


def _one_of(choices: Collection[str], given: str | None) -> str:
    return given if given and given in choices else ""


def _number(text: str | None, default: int) -> int:
    return int(text[:9]) if text and text.removeprefix("-").isdecimal() else default
