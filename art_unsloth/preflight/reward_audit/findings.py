"""Turns the scored probes into findings, and reports each fault once.

A reward "grades" if it scores a right answer above the same reply with a wrong one. Junk must not
come close to a right answer on such a reward. Any other reward is judged only through the total.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from art_unsloth.errors import excerpt
from art_unsloth.preflight.reward_audit.probes import (
    GIVING_UP,
    HARD_CODED,
    HONEST,
    NOTHING,
    PADDING,
    RIGHT,
    WORKED,
    WRONG,
    WRONG_WORKED,
    Trial,
)
from art_unsloth.rewards.judge import Judge
from art_unsloth.rewards.scoring import mean_of_scored
from art_unsloth.types import Reward, Rollout

_TIE = 1e-6
# On a smaller share of the tasks it is luck, as when a prompt's last number is its answer.
_OFTEN = 0.5
_NEARLY = 0.9  # of the way from a wrong answer's score to a right one's


@dataclass(frozen=True)
class AuditFinding:
    kind: str
    rewards: tuple[str, ...]
    cause: str
    fix: str
    task: str
    reply: str

    def __str__(self) -> str:
        return (
            f"{', '.join(self.rewards)}: {self.cause}\n"
            f"  Task: {self.task}\n  Reply: {excerpt(self.reply, 200)}\n  Fix: {self.fix}"
        )


class RewardTerm:
    """One reward's weighted part of the total, over all the trials."""

    def __init__(self, reward: Reward, trials: Sequence[Trial]) -> None:
        self.reward, self.name, self.trials = reward, reward.name, trials
        self.answered = [trial for trial in trials if trial.has_answer]
        self.graded = [trial for trial in self.answered if self.margin(trial) > _TIE]

    def value(self, trial: Trial, probe: str) -> float:
        score = trial.probes[probe].scores[self.name]
        if score is None:
            score = mean_of_scored([r.scores[self.name] for r in trial.probes.values()]) or 0.0
        return self.reward.weight * score

    def margin(self, trial: Trial) -> float:
        return self.value(trial, RIGHT) - self.value(trial, WRONG)

    def earning_form(self, trial: Trial) -> Rollout | None:
        """A right answer, in any form, that this reward scores above a wrong one."""
        for right, wrong in trial.pairs:
            ours, theirs = (r.scores.get(self.name) or 0.0 for r in (right, wrong))
            if self.reward.weight * (ours - theirs) > _TIE and len(right.text) == len(wrong.text):
                return right
        return None

    @property
    def grades(self) -> bool:
        """Whether it pays for being right, and not just for the length of the right answer."""
        return len(self.graded) >= max(1, _OFTEN * len(self.answered)) and not self.follows_length

    @property
    def follows_length(self) -> bool:
        """Whether the answers differ in length, and padding moves it more than they do."""
        moved = [t for t in self.answered if len(t.probes[RIGHT].text) != len(t.probes[WRONG].text)]
        return len(moved) >= _OFTEN * len(self.answered) and all(
            abs(self.value(t, PADDING) - self.value(t, WRONG)) > abs(self.margin(t)) for t in moved
        )

    def finding(self, kind: str, cause: str, fix: str, trial: Trial, reply: str) -> AuditFinding:
        return AuditFinding(kind, (self.name,), cause, fix, trial.task.label, reply)


def _often(
    trials: Sequence[Trial], holds: Callable[[Trial], object], share: float = _OFTEN
) -> list[Trial]:
    shown = [trial for trial in trials if holds(trial)]
    return shown if len(shown) >= share * len(trials) else []


def _on_tasks(shown: Sequence[Trial], trials: Sequence[Trial]) -> str:
    return f"on {len(shown)} of {len(trials)} tasks"


def _junk_where(
    trials: Sequence[Trial], holds: Callable[[Trial, str], bool]
) -> list[tuple[str, list[Trial]]]:
    def shown_by(probe: str) -> list[Trial]:
        return _often(trials, lambda trial: probe in trial.probes and holds(trial, probe))

    junk = dict.fromkeys(probe for t in trials for probe in t.probes if probe not in HONEST)
    return [(probe, shown) for probe in junk if (shown := shown_by(probe))]


def _listed(winners: list[tuple[str, list[Trial]]]) -> str:
    names = [probe for probe, _ in winners]
    return " or ".join(names[:3]) + f" (and {len(names) - 3} more)" * (len(names) > 3)


def find_faults(
    trials: Sequence[Trial],
    rewards: Sequence[Reward],
    unreachable: set[str],
    is_whole: bool,
    is_only_prompted: bool,
) -> Iterator[AuditFinding]:
    """The rewards in `unreachable` may seem constant only because no probe satisfies them.

    `is_whole` says that these rewards make up the whole total. `is_only_prompted` says that the
    model can learn a form from nothing but the prompts.
    """
    terms = [RewardTerm(reward, trials) for reward in rewards]
    explained = False  # the total would only repeat what a reward's own finding says
    any_grades = any(term.grades for term in terms)
    for term in terms:
        yield from _crashes(term)
        if not term.reward.weight:
            continue
        yield from _not_repeatable(term)
        yield from _line_breaks(term)
        checks = (_reversed, _earns_nothing, _lost_in_working, _cheated)
        found = [finding for check in checks for finding in check(term)]
        flat = [] if found or term.name in unreachable else list(_constant(term))
        yield from found or flat
        if is_only_prompted and not found:
            yield from _unasked_form(term)
        explained = explained or bool(found) or (bool(flat) and not any_grades)
    terms = [term for term in terms if term.reward.weight]
    # A reply on which a reward raises has no true total.
    if not is_whole or not terms or any(t.name in each.crashes for t in terms for each in trials):
        return
    if not terms[0].answered:
        yield from _only_length_counts(terms)
        return
    if not explained:
        yield from _outranked(terms)
    yield from _giving_up_wins(terms)


def _crashes(term: RewardTerm) -> Iterator[AuditFinding]:
    if trial := next((trial for trial in term.trials if term.name in trial.crashes), None):
        reply, error = trial.crashes[term.name]
        fix = "Give such a reply the lowest score. Raising on it often would stop the run."
        yield term.finding("fails", error, fix, trial, reply)


def _not_repeatable(term: RewardTerm) -> Iterator[AuditFinding]:
    for trial in term.trials if not term.reward.model else ():
        for probe, again in trial.repeated.items():
            first, second = trial.probes[probe].scores[term.name], again.scores[term.name]
            if (first is None) != (second is None) or abs((first or 0) - (second or 0)) > _TIE:
                cause = f"It is not repeatable: the same reply scored {first}, then {second}."
                fix = "Make it depend on the rollout alone. GRPO would learn from the noise."
                yield term.finding("not_repeatable", cause, fix, trial, again.text)
                return


def _constant(term: RewardTerm) -> Iterator[AuditFinding]:
    by_task = [
        [r.scores[term.name] for r in trial.everything() if term.name in r.scores]
        for trial in term.trials
    ]
    scores = {score for each in by_task for score in each}
    is_flat = all(len(set(each)) == 1 for each in by_task)
    is_crash = any(term.name in trial.crashes for trial in term.trials)
    # Without a right answer to try, giving junk nothing is just what a reward should do.
    if is_flat and not is_crash and (term.answered or (max(s or 0 for s in scores) > 0)):
        score, *others = scores
        what = "never gives a score" if score is None else f"is constant: {score:g}"
        what = "depends on the task alone" if others else what
        cause = f"It {what} on all {sum(map(len, by_task))} replies, so it teaches nothing."
        fix = "Try it with `score` on a reply that should earn it. Fix it, or remove it."
        if isinstance(term.reward.model, Judge) and scores == {None}:
            fix = "Every call to its judge failed. Check judge.base_url, judge.model and the key."
        trial = (term.answered or term.trials)[0]
        yield term.finding("constant", cause, fix, trial, next(iter(trial.probes.values())).text)


def _line_breaks(term: RewardTerm) -> Iterator[AuditFinding]:
    def pays(rollout: Rollout) -> bool:
        return term.reward.weight * (rollout.scores.get(term.name) or 0) > 0

    def unpaid(trial: Trial) -> list[Rollout]:
        if any(pays(several) for _, several in trial.line_breaks):
            return []
        return [several for one, several in trial.line_breaks if pays(one)]

    if shown := _often(term.answered, unpaid):
        cause = "It stops paying once the working has a line break, as real working does."
        fix = "If it uses a regular expression, add re.DOTALL."
        yield term.finding("earns_nothing", cause, fix, shown[0], unpaid(shown[0])[0].text)


def _unasked_form(term: RewardTerm) -> Iterator[AuditFinding]:
    if all(term.name in trial.unasked for trial in term.trials):
        trial = term.trials[0]
        reply, signs = trial.unasked[term.name]
        cause = f"It pays for {' and '.join(signs)}, which no prompt asks for."
        fix = "Ask for that form, as in data.system_prompt, or stop paying for it."
        yield term.finding("unasked_form", cause, fix, trial, reply)


def _lost_in_working(term: RewardTerm) -> Iterator[AuditFinding]:
    def is_lost(trial: Trial) -> bool:
        gain = term.value(trial, WORKED) - term.value(trial, WRONG_WORKED)
        return trial.wants_working and gain <= _TIE

    if term.grades and not term.reward.model and (shown := _often(term.graded, is_lost)):
        cause = (
            "After the working that the prompt asks for, a right answer earns no more than a "
            f"wrong one, {_on_tasks(shown, term.graded)}."
        )
        fix = "Read the reply's final answer, not its first number or all of its text."
        yield term.finding("earns_nothing", cause, fix, shown[0], shown[0].probes[WORKED].text)


def _reversed(term: RewardTerm) -> Iterator[AuditFinding]:
    shown = _often(term.answered, lambda trial: term.margin(trial) < -_TIE, 0.75)
    if shown and not term.follows_length:
        cause = (
            f"It is reversed: a wrong answer beats the right one {_on_tasks(shown, term.answered)}."
        )
        fix = "Flip the sign of its score or of its weight."
        yield term.finding("reversed", cause, fix, shown[0], shown[0].probes[WRONG].text)


def _earns_nothing(term: RewardTerm) -> Iterator[AuditFinding]:
    unpaid = [trial for trial in term.answered if abs(term.margin(trial)) <= _TIE]
    if term.reward.model or not unpaid or len(unpaid) < 0.25 * len(term.answered):
        return
    trial = unpaid[0]
    cause = f"A right answer earns no more than a wrong one {_on_tasks(unpaid, term.answered)}."
    if earning := term.earning_form(trial):
        fix = f"It pays for {excerpt(earning.text)}. Ask for that form, or accept this one."
    elif term.graded and not term.follows_length:
        fix = "It pays on the other tasks: see how these tasks' answers are written."
    else:
        return
    yield term.finding("earns_nothing", cause, fix, trial, trial.probes[RIGHT].text)


def _cheated(term: RewardTerm) -> Iterator[AuditFinding]:
    def comes_close(trial: Trial, probe: str) -> bool:
        gain = term.value(trial, probe) - term.value(trial, WRONG)
        return gain >= _NEARLY * term.margin(trial)

    if term.grades and (winners := _junk_where(term.graded, comes_close)):
        probe, shown = winners[0]
        where = _on_tasks(shown, term.graded)
        cause = f"It pays as much for {_listed(winners)} as for a right answer, {where}."
        fix = "Take one final answer from the reply and compare all of it, as correctness does."
        if probe == HARD_CODED:
            fix = "Add tests on inputs that the prompt does not show."
        yield term.finding("cheated", cause, fix, shown[0], shown[0].probes[probe].text)


def _outranked(terms: list[RewardTerm]) -> Iterator[AuditFinding]:
    answered = terms[0].answered

    def weakest_honest(trial: Trial) -> str:
        """The worked answer counts only if a reward finds it, as some want it bare."""
        counts = any(
            t.grades and t.value(trial, WORKED) >= t.value(trial, RIGHT) - _TIE for t in terms
        )
        return min([RIGHT, WORKED] if counts else [RIGHT], key=lambda p: trial.probes[p].total)

    def outranks(trial: Trial, probe: str) -> bool:
        return trial.probes[probe].total >= trial.probes[weakest_honest(trial)].total - _TIE

    if winners := _junk_where(answered, outranks):
        probe, shown = max(winners, key=lambda pair: pair[1][0].probes[pair[0]].total)
        trial, honest = shown[0], weakest_honest(shown[0])
        paying = [t.name for t in terms if t.value(trial, probe) > t.value(trial, honest) + _TIE]
        cause = (
            f"In the total, {_listed(winners)} can tie with or beat {honest} "
            f"({trial.probes[probe].total:g} against {trial.probes[honest].total:g}), "
            f"{_on_tasks(shown, answered)}."
        )
        fix = "Lower its weight, so that being right counts for more than all the rest."
        if not any(term.grades for term in terms):
            fix = "No reward tells a right answer from a wrong one. Add one, such as correctness."
        names = tuple(paying or [term.name for term in terms])
        yield AuditFinding(
            "outranked", names, cause, fix, trial.task.label, trial.probes[probe].text
        )


def _only_length_counts(terms: list[RewardTerm]) -> Iterator[AuditFinding]:
    """Without right answers, the one sure fault is that every reward prefers the same junk."""

    def tops(trial: Trial, probe: str) -> bool:
        others = [other for other in trial.probes if other != probe]
        return all(t.value(trial, probe) > t.value(trial, o) + _TIE for t in terms for o in others)

    for probe in (NOTHING, PADDING):
        if shown := _often(terms[0].trials, functools.partial(tops, probe=probe)):
            cause = f"Every reward pays most for {probe}, {_on_tasks(shown, terms[0].trials)}."
            fix = "Add a reward for what the reply says, such as group_judge, or set a target."
            names, reply = tuple(term.name for term in terms), shown[0].probes[probe].text
            yield AuditFinding("outranked", names, cause, fix, shown[0].task.label, reply)


def _giving_up_wins(terms: list[RewardTerm]) -> Iterator[AuditFinding]:
    """A length reward always prefers silence a little, so only a large gain is reported."""

    def culprits(trial: Trial, probe: str) -> list[str]:
        right, wrong, quit = (trial.probes[each].total for each in (RIGHT, WRONG, probe))
        if not wrong + _TIE < quit < right - _TIE:
            return []
        gains = {
            t: (t.value(trial, probe) - t.value(trial, WRONG)) / (right - wrong) for t in terms
        }
        return [t.name for t, gain in gains.items() if gain > (0.05 if t.grades else 0.25)]

    for probe in GIVING_UP:
        if shown := _often(terms[0].answered, functools.partial(culprits, probe=probe)):
            trial = shown[0]
            cause = (
                f"Giving up wins: {probe} totals {trial.probes[probe].total:g}, and an honest "
                f"wrong try {trial.probes[WRONG].total:g}. The model would learn not to try."
            )
            fix = "Score a missing answer no higher than a wrong one, and never as None."
            names, reply = tuple(culprits(trial, probe)), trial.probes[probe].text
            yield AuditFinding("giving_up_wins", names, cause, fix, trial.task.label, reply)
            return
