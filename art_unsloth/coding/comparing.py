"""Whether a result is the expected one. This runs outside the sandbox, on built-in types alone."""

import cmath
import re
import reprlib
from contextlib import suppress
from decimal import Decimal
from typing import Any

from art_unsloth.coding.problems import Rule
from art_unsloth.coding.sandbox.values import Opaque

_NUMBER = int | float | complex
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ROUNDED = re.compile(r"\.\d{6}")  # with fewer decimals it is exact, as a price is
_MOST_BITS_SHOWN = 256


def same_value(expected: Any, got: Any, rule: Rule) -> bool:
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
    except (TypeError, OverflowError, RecursionError):  # not a collection, or beyond any float
        return False


def same_output(expected: str, got: str) -> bool:
    """Line by line and word by word, so spacing and blank lines do not count."""
    if expected.strip() == got.strip():
        return True
    ours, theirs = ([x for x in text.splitlines() if x.strip()] for text in (expected, got))
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def as_json(value: Any) -> Any:
    """What is left of a value once JSON has held it: lists for tuples, and text for keys."""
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
    """Unlike `excerpt`, it never writes out the whole value, which may be megabytes long."""
    text = _Brief().repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
