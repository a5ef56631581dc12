"""How long a run has taken, and how much time it needs to come to a proper end."""

import statistics
import time
from collections.abc import Sequence
from contextlib import suppress

from art_unsloth.runs.files import Row, read_rows
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.job import Job

OUT_OF_TIME = "its time was up"
RETENTION_TOKENS = 2500  # about what the answers to the general questions take, on both sides
_SECONDS_TO_CLOSE = 5


class Clock:
    """The seconds of the whole run, over all the processes that have worked on it."""

    def __init__(self, folder: RunFolder) -> None:
        logs = (folder.metrics, folder.warm_start.metrics)
        steps = (row.get("step_time", 0) for log in logs for row in read_rows(log))
        earlier = folder.info().get("seconds") or sum(steps)  # older runs recorded only those
        self._folder, self._began = folder, time.perf_counter() - earlier
        self._seconds_a_task = self._tokens_a_task = 0.0  # in the latest evaluation

    @property
    def seconds(self) -> float:
        return round(time.perf_counter() - self._began, 1)

    def record(self) -> None:
        with suppress(OSError):  # a full disk must not hide its own message
            self._folder.record(seconds=self.seconds)

    def note_evaluation(self, rows: Sequence[Row], began: float) -> None:
        self._seconds_a_task = (time.perf_counter() - began) / len(rows)
        self._tokens_a_task = statistics.fmean(row["tokens"] for row in rows)

    def seconds_needed(self, job: Job, metrics: dict[str, float]) -> float:
        """For one more step and for all that is measured at the end, with some to spare."""
        step = metrics.get("step_time", 0)
        evaluated = len(job.eval_tasks) * (1 + bool(job.config.eval.every))
        evaluated += 2 * sum(len(each.tasks) for each in job.also) + 2 * len(job.validation_tasks)
        seconds = evaluated * self._seconds_a_task
        is_warming = job.is_rescued and "loss" in metrics and "reward" not in metrics
        if is_warming and job.sft_data:  # the model is about to reply as its references do
            seconds *= job.sft_data.share_of_time(self._tokens_a_task)
        seconds += 2 * step
        if job.config.eval.retention:
            speed = metrics.get("tokens_per_second")
            seconds += min(RETENTION_TOKENS / speed, 30 * step) if speed else 10 * step
        return 1.25 * seconds + _SECONDS_TO_CLOSE
