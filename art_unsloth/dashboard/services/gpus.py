"""Which GPU a run or a command takes, so that the page can ask before it is shared."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.config import load_config
from art_unsloth.dashboard.services.commands import latest
from art_unsloth.dashboard.services.processes import Launch, find_process
from art_unsloth.dashboard.services.run_list import list_runs
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import RunFolder


class GpuInUseError(InputError):
    """A warning, which `share_gpu` overrules."""


def require_free_gpu(runs: Path, device: str) -> None:
    if (wanted := gpu_for(device)) is None:
        return
    for command in [*latest.values()]:
        if command.is_alive and command.gpu == wanted:
            user = "The chat with" if command.name == "serve" else f"`{command.name}` of"
            raise GpuInUseError(
                f"{user} {command.trained.name} is using the same GPU, and both may not fit.",
                "Unload or stop it in the Use tab. If the GPU has room, go ahead anyway.",
            )
    for run in list_runs(runs):
        if run.is_alive and _gpu_of_run(run.path) == wanted:
            raise GpuInUseError(
                f"{run.name} is using the same GPU. Two runs seldom fit, and both may fail.",
                "Wait for it or stop it. If the GPU has room for both, go ahead anyway.",
            )


def _gpu_of_run(path: Path) -> str | None:
    folder, launch = RunFolder(path), Launch.read(path)
    device = folder.info().get("device", "").partition(":")[0]  # known once the model is loaded
    environment: Mapping[str, str] = os.environ
    with suppress(InputError, psutil.Error):
        device = device or (launch.device if launch else load_config(folder.config).model.device)
        if process := find_process(path):
            environment = process.environ()
    return gpu_for(device or "auto", environment)


def gpu_for(device: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """A name that two runs share if they take the same GPU."""
    if device in ("auto", "cuda") and (gpus := nvidia_gpus(environment)):
        return gpus[0].uuid
    if device == "auto":
        device = "mps" if sys.platform == "darwin" else "cpu"
    return None if device == "cpu" else device
