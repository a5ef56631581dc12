"""Whether a run is learning, judged from its metrics alone, so that a resume can replay them."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from art_unsloth.backends.choice import wider_type_advice
from art_unsloth.config import Config
from art_unsloth.rewards.judge import Judge
from art_unsloth.threads import settle
from art_unsloth.training.evaluation.verdict import direction
from art_unsloth.types import Reward

Metrics = dict[str, Any]

_WINDOW = 10  # steps, for what is noisy: a step may hold only two groups
_SHORT_WINDOW = 5
_MOSTLY = 0.8
_STEADILY = 0.25
_HIGH_KL = 1.0  # nats a token
_COLLAPSED_ENTROPY = 0.03
_JUDGE_FIX = (
    "Check judge.base_url, judge.model and the key. For timeouts or 429s, lower judge.concurrency "
    "or raise judge.timeout. For unusable replies, raise judge.max_tokens or take a stronger judge."
)


@dataclass(frozen=True)
class Alarm:
    name: str
    cause: str
    fix: str
    stops: bool = False


class Health:
    def __init__(self, config: Config, rewards: Sequence[Reward]) -> None:
        self._config = config
        self._silent = [reward.name for reward in rewards if reward.weight]
        self._first: list[Metrics] = []
        self._recent: deque[Metrics] = deque(maxlen=_WINDOW)
        self._steps = self._dead_streak = self._unscored_streak = 0

    def observe(self, metrics: Metrics) -> None:
        self._steps += 1
        self._recent.append(metrics)
        if len(self._first) < _SHORT_WINDOW:
            self._first.append(metrics)
        if metrics.get("episodes/error_ratio") == 1:  # that says nothing about the tasks
            self._unscored_streak += 1
        else:
            is_idle = metrics["dead_groups"] == 1 and not metrics.get("hints/live_groups")
            self._dead_streak = self._dead_streak + 1 if is_idle else 0
            self._unscored_streak = 0
        self._silent = [name for name in self._silent if not metrics.get(f"rewards/{name}/mean")]

    def alarms(self, commonest_error: str = "") -> Iterator[Alarm]:
        """All that hold now. `commonest_error` is that of the last step's episodes."""
        yield from self._unscored(commonest_error)
        yield from self._dead_groups()
        yield from self._silent_rewards()
        yield from self._cut_off()
        yield from self._drifts()
        yield from self._not_finite()

    def judge_alarms(self, last_failure: str) -> Iterator[Alarm]:
        calls, failures = (
            sum(m.get(f"judge/{k}", 0) for m in self._recent) for k in ("calls", "failures")
        )
        if failures >= max(2, 0.2 * calls):
            cause = f"{failures} of {calls} judge calls failed, and went unscored: {last_failure}"
            yield Alarm("judge_failures", cause, _JUDGE_FIX)

    def evaluation_alarms(self, since_best: dict[str, Any], best_step: int) -> Iterator[Alarm]:
        """`since_best` compares the newest evaluation with the best one before it."""
        if direction(since_best) < 0 and self._mean("reward") > self._at_first("reward"):
            yield Alarm(
                "evaluation_falls",
                f"Training reward has risen, but held-out {since_best['metric']} fell from "
                f"{since_best['before']:.2f} at step {best_step} to {since_best['after']:.2f}. "
                "The model may be gaming a reward, or learning its tasks by heart.",
                "Read rollouts.jsonl and run `audit`. Then lower the weight of the reward that "
                "rose, add tasks, or raise grpo.beta.",
            )

    @property
    def _can_save(self) -> bool:
        return self._steps % self._config.grpo.num_iterations == 0  # only between batches

    def _unscored(self, error: str) -> Iterator[Alarm]:
        fix = "Fix that cause. An episode that ends in an error is not learned from."
        limit = min(_SHORT_WINDOW, self._config.health.max_dead_steps)
        is_under_way = len(self._recent) >= _SHORT_WINDOW
        if self._can_save and 0 < limit <= self._unscored_streak:
            cause = f"No episode has been scored for {self._unscored_streak} steps: {error}"
            yield Alarm("nothing_scored", cause, f"{fix} Then resume the run.", stops=True)
        elif (share := self._recent[-1].get("episodes/error_ratio", 0)) >= _MOSTLY:
            cause = f"{share:.0%} of the last step's episodes ended in an error: {error}"
            yield Alarm("episodes_fail", cause, fix)
        elif (share := self._mean("episodes/error_ratio")) >= _STEADILY and error and is_under_way:
            cause = f"{share:.0%} of the last steps' episodes ended in an error: {error}"
            yield Alarm("episodes_fail", cause, fix)

    def _dead_groups(self) -> Iterator[Alarm]:
        hard, easy = (self._mean(f"dead_groups/too_{kind}", _WINDOW) for kind in ("hard", "easy"))
        shares = f"{hard:.0%} too hard, {easy:.0%} too easy"
        kind, fix = "too_easy", "Give it harder tasks in data.train, or raise grpo.temperature."
        if hard >= easy:
            kind = "too_hard"
            fix = (
                "Run `audit` to see that a right answer scores. Then give easier tasks, a warm "
                "start (sft.data) or partial credit, or raise grpo.num_generations."
            )
        if self._can_save and 0 < self._config.health.max_dead_steps <= self._dead_streak:
            cause = f"Every group has been dead for {self._dead_streak} steps ({shares})."
            fix += " To go on regardless, set health.max_dead_steps to 0."
            yield Alarm("nothing_learned", cause, fix, stops=True)
        elif (
            self._has_seen(_WINDOW)
            and hard + easy >= _MOSTLY
            and not self._mean("hints/live_groups", _WINDOW)
        ):
            cause = f"Most groups are dead ({shares}): their rollouts all score the same."
            yield Alarm(f"dead_groups/{kind}", cause, fix)

    def _silent_rewards(self) -> Iterator[Alarm]:
        for name in self._silent if self._has_seen(_WINDOW) else ():
            yield Alarm(
                f"never_fires/{name}",
                f"The reward {name!r} has been 0 or unscored on all {self._steps} steps.",
                "Try it on a right reply with `score`, and ask for what it wants in "
                "data.system_prompt. If it is a penalty, all is well.",
            )

    def _cut_off(self) -> Iterator[Alarm]:
        grpo, key = self._config.grpo, "completions/clipped_ratio"
        fix = f"Raise grpo.max_completion_length above {grpo.max_completion_length}."
        if grpo.mask_truncated_completions and self._recent[-1][key] == 1:
            cause = "Every completion is cut off, and those are masked, so nothing is learned."
            yield Alarm("all_cut_off", cause, f"{fix} Or turn off grpo.mask_truncated_completions.")
        elif self._has_seen(_SHORT_WINDOW) and self._mean(key) >= _MOSTLY:
            cause = f"{self._mean(key):.0%} of completions are cut off before they end."
            yield Alarm("cut_off", cause, f"{fix} Or ask for shorter replies.")

    def _drifts(self) -> Iterator[Alarm]:
        if (kl := self._mean("kl", 3)) > _HIGH_KL:
            cause = f"KL is {kl:.2f} a token: the model is running away from where it started."
            yield Alarm("runaway_kl", cause, "Lower grpo.learning_rate, or raise grpo.beta.")
        if self._steps < 2 * _SHORT_WINDOW:
            return
        was, now = self._at_first("entropy"), self._mean("entropy")
        if now < min(_COLLAPSED_ENTROPY, was / 10):
            cause = f"Entropy fell from {was:.2f} to {now:.3f}: the model has stopped exploring."
            fix = "Lower grpo.learning_rate, or raise grpo.temperature or grpo.beta."
            yield Alarm("entropy_collapse", cause, fix)
        was, now = self._at_first("completions/mean_length"), self._mean("completions/mean_length")
        if now > max(2 * was, self._config.grpo.max_completion_length / 2):
            cause = (
                f"Completions grew from {was:.0f} to {now:.0f} tokens. A reward may pay for length."
            )
            fix = "Run `audit`, add the length reward, or set grpo.loss_type to dr_grpo."
            yield Alarm("runaway_length", cause, fix)

    def _not_finite(self) -> Iterator[Alarm]:
        # Not the gradient's norm: it is checked before the update, and float16 may overflow it.
        for key in ("loss", "kl", "entropy"):
            if not math.isfinite(self._recent[-1].get(key, 0)):
                yield not_finite(f"The {key} is not finite.")

    def _has_seen(self, steps: int) -> bool:
        """A run that is shorter than the window is judged at its end."""
        return self._steps >= min(steps, max(3, self._config.grpo.max_steps))

    def _mean(self, key: str, steps: int = _SHORT_WINDOW) -> float:
        return _mean(list(self._recent)[-steps:], key)

    def _at_first(self, key: str) -> float:
        return _mean(self._first[: max(1, self._steps // 2)], key)


def judge_down(judge: Judge | None) -> list[Alarm]:
    """Call it before the judge's scores are used, so that an outage spoils nothing that is kept."""
    if judge is None:
        return []
    settle(judge.call_until_heard())
    cause = f"The judge has failed {judge.failures_in_a_row} times in a row: {judge.last_failure}"
    return [Alarm("judge_down", cause, _JUDGE_FIX, stops=True)] * judge.is_down


def not_finite(cause: str, more: str = "") -> Alarm:
    fix = f"Start a new run with a lower learning_rate. {wider_type_advice()}"
    return Alarm("not_finite", cause, f"{fix} {more}".strip(), stops=True)


def _mean(rows: list[Metrics], key: str) -> float:
    return statistics.fmean([row[key] for row in rows if row.get(key) is not None] or [0.0])
