"""Following a run through W&B's API.

The client lives in a child process (`api_child`), because some of its waits have no limit and it
keeps the first key that it finds. Each retry is a new process, and so sees a new `wandb login`.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from art_unsloth.dashboard.services.following import api_child
from art_unsloth.dashboard.services.following.address import Address
from art_unsloth.runs.step_log import Row

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 60.0
SILENCE_SECONDS = 120.0  # a finished run's history is downloaded whole before its first row
_PROBLEMS = {
    "logged_out": "You are not logged in to W&B. Run `wandb login` on the dashboard's machine.",
    "wrong_key": "W&B refused your API key. Run `wandb login --relogin`, or fix WANDB_API_KEY.",
    "missing": "W&B has no run {address} that your account can see. Check its path.",
    "rate_limited": "W&B is limiting the rate of requests. Trying again, less often.",
    "unreachable": "W&B cannot be reached. Trying again.",
}


class OnlineRun:
    """`first_row` counts in W&B's own `_step`, which numbers all of a run's rows from 0."""

    def __init__(self, address: Address, first_row: int = 0) -> None:
        self.name = f"W&B run {address}"
        self.problem: str | None = None
        self._address, self._next_row = address, first_row
        self._child: _Child | None = None
        self._retry_at, self._retry_seconds = 0.0, FIRST_RETRY_SECONDS

    def read(self) -> list[Row]:
        """Never waits for the server."""
        if self._child is None and time.monotonic() >= self._retry_at:
            self._child = _Child(self._address, self._next_row)
        answer = self._child.answer() if self._child else None
        if answer is None:
            return []
        if "failure" in answer:
            self.close()
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
            self.problem = _PROBLEMS[answer["failure"]].format(address=self._address)
            return []
        self.problem, self._retry_seconds = None, FIRST_RETRY_SECONDS
        self._next_row = answer["next_row"]
        return answer["rows"]

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()


class _Child:
    def __init__(self, address: Address, next_row: int) -> None:
        ignored = ("WANDB_SERVICE", "WANDB_MODE")
        environment = {name: value for name, value in os.environ.items() if name not in ignored}
        self._process = psutil.Popen(
            [sys.executable, "-P", api_child.__file__, str(address), str(next_row)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**environment, "WANDB_ERROR_REPORTING": "false"},
            start_new_session=True,  # with no terminal to prompt on
        )
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._heard_at = time.monotonic()
        threading.Thread(target=self._listen, daemon=True).start()

    def answer(self) -> dict[str, Any] | None:
        if not self._answers.empty():
            return self._answers.get()
        is_stuck = time.monotonic() - self._heard_at > SILENCE_SECONDS
        return {"failure": "unreachable"} if is_stuck else None

    def kill(self) -> None:
        family = [self._process]
        with suppress(psutil.Error):
            self._process.suspend()  # or it could start the client's service after the count
            family += self._process.children(recursive=True)
        for process in reversed(family):
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self._process.stdin.close()

    def _listen(self) -> None:
        with suppress(ValueError), self._process.stdout as pipe:  # a kill can tear the last line
            for line in pipe:
                self._answers.put(json.loads(line))
                self._heard_at = time.monotonic()
        self._answers.put({"failure": "unreachable"})
