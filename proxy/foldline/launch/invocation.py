"""What `foldline run` was asked to start."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Invocation:
    """A command line, where it will run, and the options of `foldline run` that bear on it."""

    command: list[str]
    environment: Mapping[str, str]
    folder: Path = Path()
    upstream: str | None = None
    anthropic_upstream: str | None = None
    window: int | None = None

    @property
    def options(self) -> list[str]:
        """The command up to any `--`."""
        return self.command[: self.command.index("--")] if "--" in self.command else self.command

    @property
    def home(self) -> Path:
        return Path(self.environment.get("HOME") or Path.home())

    @property
    def folders(self) -> list[Path]:
        """The working folder and those above it, nearest first."""
        folder = self.folder.resolve()
        return [folder, *folder.parents]

    def path(self, variable: str, default: Path) -> Path:
        return Path(self.environment.get(variable) or default).expanduser()

    def given(self, *names: str) -> Iterator[tuple[int, str]]:
        """Each value of an option, with the place of the argument after it."""
        options = self.options
        for at, argument in enumerate(options):
            for name in names:
                if argument == name:
                    yield from ((at + 2, value) for value in options[at + 1 : at + 2])
                elif argument.startswith(f"{name}=" if name.startswith("--") else name):
                    yield at + 1, argument.removeprefix(name).removeprefix("=")

    def option(self, *names: str) -> str:
        """The last value of an option, or nothing."""
        return next((value for _, value in reversed([*self.given(*names)])), "")

    def with_option(self, name: str, value: str) -> list[str]:
        """The command with `value` in place of the option's last one, or with the option added."""
        command = self.command.copy()
        if not (end := max((end for end, _ in self.given(name)), default=0)):
            return self.adding(name, value)
        command[end - 1] = f"{name}={value}" if command[end - 1].startswith(f"{name}=") else value
        return command

    def adding(self, *arguments: str) -> list[str]:
        return [*self.options, *arguments, *self.command[len(self.options) :]]
