"""Loading and calling the Python files that presets name."""

import asyncio
import functools
import hashlib
import inspect
import os
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from art_unsloth.errors import InputError, describe, suggest

KEEP_ON_MAIN_THREAD = "Set env.parallel_tools to false, which keeps everything on one thread."
_PACKAGE = Path(__file__).parent


def split_reference(reference: str) -> tuple[str, str] | None:
    """The two halves of `file.py:name`, or None for any other text."""
    file, _, name = reference.rpartition(":")
    return (file, name) if file.endswith(".py") else None


def load_object(file: str | Path, name: str) -> Any:
    module = load_module(Path(file))
    if not hasattr(module, name):
        public = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
        fix = suggest(name, public) if public else f"Define {name} there."
        raise InputError(f"{file} does not define {name!r}.", fix)
    return getattr(module, name)


def load_module(path: Path) -> ModuleType:
    """Run a file once for each version of its text: an edit is picked up, and state is shared."""
    path = path.resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}.",
            "Correct the path. A relative one counts from the file that names it.",
        ) from error
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its neighbours
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(
            f"{path} failed as it was loaded: {describe_failure(error)}",
            f"Mend the file; `python {path.name}` shows the whole traceback.",
        ) from error
    return module


def describe_failure(error: BaseException) -> str:
    """An exception and the line of the user's own code that led to it."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(file := Path(frame.filename)):
            return f"{describe(error)} ({file.name}, line {frame.lineno})"
    return describe(error)


def is_users_file(file: Path) -> bool:
    """As against one of Python's, of a library's or of this package's."""
    is_library = "site-packages" in file.parts or file.is_relative_to(sys.base_prefix + "/lib")
    return not (is_library or file.is_relative_to(_PACKAGE) or str(file).startswith("<"))


def is_thread_bound(error: BaseException) -> bool:
    """As SQLite's connections and signal handlers complain on any thread but their own."""
    return any(
        words in str(error) for words in ("in that same thread", "only works in main thread")
    )


def gathered(results: list[Any]) -> Any:
    """The results of several calls or, if any call was async, a coroutine that gives them."""
    return _together(results) if any(map(inspect.isawaitable, results)) else results


def settle(result: Any) -> Any:
    """What a call returned, awaited if the function was async."""
    if not inspect.isawaitable(result):
        return result
    future = begin(result)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, nobody waits for it


def begin(result: Any) -> Future[Any]:
    """Like `settle`, without waiting."""

    async def awaited() -> Any:
        return (await _together([result]))[0]

    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(awaited(), _event_loop())
    done: Future[Any] = Future()
    done.set_result(result)
    return done


async def _together(results: list[Any]) -> list[Any]:
    """The results, with the awaitable ones awaited at once. One failure cancels the rest."""
    tasks = [asyncio.ensure_future(r) if inspect.isawaitable(r) else r for r in results]
    running = [task for task in tasks if asyncio.isfuture(task)]
    try:
        await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()
    return [task.result() if asyncio.isfuture(task) else task for task in tasks]


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # One lasting loop: async clients stay bound to the loop that first used them, and a
    # notebook's own thread is already running another.
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:  # a task that calls sys.exit() stops the loop before its caller is told
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="user-async", daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):  # a vector environment's worker has the loop and not its thread
    os.register_at_fork(after_in_child=_event_loop.cache_clear)
