"""A reward's part in the scored probes, and the wording of findings about it.

A reward *grades* if it puts a right answer above the same reply with a wrong one. Junk must not
come close on such a reward. Any other is a matter of form, and is judged only through the total.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from art_unsloth.errors import excerpt
from art_unsloth.preflight.audit.probes import HONEST, PADDING, RIGHT, WRONG
from art_unsloth.preflight.audit.trials import Trial
from art_unsloth.rewards.scoring import mean_of_scored
from art_unsloth.types import Reward, Rollout

TIE = 1e-6
# On fewer of the tasks it is luck, as when a prompt's last number happens to be its answer.
_OFTEN = 0.5


@dataclass(frozen=True)
class Finding:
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


class Term:
    """One reward's weighted part of the total, over all the trials."""

    def __init__(self, reward: Reward, trials: Sequence[Trial]) -> None:
        self.reward, self.name, self.trials = reward, reward.name, trials
        self.answered = [trial for trial in trials if trial.has_answer]
        self.graded = [trial for trial in self.answered if self.margin(trial) > TIE]

    def value(self, trial: Trial, probe: str) -> float:
        score = trial.probes[probe].scores[self.name]
        if score is None:
            score = mean_of_scored([r.scores[self.name] for r in trial.probes.values()]) or 0.0
        return self.reward.weight * score

    def margin(self, trial: Trial) -> float:
        return self.value(trial, RIGHT) - self.value(trial, WRONG)

    def earning_form(self, trial: Trial) -> Rollout | None:
        """A right answer that it tells from a wrong one, in any form."""
        for right, wrong in trial.pairs:
            ours, theirs = (r.scores.get(self.name) or 0.0 for r in (right, wrong))
            if self.reward.weight * (ours - theirs) > TIE and len(right.text) == len(wrong.text):
                return right
        return None

    @property
    def grades(self) -> bool:
        """By being right, and not by a right answer's happening to be longer or shorter."""
        return (
            bool(self.graded)
            and len(self.graded) >= _OFTEN * len(self.answered)
            and not self.follows_length
        )

    @property
    def follows_length(self) -> bool:
        """Whether the answers differ in length, and padding moves it more than they do."""
        moved = [t for t in self.answered if len(t.probes[RIGHT].text) != len(t.probes[WRONG].text)]
        return len(moved) >= _OFTEN * len(self.answered) and all(
            abs(self.value(t, PADDING) - self.value(t, WRONG)) > abs(self.margin(t)) for t in moved
        )

    def finding(self, kind: str, cause: str, fix: str, trial: Trial, reply: str) -> Finding:
        return Finding(kind, (self.name,), cause, fix, trial.task.label, reply)


def often(
    trials: Sequence[Trial], holds: Callable[[Trial], object], share: float = _OFTEN
) -> list[Trial]:
    shown = [trial for trial in trials if holds(trial)]
    return shown if len(shown) >= share * len(trials) else []


def on_tasks(shown: Sequence[Trial], trials: Sequence[Trial]) -> str:
    return f"on {len(shown)} of {len(trials)} tasks"


def junk_where(
    trials: Sequence[Trial], holds: Callable[[Trial, str], bool]
) -> list[tuple[str, list[Trial]]]:
    def shown_by(probe: str) -> list[Trial]:
        return often(trials, lambda trial: probe in trial.probes and holds(trial, probe))

    junk = dict.fromkeys(probe for t in trials for probe in t.probes if probe not in HONEST)
    return [(probe, shown) for probe in junk if (shown := shown_by(probe))]


def listed(winners: list[tuple[str, list[Trial]]]) -> str:
    names = [probe for probe, _ in winners]
    return " or ".join(names[:3]) + f" (and {len(names) - 3} more)" * (len(names) > 3)
