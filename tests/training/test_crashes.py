"""Whatever ends a run, and whenever, its resume leaves the folder that an unbroken run does."""

import json
import random
import signal
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from art_unsloth.config.yaml_text import to_yaml
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.trained import Trained
from tests.runs_on_disk import read_json, read_rows, short_run
from tests.tiny_models import save_tiny_model
from tests.training.forked_runs import ForkedRuns

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

# It pays more for a reply that is first seen after more evaluations, so that the best adapter is
# sure to be replaced. It remembers those sums, as a resume scores earlier replies again.
REWARD = """
import hashlib, os, pathlib
import art_unsloth as au

@au.reward
def letters(rollout):
    memo = pathlib.Path(__file__).with_name(hashlib.md5(rollout.text.encode()).hexdigest())
    if not memo.exists():
        evaluations = pathlib.Path(os.environ["RUN_FOLDER"]).glob("evaluations/step-*")
        memo.write_text(str(len(list(evaluations))))
    count = sum(char.isalpha() and char.isascii() for char in rollout.text)
    return count / 10 + int(memo.read_text())
"""


@dataclass
class Trial:
    runs: ForkedRuns
    config: Path
    unbroken: Path

    def go_on(self, folder, **sabotage):
        """As a user would: a run is resumed once there is one."""
        start = ("--config", self.config, "--output-dir", folder)
        arguments = ("--resume", folder) if (folder / "run.json").exists() else start
        return self.runs.run(folder, *arguments, **sabotage)

    def assert_resumes(self, folder):
        assert self.go_on(folder) == 0, self.runs.said
        assert contents(folder) == contents(self.unbroken)


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    root = tmp_path_factory.mktemp("crashes")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    (root / "rewards.py").write_text(REWARD)
    lessons = ({"prompt": f"Say {n}.", "completion": "abc"} for n in range(6))
    (root / "lessons.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lessons))
    config = short_run(
        save_tiny_model(root / "model", "qwen2", **sizes),
        rewards=[f"{root}/rewards.py:letters"],
        lora__lora_dropout=0.1,
        model__gradient_checkpointing=False,
        grpo__per_device_train_batch_size=4,
        grpo__max_completion_length=6,
        grpo__learning_rate=0.05,
        grpo__lr_scheduler_type="linear",
        grpo__num_iterations=2,
        grpo__save_total_limit=1,
        eval__every=1,
        eval__temperature=1,
        health__audit=False,
        sft__data=str(root / "lessons.jsonl"),
        sft__per_device_train_batch_size=2,
        sft__gradient_accumulation_steps=1,
        sft__max_steps=2,
        sft__save_steps=1,
    )
    (root / "settings.yaml").write_text(to_yaml(config))
    with closing(ForkedRuns(root / "said.txt")) as runs:
        trial = Trial(runs, root / "settings.yaml", root / "unbroken")
        assert trial.go_on(trial.unbroken) == 0, runs.said
        yield trial


def contents(folder):
    """Every file, hidden ones too, without the times and sizes that differ between any two runs."""

    def steady(row):
        words = ("time", "second", "memory")
        return {key: value for key, value in row.items() if not any(w in key for w in words)}

    def read(file):
        if file.suffix == ".jsonl":
            return [steady(row) for row in read_rows(file)]
        if file.name == "summary.json":
            return steady(read_json(file))
        if file.name == "run.json":
            return [read_json(file)[key] for key in ("status", "settings")]
        is_exact = file.suffix in (".safetensors", ".yaml", ".txt") or "step" in file.name
        return file.read_bytes() if is_exact or file.name == "selection.json" else None

    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): read(file) for file in files}


def test_twenty_kills_at_seeded_moments_all_resume_to_the_unbroken_result(trial, tmp_path):
    """Resumed runs are killed too. One that ends before its moment makes way for a new run."""
    moments, kills, folder = random.Random(0), [], tmp_path / "0"
    while len(kills) < 20:
        saved = RunFolder(folder).last_checkpoint_step()
        at, changes = ("*", 120) if len(kills) % 5 else ("*/.checkpoint-*", 12)
        status = trial.go_on(folder, at=at, after=moments.randrange(changes))
        assert RunFolder(folder).last_checkpoint_step() >= saved, kills
        if status == -signal.SIGKILL:
            kills.append(trial.runs.said.splitlines()[-1])
        else:
            assert status == 0, trial.runs.said
            assert contents(folder) == contents(trial.unbroken), kills
            folder = tmp_path / str(int(folder.name) + 1)
    trial.assert_resumes(folder)
    assert sum("/.checkpoint-" in kill for kill in kills) >= 3


def test_kills_at_the_most_delicate_moments_lose_nothing(trial, tmp_path):
    def kill(at, after=0):
        assert trial.go_on(folder, at=at, after=after) == -signal.SIGKILL, trial.runs.said

    folder = tmp_path / "run"
    kill("rename .run.json.partial")
    assert trial.runs.run(folder, "--resume", folder) == 2
    assert "start it again with the same command" in trial.runs.said
    kill("rename .config.yaml.partial")
    kill("rename .start_adapter.partial")
    folder = folder.rename(tmp_path / "moved")
    kill("rename evaluations/.step-0.json.partial")
    kill("rename .best.partial", after=1)
    assert not (folder / "best").exists()
    assert Trained.find(folder, "best").step == 1
    kill("open rollouts.jsonl", after=1)  # in the middle of a row
    kill("remove checkpoints/.checkpoint-2.partial/optimizer.pt")
    assert Trained.find(folder, 4).adapter.is_dir()
    kill("rename .adapter.partial")
    kill("rename .summary.json.partial")
    kill("rename .adapter.partial")
    trial.assert_resumes(folder)


def test_a_full_disk_and_sigterm_are_reported_and_lose_nothing(trial, tmp_path):
    for fault, at, status, said in [
        ("full disk", "open .run.json.partial", 1, "The disk is full"),
        ("SIGTERM", "open checkpoints/.checkpoint-2.partial/schedule*", 130, "up to step 2"),
        ("full disk", "open checkpoints/.checkpoint-4.partial/schedule*", 1, "up to step 2"),
    ]:
        assert trial.go_on(tmp_path, at=at, fault=fault) == status, trial.runs.said
        assert said in trial.runs.said
    trial.assert_resumes(tmp_path)


@pytest.mark.parametrize("fault", ["Ctrl-C with tee", "closed terminal"])
def test_a_run_whose_reader_is_gone_is_saved_all_the_same(trial, tmp_path, fault):
    assert trial.go_on(tmp_path, at="open sft/metrics.jsonl", after=1, fault=fault) == 130
    assert read_json(tmp_path / "run.json")["status"] == "stopped"
    assert "saved up to step 1 of its warm start" in (tmp_path / "run.log").read_text()
