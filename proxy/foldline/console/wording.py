"""Numbers, times and items in words, the same on a terminal and on a page."""

import re
import time

from foldline.formats.items import Item, Kind
from foldline.store import queries
from foldline.store.queries import net_saved
from foldline.store.records import DOLLAR, CheckpointInfo, Event, Totals

# Control codes, the marks that reorder text, and lone surrogates. Tabs and line feeds are harmless.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
NO_COMPARISON = "without Foldline it would have overflowed, so there is no run to compare with"
_KINDS = {Kind.USER: "user", Kind.ASSISTANT: "assistant", Kind.INSTRUCTION: "instruction", Kind.RESULT: "result"}


def visible(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    line = " ".join(text[: width * 8].split())
    return line if len(line) <= width else line[: width - 1] + "…"


def amount(count: float) -> str:
    """Three figures, as in 950, 12.3k and 4.56M."""
    rounded = float(f"{count:.3g}")
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(rounded) >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"


def money(billionths: int | None) -> str:
    """US dollars, as in $1,204.50, -$0.31 and $0.0042. None is a price that isn't known."""
    if billionths is None:
        return "unknown"
    dollars = abs(billionths) / DOLLAR
    if 0 < dollars < 0.00005:
        return "$0.0000"
    return f"{'-' * (billionths < 0)}${dollars:,.{4 if 0 < dollars < 0.1 else 2}f}"


def cost(totals: Totals) -> str:
    """All that was billed, with a + if some calls had no price."""
    known = queries.cost(totals)
    return money(known) + "+" * bool(known and totals.unpriced_calls)


def cost_parts(totals: Totals) -> str:
    parts = {
        "input": totals.input_cost,
        "cache reads": totals.cached_cost,
        "cache writes": totals.cache_write_cost,
        "output": totals.output_cost,
        "own calls": totals.own_cost,
    }
    return ", ".join(f"{money(part)} {name}" for name, part in parts.items() if part)


def oversize(turns: int) -> str:
    lost = f"{counted(turns, 'request')} would not have fitted without compaction"
    return f"{lost}. No saving is counted there, though all of Foldline's own calls are subtracted."


def has_no_comparison(conversation: Totals) -> bool:
    """It would have overflowed without Foldline, so what it took to go on is no loss against going without."""
    net = min(net_saved(conversation), queries.net_saved_cost(conversation) or 0)
    return bool(conversation.oversize_turns) and net < 0


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def share(part: float, whole: float) -> str:
    return f"{int(100 * part / whole)}%" if whole > 0 else "-"


def saved_share(totals: Totals, *, shadow: bool = False) -> str:
    """Net savings as a share of the input with no compaction. In shadow mode, that is the input that was billed."""
    return share(net_saved(totals, shadow=shadow), totals.input_tokens + (0 if shadow else totals.saved_tokens))


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(at))


def ago(at: float) -> str:
    seconds = time.time() - at
    for unit, size in (("d", 86_400), ("h", 3_600), ("m", 60)):
        if seconds >= size:
            return f"{int(seconds // size)}{unit} ago"
    return "just now"


def account(id: str, name: str) -> str:
    return name if name not in ("", id) else id[:8]


def cause(compaction: Event | CheckpointInfo) -> str:
    return ", ".join(filter(None, (compaction.trigger, compaction.reason, compaction.phase))).replace("_", " ")


def kind(item: Item) -> str:
    return _KINDS.get(item.kind) or ("call" if item.kind is Kind.CALL else item.type.replace("_", " ") or "item")
