"""The run folder. Nothing in it holds the folder's own path, so it can be moved."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from art_unsloth.config import Config, load_config
from art_unsloth.config.files import read_preset, to_yaml
from art_unsloth.config.loading import Source
from art_unsloth.errors import InputError
from art_unsloth.runs import files
from art_unsloth.runs.moving import moved_files, relative_paths, with_new_paths
from art_unsloth.runs.step_log import Row, drop_late_rows
from art_unsloth.types import Kind, Rollout

FORMAT_VERSION = 1
PROBLEM_RESULT = "result.json"
BEST = "best"
SELECTION = "selection.json"  # in the best adapter's folder
ADAPTER_STEP = "step.json"  # in the final one's, so that one rename replaces both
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
        self._has_default_name = False

    @classmethod
    def fresh(cls, path: Path | None, name: str) -> "RunFolder":
        """A place for a new run. Nothing is written yet."""
        stem = Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}")
        folder = cls(path or next(each for each in _numbered(stem) if not each.exists()))
        folder._has_default_name = path is None
        folder.require_unused()
        return folder

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        info = folder.info() if folder._info.is_file() else {}
        if not info and (folder.path / _LOCK).exists() and not folder.config.exists():
            cause = f"The run in {path} has not got as far as storing its settings."
            raise InputError(cause, "If it has ended, start it again with the same command.")
        if not (info and ("settings" in info or folder.config.is_file())):
            fix = "Name the folder that holds run.json and config.yaml."
            raise InputError(f"{path} is not a run folder.", fix)
        if not folder.config.exists() or any(map(files.is_set_aside, folder._replaceable)):
            with suppress(InputError, OSError), folder.locked():  # a live run sees to it itself
                folder._recover()
        return folder

    def claimed(self) -> "RunFolder":
        """Runs that start in the same second have the same default name, so the later moves on."""
        for path in _numbered(self.path) if self._has_default_name else ():
            try:
                path.mkdir(parents=True)
                return RunFolder(path)
            except OSError:
                if not path.exists():
                    break  # `locked` says why
        return self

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
            info = json.loads(self._info.read_bytes()) if self._info.exists() else {}
        except ValueError as error:
            raise InputError(f"{self._info} is damaged: {error}.", "Restore it.") from error
        if not (isinstance(info, dict) and isinstance(info.get("format_version", 0), int)):
            raise InputError(f"{self._info} is damaged: it is not a run's record.", "Restore it.")
        if (found := info.get("format_version", 0)) > FORMAT_VERSION:
            cause = (
                f"{self.path} has format {found}, and this release reads up to {FORMAT_VERSION}."
            )
            raise InputError(cause, "Upgrade art-unsloth.")
        return info

    def settings(self) -> Config:
        """Those that the run last started with, whatever has been done to config.yaml since."""
        recorded = self.info().get("settings")
        if not recorded:
            return load_config(self.config)
        return Config.model_validate(with_new_paths(recorded, self._moved_files()))

    def config_source(self) -> Source:
        """config.yaml, as it has to read now that the files it names may have moved with it."""
        moved = self._moved_files()
        return with_new_paths(read_preset(self.config), moved) if moved else self.config

    def _moved_files(self) -> dict[str, str]:
        return moved_files(self.info().get("relative_paths", {}), self.path)

    def begin(self, settings: Config, **fields: Any) -> None:
        """One write makes it a run: config.yaml can be made again from run.json."""
        values = settings.model_dump(mode="json")
        self.record(**fields, settings=values, relative_paths=relative_paths(values, self.path))
        files.write_text(self.config, to_yaml(settings))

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

    def is_outdated(self, step: int) -> bool:
        """Whether the scoring changed after its evaluation. The first is then made again."""
        return 0 < step <= self.info().get("rescored_after", 0)

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        for log in (self.metrics, self.rollouts):
            files.sync(log)  # or a power cut could leave a checkpoint ahead of its rows
        with files.whole_folder(self.checkpoint(step)) as partial:
            yield partial
            files.write_json(partial / _MANIFEST, _sizes(partial))

    def prune_checkpoints(self, keep: int) -> None:
        """Only whole ones count towards `keep`."""
        kept = self.checkpoint_steps()[-keep:]
        for step in _numbers(self.checkpoints, "checkpoint-"):
            if step not in kept:
                files.remove_folder(self.checkpoint(step))

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"checkpoint-{step}"

    def checkpoint_steps(self) -> list[int]:
        """Of the whole ones."""
        steps = _numbers(self.checkpoints, "checkpoint-")
        return [step for step in steps if _is_whole(self.checkpoint(step))]

    def last_checkpoint_step(self) -> int:
        return max(self.checkpoint_steps(), default=0)

    def adapter_step(self) -> int:
        file = self.adapter / ADAPTER_STEP
        return json.loads(file.read_bytes())["step"] if file.exists() else 0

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
        self._recover()
        for folder in (self.path, self.checkpoints, self.evaluations, self.problems):
            files.remove_leftovers(folder)
        for later in _numbers(self.checkpoints, "checkpoint-"):
            if later > step:
                files.remove_folder(self.checkpoint(later))
        for later in _numbers(self.evaluations, "step-"):
            if later > step:
                self.evaluation(later).unlink()
        if self.best_step() > step:
            files.remove_folder(self.best)
        last = (step, self.kind == "adapt" or self.evaluation(step).exists())
        drop_late_rows(self.metrics, lambda row: (row["step"], is_evaluation(row)) > last)
        for log in (self.rollouts, self.alarms):
            drop_late_rows(log, lambda row: row["step"] > step)

    @property
    def _replaceable(self) -> tuple[Path, Path]:
        return self.adapter, self.best

    def _recover(self) -> None:
        """Put back what a crash left missing. Call it with the lock held."""
        for path in self._replaceable:
            files.restore(path)
        if "settings" in self.info() and not self.config.exists():
            files.write_text(self.config, to_yaml(self.settings()))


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


def _numbered(stem: Path) -> Iterator[Path]:
    yield stem
    for number in itertools.count(2):
        yield stem.with_name(f"{stem.name}-{number}")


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
