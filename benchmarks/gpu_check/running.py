"""Running the parts, each in a process of its own, as many at once as the machine has room for."""

import fcntl
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from art_unsloth.backends.hardware import ram_gib

ROOT = Path(__file__).parents[2]
_LOG_CHARACTERS = 6000


class Place:
    """What a part knows of the check around it."""

    def __init__(self, folder, own_folder, is_rehearsal):
        self.folder, self.own_folder, self.is_rehearsal = folder, own_folder, is_rehearsal
        self._lock = (folder / "lock").open("a")
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def take_the_machine(self):
        """Returns once every other part has ended or is waiting here too, so timing can start."""
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def tasks(self):
        """For data.train: prompts of about 150 tokens, or the shortest for Triton's interpreter."""
        if not self.is_rehearsal:
            return "addition"
        (file := self.own_folder / "tasks.csv").write_text("prompt,answer\na,1\nb,2\nc,3\n")
        return str(file)

    def device(self, backend, needs_triton=False):
        """For model.device. In a rehearsal, what needs Triton gets the pretend GPU."""
        if not self.is_rehearsal:
            return "auto"
        if backend == "torch" and not needs_triton:
            return "cpu"
        from tests.unsloth_backend import pretend_gpu

        pretend_gpu.install(self.own_folder)
        if backend == "unsloth":
            pretend_gpu.start_unsloth(with_engine=False)
        return "auto"


@dataclass
class _Started:
    part: object
    process: subprocess.Popen
    folder: Path
    began: float

    def end(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def result(self, status):
        """`status` is for a part that gave no result of its own."""
        log = (self.folder / "log").read_text(errors="replace").strip()
        result = {"status": status, "summary": log.rpartition("\n")[2][:300]}
        if (file := self.folder / "result.json").exists():
            result = json.loads(file.read_text())
        result["seconds"] = round(time.monotonic() - self.began)
        return result if result["status"] == "ok" else result | {"log": log[-_LOG_CHARACTERS:]}


def run_parts(parts, gpu, folder, seconds, is_rehearsal):
    """Yields each part's name and result as it ends."""
    deadline, waiting, running, statuses = time.monotonic() + seconds, list(parts), [], {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            ended = {}
            for started in [each for each in running if each.process.poll() is not None]:
                running.remove(started)
                started.end()
                ended[started.part.name] = started.result("failed")
            for part in [each for each in waiting if not each.after or each.after in statuses]:
                before = statuses.get(part.after, "ok")
                if part.skipped:
                    ended[part.name] = {"status": "skipped", "summary": part.skipped}
                elif before != "ok":
                    ended[part.name] = {"status": before, "summary": f"it needs {part.after}"}
                elif not running or _has_room([part, *(each.part for each in running)], gpu):
                    running.append(_start(part, folder, parts.index(part), is_rehearsal))
                elif part.vram_gib >= gpu.memory_gib:
                    break  # or the parts behind it would never leave it the whole GPU
                else:
                    continue
                waiting.remove(part)
            statuses |= {name: result["status"] for name, result in ended.items()}
            yield from ended.items()
            time.sleep(0.1)
    finally:
        for started in running:
            started.end()
    late = {"status": "late", "summary": "the time was up; --minutes allows more"}
    yield from ((started.part.name, started.result("late") | late) for started in running)
    yield from ((part.name, late) for part in waiting)


def _has_room(parts, gpu):
    return (
        len(parts) <= len(os.sched_getaffinity(0)) - 1
        and sum(part.vram_gib for part in parts) <= 0.9 * gpu.memory_gib
        and sum(part.ram_gib for part in parts) <= 0.9 * ram_gib()
    )


def _start(part, folder, number, is_rehearsal):
    (own := folder / f"part-{number}").mkdir()
    variables = {
        "OMP_NUM_THREADS": "2",
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(folder),  # where torch keeps compiled kernels, which the parts then share
        # Each process writes Unsloth's generated modules anew.
        "UNSLOTH_COMPILE_LOCATION": str(own / "unsloth_compiled_cache"),
    }
    work = json.dumps([part.function, part.arguments, str(own), is_rehearsal])
    with (own / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, work],
            cwd=ROOT,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return _Started(part, process, own, time.monotonic())


def _be_part(function, arguments, own_folder, is_rehearsal):
    own, (module, name) = Path(own_folder), function.split(":")
    place = Place(own.parent, own, is_rehearsal)
    result = getattr(importlib.import_module(f"{__package__}.{module}"), name)(place, **arguments)
    (own / "result.json").write_text(json.dumps({"status": "ok", **result}))


if __name__ == "__main__":
    _be_part(*json.loads(sys.argv[1]))
