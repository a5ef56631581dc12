"""What only a GPU can show. Each test has a process of its own, as Unsloth patches it for good."""

import json
import subprocess
import sys

import pytest

from art_unsloth.backends.hardware import nvidia_gpus
from tests.conftest import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not nvidia_gpus(), reason="needs an NVIDIA GPU"),
    pytest.mark.parametrize(
        ("backend", "sampler"), [("unsloth", "vllm"), ("unsloth", "torch"), ("torch", "torch")]
    ),
]


def run(*arguments):
    command = [sys.executable, ROOT / "train_agent.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done.stdout


def test_the_self_test_passes(backend, sampler):
    chosen = [f"--set=model.backend={backend}", f"--set=model.sampler={sampler}"]
    assert "GiB of VRAM" in run("doctor", "--gpu", *chosen)


def test_qwen_test_trains_and_resumes(backend, sampler, tmp_path):
    short = ["--max-steps", 2, "--set", "eval.size=8", "--set", f"model.backend={backend}"]
    short.append(f"--set=model.sampler={sampler}")
    run("--preset", "qwen-test", "--output-dir", tmp_path, "--no-wandb", *short)
    run("--resume", tmp_path, "--max-steps", 4)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    steps = [row for row in rows if "reward" in row]
    assert [row["step"] for row in steps] == [1, 2, 3, 4]
    assert max(row["sampler_gap"] for row in steps) < 0.2
    assert json.loads((tmp_path / "run.json").read_text())["backend"] == backend
