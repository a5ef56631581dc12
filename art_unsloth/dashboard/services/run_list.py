"""The runs in a folder and how each is doing, whoever started it."""

import json
import signal
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from art_unsloth.dashboard.services.processes import (
    LAUNCH,
    LAUNCH_LOG,
    Launch,
    is_locked,
    launched_process,
)
from art_unsloth.dashboard.services.tails import error_in, last_rows, last_text
from art_unsloth.errors import InputError, excerpt
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.step_log import Row, read_rows
from art_unsloth.testtime.report import conclusions

Status = Literal["starting", "running", "stopping", "finished", "stopped", "failed"]

PROBLEMS = "problems"  # the stage of an `adapt` run, which counts them and not its steps
_TIMED_STEPS = 10
_LOG_LINES = 60


@dataclass(frozen=True)
class Run:
    path: Path
    status: Status
    started: str = ""  # ISO 8601
    stage: str = ""  # GRPO, supervised or warm start
    step: int = 0  # within the stage, as are the next two
    steps: int | None = None
    seconds_left: float | None = None
    cause: str | None = None  # of a failure, with its fix
    alarms: list[Row] = field(default_factory=list)
    # Comparisons of before and after, by stage. None until the run has finished.
    result: dict[str, dict[str, Any]] | None = None
    retention: dict[str, Any] | None = None
    also: dict[str, dict[str, Any]] = field(default_factory=dict)  # by file
    problems: list[Row] = field(default_factory=list)  # those that `adapt` has finished
    conclusions: list[str] = field(default_factory=list)  # and its result in words
    has_begun: bool = False  # it got past its opening check, at least once
    log: Path | None = None

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_alive(self) -> bool:
        return self.status in ("starting", "running", "stopping")

    @property
    def can_resume(self) -> bool:
        return self.has_begun and not self.is_alive

    def log_tail(self) -> str:
        return last_text(self.log, _LOG_LINES) if self.log else ""


def run_names(folder: Path) -> list[str]:
    """Newest first."""
    return [run.name for run in list_runs(folder)]


def list_runs(folder: Path) -> list[Run]:
    """Newest first."""
    runs = (read_run(path) for path in folder.glob("*") if _is_run(path))
    return sorted(runs, key=lambda run: (run.started, run.name), reverse=True)


def run_path(folder: Path, name: str) -> Path:
    """Names come from the page, so this one is kept inside `folder`."""
    if name in ("", "..") or Path(name).name != name or not _is_run(folder / name):
        raise InputError(f"There is no run {excerpt(name)}.", "Pick one from the list.")
    return folder / name


def read_run(path: Path) -> Run:
    try:
        return _read(path)
    except InputError as error:
        return Run(path, "failed", cause=str(error))
    except (OSError, ValueError, TypeError, AttributeError, KeyError) as error:
        # A damaged run must not hide the others.
        return Run(path, "failed", cause=f"Its files cannot be read: {error}\n  Fix: Restore them.")


def _is_run(path: Path) -> bool:
    try:
        return not path.is_symlink() and any((path / n).is_file() for n in ("run.json", LAUNCH))
    except OSError:
        return False


def _read(path: Path) -> Run:
    folder = RunFolder(path)
    # Life is probed before and after the files are read, as a run may end or begin in between.
    launch = Launch.read(path)
    was_alive = is_locked(path) or bool(launched_process(path, launch))
    info = folder.info()
    is_opening = launch is not None and info.get("pid") == launch.previous_pid
    if launch and not is_opening and info.get("pid") != launch.pid:
        launch = None  # resumed from the command line since
    log = path / LAUNCH_LOG if launch else folder.log
    status: Status = "starting" if is_opening else info.get("status", "failed")
    cause = info.get("error")
    if status in ("starting", "running"):
        if was_alive or is_locked(path):
            status, cause = "stopping" if launch and launch.was_stopped else status, None
        elif launch and launch.was_stopped and is_opening:
            status, cause = "stopped", None
        else:
            status, cause = "failed", _cause_of_death(launch, log, is_opening)
    run = Run(
        path,
        status,
        started=str(info.get("started") or (launch.started if launch else "")),
        cause=cause,
        alarms=[*read_rows(folder.warm_start.alarms), *read_rows(folder.alarms)],
        has_begun=bool(info),
        log=log,
    )
    if info.get("kind") == "adapt":
        return _with_problems(run, folder, info)
    return _with_progress(run, folder, info) if info else run


def _with_problems(run: Run, folder: RunFolder, info: dict[str, Any]) -> Run:
    if run.status == "finished" and folder.summary.is_file():
        summary = json.loads(folder.summary.read_bytes())
        result = {"adapted": summary["eval"]} if summary["eval"] else {}
        run = replace(run, result=result, conclusions=conclusions(summary))
        problems = summary["problems"]
    else:
        problems = folder.problem_results()
    return replace(
        run, stage=PROBLEMS, step=len(problems), steps=info["problems"], problems=problems
    )


def _with_progress(run: Run, folder: RunFolder, info: dict[str, Any]) -> Run:
    stage = "supervised" if info.get("kind") == "sft" else "GRPO"
    steps, logged, result = info.get("steps"), folder, None
    if run.status == "finished" and folder.summary.is_file():
        summary = json.loads(folder.summary.read_bytes())
        steps = summary.get("steps", steps)
        by_stage = {"warm start": summary.get("warm_start"), stage: summary.get("eval")}
        result = {name: each for name, each in by_stage.items() if each and each["n"]}
        run = replace(run, retention=summary.get("retention"), also=summary.get("also", {}))
    elif folder.warm_start.path.is_dir() and not folder.start_adapter.exists():
        stage, steps, logged = "warm start", info.get("supervised_steps"), folder.warm_start
    rows = last_rows(logged.metrics, _TIMED_STEPS)
    step = rows[-1]["step"] if rows else 0
    seconds = [row["step_time"] for row in rows if row.get("step_time")]
    left = None
    if run.status == "running" and steps and seconds:
        left = statistics.fmean(seconds) * max(steps - step, 0)
    return replace(run, stage=stage, step=step, steps=steps, seconds_left=left, result=result)


def _cause_of_death(launch: Launch | None, log: Path, is_opening: bool) -> str:
    text = last_text(log, _LOG_LINES)
    status = launch.exit_status if launch else None
    if is_opening and (error := error_in(text)):
        return error
    how = "ended without a word: it was killed, or the machine restarted"
    if status == -signal.SIGKILL:
        how = "was killed (SIGKILL), which is what the system does when memory runs out"
    elif status is not None and status < 0:
        how = f"was ended by a signal ({signal.strsignal(-status)})"
    elif status is not None:
        how = f"ended with exit status {status}"
    last_words = f" The log ends with: {text.splitlines()[-1].strip()}" if text else ""
    again = "start it again" if is_opening else "resume from the last checkpoint"
    return f"The process {how}.{last_words}\n  Fix: Read the log, then {again}."
