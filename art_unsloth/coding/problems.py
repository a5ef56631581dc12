"""What a coding problem consists of, and how a result is compared with the expected one."""

import cmath
import enum
import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from art_unsloth.coding.sandbox.values import Opaque

_NUMBER = int | float | complex
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ROUNDED = re.compile(r"\.\d{6}")  # a number with fewer decimals, such as a price, must be exact
_MOST_BITS_SHOWN = 256


@dataclass(frozen=True)
class Rule:
    """How a result is compared with the expected one."""

    # "close" applies the tolerance to whole numbers too. "json" treats a tuple as a list.
    kind: Literal["equal", "close", "json", "set", "sorted", "truth"] = "equal"
    absolute: float = 1e-6
    relative: float = 1e-7


class Unknown(enum.Enum):
    FROM_REFERENCE = enum.auto()  # the expected result is whatever the reference solution gives


@dataclass(frozen=True)
class Case:
    input: tuple[Any, ...]  # the function's arguments, or the text of standard input alone
    expected: Any
    rule: Rule = field(default_factory=Rule)


@dataclass(frozen=True)
class Statement:
    """The part of a problem that a model may see. It holds no hidden test and no solution."""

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
    """A problem's tests. `plus` are the extra tests of HumanEval+ and MBPP+."""

    base: tuple[Case, ...]
    plus: tuple[Case, ...] | None = None
    written: tuple[Case, ...] = ()  # results that people wrote down, to check the reference by


@dataclass(frozen=True)
class CodingProblem:
    statement: Statement
    digest: str  # a hash of its whole row
    reference: str | None = field(repr=False, compare=False)
    # The tests are read on demand, because one benchmark's tests can fill gigabytes.
    read_suites: Callable[[], Suites] = field(repr=False, compare=False)


def same_value(expected: Any, got: Any, rule: Rule) -> bool:
    """This runs outside the sandbox, so both values consist of built-in types only."""
    try:
        match rule.kind:
            case "truth":
                return _truth(got) is not None and _truth(got) == _truth(expected)
            case "set":
                return set(expected) == set(got)
            case "sorted":
                return _same(sorted(expected), sorted(got), rule)
            case "json":
                return _same(as_json(expected), as_json(got), rule)
        return _same(expected, got, rule)
    except (TypeError, OverflowError, RecursionError):  # not a collection, or too large a number
        return False


def same_output(expected: str, got: str) -> bool:
    """Compares line by line and word by word, so spacing and blank lines do not count."""
    if expected.strip() == got.strip():
        return True
    ours, theirs = ([x for x in text.splitlines() if x.strip()] for text in (expected, got))
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def as_json(value: Any) -> Any:
    """Changes a value as JSON would: tuples become lists, and keys become text."""
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {k if isinstance(k, str) else brief(k): as_json(v) for k, v in value.items()}
    return value


def _truth(value: Any) -> bool | None:
    """Of the objects that cannot leave the sandbox, only a regular expression's match is true."""
    if isinstance(value, Opaque):
        return value.type_name == "Match" or None
    return bool(value)


def _same(expected: Any, got: Any, rule: Rule) -> bool:
    if isinstance(expected, Opaque):
        return False
    if expected == got:
        return True
    if isinstance(expected, _NUMBER) and isinstance(got, _NUMBER):
        is_inexact = rule.kind == "close" or not isinstance(expected, int)
        return is_inexact and _close(expected, got, rule)
    if type(expected) is not type(got):
        return False
    if isinstance(expected, list | tuple):
        pairs = zip(expected, got, strict=False)
        return len(expected) == len(got) and all(_same(a, b, rule) for a, b in pairs)
    if isinstance(expected, dict):
        return expected.keys() == got.keys() and all(_same(expected[k], got[k], rule) for k in got)
    return False


def _close(expected: complex, got: complex, rule: Rule) -> bool:
    if cmath.isnan(expected):
        return cmath.isnan(got)
    return cmath.isclose(expected, got, rel_tol=rule.relative, abs_tol=rule.absolute)


def _same_line(expected: str, got: str) -> bool:
    ours, theirs = expected.split(), got.split()
    return ours == theirs or (len(ours) == len(theirs) and all(map(_same_word, ours, theirs)))


def _same_word(expected: str, got: str) -> bool:
    if expected != got and "." in expected and _DECIMAL.fullmatch(expected):
        with suppress(ValueError, ArithmeticError):
            if _ROUNDED.search(expected):
                return _close(float(expected), float(got), Rule(relative=1e-6))
            return Decimal(expected) == Decimal(got)
    return expected == got


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        bits = x.bit_length()
        return repr(x) if bits <= _MOST_BITS_SHOWN else f"<an integer of {bits:,} bits>"

    def repr_Opaque(self, x: Opaque, level: int) -> str:
        return f"<{x.type_name[:30]} object>"


def brief(value: Any) -> str:
    """Like `excerpt`, but it never builds the whole repr, which may be megabytes long."""
    text = _Brief().repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
