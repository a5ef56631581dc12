"""Feeding a GRPO run's steps, judge and evaluations to its health checks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from art_unsloth.llm.judge import COUNTS
from art_unsloth.rewards.building import judge_of
from art_unsloth.runs.step_log import read_rows
from art_unsloth.training.health import Alarm, Health
from art_unsloth.training.stage import Workplace, read_evaluation
from art_unsloth.training.verdict import compare
from art_unsloth.user_code import settle


class Watch:
    def __init__(self, place: Workplace) -> None:
        self._job, self._folder = place.job, place.folder
        self._health = Health(self._job.config, self._job.rules.rewards)
        self._judge = judge_of(self._job.rules.rewards)
        self._counted: Counter[str] = Counter()
        self._evaluated: dict[int, float] = {}
        for row in read_rows(self._folder.metrics):
            if "dead_groups" in row:  # a step of GRPO
                self._health.observe(row)
            score = row.get(f"eval/{self._job.metric}")
            if score is not None and not self._folder.is_outdated(row["step"]):
                self._evaluated[row["step"]] = score

    def judge_metrics(self) -> dict[str, float]:
        """Since the last step, so an evaluation's calls count towards the step after it."""
        if self._judge is None:
            return {}
        new, self._counted = self._judge.counts - self._counted, self._judge.counts.copy()
        return {f"judge/{name}": new[name] for name in COUNTS}

    def after_step(self, metrics: dict[str, float]) -> Iterator[Alarm]:
        self._health.observe(metrics)
        yield from self._health.alarms()
        yield from self._judge_alarms()

    def after_evaluation(self, step: int) -> Iterator[Alarm]:
        rows, metric = read_evaluation(self._folder, step), self._job.metric
        # An alarm is no verdict, so it does not wait to learn how far a reward can go.
        rewards = [replace(each, span=each.span or 1.0) for each in self._job.rules.rewards]
        if earlier := [each for each in self._evaluated if each < step]:
            best = max(earlier, key=self._evaluated.__getitem__)
            since_best = compare(read_evaluation(self._folder, best), rows, metric, rewards)
            yield from self._health.evaluation_alarms(since_best, best)
        if (score := compare(rows, rows, metric, rewards)["after"]) is not None:
            self._evaluated[step] = score
        yield from self._judge_alarms()

    def judge_down(self) -> list[Alarm]:
        """Settled before the scores are used, so that an outage spoils nothing a resume keeps."""
        if self._judge:
            settle(self._judge.call_until_heard(self._job.config.health.max_judge_failures))
        return [alarm for alarm in self._judge_alarms() if alarm.stops]

    def _judge_alarms(self) -> Iterator[Alarm]:
        if judge := self._judge:
            yield from self._health.judge_alarms(judge.failures_in_a_row, judge.last_failure)
