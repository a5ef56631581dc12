"""The run folder. Nothing in it holds the folder's own path, so it can be moved."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from art_unsloth.errors import InputError
from art_unsloth.runs import files
from art_unsloth.runs.step_log import Row, drop_late_rows
from art_unsloth.types import Kind, Rollout

FORMAT_VERSION = 1
PROBLEM_RESULT = "result.json"
BEST = "best"
SELECTION = "selection.json"  # in the best adapter's folder
SEEN_TASKS = "seen_tasks.txt"
_MANIFEST = "complete.json"
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.rollouts = self.path / "rollouts.jsonl"
        self.alarms = self.path / "alarms.jsonl"
        self.log = self.path / "run.log"
        self.summary = self.path / "summary.json"
        self.adapter = self.path / "adapter"
        self.best = self.path / BEST
        self.start_adapter = self.path / "start_adapter"
        self.checkpoints = self.path / "checkpoints"
        self.evaluations = self.path / "evaluations"
        self.problems = self.path / "problems"
        self._info = self.path / "run.json"

    @classmethod
    def fresh(cls, path: Path | None, name: str) -> "RunFolder":
        """A place for a new run. Nothing is written yet."""
        if path is None:
            path = stem = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}")
            for number in range(2, 1000):
                if not path.exists():
                    break
                path = stem.with_name(f"{stem.name}-{number}")
        folder = cls(path)
        folder.require_unused()
        return folder

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not (folder._info.is_file() and folder.config.is_file()):
            fix = "Name the folder that holds run.json and config.yaml."
            raise InputError(f"{path} is not a run folder.", fix)
        if (version := folder.info().get("format_version", 0)) > FORMAT_VERSION:
            cause = f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}."
            raise InputError(cause, "Upgrade art-unsloth.")
        return folder

    def require_unused(self) -> None:
        if self._info.exists():
            fix = f"Continue it with --resume {self.path}, or choose another --output-dir."
            raise InputError(f"{self.path} already holds a run.", fix)
        if self.path.is_file() or any(not p.name.startswith(".") for p in self.path.glob("*")):
            raise InputError(f"{self.path} is not an empty folder.", "Choose another --output-dir.")
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"Cannot write to {nearest}.", "Choose another --output-dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, however it dies."""
        lock = FileLock(self.path / _LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except Timeout:
            cause = f"Another process is writing to {self.path}."
            raise InputError(cause, "Wait for it to end, or stop it.") from None
        except OSError as error:
            cause = f"Cannot write to {self.path}: {error.strerror}."
            raise InputError(cause, "Choose another --output-dir.") from error
        try:
            yield
        finally:
            lock.release()

    def info(self) -> dict[str, Any]:
        try:
            return json.loads(self._info.read_bytes()) if self._info.exists() else {}
        except ValueError as error:
            raise InputError(f"{self._info} is damaged: {error}.", "Restore it.") from error

    @property
    def kind(self) -> Kind:
        return self.info().get("kind", "grpo")

    @property
    def warm_start(self) -> "RunFolder":
        """The supervised stage before GRPO has logs and checkpoints of its own."""
        return RunFolder(self.path / "sft")

    def record(self, **fields: Any) -> None:
        files.write_json(self._info, {"format_version": FORMAT_VERSION, **self.info(), **fields})

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        files.append_rows(self.metrics, [{"step": step, **metrics}])

    def log_rollouts(self, step: int, groups: Sequence[Sequence[Rollout]]) -> None:
        files.append_rows(
            self.rollouts,
            (
                {"step": step, "group": number, **rollout_row(rollout)}
                for number, group in enumerate(groups)
                for rollout in group
            ),
        )

    def evaluation(self, step: int) -> Path:
        return self.evaluations / f"step-{step}.json"

    @contextmanager
    def new_checkpoint(self, step: int, keep: int) -> Iterator[Path]:
        """Older checkpoints go only after this one is whole."""
        for log in (self.metrics, self.rollouts):
            files.sync(log)  # or a power cut could leave a checkpoint ahead of its rows
        with files.whole_folder(self.checkpoint(step)) as partial:
            yield partial
            files.write_json(partial / _MANIFEST, _sizes(partial))
        for old in _numbers(self.checkpoints, "checkpoint-")[:-keep]:
            shutil.rmtree(self.checkpoint(old))

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"checkpoint-{step}"

    def checkpoint_steps(self) -> list[int]:
        """Of the whole ones."""
        steps = _numbers(self.checkpoints, "checkpoint-")
        return [step for step in steps if _is_whole(self.checkpoint(step))]

    def last_checkpoint_step(self) -> int:
        return max(self.checkpoint_steps(), default=0)

    def selection(self) -> Row:
        """The `step` and `score` of the best adapter; empty if none is kept."""
        file = self.best / SELECTION
        return json.loads(file.read_bytes()) if file.exists() else {}

    def best_step(self) -> int:
        return self.selection().get("step", 0)

    def problem_results(self) -> list[Row]:
        """Of the problems that `adapt` has finished, in their order."""
        found = self.problems.glob(f"[0-9]*/{PROBLEM_RESULT}")
        ordered = sorted(found, key=lambda file: int(file.parent.name.partition("-")[0]))
        return [json.loads(file.read_bytes()) for file in ordered]

    def saved_step(self) -> int:
        """The step that a resume goes on after."""
        if self.kind == "adapt":
            return sum(result["steps"] for result in self.problem_results())
        return self.last_checkpoint_step()

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, as it is about to happen again."""
        for later in _numbers(self.checkpoints, "checkpoint-"):
            if later > step:
                shutil.rmtree(self.checkpoint(later))
        for later in _numbers(self.evaluations, "step-"):
            if later > step:
                self.evaluation(later).unlink()
        if self.best_step() > step:
            shutil.rmtree(self.best)
        for partial in self.checkpoints.glob(".checkpoint-*"):
            shutil.rmtree(partial)
        last = (step, self.kind == "adapt" or self.evaluation(step).exists())
        drop_late_rows(self.metrics, lambda row: (row["step"], is_evaluation(row)) > last)
        drop_late_rows(self.rollouts, lambda row: row["step"] > step)


def is_evaluation(row: Row) -> bool:
    return any(key.startswith("eval/") for key in row)


def rollout_row(rollout: Rollout) -> Row:
    return {
        "prompt": rollout.messages[: rollout.opening_length],
        "completion": rollout.completion,
        "answer": rollout.task.answer,
        "scores": rollout.scores,
        "reasons": rollout.reasons,
        "total": rollout.total,
        "advantage": rollout.advantage,
        "stop_reason": rollout.stop_reason,
        "tokens": len(rollout.completion_ids),
        "info": rollout.task.info,
        **({"tools": rollout.tools} if rollout.tools else {}),
        **({"error": rollout.error} if rollout.error else {}),
    }


def _numbers(folder: Path, prefix: str) -> list[int]:
    matches = (re.fullmatch(rf"{prefix}(\d+)(\.json)?", path.name) for path in folder.glob("*"))
    return sorted(int(match[1]) for match in matches if match)


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.name != _MANIFEST}


def _is_whole(checkpoint: Path) -> bool:
    try:
        return (
            json.loads((checkpoint / _MANIFEST).read_bytes()).items() <= _sizes(checkpoint).items()
        )
    except (OSError, ValueError):
        return False
