"""`sweep`: several settings from one loaded model, of which the worse half drops out each round."""

import itertools
import json
import logging
import math
import shutil
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from art_unsloth.children import reaping_after_kill
from art_unsloth.config import Config, load_config
from art_unsloth.config.training_schema import BY_EPOCHS
from art_unsloth.errors import InputError, RunError
from art_unsloth.preflight.checking import check_job
from art_unsloth.preflight.starting import prepare_run
from art_unsloth.runs import files
from art_unsloth.runs.files import read_rows
from art_unsloth.runs.folder import RunFolder, is_evaluation
from art_unsloth.training import grpo
from art_unsloth.training.evaluation.results import finish
from art_unsloth.training.evaluation.validation import (
    validation_file,
    validation_score,
    with_validation_tasks,
)
from art_unsloth.training.lifecycle import open_run
from art_unsloth.training.run import RunResult, load_model

logger = logging.getLogger(__name__)

RECORD = "sweep.json"
_RATE_FACTORS = (0.25, 1, 4)
_FIXED = (
    "max_steps",
    "num_train_epochs",
    "max_time",
    "patience",
    "validate_every",
    "num_iterations",
    "vllm_",
)
# With other values of these, a run would begin differently, so trials cannot share their start.
_SHAPING_THE_START = ("sft.", "grpo.seed", "grpo.rescue", "grpo.max_completion_length", "grpo.t")
_DECISIONS = (
    *("is_new", "diagnosis", "rescue", "teacher", "imitated"),
    *("warm_start_undone", "diagnosis_after_warm_start", "grpo_follows"),
)


def start_sweep(config: Config, vary: Mapping[str, Sequence[Any]], folder: Path | None) -> Path:
    """Checks the trials and records them. With nothing to vary, it tries learning rates."""
    rate = config.grpo.learning_rate
    vary = vary or {"grpo.learning_rate": [float(f"{rate * x:.3g}") for x in _RATE_FACTORS]}
    for key in vary:
        section, _, name = key.partition(".")
        if section not in ("grpo", "sft") or (section == "grpo" and name.startswith(_FIXED)):
            cause = (
                "A sweep cannot vary this, as its trials share one loaded model and one schedule."
            )
            raise InputError(
                cause, "Vary another grpo or sft setting, or train each by itself.", key
            )
    combinations = [dict(zip(vary, x, strict=True)) for x in itertools.product(*vary.values())]
    if len({load_config(config, each).model_dump_json() for each in combinations}) < max(
        2, len(combinations)
    ):
        raise InputError("A sweep needs two or more different trials.", "Give different values.")
    if config.grpo.max_time:
        fix = "Leave it out, and set --max-steps. `probe` says how long a step takes."
        raise InputError("A sweep has no time limit.", fix, "grpo.max_time")
    if config.grpo.max_steps == BY_EPOCHS:
        config = load_config(config, {"grpo.max_steps": check_job(config).require_job().steps})
    rounds, unit = math.ceil(math.log2(len(combinations))), config.grpo.num_iterations
    if not (first := (config.grpo.max_steps >> rounds) // unit * unit):
        cause = f"{len(combinations)} trials need at least {unit << rounds} steps."
        raise InputError(cause, "Raise it, or try fewer values.", "grpo.max_steps")
    config = load_config(config, {"grpo.validate_every": first})
    path = RunFolder.fresh(folder, f"{config.name}-sweep").path
    jobs = [
        prepare_run("grpo", load_config(config, x), RunFolder(path), is_quiet=True)[0]
        for x in combinations
    ]
    if not with_validation_tasks(jobs[0]).validation_tasks:
        raise InputError("There are too few tasks to compare trials on.", "Add more.", "data.train")
    path.mkdir(parents=True, exist_ok=True)
    record = {
        "settings": config.model_dump(mode="json"),
        "trials": {f"trial-{n}": each for n, each in enumerate(combinations, 1)},
        "largest": f"trial-{1 + max(range(len(jobs)), key=lambda n: jobs[n].context_length)}",
        "rounds": [{"step": first << n, "scores": {}} for n in range(rounds)],
    }
    files.write_json(path / RECORD, record)
    return path


def continue_sweep(path: Path) -> tuple[dict[str, Any], RunResult]:
    """Returns the sweep's record and the winner's result. The trials are chosen by validation."""
    if not (path / RECORD).is_file():
        raise InputError(f"{path} is not a sweep's folder.", f"Name the one that holds {RECORD}.")
    with ExitStack() as cleanup, reaping_after_kill():
        try:
            cleanup.enter_context(FileLock(path / ".lock", timeout=1))
        except Timeout:
            raise InputError(f"Another process is running {path}.", "Wait for it to end.") from None
        record = json.loads((path / RECORD).read_bytes())
        trials, left = _Trials(path, record, cleanup), list(record["trials"])
        for round_ in record["rounds"]:
            scores = round_["scores"]
            for name in (name for name in left if name not in scores):
                scores[name] = trials.advance(name, round_["step"])
                files.write_json(path / RECORD, record)
            if not (scored := [name for name in left if scores[name] is not None]):
                raise RunError("Every trial has failed.", "Read run.log in the trials' folders.")
            scored.sort(key=lambda name: (scores[name], trials.recent_reward(name)), reverse=True)
            left = scored[: math.ceil(len(left) / 2)]
        record["winner"] = left[0]
        files.write_json(path / RECORD, record)
        return record, trials.train(left[0], until=None)


class _Trials:
    def __init__(self, path: Path, record: dict[str, Any], cleanup: ExitStack) -> None:
        self._path, self._record, self._opened = path, record, set[str]()
        largest = prepare_run(
            "grpo", self._config(record["largest"]), RunFolder(path), is_quiet=True
        )
        self._backend = load_model(largest[0], cleanup)
        self._fresh = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._backend.save_adapter(self._fresh)

    def advance(self, name: str, step: int) -> float | None:
        """Its validation score at that step. A trial that stops with an alarm has none."""
        try:
            self.train(name, step)
        except RunError as error:
            if not any(row["stops"] for row in read_rows(RunFolder(self._path / name).alarms)):
                raise  # the fault is the machine's, and the trial may still be a good one
            logger.warning("%s drops out: %s", name, error.problems[0].cause)
            return None
        folder = RunFolder(self._path / name)  # it may have ended before that step
        return validation_score(folder, min(step, folder.last_checkpoint_step()))

    def train(self, name: str, until: int | None) -> RunResult:
        folder = RunFolder(self._path / name)
        logger.info("%s, with %s:", name, describe_trial(self._record["trials"][name]))
        is_resumed = bool(folder.info())
        is_first = name == "trial-1" and not is_resumed
        job, setup = prepare_run(
            "grpo", self._config(name), folder, is_resumed, is_quiet=not is_first
        )
        self._backend.load_adapter(self._fresh)
        with open_run(job, replace(setup, backend=self._backend)) as run:
            # What this process has measured does not have to be measured again.
            run.doubts_evaluations = is_resumed and name not in self._opened
            self._opened.add(name)
            self._share_start(folder)
            grpo.take_steps(run, until=until)
            if until is None:
                finish(run)
        return run.result

    def recent_reward(self, name: str) -> float:
        """It decides between trials with the same validation score."""
        rows = read_rows(RunFolder(self._path / name).metrics)
        return statistics.fmean([row["reward"] for row in rows if "reward" in row][-10:] or [0])

    def _config(self, name: str) -> Config:
        return load_config(Config(**self._record["settings"]), self._record["trials"][name])

    def _share_start(self, folder: RunFolder) -> None:
        """The warm start and the opening evaluation are made once, by the first trial."""
        first, varied = RunFolder(self._path / "trial-1"), self._record["trials"]["trial-1"]
        if any(key.startswith(_SHAPING_THE_START) for key in varied):
            return
        has_begun = first.last_checkpoint_step() or first.info().get("ended_early_at") == 0
        if not (folder.info().get("is_new") and has_begun):
            return
        for source in filter(Path.is_dir, (first.warm_start.path, first.start_adapter)):
            with files.whole_folder(folder.path / source.name) as partial:
                shutil.copytree(source, partial, dirs_exist_ok=True)
        for row in itertools.takewhile(is_evaluation, read_rows(first.metrics)):
            files.append_rows(folder.metrics, [row])
        folder.evaluations.mkdir(exist_ok=True)
        for source in filter(Path.exists, (validation_file(first, 0), first.evaluation(0))):
            files.write_text(folder.evaluations / source.name, source.read_text("utf-8"))
        folder.record(**{key: value for key, value in first.info().items() if key in _DECISIONS})


def describe_trial(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())
