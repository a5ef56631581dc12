"""The list of tasks that is kept with an adapter."""

from collections.abc import Iterable
from pathlib import Path

from art_unsloth.runs import files
from art_unsloth.runs.folder import SEEN_TASKS
from art_unsloth.training.job import Job
from art_unsloth.training.job.split import Split
from art_unsloth.types import Task


def record_seen(folder: Path, job: Job, tasks: Iterable[Task], transcripts: bool = True) -> None:
    """List what has shaped an adapter, so that no later evaluation calls it held out.

    The list holds digests, as task files may move or change, or may have been Python objects.
    """
    seen = set(map(Split(identity=job.split.identity).digest, tasks))
    seen.update(map(Split().digest, job.sft_data.tasks if job.sft_data and transcripts else ()))
    seen.update(job.start.seen() if job.start else ())
    write_seen(folder, seen)


def write_seen(folder: Path, seen: set[str]) -> None:
    files.write_text(folder / SEEN_TASKS, "".join(f"{digest}\n" for digest in sorted(seen)))
