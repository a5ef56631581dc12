"""Runs the command line until standard input closes, as it does however the dashboard ends.

Unlike a `children.Child`, the command first gets a Ctrl-C, so an export can remove its half-written
files, and its result on stdout stays apart from its log on stderr.
"""

import os
import runpy
import signal
import threading
import time

GRACE_SECONDS = 20


def _end_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & leaves it ignored
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # nothing that it starts may wait on the pipe
    threading.Thread(target=_end_when_closed, args=(pipe,), daemon=True).start()
    runpy.run_module("art_unsloth", run_name="__main__")
