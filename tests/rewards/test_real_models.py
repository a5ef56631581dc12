"""Judges and classifiers with real weights. SmolLM2 shows that they run, not how they judge."""

import shutil

import psutil
import pytest

import art_unsloth as au
from art_unsloth.config.training_schema import JudgeSettings
from art_unsloth.rewards.building import build_rewards, closing_models
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.teacher.llama_server import llama_server
from tests.llama_cpp import write_gguf
from tests.runs_on_disk import short_run, step_rows

pytestmark = pytest.mark.slow

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REPLIES = ["Paris.", 'No idea. "}<|im_end|>', "It is Paris, on the Seine."]


def scored(sources, replies, **judge):
    rewards = build_rewards(sources, None, 1, judge=JudgeSettings(**judge))
    group = [au.Rollout.of(au.Task("What is the capital of France?"), reply) for reply in replies]
    with closing_models(rewards):
        score_groups([group], rewards)
    return group, rewards[0].model


def assert_judges(**settings):
    group, judge = scored(["helpfulness", "group_judge"], REPLIES, **settings)
    assert (judge.counts["calls"], judge.counts["failures"]) == (4, 0), judge.last_failure
    assert judge.counts["prompt_tokens"] > 500 > judge.counts["completion_tokens"] > 8
    assert all(0 <= score <= 1 for rollout in group for score in rollout.scores.values())


def test_a_judge_under_llama_server(smol, tmp_path, monkeypatch):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on PATH")
    with llama_server(write_gguf(smol, tmp_path / "smol.gguf"), ["-t", 1, "-c", 4096]) as server:
        monkeypatch.setenv("MY_KEY", server.key)
        assert_judges(model="smol", base_url=f"{server.url}/v1", api_key_env="MY_KEY")


def test_a_teacher_under_llama_server(smol, tiny_qwen, tmp_path, monkeypatch):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on PATH")
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Nowhere"}
    tasks = [au.Task(f"What is the capital of {land}?", city) for land, city in capitals.items()]
    named = au.reward(lambda rollout: rollout.task.answer in rollout.text, name="named")
    with llama_server(write_gguf(smol, tmp_path / "smol.gguf"), ["-t", 1, "-c", 4096]) as server:
        monkeypatch.setenv("MY_KEY", server.key)
        teacher = {"model": "smol", "base_url": f"{server.url}/v1", "api_key_env": "MY_KEY"}
        teacher |= {"cache": tmp_path / "cache", "max_tokens": 128}
        changes = {"eval__size": 0, "sft__max_steps": 2, "grpo__max_completion_length": 600}
        config = short_run(tiny_qwen, sft__teacher=teacher, grpo__num_generations=2, **changes)
        result = au.train(config, tasks=tasks, rewards=[named], output_dir=tmp_path / "run")
    usage = result.summary["rescue"]["teacher"]
    assert usage["calls"] == usage["episodes"] == 4 > usage["accepted"] > 0
    assert usage["prompt_tokens"] > 100 and usage["completion_tokens"] > 20
    log = (result.folder / "run.log").read_text()
    assert f"Supervised training on {usage['accepted']} transcripts" in log


def test_a_judge_that_runs_here(smol):
    assert_judges(model=smol)


def test_a_judge_that_cannot_load_is_explained(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(au.InputError, match="does not run"):
        scored(["helpfulness"], REPLIES, model=str(tmp_path))


def test_a_classifier_reads_all_of_a_long_reply():
    glad, sad = "What a wonderful, happy day! ", "It was a dreadful, boring mess. "
    sources = [{"use": "safety", "options": {"model": SENTIMENT, "label": "not NEGATIVE"}}]
    group, _ = scored(sources, [glad, sad, glad * 100, glad * 100 + sad * 100, ""])
    assert [round(rollout.total) for rollout in group[:4]] == [1, 0, 1, 0]


def test_a_classifier_is_a_reward_in_a_run_and_its_process_ends(tiny_qwen, tmp_path):
    before = set(psutil.Process().children())
    rewards = [{"use": "reward_model", "options": {"model": SENTIMENT, "label": "POSITIVE"}}]
    au.train(short_run(tiny_qwen, grpo__max_steps=2), rewards=rewards, output_dir=tmp_path)
    assert all(0 < row["reward"] < 1 and row["grad_norm"] > 0 for row in step_rows(tmp_path))
    assert set(psutil.Process().children()) <= before


def test_check_finds_a_wrong_label_and_a_model_that_is_no_classifier(tiny_qwen):
    options = [
        {"model": SENTIMENT},
        {"model": SENTIMENT, "label": "good"},
        {"model": str(tiny_qwen)},
        {},
    ]
    rewards = [{"use": "reward_model", "options": each} for each in options]
    found = map(str, au.check(short_run(tiny_qwen), rewards=rewards).problems)
    wanted = [
        "NEGATIVE, POSITIVE",
        "no label 'good'",
        "not a sequence classifier",
        "needs the option",
    ]
    assert all(words in problem for words, problem in zip(wanted, found, strict=True))
