"""Child processes: ending them with their command, and seeing that a server is up."""

import atexit
import ctypes
import http.client
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress

import psutil

_SET_PARENT_DEATH_SIGNAL = 1


def dying_with_parent() -> Callable[[], object] | None:
    """A `preexec_fn`: on Linux the child ends with the thread that started it, even by kill -9."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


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
