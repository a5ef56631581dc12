"""Watching a GRPO run for whatever would waste its time, and raising the alarms."""

import itertools
import logging
from collections import Counter
from dataclasses import asdict, replace

from art_unsloth.rewards.building import ENV, judge_of
from art_unsloth.rewards.judge import COUNTS
from art_unsloth.rewards.scoring import Groups
from art_unsloth.runs.files import read_rows
from art_unsloth.training.alarms import Alarm, Health, judge_down
from art_unsloth.training.evaluation.verdict import compare
from art_unsloth.training.outages import Outages
from art_unsloth.training.rescue.plan import FIRST_GROUPS, diagnose
from art_unsloth.training.run import Run

logger = logging.getLogger(__name__)

_DEAD = ("nothing_learned", "dead_groups/too_hard")
_MOST_JUDGED = 64  # groups


class Monitor:
    def __init__(self, run: Run) -> None:
        self._run, self._job, self._folder = run, run.job, run.folder
        # An agent need not report a reward of its own.
        optional = ENV if run.job.env.agent and run.job.metric != ENV else None
        rewards = [reward for reward in run.job.rewards if reward.name != optional]
        self._health = Health(run.job.config, rewards)
        self._judge = judge_of(run.job.rewards)
        self._judge_counts = Counter[str]()
        self._evaluated: dict[int, float] = {}  # the score, by step
        info = run.folder.info()
        self._diagnosis = info.get("diagnosis_after_warm_start") or info.get("diagnosis")
        self._has_warned = False
        self._outages = Outages(run, rewards)
        for row in read_rows(run.folder.metrics):
            if "dead_groups" in row:  # a step of GRPO
                self._health.observe(row)
            score = row.get(f"eval/{run.job.metric}")
            if score is not None and not run.folder.is_outdated(row["step"]):
                self._evaluated[row["step"]] = score

    def check_scores(self, groups: Groups) -> None:
        """Call it before the groups are learned from."""
        self._run.raise_alarms(judge_down(self._judge))
        problems = (r.error or r.failure for group in groups for r in group)
        if not self._has_warned and (problem := next(filter(None, problems), None)):
            self._has_warned = True
            logger.warning("The run goes on, although an episode failed. The cause: %s", problem)
        self._outages.leave_unscored(groups)

    def judge_metrics(self) -> dict[str, float]:
        """Since the last step, so an evaluation's calls count towards the step after it."""
        if self._judge is None:
            return {}
        new, self._judge_counts = self._judge.counts - self._judge_counts, self._judge.counts.copy()
        return {f"judge/{name}": new[name] for name in COUNTS}

    def after_step(self, metrics: dict[str, float], groups: Groups) -> None:
        errors = Counter(rollout.error for group in groups for rollout in group if rollout.error)
        self._health.observe(metrics)
        alarms = [*self._health.alarms(max(errors, key=errors.__getitem__, default=""))]
        alarms += self._outages.tool_alarms()
        alarms += self._health.judge_alarms(self._judge.last_failure) if self._judge else ()
        if advice := self._advice():
            alarms = [replace(x, fix=f"{advice} {x.fix}") if x.name in _DEAD else x for x in alarms]
        if self._job.is_rescued and any(alarm.name == _DEAD[0] for alarm in alarms):
            self._run.end_early("GRPO had nothing more to learn from")  # the warm start may be good
            alarms = [alarm for alarm in alarms if alarm.name != _DEAD[0]]
        self._run.raise_alarms(alarms)

    def _advice(self) -> str | None:
        """What the run's first groups show, unless it has looked at others before its steps."""
        run, grpo = self._run, self._job.config.grpo
        played = run.step * grpo.groups_per_step / grpo.num_iterations
        if self._diagnosis is None and (played >= FIRST_GROUPS or run.step == run.steps):
            # From its log, so that a resume judges the same ones.
            first = [*itertools.islice(self._folder.logged_groups(), _MOST_JUDGED)]
            found = diagnose(self._job, first, not self._job.warms_up)
            self._diagnosis = asdict(found)
            if found.plan in ("warm_start", "hints") and grpo.rescue == "off":
                self._diagnosis["advice"] += " A new run with grpo.rescue: auto does that."
            if found.plan != "grpo":
                logger.warning("From its first groups: %s", self._diagnosis["advice"])
            self._folder.record(diagnosis=self._diagnosis)
        is_stuck = self._diagnosis and self._diagnosis["plan"] != "grpo" and not self._job.has_hints
        return self._diagnosis["advice"] if self._diagnosis and is_stuck else None

    def after_evaluation(self) -> None:
        step, metric = self._run.step, self._job.metric
        rows, alarms = self._folder.read_evaluation(step), list[Alarm]()
        # An alarm is no verdict, so it does not wait to learn how far a reward can go.
        rewards = [replace(each, span=each.span or 1.0) for each in self._job.rewards]
        if earlier := [each for each in self._evaluated if each < step]:
            best = max(earlier, key=self._evaluated.__getitem__)
            since_best = compare(self._folder.read_evaluation(best), rows, metric, rewards)
            alarms += self._health.evaluation_alarms(since_best, best)
        if (score := compare(rows, rows, metric, rewards)["after"]) is not None:
            self._evaluated[step] = score
        self._run.raise_alarms(alarms)
