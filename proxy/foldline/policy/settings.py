"""What a policy decides for one request. The policy reference is generated from these descriptions."""

from datetime import UTC, datetime, timedelta

from pydantic import Field, field_validator

from foldline.policy.hook import Hook
from foldline.policy.table import Table, unknown
from foldline.policy.values import (
    Dollars,
    Flag,
    Growth,
    OptionalDollars,
    OptionalGrowth,
    OptionalText,
    OptionalTokens,
    Pattern,
    PeriodChoice,
    ProducerChoice,
    Share,
    Text,
    Tokens,
)

CLIENT_CONTROLS = ("manual", "truncation", "context_management")


class Budgets(Table):
    """Tokens for each part of a replacement. Each shrinks in a small window."""

    user_messages: Tokens = Field(default=20_000, description="The user's own messages, word for word.")
    answers: Tokens = Field(default=4_000, description="The model's answers between them. 0 keeps none.")
    plan: Tokens = Field(default=8_000, description="The plan, to-do list, skills and tasks that came through tools.")
    in_hand: Tokens = Field(default=8_000, description="The files or records being worked on. 0 leaves them out.")
    recent_steps: Tokens = Field(default=4_000, description="The latest steps, word for word. 0 keeps none.")
    baseline: Tokens = Field(default=1_500, description="Files, commands, errors, plan and approvals. 0 leaves it out.")
    index: Tokens = Field(default=1_500, description="The paths, symbols and ids seen so far. 0 leaves it out.")
    summary: Tokens = Field(default=4_000, description="The model's summary; a longer one is cut.")

    @property
    def remembers(self) -> bool:
        """Whether any part is made from the stored memory."""
        return bool(self.plan or self.in_hand or self.baseline or self.index)


class Quota(Table):
    """Input and output tokens, or what they cost in US dollars. Foldline's own calls count."""

    conversation: OptionalTokens = Field(default=None, description="Tokens for a conversation with all its forks.")
    conversation_usd: OptionalDollars = Field(default=None, description="The same in dollars.")
    account: OptionalTokens = Field(default=None, description="Tokens for an account in each period.")
    account_usd: OptionalDollars = Field(default=None, description="The same in dollars.")
    period: PeriodChoice = Field(default="day", description="The account quota's calendar period, in UTC.")

    @property
    def limits_conversation(self) -> bool:
        return self.conversation is not None or self.conversation_usd is not None

    @property
    def limits_account(self) -> bool:
        return self.account is not None or self.account_usd is not None

    @property
    def is_set(self) -> bool:
        return self.limits_account or self.limits_conversation

    @property
    def is_in_money(self) -> bool:
        return self.account_usd is not None or self.conversation_usd is not None

    @property
    def as_json(self) -> str:
        """As the store records it: empty if no quota is set."""
        return self.model_dump_json(exclude_none=True) if self.is_set else ""

    def period_start(self) -> float:
        hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
        day = hour.replace(hour=0)
        starts = {"hour": hour, "day": day, "week": day - timedelta(days=day.weekday()), "month": day.replace(day=1)}
        return starts[self.period].timestamp()


class Settings(Table):
    """What applies to a request."""

    compact_at: Share = Field(default=0.85, description="Compact when a request reaches this share of the limit.")
    avoid_price_step: Flag = Field(
        default=True, description="Compact before the size at which the model's price rises, unless a window is set."
    )
    compact_after: OptionalGrowth = Field(
        default=None, description="Also compact after this many tokens of growth since the last checkpoint."
    )
    background: Flag = Field(
        default=True, description="Prepare summaries ahead of need, so that no request waits for one."
    )
    producer: ProducerChoice = Field(default="summary", description="What makes a checkpoint's material.")
    summary_model: OptionalText = Field(
        default=None, description="The model that summarises. Default: the request's own."
    )
    summary_prompt: OptionalText = Field(default=None, description="Replaces Foldline's request for a summary.")
    summary_calls: int = Field(
        default=8, ge=1, le=64, strict=True, description="The most calls for a history that no one request can hold."
    )
    budgets: Budgets = Field(default=Budgets(), description="How large each part of a replacement may be.")
    pinned_rules: tuple[Text, ...] = Field(
        default=(), description="The organisation's rules, put in every request after its instructions."
    )
    pins: tuple[Pattern, ...] = Field(
        default=(), description="Patterns. A line of a message or tool output that matches is kept word for word."
    )
    injected: tuple[Pattern, ...] = Field(
        default=(), description="Patterns for the start of context that a harness sends in the user's role."
    )
    redact: tuple[Pattern, ...] = Field(
        default=(), description="Patterns. Matches are kept out of checkpoints, the archive and recall."
    )
    recall: Flag = Field(default=True, description="Offer the model `foldline_recall` from the first checkpoint on.")
    recall_rounds: int = Field(
        default=4, ge=1, le=16, strict=True, description="The most rounds of recall in one request."
    )
    archive: Flag = Field(default=True, description="Keep folded items in the store, for `diff` and `export`.")
    retention_days: float = Field(
        default=30, gt=0, le=36_500, strict=True, description="Erase a lineage this long after its last request."
    )
    deny: Flag | Text = Field(default=False, description="Refuse with a 403. Text is added to the message.")
    quota: Quota = Field(default=Quota(), description="Past one, requests get a 429.")
    hooks: tuple[Hook, ...] = Field(default=(), description="Run in order, for every producer and trigger.")
    locked: bool | tuple[str, ...] = Field(
        default=False,
        description="What a client may not adjust: `true` for everything, or a list of keys, "
        "which may also hold `manual`, `truncation` and `context_management`.",
    )
    refuse_ungoverned: Flag = Field(
        default=False, description="Refuse generation endpoints that Foldline doesn't compact."
    )
    shadow: Flag = Field(
        default=False, description="Change nothing and call no model; record what would have been done."
    )

    @field_validator("deny", mode="before")
    @classmethod
    def _flag_or_message(cls, deny: object) -> object:
        if not (isinstance(deny, bool) or (isinstance(deny, str) and deny)):
            raise ValueError("should be true, false or a message in quotes")
        return deny

    @field_validator("locked", mode="before")
    @classmethod
    def _lockable(cls, keys: object) -> object:
        if isinstance(keys, bool):
            return keys
        if not isinstance(keys, list | tuple):
            raise ValueError("should be true, false or a list of keys")
        valid, named = [*Settings.dotted_keys(), *CLIENT_CONTROLS], [str(key).lower() for key in keys]
        for key in named:
            if key not in valid:
                raise ValueError(f"{key[:100]!r} is an {unknown('key', key, valid)}")
        return named

    @property
    def prepares(self) -> bool:
        """Whether to summarise in the background. Steps arrive meanwhile, so `recent_steps` must have room for them."""
        return self.background and self.budgets.recent_steps > 0

    def locks(self, key: str) -> bool:
        """Besides the settings, `key` may be `manual`, `truncation` or `context_management`."""
        if isinstance(self.locked, bool):
            return self.locked
        return key in self.locked or key.partition(".")[0] in self.locked


class Rates(Table):
    """US dollars for a million tokens."""

    input: Dollars = Field(description="Input that the cache has no part in.")
    output: Dollars = Field(description="Output, reasoning included.")
    cached: Dollars | None = Field(default=None, description="Input read from the cache. Default: as `input`.")
    cache_write: Dollars | None = Field(default=None, description="Input written to the cache. Default: as `input`.")
    cache_write_1h: Dollars | None = Field(
        default=None, description="Input written to the cache for an hour. Default: as `cache_write`."
    )


class PriceStep(Rates):
    """The rates at which a large request is billed whole."""

    tokens: Growth = Field(description="They apply to a request with more input tokens than this.")


class Price(Rates):
    """US dollars for a million tokens, in place of the list price."""

    step: PriceStep | None = Field(default=None, description="Higher rates for large requests.")


class ModelLimits(Table):
    """What is known of a model."""

    window: int | None = Field(default=None, ge=256, le=10**9, strict=True, description="Its context window in tokens.")
    shared: Flag = Field(default=False, description="Input and output share the window, so leave room for the output.")
    comp_hash: str | None = Field(
        default=None, description="Models with the same value read each other's compaction items."
    )
    price: Price | None = Field(default=None, description="What it costs.")
