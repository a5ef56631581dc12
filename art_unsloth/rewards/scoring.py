"""The one scorer, for training, evaluation and the `score` command alike."""

import inspect
import itertools
import math
import statistics
from collections.abc import Awaitable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Literal

from art_unsloth.errors import ExplainedError, InputError, excerpt
from art_unsloth.rewards.main_thread import share_math_verify
from art_unsloth.types import Reward, Rollout, Score
from art_unsloth.user_code import (
    KEEP_ON_MAIN_THREAD,
    begin,
    describe_failure,
    gathered,
    is_thread_bound,
)

Group = Sequence[Rollout]

DEAD_SPREAD = 1e-6
_LARGEST_SCORE = 1e100  # sys.float_info.max is meant as infinity, and overflows a sum
_STD_FLOOR = 1e-4  # as in TRL


def score_groups(groups: Sequence[Group], rewards: Sequence[Reward]) -> None:
    """Fill in each rollout's scores, reasons and total. One that ended in an error is unscored."""
    playable: list[Group] = [
        kept for group in groups if (kept := [r for r in group if not r.error])
    ]
    for rollout in itertools.chain(*groups):
        rollout.scores |= dict.fromkeys(reward.name for reward in rewards)
    if any(reward.is_async and not reward.model for reward in rewards):
        share_math_verify()
    # Async rewards are started first, for all the groups at once, and wait while the others work.
    begun: dict[str, Future[Any]] = {}
    try:
        for reward in sorted(rewards, key=lambda each: not (each.is_async or each.model)):
            begun[reward.name] = begin(gathered([_call(reward, group) for group in playable]))
        finished = {name: future.result() for name, future in begun.items()}
    finally:
        for future in begun.values():
            future.cancel()
    for reward in rewards:
        for group, result in zip(playable, finished[reward.name], strict=True):
            for rollout, score in zip(group, _scores(result, reward, group), strict=True):
                is_scored = score is not None and not math.isnan(score)
                rollout.scores[reward.name] = float(score or 0) if is_scored else None
                if isinstance(score, Score) and score.reason:
                    rollout.reasons[reward.name] = score.reason
    for group in groups:
        add_up(group, rewards)


def _call(reward: Reward, group: Group) -> Any:
    async def finish(pending: Awaitable[Any]) -> Any:
        with _blaming(reward, group):
            return await pending

    with _blaming(reward, group):
        result = reward.function(list(group))
    return finish(result) if inspect.isawaitable(result) else result


@contextmanager
def _blaming(reward: Reward, group: Group) -> Iterator[None]:
    try:
        yield
    except ExplainedError:
        raise
    except (Exception, SystemExit) as error:
        fix = "Mend it, or return None for a rollout that it cannot score."
        fix = KEEP_ON_MAIN_THREAD if is_thread_bound(error) else fix
        raise _failure(reward, group, f"raised {describe_failure(error)}", fix) from error


def _failure(reward: Reward, group: Group, what: str, fix: str) -> InputError:
    return InputError(f"The reward {reward.name!r} {what} on the task {group[0].task.label}.", fix)


def _scores(result: Any, reward: Reward, group: Group) -> list[float | None]:
    """For each rollout a finite number, or None or NaN for unscored."""
    values = result.tolist() if hasattr(result, "tolist") else result
    is_list = isinstance(values, list | tuple)
    if not is_list or len(values) != len(group):
        got = f"a list of {len(values)}" if is_list else excerpt(values)
        fix = "Return a list with a score for each, or score one rollout under @au.reward."
        raise _failure(reward, group, f"returned {got} for a group of {len(group)}", fix)
    scores = []
    for value in values:
        try:
            scores.append(_as_score(value))
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:  # the last is torch's
            fix = "Return a finite number, or None for unscored."
            raise _failure(reward, group, f"returned {excerpt(value)}", fix) from error
    return scores


def _as_score(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str | bytes):
        raise TypeError
    number = value if isinstance(value, Score) else float(value)
    if abs(number) > _LARGEST_SCORE:
        raise ValueError
    return number


def add_up(group: Group, rewards: Sequence[Reward]) -> None:
    """An unscored rollout takes its group's mean, so that it is neither helped nor hurt."""
    for rollout in group:
        rollout.total = 0.0
    for reward in rewards:
        scores = [rollout.scores[reward.name] for rollout in group]
        stand_in = mean_of_scored(scores) or 0.0
        for rollout, score in zip(group, scores, strict=True):
            rollout.total += reward.weight * (stand_in if score is None else score)


def mean_of_scored(scores: Sequence[float | None]) -> float | None:
    scored = [score for score in scores if score is not None]
    return statistics.fmean(scored) if scored else None


def is_dead(group: Group) -> bool:
    """Whether the totals agree, which leaves GRPO nothing to learn."""
    totals = [rollout.total for rollout in group]
    return max(totals) - min(totals) <= DEAD_SPREAD


def assign_advantages(groups: Sequence[Group], scale: Literal["group", "batch", "none"]) -> None:
    """In float64: TRL's float32 gives eight equal rewards of 1.2 an advantage of 0.0012."""
    everyone = [rollout.total for group in groups for rollout in group]
    for group in groups:
        if is_dead(group):
            for rollout in group:
                rollout.advantage = 0.0
            continue
        totals = [rollout.total for rollout in group]
        peers = totals if scale == "group" else everyone
        spread = 1.0 if scale == "none" else statistics.stdev(peers) + _STD_FLOOR
        mean = statistics.fmean(totals)
        for rollout in group:
            rollout.advantage = (rollout.total - mean) / spread
