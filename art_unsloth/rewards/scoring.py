"""The one scorer, for training, evaluation and the `score` command alike."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal

from art_unsloth.config.schema import EnvSettings
from art_unsloth.errors import InputError, excerpt
from art_unsloth.threads import Worker, lasting_worker, together
from art_unsloth.types import Reward, Rollout, Score, derive_seed
from art_unsloth.user_code.calling import Caller, CallError, call_built_in

Group = Sequence[Rollout]
Groups = list[list[Rollout]]

DEAD_SPREAD = 1e-6
_LARGEST_SCORE = 1e100  # sys.float_info.max is meant as infinity, and overflows a sum
_STD_FLOOR = 1e-4  # as in TRL


def score_groups(groups: Sequence[Group], rewards: Sequence[Reward]) -> None:
    """For rollouts that are not being played. A reward that fails raises at once."""
    caller = Caller(EnvSettings().timeout, any(x.is_serial for x in rewards), on_main=True)
    caller.run(lambda: together(score_group(group, rewards, caller) for group in groups))


async def score_group(
    group: Group,
    rewards: Sequence[Reward],
    caller: Caller,
    threads: Sequence[Worker] = (),
    seed: int | None = None,
) -> None:
    """Fill in each rollout's scores, reasons and total. One that ended in an error is unscored.

    In a run, a reward uses its episode's own thread among `threads`, and its failure costs only
    that episode.
    """
    playable = [place for place, rollout in enumerate(group) if not rollout.error]
    found: dict[tuple[str, int], float | None] = {}

    async def score(reward: Reward, places: list[int]) -> None:
        own, name = [group[place] for place in places], f"the reward {reward.name}"
        call = functools.partial(reward.function, list(own))
        where = f"The reward {reward.name!r} failed on the task {own[0].task.label}"
        try:
            with caller.blaming(name, where, "Fix it, or return None where it cannot score."):
                if reward.is_built_in:
                    result = await call_built_in(call)
                else:
                    thread = threads[places[0]] if threads else lasting_worker()
                    own_seed = None if seed is None else derive_seed(seed, name, places)
                    result = await caller.call(
                        name, call, thread, own_seed, reward.timeout, "reward"
                    )
                keys = [(reward.name, place) for place in places]
                found.update(zip(keys, _scores(result, len(own)), strict=True))
        except CallError as error:
            if reward.is_built_in or not threads:
                raise
            for rollout in own:
                rollout.fail(error.problems[0].cause)

    async def in_order(some: Sequence[Reward]) -> None:
        for reward in some if playable else ():
            is_split = reward.scores_singly and not reward.is_built_in
            parts = [[place] for place in playable] if is_split else [playable]
            await together(score(reward, places) for places in parts)

    for rollout in group:
        rollout.scores |= dict.fromkeys(reward.name for reward in rewards)
    # Those that wait start at once. The others keep their order, as one may prepare the next.
    waiting = [reward for reward in rewards if reward.is_async or reward.model]
    others = [reward for reward in rewards if reward not in waiting]
    await together(map(in_order, [*([reward] for reward in waiting), others]))
    for place, rollout in enumerate(group):
        for reward in () if rollout.error else rewards:
            value = found[reward.name, place]
            rollout.scores[reward.name] = (
                None if value is None or math.isnan(value) else value + 0.0
            )
            if isinstance(value, Score) and value.reason:
                rollout.reasons[reward.name] = value.reason
    add_up(group, rewards)


def _scores(result: Any, count: int) -> list[float | None]:
    """For each rollout a finite number, or None or NaN for unscored."""
    values = result.tolist() if hasattr(result, "tolist") else result
    is_list = isinstance(values, list | tuple)
    if not is_list or len(values) != count:
        got = f"a list of {len(values)}" if is_list else excerpt(values)
        fix = "Return a list with a score for each, or score one rollout under @au.reward."
        raise InputError(f"it returned {got} for a group of {count}", fix)
    scores = []
    for value in values:
        try:
            scores.append(_as_score(value))
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:  # the last is torch's
            fix = "Return a finite number, or None for unscored."
            raise InputError(f"it returned {excerpt(value)}", fix) from error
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
