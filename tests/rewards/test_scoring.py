import asyncio
import math
import statistics
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import art_unsloth as au
from art_unsloth.rewards.scoring import assign_advantages, is_dead, score_groups


def group_of(size, question="2 + 2?"):
    return [au.Rollout.of(au.Task(question), "4") for _ in range(size)]


def scored(*terms):
    """A group scored by a reward for each (weight, scores)."""
    group = group_of(len(terms[0][1]))
    rewards = [au.Reward(f"r{i}", lambda _, s=s: s, w) for i, (w, s) in enumerate(terms)]
    score_groups([group], rewards)
    return group


def totals(group):
    return [rollout.total for rollout in group]


def advantages(*groups, scale="group"):
    assign_advantages(groups, scale)
    return [rollout.advantage for group in groups for rollout in group]


def test_the_total_is_the_weighted_sum_and_weight_0_only_logs():
    group = scored((2, [1, 0]), (-0.5, [1, 4]), (0, [7, 9]))
    assert totals(group) == [1.5, -2]
    assert group[1].scores == {"r0": 0, "r1": 4, "r2": 9}


@pytest.mark.parametrize("missing", [None, math.nan, au.Score(math.nan, "no idea")])
def test_unscored_takes_the_groups_mean_or_adds_nothing(missing):
    group = scored((2, [1, missing, 0]), (5, [missing] * 3))
    assert totals(group) == [2, 1, 0]
    assert group[1].scores == {"r0": None, "r1": None}


def test_an_unscored_rollout_among_equal_penalties_gains_nothing():
    assert advantages(scored((1, [-1, None, -1, -1]))) == [0, 0, 0, 0]


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_dead_groups_have_advantages_of_exactly_0(scale):
    groups = [scored((1, [0] * 8)), scored((1, [1.2] * 8)), scored((1, [0.3, 0.3 + 9e-7]))]
    assert advantages(*groups, scale=scale) == [0] * 18
    assert not is_dead(scored((1, [0.3, 0.3 + 2e-6])))


@pytest.mark.parametrize(
    ("scale", "spread"),
    [("none", 1), ("group", 2**0.5 + 1e-4), ("batch", statistics.stdev([0, 2, 5, 5]) + 1e-4)],
)
def test_advantages_are_scaled_as_in_trl(scale, spread):
    found = advantages(scored((1, [0, 2])), scored((1, [5, 5])), scale=scale)
    assert found == pytest.approx([-1 / spread, 1 / spread, 0, 0])


@given(st.lists(st.none() | st.integers(-9, 9), min_size=2, max_size=8), st.integers(-99, 99))
def test_neither_an_equal_term_nor_being_unscored_teaches_anything(scores, constant):
    plain = advantages(scored((1, scores)))
    shifted = advantages(scored((1, scores), (0.1, [constant] * len(scores))))
    assert shifted == pytest.approx(plain, abs=1e-9)
    assert all(abs(a) < 1e-9 for a, score in zip(plain, scores, strict=True) if score is None)


def test_arrays_truth_values_and_reasons_are_scores():
    group = scored((1, np.float32([0.5, 1])), (1, (True, np.False_)), (1, [au.Score(1, "why"), 0]))
    assert totals(group) == [2.5, 1]
    assert [rollout.reasons for rollout in group] == [{"r2": "why"}, {}]


async def fails_later(group):
    raise KeyError("level")


async def exits_later(group):
    sys.exit(3)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda group: [1.0], "a list of 1 for a group of 4"),
        (lambda group: 1.0, "1.0 for a group of 4"),
        (lambda group: None, "None for a group of 4"),
        (lambda group: [0, 0, -math.inf, 0], "returned -inf"),
        (lambda group: [sys.float_info.max] * 4, "returned 1.79"),
        (lambda group: ["1"] * 4, "returned '1'"),
        (lambda group: [[1]] * 4, "returned [1]"),
        (lambda group: 1 / 0, "ZeroDivisionError: division by zero (test_scoring.py, line"),
        (lambda group: sys.exit(), "SystemExit"),
        (exits_later, "SystemExit: 3"),
        (fails_later, "KeyError: 'level' (test_scoring.py, line"),
    ],
)
def test_a_failing_reward_is_named_with_its_task(function, said):
    with pytest.raises(au.InputError) as caught:
        score_groups([group_of(4)], [au.Reward("mine", function)])
    assert all(part in str(caught.value) for part in (said, "'mine'", "'2 + 2?'"))


def test_an_async_reward_waits_for_all_rollouts_at_once():
    everyone = asyncio.Barrier(6)

    @au.reward
    async def meets(rollout):
        await asyncio.wait_for(everyone.wait(), timeout=5)
        return len(rollout.task.question)

    groups = [group_of(2, "?" * length) for length in (1, 2, 3)]
    score_groups(groups, [meets])
    assert [totals(group) for group in groups] == [[1, 1], [2, 2], [3, 3]]


def test_an_async_failure_names_its_own_task_and_does_not_wait_for_the_others():
    @au.reward
    async def picky(rollout):
        await asyncio.sleep(60 if rollout.task.question == "slow" else 0)
        raise ValueError

    with pytest.raises(au.InputError, match="on the task 'bad'"):
        score_groups([group_of(2, "slow"), group_of(2, "bad")], [picky])


def test_async_rewards_work_inside_a_running_loop_as_in_a_notebook():
    async def cell():
        group = group_of(2)
        score_groups([group], [au.reward(lambda rollout: asyncio.sleep(0, result=3))])
        return totals(group)

    assert asyncio.run(cell()) == [3, 3]


def test_async_rewards_wait_side_by_side_while_the_others_work():
    barrier = threading.Barrier(3)

    async def waiting(rollout):
        return await asyncio.to_thread(lambda: barrier.wait(20) >= 0)

    working = au.reward(lambda rollout: barrier.wait(20) >= 0, name="working")
    group = [au.Rollout.of(au.Task("?"), "")]
    score_groups([group], [working, au.reward(waiting, name="a"), au.reward(waiting, name="b")])
    assert (list(group[0].scores), group[0].total) == (["working", "a", "b"], 3)
