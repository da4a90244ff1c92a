"""Output for a terminal. Every string is made `visible` and wrapped as Text, so none is markup or an escape code."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from foldline.console.wording import one_line, visible

Cell = str | tuple[str, str]  # text, or text and its style

_PIPE_WIDTH = 1_000  # nothing is squeezed when a program reads it
# A spreadsheet would run these as formulas, or round them as numbers.
_NOT_READ_AS_TEXT = re.compile(r"\s*[=+@\uff1d\uff0b\uff0d\uff20'-]|[\t\n]|\s*[\d.,]+([eE][+-]?\d+)?\s*$")


def plain(text: str, style: str = "") -> Text:
    return Text(visible(text), style)


def say(text: str = "", style: str = "") -> None:
    Console().print(plain(text, style), soft_wrap=True)


def note(text: str) -> None:
    Console(stderr=True).print(plain(text, "yellow"), soft_wrap=True)


def heading(text: str) -> None:
    say(f"\n{text}", "bold")


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """A name that ends in > is aligned right; one that ends in ~ gives way on a narrow screen. Empty ones go."""
    cells = [[_cell(cell) for cell in row] for row in rows]
    used = [n for n in range(len(columns)) if any(row[n] for row in cells)]
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for name in (columns[n] for n in used):
        title = Text(name.rstrip(">~").upper(), no_wrap=True)
        grid.add_column(title, justify="right" if name.endswith(">") else "left", no_wrap=not name.endswith("~"))
    for row in cells:
        grid.add_row(*[row[n] for n in used])
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()))


def facts(rows: dict[str, str]) -> None:
    """Names with their values, leaving out those with none."""
    width = max(map(len, rows)) + 2
    for name, value in rows.items():
        if value:
            Console().print(plain(name.ljust(width), "dim") + plain(one_line(value)), soft_wrap=True)


def print_json(value: object) -> None:
    """In ASCII, so that it is safe on a terminal too."""
    print(json.dumps(value, indent=2, default=lambda part: part.hex() if isinstance(part, bytes) else asdict(part)))


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would take for something else gets an apostrophe in front. None is an empty cell."""

    def cell(value: object) -> object:
        if isinstance(value, str):
            return "'" * bool(_NOT_READ_AS_TEXT.match(value)) + visible(value)
        return f"{value:.9f}".rstrip("0").rstrip(".") if isinstance(value, float) else value

    csv.writer(sys.stdout, lineterminator="\n").writerows(map(cell, row) for row in rows)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how much is done, and of how much.

    The bar is on standard error, only if that is a terminal, and gone when done.
    """
    columns = TextColumn(doing), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    quiet = not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=quiet, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _cell(cell: Cell) -> Text:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(visible(text[:1_000].replace("\n", " ").replace("\t", " ")), style, no_wrap=True, overflow="ellipsis")
