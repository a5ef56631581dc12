"""The process that asks W&B's API for new rows. It is run as a script, and imports nothing of ours.

It prints a JSON line for each answer, and ends at the first failure with a line that gives its
kind. The client's own words are never passed on, since they may quote the key.
"""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

POLL_SECONDS = 1.5
REQUEST_SECONDS = 15
PAGE_ROWS = 1000
_FAILURES = {401: "wrong_key", 403: "missing", 404: "missing", 429: "rate_limited"}


def _answers(path: str, next_row: int) -> Iterator[dict[str, Any]]:
    import wandb

    # Left to itself the client retries in silence, and then reports only that it is busy.
    settings = wandb.Settings(
        mode="online",
        x_disable_viewer=True,
        x_graphql_retry_max=1,
        x_graphql_retry_wait_min_seconds=0.5,
        x_graphql_retry_wait_max_seconds=0.5,
        x_graphql_timeout_seconds=REQUEST_SECONDS,
    )
    wandb.setup(settings)
    try:
        failure = None if wandb.login(prompt=False, verify=False) else "logged_out"
    except wandb.errors.AuthenticationError:  # a key of the wrong length or alphabet
        failure = "wrong_key"
    if failure:
        yield {"failure": failure}
        return
    defaults = {"entity": path.partition("/")[0]}  # or it asks the server for one
    run = wandb.Api(defaults, timeout=REQUEST_SECONDS).run(path)
    while True:
        rows = []
        if run.lastHistoryStep >= next_row:  # one small request, where a scan takes several
            for row in run.scan_history(min_step=next_row, page_size=PAGE_ROWS):
                rows.append(row)
                next_row = int(row["_step"]) + 1
                if len(rows) == PAGE_ROWS:
                    yield {"rows": rows, "next_row": next_row}
                    rows = []
        yield {"rows": rows, "next_row": next_row}
        time.sleep(POLL_SECONDS)


def _kind_of(error: BaseException | None) -> str:
    while error:
        if type(error).__name__ == "RunNotFoundError":
            return "missing"
        status = getattr(getattr(error, "response", None), "http_status", 0)
        if not status and (match := re.search(r"(?:HTTP|error|status):? (4\d\d)\b", str(error))):
            status = int(match[1])
        if status in _FAILURES:
            return _FAILURES[status]
        error = error.__cause__ or error.__context__
    return "unreachable"


def _end_with_parent() -> None:
    """However the parent dies, our stdin closes. The client's service then ends with us."""
    while os.read(0, 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    _pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the client prints stays out of the answers
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        for _answer in _answers(sys.argv[1], int(sys.argv[2])):
            print(json.dumps(_answer), file=_pipe, flush=True)
    except Exception as error:
        print(json.dumps({"failure": _kind_of(error)}), file=_pipe, flush=True)
        raise
