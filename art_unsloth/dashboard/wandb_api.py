"""Reading a run's new rows from W&B's API.

The client lives in a child process, because some of its waits have no limit and it keeps the first
key that it finds. Each retry starts a new process, and so notices a new `wandb login`.
"""

import functools
import itertools
import os
import re
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import wait
from urllib.parse import unquote

from art_unsloth.children import Child
from art_unsloth.errors import InputError
from art_unsloth.runs.files import Row

_POLL_SECONDS, _REQUEST_SECONDS, _PAGE_ROWS = 1.5, 15, 1000
_IDLE_POLL_SECONDS, _ENDED_POLL_SECONDS = 30, 60
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 60
_SILENCE_SECONDS = 120  # a finished run's history is downloaded whole before its first row

_LOGGED_OUT = "You are not logged in to W&B. Run `wandb login` on the dashboard's machine."
_WRONG_KEY = "W&B refused your API key. Run `wandb login --relogin`, or fix WANDB_API_KEY."
_MISSING = "W&B has no run {path} that your account can see. Check its path."
_RATE_LIMITED = "W&B is limiting the rate of requests. The dashboard will try again, less often."
_UNREACHABLE = "W&B cannot be reached. The dashboard will try again."
_BY_STATUS = {401: _WRONG_KEY, 403: _MISSING, 404: _MISSING, 429: _RATE_LIMITED}

_NAME = r"((?!\.+(?:/|$))[^/\\?#%:\x00-\x1f]{1,128})"
_PATH = rf"/?{_NAME}/{_NAME}/(?:runs/)?{_NAME}/?"
_URL = rf"(?i)(?:https?://[^/]+|[^/]+\.[^/]+)(?:/[^/]+)??/{_NAME}/{_NAME}/runs/{_NAME}(?:/.*)?"


def wandb_path(text: str) -> str:
    """Returns entity/project/id. A URL's host is dropped, so that the key is never sent to it."""
    bare = unquote(re.split(r"[?#]", text.strip())[0])
    if match := re.fullmatch(_URL, bare) or re.fullmatch(_PATH, bare):
        return "/".join(match.groups())
    # The text is not quoted, as it may be a key that was pasted into the wrong box.
    fix = "Paste the address of the run's W&B page, or its path: entity/project/run-id."
    raise InputError("That is not a W&B run.", fix)


class WandbReader:
    """`next_row` counts in W&B's own `_step`, which numbers all of a run's rows from 0."""

    def __init__(self, path: str, next_row: int = 0) -> None:
        self.path, self._next_row = path, next_row
        self.problem: str | None = None
        self._child: Child | None = None
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS

    def read(self, seconds: float) -> list[Row]:
        """Waits that long at most for new rows."""
        if not self._child:
            if time.monotonic() < self._retry_at:
                return []
            ignored = ("WANDB_SERVICE", "WANDB_MODE")
            environment = {name: value for name, value in os.environ.items() if name not in ignored}
            environment["WANDB_ERROR_REPORTING"] = "false"
            self._child, self._first_row = Child(environment, subprocess.DEVNULL), self._next_row
            self._ask(self._child)
        is_done = bool(wait([self._reply], seconds).done)
        if not is_done and time.monotonic() - self._asked_at < _SILENCE_SECONDS:
            return []
        page = self._reply.result() if is_done and not self._reply.exception() else _UNREACHABLE
        if isinstance(page, str):
            self.close()
            self.problem = page.format(path=self.path)
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
            return []
        self.problem, self._retry_seconds = None, _FIRST_RETRY_SECONDS
        self._next_row = int(page[-1]["_step"]) + 1 if page else self._next_row
        self._ask(self._child)
        return page

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _ask(self, child: Child) -> None:
        self._reply = child.submit(_next_page, self.path, self._first_row)
        self._asked_at = time.monotonic()


def _next_page(path: str, first_row: int) -> list[Row] | str:
    """Rows, or a problem in our own words. The client's words may quote the key."""
    try:
        return next(_pages(path, first_row))
    except Exception as error:
        return _problem_of(error)


@functools.cache  # so that each call in the child continues the same generator
def _pages(path: str, next_row: int) -> Iterator[list[Row] | str]:
    import wandb

    # Left to itself the client retries in silence, and then reports only that it is busy.
    settings = wandb.Settings(
        mode="online",
        x_disable_viewer=True,
        x_graphql_retry_max=1,
        x_graphql_retry_wait_min_seconds=0.5,
        x_graphql_retry_wait_max_seconds=0.5,
        x_graphql_timeout_seconds=_REQUEST_SECONDS,
    )
    wandb.setup(settings)
    try:
        if not wandb.login(prompt=False, verify=False):
            yield _LOGGED_OUT
    except wandb.errors.AuthenticationError:  # a key of the wrong length or alphabet
        yield _WRONG_KEY
    defaults = {"entity": path.partition("/")[0]}  # or it asks the server for one
    run = wandb.Api(defaults, timeout=_REQUEST_SECONDS).run(path)
    grew_at, has_ended = time.monotonic(), run.state in ("finished", "failed", "crashed", "killed")
    for turn in itertools.count():
        rows = []
        if run.lastHistoryStep >= next_row:  # this is one small request, and a scan is several
            grew_at, has_ended = time.monotonic(), has_ended and not turn  # it may be resumed
            for row in run.scan_history(min_step=next_row, page_size=_PAGE_ROWS):
                rows.append(row)
                next_row = int(row["_step"]) + 1
                if len(rows) == _PAGE_ROWS:
                    yield rows
                    rows = []
        yield rows
        time.sleep(poll_seconds(time.monotonic() - grew_at, has_ended))


def poll_seconds(idle_seconds: float, has_ended: bool) -> float:
    """The longer a run has logged nothing, the less often it is asked."""
    waiting = min(max(_POLL_SECONDS, idle_seconds / 4), _IDLE_POLL_SECONDS)
    return _ENDED_POLL_SECONDS if has_ended else waiting


def _problem_of(error: BaseException | None) -> str:
    while error:
        if type(error).__name__ == "RunNotFoundError":
            return _MISSING
        status = getattr(getattr(error, "response", None), "http_status", 0)
        if not status and (match := re.search(r"(?:HTTP|error|status):? (4\d\d)\b", str(error))):
            status = int(match[1])
        if status in _BY_STATUS:
            return _BY_STATUS[status]
        error = error.__cause__ or error.__context__
    return _UNREACHABLE
