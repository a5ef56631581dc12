"""Serving, evaluating and exporting a run from the dashboard."""

import secrets
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from art_unsloth.dashboard.services.commands import Command, Name, latest
from art_unsloth.dashboard.services.gpus import gpu_for, require_free_gpu
from art_unsloth.dashboard.services.run_list import run_path
from art_unsloth.deploy.exports import FORMATS
from art_unsloth.deploy.serve import KEY_VARIABLE
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import BEST, RunFolder
from art_unsloth.runs.trained import Trained

FINAL = "final"
QUANTIZED_FORMATS = ("gguf", "ollama")

_starting = threading.RLock()  # two clicks must not both start one


@dataclass(frozen=True)
class Pick:
    """What the page has chosen."""

    runs: Path
    run: str | None
    checkpoint: str | None
    share_gpu: bool = False

    def find(self) -> Trained:
        if not self.run:
            raise InputError("No run is picked.", "Pick one above, or start one in the Runs tab.")
        checkpoint = None if self.checkpoint == FINAL else self.checkpoint or None
        return Trained.find(run_path(self.runs, self.run), checkpoint)


def adapters_of(path: Path) -> list[str]:
    """Those that it has so far, the newest first."""
    folder = RunFolder(path)
    named = [FINAL] * folder.adapter.is_dir() + [BEST] * folder.best.is_dir()
    return [*named, *map(str, reversed(folder.checkpoint_steps()))]


def chat_server(pick: Pick) -> Command:
    """The one that has this adapter, which may still be loading. Any other is stopped first."""
    with _starting:
        trained = pick.find()
        if server := latest.get("serve"):
            loaded = (server.trained.adapter, server.trained.step)
            if server.status == "running" and loaded == (trained.adapter, trained.step):
                return server
            server.stop()
            server.wait()
        return _start("serve", pick, ["--port=0"], {KEY_VARIABLE: secrets.token_hex(16)})


def start_eval(pick: Pick, eval_file: Path | None, samples: str) -> None:
    if samples and not (samples.isdecimal() and len(samples) < 10 and int(samples)):
        raise InputError(f"{samples} is not a number of samples.", "Type 1 or more, or nothing.")
    options = [f"--eval-file={eval_file}"] * bool(eval_file)
    _start("eval", pick, options + [f"--samples={samples}"] * bool(samples), {})


def start_export(pick: Pick, format_: str, quantization: str) -> None:
    """Into a new place in the run's own folder, so that the page can overwrite nothing."""
    trained = pick.find()
    if format_ not in FORMATS:
        raise InputError(f"There is no format {format_}.", f"Choose from: {', '.join(FORMATS)}.")
    name = f"{trained.name}-{format_}-{datetime.now():%Y%m%d-%H%M%S}{'.gguf' * (format_ == 'gguf')}"
    options = [f"--format={format_}", f"--out={trained.folder.path / 'exports' / name}"]
    options += [f"--quantization={quantization}"] * (format_ in QUANTIZED_FORMATS)
    _start("export", pick, options, {})


def stop(name: Name) -> None:
    if command := latest.get(name):
        command.stop()


def _start(name: Name, pick: Pick, options: list[str], variables: Mapping[str, str]) -> Command:
    with _starting:
        if (earlier := latest.get(name)) and earlier.is_alive:
            cause = f"`{name}` is still at work on {earlier.trained.name}."
            raise InputError(cause, "Wait for it, or stop it.")
        trained = pick.find()
        device = "cpu" if trained.config().model.device == "cpu" else "auto"
        if not pick.share_gpu:
            require_free_gpu(pick.runs, device)
        if trained.adapter != trained.folder.adapter:
            options = [*options, f"--checkpoint={pick.checkpoint}"]
        arguments = [str(trained.folder.path), *options]
        latest[name] = Command(name, trained, arguments, gpu_for(device), variables)
        return latest[name]
