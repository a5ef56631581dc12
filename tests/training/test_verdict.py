import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.training.evaluation.verdict import (
    compare,
    describe_gain,
    direction,
    paired,
    with_spans,
)
from art_unsloth.types import Reward


def rows(*scores):
    return [{"scores": {"right": score}, "total": 5, "tokens": 3} for score in scores]


def passes(before, after):
    return lambda rng: (rng.random() < before, rng.random() < after)


def rare_successes(before, after):
    """Beside a small continuous term, which is all that a few tasks are likely to show."""
    return lambda rng: tuple((rng.random() < p) + 0.1 * rng.random() for p in (before, after))


def rare_losses(rate, size=1):
    """Most tasks gain a little, and a few lose as much as all of those gained."""

    def draw(rng):
        before = size * rng.uniform(0.7, 0.75)
        gain = -0.7 if rng.random() < rate else 0.7 * rate / (1 - rate)
        return before, before + size * (gain + rng.gauss(0, 0.003))

    return draw


def simulate(draw, size, trials=400):
    rng = random.Random(size)
    return [paired([draw(rng) for _ in range(size)], "total") for _ in range(trials)]


@pytest.mark.parametrize("size", [8, 16, 32, 64, 128])
@pytest.mark.parametrize(
    ("draw", "gain"),
    [
        (passes(0.3, 0.6), 0.3),
        (passes(0.5, 0.5), 0),
        (passes(0.05, 0.97), 0.92),
        (lambda rng: (rng.gauss(0, 1), rng.gauss(0.3, 1)), 0.3),
        (rare_successes(0, 0.05), 0.05),
        (rare_successes(0.05, 0.05), 0),
        (rare_losses(0.05), 0),
        (rare_losses(0.02), 0),
        (rare_losses(0.2), 0),
        (rare_losses(0.05, size=100), 0),
    ],
)
def test_the_interval_covers_the_true_gain_and_no_gain_is_made_up(draw, gain, size):
    results = simulate(draw, size)
    covered = sum(low <= gain <= high for low, high in (each["interval"] for each in results))
    assert covered >= 0.94 * len(results)
    assert gain or sum(direction(each) > 0 for each in results) <= 0.04 * len(results)


@pytest.mark.parametrize(
    ("draw", "size"),
    [(passes(0.6, 0.82), 128), (passes(0.2, 0.8), 32), (rare_successes(0, 0.15), 128)],
)
def test_a_real_gain_is_found(draw, size):
    results = simulate(draw, size)
    assert sum(direction(each) > 0 for each in results) >= 0.9 * len(results)


@given(st.lists(st.tuples(*[st.sampled_from([0, 1]) | st.floats(0, 1)] * 2), min_size=2))
def test_the_interval_holds_the_gain_stays_possible_and_mirrors(pairs):
    low, high = paired(pairs, "right")["interval"]
    assert low - 1e-9 <= sum(new - old for old, new in pairs) / len(pairs) <= high + 1e-9
    assert -1 <= low < high <= 1
    assert paired([pair[::-1] for pair in pairs], "right")["interval"] == [-high, -low]


def test_only_tasks_that_were_scored_both_times_are_compared():
    comparison = compare(rows(0, None, 1, 0), rows(1, 1, None, 0), "right")
    assert [comparison[key] for key in ("n", "unscored", "before", "after")] == [2, 2, 0, 0.5]


def test_a_total_counts_if_a_reward_does_not_apply_but_not_if_it_failed():
    def side(*scores):
        return [{"scores": {"a": a, "b": b}, "total": (a or 0) + (b or 0)} for a, b in scores]

    rewards, mixed = [Reward("a", list), Reward("b", list)], [(1, None), (None, 1), (1, 1)]
    assert compare(side(*mixed), side(*mixed), "total", rewards)["n"] == 3
    failed = compare(side(*mixed, (1, None)), side(*mixed, (1, 1)), "total", rewards)
    assert (failed["n"], failed["unscored"], failed["before"]) == (2, 2, failed["after"])


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ([0] * 6, [1] * 6, "got better"),
        ([1] * 20, [0] * 20, "got worse"),
        ([0] * 5, [1] * 5, "too few tasks"),
        ([0, 1] * 10, [1, 0] * 10, "within noise"),
        ([None], [1], "no verdict"),
        ([0] * 30, [1] * 10 + [None] * 20, "Too few tasks were scored on both sides"),
        ([-0.5] * 40, [-0.4998] * 40, "-0.5000 -> -0.4998 (+0.0002, "),
        ([-0.5] * 40, [-0.4998] * 40, "within noise"),
        ([0.5] * 30_000, [0.5002] * 30_000, "real, but too small to matter"),
    ],
)
def test_the_words_claim_no_more_than_the_figures(before, after, said):
    assert said in describe_gain(compare(rows(*before), rows(*after), "right"))


@pytest.mark.parametrize("size", [8, 32, 64, 128])
@pytest.mark.parametrize("groups", [0, 80], ids=["a short run", "a long run"])
def test_losses_far_beyond_the_scores_that_were_seen_make_up_no_gain(size, groups):
    rng, own = random.Random(size), [Reward("right", list)]

    def scores(count):
        return rows(*(-9.5 if rng.random() < 0.05 else 0.5 for _ in range(count)))

    def is_called_better():
        played = [row | {"step": step, "group": 0} for step, row in enumerate(scores(groups))]
        rewards = with_spans(own, played)
        return direction(compare(rows(*[0] * size), scores(size), "right", rewards)) > 0

    assert sum(is_called_better() for _ in range(400)) <= 0.05 * 400


def test_a_long_run_shows_the_scale_of_a_reward():
    own, before, after = [Reward("right", list)], rows(*[0.01] * 20), rows(*[0.035] * 20)
    played = [row | {"step": step, "group": 0} for step, row in enumerate(rows(*[0.04] * 64))]
    assert "needs 64" in describe_gain(compare(before, after, "right", own))
    assert "got better" in describe_gain(compare(before, after, "right", with_spans(own, played)))


@pytest.mark.parametrize(("unfinished", "said"), [(5, "got better"), (28, "could not finish")])
def test_a_gain_that_rests_on_cut_off_replies_is_no_verdict(unfinished, said):
    before, after = (
        [row | {"task": n, "needed_room": n < unfinished} for n, row in enumerate(rows(*[x] * 30))]
        for x in (0, 1)
    )
    assert said in describe_gain(compare(before, after, "right"))
