"""Decides whether two maths expressions are equivalent, with math-verify in a child process.

The library's own time limit needs the main thread, and a thread that is working out 9^9^9^9
cannot be stopped. A process can be, and it also keeps SymPy out of the trainer's memory.
"""

import functools
import logging
import os
import re
import resource
import signal
import sys
import threading
from dataclasses import replace
from typing import Any

from art_unsloth.children import Child, ChildError
from art_unsloth.errors import RunError
from art_unsloth.rewards.answers.prose import NoAnswerError

MAX_LENGTH = 500  # characters in a reply's expression
CPU_SECONDS = 2.0  # for one comparison; not wall time, so a busy machine gives the same scores
_lock = threading.Lock()

_FUNCTIONS = "sqrt|sin|cos|tan|log|ln|exp|pi"
_UNIT = re.compile(r"(?<=[\d}]) (?:[ckm]m|kg|ft|(?:square )?[a-z]{4,})(?:\^\{[23]\})?$")
_SYMBOLS = str.maketrans(
    {"π": r"\pi ", "×": "*", "·": "*", "÷": "/", "²": "^2", "³": "^3", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "√": "sqrt"}
)
MEMORY_BYTES = 2 << 30


def looks_like_maths(text: str) -> bool:
    if re.fullmatch(r"\d+(?:-\d+)+|\d+(?:/\d+){2}", text):
        return False  # a date or a telephone number
    if re.search(r"\\(?:[dt]?frac|sqrt|pi|infty|begin)", text):
        return True
    symbols = re.sub(rf"\\[A-Za-z]+|{_FUNCTIONS}|\bor\b", "1", text)
    has_words = re.search(r"[^\W\dπ²³]{3}", symbols)
    has_operator = re.search(r"[\w)}] ?[-+*/^=<>≤≥] ?[-\w({]|[\\√π²³]|\d[a-z(]|\d ?, ?-?\d", text)
    return bool(has_operator or symbols == "1" != text) and not has_words


def are_equivalent(expected: str, given: str, tolerance: float) -> bool:
    if len(given) > MAX_LENGTH:
        raise NoAnswerError(f"gives an expression of more than {MAX_LENGTH} characters")
    with _lock:
        try:
            verdict = _child().call(
                _within, CPU_SECONDS, *map(_as_latex, (expected, given)), tolerance
            )
        except ChildError:
            _child().close()
            _child.cache_clear()
            verdict = None
    if verdict is None:
        raise NoAnswerError("gives an expression that takes too long to check")
    return verdict


def _as_latex(text: str) -> str:
    """Models also write maths as code: 2*sqrt(3), x**2."""
    text = text.translate(_SYMBOLS).replace("**", "^").replace("<=", r"\le ").replace(">=", r"\ge ")
    text = re.sub(rf"(?<![A-Za-z\\])({_FUNCTIONS})(?![a-z])", r"\\\1", text)
    text = re.sub(r"(\\sqrt|\^) ?(?:\(((?:[^()]|\([^()]*+\))*+)\)|(-?\d++))", r"\1{\2\3}", text)
    text = re.sub(r"(?<![\w.^])1 ?(?=[a-z]\b)", "", _UNIT.sub("", text))  # it cannot read 1i
    return re.sub(r",? \b(?:or|and)\b", ",", text)


@functools.cache
def _child() -> Child:
    # In case SymPy loads NumPy, whose threads would use up the memory limit.
    child = Child(os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    try:
        child.call(_prepare)
    except ChildError as error:
        child.close()
        cause = f"Maths answers cannot be compared: {error}"
        raise RunError(cause, "Reinstall math-verify.") from None
    return child


class _OutOfTime(BaseException):
    """Not an Exception, since math-verify and SymPy swallow those."""


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def forbid_evaluation() -> None:
    """SymPy hands any string that it meets to eval. Let it read numerals and nothing else."""
    import sympy
    import sympy.physics.units  # simplify() needs it, and it reads strings as it loads
    from sympy.parsing import sympy_parser

    def read_numeral(text: str, *_: object, **__: object) -> Any:
        if re.fullmatch(r"[-+]?\d+", text):
            return sympy.Integer(int(text))
        if re.fullmatch(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", text):
            return sympy.Float(text)
        raise ValueError("not a numeral")

    def refuse(*_: object, **__: object) -> Any:
        raise ValueError("evaluation is switched off")

    sympy_parser.parse_expr = read_numeral
    sympy_parser.eval_expr = refuse


def _verify(expected: str, given: str, tolerance: float = 0) -> bool:
    import sympy
    from math_verify import LatexExtractionConfig, parse, verify

    # LaTeX only: the library's reader of plain expressions is built on eval. Its list of units
    # holds single letters, and would make 2m equal to 2.
    config = LatexExtractionConfig(boxed_match_priority=0)
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    gold, target = (
        parse(f"$${text}$$", [config], "no_fallback", "first_match", parsing_timeout=0)
        for text in (expected, given)
    )
    pair = [*gold[:1], *target[:1]]
    is_finite = [isinstance(x, sympy.Expr) and x.is_number and x.evalf().is_finite for x in pair]
    if is_finite == [True, True]:
        size, gap = (abs(x.evalf(30)) for x in (pair[0], pair[0] - pair[1]))  # a float underflows
        if 0 < size < 1e-3 and gap > size / 100:  # the library takes all tiny numbers for 0
            return False
        if gap <= tolerance and any(each.has(sympy.Float) for each in pair):
            return True
    is_equal = verify(gold, target, numeric_precision=100, timeout_seconds=None)
    # The library compares two equations by their real roots, even if neither has any.
    if is_equal and all(isinstance(each, sympy.Eq) for each in pair) and not sympy.solve(pair[0]):
        return sympy.simplify((pair[0].lhs - pair[0].rhs) / (pair[1].lhs - pair[1].rhs)).is_number
    return bool(is_equal)


def _within(seconds: float, *request: Any) -> bool | None:
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)
            signal.setitimer(signal.ITIMER_VIRTUAL, 5 * seconds)  # ends the process if that cannot
            return _verify(*request)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (_OutOfTime, MemoryError):
        return None
    except (ArithmeticError, TypeError, ValueError, NotImplementedError):  # SymPy's, on nonsense
        return False


def _prepare() -> None:
    logging.disable()  # math-verify warns that its own time limit is off
    forbid_evaluation()
    _verify(r"\frac{x}{2} + \sin(x)", "0.5x")  # loading must not count against a reply
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] < 0:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _interrupt)


os.register_at_fork(after_in_child=_child.cache_clear)
