"""What goes wrong in silence when code that was written for one thread runs on many."""

import faulthandler
import functools
import gc
import logging
import os
import random
import signal
import sqlite3
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from art_unsloth.errors import RunError
from art_unsloth.threads import REPLACEMENT, on_main_thread
from art_unsloth.user_code import users_line

logger = logging.getLogger(__name__)

_SPARE_SECONDS = 5
_alarm_clock = threading.RLock()  # a process has only one


def random_state() -> object:
    """It changes whenever any code draws from the global generators of Python or NumPy."""
    import numpy as np

    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed those two generators, and put them back afterwards."""
    import numpy as np

    state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(state)
        np.random.set_state(numpy_state)


def is_thread_bound(error: object) -> bool:
    """SQLite's connections say so on any thread but their own."""
    return "in that same thread" in str(error)


@dataclass(frozen=True)
class Refusal:
    """An attempt at something that only works on another thread."""

    error: Exception
    thread: threading.Thread = field(default_factory=threading.current_thread)

    @property
    def is_harmless(self) -> bool:
        """The garbage collector may close a connection on any thread."""
        last = traceback.extract_tb(self.error.__traceback__)[-1]
        return last.name == "__del__" or ".close(" in (last.line or "")

    def report(self) -> None:
        """For one that remains although all sync code runs on the main thread."""
        line = users_line(traceback.extract_tb(self.error.__traceback__))
        if self.thread is threading.main_thread():
            cause = f"your code keeps a SQLite connection that another thread has opened{line}."
            raise RunError(
                cause, "Set env.serial to true, or open it with check_same_thread=False."
            )
        what = "use a SQLite connection" if is_thread_bound(self.error) else "set a signal handler"
        _warn_once(what + line)


@contextmanager
def noticing_wrong_threads(notice: Callable[[Refusal], None]) -> Iterator[None]:
    """Only the main thread can set a signal handler, and only its own can use a SQLite connection.

    Elsewhere these raise, and the usual `try` turns every right answer into 0. So `notice` is told
    of each such attempt. math-verify is so common that its calls are handed over instead.
    """
    main, install, refusal = threading.main_thread(), signal.signal, sqlite3.ProgrammingError
    if threading.current_thread() is not main:
        yield
        return

    def watched(number: Any, handler: Any) -> Any:
        try:
            return install(number, handler)
        except ValueError as error:
            if threading.current_thread() is not main:
                notice(Refusal(error))
            raise

    def refused(error: Exception, *arguments: object) -> None:
        Exception.__init__(error, *arguments)
        if is_thread_bound(error) and threading.current_thread().name != REPLACEMENT:
            notice(Refusal(error))

    if "math_verify" in sys.modules:
        _hand_math_verify_to_main_thread()
    before = refusal.__init__
    signal.signal, refusal.__init__ = watched, refused  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        signal.signal, refusal.__init__ = install, before  # type: ignore[method-assign]


@functools.cache
def _warn_once(attempt: str) -> None:
    """Libraries also make such attempts and do well without them, so this stops no run."""
    logger.warning(
        "Your agent or async code cannot run on the main thread, and so failed to %s. If a "
        "score depends on that, it is wrong. Compute it in a reward with a plain def.",
        attempt,
    )


def interrupt_queries() -> None:
    """SQLite, unlike most C code, does not return for a signal."""
    for each in gc.get_objects():
        if issubclass(type(each), sqlite3.Connection):
            with suppress(sqlite3.Error):  # it is closed
                each.interrupt()


def end_process(stack: traceback.StackSummary) -> None:
    """The run cannot go on without that call's thread or task, and must not wait all night."""
    logger.error(
        "A call of your code%s has passed its time limit and cannot be stopped, so the run ends. "
        "Look for a bare `except:` or a call into C there, and then resume the run.",
        users_line(stack),
    )
    os._exit(1)


@contextmanager
def ending_if_frozen(seconds: float) -> Iterator[None]:
    """The last resort against C code that keeps the interpreter's lock on a worker thread.

    No Python code can run then, not even Ctrl-C's. So the process prints where each thread is, and
    ends. The timer counts CPU time, so a process that was only suspended is safe.
    """
    limit, is_over = seconds + _SPARE_SECONDS + (os.cpu_count() or 1), threading.Event()

    def put_off() -> None:
        while not is_over.wait(0.25):
            signal.setitimer(signal.ITIMER_VIRTUAL, limit)

    faulthandler.register(signal.SIGVTALRM, file=2, chain=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, limit)
    (heartbeat := threading.Thread(target=put_off, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        try:
            heartbeat.join()
        finally:  # even after Ctrl-C
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@functools.cache
def _hand_math_verify_to_main_thread() -> None:
    from math_verify import grader, parser, utils

    def timeout(timeout_seconds: int | None = 10) -> Callable[[Any], Any]:
        limited = utils.timeout(timeout_seconds)
        return lambda function: functools.partial(_call_on_main_thread, limited(function))

    grader.timeout = parser.timeout = timeout


def _call_on_main_thread(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    result = Future[Any]()

    def call() -> None:
        try:
            result.set_result(function(*arguments, **options))
        except BaseException as error:  # the library's timeout is no Exception
            result.set_exception(error)
            if isinstance(error, KeyboardInterrupt):
                raise

    if threading.current_thread() is threading.main_thread():
        with _alarm_clock:
            call()
        return result.result()
    with _alarm_clock:
        on_main_thread(call)
        while not wait([result], timeout=0.1).done:
            on_main_thread(lambda: None)  # a signal that comes just before a wait does not end it
    return result.result()
