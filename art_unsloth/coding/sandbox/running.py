"""The side outside the sandbox, which trusts nothing that comes back."""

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
from collections.abc import Iterable, Iterator, Sequence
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


class _BrokenOffError(Exception):
    def __init__(self, status: Status, error: str) -> None:
        self.outcome = Outcome(status, error=error)


class Sandbox:
    """Safe to share between threads. Raises InputError where programs cannot be confined."""

    def __init__(self, settings: SandboxSettings | None = None, hash_seed: int = 0) -> None:
        self._settings, self._hash_seed = settings or SandboxSettings(), hash_seed
        self._filter = b"" if self._settings.unconfined else _seccomp_filter()
        self._idle: queue.SimpleQueue[_Server] = queue.SimpleQueue()
        self.run("")

    def run(
        self, code: str, stdin: str = "", seconds: float = 10, show_errors: bool = False
    ) -> Outcome:
        """As a script. The value is what it printed, also if it then failed."""
        job = {"code": code, "function": None, "stdin": stdin, "show_errors": show_errors}
        with self._started(job) as child:
            try:
                child.read_to_end(seconds)
                outcome = Outcome("ok") if child.finish() else Outcome("error", error="it failed")
            except _BrokenOffError as broken:
                outcome = broken.outcome
            return Outcome(outcome.status, child.received.decode(errors="replace"), outcome.error)

    def call(
        self, code: str, function: str, inputs: Iterable[Sequence[Any]], seconds: float = 10
    ) -> Iterator[Outcome]:
        """An outcome for each list of arguments, which gets `seconds` of its own.

        The calls share one process until it is lost, so a program can keep state between them.
        """
        remaining, is_lost = iter(inputs), True
        while is_lost:
            is_lost = False
            with self._started({"code": code, "function": function}) as child:
                for arguments in remaining:
                    try:
                        yield _read_answer(child.exchange(values.encode(list(arguments)), seconds))
                    except _BrokenOffError as broken:
                        is_lost = True
                        yield broken.outcome
                        break

    @contextmanager
    def _started(self, job: dict[str, Any]) -> Iterator["_Child"]:
        try:
            server = self._idle.get_nowait()
        except queue.Empty:
            server = _Server(self._filter, self._hash_seed)
        settings = self._settings
        limits = {
            "memory_bytes": settings.memory_mib * _MIB,
            "output_bytes": settings.output_mib * _MIB,
        }
        with tempfile.TemporaryDirectory(
            prefix="art-sandbox-", ignore_cleanup_errors=True
        ) as scratch:
            child = _Child(server, limits["output_bytes"])
            try:
                request = json.dumps({**job, **limits, "scratch": scratch}).encode()
                try:
                    failure = child.exchange(request, _START_SECONDS).decode()
                except _BrokenOffError as broken:
                    failure = broken.outcome.error
                if failure:
                    raise _cannot_confine(failure)
                yield child
            finally:
                child.finish()
                self._idle.put(server)


class _Server:
    def __init__(self, seccomp_filter: bytes, hash_seed: int) -> None:
        self.control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-PsS",  # as -I -S, which would ignore the seed below
                    "-X",
                    "utf8",
                    _SERVER,
                    str(theirs.fileno()),
                    seccomp_filter.hex(),
                ],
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
    """Neither reading nor writing ever blocks, as the program may do neither."""

    def __init__(self, server: _Server, most_bytes: int) -> None:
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
        """Kill it if it still runs. Returns whether it had ended well by itself."""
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
            raise _BrokenOffError(
                "too much output", f"it wrote over {self._most_bytes // _MIB} MiB"
            )
        return bool(chunk)

    def _wait(self, descriptor: int, event: int, deadline: float) -> None:
        poll = select.poll()
        poll.register(descriptor, event)
        left = deadline - time.monotonic()
        if left <= 0 or not poll.poll(left * 1000):
            raise _BrokenOffError("timeout", "it ran out of time")


def _ended() -> _BrokenOffError:
    return _BrokenOffError("error", "it ended without an answer")


def _read_answer(line: bytes) -> Outcome:
    try:
        value = values.decode(line[1:])
    except ValueError:
        raise _BrokenOffError("error", "its answer cannot be read") from None
    return (
        Outcome("ok", value)
        if line[:1] == b"="
        else Outcome("error", error=value if isinstance(value, str) else "")
    )


def _seccomp_filter() -> bytes:
    if sys.platform != "linux":
        raise _cannot_confine("it needs Linux or WSL2")
    from art_unsloth.coding.sandbox.system_calls import compiled_filter

    try:
        return compiled_filter()
    except (ImportError, OSError, RuntimeError) as error:
        raise _cannot_confine(f"libseccomp does not load ({describe(error)})") from error


def _cannot_confine(why: str) -> InputError:
    return InputError(
        f"Model-written code cannot be confined here: {why}.",
        "Use Linux 5.13 or newer, with Landlock on and libseccomp installed. On a machine that you "
        "can afford to lose, set this to true.",
        "sandbox.unconfined",
    )
