"""Whether a run lives, and which process it is.

A recorded pid proves nothing: the system may have given it to another program, or the folder may
come from another machine. A process counts only while it holds one of the run's files open.
"""

import fcntl
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from art_unsloth.runs import files
from art_unsloth.runs.folder import RunFolder

# Dot-files, as a run refuses a folder that holds anything else.
LAUNCH = ".launch.json"
LAUNCH_LOG = ".launch.log"
_LOCK = ".lock"


@dataclass(frozen=True)
class Launch:
    """The dashboard's last start or resume, which may end before the run writes anything."""

    pid: int
    previous_pid: int | None  # run.json's at the time
    started: str
    device: str  # the setting model.device
    exit_status: int | None = None  # unknown if the dashboard ended first
    was_stopped: bool = False

    @classmethod
    def read(cls, run_folder: Path) -> "Launch | None":
        try:
            return cls(**json.loads((run_folder / LAUNCH).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, run_folder: Path) -> None:
        files.write_json(run_folder / LAUNCH, asdict(self))


def is_locked(run_folder: Path) -> bool:
    """The probe is shared and over in microseconds, and a starting run tries for a second."""
    try:
        with (run_folder / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def launched_process(run_folder: Path, launch: Launch | None) -> psutil.Process | None:
    if launch is None or launch.exit_status is not None:
        return None
    return _if_it_holds(launch.pid, run_folder / LAUNCH_LOG)


def find_process(run_folder: Path) -> psutil.Process | None:
    """psutil checks again, as it sends a signal, that the pid is still this process."""
    trainer = _if_it_holds(RunFolder(run_folder).info().get("pid"), run_folder / _LOCK)
    return trainer or launched_process(run_folder, Launch.read(run_folder))


def _if_it_holds(pid: int | None, file: Path) -> psutil.Process | None:
    with suppress(psutil.Error, OSError):
        if isinstance(pid, int) and pid > 0:
            process = psutil.Process(pid)
            if any(Path(each.path) == file.resolve() for each in process.open_files()):
                return process
    return None
