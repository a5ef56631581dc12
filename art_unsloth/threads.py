"""The threads that episodes run on: one event loop, workers, and the main thread."""

import asyncio
import ctypes
import functools
import inspect
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

REPLACEMENT = "replacement"  # the name of a thread that took over from a stuck one

_for_main_thread: deque[Callable[[], object]] = deque()


class Worker:
    """Runs its jobs in order on one thread, as objects such as SQLite connections require."""

    def __init__(self) -> None:
        self.was_replaced = False  # a job did not return, so a new thread has taken over
        self._thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        self._jobs.put((function, future := Future[T]()))
        if self._thread is None:
            self._start()
        return future

    @property
    def has_started(self) -> bool:
        return self._thread is not None

    def stack(self) -> traceback.StackSummary:
        """Where its thread is now."""
        return stack_of(self._thread)

    def interrupt(self, job: Future[Any]) -> None:
        """End a running job, as soon as it is back in Python code."""
        if self._thread and job.running():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))

    def replace_thread(self) -> None:
        self.was_replaced = True
        self._start()

    def finish(self) -> None:
        """The thread ends after its last job."""
        self._jobs.put(None)
        self._thread, self._jobs = None, queue.SimpleQueue()

    def _start(self) -> None:
        jobs = self._jobs

        def work() -> None:
            while self._thread is thread or self._jobs is not jobs:
                with suppress(SystemExit):  # an interruption that came just after its job
                    if (job := jobs.get()) is None:
                        jobs.put(None)  # for a replaced thread that comes back
                        return
                    _fulfil(*job)

        # A daemon, unlike an executor's thread, cannot keep the process from ending.
        name = REPLACEMENT if self.was_replaced else None
        self._thread = thread = threading.Thread(target=work, name=name, daemon=True)
        thread.start()


class CallingThread(Worker):
    """The thread that makes this, as a worker. It runs a job whenever it calls `serve`."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.current_thread()
        if self._thread is threading.main_thread():
            signal.signal(signal.SIGURG, _run_waiting)  # nothing else here uses that signal

    def serve(self, seconds: float) -> bool:
        """Returns whether there was a job, or a call of `wake`, within that time."""
        try:
            job = self._jobs.get(timeout=seconds)
        except queue.Empty:
            return False
        if job:
            with _sharing_the_interpreter():
                _fulfil(*job)
        return True

    def wake(self) -> None:
        self._jobs.put(None)

    def interrupt(self, job: Future[Any]) -> None:
        if self._thread is threading.main_thread():  # a signal also ends a sleep or a read
            on_main_thread(lambda: job.running() and sys.exit())
        else:
            super().interrupt(job)


@contextmanager
def _sharing_the_interpreter() -> Iterator[None]:
    """A runaway regular expression holds the interpreter's lock, so no time limit could fire.

    On the main thread it still calls signal handlers, and this one lets the other threads run.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGPROF, lambda *_: time.sleep(0.02))
    signal.setitimer(signal.ITIMER_PROF, 1, 0.5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _fulfil(function: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except KeyboardInterrupt:  # a job that still counted as running would be interrupted again
            future.set_exception(asyncio.CancelledError())
            raise
        except BaseException as error:
            future.set_exception(error)


def stack_of(thread: threading.Thread | None) -> traceback.StackSummary:
    frame = sys._current_frames().get(thread.ident or 0) if thread else None
    return traceback.extract_stack(frame) if frame else traceback.StackSummary()


def awaited_by(task: Any) -> traceback.StackSummary:
    """The stack of a task that is waiting."""
    frames, awaited = [], task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        awaited = awaited.cr_await
    return traceback.StackSummary.extract(frames)


def on_main_thread(call: Callable[[], object]) -> None:
    """Interrupt the main thread to make a call. A CallingThread has to have been made there."""
    _for_main_thread.append(call)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


def _run_waiting(*_: object) -> None:
    while _for_main_thread:
        _for_main_thread.popleft()()


@functools.cache
def event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One lasting loop on a thread of its own.

    Async clients stay bound to the loop that first used them, and a notebook's own thread is
    already running another.
    """
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:  # a task that calls sys.exit() stops the loop before its caller is told
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    thread = threading.Thread(target=serve, name="episodes", daemon=True)
    thread.start()
    return loop, thread


@functools.cache
def lasting_worker() -> Worker:
    return Worker()


def settle(result: Any) -> Any:
    """What a call returned, awaited if the function was async."""
    if not inspect.isawaitable(result):
        return result
    future = asyncio.run_coroutine_threadsafe(_awaited(result), event_loop()[0])
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, nobody waits for it


def gathered(results: list[Any]) -> Any:
    """The results of several calls or, if any call was async, a coroutine that gives them."""
    return together(results) if any(map(inspect.isawaitable, results)) else results


async def together(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await them side by side. One failure cancels the rest, and waits for them to end."""
    if len(listed := list(awaitables)) == 1:  # no task comes between a call and its traceback
        return [await listed[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_awaited(each)) for each in listed]
    except ExceptionGroup as failures:
        failure = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise failure


def _awaited(result: Any) -> Coroutine[Any, Any, Any]:
    async def value() -> Any:
        return await result if inspect.isawaitable(result) else result

    return result if inspect.iscoroutine(result) else value()


# A vector environment's worker inherits these objects, but not their threads.
os.register_at_fork(after_in_child=event_loop.cache_clear)
os.register_at_fork(after_in_child=lasting_worker.cache_clear)
