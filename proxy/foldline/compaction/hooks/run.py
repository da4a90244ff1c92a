"""Run the operator's hooks around a compaction.

A hook is told counts and ids: no content and no credential. Its time and its reply are bounded, and whatever goes
wrong with it becomes a verdict, never an exception.
"""

import asyncio
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import aiohttp
import structlog
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from foldline.codec.jsonio import Json, dumps, printable
from foldline.compaction.hooks.delivery import HookError, deliver
from foldline.policy.hook import Hook
from foldline.policy.values import HookEvent, OnFailure

log = structlog.get_logger()

Stop = Literal["", "compaction", "turn"]

_LONGEST_REASON = 1_000
_EVENT_NAMES = {"pre_compact": "PreCompact", "post_compact": "PostCompact"}
_ON_FAILURE: dict[OnFailure, Stop] = {"continue": "", "stop_compaction": "compaction", "stop_turn": "turn"}
_WEAKEST_FIRST = ("", "compaction", "turn")


@dataclass(frozen=True)
class Verdict:
    """What the hooks decided: whether to stop, and what to keep."""

    stop: Stop = ""
    reason: str = ""
    keep: tuple[str, ...] = ()
    failures: int = 0

    def __add__(self, later: "Verdict") -> "Verdict":
        strongest = max(self, later, key=lambda verdict: _WEAKEST_FIRST.index(verdict.stop))
        return Verdict(strongest.stop, strongest.reason, self.keep + later.keep, self.failures + later.failures)


async def run_hooks(hooks: Sequence[Hook], event: HookEvent, facts: Json, session: aiohttp.ClientSession) -> Verdict:
    """Every hook of the event runs, in order, so that one which stops can't hide an attempt from one which audits."""
    verdict = Verdict()
    for number, hook in enumerate(hooks):
        if hook.event != event:
            continue
        try:
            named = {"hook_event_name": _EVENT_NAMES[event], "cwd": str(hook.folder), "transcript_path": None}
            async with asyncio.timeout(hook.timeout):
                verdict += _read_reply(await deliver(hook, dumps(named | facts), session))
        except Exception as error:
            cause, stop = _cause(error, hook), _ON_FAILURE[hook.on_failure]
            log.warning("hook_failed", hook=number, hook_event=event, cause=cause, on_failure=hook.on_failure)
            verdict += Verdict(stop, f"a {event} hook failed: {cause}" if stop else "", failures=1)
    return verdict


def _cause(error: Exception, hook: Hook) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {hook.timeout:g} s"
    if isinstance(error, OSError) and error.errno and not isinstance(error, aiohttp.ClientSSLError):
        return os.strerror(error.errno) if error.errno > 0 else "its host name can't be resolved"
    # A library's message may hold the webhook's address, which is often a secret itself.
    return str(error) if isinstance(error, HookError) else type(error).__name__


class _Addition(BaseModel):
    """The part of a hook's answer that adds text."""

    model_config = ConfigDict(strict=True, alias_generator=lambda name: to_camel(name.rstrip("_")))

    additional_context: str | None = None


class _Reply(_Addition):
    """A hook's whole answer, as JSON."""

    continue_: bool | None = None
    stop_reason: str | None = None
    decision: Literal["block", "approve", "allow"] | None = None
    reason: str | None = None
    hook_specific_output: _Addition | None = None


def _read_reply(data: bytes) -> Verdict:
    """Anything unclear is a failure, or a guard that misspoke would be taken to agree."""
    try:
        reply = _Reply.model_validate(json.loads(data.strip() or b"{}"))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise HookError(f"its reply has a bad {field}" if field else "its reply is not a JSON object") from None
    except (ValueError, RecursionError):
        raise HookError("its reply is not JSON") from None
    texts = (part.additional_context for part in (reply, reply.hook_specific_output) if part)
    keep = tuple(dict.fromkeys(printable(text) for text in texts if text and text.strip()))
    stop: Stop = "turn" if reply.continue_ is False else "compaction" if reply.decision == "block" else ""
    reason = (reply.stop_reason or reply.reason or f"a hook stopped the {stop}") if stop else ""
    return Verdict(stop, printable(reason[:_LONGEST_REASON]), keep)
