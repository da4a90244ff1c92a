"""Replay files under several policies, and set the bills side by side."""

import asyncio
import functools
import gzip
import zlib
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from foldline import logs
from foldline.codec.jsonio import Json
from foldline.console import terminal
from foldline.console.wording import amount, counted, one_line, share, visible
from foldline.errors import ConfigError
from foldline.formats.transcripts.reading import parse_transcript
from foldline.policy import Policy, load_policy
from foldline.replay.retention import Retention
from foldline.replay.transcript import SUMMARY_TOKENS, Bill, Prices, Replay

_COLUMNS = ("policy~", "failed>", "compactions>", "peak>", "input>", "cached>", "cost>", "saved>")
_RETENTION_COLUMNS = ("policy~", "names missed>", "blind edits>", "answers kept>", "user's words kept>")


@dataclass(frozen=True)
class ReplayedFile:
    """One transcript, with a bill for each policy."""

    file: Path
    replay: Replay
    bills: list[Bill]  # the first is with no proxy


def compare(files: list[Path], policy_names: list[str], window: int | None) -> list[ReplayedFile]:
    """Every file and policy is read before any is replayed, so a bad one is reported at once."""
    policies = {name: load_policy(name, check_hooks=False) for name in policy_names}
    replays = [(file, _load(file, window)) for file in files]
    logs.configure("error")
    return asyncio.run(_run(replays, policies))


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


async def _run(replays: list[tuple[Path, Replay]], policies: dict[str, Policy]) -> list[ReplayedFile]:
    comparisons = []
    with terminal.progress() as progress:
        task = progress.add_task("Replaying", total=len(policies) * sum(len(replay.steps) for _, replay in replays))
        advance = functools.partial(progress.advance, task)
        for file, replay in replays:
            bills = [await replay.under(policy, name, advance) for name, policy in policies.items()]
            comparisons.append(ReplayedFile(file, replay, [replay.without_proxy(), *bills]))
    return comparisons


def as_json(comparisons: list[ReplayedFile], prices: Prices) -> Json:
    def entry(each: ReplayedFile) -> Json:
        bills = [asdict(bill) | {"cost": round(bill.cost(prices), 6)} for bill in each.bills]
        return {"file": str(each.file), "model": each.replay.model, "window": each.replay.window, "results": bills}

    return {"prices": asdict(prices), "transcripts": [entry(each) for each in comparisons]}


def print_tables(comparisons: list[ReplayedFile], prices: Prices) -> None:
    for each in comparisons:
        terminal.heading(f"{each.file}: {counted(len(each.replay.steps), 'step')}, window {each.replay.window:,}")
        _print_bills(each.bills, prices)
    if len(comparisons) > 1:
        terminal.heading(f"All {len(comparisons)} transcripts")
        _print_bills([_total(bills) for bills in zip(*(each.bills for each in comparisons), strict=True)], prices)
    rates = f"${prices.input:g} input, ${prices.cached:g} cached, ${prices.output:g} output"
    terminal.say(f"\nEstimated at {rates} a million tokens.", "dim")
    terminal.say(f"Foldline's own calls are included, with summaries of up to {SUMMARY_TOKENS:,} tokens.", "dim")
    terminal.say("With no proxy, a step past the window fails, and is billed as a full window.", "dim")


def _total(bills: tuple[Bill, ...]) -> Bill:
    names = asdict(bills[0]).keys() - {"policy", "retention", "peak_tokens"}
    sums = {name: sum(getattr(bill, name) for bill in bills) for name in names}
    retention = Retention(*map(sum, zip(*(astuple(bill.retention) for bill in bills), strict=True)))
    return Bill(bills[0].policy, peak_tokens=max(bill.peak_tokens for bill in bills), retention=retention, **sums)


def _print_bills(bills: list[Bill], prices: Prices) -> None:
    unproxied = bills[0].cost(prices)

    def row(bill: Bill) -> list[str]:
        cost = bill.cost(prices)
        return [
            bill.policy or "no proxy",
            *map(amount, (bill.failed, bill.compactions, bill.peak_tokens, bill.input_tokens)),
            share(bill.cached_tokens, bill.input_tokens),
            f"${cost:,.2f}" if unproxied >= 1 else f"${cost:.4f}",
            share(unproxied - cost, unproxied)
            if bill.policy and not bill.failed
            else "",  # a failed step costs nothing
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
