"""Watching a GRPO run for whatever would waste its time, and raising the alarms."""

import itertools
import logging
from collections import Counter, defaultdict
from dataclasses import asdict, replace

from art_unsloth.rewards.building import ENV, judge_of
from art_unsloth.rewards.judge import COUNTS
from art_unsloth.rewards.scoring import Groups
from art_unsloth.rollout.episodes import play
from art_unsloth.rollout.replay import ReplaySampler
from art_unsloth.runs.files import read_rows
from art_unsloth.training.alarms import Alarm, Health, judge_down
from art_unsloth.training.evaluation.verdict import compare
from art_unsloth.training.rescue.plan import FIRST_GROUPS, diagnose, logged_groups
from art_unsloth.training.run import Run
from art_unsloth.types import Rollout, Sampling

logger = logging.getLogger(__name__)

_DEAD = ("nothing_learned", "dead_groups/too_hard")
_BROKEN_AFTER = 8  # calls of a tool in a row that raise or time out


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
        self._tool_errors = defaultdict[str, list[str]](list)  # since the tool last worked
        self._example = (info := run.folder.info()).get("scored_example")
        self._diagnosis = info.get("diagnosis_after_warm_start") or info.get("diagnosis")
        self._has_warned = False
        self._was_scored: list[bool] = []  # for each group so far, by the main reward
        # The reward that counts as success, or else the heaviest.
        self._main = max(rewards, key=lambda x: (x.name == run.job.metric, abs(x.weight)))
        for row in read_rows(run.folder.metrics):
            if "dead_groups" in row:  # a step of GRPO
                self._health.observe(row)
            score = row.get(f"eval/{run.job.metric}")
            if score is not None and not run.folder.is_outdated(row["step"]):
                self._evaluated[row["step"]] = score

    def check_scores(self, groups: Groups) -> None:
        """Call it before the groups are learned from.

        If the main reward or a tool is out of order, the side rewards alone would decide what is
        learned. The groups that this concerns go unscored instead.
        """
        self._run.raise_alarms(judge_down(self._judge))
        for group, cause in [
            *self._unscored_by_main_reward(groups),
            *self._at_broken_tools(groups),
        ]:
            for rollout in group:
                rollout.stop_reason, rollout.error, rollout.total = "error", cause, 0.0
        problems = (r.error or r.failure for group in groups for r in group)
        if not self._has_warned and (problem := next(filter(None, problems), None)):
            self._has_warned = True
            logger.warning("The run goes on, although an episode failed. The cause: %s", problem)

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
        for name, said in self._tool_errors.items():
            if len(said) >= _BROKEN_AFTER:
                cause = f"The tool {name} has failed on its last {len(said)} calls. {said[-1]}"
                fix = "Try it with the arguments in rollouts.jsonl, and fix it if those are right."
                alarms.append(Alarm(f"tool_fails/{name}", cause, fix))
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
            found = diagnose(self._job, logged_groups(self._folder), not self._job.warms_up)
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

    def _unscored_by_main_reward(self, groups: Groups) -> list[tuple[list[Rollout], str]]:
        """A reward also returns None for a task that it does not apply to, and that is no fault.

        To tell the two apart, an episode that it has scored before is played and scored again.
        """
        name, job = self._main.name, self._job
        scored = [r for group in groups for r in group if r.scores[name] is not None]
        if scored and not self._example:
            self._remember(scored[0])
        unscored = [
            group
            for group in groups
            if all(r.scores[name] is None for r in group) and not all(r.error for r in group)
        ]
        self._was_scored += [
            any(r.scores[name] is not None for r in group)
            for group in groups
            if not all(r.error for r in group)
        ]
        if unscored and not self._main.model and not _has_stopped(self._was_scored):
            if not self._example:
                return []
            task, sampler = (
                job.tasks[self._example["task"]],
                ReplaySampler(self._example["replies"]),
            )
            episode = replace(job.episode, rewards=[self._main], thinking_budget=None)
            [[again]] = play([task], 1, episode, sampler, Sampling(), 0, unscored[0][0].step)
            if again.scores[name] is not None:
                return []
            unscored = [g for g in unscored if (g[0].task.answer is None) == (task.answer is None)]
        cause = f"The main reward, {name}, has stopped giving scores."
        if unscored and not self._main.model:  # a judge has alarms of its own
            fix = "Find out why it returns None. Until then, its groups are not trained on."
            self._run.raise_alarms([Alarm(f"unscored/{name}", cause, fix)])
        return [(group, group[0].reasons.get(name, cause)) for group in unscored]

    def _remember(self, rollout: Rollout) -> None:
        segments = rollout.segments
        if self._job.episode.thinking_budget:  # its forced tokens would split a reply in two
            segments = self._job.chat.transcripts(rollout.messages, rollout.tools)
        tokens = (
            x for each in segments for x in zip(each.completion_ids, each.loss_mask, strict=True)
        )
        runs = itertools.groupby(tokens, key=lambda token: token[1])
        replies = [[token for token, _ in run] for is_sampled, run in runs if is_sampled]
        for place in (i for i, task in enumerate(self._job.tasks) if task is rollout.task):
            self._example = {"task": place, "replies": replies or [[]]}
            self._folder.record(scored_example=self._example)
            break

    def _at_broken_tools(self, groups: Groups) -> list[tuple[list[Rollout], str]]:
        """A tool that raises whatever the model passes to it is broken."""
        results = [
            [m for r in group for m in r.completion if m["role"] == "tool"] for group in groups
        ]
        for result in itertools.chain(*results):
            if result.get("error") in ("exception", "timeout"):
                self._tool_errors[result.get("name", "")].append(result["content"])
            elif not result.get("error"):
                self._tool_errors.pop(result.get("name", ""), None)
        broken = {
            name: f"The tool {name} always fails. {said[-1]}"
            for name, said in self._tool_errors.items()
            if len(said) >= _BROKEN_AFTER
        }
        return [
            (group, causes[0])
            for group, own in zip(groups, results, strict=True)
            if (causes := [broken[m["name"]] for m in own if m.get("name") in broken])
            and len({rollout.scores[self._main.name] for rollout in group}) == 1
        ]


def _has_stopped(was_scored: list[bool]) -> bool:
    """Whether the latest unscored groups are too many in a row to be chance.

    Scoring an old episode again would miss that if the reward has cached its verdict.
    """
    if not any(was_scored):
        return False
    in_a_row = was_scored[::-1].index(True)
    earlier = was_scored[: len(was_scored) - in_a_row]
    usual = (earlier.count(False) + 1) / (len(earlier) + 2)
    return usual**in_a_row < 1e-5
