import math

import pytest
from safetensors.torch import load_file

import art_unsloth as au
from art_unsloth.rewards.scoring import assign_advantages, score_groups
from art_unsloth.training.alarms import Health
from art_unsloth.training.metrics import rollout_metrics
from tests.runs_on_disk import letters, read_rows, short_run, step_rows
from tests.wandb_server import API_KEY, WandbServer, isolate_wandb

HEALTHY = {
    **{"reward": 0.5, "rewards/format/mean": 0.3, "loss": 0.0, "grad_norm": 0.9, "entropy": 0.8},
    **{"dead_groups": 0.5, "dead_groups/too_hard": 0.25, "dead_groups/too_easy": 0.25},
    **{"completions/clipped_ratio": 0.3, "completions/mean_length": 60, "kl": 0.05},
}


def alarms_over(changes_at):
    health, names = Health(au.Config(), [au.Reward("format", len)]), set()
    for step in range(1, 16):
        health.observe(HEALTHY | {"reward": step / 20} | changes_at(step))
        names |= {alarm.name for alarm in health.alarms()}
    return names


def dead(kind):
    return {
        "dead_groups": 1,
        "dead_groups/too_hard": 0,
        "dead_groups/too_easy": 0,
        f"dead_groups/{kind}": 1,
    }


@pytest.mark.parametrize(
    ("changes_at", "names"),
    [
        (lambda _: {}, set()),  # a loss of 0 with a gradient is normal on-policy
        (lambda step: dead("too_hard") if step < 5 else {}, set()),
        (lambda _: dead("too_hard"), {"dead_groups/too_hard"}),
        (lambda _: dead("too_easy"), {"dead_groups/too_easy"}),
        (lambda _: {"rewards/format/mean": 0}, {"never_fires/format"}),
        (lambda step: {"rewards/format/mean": step == 2}, set()),
        (lambda _: {"completions/clipped_ratio": 0.9}, {"cut_off"}),
        (lambda step: {"entropy": 0.5**step}, {"entropy_collapse"}),
        (lambda step: {"kl": step / 10}, {"runaway_kl"}),
        (lambda step: {"completions/mean_length": 15 * step}, {"runaway_length"}),
        (lambda step: {"loss": math.inf if step == 3 else 0}, {"not_finite"}),
    ],
)
def test_each_alarm_and_no_other(changes_at, names):
    assert alarms_over(changes_at) == names


def test_dead_groups_are_told_apart_and_get_no_advantage():
    groups = [[au.Rollout.of(au.Task("?"), text) for _ in range(8)] for text in ("0", "1.2")]
    score_groups(groups, [au.reward(lambda rollout: float(rollout.text))])
    assign_advantages(groups, "group")
    metrics = rollout_metrics(groups)
    assert [metrics[f"dead_groups{k}"] for k in ("", "/too_hard", "/too_easy")] == [1, 0.5, 0.5]
    assert {rollout.advantage for group in groups for rollout in group} == {0}


@au.reward
def nothing(rollout):
    return 0


def alarm_names(folder):
    return [row["name"] for row in read_rows(folder / "alarms.jsonl")]


def test_a_run_that_learns_nothing_saves_and_stops_and_tells_each_alarm_once(
    tiny_qwen, tmp_path, capfd
):
    config = short_run(tiny_qwen, grpo__max_steps=24, grpo__save_steps=50, eval__size=0)
    with pytest.raises(au.RunError, match="dead for 20 steps"):
        au.train(config, rewards=[nothing], output_dir=tmp_path)
    assert len(step_rows(tmp_path)) == 20
    assert (tmp_path / "checkpoints" / "checkpoint-20").is_dir()
    config.health.max_dead_steps = 0
    summary = au.train(config, rewards=[nothing], resume=tmp_path).summary
    wanted = ["cut_off", "dead_groups/too_hard", "never_fires/nothing", "nothing_learned"]
    assert alarm_names(tmp_path) == summary["alarms"] == wanted
    assert capfd.readouterr().err.count("'nothing' has been 0") == 1


def test_everything_cut_off_and_masked_is_said_at_once(tiny_qwen, tmp_path, capfd):
    config = short_run(
        tiny_qwen, grpo__max_completion_length=8, grpo__mask_truncated_completions=True
    )
    result = au.train(config, rewards=[letters], output_dir=tmp_path)
    assert "is cut off, and those are masked, so nothing is learned" in capfd.readouterr().err
    weights = load_file(result.adapter / "adapter_model.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.slow
def test_reward_rising_while_evaluation_falls_reaches_wandb(tiny_qwen, tmp_path, monkeypatch):
    wanted = au.reward(lambda rollout: -letters(rollout), name="wanted", weight=0)
    changes = {"grpo__max_steps": 15, "eval__size": 16, "eval__metric": "wanted"}
    with WandbServer() as server:
        isolate_wandb(monkeypatch, tmp_path / "home", server.url)
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
        config = short_run(tiny_qwen, wandb__mode="auto", **changes)
        au.train(config, rewards=[letters, wanted], output_dir=tmp_path / "run")
    assert "evaluation_falls" in alarm_names(tmp_path / "run")
    (run,) = server.runs.values()
    assert "held-out wanted fell" in run.summary["alarms/evaluation_falls"]
