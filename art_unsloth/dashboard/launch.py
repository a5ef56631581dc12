"""Starting the command line for the page.

A training run outlives the dashboard. A `Command` (serve, eval or export) ends with it.
"""

import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import psutil

from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.config import load_config
from art_unsloth.dashboard import results, runs, tether
from art_unsloth.dashboard.presets import Draft
from art_unsloth.dashboard.products import EXPORTS
from art_unsloth.dashboard.runs import LaunchRecord
from art_unsloth.deploy.exports import FORMATS
from art_unsloth.deploy.serve import KEY_VARIABLE
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.trained import Trained

CommandName = Literal["serve", "eval", "export"]

FINAL = "final"
QUANTIZED_FORMATS = ("gguf", "ollama")

# The last command of each name. All open pages share them, as they share the GPU.
latest: dict[CommandName, "Command"] = {}
# Two clicks must not both find a folder or the GPU free. The second lock is held for longer.
_run_lock, _command_lock = threading.Lock(), threading.RLock()


class GpuInUseError(InputError):
    """A warning, which `share_gpu` overrules."""


def start_run(
    folder: Path,
    preset: Path,
    command: Literal["train", "sft", "sweep"] = "train",
    options: Sequence[str] = (),
    share_gpu: bool = False,
) -> str:
    """Returns the run's name at once. The run itself makes the opening check."""
    # It is read as a draft, so that a Python file that it extends does not run in this process.
    device = Draft(preset.parent, preset.stem).usable_settings()["model"]["device"]
    name = re.sub(r"[^\w-]+", "-", preset.stem) + f"-{datetime.now():%Y%m%d-%H%M%S}"
    with _run_lock:
        if not share_gpu:
            require_free_gpu(folder, device)
        path, number = folder.resolve() / name, 1
        while path.exists():
            number += 1
            path = path.with_name(f"{name}-{number}")
        places = ["--config", str(preset.resolve()), "--output-dir", str(path)]
        _train(path, [command, *places, *options], device, preset.stem)
    return path.name


def resume_run(
    folder: Path,
    name: str,
    changes: Mapping[str, Any],
    force: bool = False,
    share_gpu: bool = False,
) -> None:
    """`changes` are new values of settings, by their dotted keys."""
    with _run_lock:
        run = runs.read_run(path := runs.run_path(folder, name).resolve())
        if run.is_alive:
            raise InputError(f"{run.name} is still {run.status}.", "Wait for it, or stop it.")
        if not run.has_begun:
            raise InputError(f"{run.name} never began.", "Start a new run from its preset.")
        if runs.is_sweep(path.parent) and runs.read_run(path.parent).status != "finished":
            raise InputError(f"{run.name} is part of a sweep.", f"Resume {path.parent.name}.")
        if run.status == "finished" and not changes:
            fix = {
                runs.PROBLEMS: "For more problems, raise benchmark.max_problems.",
                runs.SWEEP: "To train its winner for longer, pick that trial.",
            }.get(run.stage, f"To train it for longer, ask for more than {run.step} steps.")
            raise InputError(f"{run.name} has finished.", fix)
        if run.sweep:
            device, arguments = run.sweep["settings"]["model"]["device"], ["sweep"]
        else:
            existing = RunFolder.existing(path)
            device = load_config(existing.config).model.device
            arguments = ["sft" if existing.kind == "sft" else "train", *["--force"] * force]
            arguments += [
                f"--set={k}={json.dumps(v, ensure_ascii=False)}" for k, v in changes.items()
            ]
        if not share_gpu:
            require_free_gpu(folder, device)
        _train(path, [*arguments, "--resume", str(path)], device)


def stop_run(path: Path) -> None:
    """As after Ctrl-C, the run saves its last finished step and then ends."""
    with _run_lock:
        if not runs.read_run(path).is_alive:
            raise InputError(f"{path.name} is not running.", "Pick a run that is running.")
        if not (process := runs.find_process(path)):
            cause = f"The process of {path.name} is another user's, or on another machine."
            raise InputError(cause, "Stop it where it was started, with Ctrl-C.")
        _update_launch(path, process.pid, was_stopped=True)
        with suppress(psutil.NoSuchProcess):
            process.terminate()  # psutil checks again that the pid is still this process


def _train(path: Path, arguments: list[str], device: str, preset: str | None = None) -> None:
    def record_exit() -> None:
        status = process.wait()
        with _run_lock, suppress(OSError):
            _update_launch(path, process.pid, exit_status=status)

    previous_pid = RunFolder(path).info().get("pid")
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / runs.LAUNCH_LOG).unlink(missing_ok=True)
        with (path / runs.LAUNCH_LOG).open("xb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = _run_module(["art_unsloth", *arguments], {}, **streams)
    except OSError as error:
        fix = "Check the disk's space and the folder's permissions, or give another --runs."
        raise InputError(f"Cannot start a run in {path}: {error.strerror}.", fix) from error
    started = datetime.now(UTC).isoformat(timespec="seconds")
    LaunchRecord(process.pid, previous_pid, started, device, preset=preset).write(path)
    threading.Thread(target=record_exit, daemon=True).start()


def _update_launch(path: Path, pid: int, **changes: Any) -> None:
    if (launch := LaunchRecord.read(path)) and launch.pid == pid:
        replace(launch, **changes).write(path)


def _run_module(arguments: list[str], extra: dict[str, str], **streams: Any) -> subprocess.Popen:
    """It gets a session of its own, out of reach of the dashboard's Ctrl-C and terminal."""
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    # A checkout is not installed, and the dashboard may have been started from any folder.
    search = (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, search)), **extra}
    command = [sys.executable, "-u", "-P", "-m", *arguments]
    return subprocess.Popen(command, env=environment, start_new_session=True, **streams)


@dataclass(frozen=True)
class PickedAdapter:
    """The run and checkpoint that are chosen in the Use tab."""

    folder: Path
    run: str | None
    checkpoint: str | None
    share_gpu: bool = False

    def find(self) -> Trained:
        checkpoint = None if self.checkpoint == FINAL else self.checkpoint or None
        return Trained.find(runs.run_path(self.folder, self.run), checkpoint)


class Command:
    """Making one starts it, and makes it the `latest` of its name."""

    def __init__(self, name: CommandName, pick: PickedAdapter, options: list[str]) -> None:
        self.name, self.trained, self._was_stopped = name, pick.find(), False
        self.weights = weights_of(self.trained)
        self.api_key = secrets.token_hex(16)
        device = "cpu" if self.trained.config().model.device == "cpu" else "auto"
        self.gpu = gpu_for(device)
        if self.trained.adapter != self.trained.folder.adapter:
            options = [*options, f"--checkpoint={pick.checkpoint}"]
        with _command_lock:
            if (earlier := latest.get(name)) and earlier.is_alive:
                cause = f"`{name}` is still at work on {earlier.trained.name}."
                raise InputError(cause, "Wait for it, or stop it.")
            if not pick.share_gpu:
                require_free_gpu(pick.folder, device)
            # These files have no names, so nothing is left behind however the dashboard ends.
            self.stdout, self.stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
            self.process = _run_module(
                [tether.__name__, name, str(self.trained.folder.path), *options],
                {KEY_VARIABLE: self.api_key} if name == "serve" else {},
                stdin=subprocess.PIPE,
                stdout=self.stdout,
                stderr=self.stderr,
            )
            latest[name] = self

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    @property
    def status(self) -> runs.RunStatus:
        if self.is_alive:
            return "stopping" if self._was_stopped else "running"
        if self._was_stopped:
            return "stopped"
        return "failed" if self.process.returncode else "finished"

    def stop(self) -> None:
        self._was_stopped |= self.is_alive
        assert self.process.stdin
        self.process.stdin.close()


def weights_of(trained: Trained) -> str:
    """It differs for a run that was replaced or trained further, although its name is the same."""
    return results.digest([trained.adapter, results.stamp(trained.adapter)])


def chat_server(pick: PickedAdapter) -> Command:
    """The server for this adapter, which may still be loading. Any other is stopped first."""
    with _command_lock:
        trained = pick.find()
        if server := latest.get("serve"):
            if server.status == "running" and server.weights == weights_of(trained):
                return server
            server.stop()
            server.process.wait()
        return Command("serve", pick, ["--port=0"])


def start_export(pick: PickedAdapter, format_: str, quantization: str, base_weights: str) -> None:
    """It writes to a new name in the run's own folder, so the page can overwrite nothing."""
    trained = pick.find()
    if format_ not in FORMATS:
        raise InputError(f"There is no format {format_}.", f"Choose from: {', '.join(FORMATS)}.")
    name = f"{trained.name}-{format_}-{datetime.now():%Y%m%d-%H%M%S}{'.gguf' * (format_ == 'gguf')}"
    options = [f"--format={format_}", f"--out={trained.folder.path / EXPORTS / name}"]
    options += [f"--quantization={quantization}"] if format_ in QUANTIZED_FORMATS else []
    options += [f"--base-weights={base_weights}"] if format_ != "adapter" else []
    Command("export", pick, options)


def require_free_gpu(folder: Path, device: str) -> None:
    if (wanted := gpu_for(device)) is None:
        return
    for command in [*latest.values()]:
        if command.is_alive and command.gpu == wanted:
            user = "The chat with" if command.name == "serve" else f"`{command.name}` of"
            raise GpuInUseError(
                f"{user} {command.trained.name} is using the same GPU, and both may not fit.",
                "Unload or stop it in the Use tab. If the GPU has room, go ahead anyway.",
            )
    for job in results.running():
        if job.gpu == wanted:
            raise GpuInUseError(
                f"A {job.function.__name__} is using the same GPU, and both may not fit.",
                "Wait for it, or stop it in its tab. If the GPU has room, go ahead anyway.",
            )
    for run in runs.list_runs(folder):
        if run.is_alive and _gpu_of_run(run.path) == wanted:
            raise GpuInUseError(
                f"{run.name} is using the same GPU. Two runs seldom fit, and both may fail.",
                "Wait for it or stop it. If the GPU has room for both, go ahead anyway.",
            )


def _gpu_of_run(path: Path) -> str | None:
    folder, launch = RunFolder(path), LaunchRecord.read(path)
    device = folder.info().get("device", "").partition(":")[0]  # known once the model is loaded
    environment: Mapping[str, str] = os.environ
    with suppress(InputError, psutil.Error):
        device = device or (launch.device if launch else load_config(folder.config).model.device)
        if process := runs.find_process(path):
            environment = process.environ()
    return gpu_for(device or "auto", environment)


def gpu_for(device: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """A name that two processes share if they take the same GPU. It is None on a CPU."""
    if device in ("auto", "cuda") and (gpus := nvidia_gpus(environment)):
        return gpus[0].uuid
    if device == "auto":
        device = "mps" if sys.platform == "darwin" else "cpu"
    return None if device == "cpu" else device
