"""Whether a run folder can be continued with these settings and tasks."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from art_unsloth.config import Config
from art_unsloth.config.schema import SECTIONS
from art_unsloth.errors import InputError, Problem, excerpt
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.job import Job
from art_unsloth.user_code import split_reference

_KEEP_IT = "Leave it as it was, or start a new run."
_SAMPLES_A_FILE, _SAMPLE_BYTES = 128, 4096
# These leave the steps that were already taken meaning the same.
MAY_CHANGE = (
    "name",
    *(f"wandb.{name}" for name in SECTIONS["wandb"].model_fields),
    *(f"health.{name}" for name in SECTIONS["health"].model_fields),
    *(f"judge.{name}" for name in SECTIONS["judge"].model_fields),  # a failed one has to be mended
    *(f"grpo.{name}" for name in SECTIONS["grpo"].model_fields if name.startswith("vllm_")),
    "eval.every",
    "grpo.max_steps",
    "grpo.save_steps",
    "sft.save_steps",
    "env.tool_timeout",
    "env.parallel_tools",
    "grpo.save_total_limit",
    "grpo.per_device_train_batch_size",
    "grpo.gradient_accumulation_steps",
    "model.gpu_memory_utilization",
    "model.gradient_checkpointing",
    # Files may move; what they hold is compared instead.
    "data.train",
    "data.eval",
    "sft.data",
)


def fingerprint(job: Job) -> str:
    digest = hashlib.sha256()
    for tasks in (job.tasks, job.eval_tasks):
        digest.update(b"tasks")
        for task in tasks:
            # An object's own text may hold its address, which differs in every process.
            fields = [task.prompt, task.answer, task.info, task.seed]
            digest.update(json.dumps(fields, skipkeys=True, default=lambda _: None).encode())
    for transcript in job.lessons.training if job.lessons else ():
        digest.update(json.dumps([transcript.completion_ids, transcript.loss_mask]).encode())
    return digest.hexdigest()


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
    if folder.adapter.exists() and done < folder.info().get("adapter_step", 0):
        cause = "The run's last checkpoint is gone, and going back would lose its adapter."
        problems.append(Problem(cause, _start_from(folder.adapter)))
    if not problems and folder.info().get("tasks_sha256") != fingerprint(job):
        cause = "The tasks or transcripts have changed since the run started."
        problems.append(Problem(cause, "Restore them, or start a new run.", "data.train"))
    if problems:
        raise InputError.of(problems)


def changed_settings(folder: RunFolder, config: Config, free: Collection[str]) -> list[Problem]:
    problems, differences = [], _differences(folder.settings(), config)
    if (recorded := folder.info().get("model_sha256")) and (digest := model_digest(config)):
        differences.pop("model.name", None)  # its folder may move
        if digest != recorded:
            cause = f"{config.model.name} does not hold the model that the run started with."
            problems.append(Problem(cause, "Restore it, or start a new run.", "model.name"))
    return problems + [
        Problem(f"The run has {excerpt(old)}, not {excerpt(new)}.", _KEEP_IT, key)
        for key, (old, new) in differences.items()
        if key not in free
    ]


def model_digest(config: Config) -> str | None:
    """Of a local model's weights, from samples, as reading them all would take a minute."""
    if not (model := Path(config.model.name)).is_dir():
        return None
    digest = hashlib.sha256()
    for weights in sorted([*model.glob("*.safetensors")] or model.glob("pytorch_model*.bin")):
        with weights.open("rb") as file:
            size = weights.stat().st_size
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_A_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def allowed_changes(folder: RunFolder, config: Config) -> list[str]:
    """What a resume goes on in spite of. Code may change, as a failed reward has to be mended."""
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


def code_digests(config: Config) -> dict[str, str]:
    """Of the Python files that the settings name, but not of what those import."""
    found: list[Path] = []
    _without_folders(config.model_dump(mode="json"), found)
    sources: dict[str, bytes] = {}
    for file in filter(Path.is_file, dict.fromkeys(found)):
        sources[file.name] = sources.get(file.name, b"") + file.read_bytes()
    return {name: hashlib.sha256(source).hexdigest() for name, source in sources.items()}


def _start_from(adapter: Path) -> str:
    return f"Start a new run from its weights, with --set model.adapter={adapter}."


def _differences(stored: Config, config: Config) -> dict[str, tuple[object, object]]:
    old, new = _flat(stored), _flat(config)
    return {key: (old[key], new[key]) for key in old if old[key] != new[key]}


def _flat(config: Config) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in _without_folders(config.model_dump(mode="json"), []).items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if name in SECTIONS else {name: value}
    return flat


def _without_folders(value: Any, found: list[Path]) -> Any:
    """Each `folder/file.py:name` as `file.py:name`, since code may move. `found` gets the files."""
    if isinstance(value, dict):
        return {key: _without_folders(item, found) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, found) for item in value]
    reference = split_reference(value) if isinstance(value, str) else None
    if not (reference and (file := Path(reference[0])).is_absolute()):
        return value
    found.append(file)
    return f"{file.name}:{reference[1]}"
