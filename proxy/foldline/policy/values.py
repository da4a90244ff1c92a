"""The kinds of value in a policy. None is guessed from another: `true` is not 1, and "0.5" is not a number."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, StrictBool

from foldline.policy.patterns import Pattern as Pattern
from foldline.policy.table import unknown


def _one_of(choices: Any) -> BeforeValidator:
    words = get_args(choices)

    def choose(value: object) -> str:
        if (word := str(value).lower()) not in words:
            raise ValueError(f"{unknown('value', word, words)} (of {', '.join(words)})")
        return word

    return BeforeValidator(choose)


def _or_false(kind: Any) -> BeforeValidator:
    """TOML has no null, so `false` takes back a value that was inherited."""
    return BeforeValidator(lambda value: None if value is False else value, kind | Literal[False])


def one_or_many(kind: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value], kind | list[kind])


ProducerName = Literal["summary", "baseline", "remote_v1", "remote_v2", "auto", "reset"]
Period = Literal["hour", "day", "week", "month"]
HookEvent = Literal["pre_compact", "post_compact"]
OnFailure = Literal["continue", "stop_compaction", "stop_turn"]

ProducerChoice = Annotated[ProducerName, _one_of(ProducerName)]
PeriodChoice = Annotated[Period, _one_of(Period)]
EventChoice = Annotated[HookEvent, _one_of(HookEvent)]
FailureChoice = Annotated[OnFailure, _one_of(OnFailure)]

Flag = StrictBool
Text = Annotated[str, Field(min_length=1)]
Tokens = Annotated[int, Field(ge=0, le=10**15, strict=True)]
Growth = Annotated[int, Field(ge=1, le=10**15, strict=True)]
Share = Annotated[float, Field(gt=0, le=1, strict=True)]
Dollars = Annotated[float, Field(ge=0, le=10**9, strict=True)]

OptionalDollars = Annotated[Dollars | None, _or_false(Dollars)]
OptionalText = Annotated[Text | None, _or_false(Text)]
OptionalTokens = Annotated[Tokens | None, _or_false(Tokens)]
OptionalGrowth = Annotated[Growth | None, _or_false(Growth)]
