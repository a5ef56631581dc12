"""The folder that holds everything about a run. It never stores its own path, so it can move."""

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
from art_unsloth.config.loading import Source, as_it_began, read_preset
from art_unsloth.config.schema import ModelSettings
from art_unsloth.config.yaml_text import to_yaml
from art_unsloth.errors import InputError
from art_unsloth.runs import files
from art_unsloth.runs.files import Row
from art_unsloth.runs.relocation import copy_code, moved_files, record_paths, with_new_paths
from art_unsloth.types import Kind, Rollout, Task

FORMAT_VERSION = 2
PROBLEM_RESULT = "result.json"
BEST = "best"
SELECTION = "selection.json"  # in the best adapter's folder
ADAPTER_STEP = "step.json"  # in the final adapter's folder, so that one rename replaces both
SEEN_TASKS = "seen_tasks.txt"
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
        self.eval_tasks = self.path / "eval_tasks.jsonl"
        self.set_aside = self.path / "set_aside"
        self.problems = self.path / "problems"
        self._info = self.path / "run.json"
        self._has_default_name = False

    @classmethod
    def fresh(cls, path: Path | None, name: str) -> "RunFolder":
        """Choose the folder for a new run. Nothing is written yet."""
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
            with suppress(InputError, OSError), folder.locked():  # a live run recovers by itself
                folder._recover()
        return folder

    def claimed(self) -> "RunFolder":
        """Runs that start in the same second get the same default name, so number the later one."""
        for path in _numbered(self.path) if self._has_default_name else ():
            try:
                path.mkdir(parents=True)
                return RunFolder(path)
            except OSError:
                if not path.exists():
                    break  # `locked` will explain why it cannot be made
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
        """The operating system releases the lock when this process dies, even by kill -9."""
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
            cause = f"{self.path} has format {found}; this release reads up to {FORMAT_VERSION}."
            raise InputError(cause, "Upgrade art-unsloth.")
        return info

    def settings(self) -> Config:
        """The settings that the run last started with, even if config.yaml has been edited."""
        recorded = self.info().get("settings")
        if not recorded:
            return load_config(self.config)
        moved = moved_files(self.info(), self.path)
        return Config.model_validate(with_new_paths(as_it_began(recorded), moved))

    def config_source(self) -> Source:
        """config.yaml, with new paths for any files that have moved along with the run."""
        moved = moved_files(self.info(), self.path)
        return with_new_paths(read_preset(self.config), moved) if moved else self.config

    def begin(self, settings: Config, **fields: Any) -> None:
        """Writing run.json is what makes this a run. config.yaml can be rebuilt from it."""
        values = settings.model_dump(mode="json")
        fields |= {"format_version": FORMAT_VERSION, "split_version": self.split_version}
        self.record(**fields, settings=values, **record_paths(values, self.path))
        files.write_text(self.config, to_yaml(settings))
        copy_code(values, self.path, refresh=True)

    def copy_late_imports(self) -> None:
        """Copy the modules that a reward did not import until it was called."""
        copy_code(self.info()["settings"], self.path, refresh=False)

    @property
    def split_version(self) -> int:
        """The format that the run began in. It keeps that release's way of holding tasks out."""
        info = self.info()
        return info.get("split_version", info.get("format_version", FORMAT_VERSION))

    @property
    def reads_as_written(self) -> bool:
        """A run from before `data.as_written` existed keeps the prompts that it began with."""
        data = self.info().get("settings", {}).get("data")
        return data is not None and data.get("as_written", True)

    def revision_for(self, model: ModelSettings) -> str | None:
        """The hub commit that the run loaded, unless `model` has been changed to name another."""
        info = self.info()
        own = info.get("settings", {}).get("model", {})
        is_own = own.get("name") == model.name and model.revision in (None, own.get("revision"))
        return (info.get("revision") if is_own else None) or model.revision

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

    def logged_groups(self) -> Iterator[list[Rollout]]:
        """As far as the log keeps them, which is without their tokens."""

        def rollout(row: Row) -> Rollout:
            played = Rollout.of(Task(row["prompt"], row["answer"]), row["completion"])
            played.scores, played.total = row["scores"], row["total"]
            played.stop_reason, played.error = row["stop_reason"], row.get("error")
            return played

        rows = files.read_rows(self.rollouts)
        for _, group in itertools.groupby(rows, lambda row: (row["step"], row["group"])):
            yield [*map(rollout, group)]

    def evaluation(self, step: int) -> Path:
        return self.evaluations / f"step-{step}.json"

    def read_evaluation(self, step: int) -> list[Row]:
        return json.loads(self.evaluation(step).read_bytes())

    def keep_evaluation(self, name: str, content: Any) -> Path:
        """Store an extra evaluation next to those of the steps, under an unused name."""
        stem = self.evaluations / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        names = (path.with_name(f"{path.name}.json") for path in _numbered(stem))
        self.evaluations.mkdir(exist_ok=True)
        files.write_json(file := next(each for each in names if not each.exists()), content)
        return file

    def is_outdated(self, step: int) -> bool:
        """Whether the scoring changed after this step was evaluated. Step 0 is redone instead."""
        return 0 < step <= self.info().get("rescored_after", 0)

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        for log in (self.metrics, self.rollouts):
            files.sync(log)  # or a power cut could leave a checkpoint ahead of its rows
        with files.whole_folder(self.checkpoint(step)) as partial:
            yield partial
            files.write_manifest(partial)

    def prune_checkpoints(self, keep: int) -> None:
        """Keep the newest `keep` undamaged checkpoints, and remove only weights they supersede."""
        kept = self.checkpoint_steps()[-keep:]
        newest = max(kept, default=0)
        for step in _numbers(self.checkpoints, "checkpoint-"):
            if step < newest and step not in kept:
                files.remove_folder(self.checkpoint(step))
        for folder in self.set_aside.glob("step-*"):
            if int(folder.name.split("-")[1]) <= newest:
                files.remove_folder(folder)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"checkpoint-{step}"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a complete and undamaged checkpoint."""
        steps = _numbers(self.checkpoints, "checkpoint-")
        return [step for step in steps if files.is_whole(self.checkpoint(step))]

    def saved_adapters(self) -> list[Path]:
        """Every checkpoint, whole or not, and the best adapter. The newest comes first."""
        steps = {self.checkpoint(n): n for n in _numbers(self.checkpoints, "checkpoint-")}
        steps |= {self.best: self.best_step()} if self.best.is_dir() else {}
        return sorted(steps, key=lambda path: -steps[path])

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
        """The results of the problems that `adapt` has finished, in their order."""
        found = self.problems.glob(f"[0-9]*/{PROBLEM_RESULT}")
        ordered = sorted(found, key=lambda file: int(file.parent.name.partition("-")[0]))
        return [json.loads(file.read_bytes()) for file in ordered]

    def saved_step(self) -> int:
        """The last step whose work is saved. A resume continues after it."""
        if self.kind == "adapt":
            return sum(result["steps"] for result in self.problem_results())
        return self.last_checkpoint_step()

    def rewind(self, step: int) -> None:
        """Remove what came after `step`, because a resume is about to repeat it."""
        self._recover()
        inner = (self.checkpoints, self.evaluations, self.problems, self.set_aside)
        for folder in (self.path, *inner):
            files.remove_leftovers(folder)
        for later in _numbers(self.checkpoints, "checkpoint-"):
            if later > step:
                self._set_aside(self.checkpoint(later), later)
        for later in _numbers(self.evaluations, "step-"):
            if later > step:
                self.evaluation(later).unlink()
        if self.best_step() > step:
            self._set_aside(self.best, self.best_step())
        last = (step, self.kind == "adapt" or self.evaluation(step).exists())
        files.drop_late_rows(self.metrics, lambda row: (row["step"], is_evaluation(row)) > last)
        for log in (self.rollouts, self.alarms):
            files.drop_late_rows(log, lambda row: row["step"] > step)

    def _set_aside(self, weights: Path, step: int) -> None:
        """Keep the weights until an undamaged checkpoint has reached their step again."""
        self.set_aside.mkdir(exist_ok=True)
        names = _numbered(self.set_aside / f"step-{step}")
        weights.rename(next(each for each in names if not each.exists()))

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
        "tokens": rollout.completion_tokens,
        "info": rollout.task.info,
        "seed": rollout.task.seed,
        **({"tools": rollout.tools} if rollout.tools else {}),
        **({"error": rollout.error} if rollout.error else {}),
        **({"failure": rollout.failure} if rollout.failure and not rollout.error else {}),
        **({"breaks": rollout.breaks} if rollout.breaks else {}),
    }


def _numbered(stem: Path) -> Iterator[Path]:
    yield stem
    for number in itertools.count(2):
        yield stem.with_name(f"{stem.name}-{number}")


def _numbers(folder: Path, prefix: str) -> list[int]:
    matches = (re.fullmatch(rf"{prefix}(\d+)(\.json)?", path.name) for path in folder.glob("*"))
    return sorted(int(match[1]) for match in matches if match)


def task_row(task: Task) -> dict[str, Any]:
    """The task as JSON, from which `Task(**row)` rebuilds it."""
    row = {"prompt": task.prompt, "answer": task.answer, "info": dict(task.info), "seed": task.seed}
    optional = {"source": task.source, "labels": [*task.labels], "instruction": task.instruction}
    return row | {key: value for key, value in optional.items() if value}


def keep_tasks(path: Path, tasks: Sequence[Task]) -> None:
    """Store a run's evaluation tasks, unless JSON would change them and so their scores."""
    rows = [task_row(task) for task in tasks]
    lines = [json.dumps(row, default=str, skipkeys=True) for row in rows]
    if rows and repr(list(map(json.loads, lines))) == repr(rows):
        files.write_text(path, "".join(f"{line}\n" for line in lines))


def kept_tasks(path: Path) -> list[Task]:
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [Task(**json.loads(line)) for line in lines]
    except (ValueError, TypeError) as error:
        fix = "Restore it, or give other tasks with --eval-file."
        raise InputError(f"{path} is damaged: {error}.", fix) from error
