"""The policy in force, kept in step with its files. `current` is always a policy that loaded whole."""

import time
from pathlib import Path

import structlog

from foldline.errors import ConfigError
from foldline.policy.loading import load_policy
from foldline.policy.policy import Policy

log = structlog.get_logger()

_COARSEST_CLOCK = 2.0  # seconds between the times that a file system can tell apart


def _stamp(path: Path) -> object:
    """Equal to an earlier stamp only if the file is unchanged. Follows links, so it sees one being swapped."""
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return None
    if abs(time.time() - stat.st_mtime) < _COARSEST_CLOCK:
        return object()  # so fresh that another write could leave the same time
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class PolicySource:
    """Holds the policy in force, and reloads it when its files change.

    A bad file leaves the last good policy in force.
    """

    def __init__(self, policy: str | Path | Policy) -> None:
        self._name = "" if isinstance(policy, Policy) else str(policy)
        self._stamps: dict[Path, object] = {}
        self.problem: str | None = None  # why the files are not in force
        self.current = policy if isinstance(policy, Policy) else self._load()

    def refresh(self) -> None:
        if all(_stamp(path) == stamp for path, stamp in self._stamps.items()):
            return
        try:
            policy = self._load()
        except ConfigError as error:
            if str(error) != self.problem:
                log.error("policy_not_reloaded", cause=str(error), in_force=self.current.label)
            self.problem = str(error)
            return
        changed = policy.document != self.current.document
        if changed or self.problem:
            log.info("policy_reloaded", in_force=policy.label)
        self.current, self.problem = policy if changed else self.current, None

    def _load(self) -> Policy:
        self._stamps = {}
        return load_policy(self._name, before_reading=self._watch)

    def _watch(self, path: Path) -> None:
        self._stamps[path] = _stamp(path)
