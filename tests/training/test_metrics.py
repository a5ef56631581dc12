import art_unsloth as au
from art_unsloth.rewards.building import build_rewards
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.training.metrics import rollout_metrics

TASK = au.Task("?")


def scored(scores):
    group = [au.Rollout.of(TASK, "") for _ in scores]
    score_groups([group], [au.Reward("mine", lambda _: scores)])
    return group


def test_groups_that_differ_only_from_each_other_are_all_dead():
    metrics = rollout_metrics([scored([0] * 8), scored([1.2] * 8)])
    assert (metrics["dead_groups"], metrics["reward_std"], metrics["reward"]) == (1, 0, 0.6)


def test_unscored_rollouts_are_counted_and_left_out_of_the_mean():
    metrics = rollout_metrics([scored([-1, None, -1, -1]), scored([0, 1, 1, 1])])
    assert (metrics["rewards/mine/unscored"], metrics["rewards/mine/mean"]) == (1, 0)
    assert metrics["dead_groups"] == 0.5
    assert "rewards/mine/mean" not in rollout_metrics([scored([None, None])])


def test_lengths_count_observations_and_entropy_does_not():
    short, long = group = scored([0, 1])
    short.completion_ids, short.loss_mask, short.logprobs = [1], [1], [-1.0]
    long.completion_ids, long.loss_mask, long.logprobs = [1, 2, 3], [1, 0, 1], [-2.0, 0, -3.0]
    long.stop_reason = "token_limit"
    metrics = rollout_metrics([group])
    names = ("mean_length", "max_length", "clipped_ratio")
    assert [metrics[f"completions/{name}"] for name in names] == [2, 3, 0.5]
    assert metrics["entropy"] == 2


def test_a_rewards_own_metrics_are_logged_but_replace_nothing():
    def logging(completions, log_metric):
        log_metric("parsed", 0.25)
        log_metric("reward", 9)
        return [1, 1]

    group = [au.Rollout.of(TASK, "") for _ in range(2)]
    score_groups([group], build_rewards([logging], [TASK], max_steps=1))
    metrics = rollout_metrics([group])
    assert (metrics["parsed"], metrics["reward"]) == (0.25, 1)
