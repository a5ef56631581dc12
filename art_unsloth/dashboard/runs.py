"""Reading run folders: which runs exist, how each is doing, and what it has written.

Nothing here reads much more of a file than it returns, and links are not followed, because they
may lead out of the runs folder.
"""

import fcntl
import io
import itertools
import json
import os
import re
import signal
import statistics
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal

import psutil

from art_unsloth.errors import InputError, excerpt
from art_unsloth.runs.files import Row, offset_of_first, parse_row, read_rows, write_json
from art_unsloth.runs.folder import RunFolder
from art_unsloth.sweeps import RECORD as SWEEP_RECORD
from art_unsloth.testtime.report import conclusions

RunStatus = Literal["starting", "running", "stopping", "finished", "stopped", "failed"]

PROBLEMS = "problems"  # the stage of an `adapt` run, which counts problems instead of steps
SWEEP = "trials"  # the stage of a sweep, which is listed as a run, and so is each of its trials
# These start with a dot, because a new run refuses a folder that holds any other file.
LAUNCH, LAUNCH_LOG, _LOCK = ".launch.json", ".launch.log", ".lock"
_TIMED_STEPS = 10


@dataclass
class LaunchRecord:
    """The dashboard's last start or resume of a run, which may end before it writes anything."""

    pid: int
    previous_pid: int | None  # the pid in run.json at that time
    started: str
    device: str  # the setting model.device
    exit_status: int | None = None  # stays unknown if the dashboard ends first
    was_stopped: bool = False
    preset: str | None = None  # the name of the one that a new run was started from

    @classmethod
    def read(cls, path: Path) -> "LaunchRecord | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads((path / LAUNCH).read_bytes()))
        return None

    def write(self, path: Path) -> None:
        write_json(path / LAUNCH, asdict(self))


@dataclass
class RunState:
    path: Path
    status: RunStatus
    cause: str | None = None  # why it failed, with the fix
    refusal: str | None = None  # why its last resume did not begin, which changed nothing
    started: str = ""  # ISO 8601
    stage: str = ""  # GRPO, supervised, warm start, PROBLEMS or SWEEP
    step: int = 0  # this and the next two count within the stage
    steps: int | None = None
    seconds_left: float | None = None
    alarms: list[Row] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)  # empty until the run has finished
    result: dict[str, Row] | None = None  # the summary's before-and-after comparisons, by stage
    problems: list[Row] = field(default_factory=list)  # those that `adapt` has finished
    conclusions: list[str] = field(default_factory=list)  # the result of `adapt`, in words
    has_begun: bool = False  # whether it has ever passed its opening check
    log: Path = Path(os.devnull)
    sweep: Row = field(default_factory=dict)  # a sweep's record

    @property
    def name(self) -> str:
        return run_name(self.path)

    @property
    def is_alive(self) -> bool:
        return self.status in ("starting", "running", "stopping")

    @property
    def can_resume(self) -> bool:
        return self.has_begun and not self.is_alive

    def log_tail(self) -> str:
        with _open(self.log) as file:
            return last_text(file, 60)


def list_runs(folder: Path) -> list[RunState]:
    return [read_run(folder / name) for name in run_names(folder)]


def run_names(folder: Path) -> list[str]:
    """The newest comes first, and a sweep's trials follow it."""
    names = []
    for path in sorted(filter(_is_run, folder.glob("*")), key=_started, reverse=True):
        trials = filter(_is_run, path.glob("trial-*")) if is_sweep(path) else ()
        names += [path.name, *map(run_name, sorted(trials, key=lambda x: (len(x.name), x)))]
    return names


def run_name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}" if is_sweep(path.parent) else path.name


def run_path(folder: Path, name: str | None) -> Path:
    """The name comes from the page, so it is not allowed to lead out of `folder`."""
    if not name:
        raise InputError("No run is picked.", "Pick one, or start one in the Start tab.")
    top, *trial = parts = name.split("/")
    is_inside = not {"", ".", ".."} & {*parts} and len(parts) <= 2 and _is_run(folder / top)
    if not (is_inside and (not trial or (is_sweep(folder / top) and _is_run(folder / name)))):
        raise InputError(f"There is no run {excerpt(name)}.", "Pick one from the list.")
    return folder / name


def is_sweep(path: Path) -> bool:
    return (path / SWEEP_RECORD).is_file()


def _is_run(path: Path) -> bool:
    with suppress(OSError):
        marks = ("run.json", LAUNCH, SWEEP_RECORD)
        return not path.is_symlink() and any((path / name).is_file() for name in marks)
    return False


def _started(path: Path) -> tuple[str, str]:
    with suppress(InputError, OSError):
        info = RunFolder(path / "trial-1" if is_sweep(path) else path).info()
        launch = LaunchRecord.read(path)
        return str(info.get("started") or (launch.started if launch else "")), path.name
    return "", path.name


def read_run(path: Path) -> RunState:
    """A damaged run is shown as failed, so that it does not hide the others."""
    try:
        return _read_sweep(path) if is_sweep(path) else _read(path)
    except InputError as error:
        return RunState(path, "failed", str(error))
    except (OSError, ValueError, TypeError, AttributeError, KeyError) as error:
        return RunState(path, "failed", f"Its files cannot be read: {error}\n  Fix: Restore them.")


def _read(path: Path) -> RunState:
    folder, launch = RunFolder(path), LaunchRecord.read(path)
    # The lock is probed before and after run.json is read, as a run may end or begin in between.
    was_alive = is_locked(path) or _launched_process(path, launch)
    info = folder.info()
    is_opening = launch is not None and info.get("pid") == launch.previous_pid
    if launch and not is_opening and info.get("pid") != launch.pid:
        launch = None  # it has been resumed from the command line since
    run = RunState(
        path,
        "starting" if is_opening else info.get("status", "failed"),
        started=_started(path)[0],
        alarms=[*read_rows(folder.warm_start.alarms), *read_rows(folder.alarms)],
        has_begun=bool(info),
        log=path / LAUNCH_LOG if launch else folder.log,
    )
    was_stopped = launch and launch.was_stopped
    if not run.is_alive:
        run.cause = info.get("error")
    elif was_alive or is_locked(path):
        run.status = "stopping" if was_stopped else run.status
    else:
        status = launch.exit_status if launch else None
        cause = cause_of_exit(run.log_tail(), status, is_opening)
        if is_opening and info.get("status") in ("finished", "stopped", "failed"):
            run.status, run.cause = info["status"], info.get("error")
            run.refusal, run.log = None if was_stopped else cause, folder.log
        elif is_opening and was_stopped:
            run.status = "stopped"
        else:
            run.status, run.cause = "failed", cause
    if run.status == "finished" and folder.summary.is_file():
        run.summary = json.loads(folder.summary.read_bytes())
    if info.get("kind") == "adapt":
        _add_problems(run, folder, info)
    elif info:
        _add_progress(run, folder, info)
    return run


def _read_sweep(path: Path) -> RunState:
    record, launch = json.loads((path / SWEEP_RECORD).read_bytes()), LaunchRecord.read(path)
    run = RunState(path, "stopped", started=_started(path)[0], stage=SWEEP, sweep=record)
    run.has_begun, run.log = True, path / LAUNCH_LOG
    run.step, run.steps = len(record["rounds"][0]["scores"]), len(record["trials"])
    winner = read_run(path / record["winner"]) if "winner" in record else None
    if is_locked(path) or _launched_process(path, launch):
        run.status = "stopping" if launch and launch.was_stopped else "running"
    elif winner and winner.status == "finished":
        run.status, run.result = "finished", winner.result
    elif launch and launch.exit_status and not launch.was_stopped:
        run.status, run.cause = "failed", cause_of_exit(run.log_tail(), launch.exit_status)
    return run


def _add_problems(run: RunState, folder: RunFolder, info: Row) -> None:
    run.problems = run.summary["problems"] if run.summary else folder.problem_results()
    run.stage, run.step, run.steps = PROBLEMS, len(run.problems), info["problems"]
    if run.summary:
        run.result = {"adapted": run.summary["eval"]} if run.summary["eval"] else {}
        run.conclusions = conclusions(run.summary)


def _add_progress(run: RunState, folder: RunFolder, info: Row) -> None:
    run.stage = "supervised" if info.get("kind") == "sft" else "GRPO"
    run.steps = run.summary.get("steps", info.get("steps"))
    if run.summary:
        by_stage = {"warm start": run.summary.get("warm_start"), run.stage: run.summary.get("eval")}
        if "rescue" in run.summary and "warm_start" in run.summary:  # `eval` covers both stages
            by_stage |= {run.stage: run.summary.get("grpo"), "in all": run.summary["eval"]}
        run.result = {name: each for name, each in by_stage.items() if each and each["n"]}
    elif folder.warm_start.path.is_dir() and not folder.start_adapter.exists():
        run.stage, run.steps, folder = "warm start", info.get("supervised_steps"), folder.warm_start
    rows = _last_rows(folder.metrics, _TIMED_STEPS)
    run.step = rows[-1]["step"] if rows else 0
    seconds = [row["step_time"] for row in rows if row.get("step_time")]
    if run.status == "running" and run.steps and seconds:
        run.seconds_left = statistics.fmean(seconds) * max(run.steps - run.step, 0)


def cause_of_exit(log: str, status: int | None, is_new: bool = True) -> str:
    """Why a process ended, with a fix. `is_new` says that there is nothing of it to resume."""
    if is_new and (reported := re.search(r"^Error: .*", log, re.MULTILINE | re.DOTALL)):
        return reported[0]
    if status is None:
        how = "ended without a message: it was killed, or the machine restarted"
    elif status == -signal.SIGKILL:
        how = "was killed (SIGKILL), which is what the system does when memory runs out"
    elif status < 0:
        how = f"was ended by a signal ({signal.strsignal(-status)})"
    else:
        how = f"ended with exit status {status}"
    last_line = f" The log ends with: {log.splitlines()[-1].strip()}" if log else ""
    again = "start it again" if is_new else "resume from the last checkpoint"
    return f"The process {how}.{last_line}\n  Fix: Read the log, then {again}."


def find_process(path: Path) -> psutil.Process | None:
    trainer = _holder(RunFolder(path).info().get("pid"), path / _LOCK)
    return trainer or _launched_process(path, LaunchRecord.read(path))


def _launched_process(path: Path, launch: LaunchRecord | None) -> psutil.Process | None:
    return _holder(launch.pid, path / LAUNCH_LOG) if launch and launch.exit_status is None else None


def _holder(pid: int | None, file: Path) -> psutil.Process | None:
    """A pid alone proves nothing, as it may have been reused or come from another machine."""
    with suppress(psutil.Error, OSError):
        if isinstance(pid, int) and pid > 0:
            process = psutil.Process(pid)
            if any(Path(each.path) == file.resolve() for each in process.open_files()):
                return process
    return None


def is_locked(path: Path) -> bool:
    """This holds the lock for microseconds. A starting run retries for a second, so it gets it."""
    try:
        with (path / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (OSError, ValueError) as error:
        return isinstance(error, BlockingIOError)
    return False


def step_range(path: Path) -> tuple[int, int] | None:
    """The first and the last step that have rollouts, or None if no step has any."""
    with _open(RunFolder(path).rollouts) as file:
        first = next(filter(None, map(parse_row, file)), None)
    last = _last_rows(RunFolder(path).rollouts, 1)
    return (first["step"], last[0]["step"]) if first and last else None


def read_groups(path: Path, step: int) -> list[list[Row]]:
    with _open(RunFolder(path).rollouts) as file:
        file.seek(offset_of_first(file, lambda row: row["step"] >= step))
        later = filter(None, map(parse_row, file))
        rows = itertools.takewhile(lambda row: row["step"] == step, later)
        return [list(group) for _, group in itertools.groupby(rows, lambda row: row.get("group"))]


def last_text(file: IO[bytes], count: int = 10_000) -> str:
    """The last lines as a terminal would show them, so a progress bar has only its last state."""
    lines = (line.rstrip().rpartition(b"\r")[2] for line in _last_lines(file, 2**16)[-count:])
    text = b"\n".join(lines).decode(errors="replace")
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text).strip()


def _last_rows(path: Path, count: int) -> list[Row]:
    with _open(path) as file:
        for size in (2**15, 2**20, 2**26):  # one rollout can be very long
            if len(lines := _last_lines(file, size)) > count:
                break
    return list(filter(None, map(parse_row, lines[-count - 1 :])))[-count:]  # the last may be torn


def _last_lines(file: IO[bytes], size: int) -> list[bytes]:
    end = os.fstat(file.fileno()).st_size
    start = max(0, end - size)
    # This does not seek, because a child process may be writing at the same position.
    lines = io.BytesIO(os.pread(file.fileno(), end - start, start)).readlines()
    return lines[1:] if start and len(lines) > 1 else lines


def _open(path: Path) -> BinaryIO:
    """A link or a missing file reads as empty."""
    return (path if path.is_file() and not path.is_symlink() else Path(os.devnull)).open("rb")
