"""Calling one of `errands` in a process of its own.

Users' code may hang, exit or load torch, and the dashboard must not. A fresh process also reads
every edited file again. Only JSON crosses over, as unpickling a result could import anything.
"""

import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from art_unsloth.errors import ExplainedError, InputError, Problem, RunError
from art_unsloth.runs.files import to_json
from art_unsloth.user_code import describe_failure

_PACKAGE = Path(__file__).parents[2]
_COMMAND = (
    f"import sys; sys.path.append({str(_PACKAGE.parent)!r}); import {__name__} as c; c.answer()"
)
_START_SECONDS = 60  # imports on a busy machine, which the time limit leaves out
_TAIL_BYTES = 50_000
_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


def call(errand: str, seconds: float, **arguments: Any) -> Any:
    # -B: no __pycache__ is written beside the user's files, to hide a quick edit.
    command = [sys.executable, "-B", "-P", "-c", _COMMAND]
    request = to_json({"errand": errand, "seconds": seconds, "arguments": arguments}) + "\n"
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as chatter:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=result, stderr=chatter, start_new_session=True
        )
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:  # its last words say why
            process.stdin.write(request.encode())
            process.stdin.flush()
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds + _START_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
        status = process.wait()
        result.seek(0)
        try:
            reply = json.load(result)
        except ValueError:
            raise _explain_silence(_tail(chatter), status, seconds) from None
    if "problems" in reply:
        raise InputError.of([Problem(**problem) for problem in reply["problems"]])
    return reply["value"]


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    return file.read().decode(errors="replace")


def _explain_silence(chatter: str, status: int, seconds: float) -> RunError:
    _, timed_out, stacks = chatter.rpartition("Timeout (")
    if not timed_out:
        last_words = "\n".join(chatter.strip().splitlines()[-5:])[-1000:]
        return RunError(
            f"The process ended without a result, with status {status}.\n{last_words}".strip(),
            "Look for an exit or a crash in your code. Status -9 means that memory ran out.",
        )
    frames = [frame for frame in _FRAME.findall(stacks) if _is_users(frame[0])]
    where = ""
    if frames:
        file, line, function = frames[0]
        where = f" It hung in {function} ({Path(file).name}, line {line})."
    return RunError(
        f"There was no result after {seconds:g} seconds, so it was stopped.{where}",
        "Look for an endless loop, or a call that waits for good.",
    )


def _is_users(file: str) -> bool:
    libraries = (str(_PACKAGE), f"{sys.base_prefix}/lib", "<")
    return "site-packages" not in file and not file.startswith(libraries)


def answer() -> None:
    """The child's side."""
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # users' code prints as it pleases
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    from art_unsloth.dashboard.services import errands

    # Its timer needs no interpreter lock, so it also ends a runaway regular expression.
    faulthandler.dump_traceback_later(request["seconds"], exit=True)
    try:
        reply = {"value": getattr(errands, request["errand"])(**request["arguments"])}
    except ExplainedError as error:
        reply = {"problems": [asdict(problem) for problem in error.problems]}
    except Exception as error:
        fix = "Run the preset from the command line, which shows the whole traceback."
        reply = {"problems": [asdict(Problem(describe_failure(error), fix))]}
    with result:
        result.write(to_json(reply))
    os._exit(0)  # without waiting for threads that users' code left behind


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
