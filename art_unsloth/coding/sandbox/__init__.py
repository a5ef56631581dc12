"""Runs model-written Python. docs/sandbox.md says what this does not protect against.

This is the side outside the sandbox, and it trusts nothing that comes back. That is why it talks
to server.py in JSON, and does not use `art_unsloth.children`, which unpickles.
"""

import json
import os
import queue
import select
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from art_unsloth.coding.sandbox import values
from art_unsloth.config.schema import SandboxSettings
from art_unsloth.errors import InputError, describe

_SERVER = Path(__file__).with_name("server.py")
_MIB = 2**20
_START_SECONDS = 30.0
_CHUNK = 2**16

Status = Literal["ok", "error", "timeout", "too much output"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    value: Any = None  # what a function returned, or what a script printed
    error: str = ""


class _AbortedError(Exception):
    def __init__(self, status: Status, error: str) -> None:
        self.outcome = Outcome(status, error=error)


class Sandbox:
    """Safe to share between threads. Raises InputError where programs cannot be confined."""

    def __init__(
        self,
        settings: SandboxSettings | None = None,
        hash_seed: int = 0,
        set_up: str = "",
        libraries: Sequence[Path] = (),
    ) -> None:
        """`set_up` is our own code, and runs once, unconfined. Programs may read `libraries`."""
        self._extras = [set_up, *map(str, libraries)]
        self._settings, self._hash_seed = settings or SandboxSettings(), hash_seed
        self._filter = b"" if self._settings.unconfined else _seccomp_filter()
        self._idle: queue.SimpleQueue[_ForkServer] = queue.SimpleQueue()
        self.run("")  # fail now if confinement does not work here

    def run(
        self, code: str, stdin: str = "", seconds: float = 10, show_errors: bool = False
    ) -> Outcome:
        """Runs a script. The outcome's value is what it printed, even if it then failed."""
        job = {"code": code, "function": None, "stdin": stdin, "show_errors": show_errors}
        with self._started(job) as child:
            try:
                child.read_to_end(seconds)
                outcome = Outcome("ok") if child.finish() else Outcome("error", error="it failed")
            except _AbortedError as aborted:
                outcome = aborted.outcome
            return Outcome(outcome.status, child.received.decode(errors="replace"), outcome.error)

    def call(
        self, code: str, function: str, inputs: Iterable[Sequence[Any]], seconds: float = 10
    ) -> Generator[Outcome, None, None]:
        """Calls the function on each list of arguments, with `seconds` for each call.

        The calls share one process, so a program can keep state. If it dies, a new one takes over.
        """
        remaining, is_lost = iter(inputs), True
        while is_lost:
            is_lost = False
            with self._started({"code": code, "function": function}) as child:
                for arguments in remaining:
                    try:
                        yield _read_answer(child.exchange(values.encode(list(arguments)), seconds))
                    except _AbortedError as aborted:
                        is_lost = True
                        yield aborted.outcome
                        break

    @contextmanager
    def _started(self, job: dict[str, Any]) -> Iterator["_Child"]:
        try:
            server = self._idle.get_nowait()
        except queue.Empty:
            server = _ForkServer(self._filter, self._hash_seed, self._extras)
        memory, output = self._settings.memory_mib * _MIB, self._settings.output_mib * _MIB
        with tempfile.TemporaryDirectory(prefix="art-sandbox-", ignore_cleanup_errors=True) as path:
            job = {**job, "memory_bytes": memory, "output_bytes": output, "scratch": path}
            child = _Child(server, output)
            try:
                try:
                    failure = child.exchange(json.dumps(job).encode(), _START_SECONDS).decode()
                except _AbortedError as aborted:
                    failure = aborted.outcome.error
                if failure:
                    raise _cannot_confine(failure)
                yield child
            finally:
                child.finish()
                self._idle.put(server)


class _ForkServer:
    def __init__(self, seccomp_filter: bytes, hash_seed: int, extras: list[str]) -> None:
        self.control, theirs = socket.socketpair()
        # -PsS isolates the interpreter as -I -S would, but does not ignore the hash seed.
        command = [sys.executable, "-PsS", "-X", "utf8", str(_SERVER)]
        with theirs:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), seccomp_filter.hex(), *extras],
                env={"PYTHONHASHSEED": str(hash_seed)},  # or sets differ in order between runs
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self.control, process)


def _stop(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    process.wait()


class _Child:
    """One program's process. Every read and write has a deadline, because the program may hang."""

    def __init__(self, server: _ForkServer, most_bytes: int) -> None:
        self._control, self._most_bytes = server.control, most_bytes
        self._succeeded: bool | None = None
        self.received = bytearray()
        (their_requests, self._requests), (self._results, their_results) = os.pipe(), os.pipe()
        os.set_blocking(self._requests, False)
        socket.send_fds(self._control, [b"+"], [their_requests, their_results])
        os.close(their_requests)
        os.close(their_results)

    def exchange(self, line: bytes, seconds: float) -> bytes:
        deadline, unsent = time.monotonic() + seconds, memoryview(line + b"\n")
        while unsent:
            self._wait(self._requests, select.POLLOUT, deadline)
            try:
                unsent = unsent[os.write(self._requests, unsent[:_CHUNK]) :]
            except BrokenPipeError:
                raise _ended() from None
        searched = 0
        while (end := self.received.find(b"\n", searched)) < 0:
            searched = len(self.received)
            if not self._receive(deadline):
                raise _ended()
        answer = bytes(self.received[:end])
        del self.received[: end + 1]
        return answer

    def read_to_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._receive(deadline):
            pass

    def finish(self) -> bool:
        """Kills the process if it still runs. Returns whether it had already exited with 0."""
        if self._succeeded is None:
            self._succeeded = False
            os.close(self._requests)
            os.close(self._results)
            self._control.sendall(b"-")
            self._succeeded = self._control.recv(1) == b"0"
        return self._succeeded

    def _receive(self, deadline: float) -> bool:
        self._wait(self._results, select.POLLIN, deadline)
        self.received += (chunk := os.read(self._results, _CHUNK))
        if len(self.received) > self._most_bytes:
            error = f"it wrote over {self._most_bytes // _MIB} MiB"
            raise _AbortedError("too much output", error)
        return bool(chunk)

    def _wait(self, descriptor: int, event: int, deadline: float) -> None:
        poll = select.poll()
        poll.register(descriptor, event)
        left = deadline - time.monotonic()
        if left <= 0 or not poll.poll(left * 1000):
            raise _AbortedError("timeout", "it ran out of time")


def _ended() -> _AbortedError:
    return _AbortedError("error", "it ended without an answer")


def _read_answer(line: bytes) -> Outcome:
    try:
        value = values.decode(line[1:])
    except ValueError:
        raise _AbortedError("error", "its answer cannot be read") from None
    if line[:1] == b"=":
        return Outcome("ok", value)
    return Outcome("error", error=value if isinstance(value, str) else "")


def _seccomp_filter() -> bytes:
    if sys.platform != "linux":
        raise _cannot_confine("it needs Linux or WSL2")
    from art_unsloth.coding.sandbox.confinement import compiled_filter

    try:
        return compiled_filter()
    except (ImportError, OSError, RuntimeError) as error:
        raise _cannot_confine(f"libseccomp does not load ({describe(error)})") from error


def _cannot_confine(why: str) -> InputError:
    return InputError(
        f"Model-written code cannot be confined here: {why}.",
        "Use Linux 5.13 or newer, with Landlock on and libseccomp installed. Or set this to true "
        "to run the code unconfined, but only on a machine that you can afford to lose.",
        "sandbox.unconfined",
    )
