"""A coding problem, split into what a model may see and what only scores it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Rule:
    """How a result is compared with the expected one."""

    # "close" also gives whole numbers the tolerance; "json" takes a tuple for a list.
    kind: Literal["equal", "close", "json", "set", "sorted", "truth"] = "equal"
    absolute: float = 1e-6
    relative: float = 1e-7


class Unknown(enum.Enum):
    FROM_REFERENCE = enum.auto()  # as `Case.expected`: whatever the reference solution gives


@dataclass(frozen=True)
class Case:
    input: tuple[Any, ...]  # the function's arguments, or the text of standard input alone
    expected: Any
    rule: Rule = field(default_factory=Rule)


@dataclass(frozen=True)
class Statement:
    """Everything that a model may see, and nothing else."""

    id: str
    text: str
    function: str | None  # None for standard input and output
    examples: tuple[Case, ...] = ()
    preamble: str = ""  # the imports and helpers that a program may rely on
    signature: str = ""  # the function's `def` line, if the text is code that leaves its body out

    @property
    def request(self) -> str:
        """The user message that asks for the program."""
        text, block = self.text.strip(), "in one ```python code block"
        if self.signature:
            return (
                f"Complete the function `{self.function}`.\n\n```python\n{text}\n```\n\n"
                f"Reply with the whole function {block}."
            )
        if self.function:
            return f"{text}\n\nWrite `{self.function}` in Python, {block}."
        return (
            f"{text}\n\nWrite a Python program that reads standard input and prints the answer, "
            f"{block}."
        )


@dataclass(frozen=True)
class Suites:
    """A problem's tests. Some repeat inputs that the statement shows."""

    base: tuple[Case, ...]
    plus: tuple[Case, ...] | None = None
    written: tuple[Case, ...] = ()  # results that people wrote down, to check the reference by


@dataclass(frozen=True)
class Problem:
    statement: Statement
    digest: str  # of its whole row
    reference: str | None = field(repr=False, compare=False)
    # A function, as one benchmark's tests can fill gigabytes.
    read_suites: Callable[[], Suites] = field(repr=False, compare=False)
