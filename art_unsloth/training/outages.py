"""Noticing that the main reward or a tool is out of order.

The side rewards alone would then decide what is learned, so the groups concerned go unscored.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from art_unsloth.rewards.building import ENV
from art_unsloth.rewards.scoring import Groups
from art_unsloth.rollout.episodes import play
from art_unsloth.rollout.replay import ReplaySampler
from art_unsloth.training.alarms import Alarm
from art_unsloth.training.run import Run
from art_unsloth.types import Message, Reward, Rollout, Sampling

Affected = list[tuple[list[Rollout], str]]  # each group with the cause

_BROKEN_AFTER = 8  # calls of a tool in a row that raise or time out


class Outages:
    def __init__(self, run: Run, rewards: Sequence[Reward]) -> None:
        self._run, self._job, self._rewards = run, run.job, rewards
        self._example = run.folder.info().get("scored_example")
        self._tool_errors = defaultdict[str, list[str]](list)  # since the tool last worked
        self._was_scored: list[bool] = []  # for each group so far, by the main reward
        self._env_matters = run.job.config.eval.metric == ENV
        for group in run.folder.logged_groups():  # so that a resume knows as much
            self._observe(group)

    def leave_unscored(self, groups: Groups) -> None:
        for group in groups:
            self._observe(group)
        for group, cause in [*self._without_main_reward(groups), *self._at_broken_tools(groups)]:
            for rollout in group:
                rollout.stop_reason, rollout.error, rollout.total = "error", cause, 0.0

    def tool_alarms(self) -> Iterator[Alarm]:
        for name, said in self._broken_tools().items():
            cause = f"The tool {name} has failed on its last {len(said)} calls. {said[-1]}"
            fix = "Try it with the arguments in rollouts.jsonl, and fix it if those are right."
            yield Alarm(f"tool_fails/{name}", cause, fix)

    @property
    def _main(self) -> Reward:
        """Many environments pay nothing, and leave it to another reward to judge success."""
        paying = [x for x in self._rewards if x.name != ENV or self._env_matters]
        return self._foremost(paying or self._rewards)

    def _foremost(self, rewards: Sequence[Reward]) -> Reward:
        """The one that counts as success, or else the heaviest."""
        return max(rewards, key=lambda x: (x.name == self._job.metric, abs(x.weight)))

    def _observe(self, group: list[Rollout]) -> None:
        # A group that was left unscored here is logged with an error, but keeps its scores.
        if played := [r for r in group if not r.error or {*r.scores.values()} - {None}]:
            returns = {r.scores.get(ENV) for r in played}
            self._env_matters |= any(returns) or returns == {None}
            name = self._main.name
            self._was_scored.append(any(r.scores.get(name) is not None for r in played))
        for result in _tool_results(group):
            if result.get("error") in ("exception", "timeout"):
                self._tool_errors[result.get("name", "")].append(result["content"])
            elif not result.get("error"):
                self._tool_errors.pop(result.get("name", ""), None)

    def _without_main_reward(self, groups: Groups) -> Affected:
        """A reward also returns None for a task that it does not apply to, and that is no fault.

        To tell the two apart, an episode that it has scored before is played and scored again.
        """
        main, name, job = self._main, self._main.name, self._job
        scored = [r for group in groups for r in group if r.scores[name] is not None]
        if scored and not self._example:
            self._remember(scored[0])
        unscored = [
            group
            for group in groups
            if all(r.scores[name] is None for r in group) and not all(r.error for r in group)
        ]
        if unscored and not main.model and not _has_stopped(self._was_scored):
            if not self._example:
                return []
            task = job.tasks[self._example["task"]]
            sampler = ReplaySampler(self._example["replies"])
            episode = replace(job.episode, rewards=[main], thinking_budget=None)
            [[again]] = play([task], 1, episode, sampler, Sampling(), 0, unscored[0][0].step)
            if again.failure or again.scores[name] is not None:  # one failure shows nothing
                return []
            unscored = [g for g in unscored if (g[0].task.answer is None) == (task.answer is None)]
        cause = f"The main reward, {name}, has stopped giving scores."
        if unscored and not main.model:  # a judge has alarms of its own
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
            self._run.folder.record(scored_example=self._example)
            break

    def _broken_tools(self) -> dict[str, list[str]]:
        """Those that raise whatever the model passes to them."""
        return {name: x for name, x in self._tool_errors.items() if len(x) >= _BROKEN_AFTER}

    def _at_broken_tools(self, groups: Groups) -> Affected:
        # The broken tool may be why the environment has not paid yet.
        broken, main = self._broken_tools(), self._foremost(self._rewards)
        return [
            (group, f"The tool {names[0]} always fails. {broken[names[0]][-1]}")
            for group in groups
            if (names := [m["name"] for m in _tool_results(group) if m.get("name") in broken])
            and len({rollout.scores[main.name] for rollout in group}) == 1
        ]


def _tool_results(group: list[Rollout]) -> list[Message]:
    return [m for rollout in group for m in rollout.completion if m["role"] == "tool"]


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
