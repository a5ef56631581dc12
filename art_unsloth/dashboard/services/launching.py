"""Starting, stopping and resuming runs. Each is the command line, in a session of its own."""

import re
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import psutil

from art_unsloth.config import load_config
from art_unsloth.dashboard.services.commands import child_environment
from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.services.gpus import require_free_gpu
from art_unsloth.dashboard.services.processes import LAUNCH_LOG, Launch, find_process
from art_unsloth.dashboard.services.run_list import PROBLEMS, read_run
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import RunFolder
from art_unsloth.types import Kind

_launching = threading.Lock()  # two clicks must not both find the folder or the GPU free


def start_run(
    runs: Path,
    preset: Path,
    *,
    kind: Kind = "grpo",
    max_steps: int | None = None,
    share_gpu: bool = False,
) -> str:
    """Returns the run's name at once. The run itself makes the opening check."""
    # As a draft, so that a Python file that it extends does not run in this process.
    device = Draft(preset.parent, preset.stem).usable_settings()["model"]["device"]
    arguments = ["sft" if kind == "sft" else "train", "--config", str(preset.resolve())]
    with _launching:
        if not share_gpu:
            require_free_gpu(runs, device)
        path = _new_folder(runs, preset.stem)
        _launch(path, [*arguments, "--output-dir", str(path)], max_steps, device)
    return path.name


def resume_run(path: Path, *, max_steps: int | None = None, share_gpu: bool = False) -> None:
    with _launching:
        run = read_run(path)
        if run.is_alive:
            raise InputError(f"{run.name} is still {run.status}.", "Wait for it, or stop it.")
        if not run.has_begun:
            raise InputError(f"{run.name} never began.", "Start a new run from its preset.")
        if run.status == "finished" and run.stage == PROBLEMS:
            fix = f"For more problems, run `adapt --resume {path} --max-samples N`."
            raise InputError(f"{run.name} has finished.", fix)
        if run.status == "finished" and (max_steps or 0) <= run.step:
            fix = f"To train it for longer, ask for more than {run.step} steps."
            raise InputError(f"{run.name} has finished.", fix)
        folder = RunFolder.existing(path)
        device = load_config(folder.config).model.device
        if not share_gpu:
            require_free_gpu(path.parent, device)
        command = "sft" if folder.kind == "sft" else "train"
        _launch(folder.path, [command, "--resume", str(folder.path)], max_steps, device)


def stop_run(path: Path) -> None:
    """Like Ctrl-C: the run saves its last finished step, and then ends."""
    with _launching:
        if not read_run(path).is_alive:
            raise InputError(f"{path.name} is not running.", "Pick a run that is.")
        process = find_process(path)
        if process is None:
            cause = f"The process of {path.name} is another user's, or on another machine."
            raise InputError(cause, "Stop it where it was started, with Ctrl-C.")
        if (launch := Launch.read(path)) and launch.pid == process.pid:
            replace(launch, was_stopped=True).write(path)
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def _new_folder(runs: Path, preset_name: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", preset_name)
    path = stem = runs.resolve() / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    number = 1
    while path.exists():
        number += 1
        path = stem.with_name(f"{stem.name}-{number}")
    try:
        path.mkdir(parents=True)
    except OSError as error:
        cause = f"Cannot write to {runs}: {error.strerror}."
        raise InputError(cause, "Start the dashboard with another --runs.") from error
    return path


def _launch(path: Path, arguments: list[str], max_steps: int | None, device: str) -> None:
    if max_steps is not None:
        arguments = [*arguments, "--max-steps", str(max_steps)]
    previous_pid = RunFolder(path).info().get("pid")
    try:
        (path / LAUNCH_LOG).unlink(missing_ok=True)
        with (path / LAUNCH_LOG).open("xb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "art_unsloth", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=child_environment(),
                start_new_session=True,  # out of reach of the dashboard's Ctrl-C and terminal
            )
    except OSError as error:
        cause = f"Cannot start a run in {path}: {error.strerror}."
        raise InputError(cause, "Check the folder's permissions and the disk's space.") from error
    started = datetime.now(UTC).isoformat(timespec="seconds")
    Launch(process.pid, previous_pid, started, device).write(path)
    threading.Thread(target=_record_exit, args=(process, path), daemon=True).start()


def _record_exit(process: subprocess.Popen, path: Path) -> None:
    status = process.wait()
    with _launching, suppress(OSError):
        if (launch := Launch.read(path)) and launch.pid == process.pid:
            replace(launch, exit_status=status).write(path)
