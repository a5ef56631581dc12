"""Runs a job in a child process, and ties its result to the inputs that made it.

A job runs the user's code, which may hang, exit or load torch, and the dashboard must not. Its
inputs are its arguments, the files that its settings name, and the user's modules that it imports.
A result can only be read by saying what the inputs are now, so it always knows whether it is old.
"""

import faulthandler
import hashlib
import json
import logging
import os
import re
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from art_unsloth.children import Child, ChildEndedError, ChildError
from art_unsloth.dashboard.runs import last_text
from art_unsloth.errors import ExplainedError, InputError, Problem, RunError
from art_unsloth.runs.files import to_json, write_json
from art_unsloth.training.terminal import show_log_messages
from art_unsloth.user_code import split_reference

_START_SECONDS = 60  # for imports on a busy machine, which the time limit does not count
_TYPING_SECONDS = 0.25  # a followed job waits this long, in case its inputs change again
_KEPT = 100
_LIBRARIES = (str(Path(__file__).parents[1]), f"{sys.base_prefix}/lib", "<")
_WRITTEN_TO = ("cache", "vllm_adapter_dir")  # settings that name a folder which is no input

folder: Path | None = None  # where the results that users asked for outlast a restart
_started: dict[str, "_Work"] = {}
_followed: dict[str, "_Work"] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class BackgroundJob:
    function: Callable[..., Any]
    seconds: float
    settings: dict[str, Any]
    arguments: tuple[Any, ...] = ()
    gpu: str | None = None  # the one that it takes

    @property
    def inputs(self) -> str:
        return digest([self.function.__name__, self.settings, self.arguments])


@dataclass(frozen=True)
class Result:
    inputs: str
    files: dict[str, str]  # each with its stamp
    value: Any = None
    warnings: list[str] = field(default_factory=list)  # those that a terminal would show
    problems: list[Problem] = field(default_factory=list)
    is_running: bool = False
    progress: str = ""
    is_old: bool = False

    def seen_from(self, job: BackgroundJob | None) -> "Result":
        is_same = job is not None and job.inputs == self.inputs
        is_same = is_same and all(stamp(Path(name)) == was for name, was in self.files.items())
        return replace(self, is_old=not is_same)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:24]


def stamp(path: Path) -> str:
    """It changes with a file, or with any file at the top of a folder."""
    with suppress(OSError, ValueError):
        files = sorted(islice(path.iterdir(), 1000)) if path.is_dir() else [path]
        return digest([(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, files)])
    return ""


def start(job: BackgroundJob) -> str:
    """Returns the id to read its result by."""
    name = secrets.token_hex(8)
    with _lock:
        _keep(_started, name, _Work(job, file=folder and folder / f"{name}.json"))
    return name


def read(name: str, job: BackgroundJob | None) -> Result | None:
    if work := _started.get(name):
        return work.result.seen_from(job)
    with suppress(OSError, ValueError):
        if folder and name.isalnum():
            return Result(**json.loads((folder / f"{name}.json").read_bytes())).seen_from(job)
    return None


def cancel(name: str) -> None:
    if work := _started.get(name):
        work.is_cancelled.set()
        work.join()  # so that its GPU is free


def follow(name: str, job: BackgroundJob) -> Result:
    """It is never old. A job of the same name that is still running is ended."""
    with _lock:
        if not (work := _followed.get(name)) or work.result.seen_from(job).is_old:
            if work:
                work.is_cancelled.set()
            _keep(_followed, name, work := _Work(job, delay=_TYPING_SECONDS if work else 0))
    return work.result


def call(job: BackgroundJob) -> Any:
    """Waits for the job, and returns its value."""
    (work := _Work(job)).join()
    if work.result.problems:
        raise InputError.of(work.result.problems)
    return work.result.value


def running() -> list[BackgroundJob]:
    return [work.job for work in [*_started.values()] if work.is_alive()]


def _keep(works: dict[str, "_Work"], name: str, work: "_Work") -> None:
    works.pop(name, None)
    works[name] = work
    for old in [*works][:-_KEPT]:
        if not works[old].is_alive():
            del works[old]


class _Work(threading.Thread):
    def __init__(self, job: BackgroundJob, delay: float = 0, file: Path | None = None) -> None:
        super().__init__(daemon=True)
        self.job, self._delay, self._file, self.is_cancelled = job, delay, file, threading.Event()
        files = {name: stamp(Path(name)) for name in _named_files(job.settings)}
        self.result = Result(job.inputs, files, is_running=True)
        self.start()

    def run(self) -> None:
        outcome: dict[str, Any] = {}
        try:
            if not self.is_cancelled.wait(self._delay):
                with tempfile.TemporaryFile() as output:
                    outcome = self._in_child(output)
        except ExplainedError as error:
            outcome = {"problems": error.problems}
        except OSError as error:
            outcome = {
                "problems": [Problem(f"It could not start: {error.strerror}.", "Try again.")]
            }
        outcome["files"] = outcome.get("files", {}) | self.result.files
        if "value" in outcome and self._file:
            with suppress(OSError):  # it is then only kept until the dashboard ends
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_json(self._file, {"inputs": self.result.inputs, **outcome})
                for old in sorted(self._file.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
                    old.unlink()
        self.result = Result(self.result.inputs, **outcome)

    def _in_child(self, output: IO[bytes]) -> dict[str, Any]:
        # A __pycache__ beside the user's files could hide an edit made within the same second.
        environment, job = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}, self.job
        try:
            with closing(Child(environment, output)) as child:
                reply = child.submit(_within_limit, job)
                for _ in range(int((job.seconds + _START_SECONDS) * 5)):
                    if wait([reply], 0.2).done:
                        break
                    if self.is_cancelled.is_set():
                        raise RunError("It was stopped.", "Start it again.")
                    self.result = replace(self.result, progress=last_text(output, 1)[:200])
                outcome = json.loads(reply.result(0))
        except (ChildEndedError, TimeoutError):
            raise _explain_exit(last_text(output), child.process.returncode, job.seconds) from None
        except ChildError as error:
            fix = "Run the preset from the command line, which shows the whole traceback."
            raise RunError(f"It failed unexpectedly, with {error}", fix) from None
        if "problems" in outcome:
            outcome["problems"] = [Problem(*each) for each in outcome["problems"]]
        return outcome


def _named_files(value: Any) -> Iterator[str]:
    """Settings name their files by absolute paths."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _WRITTEN_TO]
    if isinstance(value, list):
        yield from (name for item in value for name in _named_files(item))
    elif isinstance(value, str) and value.startswith("/"):
        yield (split_reference(value) or [value])[0]


def _within_limit(job: BackgroundJob) -> str:
    """The child's side. Only JSON goes back, as unpickling could import the user's code."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings[record.getMessage()] = None

    warnings: dict[str, None] = {}
    compiled = set[str]()  # a module that fails to import is not in sys.modules
    sys.addaudithook(lambda event, about: compiled.add(str(about[1])) if event == "compile" else 0)
    show_log_messages()
    logging.getLogger("art_unsloth").addHandler(Collector(logging.WARNING))
    # This timer needs no interpreter lock, so it also ends a runaway regular expression.
    faulthandler.dump_traceback_later(job.seconds, exit=True)
    try:
        outcome = {"value": job.function(job.settings, *job.arguments)}
    except ExplainedError as error:
        outcome = {"problems": [(each.cause, each.fix, each.key) for each in error.problems]}
    imported = (vars(x).get("__file__") for x in [*sys.modules.values()] if type(x) is type(sys))
    files = {name: stamp(Path(name)) for name in {*imported, *compiled} if name and _is_users(name)}
    return to_json({**outcome, "warnings": [*warnings], "files": files})


def _is_users(file: str) -> bool:
    return "site-packages" not in file and not file.startswith(_LIBRARIES)


def _explain_exit(output: str, status: int, seconds: float) -> RunError:
    _, timed_out, stacks = output.rpartition("Timeout (")
    if not timed_out:
        last_lines = "\n".join(output.splitlines()[-5:])[-1000:]
        return RunError(
            f"The process ended without a result, with status {status}.\n{last_lines}".strip(),
            "Look for an exit or a crash in your code. Status -9 means that memory ran out.",
        )
    cause = f"There was no result after {seconds:g} seconds, so it was stopped."
    for file, line, function in re.findall(r'File "(.+)", line (\d+) in (.+)', stacks):
        if _is_users(file):
            cause += f" It hung in {function} ({Path(file).name}, line {line})."
            break
    return RunError(cause, "Look for an endless loop, or a call that never returns.")
