"""A program that runs a command, and ends it and all its children once its own parent is gone.

vLLM's engine is a child of its server and holds the GPU. A parent-death signal would reach the
server alone. Run as `python -I keeper.py PARENT_PID COMMAND...`, so it imports nothing of ours.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

_GRACE_SECONDS = 10


def keep(parent: int, command: list[str]) -> int:
    asked_to_end: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: asked_to_end.append(number))
    server = subprocess.Popen(command, process_group=0)
    while server.poll() is None and os.getppid() == parent and not asked_to_end:
        time.sleep(0.05)
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(server.pid, ending)
        with suppress(subprocess.TimeoutExpired):
            server.wait(_GRACE_SECONDS)
    return 0 if server.returncode == 0 else 1


if __name__ == "__main__":
    sys.exit(keep(int(sys.argv[1]), sys.argv[2:]))
