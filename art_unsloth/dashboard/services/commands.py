"""A command that uses a run, in a process that the dashboard watches and that ends with it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Literal

import art_unsloth
from art_unsloth.dashboard.services import tether
from art_unsloth.dashboard.services.tails import as_shown, error_in
from art_unsloth.runs.trained import Trained

Name = Literal["serve", "eval", "export"]
Status = Literal["running", "stopping", "finished", "stopped", "failed"]

_TAIL_BYTES = 2**15
_LOG_LINES = 40

# The last of each name. Every page shares them, as they share the GPU.
latest: dict[Name, "Command"] = {}


def child_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    # A checkout is not installed, and the dashboard may have been started from any folder.
    search = (str(Path(art_unsloth.__file__).parent.parent), os.environ.get("PYTHONPATH"))
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, search))}


class Command:
    def __init__(
        self,
        name: Name,
        trained: Trained,
        arguments: Sequence[str],
        gpu: str | None,
        variables: Mapping[str, str],
    ) -> None:
        self.name, self.trained, self.gpu, self.variables = name, trained, gpu, variables
        # They have no names, so nothing is left behind, and they close when this is dropped.
        self._stdout, self._stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._was_stopped = False
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", tether.__name__, name, *arguments],
            stdin=subprocess.PIPE,
            stdout=self._stdout,
            stderr=self._stderr,
            env={**child_environment(), **variables},
            start_new_session=True,
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def status(self) -> Status:
        if self.is_alive:
            return "stopping" if self._was_stopped else "running"
        if self._was_stopped:
            return "stopped"
        return "failed" if self._process.returncode else "finished"

    def result(self) -> str:
        return as_shown(_last_lines(self._stdout))

    def log(self) -> str:
        return as_shown(_last_lines(self._stderr)[-_LOG_LINES:])

    def cause(self) -> str:
        """Of a failure, with its fix."""
        if error := error_in(self.log()):
            return error
        status = self._process.returncode
        memory = " That is what the system does when memory runs out." * (status == -9)
        return f"It ended with status {status}.{memory} Read its log."

    def stop(self) -> None:
        self._was_stopped |= self.is_alive
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self) -> None:
        self._process.wait()


def _last_lines(file: IO[bytes]) -> list[bytes]:
    # Without seeking, as the child writes at the same position.
    start = max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES)
    return os.pread(file.fileno(), _TAIL_BYTES, start).split(b"\n")[bool(start) :]
