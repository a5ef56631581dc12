"""One loaded model for every process that wants it, such as a vector environment's workers.

The first to ask starts a keeper, which holds the model behind a socket in a private folder. It ends
when its last client leaves or dies, so no owner has to outlive the others.
"""

import asyncio
import hashlib
import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil
from filelock import FileLock

from art_unsloth.errors import InputError
from art_unsloth.rewards.judges.replies import NoReplyError, Reply
from art_unsloth.types import Message

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_EXIT_SECONDS = 10


class SharedChat:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields, self._lock = json.dumps(fields, default=float), threading.Lock()
        self._stream: IO[str] | None = None

    async def complete(self, messages: list[Message], schema: dict[str, Any]) -> Reply:
        answer = await asyncio.to_thread(self._exchange, {"messages": messages, "schema": schema})
        if "fatal" in answer:
            raise InputError(*answer["fatal"])
        if "error" in answer:
            raise NoReplyError(answer["error"])
        return Reply(answer["text"])

    def close(self) -> None:
        """If this was the last client, the keeper and its model are gone when it returns."""
        if self._stream and self._lock.acquire(blocking=False):  # else Ctrl-C came during a call
            try:
                if keeper := self._send({"leave": True}).get("ending"):
                    with suppress(psutil.Error):
                        _wait_for(psutil.Process(keeper))
                self._disconnect()
            finally:
                self._lock.release()

    def _exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            self._stream = self._stream or _connect(self._fields)
            if not (answer := self._send(request)):
                self._disconnect()  # the next question starts another
            return answer or {"error": "the teacher's process has ended"}

    def _send(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self._stream
        try:
            print(json.dumps(request), file=self._stream, flush=True)
            return json.loads(self._stream.readline() or "{}")
        except OSError:
            return {}

    def _disconnect(self) -> None:
        stream, self._stream = self._stream, None
        with suppress(OSError):
            if stream:
                stream.close()


def _connect(fields: str) -> IO[str]:
    name = hashlib.sha256(f"{sys.executable}{_PACKAGE_PARENT}{fields}".encode()).hexdigest()[:16]
    address = _private_folder() / name
    with FileLock(f"{address}.lock"):
        if stream := _greeted(address):
            return stream
        address.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(address))
            listener.listen(128)
            keeper = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "art_unsloth.teacher.keeper",
                    str(listener.fileno()),
                    fields,
                ],
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join([_PACKAGE_PARENT, *filter(None, sys.path)]),
                },
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=keeper.wait, daemon=True).start()
        if stream := _greeted(address):
            return stream
    raise InputError("The teacher's process did not start.", "Read its message above.")


def _greeted(address: Path) -> IO[str] | None:
    """A keeper that is ending may still take a connection, but no longer greets it."""
    with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
        connection.connect(str(address))
        if connection.recv(1):
            return connection.makefile("rw", encoding="utf-8")
    return None


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"art-unsloth-{os.getuid()}")
    if len(str(folder)) > 80:  # a socket's path has room for about 100 characters
        folder = Path("/tmp", folder.name)
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise InputError(f"{folder} is not your private folder.", "Remove it, or set TMPDIR.")
    return folder


def _wait_for(keeper: psutil.Process) -> None:
    """`wait` would take an unreaped orphan for alive."""
    for _ in range(100 * _EXIT_SECONDS):
        if keeper.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.01)
