"""Which tasks have shaped an adapter, so that no later evaluation calls them held out.

They are kept as digests: the task files may move or change, or have been Python objects.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from art_unsloth.data.split import Split
from art_unsloth.runs import files
from art_unsloth.runs.folder import SEEN_TASKS
from art_unsloth.training.job import Job
from art_unsloth.types import Task


def record_seen(folder: Path, job: Job, tasks: Iterable[Task], lessons: bool = True) -> None:
    """Beside an adapter: these tasks, the transcripts', and those of the adapter it began from."""
    seen = set(map(Split(identity=job.split.identity).digest, tasks))
    seen.update(map(Split().digest, job.lessons.tasks if job.lessons and lessons else ()))
    seen.update(job.start.seen() if job.start else ())
    write_seen(folder, seen)


def write_seen(folder: Path, seen: set[str]) -> None:
    files.write_text(folder / SEEN_TASKS, "".join(f"{digest}\n" for digest in sorted(seen)))


def unseen_places(job: Job, tasks: Sequence[Task], seen: set[str]) -> list[int]:
    were_seen = replace(job.split, seen=seen).were_seen(tasks)
    return [place for place, was_seen in enumerate(were_seen) if not was_seen]
