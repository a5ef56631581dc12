"""Letting a user's reward call math-verify from any thread.

Its time limit is a signal, which only the main thread can set. Elsewhere it raises, and the usual
`try` around it turns every right answer into 0. So such a call is handed to the main thread.
"""

import functools
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

_turn = threading.RLock()  # there is one alarm clock
_waiting: list[tuple[Future[Any], Callable[[], Any]]] = []


def share_math_verify() -> None:
    if threading.current_thread() is threading.main_thread():
        _wrap_time_limits()
        signal.signal(signal.SIGURG, _run_waiting)  # nothing else here uses that signal


@functools.cache
def _wrap_time_limits() -> None:
    from math_verify import grader, parser, utils

    def timeout(timeout_seconds: int | None = 10) -> Callable[[Any], Any]:
        limited = utils.timeout(timeout_seconds)
        return lambda function: functools.partial(_on_main_thread, limited(function))

    grader.timeout = parser.timeout = timeout


def _on_main_thread(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    call, main = functools.partial(function, *arguments, **options), threading.main_thread()
    with _turn:
        if threading.current_thread() is main:
            return call()
        _waiting.append((result := Future[Any](), call))
        while not result.done():  # a signal that arrives just before a wait does not end it
            signal.pthread_kill(main.ident or 0, signal.SIGURG)
            wait([result], timeout=0.1)
        return result.result()


def _run_waiting(*_: object) -> None:
    while _waiting:
        result, call = _waiting.pop()
        try:
            result.set_result(call())
        except BaseException as error:  # the library's timeout is no Exception
            result.set_exception(error)
            if isinstance(error, KeyboardInterrupt):
                raise
