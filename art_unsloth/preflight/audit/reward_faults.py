"""Faults that one reward shows by itself."""

from collections.abc import Iterator

from art_unsloth.errors import excerpt
from art_unsloth.preflight.audit.probes import HARD_CODED, RIGHT, WORKED, WRONG, WRONG_WORKED
from art_unsloth.preflight.audit.terms import (
    TIE,
    Finding,
    Term,
    junk_where,
    listed,
    often,
    on_tasks,
)
from art_unsloth.preflight.audit.trials import Trial
from art_unsloth.rewards.judges.judge import Judge
from art_unsloth.types import Rollout

_NEARLY = 0.9  # of the way from a wrong answer's score to a right one's


def wrong_grading(term: Term) -> list[Finding]:
    checks = (_reversed, _earns_nothing, _lost_in_working, _cheated)
    return [finding for check in checks for finding in check(term)]


def crashes(term: Term) -> Iterator[Finding]:
    if trial := next((trial for trial in term.trials if term.name in trial.crashes), None):
        reply, error = trial.crashes[term.name]
        fix = "Give such a reply the lowest score: a model will write it, and the run would stop."
        yield term.finding("fails", error, fix, trial, reply)


def not_repeatable(term: Term) -> Iterator[Finding]:
    for trial in term.trials if not term.reward.model else ():
        for probe, again in trial.repeated.items():
            first, second = trial.probes[probe].scores[term.name], again.scores[term.name]
            if (first is None) != (second is None) or abs((first or 0) - (second or 0)) > TIE:
                cause = f"It is not repeatable: the same reply scored {first}, then {second}."
                fix = "Make it depend on the rollout alone. GRPO learns from noise as from signal."
                yield term.finding("not_repeatable", cause, fix, trial, again.text)
                return


def constant(term: Term) -> Iterator[Finding]:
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


def line_breaks(term: Term) -> Iterator[Finding]:
    def pays(rollout: Rollout) -> bool:
        return term.reward.weight * (rollout.scores.get(term.name) or 0) > 0

    def unpaid(trial: Trial) -> list[Rollout]:
        if any(pays(several) for _, several in trial.line_breaks):
            return []
        return [several for one, several in trial.line_breaks if pays(one)]

    if shown := often(term.answered, unpaid):
        cause = "It stops paying once the working has a line break, as real working does."
        fix = "If it uses a regular expression, add re.DOTALL."
        yield term.finding("earns_nothing", cause, fix, shown[0], unpaid(shown[0])[0].text)


def unasked_form(term: Term) -> Iterator[Finding]:
    if all(term.name in trial.unasked for trial in term.trials):
        trial = term.trials[0]
        reply, signs = trial.unasked[term.name]
        cause = f"It pays for {' and '.join(signs)}, which no prompt asks for."
        fix = "Ask for that form, as in data.system_prompt, or stop paying for it."
        yield term.finding("unasked_form", cause, fix, trial, reply)


def _lost_in_working(term: Term) -> Iterator[Finding]:
    def is_lost(trial: Trial) -> bool:
        gain = term.value(trial, WORKED) - term.value(trial, WRONG_WORKED)
        return trial.wants_working and gain <= TIE

    if term.grades and not term.reward.model and (shown := often(term.graded, is_lost)):
        cause = (
            "After the working that the prompt asks for, a right answer earns no more than a "
            f"wrong one, {on_tasks(shown, term.graded)}."
        )
        fix = "Read the reply's final answer, not its first number or all of its text."
        yield term.finding("earns_nothing", cause, fix, shown[0], shown[0].probes[WORKED].text)


def _reversed(term: Term) -> Iterator[Finding]:
    shown = often(term.answered, lambda trial: term.margin(trial) < -TIE, 0.75)
    if shown and not term.follows_length:
        cause = (
            f"It is reversed: a wrong answer beats the right one {on_tasks(shown, term.answered)}."
        )
        fix = "Flip the sign of its score or of its weight."
        yield term.finding("reversed", cause, fix, shown[0], shown[0].probes[WRONG].text)


def _earns_nothing(term: Term) -> Iterator[Finding]:
    unpaid = [trial for trial in term.answered if abs(term.margin(trial)) <= TIE]
    if term.reward.model or not unpaid or len(unpaid) < 0.25 * len(term.answered):
        return
    trial = unpaid[0]
    cause = f"A right answer earns no more than a wrong one {on_tasks(unpaid, term.answered)}."
    if earning := term.earning_form(trial):
        fix = f"It pays for {excerpt(earning.text)}. Ask for that form, or accept this one."
    elif term.graded and not term.follows_length:
        fix = "It pays on the other tasks: see how these tasks' answers are written."
    else:
        return
    yield term.finding("earns_nothing", cause, fix, trial, trial.probes[RIGHT].text)


def _cheated(term: Term) -> Iterator[Finding]:
    def comes_close(trial: Trial, probe: str) -> bool:
        gain = term.value(trial, probe) - term.value(trial, WRONG)
        return gain >= _NEARLY * term.margin(trial)

    if term.grades and (winners := junk_where(term.graded, comes_close)):
        probe, shown = winners[0]
        where = on_tasks(shown, term.graded)
        cause = f"It pays as much for {listed(winners)} as for a right answer, {where}."
        fix = "Take one final answer from the reply and compare all of it, as correctness does."
        if probe == HARD_CODED:
            fix = "Add tests on inputs that the prompt does not show."
        yield term.finding("cheated", cause, fix, shown[0], shown[0].probes[probe].text)
