"""Replay files under several policies, and set the bills side by side."""

import gzip
import itertools
import zlib
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from foldline import logs
from foldline.codec.jsonio import Json
from foldline.console import terminal
from foldline.console.wording import amount, counted, one_line, share, visible
from foldline.errors import ConfigError
from foldline.formats.transcripts.reading import parse_transcript
from foldline.policy import load_policy
from foldline.replay.prices import EXAMPLE_RATES, ChosenPrices, choose_prices
from foldline.replay.retention import Retention
from foldline.replay.transcript import SUMMARY_TOKENS, Bill, Replay

_COLUMNS = ("policy~", "failed>", "compactions>", "peak>", "input>", "cached>", "cost>", "saved>")
_RETENTION_COLUMNS = ("policy~", "names missed>", "blind edits>", "answers kept>", "user's words kept>")


@dataclass(frozen=True)
class ReplayedFile:
    """One transcript, with a bill for each policy."""

    file: Path
    replay: Replay
    prices: ChosenPrices
    bills: list[Bill]  # the first is with no proxy


async def compare(
    files: list[Path], policy_names: list[str], window: int | None, rates: dict[str, float]
) -> list[ReplayedFile]:
    """Every file and policy is read before any is replayed, so a bad one is reported at once."""
    policies = {name: load_policy(name, check_hooks=False) for name in policy_names}
    replays = [(file, _load(file, window)) for file in files]
    logs.configure("error")
    comparisons, done = [], itertools.count(1)
    total = len(policies) * sum(len(replay.steps) for _, replay in replays)
    with terminal.progress("Replaying") as progress:
        for file, replay in replays:
            chosen = choose_prices(rates, replay.model, list(policies.values()))
            bills = [
                await replay.under(policy, name, chosen.prices, lambda: progress(next(done), total))
                for name, policy in policies.items()
            ]
            comparisons.append(ReplayedFile(file, replay, chosen, [replay.without_proxy(chosen.prices), *bills]))
    return comparisons


def _load(file: Path, window: int | None) -> Replay:
    try:
        data = file.read_bytes()
        return Replay(parse_transcript(gzip.decompress(data) if file.suffix.lower() == ".gz" else data), window)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        cause: str | None = "is not a whole gzip file"
    except OSError as error:
        cause = error.strerror
    except ValueError as error:
        cause = str(error)
    except RecursionError:
        cause = "is nested too deeply"
    raise ConfigError(visible(one_line(f"{file}: {cause}", 5_000)))


def as_json(comparisons: list[ReplayedFile], rates: dict[str, float]) -> Json:
    def entry(each: ReplayedFile) -> Json:
        bills = [asdict(bill) | {"cost": round(bill.cost, 6)} for bill in each.bills]
        names = {"file": str(each.file), "model": each.replay.model, "window": each.replay.window}
        return names | {"prices": each.prices.as_json(), "results": bills}

    return {"prices": EXAMPLE_RATES | rates, "transcripts": [entry(each) for each in comparisons]}


def print_tables(comparisons: list[ReplayedFile]) -> None:
    for each in comparisons:
        terminal.heading(f"{each.file}: {counted(len(each.replay.steps), 'step')}, window {each.replay.window:,}")
        _print_bills(each.bills)
        terminal.say(str(each.prices), "dim")
    if len(comparisons) > 1:
        terminal.heading(f"All {len(comparisons)} transcripts")
        _print_bills([_total(bills) for bills in zip(*(each.bills for each in comparisons), strict=True)])
    terminal.say(f"\nFoldline's own calls are included, with summaries of up to {SUMMARY_TOKENS:,} tokens.", "dim")
    terminal.say("With no proxy, a step past the window fails, and is billed as a full window.", "dim")


def _total(bills: tuple[Bill, ...]) -> Bill:
    names = asdict(bills[0]).keys() - {"policy", "retention", "peak_tokens"}
    sums = {name: sum(getattr(bill, name) for bill in bills) for name in names}
    retention = Retention(*map(sum, zip(*(astuple(bill.retention) for bill in bills), strict=True)))
    return Bill(bills[0].policy, peak_tokens=max(bill.peak_tokens for bill in bills), retention=retention, **sums)


def _print_bills(bills: list[Bill]) -> None:
    unproxied = bills[0].cost

    def row(bill: Bill) -> list[str]:
        # Nothing is saved against a request that couldn't have been sent, or by one that failed.
        cost, is_comparable = bill.cost, bill.policy and not (bill.failed or bills[0].failed)
        return [
            bill.policy or "no proxy",
            *map(amount, (bill.failed, bill.compactions, bill.peak_tokens, bill.input_tokens)),
            share(bill.cached_tokens, bill.input_tokens),
            f"${cost:,.2f}" if unproxied >= 1 else f"${cost:.4f}",
            share(unproxied - cost, unproxied) if is_comparable else "",
        ]

    terminal.table(_COLUMNS, map(row, bills))
    if judged := [bill for bill in bills if any(astuple(bill.retention))]:
        terminal.say("")
        terminal.table(_RETENTION_COLUMNS, map(_retention_row, judged))


def _retention_row(bill: Bill) -> list[str]:
    kept = bill.retention
    shares = [
        (kept.names_lost, kept.names),
        (kept.edits_blind, kept.edits),
        (kept.answer_lines - kept.answer_lines_lost, kept.answer_lines),
        (kept.user_messages - kept.user_messages_lost, kept.user_messages),
    ]
    return [bill.policy or "", *(f"{part / whole:.1%}" if whole else "-" for part, whole in shares)]
