"""What goes wrong in silence when code that was written for one thread runs on many."""

import faulthandler
import functools
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from art_unsloth.threads import on_main_thread
from art_unsloth.user_code import is_users_file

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


def is_thread_bound(error: BaseException) -> bool:
    """SQLite's connections and signal handlers say so on any thread but their own."""
    return "in that same thread" in str(error) or "only works in main thread" in str(error)


def has_thread_bound_connection() -> bool:
    """Whether a file of the user's holds a SQLite connection that this thread may not use."""
    sqlite3 = sys.modules.get("sqlite3")
    for name, module in sys.modules.copy().items() if sqlite3 else ():
        variables = getattr(module, "__dict__", {})
        file = str(variables.get("__file__") or "site-packages")
        if name != "__main__" and ("site-packages" in file or not is_users_file(Path(file))):
            continue
        for value in variables.copy().values():
            try:
                if sqlite3 and type(value) in (sqlite3.Connection, sqlite3.Cursor):
                    getattr(value, "connection", value).cursor()
            except Exception as error:
                if is_thread_bound(error):
                    return True
    return False


@contextmanager
def noticing_signals(notice: Callable[[], None]) -> Iterator[None]:
    """Time limits are often signals, which only the main thread can set.

    Elsewhere setting one raises, and the usual `try` turns every right answer into 0. So `notice`
    is told of each such attempt. math-verify is so common that its calls are handed over instead.
    """
    main, install = threading.main_thread(), signal.signal
    if threading.current_thread() is not main:
        yield
        return

    def watched(number: Any, handler: Any) -> Any:
        if threading.current_thread() is not main:
            notice()
        return install(number, handler)

    if "math_verify" in sys.modules:
        _hand_math_verify_to_main_thread()
    signal.signal = watched  # type: ignore[assignment]
    try:
        yield
    finally:
        signal.signal = install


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
