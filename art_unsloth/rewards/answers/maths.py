"""Equivalence of maths expressions, decided by math-verify in a process of its own.

Its own time limit needs the main thread, and a thread that is working out 9^9^9^9 cannot be
stopped. A process can be, and it keeps SymPy out of the trainer's memory.
"""

import functools
import json
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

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
    verdict = _ask(CPU_SECONDS, _as_latex(expected), _as_latex(given), tolerance)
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
def _worker() -> "subprocess.Popen[str]":
    """It ends when its input closes, however this process ends."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py"))]
    pipe = subprocess.PIPE  # in its own session, as Ctrl-C lets the trainer finish its step
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def _ask(*request: object) -> bool | None:
    with _lock:
        process, verdict = _worker(), ""
        try:
            with suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
                verdict = process.stdout.readline() if process.stdout else ""
        finally:
            if not verdict:  # after Ctrl-C too, or a late verdict would answer the next request
                _worker.cache_clear()
                process.kill()
                process.communicate()
        if verdict.startswith("{"):
            cause = f"Maths answers cannot be compared: {json.loads(verdict)['failure']}"
            raise RunError(cause, "Reinstall math-verify.")
        return json.loads(verdict or "null")
