import random
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

import art_unsloth as au
from art_unsloth.cli.output import describe_gain
from art_unsloth.training.evaluation import compare, evaluate, evaluation_metrics, paired_interval
from art_unsloth.types import Sample


def rows(*scores):
    return [{"scores": {"right": score}, "total": 5, "tokens": 3} for score in scores]


def rare_step(rng):
    before = rng.choice([0, 0.2, 0.5])
    return before, before + (rng.random() < 0.05)


def passes(before, after):
    return lambda rng: (rng.random() < before, rng.random() < after)


@pytest.mark.parametrize("size", [8, 30, 128])
@pytest.mark.parametrize(
    ("draw", "gain", "most"),
    [
        (passes(0.3, 0.6), 0.3, 0.985),
        (passes(0.5, 0.5), 0, 0.985),
        (passes(0.01, 0.05), 0.04, 1),
        (passes(0.05, 0.97), 0.92, 1),
        (lambda rng: (rng.gauss(0, 1), rng.gauss(0.3, 1)), 0.3, 0.98),
        (rare_step, 0.05, 1),
    ],
)
def test_the_interval_covers_the_true_gain_95_times_in_100(draw, gain, most, size):
    rng, trials = random.Random(size), 500
    intervals = [paired_interval([draw(rng) for _ in range(size)]) for _ in range(trials)]
    coverage = sum(low <= gain <= high for low, high in intervals) / trials
    assert 0.92 <= coverage <= most  # three standard errors below 95%


@pytest.mark.parametrize(("size", "t"), [(2, 12.706), (11, 2.228), (12, 2.201), (121, 1.980)])
def test_graded_scores_get_students_interval(size, t):
    low, high = paired_interval([(10 * i, 11 * i + 2) for i in range(size)])
    standard_error = ((size + 1) / 12) ** 0.5
    assert (high - low) / 2 == pytest.approx(t * standard_error, rel=1e-3)


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 1.2, -3])] * 2), min_size=2))
def test_the_interval_holds_the_gain_has_width_and_mirrors(pairs):
    low, high = paired_interval(pairs)
    assert low - 1e-9 <= sum(new - old for old, new in pairs) / len(pairs) <= high + 1e-9
    assert low < high
    assert paired_interval([pair[::-1] for pair in pairs]) == pytest.approx([-high, -low])


def test_only_tasks_that_were_scored_both_times_are_compared():
    comparison = compare(rows(0, None, 1, 0), rows(1, 1, None, 0), "right")
    assert [comparison[key] for key in ("n", "before", "after")] == [2, 0, 0.5]
    assert compare(rows(0), rows(1), "total")["after"] == 5


def test_means_skip_the_unscored():
    expected = {"eval/right": 0.5, "eval/total": 5, "eval/mean_length": 3}
    assert evaluation_metrics(rows(0, None, 1)) == expected


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([0] * 20, [1] * 20, "got better"),
        ([1] * 20, [0] * 20, "got worse"),
        ([0, 0], [1, 1], "within noise"),
        ([0.1, 0.2], [0.3, 0.4], "within noise"),
        ([0.1], [0.9], "too few tasks"),
        ([None], [1], "Nothing was evaluated"),
    ],
)
def test_the_verdict_claims_no_more_than_the_interval(before, after, verdict):
    assert verdict in describe_gain(compare(rows(*before), rows(*after), "right"))


class RecordingSampler:
    session = nullcontext

    def __init__(self):
        self.requests, self.temperatures = [], set()

    def sample(self, requests, sampling):
        self.requests += requests
        self.temperatures.add(sampling.temperature)
        return [Sample([20], [-1.0], "stop") for _ in requests]


@pytest.mark.parametrize(("asked", "used"), [(None, 0.7), (0, 0)])
def test_every_evaluation_plays_the_same_tasks_with_the_same_seeds(tiny_qwen, asked, used):
    settings = {
        "model": {"name": tiny_qwen, "backend": "torch"},
        "data": {"max_samples": 4},
        "grpo": {"temperature": 0.7},
        "eval": {"size": 70, "temperature": asked},
    }
    job, before, after = au.check(settings).job, RecordingSampler(), RecordingSampler()
    assert [row["prompt"] for row in evaluate(job, before)] == [t.prompt for t in job.eval_tasks]
    evaluate(job, after)
    assert before.requests == after.requests
    assert len({request.seed for request in before.requests}) == 70
    assert before.temperatures == {used}
