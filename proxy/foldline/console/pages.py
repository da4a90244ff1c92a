"""The dashboard's pages. Each reads the store and returns HTML, so each runs in a thread. Each has a bounded size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

import jinja2

from foldline.console import chart, lookup, wording
from foldline.console.archive import read_archive
from foldline.console.comparison import compare
from foldline.console.overview import overview
from foldline.store import Store, queries

T = TypeVar("T")
Query = Mapping[str, str]

_DAYS = 30
_ROWS, _ITEMS, _CALLS, _ACCOUNTS = 50, 100, 12, 5


@dataclass(slots=True)
class Page(Generic[T]):
    """One page of a long list. `number` runs from 1 to `last`, and `start` is the index of its first row."""

    rows: Sequence[T]
    number: int
    last: int
    start: int
    total: int


def render(template: str, **values: object) -> str:
    return wording.visible(_templates().get_template(f"{template}.html").render(values))


def conversations(store: Store, id: str, query: Query) -> str:
    database, search = store.database, query.get("q", "").strip()[:200]
    before = store.conversation(query.get("before", ""))
    found = queries.recent(database, _ROWS + 1, search=search, before=before)
    accounts = queries.usage(database, "account", lookup.days_back(_DAYS))
    return render(
        "conversations",
        conversations=found[:_ROWS],
        more=len(found) > _ROWS,
        paged=bool(before),
        search=search,
        shadow=queries.in_shadow(database, found),
        count=queries.count_conversations(database),
        days=_DAYS,
        total=queries.total(accounts),
        accounts=sorted(accounts, key=lambda usage: -usage.input_tokens)[:_ACCOUNTS],
        all_accounts=len(accounts),
    )


def conversation(store: Store, id: str, query: Query) -> str:
    found = overview(store, lookup.conversation(store, id), _CALLS)
    steps = queries.steps(store.database, found.conversation.id)
    return render(
        "conversation",
        it=found.conversation,
        overview=found,
        chart=chart.chart(steps, found.events, _number(query.get("turn"), len(steps))) if steps else None,
        events=_page(found.events[::-1], query.get("page"), _ROWS),
        lineage=_page(found.lineage, query.get("forks"), _ROWS),
    )


def history(store: Store, id: str, query: Query) -> str:
    found = lookup.conversation(store, id)
    archive = read_archive(store, found)
    page = _page(archive.items(), query.get("page"), _ITEMS)
    return render("history", it=found, notes=archive.notes, page=page, items=page.rows)


def checkpoint(store: Store, id: str, query: Query) -> str:
    comparison = compare(store, lookup.checkpoint(store, id))
    info = comparison.checkpoint
    following = [each.id for each in queries.checkpoints(store.database, info.conversation) if each.previous == info.id]
    return render(
        "checkpoint",
        comparison=comparison,
        checkpoint=info,
        following=following,
        before=_page(comparison.before, query.get("before"), _ITEMS),
        after=_page(comparison.after, query.get("after"), _ITEMS),
    )


def _page(rows: Sequence[T], wanted: str | None, size: int) -> Page[T]:
    last = max(1, -(-len(rows) // size))
    number = min(max(_number(wanted, 1), 1), last)
    start = (number - 1) * size
    return Page(rows[start : start + size], number, last, start, len(rows))


def _number(text: str | None, default: int) -> int:
    return int(text[:9]) if text and text.isdecimal() else default


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"words": wording, "plot": chart, "net_saved": queries.net_saved}
    environment.filters |= {"amount": wording.amount, "exact": "{:,}".format, "line": wording.one_line}
    return environment
