"""Digests of what a run reads, so that a resume notices a change and allows a move."""

import hashlib
import json
from datetime import date
from numbers import Number
from pathlib import Path
from typing import Any

from art_unsloth.config import Config
from art_unsloth.training.job import Job
from art_unsloth.user_code import split_reference

_MODEL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_SAMPLES_A_FILE, _SAMPLE_BYTES = 128, 4096


def tasks_digest(job: Job) -> str:
    digest = hashlib.sha256()
    for tasks in (job.tasks, job.eval_tasks):
        digest.update(b"tasks")
        for task in tasks:
            fields = [task.prompt, task.answer, task.info, task.seed]
            digest.update(json.dumps(fields, skipkeys=True, default=_as_json).encode())
    # As written, not as tokens: some chat templates put the day's date into the prompt.
    for conversations in job.lessons.written if job.lessons else ():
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
    digests = {}
    if (model := Path(config.model.name)).is_dir():
        digests["model.name"] = _model_digest(model)
    if (database := Path(config.data.database or "")).is_file():
        with database.open("rb") as file:
            digests["data.database"] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _model_digest(model: Path) -> str:
    """The weights are sampled, as reading all of them would take a minute."""
    digest = hashlib.sha256()
    for small in filter(Path.is_file, map(model.joinpath, _MODEL_FILES)):
        digest.update(small.read_bytes())
    for weights in sorted([*model.glob("*.safetensors")] or model.glob("pytorch_model*.bin")):
        with weights.open("rb") as file:
            size = weights.stat().st_size
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_A_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def code_digests(config: Config) -> dict[str, str]:
    """Of the Python files that the settings name, but not of what those import."""
    found: list[Path] = []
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
    if not (reference and (file := Path(reference[0])).is_absolute()):
        return value
    found.append(file)
    return f"{file.name}:{reference[1]}"
