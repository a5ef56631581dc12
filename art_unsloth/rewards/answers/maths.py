"""Equivalence of maths expressions, decided by math-verify in a process of its own.

Its own time limit needs the main thread, and a thread that is working out 9^9^9^9 cannot be
stopped. A process can be, and it keeps SymPy out of the trainer's memory.
"""

import atexit
import json
import re
import select
import subprocess
import sys
import threading
from pathlib import Path

from art_unsloth.errors import RunError
from art_unsloth.rewards.answers.prose import NoAnswerError

MAX_LENGTH = 500  # characters in a reply's expression
CPU_SECONDS = 2.0  # for one comparison; not wall time, so a busy machine gives the same scores
_STUCK_SECONDS = 20.0
_START_SECONDS = 120.0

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


def are_equivalent(expected: str, given: str) -> bool:
    if len(given) > MAX_LENGTH:
        raise NoAnswerError(f"gives an expression of more than {MAX_LENGTH} characters")
    verdict = _WORKER.ask(_as_latex(expected), _as_latex(given))
    if verdict is None:
        raise NoAnswerError("gives an expression that takes too long to check")
    return verdict


def _as_latex(text: str) -> str:
    """Models also write maths as code: 2*sqrt(3), x**2."""
    text = text.translate(_SYMBOLS).replace("**", "^").replace("<=", r"\le ").replace(">=", r"\ge ")
    text = re.sub(rf"(?<![A-Za-z\\])({_FUNCTIONS})(?![a-z])", r"\\\1", text)
    text = re.sub(r"(\\sqrt|\^) ?(?:\(((?:[^()]|\([^()]*+\))*+)\)|(-?\d++))", r"\1{\2\3}", text)
    text = _UNIT.sub("", text)
    return re.sub(r",? \b(?:or|and)\b", ",", text)


class _Worker:
    """Started on first use, shared by all threads, and replaced if it sticks or dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, expected: str, given: str) -> bool | None:
        with self._lock:
            verdict = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin
                request = json.dumps([expected, given, CPU_SECONDS]) + "\n"
                self._process.stdin.write(request.encode())
                verdict = self._read_line(_STUCK_SECONDS)
            except BrokenPipeError:
                pass
            finally:
                if not verdict:  # after Ctrl-C too, or a late verdict would answer the next request
                    self.stop()
            return json.loads(verdict or "null")

    def _start(self) -> None:
        self.stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("maths_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the trainer, which may finish its step
        )
        if not self._read_line(_START_SECONDS):
            raise RunError(
                "The process that compares maths answers did not start.",
                'Check that `python -c "import math_verify"` works, and reinstall it if not.',
            )

    def _read_line(self, seconds: float) -> bytes:
        assert self._process and self._process.stdout
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        return self._process.stdout.readline() if poller.poll(seconds * 1000) else b""

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()


_WORKER = _Worker()
atexit.register(_WORKER.stop)
