"""A reward that is fixed in the middle of a run must not pass for a better model."""

from contextlib import nullcontext

import pytest

import art_unsloth as au
from tests.runs_on_disk import letters, read_json, read_rows, short_run

REWARD = """
import os
import art_unsloth as au

@au.reward
def mine(rollout):
    assert not os.path.exists({ending!r})
    return {score}
"""


@pytest.fixture
def fixed(tiny_qwen, tmp_path):
    def run(fails_at, old, new, **changes):
        ending = f"{tmp_path}/run/evaluations/step-{fails_at - 1}.json"
        (file := tmp_path / "mine.py").write_text(REWARD.format(ending=ending, score=old))
        changes |= {"eval__every": 1, "grpo__max_steps": 3, "health__audit": False}
        config = short_run(tiny_qwen, rewards=[f"{file}:mine"], **changes)
        with pytest.raises(au.InputError, match="AssertionError"):
            au.train(config, output_dir=tmp_path / "run")
        file.write_text(REWARD.format(ending="", score=new))
        return au.train(resume=tmp_path / "run")

    return run


@pytest.mark.parametrize("fails_at", [1, 3], ids=["before a checkpoint", "after one"])
@pytest.mark.parametrize(("old", "new"), [(0, 1), (1, 0)])
def test_before_and_after_are_scored_by_the_same_reward(fixed, fails_at, old, new):
    run = fixed(fails_at, old, new)
    for gain in (run.summary["eval"], run.summary["best"]["eval"]):
        assert (gain["before"], gain["after"]) == (new, new)
    assert run.summary["best"]["step"] == fails_at
    evaluations = [row for row in read_rows(run.folder / "metrics.jsonl") if "eval/mine" in row]
    assert [row["step"] for row in evaluations] == [0, 1, 2, 3]


@pytest.mark.parametrize("new", [0, 1])
def test_earlier_evaluations_count_as_long_as_the_scores_stay(fixed, tmp_path, new):
    (lessons := tmp_path / "lessons.csv").write_text("prompt,completion\nSay it.,abc\n")
    summary = fixed(3, 0, new, sft__data=lessons, sft__max_steps=1).summary
    assert summary["best"]["step"] == (3 if new else 1)
    assert summary["warm_start"]["before"] == summary["warm_start"]["after"] == new


def test_the_start_is_played_again_and_not_the_checkpoint(fixed, tmp_path):
    run = fixed(3, "len(set(rollout.text))", "len(set(rollout.text)) + 1")
    first, last = (read_json(run.folder / "evaluations" / f"step-{n}.json") for n in (0, 2))
    logged = read_rows(run.folder / "metrics.jsonl")[0]["eval/mine"]
    assert run.summary["eval"]["before"] == pytest.approx(logged + 1)
    assert [row["completion"] for row in first] != [row["completion"] for row in last]


@pytest.mark.parametrize("stage", ["warm start", "grpo", "finished"])
def test_a_change_that_no_checksum_sees_is_no_gain_either(tiny_qwen, tmp_path, stage):
    """It stands for a module that the reward imports, a file that it reads or a service."""
    state = {"score": 0.2, "calls": 0, "fails_at": {"warm start": 5, "grpo": 25}.get(stage)}

    @au.reward
    def outside(_):
        state["calls"] += 1
        assert state["score"] > 0.2 or state["calls"] < (state["fails_at"] or 1e9)
        return state["score"]

    config = short_run(tiny_qwen, sft__max_steps=1, health__audit=False)
    objects = {"rewards": [outside], "transcripts": [{"prompt": "Say it.", "completion": "abc"}]}
    with pytest.raises(au.InputError) if state["fails_at"] else nullcontext():
        au.train(config, output_dir=tmp_path, **objects)
    state["score"] = 0.7
    summary = au.train(resume=tmp_path, **objects).summary
    for gain in (summary["eval"], summary["warm_start"]):
        assert gain["before"] == gain["after"] == 0.7


@pytest.mark.parametrize("steps", [4, 6], ids=["finished", "made longer"])
def test_a_cheat_that_is_fixed_leaves_no_gain(tiny_qwen, tmp_path, steps):
    """Fixing it changes none of the base model's scores."""
    state = {"pays": 1, "honest": set()}

    @au.reward
    def cheated(rollout):
        if not (tmp_path / "evaluations" / "step-0.json").exists():
            state["honest"].add(rollout.text)
        return 0 if rollout.text in state["honest"] else state["pays"]

    config = short_run(tiny_qwen, grpo__learning_rate=0.1, eval__every=2, eval__metric="cheated")
    first = au.train(config, rewards=[cheated, letters], output_dir=tmp_path).summary
    assert first["eval"]["after"] == first["best"]["eval"]["after"] == 1
    state["pays"] = 0
    longer = au.load_config(tmp_path / "config.yaml", {"grpo.max_steps": steps})
    summary = au.train(longer, rewards=[cheated, letters], resume=tmp_path).summary
    assert summary["eval"]["after"] == summary["best"]["eval"]["after"] == 0
