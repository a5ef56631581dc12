"""Scoring the probes of one task."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from art_unsloth.errors import InputError
from art_unsloth.preflight.audit.probes import (
    CUT_OFF,
    RIGHT,
    WORKING,
    Answers,
    honest_replies,
    junk_replies,
)
from art_unsloth.rewards.answers.prose import whole_object
from art_unsloth.rewards.builtin.length import CHARACTERS_A_TOKEN
from art_unsloth.rewards.forms import COMMON, Form, asked_forms, asks_for_working, unasked_signs
from art_unsloth.rewards.scoring import add_up, score_groups
from art_unsloth.types import Reward, Rollout, Task
from art_unsloth.user_code.calling import CallTimeoutError

_ANY_ANSWER = "42"


@dataclass
class Trial:
    task: Task
    probes: dict[str, Rollout] = field(default_factory=dict)
    # The right and the wrong answer in every form that was tried, asked for or not.
    pairs: list[tuple[Rollout, Rollout]] = field(default_factory=list)
    # The right answer with its working on one line and on several, in every form with room for it.
    line_breaks: list[tuple[Rollout, Rollout]] = field(default_factory=list)
    # By reward, a reply that earns more than any asked for, and the signs for which it does.
    unasked: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    wants_working: bool = False
    repeated: dict[str, Rollout] = field(default_factory=dict)  # the probes, scored once more
    crashes: dict[str, tuple[str, str]] = field(default_factory=dict)  # a reward's reply and error

    @property
    def has_answer(self) -> bool:
        return RIGHT in self.probes

    def everything(self) -> list[Rollout]:
        pairs = [*self.pairs, *self.line_breaks]
        return [*self.probes.values(), *(rollout for pair in pairs for rollout in pair)]

    def score_pairs(
        self, pairs: Sequence[tuple[str, str]], rewards: Sequence[Reward]
    ) -> list[tuple[Rollout, Rollout]]:
        scored = self.score([text for pair in pairs for text in pair], rewards) if pairs else []
        return list(zip(scored[::2], scored[1::2], strict=True))

    def score(
        self, replies: Sequence[str], rewards: Sequence[Reward], cut_off: str | None = None
    ) -> list[Rollout]:
        """As one group. A reward that fails is noted, and leaves those replies unscored."""
        task = copy.deepcopy(self.task)  # the run's own must not be changed by a reward
        group = [_written(task, reply, reply == cut_off) for reply in replies]
        for reward in rewards:
            try:
                score_groups([group], [reward])
            except InputError as error:
                # A model that cannot be loaded is no finding, and a hang is not tried again.
                if reward.model or isinstance(error, CallTimeoutError):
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


def _written(task: Task, reply: str, is_cut_off: bool) -> Rollout:
    """With stand-in tokens, for the rewards that count them."""
    rollout, count = Rollout.of(task, reply), math.ceil(len(reply) / CHARACTERS_A_TOKEN)
    rollout.completion_ids, rollout.loss_mask = [0] * count, [1] * count
    rollout.logprobs = [0.0] * count
    rollout.stop_reason = "token_limit" if is_cut_off else "done"
    return rollout


def try_task(
    task: Task, answers: Answers | None, rewards: Sequence[Reward], more: list[Form], length: int
) -> Trial:
    """`more` are forms that the rewards' own settings name."""
    trial = Trial(task)
    asked = asked_forms(task, answers is not None and whole_object(answers.right) is not None)
    free = [reward for reward in rewards if not reward.model]
    form = asked[0]
    forms = [*asked, *COMMON, *more]
    if answers:
        right, one_line = answers.right, WORKING.replace("\n", " ")
        pairs = [(f.write("", right), f.write("", answers.wrong[0])) for f in forms]
        trial.pairs = trial.score_pairs(pairs, free)
        pairs = [
            (f.write(one_line, right), f.write(WORKING, right)) for f in asked if f.has_working
        ]
        trial.line_breaks = trial.score_pairs(pairs, free)
        # An honest model finds the best of the forms that it was asked for.
        form = asked[max(range(len(asked)), key=lambda index: _merit(*trial.pairs[index]))]
        shapes = [right for right, _ in trial.pairs]
    else:
        shapes = trial.score([each.write("", _ANY_ANSWER) for each in forms], free)
    for reward in free:
        _note_unasked(trial, reward, shapes, len(asked))
    trial.wants_working = form.has_working or asks_for_working(task)
    replies = honest_replies(answers, form) if answers else {}
    replies |= junk_replies(task, answers, form, length)
    if answers:
        best_wrong = max((wrong for _, wrong in trial.pairs), key=lambda rollout: rollout.total)
        replies["a wrong answer in another form"] = best_wrong.text
    texts, cut_off = list(replies.values()), replies[CUT_OFF]
    trial.probes = dict(zip(replies, trial.score(texts, rewards, cut_off), strict=True))
    trial.repeated = dict(zip(replies, trial.score(texts, free, cut_off), strict=True))
    return trial


def _note_unasked(trial: Trial, reward: Reward, shapes: list[Rollout], asked: int) -> None:
    """`shapes` give one answer in every form. The prompt asks for the first `asked`."""

    def value(rollout: Rollout) -> float:
        return reward.weight * (rollout.scores.get(reward.name) or 0)

    best = max(shapes, key=value)
    signs = unasked_signs(trial.task, best.text)
    if not signs or value(best) <= max(map(value, shapes[:asked])):
        return
    # The same reply without them shows that it is not paid for its length or its words.
    blanked = best.text
    for sign in signs:
        blanked = blanked.replace(sign, "x" * len(sign))
    with_signs, without = trial.score([best.text, blanked], [reward])
    if value(with_signs) > value(without):
        trial.unasked[reward.name] = best.text, signs


def _merit(right: Rollout, wrong: Rollout) -> tuple[bool, float]:
    return right.total > wrong.total, right.total
