"""Which tasks have shaped an adapter, so that no later evaluation calls them held out.

They are kept as digests: the task files may move or change, or have been Python objects.
"""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Sequence
from pathlib import Path

from art_unsloth.data.split import TASK_KEYS, TaskKey, prompt_key
from art_unsloth.runs import files
from art_unsloth.runs.folder import SEEN_TASKS
from art_unsloth.training.job import Job
from art_unsloth.training.workload import task_key
from art_unsloth.types import Task


def record_seen(folder: Path, job: Job, also: Sequence[Task] = ()) -> None:
    """Beside an adapter: the run's tasks and transcripts, and those of the one it started from."""
    key = task_key(job.tasks + job.eval_tasks, job.rules.env)
    seen = set(_digests([*(job.tasks if job.kind == "grpo" else ()), *also], key))
    seen.update(_digests(job.lessons.tasks if job.lessons else (), prompt_key))
    seen.update(read_seen(job.start.weights.parent) if job.start else ())
    files.write_text(folder / SEEN_TASKS, "".join(f"{digest}\n" for digest in sorted(seen)))


def read_seen(adapter: Path) -> set[str]:
    """From the adapter's own folder, or else its run's."""
    found = (folder / SEEN_TASKS for folder in (adapter, *adapter.parents[:2]))
    return next((set(file.read_text().split()) for file in found if file.is_file()), set())


def is_among(task: Task, seen: Collection[str]) -> bool:
    return any(digest in seen for key in TASK_KEYS for digest in _digests([task], key))


def _digests(tasks: Iterable[Task], key: TaskKey) -> Iterable[str]:
    return (hashlib.sha256(_text(key(task)).encode()).hexdigest()[:16] for task in tasks)


def _text(key: Hashable) -> str:
    """The same in every process, which a set's order is not."""
    if isinstance(key, frozenset):
        return f"{{{','.join(sorted(map(_text, key)))}}}"
    return f"({','.join(map(_text, key))})" if isinstance(key, tuple) else ascii(key)
