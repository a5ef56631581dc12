"""Whether a run folder can be continued with these settings and tasks."""

import hashlib
import json
import shlex
from collections.abc import Collection
from contextlib import suppress
from datetime import date
from numbers import Number
from pathlib import Path
from typing import Any

from art_unsloth.backends.model_info import StartAdapter
from art_unsloth.config import Config
from art_unsloth.config.schema import SECTIONS, LoraSettings
from art_unsloth.errors import InputError, Problem, excerpt
from art_unsloth.runs.files import MANIFEST, checksum, damaged_files
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.job import Job
from art_unsloth.user_code import split_reference

_KEEP_IT = "Leave it as it was, or start a new run."
# These leave the steps that were already taken meaning the same.
MAY_CHANGE = (
    "name",
    *(f"wandb.{name}" for name in SECTIONS["wandb"].model_fields),
    *(f"health.{name}" for name in SECTIONS["health"].model_fields),
    *(f"judge.{name}" for name in SECTIONS["judge"].model_fields),  # a failed one has to be fixed
    *(f"grpo.{name}" for name in SECTIONS["grpo"].model_fields if name.startswith("vllm_")),
    "data.as_written",  # the tasks themselves are compared
    "eval.every",
    "eval.retention",
    "eval.also",
    # The start is evaluated again.
    "eval.temperature",
    "eval.max_completion_length",
    *("grpo.max_steps", "grpo.num_train_epochs", "grpo.max_time", "grpo.patience"),
    "grpo.save_steps",
    "sft.save_steps",
    "sft.teacher",  # a wrong address has to be fixed
    "env.tool_timeout",
    *("env.parallel_tools", "env.serial", "env.timeout"),
    "grpo.save_total_limit",
    "grpo.per_device_train_batch_size",
    "grpo.gradient_accumulation_steps",
    "model.gpu_memory_utilization",
    "model.gradient_checkpointing",
    "model.sampler",
    # Files may move; what they hold is compared instead.
    "data.train",
    "data.eval",
    "sft.data",
    "env.mcp",
)


def with_own_start(config: Config, resume: RunFolder | None) -> Config:
    """A resume starts from the run's own weights, whatever has changed on the machine since."""
    config = config.model_copy(deep=True)
    for stage in (resume, resume.warm_start) if resume and config.model.adapter else ():
        if stage.start_adapter.exists():
            config.model.adapter = str(stage.start_adapter)  # the original may be gone
    if resume:
        config.model.revision = resume.revision_for(config.model)
        config.data.as_written |= resume.reads_as_written
        stored, grpo = resume.settings(), config.grpo
        grpo.vllm_importance_sampling_correction &= stored.grpo.vllm_importance_sampling_correction
        if grpo.warmup_ratio is not None:  # a share of the steps that the run began with
            grpo.warmup_steps, grpo.warmup_ratio = stored.grpo.warmup_steps, None
        if config.model.tool_format == "auto":
            config.model.tool_format = stored.model.tool_format
    if resume and config.model.load_in_4bit == "auto":
        config.model.load_in_4bit = resume.settings().model.load_in_4bit
    return config


def require_same_run(folder: RunFolder, config: Config, job: Job) -> None:
    """`config` is the job's settings as the folder would store them."""
    stored = folder.settings()
    free = (
        (*MAY_CHANGE, "sft.max_steps", "sft.num_train_epochs") if job.kind == "sft" else MAY_CHANGE
    )
    problems = changed_settings(folder, config, free)
    processes = folder.info().get("processes", 1)
    if (rollouts := stored.grpo.rollouts_per_step * processes) != job.config.grpo.rollouts_per_step:
        times = f" times processes, of which there were {processes}," * (
            processes * job.processes > 1
        )
        cause = f"Batch size times accumulation{times} has to stay {rollouts}."
        problems.append(Problem(cause, _KEEP_IT, "grpo.per_device_train_batch_size"))
    if job.steps < (done := folder.last_checkpoint_step()):
        cause = f"The run has already taken {done} steps."
        problems.append(Problem(cause, f"Set it to {done} or more.", f"{job.kind}.max_steps"))
    if (backend := folder.info().get("backend")) != job.choice.backend and done:
        cause = (
            f"The run's checkpoints are the {backend} backend's, and this is {job.choice.backend}."
        )
        problems.append(Problem(cause, _start_from(folder.checkpoint(done)), "model.backend"))
    has_warm_start = folder.warm_start.path.is_dir()
    is_warming = has_warm_start and not folder.start_adapter.exists()
    if not done and (damage := _damage(folder.warm_start if is_warming else folder, job)):
        problems.append(damage)
    elif done < folder.adapter_step():
        cause = "The run's last checkpoint is gone, and going back would lose its adapter."
        problems.append(Problem(cause, _start_from(folder.adapter)))
    stages = (folder, folder.warm_start) if has_warm_start else (folder,)
    for first in (stage.evaluation(0) for stage in stages if done and job.is_evaluated):
        if not (problems or first.exists()):
            cause = f"{first} is gone, and the gain is measured from it."
            problems.append(Problem(cause, _start_from(folder.checkpoint(done))))
    if not problems and folder.info().get("tasks_sha256") != tasks_digest(job):
        cause = "The tasks or transcripts have changed since the run started."
        problems.append(Problem(cause, "Restore them, or start a new run.", "data.train"))
    if problems:
        raise InputError.of(problems)


def _damage(stage: RunFolder, job: Job) -> Problem | None:
    """With no whole checkpoint, a resume would start again and drop all that the run has done."""
    if stage.checkpoint_steps() or not (saved := stage.saved_adapters()):
        return None
    if saved == [stage.best] and stage.best_step() < job.config.grpo.num_iterations:
        return None  # no checkpoint was due yet, and the resume sets that adapter aside
    faults = ", ".join(damaged_files(saved[0]) or [MANIFEST])
    why = f"in {saved[0]}, {faults} is missing or damaged"
    why = "its last checkpoint is gone" if saved[0] == stage.best else why
    cause = f"The run has no whole checkpoint to resume from: {why}. Nothing has been changed."
    for adapter in (*saved, stage.adapter):
        with suppress(InputError):
            StartAdapter.load(str(adapter), LoraSettings())
            return Problem(cause, _start_from(adapter))
    return Problem(cause, "Restore the checkpoints from a backup, or start a new run.")


def changed_settings(folder: RunFolder, config: Config, free: Collection[str]) -> list[Problem]:
    problems, differences = [], _differences(folder.settings(), config)
    recorded, digests = folder.info().get("files_sha256", {}), file_digests(config)
    for key in sorted(recorded.keys() & digests):
        differences.pop(key, None)  # it may move
        if digests[key] != recorded[key]:
            cause = f"{flat_settings(config)[key]} does not hold what it held when the run started."
            problems.append(Problem(cause, "Restore it, or start a new run.", key))
    return problems + [
        Problem(f"The run has {excerpt(old)}, not {excerpt(new)}.", _KEEP_IT, key)
        for key, (old, new) in differences.items()
        if key not in free
    ]


def allowed_changes(folder: RunFolder, config: Config) -> list[str]:
    """What a resume goes on in spite of. Code may change, as a failed reward has to be fixed."""
    differences = _differences(folder.settings(), config)
    recorded = folder.info().get("code_sha256", {})
    return [
        *(
            f"{key} was {excerpt(a)}, and is now {excerpt(b)}."
            for key, (a, b) in differences.items()
        ),
        *(
            f"{name} has been edited, so later steps may not compare with the earlier ones."
            for name, digest in code_digests(config).items()
            if recorded.get(name, digest) != digest
        ),
    ]


def _start_from(adapter: Path) -> str:
    setting = shlex.quote(f"model.adapter={adapter}")
    return f"Start a new run from its weights, with --set {setting}."


def _differences(stored: Config, config: Config) -> dict[str, tuple[object, object]]:
    old, new = flat_settings(stored), flat_settings(config)
    return {key: (old[key], new[key]) for key in old if old[key] != new[key]}


def flat_settings(config: Config) -> dict[str, object]:
    """By their dotted keys. Code is named without its folder, as it may move."""
    flat: dict[str, object] = {}
    for name, value in without_folders(config.model_dump(mode="json"), []).items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if name in SECTIONS else {name: value}
    return flat


def tasks_digest(job: Job) -> str:
    digest = hashlib.sha256()
    for tasks in (job.tasks, job.eval_tasks):
        digest.update(b"tasks")
        for task in tasks:
            fields = [task.prompt, task.answer, task.info, task.seed]
            digest.update(json.dumps(fields, skipkeys=True, default=_as_json).encode())
    # As written, not as tokens: some chat templates put the day's date into the prompt.
    for conversations in job.sft_data.written if job.sft_data else ():
        digest.update(b"transcripts")
        for each in conversations:
            digest.update(json.dumps([each.messages, each.tools], default=_as_json).encode())
    return digest.hexdigest()


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(each, default=_as_json) for each in value)
    # Any other object's text may hold its address, which differs in every process.
    return str(value) if isinstance(value, Number | date | bytes) else None


def file_digests(config: Config) -> dict[str, str]:
    """By setting: of a local model and of a database."""
    model, database = Path(config.model.name), Path(config.data.database or "")
    digests = {"model.name": checksum(model)} if model.is_dir() else {}
    return digests | ({"data.database": checksum(database)} if database.is_file() else {})


def code_digests(config: Config) -> dict[str, str]:
    """Of the Python and MCP files that the settings name, but not of what those import."""
    found = [Path(config.env.mcp)] if config.env.mcp else []
    without_folders(config.model_dump(mode="json"), found)
    sources: dict[str, bytes] = {}
    for file in filter(Path.is_file, dict.fromkeys(found)):
        sources[file.name] = sources.get(file.name, b"") + file.read_bytes()
    return {name: hashlib.sha256(source).hexdigest() for name, source in sources.items()}


def without_folders(value: Any, found: list[Path]) -> Any:
    """Each `folder/file.py:name` as `file.py:name`, since code may move. `found` gets the files."""
    if isinstance(value, dict):
        return {key: without_folders(item, found) for key, item in value.items()}
    if isinstance(value, list):
        return [without_folders(item, found) for item in value]
    reference = split_reference(value) if isinstance(value, str) else None
    if isinstance(value, str) and value.endswith(".py"):  # an argument of env.command
        reference = value, ""
    if not (reference and (file := Path(reference[0])).is_absolute()):
        return value
    found.append(file)
    return f"{file.name}:{reference[1]}"
