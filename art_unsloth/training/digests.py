"""Digests of what a run reads, so that a resume notices a change and allows a move."""

import hashlib
import json
from datetime import date
from numbers import Number
from pathlib import Path
from typing import Any

from art_unsloth.config import Config
from art_unsloth.runs.checksums import checksum
from art_unsloth.training.job import Job
from art_unsloth.user_code import split_reference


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
    model, database = Path(config.model.name), Path(config.data.database or "")
    digests = {"model.name": checksum(model)} if model.is_dir() else {}
    return digests | ({"data.database": checksum(database)} if database.is_file() else {})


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
