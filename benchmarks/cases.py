"""What is measured. A measure takes a target, the case's size and a number of repeats, and returns figures by name."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import median, quantiles

from benchmarks import histories, targets
from benchmarks.client import BenchmarkError, Conversation
from benchmarks.histories import history
from benchmarks.whole_histories import MovingTail

KB, MB = 1_000, 1_000_000
WINDOW, NO_LIMIT = 128_000, 100_000_000
_WARM_UP = 3
_MANUAL = {"x-foldline-compact": "now"}


@dataclass(frozen=True)
class Case:
    about: str
    measure: Callable
    size: int = 0  # 0: it has no size, so no run at a tenth
    against: tuple[str, ...] = ("direct", "peer", "tenth")
    window: int = WINDOW
    options: tuple[str, ...] = ()
    postgres: bool = False
    intercepts: bool = False  # through mitmproxy, in plain HTTP as all else here is


def _items(seed, size, output):
    return history(seed, **{"count" if output is histories.tiny else "size": size}, output=output)


async def _warmed(target, items, style="history"):
    conversation = Conversation(target, items, style)
    for _ in range(_WARM_UP):
        await conversation.step()
    return conversation


async def _timed(target, steps, name="step"):
    cpu = target.cpu_ms()
    times = [await step() for step in steps]
    return {f"{name}, ms": median(times), "CPU a step, ms": (target.cpu_ms() - cpu) / len(times) or None}


async def warm(target, size, repeats, style="history"):
    conversation = await _warmed(target, history(0, size=size), style)
    return await _timed(target, [partial(conversation.step, size=200)] * 10 * repeats)


async def moving_tail(target, size, repeats, format):
    conversation = MovingTail(target, format, size)
    await _run(conversation, _WARM_UP)
    return await _timed(target, [conversation.step] * 10 * repeats)


async def events(target, size, repeats):
    conversation = await _warmed(target, history(0, size=KB))
    return await _timed(target, [partial(conversation.step, {"x-bench-events": str(size)})] * 4 * repeats)


async def cold(target, size, repeats, output=histories.code):
    await _warmed(target, history("warm", size=KB))
    times = []
    for seed in range(max(repeats // 3, 1)):
        conversation = Conversation(target, _items(seed, size, output))
        times.append(await conversation.step())
    later = [await conversation.step() for _ in range(2 * repeats)]
    return {"cold step, ms": median(times), "next steps, ms": median(later), "peak, MB": target.megabytes("VmHWM")}


async def moved(target, size, repeats):
    """The first step on a process that has only the store. The peer keeps no state, so it takes an ordinary one."""
    conversation, times = await _warmed(target, history(0, size=size)), []
    for _ in range(max(repeats // 2, 1)):
        await asyncio.sleep(0.5)  # for the last batch
        async with target.replica() if target.replica else nullcontext(target) as other:
            await _warmed(other, history("warm", size=KB))
            conversation.move_to(other)
            times.append(await conversation.step())
            await asyncio.sleep(0.5)
    return {"step, ms": median(times)}


async def compacting(target, size, repeats, summary_ms=0):
    """The step that waits for a summary and installs it, without the time that the summary is told to take."""
    conversations = [await _warmed(target, history(seed, size=size)) for seed in range(repeats)]
    headers = _MANUAL | {"x-bench-summary-ms": str(summary_ms)}
    figures = await _timed(target, [partial(conversation.step, headers) for conversation in conversations])
    if target.is_foldline and any(conversation.window == "0" for conversation in conversations):
        raise BenchmarkError("a step did not compact")
    return figures | {"step, ms": figures["step, ms"] - summary_ms * target.is_foldline}


async def growing(target, size, repeats):
    """A conversation that grows by itself, so its summaries are prepared ahead."""
    conversation, installs = await _warmed(target, history(0, size=size)), []
    while len(installs) < repeats:
        before, elapsed = conversation.window, await conversation.step(size=8 * KB)
        installs += [elapsed] * (conversation.window != before)
        await asyncio.sleep(0.02)  # the tool runs
    return {"step, ms": median(installs), "worst, ms": max(installs)}


async def long_life(target, size, repeats):
    """The CPU time of a step, compactions included, early and late. A chain, so that the client resends nothing."""
    conversation, figures, stretch = await _warmed(target, history(0, size=KB), "chain"), {}, size // 10
    for tenth in range(10):
        cpu = target.cpu_ms()
        for _ in range(stretch):
            await conversation.step(size=2 * KB)
        if tenth in (1, 9):
            figures[f"CPU {'early' if tenth == 1 else 'late'}, ms"] = (target.cpu_ms() - cpu) / stretch
    await asyncio.sleep(1)  # for the last batch
    return figures | {"store / history": target.store_bytes() / (size * 2 * KB)}


async def recall(target, size, repeats):
    """A step fails if the call to recall reaches the client."""
    conversation = await _warmed(target, history(0, size=size))
    await conversation.step(_MANUAL)
    headers = [{"x-bench-recall": f"call_recall_{number:04}"} for number in range(repeats)]
    return await _timed(target, [partial(conversation.step, each) for each in headers])


async def _run(conversation, steps):
    return [await conversation.step() for _ in range(steps)]


async def crowd(target, size, repeats, shares_connections=False):
    """Agents keep a connection each, and so a worker. A gateway's pool sends each step to any."""
    async with AsyncExitStack() as stack:
        conversations = []
        for seed in range(size):
            session = target.session if shares_connections else await stack.enter_async_context(targets.new_session())
            conversations.append(Conversation(replace(target, session=session), history(seed, size=300 * KB)))
        await asyncio.gather(*(_run(conversation, repeats) for conversation in conversations))  # to warm up
        started, cpu = time.perf_counter(), target.cpu_ms()
        await asyncio.gather(*(_run(conversation, repeats) for conversation in conversations))
        rate, cpu = size * repeats / (time.perf_counter() - started), (target.cpu_ms() - cpu) / (size * repeats)
    return {"steps a second": rate, "CPU a step, ms": cpu or None, "memory, MB": target.megabytes()}


async def neighbours(target, size, repeats):
    """200 small conversations take turns, four at a time, for as long as a cold history is in hand."""
    small, times = [await _warmed(target, history(f"small {seed}", size=2 * KB)) for seed in range(20 * repeats)], []

    async def take_turns(conversations, large):
        while not large.done():
            conversations.append(conversations.pop(0))
            times.append(await conversations[0].step(size=50))
            await asyncio.sleep(0.005)

    for seed in range(max(repeats // 3, 1)):
        large = asyncio.create_task(Conversation(target, history(seed, size=size)).step())
        await asyncio.gather(large, *(take_turns(small[lane::4], large) for lane in range(4)))
    p99 = quantiles(times, n=100, method="inclusive")[-1]
    return {"small p50, ms": median(times), "small p99, ms": p99, "small worst, ms": max(times)}


async def streams(target, size, repeats):
    held = []
    try:
        for seed in range(size):
            conversation = Conversation(target, history(seed, size=2 * KB))
            held.append(await conversation.open(conversation.body(), {"x-bench-hold": "1"}))
            await held[-1].content.readany()
        return {"memory, MB": target.megabytes()}
    finally:
        for answer in held:
            answer.close()


async def endurance(target, size, repeats):
    """Conversations of 100 steps, one after another, each through several checkpoints."""
    memory = []
    for seed in range(max(size // 100, 2)):
        await _run(Conversation(target, history(seed, size=20 * KB)), 100)
        memory.append(target.megabytes())
    marks = {"a quarter": len(memory) // 4, "half": len(memory) // 2, "the end": -1}
    return {f"at {name}, MB": memory[at] for name, at in marks.items()}


async def bounded(target, size, repeats):
    idle = target.megabytes()
    for seed in range(size):
        await _run(Conversation(target, history(seed, size=300 * KB)), 2)
    return {"over idle, MB": target.megabytes() - idle}


async def screenshots(target, size, repeats):
    """A computer-use history that grows to `size` screenshots, five a request, through several checkpoints."""
    conversation, rng, times = await _warmed(target, history(0, size=KB)), random.Random(0), []
    idle = target.megabytes()
    for taken in range(1, size + 1):
        conversation.add(histories.screenshot_step(rng))
        if taken % 5 == 0 or taken == size:
            times.append(await conversation.step())
    await asyncio.sleep(repeats / 5)  # for a summary that was begun ahead of need
    memory = {"idle, MB": idle, "peak, MB": target.megabytes("VmHWM"), "at rest, MB": target.megabytes()}
    return {"last steps, ms": median(times[-5:]), **memory}


async def start(target, size, repeats):
    figures = {"ready, ms": target.ready_ms, "idle, MB": target.megabytes()}
    figures["first step, ms"] = await Conversation(target, history(0, size=2 * KB)).step()
    return figures | ({"--help, ms": median(targets.help_ms() for _ in range(repeats))} if target.is_foldline else {})


def _door(style, about, **options):
    against = ("direct", "peer", "tenth") if style in ("history", "stored") else ("direct", "tenth")
    return Case(f"300 KB, {about}", partial(warm, style=style), 300 * KB, against, **options)


_SMALL_CACHE = ("--cache-mb", "16")
_POOLED = partial(crowd, shares_connections=True)
_SLOW_SUMMARY = partial(compacting, summary_ms=200)
CASES = {
    "2kb": Case("a short history", warm, 2 * KB, ("direct", "peer")),
    "http": _door("history", "store false"),
    "1mb": Case("1 MB, past a checkpoint", warm, MB),
    "10mb": Case("10 MB, past a checkpoint", warm, 10 * MB),
    "10mb-whole": Case("10 MB, forwarded whole", warm, 10 * MB, window=NO_LIMIT),
    "tail": Case("1 MB, with a moving reminder", partial(moving_tail, format="responses"), MB),
    "chat": Case("1 MB of Chat Completions, with a moving reminder", partial(moving_tail, format="chat"), MB),
    "messages": Case("1 MB of Messages, with a moving cache marker", partial(moving_tail, format="messages"), MB),
    "events": Case("an answer of 2,000 events", events, 2_000),
    "stored": _door("stored", "store at its default"),
    "chain": _door("chain", "previous_response_id"),
    "websocket": _door("websocket", "over a WebSocket"),
    "mitm": _door("history", "store false, through mitmproxy", intercepts=True),
    "mitm-events": Case("2,000 events, through mitmproxy", events, 2_000, intercepts=True),
    "pg-http": _door("history", "store false, Postgres", postgres=True),
    "pg-stored": _door("stored", "store at its default, Postgres", postgres=True),
    "pg-chain": _door("chain", "previous_response_id, Postgres", postgres=True),
    "cold": Case("10 MB never seen, counted and compacted", cold, 10 * MB),
    "cold-economy": Case("the same, with no summary", cold, 10 * MB, options=("--policy", "economy")),
    "cold-whole": Case("10 MB never seen, forwarded whole", cold, 10 * MB, window=NO_LIMIT),
    "images": Case("10 MB of images", partial(cold, output=histories.image), 10 * MB, window=NO_LIMIT),
    "screenshots": Case("a history growing to 250 screenshots, 125 MB", screenshots, 250, ("direct", "tenth"), 16_000),
    "japanese": Case("10 MB of Japanese", partial(cold, output=histories.japanese), 10 * MB),
    "tiny": Case("50,000 tiny items", partial(cold, output=histories.tiny), 50_000),
    "install": Case("the step that installs a summary prepared ahead", growing, 300 * KB, ()),
    "compact": Case("a step that waits for a summary, less its 200 ms", _SLOW_SUMMARY, 300 * KB, ("direct", "tenth")),
    "compact-now": Case("the same, with a summary that takes no time", compacting, 300 * KB, ("direct", "tenth")),
    "long": Case("a conversation of 5,000 steps", long_life, 5_000, ()),
    "restart": Case("10 MB with a checkpoint, on a new process", moved, 10 * MB, ("peer",)),
    "recall": Case("a recall in 10 MB", recall, 10 * MB, ("tenth",)),
    "crowd": Case("200 conversations of 300 KB at once", crowd, 200),
    "crowd-2": Case("the same, on two workers", crowd, 200, ("direct",), options=("--workers", "2")),
    "crowd-pooled": Case("the same, behind a pool", _POOLED, 200, (), options=("--workers", "2")),
    "neighbours": Case("small steps beside a cold 10 MB", neighbours, 10 * MB),
    "streams": Case("1,000 open streams", streams, 1_000, ("peer", "tenth")),
    "endurance": Case("20,000 steps, --cache-mb 16", endurance, 20_000, (), 16_000, _SMALL_CACHE),
    "bounded": Case("500 histories of 300 KB, --cache-mb 16", bounded, 500, ("tenth",), options=_SMALL_CACHE),
    "start": Case("starting up", start, against=("peer",)),
}
