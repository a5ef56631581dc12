"""A thread that can be given up on."""

import ctypes
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

Job = tuple[Callable[[], Any], Future[Any]]


class Worker:
    """Runs its jobs in order on one thread, as objects such as SQLite connections require."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self._thread is None:
            # A daemon, unlike an executor's thread, cannot keep the process from ending.
            self._thread = threading.Thread(target=_work, args=[self._jobs], daemon=True)
            self._thread.start()
        self._last = Future()
        self._jobs.put((function, self._last))
        return self._last

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def interrupt(self) -> None:
        """End the running job, as soon as it is back in Python code."""
        if self._thread and self.is_busy:
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))

    def stop(self) -> None:
        self.interrupt()
        self.finish()

    def finish(self) -> None:
        """The thread ends after its last job. A later job gets a new thread."""
        self._jobs.put(None)
        self._thread, self._jobs, self._last = None, queue.SimpleQueue(), None


def run_now(function: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    _fulfil(function, future)
    return future


def _work(jobs: queue.SimpleQueue[Job | None]) -> None:
    while True:
        with suppress(SystemExit):  # an interruption that came just after its job had ended
            if (job := jobs.get()) is None:
                return
            _fulfil(*job)


def _fulfil(function: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(function())
    except (Exception, SystemExit) as error:
        future.set_exception(error)
