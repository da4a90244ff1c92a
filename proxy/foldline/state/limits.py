"""How full a prompt is, and all that an overflow or a usage report may teach about that.

A window that an error states is learned at once. Any other overflow lowers the limit for its own request alone, and
is learned only when a smaller resend is accepted. A lesson holds for one tenant and model, and for half an hour, so
that a wrong one doesn't last. A request that holds content of unknown size teaches nothing surprising.
"""

from collections.abc import Sequence

import structlog
from cachetools import LRUCache, TTLCache

from foldline.codec.claude import token_ratio
from foldline.context import counting, decision, recall, sizes
from foldline.context.budgets import TokenBudget
from foldline.context.counting import ReportedUsage
from foldline.context.decision import Pressure
from foldline.context.sizes import NO_LIMIT, Size
from foldline.formats.items import Item, has_unseen, total_tokens
from foldline.formats.outcome import Outcome
from foldline.formats.overflow import Overflow
from foldline.state.prompt import Ceiling, Prompt
from foldline.upstream.windows import Window

log = structlog.get_logger()
Key = tuple[str, str]  # a tenant and a model

_LESSON_SECONDS = 1_800
_AFTER_OVERFLOW = 0.75
_LEAST_SUSPECT = 2_000  # tokens: an unexplained refusal of less is not taken for an overflow
_SURPRISE = 0.1  # a change in the ratio


def _key(prompt: Prompt) -> Key:
    return prompt.request.tenant, prompt.request.model


class Limits:
    """What has been learned of each model. Its caches aren't safe in threads, so only the event loop calls it."""

    def __init__(self) -> None:
        self._windows: TTLCache[Key, Window] = TTLCache(65_536, _LESSON_SECONDS)
        self._sizes: TTLCache[Key, Size] = TTLCache(65_536, _LESSON_SECONDS)
        self._has_lessons = False  # most processes never have any, and a TTLCache is slow to ask at every step
        self._suspected: TTLCache[Key, bool] = TTLCache(65_536, 86_400)
        self._largest_accepted: LRUCache[Key, int] = LRUCache(65_536)
        self._ratios: LRUCache[Key, float] = LRUCache(65_536)

    def ratio(self, key: Key) -> float:
        """The upstream's count, over Foldline's estimate."""
        return self._ratios.get(key) or token_ratio(key[1])

    def for_input(self, key: Key, stated: list[Window], output_cap: int) -> int | None:
        learned = self._has_lessons and self._windows.get(key)
        return min([each.for_input(output_cap) for each in [*stated, learned] if each], default=None)

    def size_limit(self, prompt: Prompt) -> Size:
        learned = self._sizes.get(_key(prompt), NO_LIMIT) if self._has_lessons else NO_LIMIT
        return learned.lowered(prompt.ceiling.size) if prompt.ceiling else learned

    def pressure(self, prompt: Prompt) -> Pressure:
        request, view, key = prompt.request, prompt.view, _key(prompt)
        ratio, fill = self.ratio(key), 0.0
        tokens = counting.corrected(prompt.estimate, ratio, request.conversation.reported, view.checkpoint_id, key[1])
        limits = [self.for_input(key, request.windows, request.envelope.output_cap), request.client_limit]
        limits.append(prompt.ceiling and prompt.ceiling.tokens)
        if any(most := self.size_limit(prompt)):
            size = prompt.size
            text_bytes = size.bytes - sum(item.media[1] for item in prompt.items())
            fill = size.share_of(most)
            limits.append(most.bytes and max(tokens * most.bytes // text_bytes, 1))  # media is dropped, not counted
        last_size = view.checkpoint.record.tokens_after if view.checkpoint else prompt.fixed
        pressure = Pressure(
            tokens, min(filter(None, limits), default=None), last_size, prompt.client_threshold, fill, ratio
        )
        if not request.price_step:
            return pressure
        counted = None if prompt.is_rough else view
        return decision.with_price_step(pressure, request.settings, request.price_step, prompt.fixed, counted)

    def budget(self, prompt: Prompt) -> TokenBudget:
        request = prompt.request
        fixed = (
            prompt.fixed + total_tokens(prompt.earlier_rounds) + recall.tool_tokens(request.format) * prompt.can_recall
        )
        used = sizes.size_of([*request.history.preamble, *prompt.earlier_rounds], request.envelope.size)
        return decision.budget(self.pressure(prompt), request.settings, fixed, self.size_limit(prompt).less(used))

    def suspects(self, prompt: Prompt) -> bool:
        """Whether the prompt's size could explain a refusal that names no cause."""
        return self.pressure(prompt).tokens > max(self._largest_accepted.get(_key(prompt), 0), _LEAST_SUSPECT - 1)

    def learn_from_overflow(self, prompt: Prompt, overflow: Overflow) -> Ceiling:
        """Returns the ceiling for the resend."""
        old = prompt.ceiling or Ceiling()
        is_unseen, tokens, size = old.is_blamed_on_unseen or has_unseen(prompt.view.items()), 0, old.size
        if overflow.measure == "tokens":
            stated = ReportedUsage("", "", prompt.estimate, 0 if is_unseen else overflow.input_tokens)
            sent, cap = self.pressure(prompt).tokens, prompt.request.envelope.output_cap
            tokens = self._guess(_key(prompt), overflow, stated, sent, cap)
        else:
            sent = getattr(prompt.size, overflow.measure)
            most = overflow.window if 0 < overflow.window < sent else max(int(sent * _AFTER_OVERFLOW), 1)
            size = size.lowered(Size(**{overflow.measure: most}))
        return Ceiling(min(filter(None, (tokens, old.tokens)), default=0), size, overflow.certain, is_unseen)

    def learn_window(self, prompt: Prompt, tokens: int) -> None:
        """The upstream stopped an answer at the end of the model's window."""
        self._learn(_key(prompt), Window(tokens))

    def learn_from_answer(self, prompt: Prompt, sent: int, reported: ReportedUsage | None) -> None:
        """The upstream took a prompt of `sent` tokens."""
        key, ceiling = _key(prompt), prompt.ceiling or Ceiling()
        shift = abs(reported.ratio - self.ratio(key)) if reported and reported.ratio else 0
        if (ceiling.tokens or shift > _SURPRISE) and (ceiling.is_blamed_on_unseen or has_unseen(prompt.view.items())):
            return
        if prompt.ceiling:
            self._confirm(key, ceiling, prompt.request.envelope.output_cap)
        self.accepted(key, sent, reported)

    def learn_from_own_call(
        self, key: Key, sent: Sequence[Item], estimate: int, outcome: Outcome, *, is_stated: bool
    ) -> None:
        """Only the client's own requests may overrule a stated window, or a size that has been accepted."""
        model, is_seen = key[1], not has_unseen(sent)
        tokens = round(estimate * self.ratio(key))
        if (overflow := outcome.overflow) and is_seen and overflow.measure == "tokens":
            guess = self._guess(key, overflow, ReportedUsage("", "", estimate, overflow.input_tokens), tokens, 0)
            if not is_stated and tokens > self._largest_accepted.get(key, 0):
                self._confirm(key, Ceiling(guess), 0)
        elif outcome.succeeded:
            reported = (
                ReportedUsage("", model, estimate, outcome.usage.input) if outcome.measures_input and is_seen else None
            )
            self.accepted(key, reported.reported if reported else tokens, reported)

    def accepted(self, key: Key, tokens: int, reported: ReportedUsage | None) -> None:
        if reported and (ratio := reported.ratio):
            self._ratios[key] = ratio
        if tokens > self._largest_accepted.get(key, 0):
            self._largest_accepted[key] = tokens
        if self._has_lessons and (lesson := self._windows.get(key)) and tokens > lesson.tokens:
            self._windows[key] = Window(tokens)

    def _guess(self, key: Key, overflow: Overflow, stated: ReportedUsage, tokens: int, output_cap: int) -> int:
        """Learns what the error states. Returns a guess at the limit, or 0 if it stated one."""
        if ratio := stated.ratio:
            self._ratios[key], tokens = ratio, stated.reported
        if overflow.window and overflow.window <= tokens + output_cap * overflow.shared:
            self._learn(key, Window(overflow.window, overflow.shared, proven=True))
            return 0
        fitted = self._largest_accepted.get(key, 0)
        return max(int(tokens * _AFTER_OVERFLOW), fitted if fitted < tokens * 0.97 else 0, 1)

    def _confirm(self, key: Key, ceiling: Ceiling, output_cap: int) -> None:
        if not (ceiling.is_certain or key in self._suspected):
            self._suspected[key] = True  # a passing fault would look the same, so it has to happen twice
            return
        if any(ceiling.size):
            self._has_lessons = True
            self._sizes[key] = self._sizes.get(key, NO_LIMIT).lowered(ceiling.size)
            log.warning("limit_learned", model=key[1], **self._sizes[key]._asdict())
        if ceiling.tokens:  # the cap may have been what overflowed, and it is this request's alone
            self._learn(key, Window(ceiling.tokens + output_cap, shared=bool(output_cap), proven=True))

    def _learn(self, key: Key, lesson: Window) -> None:
        self._has_lessons = True
        self._windows[key] = min(lesson, self._windows.get(key, lesson), key=lambda window: window.tokens)
        log.warning("limit_learned", model=key[1], limit=self._windows[key].tokens)
