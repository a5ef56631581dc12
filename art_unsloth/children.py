"""Child processes: calling our own functions in one, and ending those that others start."""

import atexit
import ctypes
import http.client
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil

from art_unsloth import reaper
from art_unsloth.errors import ExplainedError, InputError
from art_unsloth.threads import Worker
from art_unsloth.user_code import describe_failure

T = TypeVar("T")

_SET_PARENT_DEATH_SIGNAL = 1
# The package's parent is on the path only for this import, as it may hold a folder named wandb.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import art_unsloth.children as children; "
    "del sys.path[0]; children.serve(int(sys.argv[2]), float(sys.argv[3]))"
)


class ChildError(Exception):
    """The function raised an error in the child. The message describes it."""


class ChildEndedError(ChildError):
    """The child ended before it had answered."""


class Child:
    """A Python process that runs the functions it is sent, one after another.

    Functions and results travel by pickle, so it must never run a model's code. The child is out of
    Ctrl-C's reach. It ends `grace` seconds after this process at the latest, even after kill -9.
    """

    def __init__(
        self, env: Mapping[str, str] | None = None, output: IO[Any] | int = 2, grace: float = 0
    ) -> None:
        self._pipe, theirs = Pipe()
        self._thread = Worker()
        arguments = (Path(__file__).parents[1], theirs.fileno(), grace)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**(os.environ if env is None else env), reaper.MARK: ""},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        """An ExplainedError comes back as it is, and any other error as a ChildError."""

        def exchange() -> T:
            try:
                self._pipe.send((function, arguments, options))
                result, error = self._pipe.recv()
            except (EOFError, OSError):
                status = self.process.wait()
                raise ChildEndedError(f"its process ended with status {status}") from None
            if error:
                raise error
            return result

        return self._thread.submit(exchange)

    def call(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
        return self.submit(function, *arguments, **options).result()

    def close(self) -> None:
        """End the child at once, with whatever it has started."""
        kill_all(self.process.pid)
        self.process.wait()
        self._thread.submit(self._pipe.close)
        self._thread.finish()


def serve(descriptor: int, grace: float) -> None:
    """The child's side."""

    def end_with_parent() -> None:
        watch = select.poll()
        watch.register(descriptor, select.POLLHUP)
        watch.poll()
        time.sleep(grace)
        kill_all(os.getpid())

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    with suppress(EOFError, OSError):
        while True:
            function, arguments, options = pipe.recv()
            try:
                pipe.send((function(*arguments, **options), None))
            except ExplainedError as error:
                pipe.send((None, error))
            except Exception as error:
                pipe.send((None, ChildError(describe_failure(error))))
    if not grace:
        kill_all(os.getpid())


def kill_all(leader: int) -> None:
    """Its process group, and descendants that have left that group, as W&B's service does."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_marked(variable: str, value: str) -> None:
    """Ends the processes that have inherited this variable, however they have detached."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(variable) == value:
                process.kill()


def find_program(name: str) -> str:
    """`python` is the one that runs the trainer, whose environment's programs are found too."""
    if name in ("python", "python3"):
        return sys.executable
    if found := shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent):
        return str(Path(found).absolute())
    fix = "Install it or give its path, and write each of its arguments as an entry of its own."
    raise InputError(f"There is no program {name!r} that can be run.", fix)


def dying_with_parent() -> Callable[[], object] | None:
    """A `preexec_fn`: on Linux the child ends with the thread that started it, even by kill -9."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


@contextmanager
def reaping_after_kill() -> Iterator[None]:
    """If this process is killed inside the block, whatever it has started there ends too."""
    mark, before = secrets.token_hex(8), os.environ.get(reaper.MARK)
    command = [sys.executable, "-P", reaper.__file__, str(os.getpid()), mark]
    null = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True
    ) as watcher:
        os.environ[reaper.MARK] = mark
        try:
            yield
        finally:
            watcher.kill()
            os.environ.pop(reaper.MARK, None)
            os.environ.update({} if before is None else {reaper.MARK: before})


def end_strays_at_exit() -> None:
    """Our own helpers have ended by then. This is for what a user's reward or tool has started."""
    process = psutil.Process()
    inherited = process.children()  # such as the shell's `> >(tee log)`

    def end_strays() -> None:
        for child in set(process.children()).difference(inherited):
            with suppress(psutil.Error):
                for stray in (*child.children(recursive=True), child):
                    with suppress(psutil.Error):
                        stray.terminate()

    atexit.register(end_strays)  # the first to be registered runs last

    def end_by(number: int, _frame: object) -> None:
        if os.getpid() == process.pid:  # a forked worker inherits the handler
            end_strays()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    if os.name == "posix" and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):  # which would skip atexit
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, end_by)


def is_healthy(host: str, port: int) -> bool:
    """For a server that is starting: llama.cpp's and vLLM's answer alike."""
    connection = http.client.HTTPConnection(host, port, timeout=5)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.HTTPStatus.OK
    return False
