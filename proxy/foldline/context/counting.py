"""Turn Foldline's estimate of a request into the upstream's count."""

from dataclasses import dataclass

_RATIO_RANGE = (0.7, 4.0)
_ENOUGH_TO_LEARN = 400  # tokens: below this, a chat template's overhead would pass for a ratio
_CREDIBLE = 0.25  # of the estimate: a report below this is a placeholder, or a silent truncation


@dataclass(frozen=True, slots=True)
class ReportedUsage:
    """What the upstream reported for a request of a known estimate."""

    checkpoint: str
    model: str
    estimate: int
    reported: int

    @property
    def credible(self) -> bool:
        return self.reported >= self.estimate * _CREDIBLE

    @property
    def ratio(self) -> float | None:
        if self.estimate < _ENOUGH_TO_LEARN or not self.credible:
            return None
        return min(max(self.reported / self.estimate, _RATIO_RANGE[0]), _RATIO_RANGE[1])


def corrected(estimate: int, ratio: float, last: ReportedUsage | None, checkpoint: str, model: str) -> int:
    """The last report for the prefix, plus what is new. After a checkpoint the old total means nothing."""
    if last and (last.checkpoint, last.model) == (checkpoint, model):
        return max(round(last.reported + (estimate - last.estimate) * max(ratio, 1)), 0)
    return round(estimate * ratio)
