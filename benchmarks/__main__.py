"""Run the cases and print one table. Ratios compare figures of the same run."""

import argparse
import resource
import sys
from functools import partial
from importlib.util import find_spec

import aiohttp
import uvloop

from benchmarks import targets
from benchmarks.cases import CASES
from benchmarks.client import BenchmarkError

_REPEATS, _QUICK_REPEATS, _QUICK_SHRINK = 10, 2, 10
_FAILURES = (BenchmarkError, aiohttp.ClientError, TimeoutError)
_COLUMNS = ("Foldline", "direct", "x direct", "peer", "x better", "added only", "a tenth", "x tenth")
_LEGEND = """
x direct    Foldline's figure over a direct call's
x better    how many times better than the peer; `added only` first takes the direct call from both
x tenth     Foldline's figure over its own at a tenth of the size: above 10 is worse than linear"""


def _arguments():
    listing = "\n".join(f"  {name:14}{case.about}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog=f"cases:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--peer", metavar="COMMAND|URL", help="CliffCompaction's program, or a running one's base URL")
    parser.add_argument("--upstream-port", type=int, help="where a peer given by URL expects its upstream")
    parser.add_argument("--quick", action="store_true", help="a tenth of each size and few repeats: only a check")
    parser.add_argument("--alone", action="store_true", help="measure Foldline only, with nothing to compare")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if (arguments.peer or "").startswith("http") and not arguments.upstream_port:
        parser.error("a peer given by URL needs --upstream-port")
    return arguments


async def _figures(case, origin, arguments):
    size, repeats = (case.size // _QUICK_SHRINK, _QUICK_REPEATS) if arguments.quick else (case.size, _REPEATS)
    runs = {"own": (targets.foldline, size), "direct": (targets.direct, size), "tenth": (targets.foldline, size // 10)}
    if arguments.peer:
        runs["peer"] = (partial(targets.peer, arguments.peer), size)
    figures = {}
    for name, (started, size) in runs.items():
        if name == "own" or (name in case.against and not arguments.alone):
            async with started(origin, case) as target:
                try:
                    figures[name] = await case.measure(target, size, repeats)
                except _FAILURES as error:
                    if name != "peer":
                        raise
                    print(f"the peer failed the next case: {error!r}", flush=True)
    return figures


def _ratio(above, below):
    return above / below if above and below and below > 0 else None


def _cells(measure, figures):
    own, direct, peer, tenth = (figures.get(name, {}).get(measure) for name in ("own", "direct", "peer", "tenth"))
    is_rate = measure.endswith("a second")
    better = _ratio(own, peer) if is_rate else _ratio(peer, own)
    added = _ratio(peer - direct, own - direct) if peer and direct and not is_rate else None
    values = (own, direct, _ratio(own, direct), peer, better, added, tenth, _ratio(own, tenth))
    return ["-" if value is None else f"{value:,.{0 if value >= 100 else 2}f}" for value in values]


def _print_row(case, measure, cells):
    print(f"{case:14}{measure:18}" + "".join(f"{cell:>11}" for cell in cells), flush=True)


async def _main(arguments):
    port, failed = arguments.upstream_port or targets.free_port(), False
    _print_row("case", "measure", _COLUMNS)
    async with targets.upstream(port):
        for name in arguments.cases or CASES:
            if CASES[name].intercepts and not find_spec("mitmproxy"):
                print(f"{name:14}skipped: needs Python 3.12 and the extra `intercept`")
                continue
            try:
                figures = await _figures(CASES[name], f"http://127.0.0.1:{port}", arguments)
            except _FAILURES as error:
                print(f"{name:14}failed: {error!r}", flush=True)
                failed = True
                continue
            for row, measure in enumerate(figures["own"]):
                _print_row("" if row else name, measure, _cells(measure, figures))
    print(_LEGEND)
    return failed


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.exit(uvloop.run(_main(_arguments())))
