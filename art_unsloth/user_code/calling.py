"""Calling users' environments, tools and rewards: side by side, and within a time limit."""

import asyncio
import inspect
import logging
import statistics
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import Any, Literal, TypeVar

from art_unsloth.errors import InputError, RunError
from art_unsloth.threads import (
    CallingThread,
    Worker,
    awaited_by,
    event_loop,
    lasting_worker,
    stack_of,
)
from art_unsloth.user_code import describe_failure, hazards, users_line

logger = logging.getLogger(__name__)

T = TypeVar("T")

RESET = "reset()"
POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.5  # for an interrupted thread to come back, and so keep its objects
_CLEAN_UP_SECONDS = 10
_QUICK_SECONDS = 0.05  # such calls lose nothing by running one at a time
_MOST_FAILING = 0.1  # of a batch's calls
_MOST_BAD_BATCHES = 3


class CallError(InputError):
    """One call of the user's code failed. That costs an episode, unless it keeps happening."""


class CallTimeoutError(CallError):
    """The call did not return in time."""


class Caller:
    """Sync code runs in worker threads, and async code on the event loop.

    Code that turns out to be unsafe in threads runs one call at a time from then on, and the
    whole batch starts again, so that no wrong result is kept.
    """

    def __init__(self, timeout: float, is_serial: bool = False, on_main: bool = False) -> None:
        """`on_main` keeps sync code on the calling thread. `is_serial` also queues async code."""
        self._timeout, self._is_serial = timeout, is_serial
        self._on_main = is_serial or on_main
        self._drawing: set[str] = set()  # the names of code that uses the global random numbers
        self._hidden_state: object = None  # their state outside the seeded call that is running
        self._bad_batches: dict[str, float] = {}
        self._refused: list[hazards.Refusal] = []
        self._interruptions = 0  # of all SQLite queries
        self._has_moved_to_main = False
        self._seconds = defaultdict[str, list[float]](list)  # of this batch's calls

    def run(
        self, start: Callable[[], Coroutine[Any, Any, T]], work: Callable[[bool], object] = bool
    ) -> T:
        """Run `start()` on the event loop. This thread calls `work` until that has ended.

        `work` is told whether anything has happened since its last call.
        """
        # One slow call may be chance, such as a garbage collection, so `_quick` counts up to two.
        means = {name: statistics.fmean(sorted(x)[:-1] or x) for name, x in self._seconds.items()}
        self._quick = {name: 0 for name, mean in means.items() if mean < _QUICK_SECONDS / 5}
        self._seconds.clear()
        while True:
            self._main, self._turn, self._must_restart = CallingThread(), asyncio.Lock(), False
            self._calls, self._main_is_free = Counter[str](), asyncio.Lock()
            self._refused.clear()
            self._failures = defaultdict[str, list[CallError]](list)
            with (
                hazards.noticing_wrong_threads(self._refused.append),
                hazards.ending_if_frozen(self._timeout),
            ):
                self._run_once(start, work)
            if not self._must_restart:
                return self._task.result()

    def wake(self) -> None:
        """Have `work` called soon."""
        self._main.wake()

    async def call(
        self,
        name: str,
        function: Callable[[], Any],
        thread: Worker,
        seed: int | None,
        timeout: float | None = None,
        kind: Literal["env", "tool", "reward"] = "env",
    ) -> Any:
        """With a `seed`, whatever the function draws from the global random numbers follows it."""
        timeout = timeout or self._timeout
        async with AsyncExitStack() as alone:
            await alone.enter_async_context(self._turn)
            is_alone = self._on_main or name in self._drawing
            if not is_alone:
                await alone.aclose()  # it only had to wait for the calls that run alone
            elif seed is not None:
                alone.enter_context(self._seeded(seed))
            before = None if is_alone or seed is None else self._random_state()
            is_async = False
            try:
                is_light = kind == "reward" and not thread.has_started
                result, seconds = await self._call_sync(name, function, thread, timeout, is_light)
                if is_async := inspect.isawaitable(result):
                    if not (self._is_serial or name in self._drawing or name == RESET):
                        await alone.aclose()
                    began = time.monotonic()
                    result = await _within(timeout, result, self._is_over)
                    seconds += time.monotonic() - began
                self._seconds[name].append(seconds)
                # Network clients draw their retry delays, and must not be queued for that.
                if (is_async or kind == "tool") and name != RESET and seconds > _QUICK_SECONDS:
                    before = None
            except Exception as error:
                if hazards.is_thread_bound(error) and thread.was_replaced:
                    cause = "an earlier call timed out, and still holds its SQLite connection"
                    raise CallError(cause, "Raise env.tool_timeout or env.timeout.") from error
                await self._restart_if_unsafe(name, None if is_async or kind == "tool" else before)
                raise
            await self._restart_if_unsafe(name, before)
        return result

    @asynccontextmanager
    async def agents_turn(self) -> AsyncIterator[None]:
        """An agent's episode is one long call, with a time limit of its own."""
        async with self._turn if self._is_serial else nullcontext():
            yield
        await self._restart_if_unsafe("the agent", None)

    async def outlasting_restart(self, clean_up: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(clean_up)
        try:
            await asyncio.shield(task)
        finally:
            if not self._must_restart:
                task.cancel()
            await task

    @contextmanager
    def blaming(self, name: str, where: str, fix: str) -> Iterator[None]:
        """Count the block as a call, and turn its failure into a CallError that starts `where`."""
        self._calls[name] += 1
        try:
            yield
        except RunError as error:
            raise RunError(f"{where}: {error.problems[0].cause}", error.problems[0].fix) from error
        except BaseException as error:
            if not is_failure(error):
                raise
            cause = describe_failure(error)
            if isinstance(error, InputError):
                cause, fix = error.problems[0].cause, error.problems[0].fix
            kind = type(error) if isinstance(error, CallError) else CallError
            failure = kind(f"{where}: {cause}", fix)
            if type(error) is not CallError:  # a lost thread is not this code's fault
                self._failures[name].append(failure)
            raise failure from error

    def raise_if_steady(self) -> None:
        """Call it after a batch. Failures from the first calls on, or steady ones, stop a run."""
        for name, calls in self._calls.items():
            failures, is_first = self._failures[name], name not in self._bad_batches
            are_all = len(failures) == calls
            is_bad = are_all or len(failures) >= max(2, _MOST_FAILING * calls)
            # Among a few calls one failure may be chance, so it takes twice as many batches.
            weight = 1 if is_bad else 0.5 * (len(failures) >= _MOST_FAILING * calls)
            self._bad_batches[name] = weight and self._bad_batches.get(name, 0) + weight
            has_raised = not all(isinstance(each, CallTimeoutError) for each in failures)
            is_from_start = is_first and is_bad and (are_all or has_raised)
            is_steady = (are_all and calls >= 4) or self._bad_batches[name] >= _MOST_BAD_BATCHES
            if is_from_start or is_steady:
                logger.warning("%d of the last %d calls of %s failed.", len(failures), calls, name)
                if not isinstance(failures[0], CallTimeoutError):
                    logger.warning("".join(traceback.format_exception(failures[0].__cause__)))
                raise failures[0]

    def _run_once(
        self, start: Callable[[], Coroutine[Any, Any, Any]], work: Callable[[bool], object]
    ) -> None:
        self._is_over = threading.Event()
        (loop, thread), done, answered = event_loop(), threading.Event(), threading.Event()

        def begin() -> None:
            self._task: asyncio.Task[Any] = loop.create_task(start())
            self._task.add_done_callback(lambda _: done.set())
            self._task.add_done_callback(lambda _: self.wake())
            answered.set()

        loop.call_soon_threadsafe(begin)
        asked = time.monotonic()
        try:
            while not done.is_set():
                work(self._main.serve(POLL_SECONDS))
                if answered.is_set():
                    answered.clear()
                    loop.call_soon_threadsafe(answered.set)
                    asked = time.monotonic()
                elif time.monotonic() - asked > self._timeout + _GRACE_SECONDS:
                    event_loop.cache_clear()  # no timer of that loop will ever fire again
                    done.set()
                    cause = f"An async function has blocked all episodes for {self._timeout:g} s"
                    fix = "Await whatever takes long in it, or define it with a plain def."
                    raise RunError(f"{cause}{users_line(stack_of(thread))}.", fix)
        finally:
            self._is_over.set()
            deadline = time.monotonic() + _CLEAN_UP_SECONDS
            loop.call_soon_threadsafe(lambda: done.is_set() or self._task.cancel())
            while not done.is_set() and time.monotonic() < deadline:
                self._main.serve(POLL_SECONDS)  # environments are still being closed

    async def _call_sync(
        self, name: str, function: Callable[[], Any], thread: Worker, timeout: float, is_light: bool
    ) -> tuple[Any, float]:
        """Only on the main thread can a runaway regular expression be interrupted.

        So a quick reward runs there, unless its environment's objects live on another thread.
        """
        if is_light and name in self._quick:
            async with self._main_is_free:
                if self._quick[name] < 2:
                    result, seconds = await self._in_thread(function, self._main, timeout)
                    self._quick[name] += seconds > _QUICK_SECONDS
                    return result, seconds
        return await self._in_thread(function, self._main if self._on_main else thread, timeout)

    async def _in_thread(
        self, function: Callable[[], Any], thread: Worker, timeout: float
    ) -> tuple[Any, float]:
        """What the function returned, and how many seconds it took."""
        began: list[float] = []

        def job() -> tuple[Any, BaseException | None]:
            began.append(time.monotonic())  # the calling thread may first finish a batch
            try:
                interruptions, result = self._interruptions, function()
                if interruptions != self._interruptions:  # it may have taken that for a wrong reply
                    raise CallError("it was interrupted together with another call", "Try again.")
                return (result, time.monotonic() - began[0]), None
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a future cannot carry a StopIteration
                return None, error

        running = asyncio.wrap_future(future := thread.submit(job))
        running.add_done_callback(lambda _: running.cancelled() or running.exception())  # quietly
        try:
            while not running.done():
                if (left := timeout - (time.monotonic() - began[0] if began else 0)) <= 0:
                    raise _timed_out(timeout, thread.stack())
                await asyncio.wait([running], timeout=left)
        finally:
            if not (running.done() or future.cancel()):
                if self._must_restart:  # what it still draws must not fall into the next attempt
                    await asyncio.wait([running], timeout=timeout)
                thread.interrupt(future)
                if not (await asyncio.wait([running], timeout=_GRACE_SECONDS))[0]:
                    await self._give_up_on(thread, running, timeout)
        result, error = running.result()
        if error:
            raise error
        return result

    async def _give_up_on(self, thread: Worker, job: asyncio.Future[Any], timeout: float) -> None:
        if thread is not self._main:
            thread.replace_thread()
            return
        self._interruptions += 1
        hazards.interrupt_queries()
        if not (await asyncio.wait([job], timeout=timeout + _CLEAN_UP_SECONDS))[0]:
            hazards.end_process(thread.stack())

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        self._hidden_state = hazards.random_state()
        try:
            with hazards.seeded(seed):
                yield
        finally:
            self._hidden_state = None

    def _random_state(self) -> object:
        return self._hidden_state or hazards.random_state()

    async def _restart_if_unsafe(self, name: str, before: object) -> None:
        if self._must_restart:
            return
        # One that has no traceback yet is still being raised, and is seen after the next call.
        raised = [each for each in self._refused if each.error.__traceback__]
        for each in raised:
            self._refused.remove(each)
        refused = next((each for each in raised if not each.is_harmless), None)
        if refused and self._has_moved_to_main:
            refused.report()
        if refused and not self._has_moved_to_main:
            # Also if it was there already, as async code may only now have imported math-verify.
            self._on_main = self._has_moved_to_main = True
            logger.info("Some of your code needs the main thread, so all sync code runs there.")
        elif before is not None and before != self._random_state():
            self._drawing.add(name)
            logger.info(
                "It seems that %s uses the global random numbers, so it is seeded, and runs one "
                "call at a time. Its own generator, as in random.Random(task.seed), avoids that.",
                name,
            )
        else:
            return
        self._must_restart = True
        for task in filter(None, {self._task, asyncio.current_task()}):
            task.cancel()
        await asyncio.Future()  # until that cancellation arrives here


def is_failure(error: BaseException) -> bool:
    """Whatever a call raises is, apart from Ctrl-C and the cancellation of its own episode."""
    if isinstance(error, asyncio.CancelledError):
        return not ((task := asyncio.current_task()) and task.cancelling())
    return not isinstance(error, KeyboardInterrupt | GeneratorExit)


async def call_built_in(function: Callable[[], Any]) -> Any:
    """Built-in code keeps its own time limits. Its sync calls share one thread, in turn."""
    job = lasting_worker().submit(function)
    try:
        result = await asyncio.wrap_future(job)
    except asyncio.CancelledError:
        lasting_worker().interrupt(job)
        raise
    return await result if inspect.isawaitable(result) else result


async def _within(timeout: float, awaitable: Any, batch_is_over: threading.Event) -> Any:
    async def watch(task: object) -> None:
        await asyncio.sleep(timeout)
        for _ in range(int(timeout + _CLEAN_UP_SECONDS)):
            await asyncio.sleep(1)  # in steps, so that a blocked loop uses up only one
        if not batch_is_over.is_set():
            hazards.end_process(awaited_by(task))

    watching = asyncio.create_task(watch(asyncio.current_task()))
    try:
        async with asyncio.timeout(timeout) as limit:
            return await awaitable
    except TimeoutError as error:
        if not (limit.expired() and error.__cause__):
            raise
        raise _timed_out(timeout, traceback.extract_tb(error.__cause__.__traceback__)) from None
    finally:
        watching.cancel()


def _timed_out(seconds: float, stack: traceback.StackSummary) -> CallTimeoutError:
    cause = f"it did not return within {seconds:g} seconds{users_line(stack)}"
    return CallTimeoutError(cause, "Find out what that line waits for, or raise env.timeout.")
