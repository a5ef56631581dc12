"""`adapt` makes a trainer for each problem, all on one model and one engine."""

import itertools
import re

import pytest

import art_unsloth as au
from art_unsloth.runs.folder import RunFolder
from tests.testtime.pretending import humaneval_row, settings, usual_reply, with_writer

pytestmark = pytest.mark.slow


def adapt(config, folder):
    from art_unsloth.testtime import tasks
    from art_unsloth.training import run as runs

    def reply(prompt, rng):
        """Right and wrong in turn, so that no group is dead."""
        given = re.search(r"Say (\d+)", prompt)
        return f"{int(given[1]) + next(errors)}" if given else usual_reply(prompt, rng)

    errors = itertools.cycle([0, 1])
    # Triton's interpreter takes its time by the token.
    tasks.deduction_prompt = lambda _, triple, __: f"Say {triple.output}"
    runs.load_backend = with_writer(reply, [])
    au.adapt(config, output_dir=folder)


def test_every_problem_trains_a_fresh_adapter(on_gpu, small_qwen, tmp_path):
    from safetensors.torch import load_file

    config = settings(
        small_qwen,
        tmp_path / "problems.jsonl",
        [humaneval_row(0), humaneval_row(1)],
        model__dtype="auto",
        model__load_in_4bit=True,
        model__gpu_memory_utilization=0.7,
        grpo__num_generations=2,
        max_cycles=1,
        max_adaptation_steps=1,
        gradient_accumulation_steps=1,
        task_distribution={"induction": 0, "abduction": 0},
    )
    on_gpu(adapt, config, tmp_path / "run")
    folder = RunFolder(tmp_path / "run")
    assert folder.info()["backend"] == "unsloth"
    assert [result["updates"] for result in folder.problem_results()] == [1, 1]
    for file in folder.problems.glob("*/*.safetensors"):
        largest = max(w.abs().max() for name, w in load_file(file).items() if "lora_B" in name)
        assert largest == pytest.approx(1e-3, rel=0.05)  # AdamW's first step is its learning rate
