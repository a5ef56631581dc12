"""The failures that are shown to the user as a cause and a fix, with no traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    cause: str
    fix: str
    key: str | None = None  # the dotted setting at fault, such as "lora.r"

    def __str__(self) -> str:
        where = f"{self.key}: " if self.key else ""
        return f"{where}{self.cause}\n  Fix: {self.fix}"


class ExplainedError(Exception):
    exit_status = 1

    def __init__(self, cause: str, fix: str, key: str | None = None) -> None:
        super().__init__(cause, fix, key)
        self.problems = [Problem(cause, fix, key)]

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InputError(ExplainedError):
    """The user's settings, files or code are at fault."""

    exit_status = 2

    @classmethod
    def of(cls, problems: list[Problem]) -> "InputError":
        error = cls(problems[0].cause, problems[0].fix, problems[0].key)
        error.problems = list(problems)
        return error


class UnreachableError(InputError):
    """The hub does not give it to this machine, and might to another."""


class RunError(ExplainedError):
    """The input was sound, and the run failed all the same."""


class OverflowedError(RunError):
    """The model's numbers are not finite, so no token can be drawn."""


class NotFiniteError(Exception):
    """Raised in place of an update, so the weights are still those of the step before."""


@contextmanager
def collecting(problems: list[Problem], key: str | None = None) -> Iterator[None]:
    """Add the block's InputError to `problems` and go on, so that all are reported at once."""
    try:
        yield
    except InputError as error:
        problems.extend(Problem(p.cause, p.fix, p.key or key) for p in error.problems)


def suggest(name: str, choices: Iterable[str]) -> str:
    """A fix for a name that is not among `choices`."""
    options = list(choices)
    listed = f"Choose from: {', '.join(options)}."
    nearest = difflib.get_close_matches(name, options, n=1)
    return f"Did you mean {nearest[0]}? {listed}" if nearest else listed


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def excerpt(value: object, limit: int = 80) -> str:
    """A user's or a model's value, quoted and short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
