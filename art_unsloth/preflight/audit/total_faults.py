"""Faults that show only in the weighted total."""

import functools
from collections.abc import Iterator

from art_unsloth.preflight.audit.probes import GIVING_UP, NOTHING, PADDING, RIGHT, WORKED, WRONG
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


def outranked(terms: list[Term]) -> Iterator[Finding]:
    answered = terms[0].answered

    def weakest_honest(trial: Trial) -> str:
        """With its working too, if the answer is found there: some rewards want it bare."""
        counts = any(
            t.grades and t.value(trial, WORKED) >= t.value(trial, RIGHT) - TIE for t in terms
        )
        return min([RIGHT, WORKED] if counts else [RIGHT], key=lambda p: trial.probes[p].total)

    def outranks(trial: Trial, probe: str) -> bool:
        return trial.probes[probe].total >= trial.probes[weakest_honest(trial)].total - TIE

    if winners := junk_where(answered, outranks):
        probe, shown = max(winners, key=lambda pair: pair[1][0].probes[pair[0]].total)
        trial, honest = shown[0], weakest_honest(shown[0])
        paying = [t.name for t in terms if t.value(trial, probe) > t.value(trial, honest) + TIE]
        cause = (
            f"In the total, {listed(winners)} can tie with or beat {honest} "
            f"({trial.probes[probe].total:g} against {trial.probes[honest].total:g}), "
            f"{on_tasks(shown, answered)}."
        )
        fix = "Lower its weight, so that being right counts for more than all the rest."
        if not any(term.grades for term in terms):
            fix = "No reward tells a right answer from a wrong one. Add one, such as correctness."
        names = tuple(paying or [term.name for term in terms])
        yield Finding("outranked", names, cause, fix, trial.task.label, trial.probes[probe].text)


def only_length_counts(terms: list[Term]) -> Iterator[Finding]:
    """With no right answer to compare, this much is certain: every reward wants the same junk."""

    def tops(trial: Trial, probe: str) -> bool:
        others = [other for other in trial.probes if other != probe]
        return all(t.value(trial, probe) > t.value(trial, o) + TIE for t in terms for o in others)

    for probe in (NOTHING, PADDING):
        if shown := often(terms[0].trials, functools.partial(tops, probe=probe)):
            cause = f"Every reward pays most for {probe}, {on_tasks(shown, terms[0].trials)}."
            fix = "Add a reward for what the reply says, such as group_judge, or set a target."
            names, trial = tuple(term.name for term in terms), shown[0]
            yield Finding(
                "outranked", names, cause, fix, trial.task.label, trial.probes[probe].text
            )


def giving_up_wins(terms: list[Term]) -> Iterator[Finding]:
    """A length term always prefers silence a little. That only matters when it is a lot."""

    def culprits(trial: Trial, probe: str) -> list[str]:
        right, wrong, quit = (trial.probes[each].total for each in (RIGHT, WRONG, probe))
        if not wrong + TIE < quit < right - TIE:
            return []
        gains = {
            t: (t.value(trial, probe) - t.value(trial, WRONG)) / (right - wrong) for t in terms
        }
        return [t.name for t, gain in gains.items() if gain > (0.05 if t.grades else 0.25)]

    for probe in GIVING_UP:
        if shown := often(terms[0].answered, functools.partial(culprits, probe=probe)):
            trial = shown[0]
            cause = (
                f"Giving up wins: {probe} totals {trial.probes[probe].total:g}, and an honest "
                f"wrong try {trial.probes[WRONG].total:g}. The model would learn not to try."
            )
            fix = "Score a missing answer no higher than a wrong one, and never as None."
            names = tuple(culprits(trial, probe))
            yield Finding(
                "giving_up_wins", names, cause, fix, trial.task.label, trial.probes[probe].text
            )
            return
