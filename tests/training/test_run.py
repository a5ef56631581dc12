"""Whole runs on a tiny model."""

import math
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import art_unsloth as au
from art_unsloth.backends.portable.backend import PortableTrainer
from art_unsloth.backends.portable.decoder import Decoder
from art_unsloth.backends.portable.sampler import TreeSampler
from art_unsloth.cli import main
from tests.conftest import ROOT
from tests.runs_on_disk import letters, read_json, read_rows, short_run, step_rows


def test_a_run_learns_and_leaves_the_documented_folder(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__max_steps=20, eval__size=16, eval__every=10)
    result = au.train(config, rewards=[letters], output_dir=tmp_path)

    evaluation = read_json(tmp_path / "summary.json")["eval"]
    assert (evaluation["metric"], evaluation["n"]) == ("total", 16)
    assert 0 < evaluation["interval"][0] < evaluation["after"] - evaluation["before"]
    steps = step_rows(tmp_path)
    assert [row["step"] for row in steps] == list(range(1, 21))
    assert {"step_time", "completions/mean_length", "rewards/letters/mean"} <= steps[0].keys()
    assert max(row["sampler_gap"] for row in steps) < 1e-3
    evaluations = [row for row in read_rows(tmp_path / "metrics.jsonl") if "eval/total" in row]
    assert [row["step"] for row in evaluations] == [0, 10, 20]
    assert len(read_rows(tmp_path / "rollouts.jsonl")) == 20 * 8
    info = read_json(tmp_path / "run.json")
    assert (info["status"], info["backend"], info["format_version"]) == ("finished", "torch", 2)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {
        "checkpoint-18",
        "checkpoint-20",
    }

    base, ids = AutoModelForCausalLM.from_pretrained(tiny_qwen), torch.tensor([[1, 2, 3]])
    before = base(ids).logits
    assert not torch.allclose(PeftModel.from_pretrained(base, result.adapter)(ids).logits, before)


def test_own_csv_and_reward_file_train_and_the_stored_config_repeats_it(tiny_llama, tmp_path):
    rows = "".join(f'"Say {n}, please",{n}\n' for n in range(10))
    (tmp_path / "tasks.csv").write_text(f"question,solution\n{rows}")
    (tmp_path / "mine.py").write_text(
        "def near(completions, solution):\n"
        "    return [-abs(len(c[0]['content']) - int(s)) for c, s in zip(completions, solution)]\n"
    )
    (tmp_path / "job.yaml").write_text(
        "extends: smol-demo\n"
        "grpo: {max_completion_length: 12, max_steps: 2}\n"
        "data: {train: tasks.csv}\n"
        "rewards: [correctness, {use: 'mine.py:near', weight: 0.2}]\n"
    )
    first, second = tmp_path / "first", tmp_path / "second"
    options = ["--model", str(tiny_llama), "--no-wandb", "--output-dir", str(first)]
    main(["--config", str(tmp_path / "job.yaml"), *options])
    main(["--config", str(first / "config.yaml"), "--output-dir", str(second)])
    assert all(row["grad_norm"] > 0 for row in step_rows(first))
    assert read_json(first / "summary.json")["eval"]["n"] == 2
    assert read_rows(first / "rollouts.jsonl") == read_rows(second / "rollouts.jsonl")


def test_an_existing_run_is_never_overwritten(tiny_qwen, tmp_path):
    au.train(short_run(tiny_qwen, grpo__max_steps=1), output_dir=tmp_path)
    before = (tmp_path / "metrics.jsonl").read_bytes()
    with pytest.raises(au.InputError, match="--resume"):
        au.train(short_run(tiny_qwen), output_dir=tmp_path)
    assert (tmp_path / "metrics.jsonl").read_bytes() == before


def test_top_p_raises_no_false_alarm(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__temperature=0.7, grpo__top_p=0.9)
    au.train(config, rewards=[letters], output_dir=tmp_path)
    assert max(row["sampler_gap"] for row in step_rows(tmp_path)) < 1e-3


def test_an_adapter_that_never_reaches_the_sampler_stops_the_run(tiny_qwen, tmp_path, monkeypatch):
    def without_adapter(self, requests, sampling, sample=TreeSampler.sample):
        self._adapter = [[None] * 4 for _ in Decoder.adapter(self._decoder)]
        return sample(self, requests, sampling)

    monkeypatch.setattr(TreeSampler, "sample", without_adapter)
    with pytest.raises(au.RunError, match="not using the adapter"):
        au.train(short_run(tiny_qwen), output_dir=tmp_path)
    assert read_json(tmp_path / "run.json")["status"] == "failed"
    assert not (tmp_path / "rollouts.jsonl").exists()


def test_a_gradient_that_is_not_finite_is_never_applied(tiny_qwen, tmp_path, monkeypatch):
    def poisoned(trainer, *arguments, loss=PortableTrainer.compute_loss):
        return loss(trainer, *arguments) * (math.nan if trainer.state.global_step == 3 else 1)

    monkeypatch.setattr(PortableTrainer, "compute_loss", poisoned)
    with pytest.raises(au.RunError, match="step 4 is not finite"):
        au.train(short_run(tiny_qwen), rewards=[letters], output_dir=tmp_path)
    weights = load_file(tmp_path / "checkpoints" / "checkpoint-3" / "adapter_model.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize(
    "changes",
    [
        {"grpo__temperature": 0.01, "model__dtype": "bfloat16"},
        {"grpo__mask_truncated_completions": True, "grpo__max_completion_length": 2},
        {"grpo__beta": 0.04, "grpo__num_iterations": 2, "lora__lora_dropout": 0.1},
        {"grpo__lr_scheduler_type": "cosine", "grpo__warmup_steps": 1, "eval__size": 0},
        {"model__dtype": "float16", "model__load_in_4bit": True},
    ],
)
def test_other_settings_keep_everything_finite(tiny_qwen, tmp_path, changes):
    au.train(short_run(tiny_qwen, **changes), rewards=[letters], output_dir=tmp_path)
    assert all(math.isfinite(value) for row in step_rows(tmp_path) for value in row.values())
    weights = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.slow
def test_the_command_trains_real_weights_in_4bit(smol, tmp_path):
    changes = ["grpo.max_completion_length=48", "data.train=addition", "wandb.mode=offline"]
    changes += ["eval.max_completion_length=16", "eval.retention=false", "grpo.max_steps=1"]
    options = ["--preset", "qwen-test", "--model", smol, "--test-mode", "--set=model.device=cpu"]
    done = subprocess.run(
        [sys.executable, ROOT / "train_agent.py", *options, *(f"--set={c}" for c in changes)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "held-out tasks" in done.stdout
    assert "wandb sync" in done.stderr
    (folder,) = tmp_path.glob("runs/qwen-test-*")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert max(row["sampler_gap"] for row in step_rows(folder)) < 0.1
    assert any(row["stop_reason"] == "done" for row in read_rows(folder / "rollouts.jsonl"))
