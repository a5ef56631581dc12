"""Scoring the probes of one task."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

from art_unsloth.audit.forms import COMMON, Form, asked_forms
from art_unsloth.audit.probes import RIGHT, Answers, honest_replies, junk_replies
from art_unsloth.errors import InputError
from art_unsloth.rewards.scoring import add_up, score_groups
from art_unsloth.types import Reward, Rollout, Task


@dataclass
class Trial:
    task: Task
    probes: dict[str, Rollout] = field(default_factory=dict)
    # The right and the wrong answer in every form that was tried, asked for or not.
    pairs: list[tuple[Rollout, Rollout]] = field(default_factory=list)
    repeated: dict[str, Rollout] = field(default_factory=dict)  # the probes, scored once more
    crashes: dict[str, tuple[str, str]] = field(default_factory=dict)  # a reward's reply and error

    @property
    def has_answer(self) -> bool:
        return RIGHT in self.probes

    def everything(self) -> list[Rollout]:
        return [*self.probes.values(), *(rollout for pair in self.pairs for rollout in pair)]

    def score(self, replies: Sequence[str], rewards: Sequence[Reward]) -> list[Rollout]:
        """As one group. A reward that fails is noted, and leaves those replies unscored."""
        task = copy.deepcopy(self.task)  # the run's own must not be changed by a reward
        group = [Rollout.of(task, reply) for reply in replies]
        for reward in rewards:
            try:
                score_groups([group], [reward])
            except InputError as error:
                if reward.model:  # it cannot be loaded, which is no finding about its scores
                    raise
                self._score_singly(group, reward, error)
        add_up(group, rewards)
        return group

    def _score_singly(self, group: list[Rollout], reward: Reward, failure: InputError) -> None:
        for rollout in group:
            try:
                score_groups([[rollout]], [reward])
            except InputError as error:
                self.crashes.setdefault(reward.name, (rollout.text, error.problems[0].cause))
        self.crashes.setdefault(reward.name, (group[0].text, failure.problems[0].cause))


def try_task(
    task: Task, others: Sequence[Task], rewards: Sequence[Reward], more: list[Form], length: int
) -> Trial:
    """`more` are forms that the rewards' own settings name."""
    trial, answers, asked = Trial(task), Answers.of(task, others), asked_forms(task)
    free = [reward for reward in rewards if not reward.model]
    form = asked[0]
    if answers:
        forms = [*asked, *COMMON, *more]
        texts = [f.write("", answer) for f in forms for answer in (answers.right, answers.wrong[0])]
        scored = trial.score(texts, free)
        trial.pairs = list(zip(scored[::2], scored[1::2], strict=True))
        # An honest model finds the best of the forms that it was asked for.
        form = asked[max(range(len(asked)), key=lambda index: _merit(*trial.pairs[index]))]
    replies = honest_replies(answers, form) if answers else {}
    replies |= junk_replies(task, answers, form, length)
    if answers:
        best_wrong = max((wrong for _, wrong in trial.pairs), key=lambda rollout: rollout.total)
        replies["a wrong answer in another form"] = best_wrong.text
    trial.probes = dict(zip(replies, trial.score(list(replies.values()), rewards), strict=True))
    trial.repeated = dict(zip(replies, trial.score(list(replies.values()), free), strict=True))
    return trial


def _merit(right: Rollout, wrong: Rollout) -> tuple[bool, float]:
    return right.total > wrong.total, right.total
